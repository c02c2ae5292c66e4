//! Pools in which some replicas only prefill.

use loadgen::workload::{Mix, Source};
use rayon::prelude::*;

use super::capacities::Work;
use super::gateway::Roles;
use super::scenario::Scenario;
use super::table::{Bound, Target};

/// Of eight.
const PREFILLERS: usize = 2;
/// In each run, since there are so many.
const REQUESTS: usize = 6_000;
/// In uncached tokens. The first always splits, and the last never does.
const THRESHOLDS: [u32; 7] = [0, 512, 1_024, 2_048, 4_096, 8_192, u32::MAX];

/// Our choice for each request, against every fixed rule on the same replicas and roles.
pub fn measure(works: &[Work], seed: u64) -> Vec<Target> {
    let target = |work: &Work| {
        let requests = work.scenario.requests.min(REQUESTS);
        let capacity = |threshold, guess| {
            Scenario { seed, requests, roles: Roles { prefillers: PREFILLERS, threshold }, ..work.scenario.clone() }
                .capacity(guess)
        };
        let ours = capacity(None, 0.85 * work.guess);
        let fixed = THRESHOLDS.map(|threshold| (capacity(Some(threshold), 0.85 * ours), threshold));
        let (best, threshold) =
            fixed[1..fixed.len() - 1].iter().copied().max_by(|a, b| a.0.total_cmp(&b.0)).unwrap_or_default();
        let always = fixed[0].0;
        let never = fixed[fixed.len() - 1].0;
        let what = format!(
            "{}: {ours:.1} ÷ never {never:.1}, always {always:.1}, from {threshold} tokens {best:.1}",
            work.name
        );
        Target::new(what, Bound::AtLeast(0.97), vec![ours / best.max(always).max(never)])
    };
    works.par_iter().map(target).collect()
}

pub fn report_roles(works: &[Work], seed: u64) {
    println!("\n## Capacity in requests/s, by the number of prefill replicas\n");
    println!("| Workload | GPUs | None | With some | Best ÷ none |\n|---|---|---|---|---|");
    for work in works.iter().filter(|work| ["Shared", "Mooncake", "Agent"].contains(&work.name)) {
        for (scale, counts) in [(1, [0, 1, 2, 3]), (5, [0, 2, 5, 10])] {
            let requests = work.scenario.requests.min(2 * REQUESTS);
            let mut scenario = Scenario { seed, requests, ..work.scenario.resized(8 * scale) };
            if let Source::Mix(Mix { system_prompts, .. }) = &mut scenario.source {
                *system_prompts *= scale as u32;
            }
            let capacity = |prefillers| {
                Scenario { roles: Roles { prefillers, threshold: None }, ..scenario.clone() }
                    .capacity(work.guess * scale as f64)
            };
            let capacities: Vec<f64> = counts.into_par_iter().map(capacity).collect();
            let cells = Vec::from_iter(
                counts.iter().zip(&capacities).skip(1).map(|(count, rate)| format!("{count}: {rate:.1}")),
            );
            let best = capacities[1..].iter().copied().fold(0.0, f64::max) / capacities[0];
            println!("| {} | {} | {:.1} | {} | {best:.2} |", work.name, 8 * scale, capacities[0], cells.join(", "));
        }
    }
}
