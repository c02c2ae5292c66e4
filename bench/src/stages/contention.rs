//! Whether shards slow each other: the routing and quota path, which is all that they share, on two
//! threads against one.
//!
//! The threads do nothing else, so they meet far more often than shards with sockets to serve. Two
//! threads that share nothing show what the host itself allows, as when its CPUs are halves of one core.

use std::collections::VecDeque;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use host::cpus;
use loadgen::spread::Spread;
use loadgen::workload::{Arrivals, Mix, Source, Workload};
use scheduler::Time;
use scheduler::attempt::Attempt;
use scheduler::quota::{BucketLimits, Cost, Limiter};
use scheduler::request::{Request, Tier};

use crate::busy_pool::{self, BusyPool};

pub const CONTRACT: BucketLimits =
    BucketLimits { tokens_per_second: Some(1e12), burst_tokens: Some(1 << 40), max_in_flight: Some(1 << 20) };
/// Each shard goes round this many requests, and keeps some of them running.
const REQUESTS: usize = 20_000;
const RUNNING: usize = 1_000;
/// The router's time stands still, so that its scrapes stay fresh.
pub const NOW: Time = Time::from_secs(1);
/// Targets that are checked and never missed. While time stands still all prefill counts as recent, so
/// real ones would soon close the pool.
const TIER: Tier = Tier { ttft: Some(HOUR), tpot: Some(HOUR), ..crate::study::TIER };
const HOUR: Duration = Duration::from_secs(3_600);
const ROUNDS: u32 = 5;

pub struct Shard {
    requests: Vec<Request>,
    routed: usize,
    running: VecDeque<Attempt>,
}

impl Shard {
    pub fn new(seed: u64) -> Self {
        let workload = Workload::new(Source::Mix(Mix::fixed(1_800, 300)), Arrivals::Even(1.0), seed);
        let requests = workload.requests().take(REQUESTS).map(|request| busy_pool::request(&request, TIER, NOW));
        Self { requests: requests.collect(), routed: 0, running: VecDeque::new() }
    }

    pub fn route(&mut self, pool: &BusyPool) {
        let admission = pool.admit(&self.requests[self.routed % REQUESTS], NOW);
        busy_pool::keep_running(&mut self.running, RUNNING, admission, NOW);
        self.routed += 1;
    }
}

pub fn spend(limiter: &Limiter, now: Time) {
    let cost = Cost { tokens: 2_100, certain_tokens: 2_100, sequences: 1 };
    let (hold, _) = limiter.reserve(cost, now).expect("the contract is never used up");
    limiter.settle(hold, 2_000, now);
}

pub fn compare(duration: Duration) -> Result<()> {
    let [.., first, second] = cpus::allowed()[..] else { bail!("comparing threads needs two CPUs") };
    let pools = [BusyPool::new(NOW), BusyPool::new(NOW)];
    let tenants = [Limiter::new(CONTRACT), Limiter::new(CONTRACT)];
    let mut shards = [Shard::new(1), Shard::new(2)];
    // For each thread, its CPU, pool and tenant.
    let cases: [(&str, &[_]); 4] = [
        ("One", &[(first, 0, 0)]),
        ("Two that share nothing", &[(first, 0, 0), (second, 1, 1)]),
        ("Two that share a pool", &[(first, 0, 0), (second, 0, 1)]),
        ("Two that share a pool and a tenant", &[(first, 0, 0), (second, 0, 0)]),
    ];
    let mut rates = cases.map(|_| Vec::new());
    for _ in 0..ROUNDS {
        for ((_, threads), rates) in cases.iter().zip(&mut rates) {
            let start = &Barrier::new(threads.len());
            let rate = thread::scope(|scope| {
                let running = Vec::from_iter(threads.iter().zip(&mut shards).map(|(&(cpu, pool, tenant), shard)| {
                    let pool = &pools[pool];
                    let tenant = &tenants[tenant];
                    scope.spawn(move || {
                        let pinned = cpus::pin(&[cpu]);
                        start.wait();
                        pinned.map(|()| requests_per_second(shard, pool, tenant, duration / ROUNDS))
                    })
                }));
                let rates = running.into_iter().map(|thread| thread.join().expect("a thread panicked"));
                rates.sum::<std::io::Result<f64>>()
            });
            rates.push(rate?);
        }
    }
    println!("\n| Threads on the routing and quota path | Requests/s | × one |\n|---|---|---|");
    let medians = rates.map(|rates| Spread::over(&rates, |&rate| rate).median);
    for ((name, _), rate) in cases.iter().zip(medians) {
        println!("| {name} | {rate:.0} | {:.2} |", rate / medians[0]);
    }
    Ok(())
}

fn requests_per_second(shard: &mut Shard, pool: &BusyPool, tenant: &Limiter, duration: Duration) -> f64 {
    let started = Instant::now();
    let before = shard.routed;
    while started.elapsed() < duration {
        spend(tenant, shard::clock::now());
        shard.route(pool);
    }
    let rate = (shard.routed - before) as f64 / started.elapsed().as_secs_f64();
    shard.running.clear();
    rate
}
