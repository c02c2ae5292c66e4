//! Finds the highest rate at which enough requests are in time. The rate doubles or halves until
//! the answer is bracketed, and then the bracket is bisected.

use std::fmt;

use serde::Serialize;

use super::args::MAX_RATE;
use super::report::{Fact, describe_targets, write_result};
use super::{Plan, Report, State, Verdict};
use crate::workload::Arrivals;

const MAX_STEPS: usize = 14;
/// The search ends when the rate that fails is within this factor of the rate that passes.
const PRECISION: f64 = 1.1;
/// A step with fewer requests than this is not worth taking.
const MIN_REQUESTS: f64 = 5.0;
pub(super) const STEP_COLUMNS: [&str; 8] =
    ["Requests/s", "offered", "in time", "errors", "TTFT p99 ms", "TPOT p99 ms", "tokens/s", "verdict"];

#[derive(Serialize)]
pub struct Step {
    pub rate: f64,
    pub passed: bool,
    pub report: Report,
}

#[derive(Serialize)]
pub struct Sweep {
    /// The share of offered requests that must be in time.
    pub in_time_percent: f64,
    pub highest_passing_rate: Option<f64>,
    pub lowest_failing_rate: Option<f64>,
    /// In the order in which they ran.
    pub steps: Vec<Step>,
    /// The step that Ctrl-C cut short.
    pub stopped: Option<Step>,
}

impl Sweep {
    /// Starts at the plan's rate. A run that is stopped ends the sweep.
    pub fn run(plan: &Plan, mut run: impl FnMut(Plan) -> anyhow::Result<Report>) -> anyhow::Result<Self> {
        let (arrivals, first): (fn(f64) -> Arrivals, f64) = match plan.workload.arrivals {
            Some(Arrivals::Even(rate)) => (Arrivals::Even, rate),
            Some(Arrivals::Poisson(rate)) => (Arrivals::Poisson, rate),
            None => anyhow::bail!("--sweep needs a --rate to start from"),
        };
        let mut sweep = Self {
            in_time_percent: plan.in_time_percent,
            highest_passing_rate: None,
            lowest_failing_rate: None,
            steps: Vec::new(),
            stopped: None,
        };
        let mut next = Some(first);
        while let Some(rate) = next
            && sweep.steps.len() < MAX_STEPS
        {
            let mut plan = plan.clone();
            let least = MIN_REQUESTS / plan.duration.as_secs_f64();
            plan.workload.arrivals = Some(arrivals(rate));
            // With one seed, a step would find the last one's questions in the cache.
            plan.workload.seed = plan.workload.seed.wrapping_add(sweep.steps.len() as u64);
            let report = run(plan)?;
            if report.verdict.state == State::Stopped {
                sweep.stopped = Some(Step { rate, passed: false, report });
                break;
            }
            // A lower rate will not mend a wrong key or model.
            let is_hopeless = sweep.steps.is_empty() && report.requests.completed == 0;
            let step = Step { rate, passed: report.verdict.state == State::Met, report };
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

impl Sweep {
    /// The least and the most that any request was allowed for its first token.
    pub fn ttft_allowed_ms(&self) -> Option<[f64; 2]> {
        let ranges = self.steps.iter().chain(&self.stopped).map(|step| step.report.ttft_allowed_ms);
        ranges.reduce(|[least, most], [low, high]| [least.min(low), most.max(high)])
    }

    pub fn facts(&self) -> Vec<Fact> {
        let first = self.steps.first().or(self.stopped.as_ref());
        let (Some(Step { report, .. }), Some(ttft)) = (first, self.ttft_allowed_ms()) else { return Vec::new() };
        let mut facts = report.setting();
        let targets = describe_targets(ttft, report.tpot_target_ms);
        facts.push(("Targets", format!("{targets}, for {}% of requests", self.in_time_percent)));
        facts
    }

    /// Under [`STEP_COLUMNS`].
    pub fn step_rows(&self) -> Vec<Vec<String>> {
        let time = |ms: Option<f64>| ms.map_or("-".to_owned(), |ms| format!("{ms:.1}"));
        let row = |Step { rate, report, .. }: &Step| {
            vec![
                format!("{rate:.2}"),
                report.requests.offered.to_string(),
                format!("{:.1}%", report.requests.shown_percent()),
                report.failed().to_string(),
                time(report.ttft_ms.map(|ms| ms.p99)),
                time(report.tpot_ms.map(|ms| ms.p99)),
                format!("{:.0}", report.output_tokens_per_second),
                report.verdict.state.name().to_owned(),
            ]
        };
        self.by_rate().into_iter().chain(&self.stopped).map(row).collect()
    }

    pub fn verdict(&self) -> Verdict {
        let (mut state, mut text) = match (self.highest_passing_rate, self.lowest_failing_rate) {
            (Some(low), Some(high)) => {
                (State::Met, format!("The most that met the target was {low:.2} requests/s, and {high:.2} did not."))
            }
            (Some(low), None) => (State::Met, format!("Every rate met the target, up to {low:.2} requests/s.")),
            (None, Some(_)) => (State::Missed, "No rate met the target.".to_owned()),
            (None, None) => (State::Unknown, "No step was finished.".to_owned()),
        };
        let first_to_fail = self.by_rate().into_iter().find(|step| !step.passed);
        for Step { rate, report, .. } in first_to_fail.into_iter().chain(&self.stopped) {
            text += &format!(" At {rate:.2} requests/s: {}", report.verdict.text);
            if state == State::Missed || report.verdict.state == State::Stopped {
                state = report.verdict.state;
            }
        }
        Verdict { state, text }
    }
}

impl fmt::Display for Sweep {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_result(f, &self.facts(), &STEP_COLUMNS, &self.step_rows(), &self.verdict())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::{Duration, SystemTime};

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
            Ok(Report::new(&plan, SystemTime::now(), Tally { requests, ..Tally::default() }))
        };
        Sweep::run(&plan, serve).unwrap()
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
            (sweep(f64::INFINITY, 100), MAX_STEPS, "Every rate met the target"),
            (sweep(0.0, 100), 5, "No rate met the target"),
            (sweep(50.0, 0), 1, "No rate met the target"),
        ] {
            assert_eq!(sweep.steps.len(), steps);
            assert!(sweep.to_string().contains(ending), "{sweep}");
        }
    }
}
