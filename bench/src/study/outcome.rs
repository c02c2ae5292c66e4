//! What a run measured. Time in a gateway's queue counts toward TTFT.

use std::ops::Range;
use std::time::Duration;

use loadgen::engine::{Server, Stats};
use loadgen::load::Goals;
use loadgen::workload::LARGE_PROMPT_TOKENS;
use scheduler::Time;
use scheduler::sizing::Need;

/// The targets are for p99 of TTFT and p95 of TPOT.
const TTFT_MISSES: f64 = 0.01;
const TPOT_MISSES: f64 = 0.05;
/// Of small and of large prompts alike, fewer than this may be refused.
pub const MAX_REFUSED: f64 = 0.001;

/// What a run is held to.
#[derive(Clone, Copy)]
pub struct Standard {
    pub goals: Goals,
    /// Whether capacity also holds prompts of over 4,000 tokens to their TTFT, which grows with their size.
    pub times_large_prompts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Record {
    pub at: Time,
    pub ended: Time,
    pub tenant: u32,
    pub prompt_tokens: u32,
    pub first_replica: Option<usize>,
    pub is_split: bool,
    /// It was taken away from a replica that was working on it.
    pub was_restarted: bool,
    /// What those replicas had done for it, with an output token as two of the prompt's.
    pub discarded_work: u64,
    /// If a replica swallowed it: by how much its first token missed the forecast.
    pub swallowed_for: Option<Duration>,
    pub fate: Fate,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Served(Served),
    Refused,
    /// With an error, or by a silence that its client gave up on.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Served {
    pub ttft: Duration,
    pub tpot: Duration,
    pub cached_tokens: u32,
    pub output_tokens: u32,
}

impl Record {
    pub fn is_large(&self) -> bool {
        self.prompt_tokens > LARGE_PROMPT_TOKENS
    }

    pub fn is_served(&self) -> bool {
        self.served().is_some()
    }

    pub fn served(&self) -> Option<Served> {
        if let Fate::Served(served) = self.fate { Some(served) } else { None }
    }

    pub fn is_in_time(&self, goals: Goals) -> bool {
        self.meets_ttft(goals) && self.meets_tpot(goals)
    }

    /// A large prompt's target grows with its size.
    pub fn meets_ttft(&self, goals: Goals) -> bool {
        self.served().is_some_and(|served| served.ttft <= goals.ttft_for(self.prompt_tokens))
    }

    pub fn meets_tpot(&self, goals: Goals) -> bool {
        self.served().is_some_and(|served| served.tpot <= goals.tpot)
    }
}

/// The whole fleet at one moment.
#[derive(Clone, Copy)]
pub struct Sample {
    pub at: Time,
    /// By role.
    pub needs: [Need; 2],
    kv_usage: f64,
    output_tokens: u64,
    finished: u64,
    running: u64,
    preemptions: u64,
    adapter_hits: u64,
    adapter_loads: u64,
}

impl Sample {
    pub fn of(servers: &[Server], needs: [Need; 2], at: Time) -> Self {
        let stats = || servers.iter().map(|server| server.engine().stats());
        let sum = |counter: fn(&Stats) -> u64| stats().map(counter).sum();
        Self {
            at,
            needs,
            kv_usage: stats().map(|stats| stats.kv_usage).sum::<f64>() / servers.len() as f64,
            output_tokens: sum(|stats| stats.generation_tokens),
            finished: sum(|stats| stats.finished),
            running: sum(|stats| stats.running as u64),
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
    pub standard: Standard,
    planned: usize,
    ttft_misses: usize,
    tpot_misses: usize,
}

impl Outcome {
    pub fn new(planned: usize, standard: Standard) -> Self {
        Self { records: Vec::new(), samples: Vec::new(), standard, planned, ttft_misses: 0, tpot_misses: 0 }
    }

    pub fn push(&mut self, record: Record) {
        self.ttft_misses += usize::from(self.is_timed(&record) && !record.meets_ttft(self.standard.goals));
        self.tpot_misses += usize::from(!record.meets_tpot(self.standard.goals));
        self.records.push(record);
    }

    /// The targets cannot hold, however the remaining requests fare.
    pub fn is_lost(&self) -> bool {
        self.exceeds_misses(self.planned, self.planned)
    }

    pub fn meets_targets(&self) -> bool {
        let timed = self.records.iter().filter(|record| self.is_timed(record)).count();
        !self.exceeds_misses(timed, self.records.len()) && self.most_refused() < MAX_REFUSED
    }

    /// The share of small or of large prompts that were not served, whichever is higher.
    pub fn most_refused(&self) -> f64 {
        let refused = |is_large| self.share(|record| record.is_large() == is_large, |record| !record.is_served());
        refused(false).max(refused(true))
    }

    fn is_timed(&self, record: &Record) -> bool {
        self.standard.times_large_prompts || !record.is_large()
    }

    fn exceeds_misses(&self, timed: usize, all: usize) -> bool {
        self.ttft_misses as f64 > TTFT_MISSES * timed as f64 || self.tpot_misses as f64 > TPOT_MISSES * all as f64
    }

    /// The share of the requests `among` that met both goals.
    pub fn in_time(&self, among: impl Fn(&Record) -> bool) -> f64 {
        self.share(among, |record| record.is_in_time(self.standard.goals))
    }

    /// When the first measured request came.
    pub fn start(&self) -> Time {
        self.records.iter().map(|record| record.at).min().unwrap_or_default()
    }

    /// The share of the requests `among` for which `holds` is true.
    pub fn share(&self, among: impl Fn(&Record) -> bool, holds: impl Fn(&Record) -> bool) -> f64 {
        let group = || self.records.iter().filter(|record| among(record));
        group().filter(|record| holds(record)).count() as f64 / group().count() as f64
    }

    /// A quantile of TTFT in milliseconds, for the prompts of up to 4,000 tokens that are `among`.
    pub fn ttft_ms(&self, quantile: f64, among: impl Fn(&Record) -> bool) -> f64 {
        self.quantile_ms(quantile, |record| !record.is_large() && among(record), |served| served.ttft)
    }

    /// A request that was not served took for ever.
    pub fn quantile_ms(&self, quantile: f64, among: impl Fn(&Record) -> bool, time: fn(Served) -> Duration) -> f64 {
        let milliseconds = |record: &Record| record.served().map_or(f64::INFINITY, |it| time(it).as_secs_f64() * 1e3);
        let mut times = Vec::from_iter(self.records.iter().filter(|record| among(record)).map(milliseconds));
        times.sort_by(f64::total_cmp);
        times.get((times.len() as f64 * quantile) as usize).copied().unwrap_or(f64::NAN)
    }

    /// The share of tokens found in the cache, for prompts of up to 4,000 that arrived in `span`.
    pub fn hit_rate(&self, span: Range<Time>) -> f64 {
        self.cache_hits(|record| !record.is_large() && span.contains(&record.at))
    }

    /// The share of tokens found in the cache, for the prompts that are `among`.
    pub fn cache_hits(&self, among: impl Fn(&Record) -> bool) -> f64 {
        let group = self.records.iter().filter(|record| among(record));
        let tokens = group.filter_map(|record| Some((record.served()?.cached_tokens, record.prompt_tokens)));
        let (cached, all) = tokens.fold((0.0, 0.0), |sums, (a, b)| (sums.0 + f64::from(a), sums.1 + f64::from(b)));
        cached / all
    }

    pub fn kv_usage(&self) -> f64 {
        self.samples.iter().map(|sample| sample.kv_usage).sum::<f64>() / self.samples.len() as f64
    }

    pub fn running(&self) -> f64 {
        self.samples.iter().map(|sample| sample.running as f64).sum::<f64>() / self.samples.len() as f64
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
