//! What a pool of eight says that it wants, beside the smallest pool that meets the targets at that load.

use rayon::prelude::*;

use super::capacities::Work;
use super::scenario::Scenario;
use super::table::{Bound, Target, mean};

/// Times what the eight can serve.
const LOADS: [f64; 5] = [0.3, 0.6, 1.0, 2.0, 3.0];
const MOST_REPLICAS: usize = 64;

pub fn measure(works: &[Work], seed: u64) -> Vec<Target> {
    let targets = |work: &Work| {
        let scenario = Scenario { seed, ..work.scenario.clone() };
        let capacity = scenario.capacity(work.guess);
        LOADS.map(|load| {
            let outcome = scenario.run(load * capacity);
            let settled = &outcome.samples[outcome.samples.len() / 2..];
            let wanted = mean(&Vec::from_iter(settled.iter().map(|sample| sample.needs[0].wanted() as f64))).round();
            let needed =
                smallest_fleet(&scenario, load * capacity, (load * scenario.engines.len() as f64).ceil() as usize);
            let what = format!("{} at {load} times capacity: {wanted} ÷ {needed}", work.name);
            Target::new(what, Bound::Within(0.8, 1.2), vec![wanted / needed as f64])
        })
    };
    works.par_iter().flat_map_iter(targets).collect()
}

fn smallest_fleet(scenario: &Scenario, rate: f64, guess: usize) -> usize {
    let holds = |replicas: &usize| scenario.resized(*replicas).holds(rate);
    if holds(&guess) {
        (1..guess).rev().take_while(holds).last().unwrap_or(guess)
    } else {
        (guess + 1..MOST_REPLICAS).find(holds).unwrap_or(MOST_REPLICAS)
    }
}
