//! Times `admit` for 1,800-token prompts among 64 busy replicas whose prefix maps are full.
//!
//! It covers the choice, the charge and the prefix map's update. Hashing belongs to tokenizing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use loadgen::workload::{Arrivals, Mix, Source, Workload};
use scheduler::Time;

use crate::busy_pool::{self, BusyPool};
use crate::study::TIER;

const TARGET: Duration = Duration::from_micros(10);
const RATE: f64 = 200.0;
const RUNNING: usize = 2_000;
/// Enough to fill every prefix map.
const WARM_UP: usize = 100_000;
const MEASURED: usize = 100_000;

pub fn run() -> Result<()> {
    let mut slowest = Duration::ZERO;
    println!("| System prompts | p50 | p99 |\n|---|---|---|");
    // One prompt is soon cached everywhere, so each replica's map is searched in full.
    for system_prompts in [1, 200, 100_000] {
        let times = decision_times(Mix { system_prompts, ..Mix::fixed(1_800, 300) });
        let median = times[times.len() / 2];
        let p99 = times[times.len() * 99 / 100];
        println!("| {system_prompts} | {median:.1?} | {p99:.1?} |");
        slowest = slowest.max(median);
    }
    ensure!(slowest < TARGET, "the median decision takes {slowest:.1?}, and the target is {TARGET:?}");
    Ok(())
}

/// In rising order.
fn decision_times(mix: Mix) -> Vec<Duration> {
    let mut pool = BusyPool::new(Time::ZERO);
    let mut charges = VecDeque::new();
    let mut times = Vec::new();
    let requests = Workload::new(Source::Mix(mix), Arrivals::Even(RATE), 1).requests();
    for (id, request) in requests.take(WARM_UP + MEASURED).enumerate() {
        let now = request.at;
        let request = busy_pool::request(&request, TIER, request.at);
        pool.scrape(id, now);

        let started = Instant::now();
        let admission = pool.admit(&request, now);
        if id >= WARM_UP {
            times.push(started.elapsed());
        }

        busy_pool::keep_running(&mut charges, RUNNING, admission, now);
    }
    times.sort_unstable();
    times
}
