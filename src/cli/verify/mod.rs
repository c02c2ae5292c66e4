//! `expediter verify`: what the gateway adds on this host, and whether that is within a bound.
//!
//! The same load goes to simulated replicas directly and through a real gateway process, in
//! alternating rounds, so that the host's noise falls on both sides. The difference is the gateway's.

mod args;
mod html;
mod measure;
mod report;
mod setup;
mod sizing;
mod verdict;

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use loadgen::load::html::Page;
use loadgen::load::{ApiKey, Plan, Target};
use loadgen::workload::{Arrivals, Mix, Source, Workload};
use serde::Serialize;

pub use self::args::Args;
use self::measure::{Round, Run};
use self::report::VerifyReport;
use self::setup::Setup;
use self::verdict::PhaseResult;
use super::rig::{MODEL, Rig, SimProcess, tokenizer_fallbacks};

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
struct VerifyPhase {
    kind: PhaseKind,
    requests_per_second: f64,
    prompt_tokens: u32,
    output_tokens: u32,
    /// The replicas' interval between tokens.
    pace_ms: u32,
}

impl VerifyPhase {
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

fn measure(args: &Args, setup: &Setup, phase: VerifyPhase) -> Result<PhaseResult> {
    let mut replicas = start_replicas(&setup.rig, &phase, args.replicas)?;
    let key = format!("{:032x}", fastrand::u128(..));
    let mut config = setup.rig.config(&replicas.urls, std::slice::from_ref(&key));
    config.extend(setup.tuning.clone());
    super::rig::forbid_shedding(&mut config);
    let mut gateway = setup.rig.gateway(&config)?;
    let process = gateway.child.process();
    let direct_targets = replicas.targets()?;
    let gateway_target = Target::find(&gateway.url)?;

    let mut rounds = Vec::new();
    for number in 1..=args.rounds {
        // Each round has its own seed, or the gateway would have seen its unique text before.
        let plan = Plan { keys: vec![ApiKey::new(&key)?], ..plan(args, setup, &phase, number.into()) };
        let run = |targets| {
            let report = Plan { targets, ..plan.clone() }.run(&Arc::default())?;
            anyhow::Ok(Run::new(&phase, &report))
        };
        let direct = run(direct_targets.clone())?;
        let cpu_before = process.cpu_time()?;
        let through = run(vec![gateway_target.clone()])?;
        replicas.child.check_running()?;
        gateway.child.check_running()?;
        let cpu_time = process.cpu_time()? - cpu_before;
        let round = Round { direct, gateway: through, gateway_cpu_seconds: cpu_time.as_secs_f64() };
        // Progress is not worth failing for.
        let _ = writeln!(io::stderr(), "{:?}, round {number} of {}: {round}", phase.kind, args.rounds);
        rounds.push(round);
    }
    Ok(PhaseResult::new(phase, rounds, tokenizer_fallbacks(&gateway.status()?)?))
}

fn start_replicas(rig: &Rig, phase: &VerifyPhase, count: u32) -> Result<SimProcess> {
    let pace = format!("{}ms", phase.pace_ms);
    // At a fixed pace the simulator counts a token for every four bytes, which is more than there are.
    let context = 4 * phase.prompt_tokens + phase.output_tokens + 4_096;
    rig.replicas(count as usize, &["--fixed-pace", &pace, "--max-model-len", &context.to_string()])
}

/// A round's load, with no target yet.
fn plan(args: &Args, setup: &Setup, phase: &VerifyPhase, seed: u64) -> Plan {
    // Streams start evenly, and the warm-up lasts as long as one, so the token rate is steady when timed.
    let arrivals = match phase.kind {
        PhaseKind::Requests => Arrivals::Poisson(phase.requests_per_second),
        PhaseKind::Streams => Arrivals::Even(phase.requests_per_second),
    };
    let workload =
        Workload { max_prompt_tokens: phase.prompt_tokens, ..Workload::new(Source::Mix(phase.mix()), arrivals, seed) };
    let defaults = Plan::new(Vec::new(), MODEL.to_owned(), workload, Arc::clone(&setup.rig.prose), args.duration);
    let open_streams = phase.requests_per_second * phase.stream_time().as_secs_f64();
    Plan {
        warm_up: phase.stream_time().max(args.duration / 5),
        timeout: phase.stream_time() + PATIENCE,
        cpus: setup.rig.cpus.load.clone(),
        max_connections: defaults.max_connections + open_streams as usize,
        token_pace: (phase.kind == PhaseKind::Streams).then_some(phase.pace()),
        keeps_plots: args.html.is_some(),
        ..defaults
    }
}
