//! What a pool is judged on.

use std::sync::Arc;

use scheduler::candidate::Candidate;
use scheduler::engine::Role;
use scheduler::failings::Failing;
use scheduler::request::Tier;
use scheduler::router::is_out_of_reach;
use scheduler::sizing::Need;
use shard::limits::allowance::LIMITS;
use shard::reporting::punctuality::Latency;
use shard::reporting::stats::Durations;

use crate::admin::window::{PoolGauges, RecentTraffic, Window};
use crate::config::usage::PoolCost;
use crate::fleet::{EngineState, PoolState, ReplicaState};
use crate::table::Running;

#[derive(Default)]
pub struct Facts {
    pub seconds: f64,
    pub traffic: RecentTraffic,
    pub gauges: PoolGauges,
    pub cache_hit_share: Option<f64>,
    /// Of the whole gateway.
    pub loop_delay: Durations,
    /// Of the whole gateway, worst first: each tenant that was refused, with the limit that refused it most.
    pub limited_tenants: Vec<String>,
    // The rest is as of now.
    pub model: String,
    pub headroom: f64,
    pub cost: Option<PoolCost>,
    /// By tier: the targets that even an idle replica would miss.
    pub out_of_reach: Vec<(Option<Arc<str>>, Latency)>,
    pub waiting: usize,
    pub need: Need,
    /// The replicas that are not drained and can answer.
    pub replicas: usize,
    pub slow_replicas: usize,
    /// Each replica that is out of rotation or has failed its own requests, worst first.
    pub sick: Vec<String>,
    /// Each replica that was slow with its own requests, worst first.
    pub slow: Vec<String>,
}

impl Facts {
    pub fn gather(pool: &PoolState, window: &Window, running: &Running) -> Self {
        let traffic = window.traffic(&pool.name);
        let config = running.config();
        let limited_tenants = if traffic.limited > 0 { limited_tenants(running, window) } else { Vec::new() };
        let snapshot = pool.dispatch.replicas.load();
        let candidates = &snapshot.candidates;
        let inner = pool.lock();
        let mut engines = Vec::new();
        for replica in inner.replicas.iter().filter(|replica| !replica.is_removed && !replica.is_drained) {
            engines.extend(replica.engines.iter().map(|engine| (replica, engine)));
        }
        let sick = engines.iter().filter_map(|(replica, engine)| sickness(replica, engine, window)).collect();
        let slow = engines.iter().filter_map(|(_, engine)| slowness(engine, window)).collect();
        Self {
            seconds: window.seconds,
            gauges: window.gauges(&pool.name),
            cache_hit_share: window.cache_hit_share(candidates.iter().map(|candidate| candidate.engine.name.as_str())),
            loop_delay: window.loop_delay(),
            limited_tenants,
            model: inner.config.model.clone(),
            headroom: inner.config.headroom(),
            cost: config.usage.costs.pools.get(&*pool.name).copied(),
            out_of_reach: out_of_reach(&traffic, candidates),
            waiting: pool.queue.waiting(),
            need: Need {
                serving: candidates.iter().filter(|candidate| candidate.can_answer()).count(),
                ..inner.review.sizing.need(Role::Decode)
            },
            replicas: engines.iter().filter(|(_, engine)| engine.candidate.role == Role::Decode).count(),
            slow_replicas: engines.iter().filter(|(_, engine)| engine.engine().failings.is_slow()).count(),
            sick: worst_first(sick),
            slow: worst_first(slow),
            traffic,
        }
    }
}

fn out_of_reach(traffic: &RecentTraffic, candidates: &[Candidate]) -> Vec<(Option<Arc<str>>, Latency)> {
    let mut targets = Vec::new();
    for (name, stats) in &traffic.tiers {
        for latency in Latency::ALL {
            let target = latency.target(stats.tier);
            let alone = match latency {
                Latency::Ttft => Tier { ttft: target, ..Tier::default() },
                Latency::Tpot => Tier { tpot: target, ..Tier::default() },
            };
            if is_out_of_reach(candidates, &alone) {
                targets.push((name.clone(), latency));
            }
        }
    }
    targets
}

/// A replica or a tenant to look at.
struct Mention {
    /// The requests that it concerns.
    count: u64,
    text: String,
}

fn sickness(replica: &ReplicaState, engine: &EngineState, window: &Window) -> Option<Mention> {
    let mut failures = 0;
    let mut signs = Vec::new();
    for (failing, count) in window.failings(engine.engine()) {
        if failing != Failing::Slow {
            failures += count;
            signs.push(format!("{count} {}", failing.name()));
        }
    }
    if let Some(problem) = replica.problem_of(engine) {
        signs.push(problem);
    }
    if signs.is_empty() {
        return None;
    }
    Some(Mention { count: failures, text: format!("{} ({})", engine.engine().name, signs.join(", ")) })
}

fn slowness(engine: &EngineState, window: &Window) -> Option<Mention> {
    let failings = window.failings(engine.engine());
    let (_, count) = failings.into_iter().find(|(failing, _)| *failing == Failing::Slow)?;
    Some(Mention { count, text: format!("{} ({count} slow)", engine.engine().name) })
}

fn limited_tenants(running: &Running, window: &Window) -> Vec<String> {
    let mut mentions = Vec::new();
    for tenant in running.tenants.served() {
        let refusals = window.tenant(&tenant.name).refusals;
        if let Some((count @ 1.., limit)) = refusals.into_iter().zip(LIMITS).max() {
            mentions.push(Mention { count, text: format!("{} at {limit}", tenant.name) });
        }
    }
    worst_first(mentions)
}

fn worst_first(mut mentions: Vec<Mention>) -> Vec<String> {
    mentions.sort_by_key(|mention| std::cmp::Reverse(mention.count));
    mentions.into_iter().map(|mention| mention.text).collect()
}
