//! Whether a pool is in lasting overload. Its queue decides that, and every shard reads it.

use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Time;
use crate::estimate::Estimate;

/// The share of first tokens that may be late in overload, of those that were forecast to be in time.
const LATE_SHARE: f64 = 0.03;
const MARGIN_GAIN: f64 = 0.02;
const LEAST_MARGIN: f64 = 0.4;
/// On a slow pool, some seconds with no refusal prove nothing.
/// The pool must grant this many first, or stay quiet this long.
const FEW_GRANTS: u64 = 20;
const LONGEST_DOUBT: Duration = Duration::from_secs(60);
/// No count of attempts is ever this.
const NEVER: u64 = u64::MAX;

pub(crate) struct Overload {
    /// The highest priority for which the pool is overloaded.
    priority: AtomicI32,
    /// In milliseconds.
    until: AtomicU64,
    /// The requests that this gateway has refused.
    refusals: AtomicU64,
    /// All gateways' count of grants when this one last refused a request.
    refused_at: AtomicU64,
    /// This gateway's own count then, if that request had no long prefill, or else [`NEVER`].
    short_refused_at: AtomicU64,
    ttft_margin: Estimate,
}

impl Default for Overload {
    fn default() -> Self {
        Self {
            priority: 0.into(),
            until: 0.into(),
            refusals: 0.into(),
            refused_at: 0.into(),
            short_refused_at: NEVER.into(),
            ttft_margin: Estimate::new(LEAST_MARGIN.midpoint(1.0)),
        }
    }
}

impl Overload {
    /// Whether the pool is overloaded for this priority. Every shard writes the count of `grants`, so it is read
    /// only when it matters.
    pub fn reaches(&self, priority: i32, grants: impl FnOnce() -> u64, now: Time) -> bool {
        let until = Time::from_millis(self.until.load(Relaxed));
        if priority > self.priority.load(Relaxed) {
            return false;
        }
        if now < until {
            return true;
        }
        let has_just_ended = !until.is_zero() && now < until + LONGEST_DOUBT;
        has_just_ended && grants().wrapping_sub(self.refused_at.load(Relaxed)) < FEW_GRANTS
    }

    /// The highest priority that is being refused, without the benefit of any doubt.
    pub fn priority(&self, now: Time) -> Option<i32> {
        let until = Time::from_millis(self.until.load(Relaxed));
        (now < until).then(|| self.priority.load(Relaxed))
    }

    /// Whether the pool's last decision was to refuse a request with no long prefill.
    pub fn has_just_refused(&self, attempts: u64) -> bool {
        self.short_refused_at.load(Relaxed) == attempts
    }

    /// The share of its target that a first token may be forecast to take. The wider real ones spread, the less.
    pub fn ttft_margin(&self) -> f64 {
        self.ttft_margin.get()
    }

    pub fn note_first_token(&self, is_in_time: bool) {
        let change = MARGIN_GAIN * (LATE_SHARE - f64::from(!is_in_time));
        self.ttft_margin.set((self.ttft_margin() + change).clamp(LEAST_MARGIN, 1.0));
    }

    pub fn refusals(&self) -> u64 {
        self.refusals.load(Relaxed)
    }

    pub fn note_refusal(&self) {
        self.refusals.fetch_add(1, Relaxed);
    }

    /// `short_at` is this gateway's count of attempts, if the cause is the refusal of a request with no long prefill.
    /// An overload of a higher priority is left to end by itself.
    pub fn set(&self, priority: i32, until: Time, grants: u64, short_at: Option<u64>, now: Time) {
        if let Some(higher) = priority.checked_add(1)
            && self.reaches(higher, || grants, now)
        {
            return;
        }
        self.priority.store(priority, Relaxed);
        self.until.fetch_max(until.as_millis() as u64, Relaxed);
        self.refused_at.store(grants, Relaxed);
        self.short_refused_at.store(short_at.unwrap_or(NEVER), Relaxed);
    }
}
