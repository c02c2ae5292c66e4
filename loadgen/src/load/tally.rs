//! What a worker has seen, in a fixed amount of memory. Tallies add up at the end of a run.

use std::collections::BTreeMap;
use std::ops::AddAssign;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::Plan;
use super::counts::Counts;
use super::failure::{Cause, Failure};
use super::stream::Usage;
use super::timeline::Timeline;
use crate::workload::{LARGE_PROMPT_TOKENS, Request};

const LONGEST_MICROS: u64 = 24 * 3_600 * 1_000_000;

/// A completed request. Times count from when it was due.
pub struct Reply {
    /// When the generator began on it.
    pub sent: Duration,
    pub first_output: Duration,
    pub last_output: Duration,
    pub end: Duration,
    pub output_events: u32,
    pub usage: Option<Usage>,
}

/// Why a request was not in time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Miss {
    Failed(Cause),
    Ttft,
    Tpot,
    /// Its first token was late by no more than the generator was in sending it.
    SendLag,
    /// See [`Open::overdue`].
    Overdue,
}

/// The requests that were still open when a run ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Open {
    pub requests: u64,
    /// Those that had been silent for longer than a first token may take. They count as offered and not in time,
    /// and the others are left out of the figures.
    pub overdue: u64,
    pub longest_silence_seconds: f64,
}

impl AddAssign for Open {
    fn add_assign(&mut self, other: Self) {
        self.requests += other.requests;
        self.overdue += other.overdue;
        self.longest_silence_seconds = self.longest_silence_seconds.max(other.longest_silence_seconds);
    }
}

/// The least and the most of some times.
#[derive(Clone, Copy, Default)]
pub struct Extremes(pub Option<(Duration, Duration)>);

impl Extremes {
    fn record(&mut self, time: Duration) {
        let (least, most) = self.0.unwrap_or((time, time));
        self.0 = Some((least.min(time), most.max(time)));
    }
}

/// Totals over completed requests: the server's counts, or ours where it sent no usage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Tokens {
    pub prompt: u64,
    pub output: u64,
    pub output_events: u64,
    pub cached: u64,
    /// The prompt tokens of the replies that said how many were cached.
    pub cache_reported: u64,
}

impl AddAssign for Tokens {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.output += other.output;
        self.output_events += other.output_events;
        self.cached += other.cached;
        self.cache_reported += other.cache_reported;
    }
}

/// Durations from a microsecond to a day, to three digits.
pub struct Timings(pub Histogram<u64>);

impl Default for Timings {
    fn default() -> Self {
        Self(Histogram::new_with_max(LONGEST_MICROS, 3).expect("the bounds are valid"))
    }
}

impl Timings {
    pub fn record(&mut self, time: Duration) {
        self.0.saturating_record(time.as_micros().try_into().unwrap_or(u64::MAX));
    }
}

#[derive(Default)]
pub struct Tally {
    pub warm_up: Counts,
    pub requests: Counts,
    pub large_prompts: Counts,
    pub tenants: BTreeMap<u32, Counts>,
    /// How many failed for each cause, warm-up included, and the detail of one of them.
    pub failures: BTreeMap<Cause, (u64, String)>,
    /// Of the timed requests.
    pub misses: BTreeMap<Miss, u64>,
    pub open: Open,
    /// What the timed requests were allowed for a first token.
    pub ttft_allowed: Extremes,
    pub tokens: Tokens,
    pub ttft: Timings,
    pub tpot: Timings,
    pub end_to_end: Timings,
    pub token_delay: Timings,
    pub token_gap: Timings,
    pub send_lag: Timings,
    pub timeline: Timeline,
    /// When the last request was due and when the last reply ended, from the start of the run.
    pub last_due: Duration,
    pub last_end: Duration,
    /// Whether a stop, or the end of a trace, came before the planned end.
    pub ended_early: bool,
    pub is_stopped: bool,
    /// The share of its core that the busiest worker used while it was sending.
    pub busiest_cpu: f64,
}

impl Tally {
    pub fn record(&mut self, plan: &Plan, request: &Request, outcome: Result<Reply, Failure>) {
        let is_completed = outcome.is_ok();
        let miss = match outcome {
            Ok(_) if request.at < plan.warm_up => None,
            Ok(reply) => {
                let tpot = self.record_reply(plan, request, &reply);
                lateness(plan, request, &reply, tpot)
            }
            Err(Failure { cause, detail, .. }) => {
                let (count, _) = self.failures.entry(cause).or_insert((0, detail));
                *count += 1;
                Some(Miss::Failed(cause))
            }
        };
        self.count(plan, request, is_completed, miss);
    }

    /// For a request that the end of the run has cut off.
    pub fn record_open(&mut self, plan: &Plan, request: &Request, silence: Duration) {
        let is_overdue = silence > plan.ttft_allowed(request);
        self.open += Open { requests: 1, overdue: is_overdue.into(), longest_silence_seconds: silence.as_secs_f64() };
        self.last_due = self.last_due.max(request.at);
        if is_overdue {
            self.count(plan, request, false, Some(Miss::Overdue));
        }
    }

    fn count(&mut self, plan: &Plan, request: &Request, is_completed: bool, miss: Option<Miss>) {
        let mut counts = Counts { offered: 1, completed: is_completed.into(), in_time: 0 };
        if request.at < plan.warm_up {
            self.warm_up += counts;
            return;
        }
        self.last_due = self.last_due.max(request.at);
        self.ttft_allowed.record(plan.ttft_allowed(request));
        match miss {
            Some(miss) => *self.misses.entry(miss).or_default() += 1,
            None => counts.in_time = 1,
        }
        self.requests += counts;
        if let Some(slice) = self.timeline.slice(request.at) {
            slice.requests += counts;
        }
        *self.tenants.entry(request.tenant).or_default() += counts;
        if request.prompt_tokens() > LARGE_PROMPT_TOKENS {
            self.large_prompts += counts;
        }
    }

    /// Returns the reply's TPOT, which takes two streamed tokens to measure.
    fn record_reply(&mut self, plan: &Plan, request: &Request, reply: &Reply) -> Option<Duration> {
        let prompt = reply.usage.map_or(request.prompt_tokens(), |usage| usage.prompt_tokens);
        let output = reply.usage.map_or(reply.output_events, |usage| usage.completion_tokens);
        let cached = reply.usage.and_then(|usage| usage.cached_tokens());
        self.tokens += Tokens {
            prompt: prompt.into(),
            output: output.into(),
            output_events: reply.output_events.into(),
            cached: cached.unwrap_or(0).into(),
            cache_reported: cached.map_or(0, |_| prompt.into()),
        };
        self.last_end = self.last_end.max(request.at + reply.end);
        self.ttft.record(reply.first_output);
        self.end_to_end.record(reply.end);
        let gaps = if plan.is_streamed { output.saturating_sub(1) } else { 0 };
        let tpot = (reply.last_output - reply.first_output).checked_div(gaps);
        if let Some(tpot) = tpot {
            self.tpot.record(tpot);
        }
        if let Some(slice) = self.timeline.slice(request.at) {
            slice.ttft.record(reply.first_output);
            slice.end_to_end.record(reply.end);
            if let Some(tpot) = tpot {
                slice.tpot.record(tpot);
            }
        }
        tpot
    }

    pub fn add(&mut self, other: Self) {
        self.warm_up += other.warm_up;
        self.requests += other.requests;
        self.large_prompts += other.large_prompts;
        for (tenant, counts) in other.tenants {
            *self.tenants.entry(tenant).or_default() += counts;
        }
        for (cause, (count, detail)) in other.failures {
            self.failures.entry(cause).or_insert((0, detail)).0 += count;
        }
        for (miss, count) in other.misses {
            *self.misses.entry(miss).or_default() += count;
        }
        self.open += other.open;
        if let Some((least, most)) = other.ttft_allowed.0 {
            self.ttft_allowed.record(least);
            self.ttft_allowed.record(most);
        }
        self.tokens += other.tokens;
        self.ttft.0 += other.ttft.0;
        self.tpot.0 += other.tpot.0;
        self.end_to_end.0 += other.end_to_end.0;
        self.token_delay.0 += other.token_delay.0;
        self.token_gap.0 += other.token_gap.0;
        self.send_lag.0 += other.send_lag.0;
        self.timeline.add(other.timeline);
        self.last_due = self.last_due.max(other.last_due);
        self.last_end = self.last_end.max(other.last_end);
        self.ended_early |= other.ended_early;
        self.is_stopped |= other.is_stopped;
        self.busiest_cpu = self.busiest_cpu.max(other.busiest_cpu);
    }
}

fn lateness(plan: &Plan, request: &Request, reply: &Reply, tpot: Option<Duration>) -> Option<Miss> {
    let allowed = plan.ttft_allowed(request);
    if reply.first_output.saturating_sub(reply.sent) > allowed {
        Some(Miss::Ttft)
    } else if tpot.is_some_and(|tpot| tpot > plan.goals.tpot) {
        Some(Miss::Tpot)
    } else if reply.first_output > allowed {
        Some(Miss::SendLag)
    } else {
        None
    }
}
