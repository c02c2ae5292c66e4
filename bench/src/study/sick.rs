//! One replica of a pool turns sick, and later recovers.

use std::ops::Range;
use std::time::Duration;

use clap::ValueEnum;
use loadgen::engine::{Profile, Sickness};
use rayon::prelude::*;
use scheduler::Time;

use super::outcome::{Outcome, Record};
use super::scenario::{Scenario, WarmUp};
use super::table::{Bound, Target};
use super::world::{Change, Clients};

/// When the replica turns sick and when it recovers, in seconds. By then it is ejected for the longest time.
const ONSET: u64 = 90;
const CURE: u64 = ONSET + 106;
/// What the router is allowed for taking it out, and for giving it its share again.
const TO_LEAVE: u64 = 5;
const TO_RETURN: u64 = 90;
const END: u64 = CURE + TO_RETURN + 60;
/// A request hangs if it hears nothing for this long beyond its TTFT goal.
const PATIENCE: Duration = Duration::from_millis(3_600);

const LOAD: f64 = 0.6;

pub struct Illness {
    outcome: Outcome,
    replicas: usize,
}

/// For each sickness, the worse of a pool of four and one of eight.
pub fn measure(seeds: &[u64]) -> Vec<Target> {
    let pools = [4, 8].map(|replicas| {
        let capacities = Scenario::shared_on(Profile::Linear, replicas).capacities(seeds, 6.0 * replicas as f64);
        (replicas, capacities)
    });
    let runs = |sickness: Sickness| -> Vec<[Illness; 2]> {
        let run = |(index, &seed): (usize, &u64)| {
            pools
                .each_ref()
                .map(|(replicas, capacities)| Illness::run(sickness, *replicas, LOAD * capacities[index], seed))
        };
        seeds.par_iter().enumerate().map(run).collect()
    };
    let mut targets = Vec::new();
    let mut harms = vec![0.0f64; seeds.len()];
    let mut shares = vec![f64::MAX; seeds.len()];
    for sickness in Sickness::value_variants() {
        let runs = runs(*sickness);
        let name = sickness.to_possible_value().expect("no sickness is hidden");
        let figures = runs.iter().map(|[four, eight]| 100.0 * four.harm().max(eight.harm())).collect();
        targets.push(Target::new(
            format!("`{}`: failed or hung from 5 s on, %", name.get_name()),
            Bound::Under(0.5),
            figures,
        ));
        for (index, runs) in runs.iter().enumerate() {
            for run in runs {
                harms[index] = harms[index].max(run.worst_harm());
                shares[index] = shares[index].min(run.share_after_return());
            }
        }
    }
    targets.push(Target::new(
        "Any sickness: failed or hung in the worst 5 s ÷ one replica's share",
        Bound::AtMost(1.0),
        harms,
    ));
    // Shares are never quite equal, since popular prompts are not.
    targets.push(Target::new(
        "Any sickness: its share from 90 s after recovery ÷ an equal one",
        Bound::AtLeast(0.9),
        shares,
    ));
    targets
}

impl Illness {
    pub fn run(sickness: Sickness, replicas: usize, rate: f64, seed: u64) -> Self {
        Self::run_through(1, sickness, replicas, rate, seed)
    }

    pub fn run_through(gateways: usize, sickness: Sickness, replicas: usize, rate: f64, seed: u64) -> Self {
        let changes = [(ONSET, Some(sickness)), (CURE, None)]
            .map(|(second, it)| (at(second), Change::Sickness(replicas - 1, it)));
        let scenario = Scenario {
            gateways,
            changes: changes.into(),
            clients: Clients { patience: Some(PATIENCE), ..Clients::PATIENT },
            requests: (rate * END as f64) as usize,
            warm_up: WarmUp::Steady(0),
            seed,
            ..Scenario::shared_on(Profile::Linear, replicas)
        };
        Self { outcome: scenario.run(rate), replicas }
    }

    /// The share of the requests that were not served, from when it should have left until it recovers.
    pub fn harm(&self) -> f64 {
        self.outcome.share(within(ONSET + TO_LEAVE..CURE), |record| !record.is_served())
    }

    /// The most that it harmed in any five seconds of its sickness, as a part of one replica's share.
    pub fn worst_harm(&self) -> f64 {
        let harm = |start| self.outcome.share(within(start..start + TO_LEAVE), |record| !record.is_served());
        (ONSET..CURE).map(harm).fold(0.0, f64::max) * self.replicas as f64
    }

    /// What it gets once it should have returned, as a part of an equal share.
    pub fn share_after_return(&self) -> f64 {
        let is_its = |record: &Record| record.first_replica == Some(self.replicas - 1);
        self.outcome.share(within(CURE + TO_RETURN..END), is_its) * self.replicas as f64
    }
}

fn at(second: u64) -> Time {
    Time::from_secs(second)
}

fn within(seconds: Range<u64>) -> impl Fn(&Record) -> bool {
    move |record| (at(seconds.start)..at(seconds.end)).contains(&record.at)
}
