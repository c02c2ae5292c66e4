//! One simulated H200 under the load that a real one was given, with and without the gateway.

use loadgen::engine::Profile;
use rayon::prelude::*;

use super::job::Limits;
use super::outcome::{Outcome, Record};
use super::rules::Rule;
use super::scenario::{Policy, Scenario, WarmUp};
use super::table::{Bound, Target};

/// With one replica, every rule that holds nothing back is the same as no gateway.
pub const DIRECT: Policy = Policy::Peer(Rule::RoundRobin);
const WARM_UP_SECONDS: f64 = 15.0;
/// Each real run lasted this long.
const REAL_SECONDS: f64 = 30.0;
const LIGHT_LOAD: f64 = 12.0;

pub fn run(policy: Policy, rate: f64, seconds: f64, seed: u64) -> Outcome {
    let warm_up = (WARM_UP_SECONDS * rate) as usize;
    let requests = ((WARM_UP_SECONDS + seconds) * rate) as usize;
    let warm_up = WarmUp::Steady(warm_up);
    let limits = Limits::Reached;
    Scenario { policy, seed, requests, warm_up, limits, ..Scenario::shared_on(Profile::H200, 1) }.run(rate)
}

/// Ten minutes, so that each run has its share of long prompts.
pub fn measure(seeds: &[u64]) -> Vec<Target> {
    let compare = |&seed: &u64| {
        let [ours, direct] = [Policy::Expediter, DIRECT].map(|policy| run(policy, LIGHT_LOAD, 600.0, seed));
        let refused = ours.records.iter().filter(|record| !record.is_served()).count();
        (refused as f64, 100.0 * (direct.in_time(|_| true) - ours.in_time(|_| true)))
    };
    let (refused, lost) = seeds.par_iter().map(compare).unzip();
    vec![
        Target::new("At 12 requests/s: requests refused", Bound::AtMost(0.0), refused),
        Target::new("At 12 requests/s: points fewer in time than with no gateway", Bound::AtMost(1.0), lost),
    ]
}

/// With no gateway, for runs as short as the real ones: the share in time, in percent; the median TTFT
/// in milliseconds; and the sequences running. Each as its 10th, 50th and 90th percentile over `runs` seeds.
pub fn fit(rate: f64, runs: u64) -> [[f64; 3]; 3] {
    let runs: Vec<_> = (0..runs).into_par_iter().map(|seed| run(DIRECT, rate, REAL_SECONDS, seed)).collect();
    let figures: [fn(&Outcome) -> f64; 3] = [
        |run| 100.0 * run.in_time(|_| true),
        |run| run.quantile_ms(0.5, Record::is_served, |it| it.ttft),
        Outcome::running,
    ];
    figures.map(|figure| {
        let mut figures = Vec::from_iter(runs.iter().map(figure));
        figures.sort_by(f64::total_cmp);
        [1, 5, 9].map(|tenths| figures[figures.len() * tenths / 10])
    })
}

pub fn report_fit() {
    println!("## The H200 profile with no gateway: median of 100 runs (10th to 90th percentile)\n");
    println!("| Requests/s | In time, % | p50 TTFT, ms | Running |\n|---|---|---|---|");
    for rate in [LIGHT_LOAD, 20.0, 40.0] {
        let cells = fit(rate, 100).map(|[low, median, high]| format!("{median:.0} ({low:.0} to {high:.0})"));
        println!("| {rate} | {} |", cells.join(" | "));
    }
    println!();
}
