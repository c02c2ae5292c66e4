//! What a tenant or a key has used, and what its requests in flight may yet cost.
//!
//! A request is let in while what is spent and reserved is under the budget, so one request can pass it. Gateways
//! hear of each other late. Each therefore counts what the others have not heard of once for every gateway, as if
//! they all had done the same meanwhile.

use std::ops::{Add, Sub};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU64};

use arc_swap::ArcSwapOption;
use crossbeam::queue::SegQueue;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::money::Money;
use crate::api::event::Usage;

/// An amount is counted in two words, so that it stays exact without a lock.
const COARSE_UNIT: u128 = 1_000_000;
/// Reservations are rounded up to this, so that the largest budget fits in one word.
const RESERVED_UNIT: u128 = 10_000_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct Used {
    pub requests: u64,
    pub input_tokens: u64,
    pub cached_tokens: u64,
    pub output_tokens: u64,
    /// In the units of [`Money`].
    pub spend: u128,
}

/// In UTC.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Per {
    Day,
    Month,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct SpendingLimit {
    pub amount: Money,
    pub per: Per,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Period {
    pub from: Timestamp,
    pub to: Timestamp,
    pub used: Used,
}

/// What every process had used when this one's meter showed `reading`.
#[derive(Debug, PartialEq)]
pub struct Books {
    /// By [`Per`].
    pub periods: [Period; 2],
    pub reading: Used,
    pub reserved_elsewhere: Money,
    /// How much of all that this process has spent and reserved every other gateway has heard of.
    pub heard: Money,
    /// What earlier processes of this gateway spent while Redis was out of reach, as it still is.
    pub unheard_before: Money,
}

/// What all meters share with the poller, which keeps their books.
#[derive(Default)]
pub struct Bookkeeping {
    /// The other gateways that may be spending at this moment.
    pub others: AtomicU64,
    /// Redis is out of reach, and the operator chose to refuse.
    pub refuses: AtomicBool,
    /// The meters that have changed since they were last sampled, each named once.
    pub changed: SegQueue<Arc<str>>,
}

#[derive(Default)]
pub struct Meter {
    counts: [AtomicU64; 6],
    /// In [`RESERVED_UNIT`]s.
    reserved: AtomicU64,
    has_changed: AtomicBool,
    /// These two are absent on a gateway that keeps no state.
    keeper: Option<(Arc<str>, Arc<Bookkeeping>)>,
    pub books: ArcSwapOption<Books>,
}

/// Why a budget has no room for another request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortage {
    Spent,
    /// Requests in flight may cost all that is left.
    Reserved,
    /// This gateway has had its share of what was left when the others last heard from it.
    Unheard,
    /// What the others have spent cannot be known.
    Unavailable,
}

/// The most that a request may cost. Drop it only after its real cost has been [added](Meter::add).
pub struct Pledge {
    meter: Arc<Meter>,
    units: u64,
}

impl Drop for Pledge {
    fn drop(&mut self) {
        self.meter.reserved.fetch_sub(self.units, AcqRel);
        self.meter.note_change();
    }
}

impl Meter {
    pub fn kept_by(bookkeeping: &Arc<Bookkeeping>, name: Arc<str>) -> Self {
        Self { keeper: Some((name, Arc::clone(bookkeeping))), ..Self::default() }
    }

    pub fn add(&self, usage: Usage, Money(price): Money) {
        let [coarse, fine] =
            [price / COARSE_UNIT, price % COARSE_UNIT].map(|part| part.min(u64::MAX as u128 >> 8) as u64);
        let cached_tokens = usage.cached_tokens.unwrap_or(0).min(usage.input_tokens);
        let amounts = [1, usage.input_tokens, cached_tokens, usage.output_tokens, coarse, fine];
        for (sum, amount) in self.counts.iter().zip(amounts) {
            if amount > 0 {
                sum.fetch_add(amount, Relaxed);
            }
        }
        self.note_change();
    }

    pub fn pledge(self: &Arc<Self>, limit: SpendingLimit, most: Money) -> Result<Pledge, Shortage> {
        // A request that cannot get in must not stand in another's way even for a moment.
        self.check_room(limit, self.reserved.load(Acquire))?;
        let units = most.min(limit.amount).0.div_ceil(RESERVED_UNIT) as u64;
        let units_before = self.reserved.fetch_add(units, AcqRel);
        let pledge = Pledge { meter: Arc::clone(self), units };
        self.note_change();
        self.check_room(limit, units_before).map(|()| pledge)
    }

    /// `reserved_units` must have been read first, so that no request is missed as it ends.
    fn check_room(&self, limit: SpendingLimit, reserved_units: u64) -> Result<(), Shortage> {
        let left = self.left_of(limit).0;
        if left == 0 {
            return Err(Shortage::Spent);
        }
        let books = self.books.load();
        let own_reserved = u128::from(reserved_units) * RESERVED_UNIT;
        let reserved = own_reserved + books.as_ref().map_or(0, |books| books.reserved_elsewhere.0);
        if reserved >= left {
            return Err(Shortage::Reserved);
        }
        let (Some(books), Some((_, bookkeeping))) = (books.as_deref(), &self.keeper) else { return Ok(()) };
        if bookkeeping.refuses.load(Relaxed) {
            return Err(Shortage::Unavailable);
        }
        let unheard = (self.reading().spend + own_reserved).saturating_sub(books.heard.0) + books.unheard_before.0;
        let presumed = unheard.saturating_mul(bookkeeping.others.load(Relaxed).into());
        if presumed >= left - reserved { Err(Shortage::Unheard) } else { Ok(()) }
    }

    fn note_change(&self) {
        if let Some((name, bookkeeping)) = &self.keeper
            && !self.has_changed.swap(true, AcqRel)
        {
            bookkeeping.changed.push(Arc::clone(name));
        }
    }

    /// What is used and what is reserved. A request that ends meanwhile may be in both, and changes the meter again.
    pub fn sample(&self) -> (Used, Money) {
        self.has_changed.swap(false, AcqRel);
        let reserved = Money(u128::from(self.reserved.load(Acquire)) * RESERVED_UNIT);
        (self.reading(), reserved)
    }

    /// Since this process started.
    pub fn reading(&self) -> Used {
        let [requests, input_tokens, cached_tokens, output_tokens, coarse, fine] =
            self.counts.each_ref().map(|sum| sum.load(Relaxed));
        Used {
            requests,
            input_tokens,
            cached_tokens,
            output_tokens,
            spend: u128::from(coarse) * COARSE_UNIT + u128::from(fine),
        }
    }

    pub fn period(&self, per: Per) -> Option<Period> {
        let books = self.books.load();
        let Books { periods, reading, .. } = books.as_deref()?;
        Some(Period { used: periods[per as usize].used + (self.reading() - *reading), ..periods[per as usize] })
    }

    /// What has not been spent, whether or not it is reserved.
    pub fn left_of(&self, limit: SpendingLimit) -> Money {
        let spent = self.period(limit.per).map_or_else(|| self.reading(), |period| period.used).spend;
        Money(limit.amount.0.saturating_sub(spent))
    }
}

impl Used {
    fn zip(self, other: Self, combine: fn(u128, u128) -> u128) -> Self {
        let count = |a: u64, b: u64| combine(a.into(), b.into()).try_into().unwrap_or(u64::MAX);
        Self {
            requests: count(self.requests, other.requests),
            input_tokens: count(self.input_tokens, other.input_tokens),
            cached_tokens: count(self.cached_tokens, other.cached_tokens),
            output_tokens: count(self.output_tokens, other.output_tokens),
            spend: combine(self.spend, other.spend),
        }
    }
}

impl Add for Used {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.zip(other, u128::saturating_add)
    }
}

impl Sub for Used {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.zip(other, u128::saturating_sub)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_race_for_a_budget_pass_it_by_less_than_one_request() {
        let price = Money(7 * RESERVED_UNIT);
        let limit = SpendingLimit { amount: Money(10_000 * RESERVED_UNIT), per: Per::Day };
        let meter = Arc::new(Meter::default());
        let spend = || {
            loop {
                match meter.pledge(limit, price) {
                    Ok(_pledge) => meter.add(Usage::default(), price),
                    Err(Shortage::Spent) => return,
                    Err(_) => {}
                }
            }
        };
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(spend);
            }
        });
        assert_eq!(meter.sample(), (Used { requests: 1_429, spend: 1_429 * price.0, ..Used::default() }, Money(0)));
    }

    #[test]
    fn the_smallest_prices_add_up_exactly() {
        let (meter, mut random, mut total) = (Meter::default(), fastrand::Rng::with_seed(1), 0);
        for _ in 0..10_000 {
            let price = random.u128(..10u128.pow(18)) >> random.u32(..60);
            meter.add(Usage::default(), Money(price));
            total += price;
        }
        assert_eq!(meter.reading(), Used { requests: 10_000, spend: total, ..Used::default() });
    }
}
