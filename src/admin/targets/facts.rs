//! What a pool is judged on.

use std::sync::Arc;

use scheduler::engine::Role;
use scheduler::failings::Failing;
use scheduler::request::Tier;
use scheduler::router::is_out_of_reach;
use scheduler::sizing::Need;
use shard::limits::allowance::LIMITS;
use shard::reporting::punctuality::Latency;
use shard::reporting::stats::Durations;

use crate::admin::window::{Gauges, Traffic, Window};
use crate::config::usage::Cost;
use crate::fleet::PoolState;
use crate::table::Running;

#[derive(Default)]
pub struct Facts {
    pub seconds: f64,
    pub traffic: Traffic,
    pub gauges: Gauges,
    pub cache_hit_share: Option<f64>,
    /// These two are the whole gateway's. Each tenant comes with the limit that refused it most, and how often.
    pub loop_delay: Durations,
    pub limited_tenants: Vec<(Arc<str>, &'static str, u64)>,
    // The rest is as of now.
    pub model: String,
    pub headroom: f64,
    pub cost: Option<Cost>,
    /// By tier: the targets that even an idle replica would miss.
    pub out_of_reach: Vec<(Option<Arc<str>>, Latency)>,
    pub waiting: usize,
    pub need: Need,
    /// Those that are not drained and can answer, and how many of them are slow.
    pub replicas: usize,
    pub slow_replicas: usize,
    /// Each that is out of rotation or has failed its own requests, and each that was slow with them, worst first.
    pub sick: Vec<String>,
    pub slow: Vec<String>,
    /// That share the pool, as far as Redis tells.
    pub gateways: u64,
}

impl Facts {
    pub fn gather(pool: &PoolState, window: &Window, running: &Running) -> Self {
        let (traffic, config, tenants) = (window.traffic(&pool.name), running.config(), running.tenants.served());
        let (snapshot, inner) = (pool.dispatch.replicas.load(), pool.lock());
        let (candidates, mut out_of_reach) = (&snapshot.candidates, Vec::new());
        for (name, stats) in &traffic.tiers {
            let [ttft, tpot] = Latency::ALL.map(|latency| latency.target(stats.tier));
            let alone = [Tier { ttft, ..Tier::default() }, Tier { tpot, ..Tier::default() }];
            let missed = Latency::ALL.into_iter().zip(alone).filter(|(_, tier)| is_out_of_reach(candidates, tier));
            out_of_reach.extend(missed.map(|(latency, _)| (name.clone(), latency)));
        }
        let listed = || inner.replicas.iter().filter(|replica| !replica.is_removed && !replica.is_drained);
        let engines = || listed().flat_map(|replica| replica.engines.iter().map(move |engine| (replica, engine)));
        let mut sick = Vec::new();
        let mut slow = Vec::new();
        for (replica, engine) in engines() {
            let name = &engine.engine().name;
            let mut failings = window.failings(engine.engine());
            if let Some((_, late)) = failings.pop_if(|(failing, _)| *failing == Failing::Slow) {
                slow.push((late, format!("{name} ({late} slow)")));
            }
            let failures = failings.iter().map(|(_, count)| count).sum::<u64>();
            let mut signs =
                Vec::from_iter(failings.iter().map(|(failing, count)| format!("{count} {}", failing.name())));
            signs.extend(replica.problem_of(engine));
            if !signs.is_empty() {
                sick.push((failures, format!("{name} ({})", signs.join(", "))));
            }
        }
        let limited = tenants.iter().filter(|_| traffic.limited > 0).filter_map(|tenant| {
            let (count, limit) = window.tenant(&tenant.name).refusals.into_iter().zip(LIMITS).max()?;
            (count > 0).then(|| (Arc::clone(&tenant.name), limit, count))
        });
        Self {
            seconds: window.seconds,
            gauges: window.gauges(&pool.name),
            cache_hit_share: window.cache_hit_share(candidates.iter().map(|candidate| candidate.engine.name.as_str())),
            loop_delay: window.loop_delay(),
            limited_tenants: limited.collect(),
            model: inner.config.model.clone(),
            headroom: inner.config.headroom(),
            cost: config.usage.costs.pools.get(&*pool.name).copied(),
            out_of_reach,
            waiting: pool.queue.waiting(),
            need: Need {
                serving: candidates.iter().filter(|it| it.can_answer()).count(),
                ..inner.review.sizing.need(Role::Decode)
            },
            replicas: engines().filter(|(_, engine)| engine.candidate.role == Role::Decode).count(),
            slow_replicas: engines().filter(|(_, engine)| engine.engine().failings.is_slow()).count(),
            sick: worst_first(sick),
            slow: worst_first(slow),
            gateways: running.tenants.quotas.status().map_or(1, |redis| redis.gateways),
            traffic,
        }
    }
}

fn worst_first(mut replicas: Vec<(u64, String)>) -> Vec<String> {
    replicas.sort_by_key(|(count, _)| std::cmp::Reverse(*count));
    replicas.into_iter().map(|(_, description)| description).collect()
}
