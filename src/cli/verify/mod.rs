//! `expediter verify`: what the gateway adds on this host, and whether that is within a bound.
//!
//! The same load goes to simulated replicas directly and through a real gateway process, in
//! alternating rounds, so that the host's noise falls on both sides. The difference is the gateway's.

mod args;
mod html;
mod measure;
mod report;
mod rig;
mod setup;
mod sizing;
mod verdict;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use loadgen::load::Plan;
use loadgen::load::html::Page;
use loadgen::workload::{Arrivals, Mix, Source, Workload};
use serde::Serialize;

pub use self::args::Args;
use self::measure::{Round, Run};
use self::report::VerifyReport;
use self::rig::Rig;
use self::setup::Setup;
use self::verdict::PhaseResult;

/// How long a request may outlast its stream before it counts as failed.
const PATIENCE: Duration = Duration::from_secs(20);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum PhaseKind {
    /// Many requests with short answers, each timed to its last byte.
    Requests,
    /// Long answers at a steady pace, each token timed against when it was due.
    Streams,
}

/// One workload, measured on both sides.
#[derive(Clone, Copy, Debug, Serialize)]
struct Phase {
    kind: PhaseKind,
    requests_per_second: f64,
    prompt_tokens: u32,
    output_tokens: u32,
    /// The replicas' interval between tokens.
    pace_ms: u32,
}

impl Phase {
    fn pace(&self) -> Duration {
        Duration::from_millis(self.pace_ms.into())
    }

    fn stream_time(&self) -> Duration {
        self.pace() * self.output_tokens
    }

    fn mix(&self) -> Mix {
        Mix::fixed(self.prompt_tokens, self.output_tokens)
    }
}

/// Measures, prints the report, and fails if the verdict does.
pub fn run(args: &Args) -> Result<()> {
    let setup = Setup::new(args)?;
    if let Some(path) = &args.html {
        Page::check_writable(path)?;
    }
    let mut outcomes = Vec::new();
    for phase in args.phases() {
        outcomes.push(measure(args, &setup, phase)?);
    }
    let report = VerifyReport::new(args, &setup, outcomes);
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")?;
    if let Some(path) = &args.html {
        html::page(&report).save(path)?;
    }
    ensure!(report.failures.is_empty(), "verification failed");
    ensure!(report.passed, "there is no verdict; try a quieter host, more --load-cpus, or lower rates");
    Ok(())
}

fn measure(args: &Args, setup: &Setup, phase: Phase) -> Result<PhaseResult> {
    let mut rig = Rig::start(setup, &phase, args.replicas)?;
    let mut rounds = Vec::new();
    for number in 1..=args.rounds {
        // Each round has its own seed, or the gateway would have seen its unique text before.
        let direct = Plan {
            targets: rig.replicas.clone(),
            keys: vec![rig.key.clone()],
            ..plan(args, setup, &phase, number.into())
        };
        let through = Plan { targets: vec![rig.gateway.clone()], ..direct.clone() };
        let direct = Run::new(&phase, &direct.run(&Arc::default())?);
        let cpu_before = rig.gateway_cpu()?;
        let gateway = Run::new(&phase, &through.run(&Arc::default())?);
        rig.check_running()?;
        let cpu_time = rig.gateway_cpu()? - cpu_before;
        let round = Round { direct, gateway, gateway_cpu_seconds: cpu_time.as_secs_f64() };
        // Progress is not worth failing for.
        let _ = writeln!(io::stderr(), "{:?}, round {number} of {}: {round}", phase.kind, args.rounds);
        rounds.push(round);
    }
    Ok(PhaseResult::new(phase, rounds, rig.fallbacks()?))
}

/// A round's load, with no target yet.
fn plan(args: &Args, setup: &Setup, phase: &Phase, seed: u64) -> Plan {
    // Streams start evenly, and the warm-up lasts as long as one, so the token rate is steady when timed.
    let arrivals = match phase.kind {
        PhaseKind::Requests => Arrivals::Poisson(phase.requests_per_second),
        PhaseKind::Streams => Arrivals::Even(phase.requests_per_second),
    };
    let workload =
        Workload { max_prompt_tokens: phase.prompt_tokens, ..Workload::new(Source::Mix(phase.mix()), arrivals, seed) };
    let defaults =
        Plan::new(Vec::new(), crate::cli::rig::MODEL.to_owned(), workload, Arc::clone(&setup.prose), args.duration);
    let open_streams = phase.requests_per_second * phase.stream_time().as_secs_f64();
    Plan {
        warm_up: phase.stream_time().max(args.duration / 5),
        timeout: phase.stream_time() + PATIENCE,
        cpus: setup.cpus.load.clone(),
        max_connections: defaults.max_connections + open_streams as usize,
        token_pace: (phase.kind == PhaseKind::Streams).then_some(phase.pace()),
        keeps_plots: args.html.is_some(),
        ..defaults
    }
}
