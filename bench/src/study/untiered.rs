//! Overload with no tier: clients that give up, and one that waits for a whole backlog.

use std::time::Duration;

use loadgen::engine::Profile;
use rayon::prelude::*;
use scheduler::request::Tier;

use super::outcome::{Outcome, Record};
use super::overload::{PROFILES, pool_name};
use super::rules::Rule;
use super::scenario::{Policy, Scenario, WarmUp};
use super::table::{Bound, Target};
use super::world::Clients;

const TIMEOUT: Duration = Duration::from_secs(30);
/// Nothing can be learned of clients until the first have given up, and the replicas have then recovered.
const SETTLING: Duration = Duration::from_secs(60);
const SECONDS: f64 = 360.0;
/// The caps that are tried lie this far apart.
const CAP_STEP: f64 = 1.15;
const BULK_REQUESTS: usize = 10_000;
const BULK_TIMEOUT: Duration = Duration::from_secs(600);

/// A pool whose clients give up after [`TIMEOUT`].
pub struct Pool {
    pub scenario: Scenario,
    /// The most requests a second that it completes behind any fixed cap.
    pub best_rate: f64,
}

impl Pool {
    pub fn new((profile, rate, cap): (Profile, f64, f64), replicas: usize, seed: u64) -> Self {
        let clients = Clients { timeout: Some(TIMEOUT), ..Clients::PATIENT };
        let scenario = Scenario { seed, clients, tier: Tier::default(), ..Scenario::shared_on(profile, replicas) };
        let guess = Self { scenario, best_rate: rate * replicas as f64 };
        let with_cap = |cap: f64| completed_rate(&guess.run(Policy::Capped(cap.round() as usize), true), SETTLING);
        let first_cap = cap * replicas as f64;
        let mut best_rate = with_cap(first_cap);
        for step in [CAP_STEP, 1.0 / CAP_STEP] {
            let mut cap = first_cap;
            let mut worse = 0;
            while worse < 2 {
                cap *= step;
                let rate = with_cap(cap);
                worse = if rate > best_rate { 0 } else { worse + 1 };
                best_rate = best_rate.max(rate);
            }
        }
        Self { best_rate, ..guess }
    }

    /// At twice the best rate, after a minute at half of it.
    pub fn run(&self, policy: Policy, are_streamed: bool) -> Outcome {
        let rate = 2.0 * self.best_rate;
        let warm_up = (15.0 * rate).max(200.0 * self.scenario.engines.len() as f64) as usize;
        let scenario = Scenario {
            policy,
            clients: Clients { are_streamed, ..self.scenario.clients },
            requests: warm_up + (SECONDS * rate).max(2_000.0) as usize,
            warm_up: WarmUp::BeforeRise(warm_up),
            ..self.scenario.clone()
        };
        scenario.run(rate)
    }
}

/// Answers a second, for the requests that came `after` the load had risen.
pub fn completed_rate(outcome: &Outcome, after: Duration) -> f64 {
    let start = outcome.start() + after;
    let end = outcome.records.iter().map(|record| record.at).max().unwrap_or_default();
    let served = outcome.records.iter().filter(|record| record.at >= start && record.is_served());
    served.count() as f64 / (end - start).as_secs_f64()
}

pub fn measure(seeds: &[u64]) -> Vec<Target> {
    let pools = Vec::from_iter(PROFILES.into_iter().flat_map(|profile| [(profile, 1), (profile, 8)]));
    let rows = |(profile, replicas): ((Profile, f64, f64), usize)| {
        let pools: Vec<_> = seeds.par_iter().map(|&seed| Pool::new(profile, replicas, seed)).collect();
        [(true, "streamed"), (false, "unstreamed")].map(|(are_streamed, form)| {
            let share = |pool: &Pool| {
                100.0 * completed_rate(&pool.run(Policy::Expediter, are_streamed), SETTLING) / pool.best_rate
            };
            let what = format!("{}, {form}", pool_name(profile.0, replicas));
            Target::new(what, Bound::AtLeast(85.0), pools.iter().map(share).collect())
        })
    };
    pools.into_par_iter().flat_map_iter(rows).collect()
}

/// The seconds in which all of `requests`, sent at once, are answered.
pub fn bulk_seconds(policy: Policy, profile: Profile, replicas: usize, requests: usize, seed: u64) -> f64 {
    let scenario = Scenario {
        policy,
        tier: Tier::default(),
        clients: Clients { are_streamed: false, patience: None, timeout: Some(BULK_TIMEOUT), retry: true },
        requests,
        warm_up: WarmUp::Steady(0),
        seed,
        ..Scenario::shared_on(profile, replicas)
    };
    let outcome = scenario.run(1e6);
    assert_eq!(outcome.records.iter().filter(|record| Record::is_served(record)).count(), requests);
    outcome.records.last().map_or(0.0, |record| record.ended.as_secs_f64())
}

/// Beside a proxy that holds nothing back.
pub fn measure_bulk(seeds: &[u64]) -> Vec<Target> {
    let mut targets = Vec::new();
    for (profile, replicas) in [(Profile::Linear, 8), (Profile::Llama8b, 1), (Profile::H200, 1), (Profile::H200, 8)] {
        let seconds = |policy| -> Vec<f64> {
            seeds.par_iter().map(|&seed| bulk_seconds(policy, profile, replicas, BULK_REQUESTS, seed)).collect()
        };
        let ours = seconds(Policy::Expediter);
        let direct = seconds(Policy::Peer(Rule::RoundRobin));
        let ratios = ours.iter().zip(direct).map(|(ours, direct)| ours / direct).collect();
        let pool = pool_name(profile, replicas);
        targets.push(Target::new(format!("{pool}: seconds"), Bound::None, ours));
        targets.push(Target::new(format!("{pool}: ÷ round robin's"), Bound::AtMost(1.05), ratios));
    }
    targets
}
