//! Every replica swallows one request in a hundred.

use loadgen::engine::{Profile, Sickness};
use rayon::prelude::*;
use scheduler::Time;
use scheduler::request::Tier;

use super::outcome::Outcome;
use super::scenario::{Scenario, TIER, WarmUp};
use super::table::{Bound, Target};
use super::world::{Change, Clients};

/// Requests a second for each replica: about two thirds of what it can serve in time.
const RATE: f64 = 4.0;
const SECONDS: f64 = 1_200.0;

pub fn run(replicas: usize, tier: Tier, are_streamed: bool, seconds: f64, seed: u64) -> Outcome {
    let rate = RATE * replicas as f64;
    let scenario = Scenario {
        tier,
        clients: Clients { are_streamed, ..Clients::PATIENT },
        changes: vec![(Time::from_secs(30), Change::Sickness(0, Some(Sickness::Swallows)))],
        requests: (rate * seconds) as usize,
        warm_up: WarmUp::Steady(0),
        seed,
        ..Scenario::shared_on(Profile::Linear, replicas)
    };
    scenario.run(rate)
}

/// A quantile of the seconds by which swallowed requests missed their forecast. One that failed took for ever.
pub fn delay(outcome: &Outcome, quantile: f64) -> f64 {
    let mut delays = Vec::new();
    for record in &outcome.records {
        if let Some(delay) = record.swallowed_for {
            delays.push(if record.is_served() { delay.as_secs_f64() } else { f64::INFINITY });
        }
    }
    delays.sort_by(f64::total_cmp);
    delays[((delays.len() - 1) as f64 * quantile) as usize]
}

pub fn measure(seeds: &[u64]) -> Vec<Target> {
    let mut targets = Vec::new();
    for replicas in [1, 8] {
        for (tier, tier_name) in [(TIER, "a tier"), (Tier::default(), "no tier")] {
            for (are_streamed, form) in [(true, "streamed"), (false, "unstreamed")] {
                let runs: Vec<_> =
                    seeds.par_iter().map(|&seed| run(replicas, tier, are_streamed, SECONDS, seed)).collect();
                let delays = |quantile| runs.iter().map(|run| delay(run, quantile)).collect();
                let case = format!("{replicas} × `linear`, {tier_name}, {form}");
                targets.push(Target::new(format!("{case}: median"), Bound::None, delays(0.5)));
                targets.push(Target::new(format!("{case}: worst"), Bound::AtMost(5.0), delays(1.0)));
                let restarted = runs.iter().map(|run| 100.0 * run.share(|_| true, |record| record.was_restarted));
                targets.push(Target::new(format!("{case}: others restarted, %"), Bound::None, restarted.collect()));
            }
        }
    }
    targets
}
