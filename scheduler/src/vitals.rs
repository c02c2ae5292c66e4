//! An engine's signs of life, which tell a request that waits for it whether there is any point.

use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Time;
use crate::census::{RISES, Span};

/// Output is noted no more often than this, so that the cache line stays shared.
const OUTPUT_INTERVAL: Duration = Duration::from_millis(100);
/// An engine that fails this many requests in a row is of no more use than one that has stalled.
const HOPELESS_FAILURES: u64 = 16;
const NO_COUNTER: u64 = u64::MAX;

/// Times are in milliseconds.
#[derive(Default)]
pub struct Vitals {
    output_at: AtomicU64,
    scraped_at: AtomicU64,
    counted_at: AtomicU64,
    moved_at: AtomicU64,
    covered_at: AtomicU64,
    matched_at: AtomicU64,
    /// As in [`Census`](crate::census::Census).
    rises: [AtomicSpan; RISES],
    stalled_at: AtomicU64,
    failed_at: AtomicU64,
    /// With no output in between.
    failures_in_a_row: AtomicU64,
    /// The attempts that the engine lacks, less those that have since taken themselves for lost.
    missing: AtomicU64,
    presence: AtomicU8,
    is_out: AtomicBool,
}

#[derive(Default)]
struct AtomicSpan {
    start: AtomicU64,
    end: AtomicU64,
}

/// What the last scrape showed of the engine's work.
#[derive(Clone, Copy)]
pub(crate) struct Activity {
    pub at: Time,
    /// When the counters of tokens last rose, or zero if they never have. `None` if the engine has none.
    pub counted_at: Option<Time>,
    /// When the counters or the KV usage last changed.
    pub moved_at: Time,
    /// As in [`Census`](crate::census::Census).
    pub covered_at: Time,
    pub matched_at: Time,
    pub presence: Presence,
}

/// How many of the sequences that this gateway has on the engine its gauges could account for.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) enum Presence {
    None,
    Few,
    /// At least half. Some are always on their way in or out.
    Most,
    /// As many, and the engine says that some wait their turn.
    Queueing,
    /// All, and none waits.
    Running,
}

impl Presence {
    const ALL: [Self; 5] = [Self::None, Self::Few, Self::Most, Self::Queueing, Self::Running];
}

impl Vitals {
    /// When a request last got output from the engine.
    pub fn last_output(&self) -> Option<Time> {
        time_if_set(&self.output_at)
    }

    /// Says whether this was news.
    pub(crate) fn note_output(&self, now: Time) -> bool {
        let is_news = self.last_output().is_none_or(|last| last + OUTPUT_INTERVAL <= now);
        if is_news {
            self.output_at.store(millis(now).max(1), Relaxed);
        }
        is_news
    }

    pub(crate) fn activity(&self) -> Activity {
        let counted_at = match self.counted_at.load(Relaxed) {
            NO_COUNTER => None,
            millis => Some(Time::from_millis(millis)),
        };
        Activity {
            at: Time::from_millis(self.scraped_at.load(Relaxed)),
            counted_at,
            moved_at: Time::from_millis(self.moved_at.load(Relaxed)),
            covered_at: Time::from_millis(self.covered_at.load(Relaxed)),
            matched_at: Time::from_millis(self.matched_at.load(Relaxed)),
            presence: Presence::ALL[usize::from(self.presence.load(Relaxed))],
        }
    }

    pub(crate) fn set_activity(&self, activity: Activity) {
        self.scraped_at.store(millis(activity.at), Relaxed);
        self.counted_at.store(activity.counted_at.map_or(NO_COUNTER, millis), Relaxed);
        self.moved_at.store(millis(activity.moved_at), Relaxed);
        self.covered_at.store(millis(activity.covered_at), Relaxed);
        self.matched_at.store(millis(activity.matched_at), Relaxed);
        self.presence.store(activity.presence as u8, Relaxed);
    }

    pub(crate) fn set_missing(&self, attempts: u64, rises: [Span; RISES]) {
        self.missing.store(attempts, Relaxed);
        for (AtomicSpan { start, end }, rise) in self.rises.iter().zip(rises) {
            start.store(millis(rise.start), Relaxed);
            end.store(millis(rise.end), Relaxed);
        }
    }

    /// Whether the engine came to lack one more attempt at about this time.
    pub(crate) fn fell_short_at(&self, time: Time) -> bool {
        self.rises.iter().any(|rise| (rise.start.load(Relaxed)..rise.end.load(Relaxed)).contains(&millis(time)))
    }

    /// Whether the caller may be an attempt that the engine lacks. No more are told so than it does lack.
    pub(crate) fn claim_missing(&self) -> bool {
        self.missing.try_update(Relaxed, Relaxed, |attempts| attempts.checked_sub(1)).is_ok()
    }

    pub(crate) fn stalled_at(&self) -> Option<Time> {
        time_if_set(&self.stalled_at)
    }

    /// Whether the engine has failed a request, and has given none any output since.
    pub(crate) fn has_just_failed(&self) -> bool {
        self.failed_at.load(Relaxed) > self.output_at.load(Relaxed)
    }

    pub(crate) fn note_failure(&self, now: Time) {
        if !self.has_just_failed() {
            self.failures_in_a_row.store(0, Relaxed);
        }
        self.failed_at.store(millis(now), Relaxed);
        let in_a_row = self.failures_in_a_row.fetch_add(1, Relaxed) + 1;
        if in_a_row >= HOPELESS_FAILURES {
            self.note_stall(now);
        }
    }

    pub(crate) fn note_stall(&self, now: Time) {
        self.stalled_at.store(millis(now), Relaxed);
    }

    /// Whether the engine is out of rotation for its faults.
    pub(crate) fn is_out(&self) -> bool {
        self.is_out.load(Relaxed)
    }

    pub(crate) fn set_out(&self, is_out: bool) {
        if self.is_out() != is_out {
            self.is_out.store(is_out, Relaxed);
        }
    }
}

fn millis(time: Time) -> u64 {
    time.as_millis() as u64
}

/// Zero stands for never.
fn time_if_set(millis: &AtomicU64) -> Option<Time> {
    match millis.load(Relaxed) {
        0 => None,
        millis => Some(Time::from_millis(millis)),
    }
}
