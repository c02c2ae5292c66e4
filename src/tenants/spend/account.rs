//! One meter, every process's part of it, and how much of our own part the other gateways have heard of.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use jiff::civil::Date;
use jiff::tz::Offset;
use jiff::{Span, ToSpan};
use shard::limits::meter::{Meter, MeterPeriod, Per, SpendingLimit, UsageSnapshot, Used};
use shard::limits::money::Money;

use super::part::{PartId, SpendPart};
use super::warning::BudgetWarning;

/// What decides which parts count.
pub struct SpendScope {
    pub today: Date,
    pub own_process: String,
    /// The other processes that are running. What the rest had reserved will never be spent.
    pub live: BTreeSet<String>,
    /// Whether the other gateways have acknowledged anything since this process started.
    pub has_been_heard: bool,
}

pub struct MeterAccount {
    pub meter: Arc<Meter>,
    pub budget: Option<SpendingLimit>,
    pub warning: Option<BudgetWarning>,
    /// What the meter showed when this process's part was brought up to date.
    pub reading: Used,
    pub parts: BTreeMap<PartId, SpendPart>,
    pub delivery: SpendDelivery,
}

/// How much of this process's spend and reservations the other gateways are sure to count.
#[derive(Default)]
pub struct SpendDelivery {
    pub heard: u128,
    /// The oldest entry that is on its way, with the least amount of any entry since.
    awaited: Option<SentAmount>,
    latest: SentAmount,
}

#[derive(Clone, Copy, Default)]
struct SentAmount {
    entry_number: u64,
    amount: u128,
}

impl MeterAccount {
    pub fn new(meter: Meter) -> Self {
        Self {
            meter: Arc::new(meter),
            budget: None,
            warning: None,
            reading: Used::default(),
            parts: BTreeMap::new(),
            delivery: SpendDelivery::default(),
        }
    }

    pub fn starts_new_period(&self, yesterday: Date, today: Date) -> bool {
        self.budget.is_some_and(|budget| budget.per == Per::Day) || yesterday.first_of_month() != today.first_of_month()
    }

    /// Gives the meter the sum of the parts that count.
    pub fn publish(&self, scope: &SpendScope) {
        let today = scope.today;
        let mut in_day = Used::default();
        let mut in_month = Used::default();
        let mut reserved_elsewhere = 0u128;
        let mut unheard_before = 0u128;
        for (id, part) in &self.parts {
            if part.day.first_of_month() != today.first_of_month() {
                continue;
            }
            in_day = in_day + part.used_on(today);
            in_month = in_month + part.in_month;
            if scope.live.contains(&id.process) {
                reserved_elsewhere = reserved_elsewhere.saturating_add(part.reserved);
            }
            let is_anothers_of_today = part.day == today && id.process != scope.own_process;
            if is_anothers_of_today && !scope.has_been_heard {
                unheard_before = unheard_before.saturating_add(part.unheard);
            }
        }
        self.meter.publish(UsageSnapshot {
            day: period(today, 1.day(), in_day),
            month: period(today.first_of_month(), 1.month(), in_month),
            reading: self.reading,
            reserved_elsewhere: Money(reserved_elsewhere),
            heard: Money(self.delivery.heard),
            unheard_before: Money(unheard_before),
        });
    }
}

fn period(first_day: Date, length: Span, used: Used) -> MeterPeriod {
    let start_of = |day: Date| Offset::UTC.to_timestamp(day.into()).unwrap_or_default();
    MeterPeriod { from: start_of(first_day), to: start_of(first_day.saturating_add(length)), used }
}

impl SpendDelivery {
    pub fn is_awaited(&self) -> bool {
        self.awaited.is_some()
    }

    pub fn note_sent(&mut self, entry_number: u64, amount: u128) {
        // A gateway that hears of less may use the difference at once.
        self.heard = self.heard.min(amount);
        self.latest = SentAmount { entry_number, amount };
        let awaited = self.awaited.get_or_insert(self.latest);
        awaited.amount = awaited.amount.min(amount);
    }

    /// The others have the entries up to `entry_number`. Says whether that was news.
    pub fn note_heard(&mut self, entry_number: u64) -> bool {
        let Some(awaited) = self.awaited else { return false };
        if awaited.entry_number > entry_number {
            return false;
        }
        if self.latest.entry_number <= entry_number {
            self.heard = self.latest.amount;
            self.awaited = None;
        } else {
            self.heard = awaited.amount;
            self.awaited = Some(self.latest);
        }
        true
    }
}
