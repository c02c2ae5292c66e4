//! Every rule's capacity on every workload.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use loadgen::workload::{Arrivals, Mix, Source, Trace, Workload};
use rayon::prelude::*;

use super::outcome::Standard;
use super::rules::Rule;
use super::scenario::{Policy, Scenario};
use super::table::mean;

/// Where prompts average 12,000 tokens or more, replicas have about a whole A100's cache.
const WHOLE_KV_TOKENS: usize = 432_000;
const SHORT_RUNS_PER_FULL: usize = 5;

pub struct Work {
    pub name: &'static str,
    pub scenario: Scenario,
    /// Where the search for capacity starts.
    pub guess: f64,
}

impl Work {
    /// Each policy's capacity under each seed. Full runs are kept for those that a target compares:
    /// ours, prefill × batch, and whichever of the rest does best in short runs.
    fn column(&self, seeds: &[u64]) -> Vec<Vec<f64>> {
        let search =
            |policy, requests, guess| Scenario { policy, requests, ..self.scenario.clone() }.capacities(seeds, guess);
        let is_always_full = |policy| matches!(policy, Policy::Expediter | Policy::Peer(Rule::PrefillTimesBatch));
        let first_search = |policy| {
            if is_always_full(policy) {
                (policy, search(policy, self.scenario.requests, self.guess))
            } else {
                (policy, search(policy, self.scenario.requests / SHORT_RUNS_PER_FULL, self.guess / 2.0))
            }
        };
        let mut cells: Vec<_> = Vec::from_iter(Policy::all()).into_par_iter().map(first_search).collect();
        // If the full run is worse, another rule takes the lead and gets one too.
        let mut is_full: Vec<bool> = Policy::all().map(is_always_full).collect();
        while let Some(best) = (0..cells.len())
            .filter(|&index| !is_always_full(cells[index].0))
            .max_by(|&a, &b| mean(&cells[a].1).total_cmp(&mean(&cells[b].1)))
            && !is_full[best]
        {
            is_full[best] = true;
            cells[best].1 = search(cells[best].0, self.scenario.requests, mean(&cells[best].1));
        }
        cells.into_iter().map(|(_, capacities)| capacities).collect()
    }
}

/// *Shared* comes first.
pub fn works(traces: Option<&Path>) -> Result<Vec<Work>> {
    let mut works = vec![
        Work { name: "Shared", scenario: Scenario::default().with_mix(Mix::shared()), guess: 53.1 },
        Work { name: "Hot", scenario: Scenario::default().with_mix(Mix::hot()), guess: 53.1 },
        Work { name: "Chat", scenario: Scenario::default().with_mix(Mix::chat()), guess: 40.7 },
    ];
    if let Some(folder) = traces {
        let azure = replay(&folder.join("AzureLLMInferenceTrace_conv.csv"))?;
        works.push(Work { name: "Azure", scenario: azure, guess: 41.2 });
        let mooncake = replay(&folder.join("mooncake_conversation_trace.jsonl"))?;
        works.push(Work { name: "Mooncake", scenario: with_whole_cache(mooncake), guess: 4.4 });
    }
    // All of an agent's prompts are large, so they would otherwise be held to no TTFT at all.
    let agents = with_whole_cache(Scenario::default().with_mix(Mix::short_agent()));
    let scenario = Scenario { standard: Standard { times_large_prompts: true, ..agents.standard }, ..agents };
    works.push(Work { name: "Short agents", scenario, guess: 12.0 });
    Ok(works)
}

fn with_whole_cache(mut scenario: Scenario) -> Scenario {
    for engine in &mut scenario.engines {
        engine.kv_tokens = WHOLE_KV_TOKENS;
    }
    scenario
}

/// The trace's sizes and prefixes, at Poisson arrivals.
fn replay(path: &Path) -> Result<Scenario> {
    let read = || anyhow::Ok(Trace::parse(&std::fs::read_to_string(path)?)?);
    let source = Source::Trace(Arc::new(read().with_context(|| format!("cannot read the trace {}", path.display()))?));
    let default = Scenario::default();
    let requests = Workload::new(source.clone(), Arrivals::Even(1.0), 0).requests().take(default.requests).count();
    Ok(Scenario { source, requests, ..default })
}

pub struct Capacities {
    pub works: Vec<&'static str>,
    /// For each policy, by workload and then by seed.
    pub rows: Vec<(Policy, Vec<Vec<f64>>)>,
}

impl Capacities {
    pub fn measure(works: &[Work], seeds: &[u64]) -> Self {
        let mut rows: Vec<_> = Policy::all().map(|policy| (policy, Vec::new())).collect();
        for work in works {
            eprintln!("Measuring {}", work.name);
            for ((_, row), cell) in rows.iter_mut().zip(work.column(seeds)) {
                row.push(cell);
            }
        }
        Self { works: works.iter().map(|work| work.name).collect(), rows }
    }

    /// For each seed, the best capacity among the policies that are `included`.
    pub fn best(&self, work: usize, included: impl Fn(Policy) -> bool) -> Vec<f64> {
        let cells = self.rows.iter().filter(|(policy, _)| included(*policy)).map(|(_, row)| row[work].clone());
        cells.reduce(|best, cell| best.iter().zip(cell).map(|(a, b)| a.max(b)).collect()).unwrap_or_default()
    }
}

impl fmt::Display for Capacities {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "| Rule | {} |\n|---|{}", self.works.join(" | "), "---|".repeat(self.works.len()))?;
        for (policy, row) in &self.rows {
            let cells: Vec<_> = row.iter().map(|cell| format!("{:.1}", mean(cell))).collect();
            writeln!(out, "| {} | {} |", policy.name(), cells.join(" | "))?;
        }
        Ok(())
    }
}
