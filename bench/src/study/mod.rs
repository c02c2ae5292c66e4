//! The routing study: Expediter's router, admission and queue beside other routers' rules, against
//! the engine model in virtual time. The same seeds always give the same figures.
//!
//! A [`scenario::Scenario`] runs in a [`world::World`] and gives an [`outcome::Outcome`]. The report
//! is Markdown on standard output, written as it is measured.

mod agents;
mod background;
mod capacities;
mod crowd;
mod fleets;
mod gate;
mod gateway;
mod gateways;
mod h200;
mod job;
mod network;
mod outcome;
mod overload;
mod plots;
mod router;
mod rules;
mod scaling;
mod scenario;
mod sick;
mod split;
mod swallowed;
mod table;
mod targets;
#[cfg(test)]
mod tests;
mod untiered;
mod world;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use capacities::Capacities;
use clap::ValueEnum;
pub use job::{Job, Limits};
pub use scenario::TIER;

#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    parts: Vec<Part>,
    /// A folder with AzureLLMInferenceTrace_conv.csv and mooncake_conversation_trace.jsonl; without
    /// it, only the synthetic workloads run
    #[arg(long, value_name = "FOLDER")]
    traces: Option<PathBuf>,
    /// A folder of coding agents' recorded sessions; without it, made-up ones run
    #[arg(long, value_name = "FOLDER")]
    sessions: Option<PathBuf>,
    /// Where to write the plots
    #[arg(long, value_name = "FOLDER", default_value = "target/study")]
    plots: PathBuf,
    /// The policy was tuned on seeds 1 to 9. Other fleets and the overload plot use only the first
    #[arg(long, value_delimiter = ',', default_value = "101,102,103")]
    seeds: Vec<u64>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// Each rule's capacity on each workload, and the targets that rest on it
    Capacity,
    /// Several gateways beside one
    Gateways,
    /// Coding agents whose sessions outgrow the caches
    Agents,
    /// Chat beside endless background work
    Background,
    /// Twice the load that a pool can serve
    Overload,
    /// The first half minute of that load
    Rise,
    /// That load with no tier, from clients that give up after 30 s
    Untiered,
    /// 10,000 requests at once with no tier, from a client that waits ten minutes and retries
    Bulk,
    /// Every replica swallows one request in a hundred
    Swallowed,
    /// One replica turns sick, in each way
    Sick,
    /// One H200, beside what a real one did
    H200,
    /// What the reference fleet serves, at what cost
    Reference,
    /// Capacity on other hardware
    Fleets,
    /// `replicas_wanted` beside the smallest fleet that meets the targets
    Scaling,
    /// Splitting prefill from decode, beside never, always and a threshold
    Split,
    /// The best number of prefill replicas, beside a pool with none
    Roles,
    /// Requests served in time as the load passes capacity
    Plot,
}

pub fn run(Args { parts, traces, sessions, plots, seeds }: &Args) -> Result<()> {
    let works = capacities::works(traces.as_deref())?;
    std::fs::create_dir_all(plots).with_context(|| format!("cannot create {}", plots.display()))?;
    println!("All figures are simulated, with seeds {seeds:?}.");
    let mut all = Vec::new();
    let mut report = |title: &str, targets: Vec<table::Target>| {
        println!("## {title}\n\n{}", table::table(&targets));
        all.extend(targets);
    };
    for part in if parts.is_empty() { Part::value_variants() } else { parts } {
        match part {
            Part::Capacity => {
                let capacities = Capacities::measure(&works, seeds);
                println!("\n## Capacity in requests/s\n\n{capacities}");
                plots::capacity(&capacities, &plots.join("capacity.svg"))?;
                report("Targets", targets::measure(&works, &capacities, seeds));
            }
            Part::Gateways => report("Several gateways", gateways::measure(&works, seeds)),
            Part::Agents => report("Agents", agents::measure(&agents::read(sessions.as_deref())?, seeds)),
            Part::Background => report("Background work", background::measure(seeds)),
            Part::Overload => report("Twice the load that a pool can serve", overload::measure(seeds)),
            Part::Rise => report("Admitted 8 to 30 s after the load rose: % in time", overload::measure_rise(seeds)),
            Part::Untiered => report("No tier: answers, % of the best cap's", untiered::measure(seeds)),
            Part::Bulk => report("10,000 requests at once", untiered::measure_bulk(seeds)),
            Part::Swallowed => report("Swallowed requests: seconds beyond their forecast", swallowed::measure(seeds)),
            Part::Sick => report("One sick replica", sick::measure(seeds)),
            Part::H200 => {
                report("One H200", h200::measure(seeds));
                h200::report_fit();
            }
            Part::Reference => fleets::report_reference(&seeds[..1]),
            Part::Fleets => fleets::report_others(&seeds[..1]),
            Part::Scaling => {
                report("Replicas wanted ÷ the smallest fleet that will do", scaling::measure(&works, seeds[0]))
            }
            Part::Split => report("Splitting ÷ the best fixed rule", split::measure(&works, seeds[0])),
            Part::Roles => split::report_roles(&works, seeds[0]),
            Part::Plot => plots::overload(seeds[0], &plots.join("overload.svg"))?,
        }
    }
    let missed = all.iter().filter(|target| !target.is_met()).count();
    ensure!(missed == 0, "{missed} of {} targets are missed", all.len());
    Ok(())
}
