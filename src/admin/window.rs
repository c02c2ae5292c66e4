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
use shard::reporting::stats::{Durations, PoolStats, Stats, TierStats};

use crate::fleet::PoolState;
use crate::table::Running;

/// What was counted within a window.
#[derive(Default)]
pub struct Traffic {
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
pub struct Sample {
    time: Instant,
    pub total: Stats,
    /// CPU time, events and loop delays.
    shards: Vec<(Duration, u64, Durations)>,
    tenants: BTreeMap<Arc<str>, TenantCounts>,
    pools: BTreeMap<Arc<str>, Gauges>,
    /// By replica: the prompt tokens that it looked up in its cache, and those that it found.
    lookups: BTreeMap<String, (u64, u64)>,
    failings: BTreeMap<EngineId, Counts>,
}

/// Of a pool's replicas in rotation.
#[derive(Clone, Default)]
pub struct Gauges {
    /// The mean of those that report it.
    pub kv_usage: Option<f64>,
    /// This gateway's, everyone else's, and those that wait inside the engines.
    pub sequences: f64,
    pub foreign_sequences: f64,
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

impl Sample {
    pub fn new(running: &Running, reports: &[Stats]) -> Self {
        let mut total = super::total(reports);
        total.decisions.clear();
        let (mut lookups, mut tenants) = (BTreeMap::new(), BTreeMap::new());
        let pools = running
            .fleet
            .pools()
            .iter()
            .map(|pool| (Arc::clone(&pool.name), Gauges::read(pool, &mut lookups)))
            .collect();
        for tenant in running.tenants.served() {
            let (state, used) = (&tenant.state, tenant.allowance.meter.reading());
            let counts = TenantCounts {
                requests: state.requests.each_ref().map(|count| count.load(Relaxed)),
                refusals: state.refusals.each_ref().map(|count| count.load(Relaxed)),
                tokens: used.input_tokens + used.output_tokens,
                charged_tokens: state.charged_tokens.load(Relaxed),
            };
            tenants.insert(Arc::clone(&tenant.name), counts);
        }
        let shards = reports.iter().map(|stats| (stats.cpu_time, stats.events, stats.loop_delay.clone())).collect();
        let mut failings = BTreeMap::new();
        for pool in running.fleet.pools() {
            for candidate in &pool.dispatch.replicas.load().candidates {
                failings.insert(candidate.engine.id, candidate.engine.failings.counts());
            }
        }
        Self { time: Instant::now(), total, shards, tenants, pools, lookups, failings }
    }
}

impl Gauges {
    fn read(pool: &PoolState, lookups: &mut BTreeMap<String, (u64, u64)>) -> Self {
        let (mut gauges, mut usages) = (Self::default(), Vec::new());
        for replica in &pool.lock().replicas {
            for engine in &replica.engines {
                let (name, candidate) = (&engine.engine().name, &engine.candidate);
                let scrape = engine.scrape.as_ref().filter(|_| replica.metrics_problem.is_none());
                lookups.extend(
                    scrape.and_then(|it| it.prefix_queries.zip(it.prefix_hits)).map(|counts| (name.clone(), counts)),
                );
                if replica.problem_of(engine).is_some() {
                    continue;
                }
                let own = engine.engine().ledger.load().sequences as f64;
                usages.extend(scrape.and_then(|scrape| scrape.kv_usage));
                gauges.sequences += own;
                gauges.foreign_sequences +=
                    candidate.observed_at(clock::now()).map_or(0, |it| it.foreign.sequences) as f64;
                gauges.engine_waiting += scrape.and_then(|scrape| scrape.waiting).unwrap_or(0) as f64;
                gauges.delay = gauges.delay.max(candidate.speed.delay(own));
            }
        }
        Self { kv_usage: mean(&usages), ..gauges }
    }
}

pub struct Window {
    /// Oldest first, and ending with `last`.
    samples: Vec<Arc<Sample>>,
    pub last: Arc<Sample>,
    /// Never zero.
    pub seconds: f64,
}

impl Window {
    pub fn new(mut samples: Vec<Arc<Sample>>, last: Sample) -> Self {
        let last = Arc::new(last);
        samples.push(Arc::clone(&last));
        Self { seconds: (last.time - samples[0].time).as_secs_f64().max(1e-3), samples, last }
    }

    pub fn overhead(&self) -> Durations {
        self.last.total.overhead.since(&self.samples[0].total.overhead)
    }

    /// Of all shards.
    pub fn loop_delay(&self) -> Durations {
        self.last.total.loop_delay.since(&self.samples[0].total.loop_delay)
    }

    /// The share of its core that a shard used, its events a second, and its loop delays.
    pub fn shard(&self, index: usize) -> (f64, f64, Durations) {
        let (now, then) = (&self.last.shards[index], &self.samples[0].shards[index]);
        let cpu_time = now.0.saturating_sub(then.0);
        (cpu_time.as_secs_f64() / self.seconds, (now.1 - then.1) as f64 / self.seconds, now.2.since(&then.2))
    }

    pub fn tenant(&self, name: &str) -> TenantCounts {
        let [now, then] =
            [&self.last, &self.samples[0]].map(|sample| sample.tenants.get(name).copied().unwrap_or_default());
        TenantCounts {
            requests: std::array::from_fn(|outcome| now.requests[outcome].saturating_sub(then.requests[outcome])),
            refusals: std::array::from_fn(|limit| now.refusals[limit].saturating_sub(then.refusals[limit])),
            tokens: now.tokens.saturating_sub(then.tokens),
            charged_tokens: now.charged_tokens.saturating_sub(then.charged_tokens),
        }
    }

    pub fn traffic(&self, pool: &str) -> Traffic {
        let idle = PoolStats::default();
        let [now, then] = [&self.last, &self.samples[0]].map(|sample| sample.total.pools.get(pool).unwrap_or(&idle));
        traffic_between(then, now)
    }

    /// How often an engine let its own requests down, in each way that it did.
    pub fn failings(&self, engine: &Engine) -> Vec<(Failing, u64)> {
        let before = self.samples[0].failings.get(&engine.id).copied().unwrap_or_default();
        let counts = engine.failings.counts().into_iter().zip(before).map(|(now, then)| now - then);
        Failing::ALL.into_iter().zip(counts).filter(|(_, count)| *count > 0).collect()
    }

    pub fn errors(&self, code: Code) -> u64 {
        let [now, then] =
            [&self.last, &self.samples[0]].map(|sample| sample.total.errors.get(&code).copied().unwrap_or(0));
        now - then
    }

    /// The means over the window, but the longest delay.
    pub fn gauges(&self, pool: &str) -> Gauges {
        let all = || self.samples.iter().filter_map(|sample| sample.pools.get(pool));
        let mean_of = |gauge: fn(&Gauges) -> Option<f64>| mean(&Vec::from_iter(all().filter_map(gauge)));
        Gauges {
            kv_usage: mean_of(|gauges| gauges.kv_usage),
            sequences: mean_of(|gauges| Some(gauges.sequences)).unwrap_or(0.0),
            foreign_sequences: mean_of(|gauges| Some(gauges.foreign_sequences)).unwrap_or(0.0),
            engine_waiting: mean_of(|gauges| Some(gauges.engine_waiting)).unwrap_or(0.0),
            delay: all().map(|gauges| gauges.delay).fold(0.0, f64::max),
        }
    }

    /// As the replicas count it, whoever sent the requests.
    pub fn cache_hit_share<'a>(&self, replicas: impl IntoIterator<Item = &'a str>) -> Option<f64> {
        let (mut queries, mut hits) = (0.0, 0.0);
        for replica in replicas {
            let counts: Vec<_> = self.samples.iter().filter_map(|sample| sample.lookups.get(replica)).collect();
            // Step by step, since a restart resets a replica's counters.
            for pair in counts.windows(2).filter(|pair| pair[1].0 >= pair[0].0) {
                queries += (pair[1].0 - pair[0].0) as f64;
                hits += pair[1].1.saturating_sub(pair[0].1) as f64;
            }
        }
        (queries > 0.0).then(|| hits / queries)
    }
}

fn traffic_between(then: &PoolStats, now: &PoolStats) -> Traffic {
    let tiers = now.tiers.iter().map(|(name, now)| {
        let since = |then: &TierStats| TierStats {
            tier: now.tier,
            times: [0, 1].map(|index| now.times[index].since(&then.times[index])),
            tallies: [0, 1].map(|index| now.tallies[index].combine(then.tallies[index], u64::saturating_sub)),
            requests: now.requests - then.requests,
            unserved: now.unserved - then.unserved,
        };
        (name.clone(), then.tiers.get(name).map_or_else(|| now.clone(), since))
    });
    let unserved =
        |(cause, count): (&(&'static str, Holdup), &u64)| (*cause, count - then.unserved.get(cause).unwrap_or(&0));
    Traffic {
        requests: now.requests.values().sum::<u64>() - then.requests.values().sum::<u64>(),
        output_tokens: now.output_tokens - then.output_tokens,
        queue_time: now.queue_time.since(&then.queue_time),
        tiers: tiers.collect(),
        limited: now.limited - then.limited,
        left_early: now.left_early - then.left_early,
        splits: now.splits - then.splits,
        unserved: now.unserved.iter().map(unserved).filter(|(_, count)| *count > 0).collect(),
    }
}

fn mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().sum::<f64>() / values.len() as f64)
}

#[cfg(test)]
pub mod tests {
    use super::*;

    pub fn sample(total: &Stats, lookups: (u64, u64)) -> Sample {
        Sample {
            time: Instant::now(),
            total: total.clone(),
            shards: Vec::new(),
            tenants: BTreeMap::new(),
            pools: BTreeMap::new(),
            lookups: [("r".to_owned(), lookups)].into(),
            failings: BTreeMap::new(),
        }
    }

    #[test]
    fn a_restart_does_not_spoil_the_hit_share() {
        let past = [(1_000, 900), (1_100, 950), (0, 0)].map(|counts| Arc::new(sample(&Stats::default(), counts)));
        let window = Window::new(past.into(), sample(&Stats::default(), (100, 0)));
        assert_eq!((window.cache_hit_share(["r"]), window.cache_hit_share(["other"])), (Some(0.25), None));
    }
}
