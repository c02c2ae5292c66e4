//! *Shared* on other hardware, and what the reference fleet can serve at what cost.

use loadgen::engine::{Config, Profile};
use loadgen::workload::Mix;
use scheduler::request::Tier;

use super::outcome::Outcome;
use super::rules::Rule;
use super::scenario::{Policy, Scenario};
use super::table::mean;

/// The reference fleet costs $2,600 an hour and has 80 cards.
const DOLLARS_PER_CARD_HOUR: f64 = 2_600.0 / 80.0;

pub fn report_others(seeds: &[u64]) {
    let fleet = |profile, replicas| Scenario::default().with_fleet(profile, replicas);
    let mixed = [Profile::Linear, Profile::Llama8b].repeat(4).into_iter().map(Config::new).collect();
    let fleets = [
        ("8 × 8B, calibrated", fleet(Profile::Llama8b, 8), 60.0),
        ("8 × 8B on H200s", fleet(Profile::H200, 8), 120.0),
        ("8 × 70B on four cards", fleet(Profile::Llama70bTp4, 8), 1.0),
        ("8 × 70B on two cards", fleet(Profile::Llama70bTp2, 8), 1.0),
        ("4 linear and 4 calibrated 8B", Scenario { engines: mixed, ..Scenario::default() }, 55.0),
        ("40 linear", Scenario { requests: 40_000, ..fleet(Profile::Linear, 40) }, 300.0),
    ];
    println!(
        "\n## Other fleets: capacity on Shared in requests/s\n\n| Fleet | Prefill × batch | Expediter |\n|---|---|---|"
    );
    for (name, scenario, guess) in fleets {
        let capacity = |policy| mean(&Scenario { policy, ..scenario.clone() }.capacities(seeds, guess));
        println!(
            "| {name} | {:.1} | {:.1} |",
            capacity(Policy::Peer(Rule::PrefillTimesBatch)),
            capacity(Policy::Expediter)
        );
    }
}

pub fn report_reference(seeds: &[u64]) {
    let fleet =
        |profile, replicas, requests| Scenario { requests, ..Scenario::default().with_fleet(profile, replicas) };
    let pools = [
        ("40 × 8B", fleet(Profile::Llama8b, 40, 40_000), 40, 400.0),
        ("8 × 8B with 60 adapters", fleet(Profile::Llama8b, 8, 20_000).with_mix(Mix::adapters(60)), 8, 60.0),
        ("16 × 70B on two cards", fleet(Profile::Llama70bTp2, 16, 10_000), 32, 12.0),
    ];
    println!(
        "## The reference fleet\n\n| Pool | Load | Requests/s | Output tokens/min | $ per million | KV occupancy |"
    );
    println!("|---|---|---|---|---|---|");
    for (name, scenario, cards, guess) in pools {
        let row = |load: &str, runs: Vec<Outcome>| {
            let figure = |of: fn(&Outcome) -> f64| mean(&runs.iter().map(of).collect::<Vec<_>>());
            let millions_per_minute = figure(Outcome::output_tokens_per_second) * 60.0 / 1e6;
            let dollars = f64::from(cards) * DOLLARS_PER_CARD_HOUR / 60.0 / millions_per_minute;
            let rate = figure(Outcome::requests_per_second);
            let occupancy = 100.0 * figure(Outcome::kv_usage);
            println!("| {name} | {load} | {rate:.0} | {millions_per_minute:.2} M | {dollars:.2} | {occupancy:.0}% |");
        };
        let run = |seed, tier, rate| Scenario { seed, tier, ..scenario.clone() }.run(rate);
        let capacities = scenario.capacities(seeds, guess);
        if capacities.iter().all(|&capacity| capacity > 0.0) {
            row(
                "at capacity",
                seeds.iter().zip(capacities).map(|(&seed, rate)| run(seed, scenario.tier, rate)).collect(),
            );
        }
        row("saturated, no tier", seeds.iter().map(|&seed| run(seed, Tier::default(), 1.7 * guess)).collect());
    }
}
