//! One connection's exchanges of entries with the other gateways, through Redis.
//!
//! Redis is only where they meet. Each gateway has everything, and after any break it sends and reads
//! everything again, so a Redis that has lost some or all of its data loses nothing.

use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result};
use redis::{FromRedisValue, ParsingError, RedisWrite, ToRedisArgs, Value};

use super::entries::{PAGE, StateEntry};
use crate::config::quota::QuotaConfig;
use crate::redis::{RedisConnection, Script};

/// A gateway that has not called for this long is taken to be dead.
pub const LEASE: Duration = Duration::from_secs(5);
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
const STAMP_DIGITS: usize = 19;

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("mirror.lua")));

pub struct StateMirror {
    connection: RedisConnection,
    entries_key: String,
    changes_key: String,
    process: String,
    /// The process that had our `state` folder before, which has ended. Redis is told so once.
    dead_process: Option<String>,
    /// Redis's name for the data that it has had since it last lost any. There is none before the first reply.
    epoch: Option<String>,
    calls: u64,
    /// Redis counts its changes, and we have had them up to here.
    seen: u64,
}

pub struct MirrorCall {
    pub entries: Vec<StateEntry>,
    /// The names of entries to delete.
    pub forgotten: Vec<String>,
    /// Whether those are all that there is to send. Only such a call acknowledges what we have read.
    pub is_whole: bool,
    pub is_last: bool,
}

pub struct MirrorReply {
    /// Redis may lack anything that it was sent before.
    pub starts_over: bool,
    pub entries: Vec<StateEntry>,
    /// Redis's count of changes, as far as we now have them.
    pub seen: u64,
    /// Whether Redis has no more changes for us.
    pub is_whole: bool,
    pub others: Vec<LiveGateway>,
    /// Whether a gateway has lately fallen silent without saying that it stops.
    pub is_anyone_silent: bool,
    epoch: String,
}

pub struct LiveGateway {
    pub process: String,
    /// The count up to which it has Redis's changes in force.
    pub applied: u64,
}

impl StateMirror {
    pub fn new(connection: RedisConnection, quota: &QuotaConfig, process: &str, dead_process: Option<String>) -> Self {
        Self {
            connection,
            // The braces keep both keys on one node of a Cluster.
            entries_key: quota.key("{state}:entries"),
            changes_key: quota.key("{state}:changes"),
            process: process.to_owned(),
            dead_process,
            epoch: None,
            calls: 0,
            seen: 0,
        }
    }

    /// The entries of the last reply must be in force by now.
    pub async fn exchange(&mut self, call: MirrorCall) -> Result<MirrorReply> {
        self.calls += 1;
        let keys = [self.entries_key.as_str(), self.changes_key.as_str()];
        let arguments = MirrorArguments { mirror: self, call, new_epoch: format!("{:016x}", fastrand::u64(..)) };
        let calling = SCRIPT.run::<MirrorReply>(self.connection.clone(), &keys, arguments);
        let reply = tokio::time::timeout(CALL_TIMEOUT, calling).await.context("Redis does not answer")??;
        self.dead_process = None;
        self.epoch = Some(reply.epoch.clone());
        self.seen = reply.seen;
        Ok(reply)
    }
}

struct MirrorArguments<'a> {
    mirror: &'a StateMirror,
    call: MirrorCall,
    /// For Redis to take, should it have lost data.
    new_epoch: String,
}

impl ToRedisArgs for MirrorArguments<'_> {
    fn write_redis_args<W: ?Sized + RedisWrite>(&self, out: &mut W) {
        let Self { mirror, call, new_epoch } = self;
        let lease = if call.is_last { Duration::ZERO } else { LEASE };
        let applied = if call.is_whole { mirror.seen } else { 0 };
        mirror.process.write_redis_args(out);
        mirror.calls.write_redis_args(out);
        lease.as_millis().write_redis_args(out);
        mirror.dead_process.as_deref().unwrap_or_default().write_redis_args(out);
        mirror.epoch.as_deref().unwrap_or_default().write_redis_args(out);
        new_epoch.write_redis_args(out);
        mirror.seen.write_redis_args(out);
        applied.write_redis_args(out);
        PAGE.write_redis_args(out);
        for entry in &call.entries {
            entry.name.write_redis_args(out);
            format!("{:0STAMP_DIGITS$}{}", entry.stamp, entry.value).write_redis_args(out);
        }
        // The script deletes an entry that is given no text.
        for name in &call.forgotten {
            name.write_redis_args(out);
            "".write_redis_args(out);
        }
    }
}

impl FromRedisValue for MirrorReply {
    fn from_redis_value(value: Value) -> Result<Self, ParsingError> {
        let (epoch, starts_over, seen, news, others, silent) = FromRedisValue::from_redis_value(value)?;
        let news = Vec::<(Vec<u8>, Vec<u8>)>::from_redis_value(news)?;
        let others = Vec::<(String, u64)>::from_redis_value(others)?;
        Ok(Self {
            starts_over,
            is_whole: news.len() < PAGE,
            entries: news.into_iter().filter_map(|(name, text)| read_entry(name, &text)).collect(),
            seen,
            others: others.into_iter().map(|(process, applied)| LiveGateway { process, applied }).collect(),
            is_anyone_silent: u64::from_redis_value(silent)? > 0,
            epoch,
        })
    }
}

fn read_entry(name: Vec<u8>, text: &[u8]) -> Option<StateEntry> {
    let (stamp, value) = text.split_at_checked(STAMP_DIGITS)?;
    Some(StateEntry {
        name: String::from_utf8(name).ok()?,
        stamp: str::from_utf8(stamp).ok()?.parse().ok()?,
        value: String::from_utf8_lossy(value).into_owned(),
    })
}
