//! Finds the highest rate at which enough requests are in time. The rate doubles or halves until
//! the answer is bracketed, and then the bracket is bisected.

use std::fmt;

use serde::Serialize;

use super::args::MAX_RATE;
use super::{Plan, Report};
use crate::workload::Arrivals;

const MAX_STEPS: usize = 14;
/// The search ends when the rate that fails is within this factor of the rate that passes.
const PRECISION: f64 = 1.1;
/// A step with fewer requests than this is not worth taking.
const MIN_REQUESTS: f64 = 5.0;

#[derive(Serialize)]
pub struct Step {
    pub rate: f64,
    pub passed: bool,
    pub report: Report,
}

impl Step {
    pub fn in_time_percent(&self) -> f64 {
        self.report.requests.in_time as f64 * 100.0 / self.report.requests.offered.max(1) as f64
    }
}

#[derive(Serialize)]
pub struct Sweep {
    /// The share of offered requests that must be in time.
    pub in_time_percent: f64,
    pub highest_passing_rate: Option<f64>,
    pub lowest_failing_rate: Option<f64>,
    /// In the order in which they ran.
    pub steps: Vec<Step>,
}

impl Sweep {
    /// Starts at the plan's rate. `run` gives no report if it was interrupted, which ends the sweep.
    pub fn run(
        plan: &Plan,
        in_time_percent: f64,
        mut run: impl FnMut(Plan) -> anyhow::Result<Option<Report>>,
    ) -> anyhow::Result<Self> {
        let (arrivals, first): (fn(f64) -> Arrivals, f64) = match plan.workload.arrivals {
            Some(Arrivals::Even(rate)) => (Arrivals::Even, rate),
            Some(Arrivals::Poisson(rate)) => (Arrivals::Poisson, rate),
            None => anyhow::bail!("--sweep needs a --rate to start from"),
        };
        let mut sweep =
            Self { in_time_percent, highest_passing_rate: None, lowest_failing_rate: None, steps: Vec::new() };
        let mut next = Some(first);
        while let Some(rate) = next
            && sweep.steps.len() < MAX_STEPS
        {
            let mut plan = plan.clone();
            let least = MIN_REQUESTS / plan.duration.as_secs_f64();
            plan.workload.arrivals = Some(arrivals(rate));
            // With one seed, a step would find the last one's questions in the cache.
            plan.workload.seed = plan.workload.seed.wrapping_add(sweep.steps.len() as u64);
            let Some(report) = run(plan)? else { break };
            // A lower rate will not mend a wrong key or model.
            let is_hopeless = sweep.steps.is_empty() && report.requests.completed == 0;
            let mut step = Step { rate, passed: false, report };
            step.passed = step.in_time_percent() >= in_time_percent;
            if step.passed {
                sweep.highest_passing_rate = Some(rate);
            } else {
                sweep.lowest_failing_rate = Some(rate);
            }
            sweep.steps.push(step);
            if is_hopeless {
                break;
            }
            next = next_rate(sweep.highest_passing_rate, sweep.lowest_failing_rate, least);
        }
        Ok(sweep)
    }

    pub fn by_rate(&self) -> Vec<&Step> {
        let mut steps: Vec<_> = self.steps.iter().collect();
        steps.sort_by(|a, b| a.rate.total_cmp(&b.rate));
        steps
    }
}

fn next_rate(passing: Option<f64>, failing: Option<f64>, least: f64) -> Option<f64> {
    match (passing, failing) {
        (Some(low), Some(high)) => (high > low * PRECISION).then(|| low.midpoint(high)),
        (Some(low), None) => (low < MAX_RATE).then(|| MAX_RATE.min(low * 2.0)),
        (None, high) => high.map(|high| high / 2.0).filter(|rate| *rate >= least),
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "Requests/s   offered   in time    errors  TTFT p99 ms  TPOT p99 ms  tokens/s")?;
        let steps = self.by_rate();
        for step @ Step { rate, passed, report } in &steps {
            let time = |ms: Option<f64>| ms.map_or("-".to_owned(), |ms| format!("{ms:.1}"));
            let ttft = time(report.ttft_ms.map(|ms| ms.p99));
            let tpot = time(report.tpot_ms.map(|ms| ms.p99));
            // Rounded down, so that 100% means all.
            let in_time = (step.in_time_percent() * 10.0).floor() / 10.0;
            let offered = report.requests.offered;
            let errors = report.failed();
            let tokens = report.output_tokens_per_second;
            let verdict = if *passed { "met" } else { "missed" };
            writeln!(
                f,
                "{rate:>10.2}{offered:>10}{in_time:>9.1}%{errors:>10}{ttft:>13}{tpot:>13}{tokens:>10.0}  {verdict}"
            )?;
        }
        let Some(Step { report, .. }) = steps.first() else { return write!(f, "\nNo step was finished.") };
        let percent = self.in_time_percent;
        let ttft = report.ttft_target_ms;
        let tpot = report.tpot_target_ms;
        write!(f, "\nTarget: {percent}% of requests within TTFT {ttft} ms and TPOT {tpot} ms.\n")?;
        match (self.highest_passing_rate, self.lowest_failing_rate) {
            (Some(low), Some(high)) => write!(f, "The most that met it: {low:.2} requests/s. {high:.2} did not.")?,
            (Some(low), None) => write!(f, "Every rate met it, up to {low:.2} requests/s.")?,
            (None, _) => write!(f, "No rate met it.")?,
        }
        let Some(Step { rate, report, .. }) = steps.iter().find(|step| !step.passed) else { return Ok(()) };
        for errors in &report.errors {
            write!(f, "\nAt {rate:.2}, {} failed: {}: {}", errors.count, errors.cause, errors.example)?;
        }
        if let Some(why) = &report.generator_bottleneck {
            write!(f, "\nAt {rate:.2} the load generator was a bottleneck, so the server may take more: {why}.")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::super::counts::Counts;
    use super::super::tally::Tally;
    use super::*;
    use crate::workload::{Mix, Prose, Source, Workload};

    /// Against a server that is in time up to `capacity`.
    fn sweep(capacity: f64, completed: u64) -> Sweep {
        let workload = Workload::new(Source::Mix(Mix::fixed(10, 1)), Arrivals::Poisson(10.0), 1);
        let plan = Plan::new(Vec::new(), "m".into(), workload, Arc::new(Prose::new(None)), Duration::from_secs(10));
        let serve = |plan: Plan| {
            let is_in_time = matches!(plan.workload.arrivals, Some(Arrivals::Poisson(rate)) if rate <= capacity);
            let requests = Counts { offered: 100, completed, in_time: completed.min(if is_in_time { 99 } else { 98 }) };
            Ok(Some(Report::new(&plan, Tally { requests, ..Tally::default() })))
        };
        Sweep::run(&plan, 99.0, serve).unwrap()
    }

    #[test]
    fn the_capacity_is_found_from_above_and_from_below() {
        for capacity in [0.7, 9.9, 10.0, 57.0, 3_000.0] {
            let found = sweep(capacity, 100).highest_passing_rate.unwrap();
            assert!(found <= capacity && capacity < found * PRECISION, "{found} for {capacity}");
        }
    }

    #[test]
    fn a_search_without_an_answer_ends_and_says_so() {
        for (sweep, steps, ending) in [
            (sweep(f64::INFINITY, 100), MAX_STEPS, "Every rate met it"),
            (sweep(0.0, 100), 5, "No rate met it"),
            (sweep(50.0, 0), 1, "No rate met it"),
        ] {
            assert_eq!(sweep.steps.len(), steps);
            assert!(sweep.to_string().contains(ending), "{sweep}");
        }
    }
}
