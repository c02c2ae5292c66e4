//! The figures of a round, and their medians over several.

use std::fmt;

use loadgen::load::{self, Curves, Errors, Percentiles};
use loadgen::spread::Spread;
use serde::Serialize;

use super::{PhaseKind, VerifyPhase};

/// One side of one round. Counts of requests include the warm-up.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Run {
    /// Of a whole request, or of a token in the phase of streams.
    pub latency_ms: Percentiles,
    /// Requests a second, or tokens in the phase of streams.
    pub rate: f64,
    /// In the same unit. Poisson arrivals put it a little off the rate that was asked for.
    pub offered_rate: f64,
    pub completed: u64,
    pub errors: Vec<Errors>,
    /// Tokens that timed requests asked for and did not get, though they ended well.
    pub missing_tokens: u64,
    /// How much later than its schedule the run ended.
    pub overrun_ms: f64,
    pub send_lag_p99_ms: f64,
    pub generator_cpu_share: f64,
    /// Of the same times as `latency_ms`, and empty without `--html`.
    #[serde(skip)]
    pub curves: Curves,
}

impl Run {
    pub fn new(phase: &VerifyPhase, report: &load::Report) -> Self {
        let tokens = report.token_delay_ms.unwrap_or_default();
        let plots = report.plots.clone().unwrap_or_default();
        let asked_for = report.requests.completed * u64::from(phase.output_tokens);
        let overrun = report.elapsed_seconds - report.offered_seconds - phase.stream_time().as_secs_f64();
        let timed = match phase.kind {
            PhaseKind::Requests => Self {
                latency_ms: report.end_to_end_ms.unwrap_or_default(),
                rate: report.completed_per_second,
                offered_rate: report.offered_per_second,
                curves: plots.end_to_end,
                ..Self::default()
            },
            PhaseKind::Streams => Self {
                latency_ms: tokens,
                rate: tokens.count as f64 / report.offered_seconds,
                offered_rate: report.offered_per_second * f64::from(phase.output_tokens),
                curves: plots.token_delay,
                ..Self::default()
            },
        };
        Self {
            completed: report.warm_up.completed + report.requests.completed,
            errors: report.errors.clone(),
            missing_tokens: asked_for.saturating_sub(report.tokens.output_events),
            overrun_ms: overrun.max(0.0) * 1e3,
            send_lag_p99_ms: report.send_lag_ms.unwrap_or_default().p99,
            generator_cpu_share: report.generator_cpu_share,
            ..timed
        }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Round {
    pub direct: Run,
    pub gateway: Run,
    pub gateway_cpu_seconds: f64,
}

#[derive(Clone, Copy)]
pub enum Side {
    Direct,
    Gateway,
}

impl Round {
    pub fn run(&self, side: Side) -> &Run {
        match side {
            Side::Direct => &self.direct,
            Side::Gateway => &self.gateway,
        }
    }
}

impl fmt::Display for Round {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(
            f,
            "p99 {:.2} ms direct, {:.2} ms through the gateway",
            self.direct.latency_ms.p99, self.gateway.latency_ms.p99
        )
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Tail {
    pub p50: Spread,
    pub p99: Spread,
    pub p99_9: Spread,
}

impl Tail {
    pub fn of(rounds: &[Round], side: Side) -> Self {
        Self::each(|percentile| Spread::over(rounds, |round| percentile(&round.run(side).latency_ms)))
    }

    /// Differences are taken within a round, whose two sides ran closest in time.
    pub fn added(rounds: &[Round]) -> Self {
        Self::each(|at| Spread::over(rounds, |round| at(&round.gateway.latency_ms) - at(&round.direct.latency_ms)))
    }

    fn each(spread: impl Fn(fn(&Percentiles) -> f64) -> Spread) -> Self {
        Self { p50: spread(|times| times.p50), p99: spread(|times| times.p99), p99_9: spread(|times| times.p99_9) }
    }
}
