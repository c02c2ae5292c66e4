//! The stream in Redis to which every gateway adds, and which every gateway follows.
//!
//! A stream is one key, so unlike a channel it needs no special connection for Sentinel or a Cluster, and no other
//! pattern in an ACL. Following it blocks a connection, so each direction has its own.

use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use redis::{RedisResult, Value};
use tokio::sync::mpsc::Receiver;
use tokio::time::{Instant, sleep, timeout};

use super::MAX_UNSENT;
use super::message::Message;
use crate::config::quota::QuotaConfig;
use crate::config::redis::RedisConfig;
use crate::redis::{RedisConnection, SupervisedConnection};

/// About half a second of eight busy gateways. A reader that falls further behind misses some.
const KEPT_ENTRIES: usize = 512;
const MAX_READ_ENTRIES: usize = 256;
/// The stream goes this long after its last gateway has.
const EXPIRY: Duration = Duration::from_secs(60);
/// Longer than between two of our own messages, which we read too.
const BLOCK: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(3);
/// A command that Redis does not allow will not be allowed in a moment either.
const REFUSAL_PAUSE: Duration = Duration::from_secs(5);
/// Stands for the stream's end.
const FROM_NOW: &str = "$";

pub struct Stream {
    redis: RedisConfig,
    key: String,
}

#[derive(Clone, Copy)]
pub enum Direction {
    Sending,
    Reading,
}

/// A stream's name and its entries, each an id with its fields.
type Page = (Value, Vec<(String, Vec<Value>)>);

impl Stream {
    pub fn of(quota: &QuotaConfig, redis: &RedisConfig) -> Self {
        Self { redis: redis.clone(), key: quota.key("gossip") }
    }

    /// Fails unless Redis allows the stream's commands. Gateways ignore the entry that this adds.
    pub async fn check(&self) -> Result<()> {
        let mut commands = redis::pipe();
        commands.cmd("XADD").arg(&self.key).arg("*").arg("check").arg("");
        commands.cmd("EXPIRE").arg(&self.key).arg(EXPIRY.as_secs());
        commands.cmd("XREAD").arg("STREAMS").arg(&self.key).arg(FROM_NOW);
        within(commands.exec_async(&mut self.redis.connect().await?)).await
    }

    /// `report` is told when that begins to work, and of each failure.
    pub(super) async fn keep_sending(&self, mut unsent: Receiver<Message>, report: impl Fn(Result<(), &Error>)) {
        let mut connection = SupervisedConnection::new(self.redis.clone());
        while let Err(error) = connection.run(|connection| self.send(connection, &mut unsent, &report)).await {
            pause_after(&error, &report).await;
        }
    }

    /// `handle` says how long to rest before the next read.
    pub(super) async fn keep_reading(
        &self,
        handle: impl Fn(Vec<Message>) -> Duration,
        report: impl Fn(Result<(), &Error>),
    ) {
        let mut connection = SupervisedConnection::new(self.redis.clone());
        while let Err(error) = connection.run(|connection| self.read(connection, &handle, &report)).await {
            pause_after(&error, &report).await;
        }
    }

    async fn send(
        &self,
        mut connection: RedisConnection,
        unsent: &mut Receiver<Message>,
        report: impl Fn(Result<(), &Error>),
    ) -> Result<()> {
        // What has waited for a connection is no longer true.
        while unsent.try_recv().is_ok() {}
        let mut next_renewal = Instant::now();
        let mut messages = Vec::new();
        while unsent.recv_many(&mut messages, MAX_UNSENT).await > 0 {
            let mut commands = redis::pipe();
            for message in messages.drain(..) {
                let mut command = redis::cmd("XADD");
                command.arg(&self.key).arg("MAXLEN").arg("~").arg(KEPT_ENTRIES).arg("*");
                message.add_fields_to(&mut command);
                commands.add_command(command);
            }
            let is_renewal = Instant::now() >= next_renewal;
            if is_renewal {
                next_renewal = Instant::now() + BLOCK;
                commands.cmd("EXPIRE").arg(&self.key).arg(EXPIRY.as_secs());
            }
            within(commands.exec_async(&mut connection)).await?;
            if is_renewal {
                report(Ok(()));
            }
        }
        Ok(())
    }

    async fn read(
        &self,
        mut connection: RedisConnection,
        handle: impl Fn(Vec<Message>) -> Duration,
        report: impl Fn(Result<(), &Error>),
    ) -> Result<()> {
        let mut last_id = None;
        loop {
            let mut command = redis::cmd("XREAD");
            command.arg("COUNT").arg(MAX_READ_ENTRIES).arg("BLOCK").arg(BLOCK.as_millis() as u64);
            command.arg("STREAMS").arg(&self.key).arg(last_id.as_deref().unwrap_or(FROM_NOW));
            let pages: Option<Vec<Page>> = within(command.query_async(&mut connection)).await?;
            // After a silence we start from the end again, since the ids of a new stream may be lower.
            if last_id.take().is_none() {
                report(Ok(()));
            }
            let mut messages = Vec::new();
            for (id, fields) in pages.into_iter().flatten().flat_map(|(_, entries)| entries) {
                last_id = Some(id);
                messages.extend(Message::from_fields(fields));
            }
            let rest = handle(messages);
            if !rest.is_zero() {
                sleep(rest).await;
            }
        }
    }
}

/// Redis has answered, and has said no.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Refusal(String);

async fn within<T>(call: impl Future<Output = RedisResult<T>>) -> Result<T> {
    match timeout(TIMEOUT, call).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(error)) if error.to_string().to_uppercase().contains("NOPERM") => Err(Refusal(error.to_string()).into()),
        // As text, since the library's error repeats itself in its source.
        Ok(Err(error)) => Err(anyhow!("{error}")),
        Err(_) => Err(anyhow!("no answer within {TIMEOUT:?}")),
    }
}

async fn pause_after(error: &Error, report: impl Fn(Result<(), &Error>)) {
    report(Err(error));
    if error.is::<Refusal>() {
        sleep(REFUSAL_PAUSE).await;
    }
}
