//! Every rule's capacity on every workload.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use loadgen::workload::{Arrivals, Mix, Source, Trace, Workload};

use super::mean;
use super::scenario::{Policy, Scenario};

/// Its prompts average 12,000 tokens, so its replicas have about a whole A100's cache.
const MOONCAKE_KV_TOKENS: usize = 432_000;

pub struct Work {
    pub name: &'static str,
    scenario: Scenario,
    /// Where the search for capacity starts.
    guess: f64,
}

/// *Shared* comes first.
pub fn works(traces: Option<&Path>) -> Result<Vec<Work>> {
    let mixes = [("Shared", Mix::shared()), ("Hot", Mix::hot()), ("Chat", Mix::chat())];
    let mut works =
        Vec::from(mixes.map(|(name, mix)| Work { name, scenario: Scenario::default().with_mix(mix), guess: 40.0 }));
    if let Some(folder) = traces {
        let azure = replay(&folder.join("AzureLLMInferenceTrace_conv.csv"))?;
        let mut mooncake = replay(&folder.join("mooncake_conversation_trace.jsonl"))?;
        mooncake.engines.iter_mut().for_each(|engine| engine.kv_tokens = MOONCAKE_KV_TOKENS);
        works.push(Work { name: "Azure", scenario: azure, guess: 40.0 });
        works.push(Work { name: "Mooncake", scenario: mooncake, guess: 4.0 });
    }
    Ok(works)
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
        let row = |policy: Policy| {
            eprintln!("Measuring: {}", policy.name());
            let cell = |work: &Work| Scenario { policy, ..work.scenario.clone() }.capacities(seeds, work.guess);
            (policy, works.iter().map(cell).collect())
        };
        Self { works: works.iter().map(|work| work.name).collect(), rows: Policy::all().map(row).collect() }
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
