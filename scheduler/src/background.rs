//! Takes room back from background work when higher tiers need it.
//!
//! Admission already keeps some room free. But answers outgrow their forecasts, higher tiers' load rises, and one of
//! their requests may need more than is free. The review or the queue then sets a limit on the engine's weight, and each
//! background attempt there checks it a few times a second. The youngest give way first, since they have the least to
//! lose, and gateways need not agree on who goes.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crossbeam::atomic::AtomicCell;
use serde::{Deserialize, Serialize};

use crate::Time;

/// Between two checks by one attempt.
pub(crate) const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// At first only attempts of up to this age give way. While there is too little room, older ones follow.
const FIRST_AGE: f64 = 1.0;
const AGE_GROWTH: f64 = 3.0;
/// The age grows by that factor in each [`CHECK_INTERVAL`], or in this if a request is waiting.
const URGENT_INTERVAL: Duration = Duration::from_millis(80);
/// A request that has given way this often is left to finish.
pub(crate) const MAX_STOPS: u8 = 2;
/// Background work does not fill an engine that runs no more sequences than this.
pub(crate) const FEW_SEQUENCES: u64 = 4;
const NO_LIMIT: u64 = u64::MAX;

/// What a background attempt gives way for.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Shortage {
    Memory,
    /// A higher tier's tokens would come too slowly.
    Steps,
    /// The engine runs as many sequences as it can.
    Sequences,
    AdapterSlot,
}

/// The most [weight](crate::ledger::Load::weight) that an engine's ledger should have, and why.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub(crate) struct Limit {
    pub weight: u64,
    pub shortage: Shortage,
}

/// The parts of an engine's weight that are background work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct BackgroundWeight {
    pub all: u64,
    /// That of requests which have used up their stops.
    pub fixed: u64,
}

/// One engine's limits. Each has one writer.
#[derive(Default)]
pub(crate) struct WeightLimits {
    pub by_review: WeightLimit,
    /// For a request that waits in our queue.
    pub by_queue: WeightLimit,
    /// For one that waits on another gateway.
    pub by_others: WeightLimit,
}

pub(crate) struct WeightLimit {
    weight: AtomicU64,
    /// In milliseconds: since when there has been a limit.
    since: AtomicU64,
    shortage: AtomicCell<Shortage>,
}

impl WeightLimits {
    /// Whether a request of a higher tier waits for the room that is being made.
    pub fn is_awaited(&self) -> bool {
        self.by_queue.get().is_some() || self.by_others.get().is_some()
    }

    /// What an attempt of this age must give way for, on a ledger of this weight.
    pub fn shortages(&self, weight: f64, age: Duration, now: Time) -> impl Iterator<Item = Shortage> {
        let limits =
            [(&self.by_queue, URGENT_INTERVAL), (&self.by_others, URGENT_INTERVAL), (&self.by_review, CHECK_INTERVAL)];
        limits.into_iter().filter_map(move |(limit, interval)| limit.shortage(weight, age, interval, now))
    }
}

impl Default for WeightLimit {
    fn default() -> Self {
        Self { weight: NO_LIMIT.into(), since: 0.into(), shortage: Shortage::Memory.into() }
    }
}

impl WeightLimit {
    pub fn set(&self, limit: Limit, now: Time) {
        if self.weight.load(Relaxed) == NO_LIMIT {
            self.since.store(now.as_millis() as u64, Relaxed);
        }
        self.shortage.store(limit.shortage);
        self.weight.store(limit.weight, Relaxed);
    }

    pub fn lift(&self) {
        if self.weight.load(Relaxed) != NO_LIMIT {
            self.weight.store(NO_LIMIT, Relaxed);
        }
    }

    pub fn get(&self) -> Option<Limit> {
        let weight = self.weight.load(Relaxed);
        (weight != NO_LIMIT).then(|| Limit { weight, shortage: self.shortage.load() })
    }

    fn shortage(&self, weight: f64, age: Duration, interval: Duration, now: Time) -> Option<Shortage> {
        let limit = self.get().filter(|limit| weight as u64 > limit.weight)?;
        let intervals = now.saturating_sub(Time::from_millis(self.since.load(Relaxed))).div_duration_f64(interval);
        (age.as_secs_f64() <= FIRST_AGE * AGE_GROWTH.powf(intervals)).then_some(limit.shortage)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::queue::Queue;
    use crate::request::{Request, Targets, Tier};
    use crate::router::{Admission, admit};
    use crate::testing::*;

    #[test]
    fn the_youngest_give_way_first_and_older_ones_while_that_is_not_enough() {
        let limits = WeightLimits::default();
        let shortage = |weight, age, now| limits.shortages(weight, ms(age), ms(now)).next();
        assert_eq!(shortage(1e9, 0, 0), None);
        limits.by_review.set(Limit { weight: 100, shortage: Shortage::Steps }, ms(1_000));
        assert_eq!(shortage(101.0, 500, 1_000), Some(Shortage::Steps));
        assert_eq!(shortage(100.0, 500, 1_000), None);
        assert_eq!(shortage(101.0, 60_000, 1_250), None);
        limits.by_review.set(Limit { weight: 100, shortage: Shortage::Memory }, ms(2_000));
        assert_eq!(shortage(101.0, 60_000, 2_000), Some(Shortage::Memory));
        limits.by_review.lift();
        assert_eq!(shortage(101.0, 0, 2_000), None);
    }

    #[test]
    fn background_work_keeps_off_an_idle_engine_whose_cache_higher_tiers_sessions_fill() {
        let pool = pool();
        let mut fleet = fleet(1);
        let background = Request { tier: BACKGROUND, ..request(0..10) };
        granted(&pool, &fleet, &background);
        fleet[0].filled_by = Some(BACKGROUND.priority + 1);
        assert!(matches!(admit(&pool, &fleet, &background, ms(0)), Admission::Wait));
        granted(&pool, &fleet, &request(0..10));
    }

    #[test]
    fn a_target_is_out_of_reach_only_once_that_has_been_seen_without_background_work() {
        let pool = pool();
        let mut fleet = fleet(1);
        let tier = Tier { yields_to: Some(Targets { ttft: None, tpot: Some(ms(50)) }), ..BACKGROUND };
        let background = Request { tier, can_always_stop: true, ..request(0..10) };
        let mut first = granted(&pool, &fleet, &background);
        first.attempt.handle_event(1, ms(0));
        // As a fit has it that has only seen a full engine.
        fleet[0].speed.step_base = 0.06;
        assert!(matches!(admit(&pool, &fleet, &background, ms(0)), Admission::Wait));
        fleet[0].engine.unfilled_step.set(0.06);
        granted(&pool, &fleet, &background);
    }

    #[test]
    fn work_that_has_used_up_its_stops_gets_only_a_small_part_of_an_engine() {
        let pool = pool();
        let fleet = fleet(1);
        let mut running = Vec::new();
        for start in (0..10).map(|number| number * 10_000) {
            let request =
                Request { tier: BACKGROUND, can_always_stop: true, stops: MAX_STOPS, ..request(start..start + 5_000) };
            if let Admission::Granted(mut grant) = admit(&pool, &fleet, &request, ms(0)) {
                grant.attempt.handle_event(1, ms(0));
                running.push(grant);
            }
        }
        assert_eq!(running.len(), 2);
        granted(&pool, &fleet, &Request { tier: BACKGROUND, can_always_stop: true, ..request(200_000..205_000) });
    }

    #[test]
    fn a_waiting_request_takes_room_from_just_enough_background_work() {
        let pool = pool();
        let fleet = fleet(1);
        let background = |start| Request { tier: BACKGROUND, can_always_stop: true, ..request(start..start + 6_600) };
        let mut running = Vec::new();
        for start in (0..7).map(|number| number * 10_000) {
            let mut grant = granted(&pool, &fleet, &background(start));
            grant.attempt.handle_event(1, ms(0));
            running.push(grant.attempt);
        }
        let mut queue = Queue::new(Arc::clone(&pool), 100);
        let tier = Tier { priority: 1, ..Tier::default() };
        queue.handle_ticket(Request { tier, ..request(200_000..250_000) }, "large", ms(0));
        let mut served = Vec::new();
        for now in (0..2_000).step_by(10).map(ms) {
            for _ in 0..running.len() {
                served.extend(queue.poll(&fleet, now));
                if let Some(index) = running.iter_mut().position(|attempt| attempt.check_room(now).is_some()) {
                    running.remove(index);
                    queue.handle_ticket(Request { stops: 1, ..background(300_000) }, "stopped", now);
                }
            }
        }
        assert!(matches!(served[..], [("large", Ok(_))]));
        assert_eq!(running.len(), 5);
    }

    #[test]
    fn work_that_cannot_be_stopped_leaves_more_memory_free() {
        for can_always_stop in [true, false] {
            let pool = pool();
            let fleet = fleet(1);
            let mut first = granted(&pool, &fleet, &request(0..75_000));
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
