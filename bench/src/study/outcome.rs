//! What a run measured. Time in a gateway's queue counts toward TTFT.
//!
//! A refusal misses both targets, but capacity holds only small prompts to TTFT. A large prompt that is
//! refused therefore counts only among the 5% that may miss TPOT.

use std::ops::Range;
use std::time::Duration;

use loadgen::engine::{Engine, Stats};
use loadgen::load::Goals;
use loadgen::workload::LARGE_PROMPT_TOKENS;
use scheduler::Time;

pub const GOALS: Goals = Goals::DEFAULT;
/// The targets are for p99 of TTFT and p95 of TPOT.
const TTFT_MISSES: f64 = 0.01;
const TPOT_MISSES: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub at: Time,
    pub tenant: u32,
    pub prompt_tokens: u32,
    pub served: Option<Served>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Served {
    pub ttft: Duration,
    pub tpot: Duration,
    pub cached_tokens: u32,
}

impl Record {
    pub fn is_large(&self) -> bool {
        self.prompt_tokens > LARGE_PROMPT_TOKENS
    }

    pub fn is_served(&self) -> bool {
        self.served.is_some()
    }

    pub fn is_in_time(&self) -> bool {
        self.meets_ttft() && self.meets_tpot()
    }

    /// A large prompt's target grows with its size.
    pub fn meets_ttft(&self) -> bool {
        self.served.is_some_and(|served| served.ttft <= GOALS.ttft_for(self.prompt_tokens))
    }

    pub fn meets_tpot(&self) -> bool {
        self.served.is_some_and(|served| served.tpot <= GOALS.tpot)
    }
}

/// The whole fleet at one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    at: Time,
    kv_usage: f64,
    output_tokens: u64,
    finished: u64,
    preemptions: u64,
    adapter_hits: u64,
    adapter_loads: u64,
}

impl Sample {
    pub fn of(engines: &[Engine], at: Time) -> Self {
        let sum = |counter: fn(&Stats) -> u64| engines.iter().map(|engine| counter(engine.stats())).sum();
        Self {
            at,
            kv_usage: engines.iter().map(|engine| engine.stats().kv_usage).sum::<f64>() / engines.len() as f64,
            output_tokens: sum(|stats| stats.generation_tokens),
            finished: sum(|stats| stats.finished),
            preemptions: sum(|stats| stats.preemptions),
            adapter_hits: sum(|stats| stats.adapter_hits),
            adapter_loads: sum(|stats| stats.adapter_loads),
        }
    }
}

pub struct Outcome {
    /// In the order of their ends.
    pub records: Vec<Record>,
    pub samples: Vec<Sample>,
    planned: usize,
    ttft_misses: usize,
    tpot_misses: usize,
}

impl Outcome {
    pub fn new(planned: usize) -> Self {
        Self { records: Vec::new(), samples: Vec::new(), planned, ttft_misses: 0, tpot_misses: 0 }
    }

    pub fn push(&mut self, record: Record) {
        self.ttft_misses += usize::from(!record.is_large() && !record.meets_ttft());
        self.tpot_misses += usize::from(!record.meets_tpot());
        self.records.push(record);
    }

    /// The targets cannot hold, however the remaining requests fare.
    pub fn is_lost(&self) -> bool {
        self.exceeds_misses(self.planned, self.planned)
    }

    /// TTFT counts for prompts of up to 4,000 tokens, and TPOT for all.
    pub fn meets_targets(&self) -> bool {
        !self.exceeds_misses(self.records.iter().filter(|record| !record.is_large()).count(), self.records.len())
    }

    fn exceeds_misses(&self, small: usize, all: usize) -> bool {
        self.ttft_misses as f64 > TTFT_MISSES * small as f64 || self.tpot_misses as f64 > TPOT_MISSES * all as f64
    }

    /// The share of the requests `among` for which `holds` is true.
    pub fn share(&self, among: impl Fn(&Record) -> bool, holds: impl Fn(&Record) -> bool) -> f64 {
        let group = || self.records.iter().filter(|record| among(record));
        group().filter(|record| holds(record)).count() as f64 / group().count() as f64
    }

    /// A quantile of TTFT in milliseconds, for the prompts of up to 4,000 tokens that are `among`.
    pub fn ttft_ms(&self, quantile: f64, among: impl Fn(&Record) -> bool) -> f64 {
        let group = self.records.iter().filter(|record| !record.is_large() && among(record));
        let mut times: Vec<_> = group.map(|r| r.served.map_or(f64::INFINITY, |s| s.ttft.as_secs_f64() * 1e3)).collect();
        times.sort_by(f64::total_cmp);
        times.get((times.len() as f64 * quantile) as usize).copied().unwrap_or(f64::NAN)
    }

    /// The share of tokens found in the cache, for prompts of up to 4,000 that arrived in `span`.
    pub fn hit_rate(&self, span: Range<Time>) -> f64 {
        let group = self.records.iter().filter(|record| !record.is_large() && span.contains(&record.at));
        let tokens = group.filter_map(|record| Some((record.served?.cached_tokens, record.prompt_tokens)));
        let (cached, all) = tokens.fold((0.0, 0.0), |sums, (a, b)| (sums.0 + f64::from(a), sums.1 + f64::from(b)));
        cached / all
    }

    pub fn kv_usage(&self) -> f64 {
        self.samples.iter().map(|sample| sample.kv_usage).sum::<f64>() / self.samples.len() as f64
    }

    pub fn output_tokens_per_second(&self) -> f64 {
        self.growth(|sample| sample.output_tokens as f64) / self.growth(|sample| sample.at.as_secs_f64())
    }

    pub fn requests_per_second(&self) -> f64 {
        self.growth(|sample| sample.finished as f64) / self.growth(|sample| sample.at.as_secs_f64())
    }

    pub fn preemptions_per_request(&self) -> f64 {
        self.growth(|sample| sample.preemptions as f64) / self.growth(|sample| sample.finished as f64)
    }

    /// The share of sequences that found their adapter in a slot.
    pub fn adapters_resident(&self) -> f64 {
        let hits = self.growth(|sample| sample.adapter_hits as f64);
        hits / (hits + self.growth(|sample| sample.adapter_loads as f64))
    }

    fn growth(&self, figure: fn(&Sample) -> f64) -> f64 {
        self.samples.first().zip(self.samples.last()).map_or(f64::NAN, |(first, last)| figure(last) - figure(first))
    }
}
