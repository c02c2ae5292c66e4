//! What a phase came to, and the reasons for which it fails.

use std::collections::BTreeMap;
use std::time::Duration;

use loadgen::spread::Spread;
use serde::Serialize;

use super::VerifyPhase;
use super::measure::{Round, Run, Side, Tail};
use crate::millis;

/// A side that ends later than this share of a round, and than the bound, was building a backlog.
const MAX_OVERRUN_SHARE: f64 = 0.02;

/// Starts the cause of a failure that was the load generator's own.
const NOT_SENT: &str = "not sent";

/// What a phase is judged by.
#[derive(Clone, Copy)]
pub struct Terms {
    pub bound: Duration,
    pub round: Duration,
    pub allow_estimates: bool,
}

#[derive(Serialize)]
pub struct PhaseResult {
    pub workload: VerifyPhase,
    pub direct_ms: Tail,
    pub gateway_ms: Tail,
    pub added_ms: Tail,
    /// As reached through the gateway: requests a second, or tokens in the phase of streams.
    pub rate: Spread,
    pub offered_rate: Spread,
    /// The whole process's CPU time, divided by the requests or by the tokens.
    pub cpu_us_per_request: f64,
    pub cpu_us_per_token: f64,
    pub tokenizer_fallbacks: BTreeMap<String, u64>,
    pub rounds: Vec<Round>,
}

impl PhaseResult {
    pub fn new(workload: VerifyPhase, rounds: Vec<Round>, tokenizer_fallbacks: BTreeMap<String, u64>) -> Self {
        let cpu_seconds: f64 = rounds.iter().map(|round| round.gateway_cpu_seconds).sum();
        let requests: u64 = rounds.iter().map(|round| round.gateway.completed).sum();
        let cpu_us_per_request = cpu_seconds * 1e6 / requests.max(1) as f64;
        Self {
            workload,
            direct_ms: Tail::of(&rounds, Side::Direct),
            gateway_ms: Tail::of(&rounds, Side::Gateway),
            added_ms: Tail::added(&rounds),
            rate: Spread::over(&rounds, |round| round.gateway.rate),
            offered_rate: Spread::over(&rounds, |round| round.gateway.offered_rate),
            cpu_us_per_request,
            cpu_us_per_token: cpu_us_per_request / f64::from(workload.output_tokens),
            tokenizer_fallbacks,
            rounds,
        }
    }

    /// Why the host was too noisy for any verdict on the gateway's speed, if it was.
    pub fn doubt(&self, terms: Terms) -> Option<String> {
        let direct = self.direct_ms.p99.median;
        let why = match self.shortfall(terms, Side::Direct) {
            Some(why) => why,
            None if direct > millis(terms.bound) => {
                format!("its p99 was {direct:.2} ms, above the bound of {:?}", terms.bound)
            }
            None => return None,
        };
        Some(format!("even with no gateway, the load could not keep time: {why}"))
    }

    /// Every reason for which the phase fails. Times count only if there is no doubt of them.
    pub fn faults(&self, terms: Terms) -> Vec<String> {
        let mut faults = Vec::new();
        if self.doubt(terms).is_none() {
            let added = self.added_ms.p99.median;
            if added > millis(terms.bound) {
                faults.push(format!("the gateway added {added:.2} ms at p99, above the bound of {:?}", terms.bound));
            }
            if let Some(why) = self.shortfall(terms, Side::Gateway) {
                faults.push(format!("through the gateway, the offered rate was not reached: {why}"));
            }
        }
        for loss in self.losses(Side::Direct) {
            faults.push(format!("directly, {loss}"));
        }
        for loss in self.losses(Side::Gateway) {
            faults.push(format!("through the gateway, {loss}"));
        }
        if !terms.allow_estimates {
            for (cause, count) in &self.tokenizer_fallbacks {
                faults.push(format!("{count} requests fell back to byte estimates ({cause})"));
            }
        }
        faults
    }

    fn runs(&self, side: Side) -> impl Iterator<Item = &Run> {
        self.rounds.iter().map(move |round| round.run(side))
    }

    fn losses(&self, side: Side) -> Vec<String> {
        let mut by_cause = BTreeMap::new();
        for errors in self.runs(side).flat_map(|run| &run.errors) {
            if !errors.cause.starts_with(NOT_SENT) {
                let (count, _example) = by_cause.entry(&errors.cause).or_insert((0, &errors.example));
                *count += errors.count;
            }
        }
        let mut losses = Vec::new();
        for (cause, (count, example)) in by_cause {
            losses.push(format!("{count} requests failed ({cause}: {example})"));
        }
        let missing: u64 = self.runs(side).map(|run| run.missing_tokens).sum();
        if missing > 0 {
            losses.push(format!("{missing} tokens were missing from streams that ended well"));
        }
        losses
    }

    fn shortfall(&self, terms: Terms, side: Side) -> Option<String> {
        let lag = Spread::over(&self.rounds, |round| round.run(side).send_lag_p99_ms).median;
        let overrun = Spread::over(&self.rounds, |round| round.run(side).overrun_ms).median;
        let has_empty_round = self.runs(side).any(|run| run.latency_ms.count == 0);
        let has_unsent = self.runs(side).flat_map(|run| &run.errors).any(|errors| errors.cause.starts_with(NOT_SENT));
        if has_empty_round {
            Some("a round had nothing to time".to_owned())
        } else if has_unsent {
            Some("some requests were too late to be sent".to_owned())
        } else if lag > millis(terms.bound) {
            // A delay of this size on both sides could hide the gateway's.
            Some(format!("the load generator ran {lag:.1} ms late at p99, and needs more or quieter --load-cpus"))
        } else if overrun > millis(terms.bound).max(millis(terms.round) * MAX_OVERRUN_SHARE) {
            Some(format!("a backlog took {overrun:.0} ms to clear"))
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use loadgen::load::{Errors, Percentiles};

    use super::super::PhaseKind;
    use super::*;

    const PHASE: VerifyPhase = VerifyPhase {
        kind: PhaseKind::Requests,
        requests_per_second: 100.0,
        prompt_tokens: 60,
        output_tokens: 5,
        pace_ms: 0,
    };
    const TERMS: Terms =
        Terms { bound: Duration::from_millis(10), round: Duration::from_secs(5), allow_estimates: false };

    fn round(direct_p99: f64, gateway_p99: f64) -> Round {
        let run = |p99| Run {
            latency_ms: Percentiles { count: 500, p99, ..Percentiles::default() },
            completed: 500,
            ..Run::default()
        };
        Round { direct: run(direct_p99), gateway: run(gateway_p99), gateway_cpu_seconds: 0.05 }
    }

    fn outcome(rounds: &[Round]) -> PhaseResult {
        PhaseResult::new(PHASE, rounds.to_vec(), BTreeMap::new())
    }

    #[test]
    fn the_median_round_is_held_to_the_bound() {
        let noisy = outcome(&[round(1.0, 90.0), round(20.0, 23.0), round(5.0, 4.0)]);
        assert_eq!(noisy.added_ms.p99, Spread { median: 3.0, min: -1.0, max: 89.0 });
        assert_eq!((noisy.cpu_us_per_request.round(), noisy.cpu_us_per_token.round()), (100.0, 20.0));
        assert_eq!(noisy.faults(TERMS), [""; 0]);
        let slow = outcome(&[round(1.0, 10.0), round(1.0, 13.0)]);
        assert_eq!(slow.faults(TERMS), ["the gateway added 10.50 ms at p99, above the bound of 10ms"]);
    }

    #[test]
    fn one_failed_request_or_lost_token_in_any_round_fails() {
        let mut bad = round(1.0, 2.0);
        bad.direct.missing_tokens = 1;
        bad.gateway.errors.push(Errors { cause: "HTTP 502".into(), count: 1, example: "no replica".into() });
        assert_eq!(
            outcome(&[round(1.0, 2.0), round(1.0, 2.0), bad]).faults(TERMS),
            [
                "directly, 1 tokens were missing from streams that ended well",
                "through the gateway, 1 requests failed (HTTP 502: no replica)"
            ]
        );
    }

    #[test]
    fn a_late_generator_a_backlog_or_an_empty_round_is_a_rate_not_reached() {
        let spoilers: [fn(&mut Run); 3] =
            [|run| run.send_lag_p99_ms = 11.0, |run| run.overrun_ms = 101.0, |run| run.latency_ms.count = 0];
        for spoil in spoilers {
            let mut bad = round(1.0, 2.0);
            spoil(&mut bad.gateway);
            assert!(
                outcome(&[bad.clone()]).faults(TERMS)[0].starts_with("through the gateway, the offered rate was not")
            );
            spoil(&mut bad.direct);
            assert!(outcome(&[bad.clone()]).faults(TERMS).is_empty() && outcome(&[bad]).doubt(TERMS).is_some());
        }
    }

    #[test]
    fn a_host_that_is_slow_without_the_gateway_gives_no_verdict_either_way() {
        for gateway_p99 in [102.0, 546.0] {
            let noisy = outcome(&[round(128.0, gateway_p99)]);
            assert!(noisy.faults(TERMS).is_empty() && noisy.doubt(TERMS).unwrap().contains("its p99 was 128.00 ms"));
        }
        assert_eq!(outcome(&[round(9.0, 12.0)]).doubt(TERMS), None);
    }

    #[test]
    fn estimates_fail_unless_asked_for() {
        let estimated = PhaseResult::new(PHASE, vec![round(1.0, 2.0)], [("workers_busy".to_owned(), 3)].into());
        assert_eq!(estimated.faults(TERMS), ["3 requests fell back to byte estimates (workers_busy)"]);
        assert_eq!(estimated.faults(Terms { allow_estimates: true, ..TERMS }), [""; 0]);
    }
}
