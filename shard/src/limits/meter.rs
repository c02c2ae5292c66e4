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
/// The most that one request adds to either word, so that no absurd price makes a sum wrap at once.
const MAX_ADDED: u64 = u64::MAX >> 8;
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
pub struct MeterPeriod {
    pub from: Timestamp,
    pub to: Timestamp,
    pub used: Used,
}

/// What every process had used when this one's meter showed `reading`.
#[derive(Debug, PartialEq)]
pub struct UsageSnapshot {
    pub day: MeterPeriod,
    pub month: MeterPeriod,
    pub reading: Used,
    pub reserved_elsewhere: Money,
    /// How much of all that this process has spent and reserved every other gateway has heard of.
    pub heard: Money,
    /// What earlier processes of this gateway spent while Redis was out of reach, as it still is.
    pub unheard_before: Money,
}

/// What all meters share with the poller, which adds up the gateways' figures.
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
    counts: UsageCounters,
    /// In [`RESERVED_UNIT`]s.
    reserved: AtomicU64,
    has_changed: AtomicBool,
    /// Like `snapshot`, absent on a gateway that keeps no state.
    registration: Option<MeterRegistration>,
    snapshot: ArcSwapOption<UsageSnapshot>,
}

#[derive(Default)]
struct UsageCounters {
    requests: AtomicU64,
    input_tokens: AtomicU64,
    cached_tokens: AtomicU64,
    output_tokens: AtomicU64,
    /// In [`COARSE_UNIT`]s.
    coarse_spend: AtomicU64,
    fine_spend: AtomicU64,
}

struct MeterRegistration {
    name: Arc<str>,
    bookkeeping: Arc<Bookkeeping>,
}

#[derive(Debug, PartialEq)]
pub struct MeterSample {
    pub used: Used,
    pub reserved: Money,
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

/// A reservation of the most that a request may cost. Drop it only after its real cost has been [added](Meter::add).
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
        let registration = MeterRegistration { name, bookkeeping: Arc::clone(bookkeeping) };
        Self { registration: Some(registration), ..Self::default() }
    }

    pub fn publish(&self, snapshot: UsageSnapshot) {
        self.snapshot.store(Some(Arc::new(snapshot)));
    }

    pub fn add(&self, usage: Usage, Money(price): Money) {
        let in_one_word = |part: u128| part.min(MAX_ADDED.into()) as u64;
        let counts = &self.counts;
        increase(&counts.requests, 1);
        increase(&counts.input_tokens, usage.input_tokens);
        increase(&counts.cached_tokens, usage.cached_tokens.unwrap_or(0).min(usage.input_tokens));
        increase(&counts.output_tokens, usage.output_tokens);
        increase(&counts.coarse_spend, in_one_word(price / COARSE_UNIT));
        increase(&counts.fine_spend, in_one_word(price % COARSE_UNIT));
        self.note_change();
    }

    pub fn pledge(self: &Arc<Self>, limit: SpendingLimit, most: Money) -> Result<Pledge, Shortage> {
        // A request that cannot get in must not stand in another's way even for a moment.
        self.check_room(limit, self.reserved.load(Acquire))?;
        let units = most.min(limit.amount).0.div_ceil(RESERVED_UNIT) as u64;
        let units_before = self.reserved.fetch_add(units, AcqRel);
        let pledge = Pledge { meter: Arc::clone(self), units };
        self.note_change();
        self.check_room(limit, units_before)?;
        Ok(pledge)
    }

    /// `reserved_units` must have been read first, so that no request is missed as it ends.
    fn check_room(&self, limit: SpendingLimit, reserved_units: u64) -> Result<(), Shortage> {
        let left = self.left_of(limit).0;
        if left == 0 {
            return Err(Shortage::Spent);
        }
        let snapshot = self.snapshot.load();
        let own_reserved = u128::from(reserved_units) * RESERVED_UNIT;
        let reserved = own_reserved + snapshot.as_ref().map_or(0, |snapshot| snapshot.reserved_elsewhere.0);
        if reserved >= left {
            return Err(Shortage::Reserved);
        }
        let Some(snapshot) = snapshot.as_deref() else { return Ok(()) };
        let Some(MeterRegistration { bookkeeping, .. }) = &self.registration else { return Ok(()) };
        if bookkeeping.refuses.load(Relaxed) {
            return Err(Shortage::Unavailable);
        }
        let own_total = self.reading().spend + own_reserved;
        let unheard = own_total.saturating_sub(snapshot.heard.0) + snapshot.unheard_before.0;
        let presumed_elsewhere = unheard.saturating_mul(bookkeeping.others.load(Relaxed).into());
        if presumed_elsewhere >= left - reserved {
            return Err(Shortage::Unheard);
        }
        Ok(())
    }

    fn note_change(&self) {
        let Some(MeterRegistration { name, bookkeeping }) = &self.registration else { return };
        let is_already_listed = self.has_changed.swap(true, AcqRel);
        if !is_already_listed {
            bookkeeping.changed.push(Arc::clone(name));
        }
    }

    /// A request that ends meanwhile may be both used and reserved, and changes the meter again.
    pub fn sample(&self) -> MeterSample {
        self.has_changed.swap(false, AcqRel);
        let reserved = Money(u128::from(self.reserved.load(Acquire)) * RESERVED_UNIT);
        MeterSample { used: self.reading(), reserved }
    }

    /// What this process has added since the meter was made.
    pub fn reading(&self) -> Used {
        let counts = &self.counts;
        Used {
            requests: counts.requests.load(Relaxed),
            input_tokens: counts.input_tokens.load(Relaxed),
            cached_tokens: counts.cached_tokens.load(Relaxed),
            output_tokens: counts.output_tokens.load(Relaxed),
            spend: u128::from(counts.coarse_spend.load(Relaxed)) * COARSE_UNIT
                + u128::from(counts.fine_spend.load(Relaxed)),
        }
    }

    pub fn period(&self, per: Per) -> Option<MeterPeriod> {
        let snapshot = self.snapshot.load();
        let snapshot = snapshot.as_deref()?;
        let period = match per {
            Per::Day => snapshot.day,
            Per::Month => snapshot.month,
        };
        let used_since = self.reading() - snapshot.reading;
        Some(MeterPeriod { used: period.used + used_since, ..period })
    }

    /// What has not been spent, whether or not it is reserved.
    pub fn left_of(&self, limit: SpendingLimit) -> Money {
        let used = match self.period(limit.per) {
            Some(period) => period.used,
            None => self.reading(),
        };
        Money(limit.amount.0.saturating_sub(used.spend))
    }
}

/// Adding nothing would still take the cache line from the other cores.
fn increase(counter: &AtomicU64, amount: u64) {
    if amount > 0 {
        counter.fetch_add(amount, Relaxed);
    }
}

impl Add for Used {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            requests: self.requests.saturating_add(other.requests),
            input_tokens: self.input_tokens.saturating_add(other.input_tokens),
            cached_tokens: self.cached_tokens.saturating_add(other.cached_tokens),
            output_tokens: self.output_tokens.saturating_add(other.output_tokens),
            spend: self.spend.saturating_add(other.spend),
        }
    }
}

impl Sub for Used {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            requests: self.requests.saturating_sub(other.requests),
            input_tokens: self.input_tokens.saturating_sub(other.input_tokens),
            cached_tokens: self.cached_tokens.saturating_sub(other.cached_tokens),
            output_tokens: self.output_tokens.saturating_sub(other.output_tokens),
            spend: self.spend.saturating_sub(other.spend),
        }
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
        let used = Used { requests: 1_429, spend: 1_429 * price.0, ..Used::default() };
        assert_eq!(meter.sample(), MeterSample { used, reserved: Money(0) });
    }

    #[test]
    fn the_smallest_prices_add_up_exactly() {
        let meter = Meter::default();
        let mut random = fastrand::Rng::with_seed(1);
        let mut total = 0;
        for _ in 0..10_000 {
            let price = random.u128(..10u128.pow(18)) >> random.u32(..60);
            meter.add(Usage::default(), Money(price));
            total += price;
        }
        assert_eq!(meter.reading(), Used { requests: 10_000, spend: total, ..Used::default() });
    }
}
