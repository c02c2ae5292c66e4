//! Keeps the entries in step with the other gateways', and learns how far those have heard of ours.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Error, Result};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use super::entries::{Cursor, EntryOrigin, PAGE};
use super::mirror::{LEASE, LiveGateway, MirrorCall, StateMirror};
use super::spend::WhichMeters;
use super::{Sharing, Tenants};
use crate::config::quota::QuotaConfig;
use crate::redis::{RedisConnection, SupervisedConnection};

const INTERVAL: Duration = Duration::from_millis(100);
/// To acknowledge news, or while somebody waits for the others to.
const HURRIED_INTERVAL: Duration = Duration::from_millis(10);
/// How long a change waits for a Redis that is out of reach.
const OUTAGE_PATIENCE: Duration = Duration::from_millis(500);
/// Otherwise a change waits until a dead gateway's lease is over.
const HEARING_PATIENCE: Duration = LEASE.saturating_add(Duration::from_secs(2));

/// Whether every other live gateway has a change in force.
#[derive(Clone, Copy, PartialEq)]
pub enum SharingOutcome {
    NoRedis,
    Confirmed,
    Unconfirmed,
}

/// How far one Redis, since it last lost anything, has taken our entries to the others.
struct SharingProgress {
    sent: Cursor,
    /// Whether Redis has shown that it remembers our calls.
    is_listed: bool,
    on_the_way: VecDeque<SentEntries>,
    /// The number of our last entry that every other gateway has.
    heard: u64,
    /// Until then, a gateway that Redis does not list may only have yet to call it again.
    doubt_until: Instant,
}

/// A gateway that has applied `redis_count` changes has our entries up to `last_number`.
struct SentEntries {
    last_number: u64,
    redis_count: u64,
}

impl SharingOutcome {
    /// The field `shared` of a reply.
    pub fn to_json(self) -> Value {
        match self {
            Self::NoRedis => Value::Null,
            Self::Confirmed => Value::Bool(true),
            Self::Unconfirmed => Value::Bool(false),
        }
    }
}

impl Tenants {
    pub(super) async fn keep_sharing(&self) {
        if *self.sharing.borrow() == Sharing::Alone {
            return;
        }
        let config = Arc::clone(&self.lock().roster.file.config);
        let Some(redis) = &config.quota.redis else { return };
        let share = |connection| self.share(connection, &config.quota);
        let note_outage = |error: Error| self.note_outage(&error);
        SupervisedConnection::new(redis.clone()).keep_running(share, note_outage).await;
        self.sharing.send_replace(Sharing::Left);
    }

    fn note_outage(&self, error: &Error) {
        let before = self.sharing.send_replace(Sharing::OutOfReach);
        if before != Sharing::OutOfReach {
            tracing::warn!(error = format!("{error:#}"), "keys, tenants and spend are not being shared");
        }
    }

    /// Ends without an error only when the process is stopping.
    async fn share(&self, connection: RedisConnection, quota: &QuotaConfig) -> Result<()> {
        let mut mirror = StateMirror::new(connection, quota, &self.process, self.dead_process.clone());
        let mut progress = self.start_over();
        let mut was_hurried = false;
        loop {
            let (call, sent) = self.next_call(&progress);
            let MirrorCall { is_whole: has_sent_all, is_last, .. } = call;
            let reply = mirror.exchange(call).await?;
            let has_news = self.merge(reply.entries, EntryOrigin::Redis);
            if reply.starts_over {
                progress = self.start_over();
                continue;
            }
            if is_last {
                return Ok(());
            }
            progress.sent = sent;
            progress.is_listed = true;
            if !has_sent_all || !reply.is_whole {
                continue;
            }
            progress.on_the_way.push_back(SentEntries { last_number: sent.number, redis_count: reply.seen });
            self.note_others(&mut progress, reply.others);
            let in_step = Sharing::InStep { heard: progress.heard, is_anyone_silent: reply.is_anyone_silent };
            self.sharing.send_replace(in_step);

            // Never twice in a row, or busy gateways would keep each other hurrying.
            was_hurried = has_news && !was_hurried;
            let is_awaited = self.sharing.receiver_count() > 0;
            let pause = if was_hurried || is_awaited { HURRIED_INTERVAL } else { INTERVAL };
            let _ = timeout(pause, self.has_unsent.notified()).await;
        }
    }

    fn start_over(&self) -> SharingProgress {
        SharingProgress {
            sent: self.lock().roster.entries.start_over(),
            is_listed: false,
            on_the_way: VecDeque::new(),
            heard: 0,
            doubt_until: Instant::now() + LEASE,
        }
    }

    /// The meters are read anew, since whoever gets our acknowledgement must also learn what we had reserved by then.
    fn next_call(&self, progress: &SharingProgress) -> (MirrorCall, Cursor) {
        self.read_meters(WhichMeters::WithBudget);
        let inner = &mut *self.lock();
        let (entries, sent) = inner.roster.entries.page_for(EntryOrigin::Redis, progress.sent);
        let forgotten = inner.forgotten.split_off(inner.forgotten.len().saturating_sub(PAGE));
        let is_whole = sent.number == inner.roster.entries.last_number();
        let is_last = is_whole && progress.is_listed && inner.is_stopping;
        (MirrorCall { entries, forgotten, is_whole, is_last }, sent)
    }

    fn note_others(&self, progress: &mut SharingProgress, others: Vec<LiveGateway>) {
        let least_applied = others.iter().map(|other| other.applied).min().unwrap_or(u64::MAX);
        let listed = BTreeSet::from_iter(others.into_iter().map(|other| other.process));
        let mut inner = self.lock();
        let is_anyone_missing = Instant::now() < progress.doubt_until && !inner.peers.is_subset(&listed);
        if is_anyone_missing {
            inner.peers.extend(listed);
        } else {
            inner.peers = listed;
        }
        inner.count_others(&self.quotas);

        if !is_anyone_missing {
            while let Some(sent) = progress.on_the_way.pop_front_if(|sent| sent.redis_count <= least_applied) {
                progress.heard = sent.last_number;
                inner.roster.spend.note_heard(sent.last_number);
            }
        }
        if inner.roster.keys.are_awaited {
            inner.roster.keys.are_awaited = false;
            self.publish(&mut inner);
        }
    }

    /// A silent gateway may still be serving, out of Redis's reach.
    pub(super) fn is_anyone_silent(&self) -> bool {
        matches!(*self.sharing.borrow(), Sharing::InStep { is_anyone_silent: true, .. })
    }

    /// Waits for every live gateway to have all of our present entries in force.
    pub(super) async fn await_others(&self) -> SharingOutcome {
        if *self.sharing.borrow() == Sharing::Alone {
            return SharingOutcome::NoRedis;
        }
        let number = self.lock().roster.entries.last_number();
        let is_heard = |sharing: &Sharing| matches!(*sharing, Sharing::InStep { heard, .. } if heard >= number);
        let mut sharing = self.sharing.subscribe();
        self.has_unsent.notify_one();
        let _ = timeout(OUTAGE_PATIENCE, sharing.wait_for(is_heard)).await;
        let is_over = |sharing: &Sharing| is_heard(sharing) || *sharing == Sharing::OutOfReach;
        let last = timeout(HEARING_PATIENCE, sharing.wait_for(is_over)).await;
        match last {
            Ok(Ok(sharing)) if is_heard(&sharing) => SharingOutcome::Confirmed,
            _ => SharingOutcome::Unconfirmed,
        }
    }
}
