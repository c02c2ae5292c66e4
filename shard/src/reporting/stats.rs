//! What one shard has counted. The counts are private to that shard, which sends a copy when asked.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hdrhistogram::Histogram;
use scheduler::Time;
use scheduler::request::Tier;
use scheduler::retry::Fault;
use scheduler::router::Considered;

use super::punctuality::{Holdup, Latency, TargetTally};
use super::record::{Lack, Outcome};
use crate::api::error::Code;

/// Explaining a decision among many replicas costs more than making it, so a busy shard takes samples.
const DECISION_INTERVAL: Duration = Duration::from_millis(20);
const MAX_DECISIONS: usize = 64;
/// Decisions are explained for this long after somebody has asked for them.
pub(crate) const EXPLAINING: Duration = Duration::from_secs(600);
/// Callers with no valid key get a line this often on each shard, after a burst.
const STRANGER_INTERVAL: Duration = Duration::from_secs(1);
const STRANGER_BURST: u32 = 10;
/// At this many kinds of refusal, their counts start again, and the page's are too low for a minute.
const MAX_REFUSAL_KINDS: usize = 4096;

#[derive(Clone, Default)]
pub struct Stats {
    pub pools: BTreeMap<Arc<str>, PoolStats>,
    pub errors: BTreeMap<Code, u64>,
    pub refusals: BTreeMap<Refusal, u64>,
    /// By the cause's name.
    pub tokenizer_fallbacks: BTreeMap<&'static str, u64>,
    pub events: u64,
    /// From a request's last byte to its dispatch.
    pub overhead: Durations,
    /// How late the shard's own timer rings.
    pub loop_delay: Durations,
    pub cpu_time: Duration,
    /// Oldest first.
    pub decisions: VecDeque<Arc<Decision>>,
    pub(crate) explains_until: Time,
    pub(crate) next_decision: Time,
    pub(crate) next_stranger: Time,
    pub(crate) unlogged_strangers: u64,
}

/// A kind of refusal that no limit made. Those that a limit made are counted with their tenant.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Refusal {
    pub tenant: Arc<str>,
    pub cause: &'static str,
    /// Only if it was the key that was refused.
    pub key_id: Option<Arc<str>>,
}

/// Why a request went where it did.
pub struct Decision {
    pub time: SystemTime,
    pub request_id: String,
    pub tenant: Arc<str>,
    pub pool: Arc<str>,
    pub prompt_tokens: u64,
    pub queued: Duration,
    pub candidates: Vec<Considered>,
}

#[derive(Clone, Default)]
pub struct PoolStats {
    pub requests: BTreeMap<Outcome, u64>,
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// The differences between the engine's prompt counts and those that we took to be exact.
    pub drift_tokens: u64,
    pub retries: BTreeMap<Fault, u64>,
    pub resumes: u64,
    /// Attempts at background work that gave way.
    pub stops: u64,
    /// Requests that went on to another pool.
    pub moves: BTreeMap<Lack, u64>,
    /// Requests whose prefill ran on another replica.
    pub splits: u64,
    /// Those of them that had to start again without that prefill.
    pub failed_splits: u64,
    pub queue_time: Durations,
    /// By the tier's name.
    pub tiers: BTreeMap<Option<Arc<str>>, TierStats>,
    /// Requests that failed, were turned away or were given up on through no fault of their own, by their error's
    /// code, or as `hung` or `abandoned`.
    pub unserved: BTreeMap<(&'static str, Holdup), u64>,
    /// Requests that a limit of their tenant's refused.
    pub limited: u64,
    /// Requests that were left before their first output was due.
    pub left_early: u64,
}

/// The arrays are by [`Latency`].
#[derive(Clone, Default)]
pub struct TierStats {
    /// As of the tier's last request.
    pub tier: Option<Tier>,
    /// As clients saw them. For one that gave up, the time that it had waited.
    pub times: [Durations; Latency::ALL.len()],
    pub tallies: [TargetTally; Latency::ALL.len()],
    /// Requests that have ended.
    pub requests: u64,
    /// What those were billed, in and out.
    pub tokens: u64,
    /// Requests that are in the pool's `unserved`.
    pub unserved: u64,
}

impl Stats {
    pub fn pool(&mut self, name: &Arc<str>) -> &mut PoolStats {
        self.pools.entry(Arc::clone(name)).or_default()
    }

    /// Allows a burst of [`MAX_DECISIONS`], so that light traffic is explained in full.
    pub(crate) fn wants_decision(&mut self, now: Time) -> bool {
        now < self.explains_until && take_turn(&mut self.next_decision, DECISION_INTERVAL, MAX_DECISIONS as u32, now)
    }

    /// If this stranger is to be logged, gives how many since the last were not.
    pub(crate) fn may_log_stranger(&mut self, now: Time) -> Option<u64> {
        if take_turn(&mut self.next_stranger, STRANGER_INTERVAL, STRANGER_BURST, now) {
            Some(std::mem::take(&mut self.unlogged_strangers))
        } else {
            self.unlogged_strangers += 1;
            None
        }
    }

    pub(crate) fn count_refusal(&mut self, refusal: Refusal) {
        if self.refusals.len() == MAX_REFUSAL_KINDS && !self.refusals.contains_key(&refusal) {
            self.refusals.clear();
        }
        *self.refusals.entry(refusal).or_default() += 1;
    }

    pub(crate) fn add_decision(&mut self, decision: Decision) {
        if self.decisions.len() == MAX_DECISIONS {
            self.decisions.pop_front();
        }
        self.decisions.push_back(Arc::new(decision));
    }

    /// Adds another shard's counts.
    pub fn add(&mut self, other: &Self) {
        for (name, other) in &other.pools {
            self.pool(name).add(other);
        }
        add_counts(&mut self.errors, &other.errors);
        add_counts(&mut self.refusals, &other.refusals);
        add_counts(&mut self.tokenizer_fallbacks, &other.tokenizer_fallbacks);
        self.events += other.events;
        self.overhead.add(&other.overhead);
        self.loop_delay.add(&other.loop_delay);
        self.cpu_time += other.cpu_time;
        self.decisions.extend(other.decisions.iter().cloned());
    }
}

impl PoolStats {
    /// Of every tier.
    pub fn times(&self, latency: Latency) -> Durations {
        let mut all = Durations::default();
        for tier in self.tiers.values() {
            all.add(&tier.times[latency as usize]);
        }
        all
    }

    fn add(&mut self, other: &Self) {
        add_counts(&mut self.requests, &other.requests);
        self.input_tokens += other.input_tokens;
        self.output_tokens += other.output_tokens;
        self.drift_tokens += other.drift_tokens;
        add_counts(&mut self.retries, &other.retries);
        self.resumes += other.resumes;
        self.stops += other.stops;
        add_counts(&mut self.moves, &other.moves);
        self.splits += other.splits;
        self.failed_splits += other.failed_splits;
        self.queue_time.add(&other.queue_time);
        for (name, other) in &other.tiers {
            self.tiers.entry(name.clone()).or_default().add(other);
        }
        add_counts(&mut self.unserved, &other.unserved);
        self.limited += other.limited;
        self.left_early += other.left_early;
    }
}

impl TierStats {
    fn add(&mut self, other: &Self) {
        self.tier = other.tier;
        for latency in Latency::ALL {
            let index = latency as usize;
            self.times[index].add(&other.times[index]);
            self.tallies[index] = self.tallies[index].combine(other.tallies[index], u64::saturating_add);
        }
        self.requests += other.requests;
        self.tokens += other.tokens;
        self.unserved += other.unserved;
    }
}

/// Allows one turn in each `interval`, after a `burst`.
fn take_turn(next: &mut Time, interval: Duration, burst: u32, now: Time) -> bool {
    let has_turn = *next < now + interval * burst;
    if has_turn {
        *next = now.max(*next) + interval;
    }
    has_turn
}

fn add_counts<K: Ord + Clone>(totals: &mut BTreeMap<K, u64>, counts: &BTreeMap<K, u64>) {
    for (key, count) in counts {
        *totals.entry(key.clone()).or_default() += count;
    }
}

/// Durations from a microsecond to an hour, to within 1%.
#[derive(Clone)]
pub struct Durations {
    microseconds: Histogram<u64>,
    pub sum: Duration,
}

impl Default for Durations {
    fn default() -> Self {
        Self { microseconds: Histogram::new_with_max(3_600_000_000, 2).expect("valid bounds"), sum: Duration::ZERO }
    }
}

impl Durations {
    pub fn record(&mut self, duration: Duration) {
        self.microseconds.saturating_record(duration.as_micros() as u64);
        self.sum += duration;
    }

    pub fn count(&self) -> u64 {
        self.microseconds.len()
    }

    pub fn count_up_to(&self, bound: Duration) -> u64 {
        self.microseconds.count_between(0, bound.as_micros() as u64)
    }

    pub fn quantile(&self, quantile: f64) -> Option<Duration> {
        (self.count() > 0).then(|| Duration::from_micros(self.microseconds.value_at_quantile(quantile)))
    }

    /// What has been recorded since `earlier`, which is an older copy.
    pub fn since(&self, earlier: &Self) -> Self {
        let mut microseconds = self.microseconds.clone();
        microseconds.subtract(&earlier.microseconds).expect("counts only grow");
        Self { microseconds, sum: self.sum - earlier.sum }
    }

    fn add(&mut self, other: &Self) {
        self.microseconds.add(&other.microseconds).expect("equal bounds");
        self.sum += other.sum;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn refusals_of_any_number_of_tenants_take_bounded_room() {
        let refusal = |tenant: usize| Refusal { tenant: tenant.to_string().into(), cause: "overloaded", key_id: None };
        let mut stats = Stats::default();
        for tenant in (0..MAX_REFUSAL_KINDS).chain([0]) {
            stats.count_refusal(refusal(tenant));
        }
        assert_eq!((stats.refusals.len(), stats.refusals[&refusal(0)]), (MAX_REFUSAL_KINDS, 2));
        stats.count_refusal(refusal(MAX_REFUSAL_KINDS));
        assert_eq!(stats.refusals.len(), 1);
    }
}
