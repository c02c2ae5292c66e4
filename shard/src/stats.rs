//! What one shard has counted. It is private to that shard, which sends a copy when asked.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hdrhistogram::Histogram;

use crate::api::error::Code;

#[derive(Clone, Default)]
pub struct Stats {
    pub pools: BTreeMap<Arc<str>, PoolStats>,
    pub errors: BTreeMap<Code, u64>,
    /// By the cause's name.
    pub tokenizer_fallbacks: BTreeMap<&'static str, u64>,
    pub events: u64,
    /// From a request's last byte to its dispatch.
    pub overhead: Durations,
    /// How late the shard's own timer rings.
    pub loop_delay: Durations,
    pub cpu_time: Duration,
}

#[derive(Clone, Default)]
pub struct PoolStats {
    pub requests: BTreeMap<Outcome, u64>,
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub ttft: Durations,
    pub tpot: Durations,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Completed,
    Cancelled,
    Failed,
    Rejected,
}

impl Outcome {
    pub const ALL: [Self; 4] = [Self::Completed, Self::Cancelled, Self::Failed, Self::Rejected];

    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Cancelled => "cancelled",
            Self::Failed => "failed",
            Self::Rejected => "rejected",
        }
    }
}

impl Stats {
    pub fn pool(&mut self, name: &Arc<str>) -> &mut PoolStats {
        self.pools.entry(Arc::clone(name)).or_default()
    }

    /// Adds another shard's counts.
    pub fn add(&mut self, other: &Self) {
        for (name, other) in &other.pools {
            let pool = self.pool(name);
            add_counts(&mut pool.requests, &other.requests);
            pool.input_tokens += other.input_tokens;
            pool.output_tokens += other.output_tokens;
            pool.ttft.add(&other.ttft);
            pool.tpot.add(&other.tpot);
        }
        add_counts(&mut self.errors, &other.errors);
        add_counts(&mut self.tokenizer_fallbacks, &other.tokenizer_fallbacks);
        self.events += other.events;
        self.overhead.add(&other.overhead);
        self.loop_delay.add(&other.loop_delay);
        self.cpu_time += other.cpu_time;
    }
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

    fn add(&mut self, other: &Self) {
        self.microseconds.add(&other.microseconds).expect("equal bounds");
        self.sum += other.sum;
    }
}
