//! Tells lasting overload from a passing stall or burst.
//!
//! After a stall the queue drains. In overload it grows although the engines are taking requests.

use std::time::Duration;

use crate::estimate::Rate;
use crate::{Time, seconds};

/// A queue is left alone for this long, and then compared with itself this long before.
const PERIOD: Duration = Duration::from_secs(4);
/// A queue that holds less of a period's arrivals is a few awkward requests, and not everyone's wait.
const TELLING_SHARE: f64 = 0.1;
/// Overload is over once fewer are refused than this share of the grants.
const FEW_REFUSALS: f64 = 0.05;
const MEMORY_MS: u32 = 5_000;

/// Follows the tickets of one priority that wait by their targets.
#[derive(Default)]
pub(super) struct Growth {
    tickets: usize,
    period_start: Time,
    /// `None` in the first period.
    tickets_at_start: Option<usize>,
    arrivals: usize,
    /// Those that left in this period only because their time was up.
    forced: usize,
}

impl Growth {
    pub fn note_ticket(&mut self, now: Time) {
        if self.tickets == 0 {
            *self = Self { period_start: now, ..Self::default() };
        }
        self.tickets += 1;
        self.arrivals += 1;
    }

    pub fn note_leaving(&mut self) {
        self.tickets -= 1;
    }

    pub fn note_forced(&mut self) {
        self.forced += 1;
    }

    /// Ends the period if that is due, and says whether the queue's growth has lasted. Call it when an engine
    /// has just taken a request, so that a period never ends within a stall.
    pub fn check(&mut self, now: Time) -> bool {
        if now < self.period_start + PERIOD {
            return false;
        }
        let unplaced = self.tickets + self.forced;
        let has_grown = self.tickets_at_start.is_some_and(|before| unplaced > before);
        let is_telling = unplaced as f64 >= TELLING_SHARE * self.arrivals as f64;
        self.period_start = now;
        self.tickets_at_start = Some(self.tickets);
        self.arrivals = 0;
        self.forced = 0;
        has_grown && is_telling
    }
}

/// How much is being refused for overload, beside what is granted, on all gateways.
#[derive(Default)]
pub(super) struct Shedding {
    refusals: Rate<MEMORY_MS>,
    grants: Rate<MEMORY_MS>,
    /// As of this gateway's last refusal.
    seen: Counts,
    refused_at: Time,
    until: Time,
}

/// Running totals, which may wrap.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub grants: u64,
    pub refusals: u64,
}

impl Shedding {
    /// Gives the time at which the overload is over, unless more is refused.
    pub fn note_refusal(&mut self, counts: Counts, is_overloaded_elsewhere: bool, now: Time) -> Time {
        let new_grants = counts.grants.wrapping_sub(self.seen.grants);
        let others_refusals = counts.refusals.wrapping_sub(self.seen.refusals).saturating_sub(1);
        // What was decided since an earlier overload is no part of this one.
        let share = if now < self.until {
            1.0
        } else if is_overloaded_elsewhere {
            // With none, gateways would prolong each other's overload for good, by one refusal each.
            let since_refusal = now.saturating_sub(self.refused_at).as_secs_f64();
            (f64::from(MEMORY_MS) / 1e3 / since_refusal).min(1.0)
        } else {
            0.0
        };
        self.seen = counts;
        self.refused_at = now;
        self.grants.add(share * new_grants as f64, now);
        self.refusals.add(1.0 + share * others_refusals as f64, now);
        let few_refusals = (FEW_REFUSALS * self.grants.per_second(now)).max(f64::MIN_POSITIVE);
        let excess = (self.refusals.per_second(now) / few_refusals).min(1.0 / FEW_REFUSALS);
        // The rate of refusals fades exponentially, so it takes this long to come down to a few.
        self.until = now + seconds(f64::from(MEMORY_MS) / 1e3 * excess.ln());
        self.until
    }
}
