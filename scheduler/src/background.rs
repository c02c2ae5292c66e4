//! Takes room back from background work when higher tiers need it.
//!
//! Admission already keeps some room free. But answers outgrow their forecasts, and higher tiers' load rises. The
//! review then sets a limit on the engine's weight, and each background attempt there checks it a few times a
//! second. The youngest give way first, since they have the least to lose, and gateways need not agree on who goes.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::Time;

/// Between two checks by one attempt.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// At first only attempts of up to this age give way. Each check that finds too little room takes older ones.
const FIRST_AGE: f64 = 1.0;
const AGE_GROWTH: f64 = 3.0;
/// A request that has given way this often is left to finish.
pub(crate) const MAX_STOPS: u8 = 2;
const NO_LIMIT: u64 = u64::MAX;

/// What a background attempt gives way for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortage {
    Memory,
    /// A higher tier's tokens would come too slowly.
    Steps,
}

/// The most [weight](crate::ledger::Load::weight) that an engine's ledger should have.
pub(crate) struct WeightLimit {
    weight: AtomicU64,
    /// In milliseconds: since when the ledger has had more.
    since: AtomicU64,
    is_for_memory: AtomicBool,
}

impl Default for WeightLimit {
    fn default() -> Self {
        Self { weight: NO_LIMIT.into(), since: 0.into(), is_for_memory: false.into() }
    }
}

impl WeightLimit {
    pub fn set(&self, weight: f64, shortage: Shortage, now: Time) {
        if self.weight.load(Relaxed) == NO_LIMIT {
            self.since.store(now.as_millis() as u64, Relaxed);
        }
        self.is_for_memory.store(shortage == Shortage::Memory, Relaxed);
        self.weight.store(weight as u64, Relaxed);
    }

    pub fn lift(&self) {
        if self.weight.load(Relaxed) != NO_LIMIT {
            self.weight.store(NO_LIMIT, Relaxed);
        }
    }

    /// Why an attempt of this age must give way on a ledger of this weight, if it must.
    pub fn shortage(&self, weight: f64, age: Duration, now: Time) -> Option<Shortage> {
        if weight as u64 <= self.weight.load(Relaxed) {
            return None;
        }
        let checks = now.saturating_sub(Time::from_millis(self.since.load(Relaxed))).div_duration_f64(CHECK_INTERVAL);
        if age.as_secs_f64() > FIRST_AGE * AGE_GROWTH.powf(checks) {
            return None;
        }
        Some(if self.is_for_memory.load(Relaxed) { Shortage::Memory } else { Shortage::Steps })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::request::{Request, Targets, Tier};
    use crate::router::{Admission, admit};
    use crate::testing::*;

    const BACKGROUND: Tier = Tier {
        priority: 0,
        ttft: None,
        tpot: None,
        max_queue: None,
        yields_to: Some(Targets { ttft: None, tpot: None }),
    };

    #[test]
    fn the_youngest_give_way_first_and_older_ones_while_that_is_not_enough() {
        let limit = WeightLimit::default();
        assert_eq!(limit.shortage(1e9, ms(0), ms(0)), None);
        limit.set(100.0, Shortage::Steps, ms(1_000));
        assert_eq!(limit.shortage(101.0, ms(500), ms(1_000)), Some(Shortage::Steps));
        assert_eq!(limit.shortage(100.0, ms(500), ms(1_000)), None);
        assert_eq!(limit.shortage(101.0, ms(60_000), ms(1_250)), None);
        limit.set(100.0, Shortage::Memory, ms(2_000));
        assert_eq!(limit.shortage(101.0, ms(60_000), ms(2_000)), Some(Shortage::Memory));
        limit.lift();
        assert_eq!(limit.shortage(101.0, ms(0), ms(2_000)), None);
    }

    #[test]
    fn work_that_cannot_be_stopped_leaves_more_memory_free() {
        for can_always_stop in [true, false] {
            let pool = pool();
            let fleet = fleet(1);
            let mut first = granted(&pool, &fleet, &request(0..70_000));
            first.attempt.handle_event(1, ms(0));
            let more = Request { tier: BACKGROUND, can_always_stop, ..request(100_000..105_000) };
            let admission = admit(&pool, &fleet, &more, ms(0));
            assert_eq!(matches!(admission, Admission::Granted(_)), can_always_stop);
            assert_eq!(fleet[0].engine.ledger.background_weight() > 0, can_always_stop);
            drop(admission);
            assert_eq!(fleet[0].engine.ledger.background_weight(), 0);
        }
    }
}
