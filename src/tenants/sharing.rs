//! Keeps the entries in step with the other gateways', and learns how far those have heard of ours.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep, timeout};

use super::entries::{Cursor, Origin, PAGE};
use super::mirror::{Call, LEASE, Mirror, Reply};
use super::{Sharing, Tenants};
use crate::config::quota::QuotaConfig;
use crate::config::redis::RedisConfig;

const INTERVAL: Duration = Duration::from_millis(100);
/// To acknowledge news, or while somebody waits for the others to.
const HURRIED_INTERVAL: Duration = Duration::from_millis(10);
const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// A change waits this long for a Redis that is out of reach, and otherwise until a dead gateway's lease is over.
const OUTAGE_PATIENCE: Duration = Duration::from_millis(500);
const HEARING_PATIENCE: Duration = LEASE.saturating_add(Duration::from_secs(2));

/// How far one Redis, since it last lost anything, has taken our entries to the others.
struct Progress {
    sent: Cursor,
    /// Whether Redis has shown that it remembers our calls.
    is_listed: bool,
    /// The numbers of entries that have been sent, each with Redis's count at the time.
    on_the_way: VecDeque<(u64, u64)>,
    heard: u64,
    /// Until then, a gateway that Redis does not list may only have yet to call it again.
    doubt_until: Instant,
}

impl Tenants {
    pub(super) async fn keep_sharing(&self, redis: &RedisConfig, quota: &QuotaConfig) {
        while let Err(error) = self.share(redis, quota).await {
            if self.sharing.send_replace(Sharing::OutOfReach) != Sharing::OutOfReach {
                tracing::warn!(error = format!("{error:#}"), "keys, tenants and spend are not being shared");
            }
            sleep(RETRY_PAUSE).await;
        }
        self.sharing.send_replace(Sharing::Left);
    }

    /// Ends without an error only when the process is stopping.
    async fn share(&self, redis: &RedisConfig, quota: &QuotaConfig) -> Result<()> {
        let mut mirror = Mirror::connect(redis, quota, &self.process, &self.dead_process).await?;
        let mut progress = self.start_over();
        let mut was_hurried = false;
        loop {
            let (call, sent) = self.next_call(&progress);
            let Call { is_whole, is_last, .. } = call;
            let Reply { starts_over, entries, count, others, is_anyone_silent } = mirror.exchange(call).await?;
            let has_news = self.merge(entries, Origin::Redis);
            if starts_over {
                progress = self.start_over();
                continue;
            }
            if is_last {
                return Ok(());
            }
            progress.sent = sent;
            progress.is_listed = true;
            let Some(count) = count.filter(|_| is_whole) else { continue };
            self.note_others(&mut progress, count, others);
            self.sharing.send_replace(Sharing::InStep { heard: progress.heard, is_anyone_silent });

            // Never twice in a row, or busy gateways would keep each other hurrying.
            was_hurried = has_news && !was_hurried;
            let is_awaited = self.sharing.receiver_count() > 0;
            let pause = if was_hurried || is_awaited { HURRIED_INTERVAL } else { INTERVAL };
            let _ = timeout(pause, self.has_unsent.notified()).await;
        }
    }

    fn start_over(&self) -> Progress {
        let sent = self.lock().entries.start_over();
        Progress { sent, is_listed: false, on_the_way: VecDeque::new(), heard: 0, doubt_until: Instant::now() + LEASE }
    }

    /// The meters are read anew, since whoever gets our acknowledgement must also learn what we had reserved by then.
    fn next_call(&self, progress: &Progress) -> (Call, Cursor) {
        self.read_meters(false);
        let inner = &mut *self.lock();
        let (entries, sent) = inner.entries.page_for(Origin::Redis, progress.sent);
        let forgotten = inner.forgotten.split_off(inner.forgotten.len().saturating_sub(PAGE));
        let is_whole = sent.number == inner.entries.last_number();
        (Call { entries, forgotten, is_whole, is_last: is_whole && progress.is_listed && inner.is_stopping }, sent)
    }

    fn note_others(&self, progress: &mut Progress, count: u64, others: Vec<(String, u64)>) {
        let least_applied = others.iter().map(|(_, applied)| *applied).min().unwrap_or(u64::MAX);
        let listed = BTreeSet::from_iter(others.into_iter().map(|(process, _)| process));
        let mut inner = self.lock();
        let is_anyone_missing = Instant::now() < progress.doubt_until && !inner.peers.is_subset(&listed);
        if is_anyone_missing {
            inner.peers.extend(listed);
        } else {
            inner.peers = listed;
        }
        inner.count_others(&self.quotas);

        progress.on_the_way.push_back((progress.sent.number, count));
        while !is_anyone_missing
            && let Some((number, _)) = progress.on_the_way.pop_front_if(|(_, count)| *count <= least_applied)
        {
            progress.heard = number;
            inner.roster.spend.note_heard(number);
        }
        if inner.roster.keys.are_awaited {
            inner.roster.keys.are_awaited = false;
            self.publish(&inner);
        }
    }

    /// Such a gateway may still be serving, out of Redis's reach.
    pub(super) fn is_anyone_silent(&self) -> bool {
        matches!(*self.sharing.borrow(), Sharing::InStep { is_anyone_silent: true, .. })
    }

    /// Whether every live gateway has all of our present entries in force, or `None` where there is no Redis.
    pub(super) async fn await_others(&self) -> Option<bool> {
        if *self.sharing.borrow() == Sharing::Alone {
            return None;
        }
        let number = self.lock().entries.last_number();
        let is_heard = |sharing: &Sharing| matches!(*sharing, Sharing::InStep { heard, .. } if heard >= number);
        let mut sharing = self.sharing.subscribe();
        self.has_unsent.notify_one();
        let _ = timeout(OUTAGE_PATIENCE, sharing.wait_for(is_heard)).await;
        let is_over = |sharing: &Sharing| is_heard(sharing) || *sharing == Sharing::OutOfReach;
        let last = timeout(HEARING_PATIENCE, sharing.wait_for(is_over)).await;
        Some(matches!(last, Ok(Ok(sharing)) if is_heard(&sharing)))
    }
}
