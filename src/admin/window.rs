//! Shards count only since start-up, so recent traffic is the difference between two copies of their counts.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use scheduler::engine::{Engine, EngineId};
use scheduler::failings::{Counts, Failing};
use shard::api::error::Code;
use shard::clock;
use shard::limits::allowance::LIMITS;
use shard::reporting::punctuality::Holdup;
use shard::reporting::stats::{Durations, PoolStats, Refusal, Stats, TierStats};
use shard::table::tenant::Tenant;

use crate::fleet::scrape::EngineScrape;
use crate::fleet::{EngineState, PoolState, ReplicaState};
use crate::table::Running;

/// What was counted within a window.
#[derive(Default)]
pub struct RecentTraffic {
    pub requests: u64,
    pub output_tokens: u64,
    pub queue_time: Durations,
    pub tiers: BTreeMap<Option<Arc<str>>, TierStats>,
    pub unserved: BTreeMap<(&'static str, Holdup), u64>,
    pub limited: u64,
    pub left_early: u64,
    pub splits: u64,
}

/// The counters at one moment.
pub struct WindowSample {
    time: Instant,
    pub total: Stats,
    shards: Vec<ShardCounts>,
    tenants: BTreeMap<Arc<str>, TenantCounts>,
    pools: BTreeMap<Arc<str>, PoolGauges>,
    /// By the engine's name.
    lookups: BTreeMap<String, CacheLookups>,
    failings: BTreeMap<EngineId, Counts>,
}

pub struct ShardCounts {
    pub cpu_time: Duration,
    pub events: u64,
    pub loop_delay: Durations,
}

/// The prompt tokens that an engine looked up in its cache, and those that it found.
struct CacheLookups {
    queries: u64,
    hits: u64,
}

/// Of a pool's replicas in rotation.
#[derive(Clone, Default)]
pub struct PoolGauges {
    /// The mean of those that report it.
    pub kv_usage: Option<f64>,
    /// This gateway's own.
    pub sequences: f64,
    pub other_gateways_sequences: f64,
    pub foreign_sequences: f64,
    /// The sequences that wait inside the engines.
    pub engine_waiting: f64,
    /// In seconds: the most that first tokens take on any of them beyond its work.
    pub delay: f64,
}

#[derive(Clone, Copy, Default)]
pub struct TenantCounts {
    pub requests: [u64; 4],
    pub refusals: [u64; LIMITS.len()],
    pub tokens: u64,
    pub charged_tokens: u64,
}

impl WindowSample {
    pub fn new(running: &Running, reports: &[Stats]) -> Self {
        let mut total = super::total(reports);
        total.decisions.clear();
        let mut sample = Self {
            time: Instant::now(),
            total,
            shards: reports.iter().map(ShardCounts::read).collect(),
            tenants: BTreeMap::new(),
            pools: BTreeMap::new(),
            lookups: BTreeMap::new(),
            failings: BTreeMap::new(),
        };
        for pool in running.fleet.pools() {
            sample.add_pool(&pool);
        }
        for tenant in running.tenants.served() {
            sample.tenants.insert(Arc::clone(&tenant.name), TenantCounts::read(&tenant));
        }
        sample
    }

    fn add_pool(&mut self, pool: &PoolState) {
        self.pools.insert(Arc::clone(&pool.name), PoolGauges::read(pool));
        for replica in &pool.lock().replicas {
            for engine in &replica.engines {
                if let Some(scrape) = reported(replica, engine)
                    && let Some(queries) = scrape.prefix_queries
                    && let Some(hits) = scrape.prefix_hits
                {
                    self.lookups.insert(engine.engine().name.clone(), CacheLookups { queries, hits });
                }
            }
        }
        for candidate in &pool.dispatch.replicas.load().candidates {
            self.failings.insert(candidate.engine.id, candidate.engine.failings.counts());
        }
    }
}

impl ShardCounts {
    fn read(stats: &Stats) -> Self {
        Self { cpu_time: stats.cpu_time, events: stats.events, loop_delay: stats.loop_delay.clone() }
    }
}

impl TenantCounts {
    fn read(tenant: &Tenant) -> Self {
        let state = &tenant.state;
        let used = tenant.allowance.meter.reading();
        Self {
            requests: state.requests.each_ref().map(|count| count.load(Relaxed)),
            refusals: state.refusals.each_ref().map(|count| count.load(Relaxed)),
            tokens: used.input_tokens + used.output_tokens,
            charged_tokens: state.charged_tokens.load(Relaxed),
        }
    }
}

impl PoolGauges {
    pub fn all_sequences(&self) -> f64 {
        self.sequences + self.other_gateways_sequences + self.foreign_sequences
    }

    fn read(pool: &PoolState) -> Self {
        let mut gauges = Self::default();
        let mut kv_usages = Vec::new();
        for replica in &pool.lock().replicas {
            for engine in &replica.engines {
                if replica.problem_of(engine).is_some() {
                    continue;
                }
                let own = engine.engine().ledger.load().sequences as f64;
                let others = engine.engine().ledger.others_load().sequences as f64;
                gauges.sequences += own;
                gauges.other_gateways_sequences += others;
                gauges.delay = gauges.delay.max(engine.candidate.speed.delay(own + others));
                if let Some(observed) = engine.candidate.observed_at(clock::now()) {
                    gauges.foreign_sequences += observed.foreign.sequences as f64;
                }
                let Some(scrape) = reported(replica, engine) else { continue };
                gauges.engine_waiting += scrape.waiting.unwrap_or(0) as f64;
                if let Some(usage) = scrape.kv_usage {
                    kv_usages.push(usage);
                }
            }
        }
        gauges.kv_usage = mean(&kv_usages);
        gauges
    }
}

/// An engine's last scrape, unless a later one has failed.
pub fn reported<'a>(replica: &ReplicaState, engine: &'a EngineState) -> Option<&'a EngineScrape> {
    if replica.metrics_problem.is_some() {
        return None;
    }
    engine.scrape.as_ref()
}

pub struct Window {
    /// Oldest first, and ending with `last`.
    samples: Vec<Arc<WindowSample>>,
    pub last: Arc<WindowSample>,
    /// Never zero.
    pub seconds: f64,
}

impl Window {
    pub fn new(mut samples: Vec<Arc<WindowSample>>, last: WindowSample) -> Self {
        let last = Arc::new(last);
        samples.push(Arc::clone(&last));
        let seconds = (last.time - samples[0].time).as_secs_f64().max(1e-3);
        Self { samples, last, seconds }
    }

    fn first(&self) -> &WindowSample {
        &self.samples[0]
    }

    pub fn overhead(&self) -> Durations {
        self.last.total.overhead.since(&self.first().total.overhead)
    }

    /// Of all shards.
    pub fn loop_delay(&self) -> Durations {
        self.last.total.loop_delay.since(&self.first().total.loop_delay)
    }

    pub fn shard(&self, index: usize) -> ShardCounts {
        let now = &self.last.shards[index];
        let then = &self.first().shards[index];
        ShardCounts {
            cpu_time: now.cpu_time.saturating_sub(then.cpu_time),
            events: now.events - then.events,
            loop_delay: now.loop_delay.since(&then.loop_delay),
        }
    }

    pub fn tenant(&self, name: &str) -> TenantCounts {
        let now = self.last.tenants.get(name).copied().unwrap_or_default();
        let then = self.first().tenants.get(name).copied().unwrap_or_default();
        TenantCounts {
            requests: std::array::from_fn(|outcome| now.requests[outcome].saturating_sub(then.requests[outcome])),
            refusals: std::array::from_fn(|limit| now.refusals[limit].saturating_sub(then.refusals[limit])),
            tokens: now.tokens.saturating_sub(then.tokens),
            charged_tokens: now.charged_tokens.saturating_sub(then.charged_tokens),
        }
    }

    /// A tenant's refusals that no limit made.
    pub fn other_refusals(&self, tenant: &Arc<str>) -> Vec<(&Refusal, u64)> {
        let first_kind = Refusal { tenant: Arc::clone(tenant), cause: "", key_id: None };
        let own = self.last.total.refusals.range(first_kind..).take_while(|(kind, _)| kind.tenant == *tenant);
        let before = |kind| self.first().total.refusals.get(kind).copied().unwrap_or(0);
        own.map(|(kind, now)| (kind, now.saturating_sub(before(kind)))).filter(|(_, count)| *count > 0).collect()
    }

    pub fn traffic(&self, pool: &str) -> RecentTraffic {
        let idle = PoolStats::default();
        let now = self.last.total.pools.get(pool).unwrap_or(&idle);
        let then = self.first().total.pools.get(pool).unwrap_or(&idle);
        traffic_between(then, now)
    }

    /// How often an engine let its own requests down, in each way that it did.
    pub fn failings(&self, engine: &Engine) -> Vec<(Failing, u64)> {
        let before = self.first().failings.get(&engine.id).copied().unwrap_or_default();
        let counts = engine.failings.counts().into_iter().zip(before).map(|(now, then)| now - then);
        Failing::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0).collect()
    }

    pub fn errors(&self, code: Code) -> u64 {
        let now = self.last.total.errors.get(&code).unwrap_or(&0);
        let then = self.first().total.errors.get(&code).unwrap_or(&0);
        now - then
    }

    /// The means over the window, but the longest delay.
    pub fn gauges(&self, pool: &str) -> PoolGauges {
        let all = || self.samples.iter().filter_map(|sample| sample.pools.get(pool));
        let mean_of = |gauge: fn(&PoolGauges) -> Option<f64>| mean(&Vec::from_iter(all().filter_map(gauge)));
        PoolGauges {
            kv_usage: mean_of(|gauges| gauges.kv_usage),
            sequences: mean_of(|gauges| Some(gauges.sequences)).unwrap_or(0.0),
            other_gateways_sequences: mean_of(|gauges| Some(gauges.other_gateways_sequences)).unwrap_or(0.0),
            foreign_sequences: mean_of(|gauges| Some(gauges.foreign_sequences)).unwrap_or(0.0),
            engine_waiting: mean_of(|gauges| Some(gauges.engine_waiting)).unwrap_or(0.0),
            delay: all().map(|gauges| gauges.delay).fold(0.0, f64::max),
        }
    }

    /// As the replicas count it, whoever sent the requests.
    pub fn cache_hit_share<'a>(&self, replicas: impl IntoIterator<Item = &'a str>) -> Option<f64> {
        let mut queries = 0.0;
        let mut hits = 0.0;
        for replica in replicas {
            let counts: Vec<_> = self.samples.iter().filter_map(|sample| sample.lookups.get(replica)).collect();
            // Step by step, since a restart resets a replica's counters.
            for (then, now) in counts.iter().zip(counts.iter().skip(1)) {
                if now.queries >= then.queries {
                    queries += (now.queries - then.queries) as f64;
                    hits += now.hits.saturating_sub(then.hits) as f64;
                }
            }
        }
        (queries > 0.0).then(|| hits / queries)
    }
}

fn traffic_between(then: &PoolStats, now: &PoolStats) -> RecentTraffic {
    let mut tiers = BTreeMap::new();
    for (name, now) in &now.tiers {
        let recent = match then.tiers.get(name) {
            Some(then) => tier_between(then, now),
            None => now.clone(),
        };
        tiers.insert(name.clone(), recent);
    }
    let mut unserved = BTreeMap::new();
    for (cause, count) in &now.unserved {
        let recent = count - then.unserved.get(cause).unwrap_or(&0);
        if recent > 0 {
            unserved.insert(*cause, recent);
        }
    }
    RecentTraffic {
        requests: now.requests.values().sum::<u64>() - then.requests.values().sum::<u64>(),
        output_tokens: now.output_tokens - then.output_tokens,
        queue_time: now.queue_time.since(&then.queue_time),
        tiers,
        limited: now.limited - then.limited,
        left_early: now.left_early - then.left_early,
        splits: now.splits - then.splits,
        unserved,
    }
}

fn tier_between(then: &TierStats, now: &TierStats) -> TierStats {
    TierStats {
        tier: now.tier,
        times: std::array::from_fn(|latency| now.times[latency].since(&then.times[latency])),
        tallies: std::array::from_fn(|latency| {
            now.tallies[latency].combine(then.tallies[latency], u64::saturating_sub)
        }),
        requests: now.requests - then.requests,
        tokens: now.tokens - then.tokens,
        unserved: now.unserved - then.unserved,
    }
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn sample(total: &Stats, queries: u64, hits: u64) -> WindowSample {
        WindowSample {
            time: Instant::now(),
            total: total.clone(),
            shards: Vec::new(),
            tenants: BTreeMap::new(),
            pools: BTreeMap::new(),
            lookups: [("r".to_owned(), CacheLookups { queries, hits })].into(),
            failings: BTreeMap::new(),
        }
    }

    #[test]
    fn a_restart_does_not_spoil_the_hit_share() {
        let past = [(1_000, 900), (1_100, 950), (0, 0)]
            .map(|(queries, hits)| Arc::new(sample(&Stats::default(), queries, hits)));
        let window = Window::new(past.into(), sample(&Stats::default(), 100, 0));
        assert_eq!((window.cache_hit_share(["r"]), window.cache_hit_share(["other"])), (Some(0.25), None));
    }
}
