//! The result of a run. It serializes as JSON and displays as a table.

use std::collections::BTreeMap;
use std::fmt;
use std::time::{Duration, SystemTime};

use serde::Serialize;

use super::counts::Counts;
use super::tally::{Open, Tally, Timings, Tokens};
use super::verdict::{MAX_CPU_SHARE, Verdict};
use super::{Plan, Plots};
use crate::workload::LARGE_PROMPT_TOKENS;

/// Past this, the generator's own delays show in the figures.
const MAX_SEND_LAG_MS: f64 = 10.0;
pub(super) const TIME_COLUMNS: [&str; 7] = ["ms", "mean", "p50", "p95", "p99", "p99.9", "max"];

/// A label and its text. A label that starts with a space belongs to the one above it.
pub(super) type Fact = (&'static str, String);

/// A distribution of times, in milliseconds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Percentiles {
    pub count: u64,
    pub mean: f64,
    pub p50: f64,
    pub p95: f64,
    pub p99: f64,
    pub p99_9: f64,
    pub max: f64,
}

impl Percentiles {
    fn of(Timings(micros): &Timings) -> Option<Self> {
        let [p50, p95, p99, p99_9, max] =
            [0.5, 0.95, 0.99, 0.999, 1.0].map(|q| micros.value_at_quantile(q) as f64 / 1e3);
        (!micros.is_empty()).then(|| Self { count: micros.len(), mean: micros.mean() / 1e3, p50, p95, p99, p99_9, max })
    }
}

/// The requests that failed for one cause.
#[derive(Clone, Debug, Serialize)]
pub struct Errors {
    pub cause: String,
    pub count: u64,
    pub example: String,
}

/// Only `warm_up` and `errors` include the warm-up's requests. What was never seen is `None`.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    pub verdict: Verdict,
    /// In UTC.
    pub started: String,
    pub urls: Vec<String>,
    pub workload: String,
    pub model: String,
    pub seed: u64,
    /// How long requests were offered for.
    pub offered_seconds: f64,
    /// That, and the wait for the last reply. Throughput is over this time.
    pub elapsed_seconds: f64,
    pub offered_per_second: f64,
    pub completed_per_second: f64,
    pub output_tokens_per_second: f64,
    pub requests: Counts,
    pub large_prompts: Counts,
    pub tenants: BTreeMap<u32, Counts>,
    pub warm_up: Counts,
    pub errors: Vec<Errors>,
    pub open: Open,
    pub tokens: Tokens,
    pub cache_hit_share: Option<f64>,
    pub ttft_target_ms: f64,
    /// The least and the most that a request was allowed for its first token, which depends on its size.
    pub ttft_allowed_ms: [f64; 2],
    pub tpot_target_ms: f64,
    pub ttft_ms: Option<Percentiles>,
    pub tpot_ms: Option<Percentiles>,
    pub end_to_end_ms: Option<Percentiles>,
    /// See [`Plan::token_pace`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_delay_ms: Option<Percentiles>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_gap_ms: Option<Percentiles>,
    /// How long after it was due the generator began on a request.
    pub send_lag_ms: Option<Percentiles>,
    /// The share of its core that the generator's busiest thread used.
    pub generator_cpu_share: f64,
    /// How the generator fell behind, if it did. The `verdict` says whether that mattered.
    pub generator_bottleneck: Option<String>,
    /// See [`Plan::keeps_plots`].
    #[serde(skip)]
    pub plots: Option<Plots>,
}

impl Report {
    pub(super) fn new(plan: &Plan, started: SystemTime, tally: Tally) -> Self {
        let offered_until = if tally.ended_early { tally.last_due } else { plan.end() };
        let seconds = |until: Duration| until.saturating_sub(plan.warm_up).as_secs_f64();
        let offered_seconds = seconds(offered_until);
        let elapsed_seconds = seconds(offered_until.max(tally.last_end));
        let per = |count: u64, whole: f64| (whole > 0.0).then(|| count as f64 / whole);
        let unjudged = if offered_seconds > 0.0 { tally.open.requests - tally.open.overdue } else { 0 };
        let errors = tally.failures.iter().map(|(cause, (count, example))| Errors {
            cause: cause.to_string(),
            count: *count,
            example: example.clone(),
        });
        let (least_ttft, most_ttft) = tally.ttft_allowed.0.unwrap_or((plan.goals.ttft, plan.goals.ttft));
        Self {
            verdict: Verdict::new(&tally, plan.in_time_percent),
            started: humantime::format_rfc3339_seconds(started).to_string(),
            urls: plan.targets.iter().map(|target| target.url.clone()).collect(),
            workload: plan.workload_name.clone(),
            model: plan.model.clone(),
            seed: plan.workload.seed,
            offered_seconds,
            elapsed_seconds,
            offered_per_second: per(tally.requests.offered + unjudged, offered_seconds).unwrap_or(0.0),
            completed_per_second: per(tally.requests.completed, elapsed_seconds).unwrap_or(0.0),
            output_tokens_per_second: per(tally.tokens.output, elapsed_seconds).unwrap_or(0.0),
            requests: tally.requests,
            large_prompts: tally.large_prompts,
            warm_up: tally.warm_up,
            errors: errors.collect(),
            open: tally.open,
            tokens: tally.tokens,
            cache_hit_share: per(tally.tokens.cached, tally.tokens.cache_reported as f64),
            ttft_target_ms: plan.goals.ttft.as_secs_f64() * 1e3,
            ttft_allowed_ms: [least_ttft, most_ttft].map(|time| time.as_micros() as f64 / 1e3),
            tpot_target_ms: plan.goals.tpot.as_secs_f64() * 1e3,
            ttft_ms: Percentiles::of(&tally.ttft),
            tpot_ms: Percentiles::of(&tally.tpot),
            end_to_end_ms: Percentiles::of(&tally.end_to_end),
            token_delay_ms: Percentiles::of(&tally.token_delay),
            token_gap_ms: Percentiles::of(&tally.token_gap),
            send_lag_ms: Percentiles::of(&tally.send_lag),
            generator_cpu_share: tally.busiest_cpu,
            generator_bottleneck: bottleneck(&tally),
            plots: plan.keeps_plots.then(|| Plots::new(&tally)),
            tenants: tally.tenants,
        }
    }

    /// Requests that did not complete, the warm-up's among them.
    pub fn failed(&self) -> u64 {
        self.errors.iter().map(|errors| errors.count).sum()
    }
}

fn bottleneck(tally: &Tally) -> Option<String> {
    let unsent: u64 = tally.failures.iter().filter(|(cause, _)| cause.is_ours()).map(|(_, (count, _))| count).sum();
    let lag_ms = Percentiles::of(&tally.send_lag).unwrap_or_default().p99;
    if unsent > 0 {
        Some(format!("it could not send {unsent} requests"))
    } else if lag_ms > MAX_SEND_LAG_MS {
        Some(format!("it sent requests {lag_ms:.1} ms late at p99"))
    } else if tally.busiest_cpu > MAX_CPU_SHARE {
        Some(format!("it used {:.0}% of a core", tally.busiest_cpu * 100.0))
    } else {
        None
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} offered, {} completed, {:.1}% in time", self.offered, self.completed, self.shown_percent())
    }
}

impl Report {
    /// What was run, when, and against what.
    pub(super) fn setting(&self) -> Vec<Fact> {
        vec![
            ("Started", self.started.clone()),
            ("URL", self.urls.join(", ")),
            ("Model", self.model.escape_debug().to_string()),
            ("Workload", format!("{}; seed {}", self.workload.escape_debug(), self.seed)),
        ]
    }

    pub(super) fn facts(&self) -> Vec<Fact> {
        let mut facts = self.setting();
        facts.push(("Offered", format!("{:.1} requests/s for {:.1} s", self.offered_per_second, self.offered_seconds)));
        facts.push(("Targets", describe_targets(self.ttft_allowed_ms, self.tpot_target_ms)));
        facts.push(("Requests", self.requests.to_string()));
        if self.large_prompts.offered > 0 {
            facts.push(("  large", format!("{} (prompts over {LARGE_PROMPT_TOKENS} tokens)", self.large_prompts)));
        }
        if self.tenants.len() > 1 {
            let mut others = Counts::default();
            for (_, counts) in self.tenants.range(1..) {
                others += *counts;
            }
            facts.push(("  tenant 0", self.tenants.get(&0).copied().unwrap_or_default().to_string()));
            facts.push(("  others", others.to_string()));
        }
        if self.open.requests > 0 {
            let Open { requests, overdue, longest_silence_seconds: silence } = self.open;
            let overdue = format!("{overdue} overdue, which count as not in time");
            facts.push(("Still open", format!("{requests}, silent for up to {silence:.1} s; {overdue}")));
        }
        let requests = self.completed_per_second;
        let tokens = self.output_tokens_per_second;
        let seconds = self.elapsed_seconds;
        facts
            .push(("Throughput", format!("{requests:.1} requests/s, {tokens:.0} output tokens/s over {seconds:.1} s")));
        if self.requests.completed > 0 {
            let mean = |total: u64| total / self.requests.completed;
            facts.push((
                "Mean size",
                format!("{} tokens in, {} out", mean(self.tokens.prompt), mean(self.tokens.output)),
            ));
            let hits = match self.cache_hit_share {
                Some(share) => format!("{:.1}% of prompt tokens", share * 100.0),
                None => "not reported (vLLM needs --enable-prompt-tokens-details)".to_owned(),
            };
            facts.push(("Cache hits", hits));
        }
        facts.push(("Errors", self.failed().to_string()));
        for Errors { cause, count, example } in &self.errors {
            facts.push((" ", format!("{count}  {cause}: {example}")));
        }
        let generator = match &self.generator_bottleneck {
            Some(why) => format!("fell behind: {why}"),
            None => format!("kept up, using {:.0}% of a core", self.generator_cpu_share * 100.0),
        };
        facts.push(("Generator", generator));
        facts
    }

    /// Under [`TIME_COLUMNS`].
    pub(super) fn time_rows(&self) -> Vec<Vec<String>> {
        let mut rows = Vec::new();
        for (name, times) in [
            ("TTFT", self.ttft_ms),
            ("TPOT", self.tpot_ms),
            ("End to end", self.end_to_end_ms),
            ("Send lag", self.send_lag_ms),
        ] {
            let Some(Percentiles { mean, p50, p95, p99, p99_9, max, .. }) = times else { continue };
            let mut row = vec![name.to_owned()];
            row.extend([mean, p50, p95, p99, p99_9, max].map(|ms| format!("{ms:.2}")));
            rows.push(row);
        }
        rows
    }
}

pub(super) fn describe_targets([least, most]: [f64; 2], tpot: f64) -> String {
    if least == most {
        format!("TTFT {least} ms, TPOT {tpot} ms")
    } else {
        format!("TTFT {least} to {most:.0} ms by each request's size, TPOT {tpot} ms")
    }
}

/// A result as a terminal shows it. The verdict comes last, where it stays in sight.
pub(super) fn write_result(
    f: &mut fmt::Formatter,
    facts: &[Fact],
    columns: &[&str],
    rows: &[Vec<String>],
    verdict: &Verdict,
) -> fmt::Result {
    for (label, text) in facts {
        writeln!(f, "{label:<12}{text}")?;
    }
    let headings = Vec::from_iter(columns.iter().map(|column| column.to_string()));
    for row in [&headings].into_iter().chain(rows) {
        write!(f, "\n{:<10}", row[0])?;
        for (cell, heading) in row.iter().zip(columns).skip(1) {
            write!(f, "  {cell:>width$}", width = heading.len().max(8))?;
        }
    }
    write!(f, "\n\n{verdict}")
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write_result(f, &self.facts(), &TIME_COLUMNS, &self.time_rows(), &self.verdict)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lag_or_a_full_core_makes_the_generator_the_bottleneck() {
        let verdict = |lag_ms, busiest_cpu| {
            let mut tally = Tally { busiest_cpu, ..Tally::default() };
            tally.send_lag.record(Duration::from_millis(lag_ms));
            bottleneck(&tally)
        };
        assert_eq!(verdict(1, 0.5), None);
        assert_eq!(verdict(30, 0.5).unwrap(), "it sent requests 30.0 ms late at p99");
        assert_eq!(verdict(1, 0.97).unwrap(), "it used 97% of a core");
    }
}
