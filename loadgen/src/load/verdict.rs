//! Whether a run met its target, and whose fault it is if not.

use std::cmp::Reverse;
use std::fmt;

use serde::Serialize;

use super::counts::Counts;
use super::tally::{Miss, Tally};

/// A generator that is busier than this reads replies late, by a time that it cannot know.
pub const MAX_CPU_SHARE: f64 = 0.9;
const MAX_NAMED_MISSES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Met,
    Missed,
    /// Nothing was timed, or the target might have been met but for the generator.
    Unknown,
    Stopped,
}

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub state: State,
    pub text: String,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Met => "met",
            Self::Missed => "missed",
            Self::Unknown => "unknown",
            Self::Stopped => "stopped",
        }
    }
}

impl Verdict {
    pub(super) fn new(tally: &Tally, needed_percent: f64) -> Self {
        let requests = tally.requests;
        let (percent, offered) = (requests.shown_percent(), requests.offered);
        let score = format!("{percent:.1}% of {offered} requests were in time, and {needed_percent}% must be.");
        if tally.is_stopped {
            let (open, overdue) = (tally.open.requests, tally.open.overdue);
            let mut text = format!("The run was stopped with {open} requests open, of which {overdue} were overdue.");
            if offered > 0 {
                text += &format!(" Until then, {score}{}", describe_misses(tally));
            }
            return Self { state: State::Stopped, text };
        }
        if offered == 0 {
            return Self { state: State::Unknown, text: "No request ended in the timed part of the run.".to_owned() };
        }
        if requests.in_time_percent() >= needed_percent {
            return Self { state: State::Met, text: score };
        }
        let text = score + &describe_misses(tally);
        let ours: u64 =
            tally.misses.iter().filter(|(miss, _)| may_be_ours(**miss, tally)).map(|(_, count)| count).sum();
        let at_best = Counts { in_time: requests.in_time + ours, ..requests };
        if at_best.in_time_percent() >= needed_percent {
            let text = text + " The load generator was the bottleneck, so the server may take more.";
            return Self { state: State::Unknown, text };
        }
        Self { state: State::Missed, text }
    }
}

fn may_be_ours(miss: Miss, tally: &Tally) -> bool {
    match miss {
        Miss::Failed(cause) => cause.is_ours(),
        Miss::SendLag => true,
        Miss::Ttft | Miss::Tpot => tally.busiest_cpu > MAX_CPU_SHARE,
        Miss::Overdue => false,
    }
}

/// A sentence for each of the commonest, with a space before it.
fn describe_misses(tally: &Tally) -> String {
    let mut misses = Vec::from_iter(&tally.misses);
    misses.sort_by_key(|(_, count)| Reverse(**count));
    let mut text = String::new();
    for (miss, count) in misses.into_iter().take(MAX_NAMED_MISSES) {
        let words = match miss {
            Miss::Failed(cause) => {
                let example = tally.failures.get(cause).map_or("", |(_, example)| example);
                &format!("failed ({cause}: {})", example.trim_end_matches('.'))
            }
            Miss::Ttft => "had a late first token",
            Miss::Tpot => "had slow tokens",
            Miss::SendLag => "would have been in time, had they been sent when due",
            Miss::Overdue => "hung until the end",
        };
        text += &format!(" {count} {words}.");
    }
    text
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let word = if self.state == State::Unknown { "no verdict" } else { self.state.name() };
        write!(f, "{}: {}", word.to_uppercase(), self.text)
    }
}

#[cfg(test)]
mod tests {
    use super::super::failure::Cause;
    use super::*;

    #[test]
    fn the_generator_is_blamed_only_for_a_miss_that_it_may_have_made() {
        for (miss, busiest_cpu, state) in [
            (Miss::Failed(Cause::Status(429)), 1.0, State::Missed),
            (Miss::Failed(Cause::Status(401)), 1.0, State::Missed),
            (Miss::Ttft, 0.5, State::Missed),
            (Miss::Ttft, 1.0, State::Unknown),
            (Miss::SendLag, 0.5, State::Unknown),
            (Miss::Failed(Cause::Late), 0.5, State::Unknown),
        ] {
            let requests = Counts { offered: 100, completed: 90, in_time: 90 };
            let misses = [(miss, 9), (Miss::Failed(Cause::NoConnection), 1)].into();
            let verdict = Verdict::new(&Tally { requests, misses, busiest_cpu, ..Tally::default() }, 99.0);
            assert_eq!(verdict.state, state, "{verdict}");
            assert_eq!(verdict.text.contains("generator"), state == State::Unknown, "{verdict}");
        }
    }
}
