//! What `verify` prints. The report serializes as JSON and displays as text.

use std::fmt;
use std::path::PathBuf;

use host::cpus;
use serde::Serialize;

use super::measure::Tail;
use super::setup::Setup;
use super::sizing::HostSizing;
use super::verdict::{PhaseResult, Terms};
use super::{Args, PhaseKind, VerifyPhase};
use crate::cli::rig::RigCpus;
use crate::millis;

#[derive(Serialize)]
pub struct VerifyReport {
    pub passed: bool,
    pub failures: Vec<String>,
    /// Why the times of a phase prove nothing. With any, the run has not passed.
    no_verdict: Vec<String>,
    bound_ms: f64,
    config: Option<PathBuf>,
    /// None for byte estimates.
    tokenizer: Option<String>,
    cpus: RigCpus,
    simulated_replicas: u32,
    rounds: u32,
    pub round_seconds: f64,
    debug_build: bool,
    /// Only with both phases.
    sizing: Option<HostSizing>,
    pub phases: Vec<PhaseResult>,
}

impl VerifyReport {
    pub fn new(args: &Args, setup: &Setup, phases: Vec<PhaseResult>) -> Self {
        let terms = Terms { bound: args.bound, round: args.duration, allow_estimates: args.estimates };
        let mut failures = Vec::new();
        let mut no_verdict = Vec::new();
        for phase in &phases {
            let kind = phase.workload.kind;
            for fault in phase.faults(terms) {
                failures.push(format!("{kind:?}: {fault}"));
            }
            if let Some(doubt) = phase.doubt(terms) {
                no_verdict.push(format!("{kind:?}: {doubt}"));
            }
        }
        let sizing = match &phases[..] {
            [requests, streams] => Some(HostSizing::new(requests.cpu_us_per_request, streams.cpu_us_per_token)),
            _ => None,
        };
        Self {
            passed: failures.is_empty() && no_verdict.is_empty(),
            failures,
            no_verdict,
            bound_ms: millis(args.bound),
            config: args.config.clone(),
            tokenizer: setup.tokenizer.clone(),
            cpus: setup.rig.cpus.clone(),
            simulated_replicas: args.replicas,
            rounds: args.rounds,
            round_seconds: args.duration.as_secs_f64(),
            debug_build: cfg!(debug_assertions),
            sizing,
            phases,
        }
    }
}

impl fmt::Display for VerifyReport {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let gateway = cpus::format(&self.cpus.gateway);
        let load = cpus::format(&self.cpus.load);
        let replicas = cpus::format(&self.cpus.replicas);
        let settings = match &self.config {
            Some(file) => format!("the settings of {}", file.display()),
            None => "default settings".to_owned(),
        };
        writeln!(f, "Gateway    CPU {gateway}, one shard a CPU, with {settings}")?;
        writeln!(f, "Tenant     one, with a key, a quota and a usage journal")?;
        writeln!(f, "Tokenizer  {}", self.tokenizer.as_deref().unwrap_or("none: byte estimates, as asked"))?;
        writeln!(f, "Load       CPU {load}, against {} simulated replicas on CPU {replicas}", self.simulated_replicas)?;
        writeln!(
            f,
            "Rounds     {} of {} s on each side; figures are median (least to most)",
            self.rounds, self.round_seconds
        )?;
        if self.cpus.overlap() {
            writeln!(f, "Note       the gateway shares a CPU with the load, which inflates what it adds")?;
        }
        if self.debug_build {
            writeln!(f, "Note       this is a debug build, many times slower than a release build")?;
        }
        for phase in &self.phases {
            write!(f, "\n{phase}")?;
        }
        if let Some(sizing) = &self.sizing {
            write!(f, "\n{sizing}")?;
        }
        if self.passed {
            return write!(
                f,
                "\nPASS: at most {} ms added at p99, at the offered rate, with no failed request",
                self.bound_ms
            );
        }
        for doubt in &self.no_verdict {
            write!(f, "\nNO VERDICT: {doubt}")?;
        }
        for failure in &self.failures {
            write!(f, "\nFAIL: {failure}")?;
        }
        Ok(())
    }
}

impl fmt::Display for PhaseResult {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (timed, unit, cpu_us) = match self.workload.kind {
            PhaseKind::Requests => ("ms a request", "request", self.cpu_us_per_request),
            PhaseKind::Streams => ("ms a token", "token", self.cpu_us_per_token),
        };
        writeln!(f, "{}\n  {timed:<14}{:<24}{:<24}p99.9", self.workload, "p50", "p99")?;
        for (name, Tail { p50, p99, p99_9 }) in
            [("direct", self.direct_ms), ("gateway", self.gateway_ms), ("added", self.added_ms)]
        {
            writeln!(f, "  {name:<14}{p50:<23} {p99:<23} {p99_9}")?;
        }
        let rate = self.rate.median;
        let offered = self.offered_rate.median;
        writeln!(
            f,
            "  Reached {rate:.0} of {offered:.0} {unit}s/s offered. Gateway CPU: {cpu_us:.1} µs a {unit}, {:.2} cores.",
            cpu_us * rate / 1e6
        )
    }
}

impl fmt::Display for VerifyPhase {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { requests_per_second: rate, prompt_tokens, output_tokens, pace_ms, .. } = *self;
        let mix = self.mix();
        match self.kind {
            PhaseKind::Requests => write!(
                f,
                "Requests: {rate} a second, Poisson. Prompts of {prompt_tokens} tokens: {} from one of {} system\n\
                 prompts, the rest unique. Answers of {output_tokens} tokens, written back to back.",
                mix.system_tokens, mix.system_prompts
            ),
            PhaseKind::Streams => write!(
                f,
                "Streams: {:.0} tokens a second. The same prompts, with answers of {output_tokens} tokens, one every \
                 {pace_ms} ms:\n{:.0} streams at once. Each token is timed from when it was due.",
                rate * f64::from(output_tokens),
                rate * self.stream_time().as_secs_f64()
            ),
        }
    }
}
