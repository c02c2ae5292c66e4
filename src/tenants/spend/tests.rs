use std::sync::atomic::Ordering::Relaxed;

use jiff::civil::date;
use shard::api::event::Usage;
use shard::limits::meter::{Per, Pledge, Shortage};
use shard::limits::money::Money;

use super::*;
use crate::tenants::entries::Cursor;

const DAY: Date = date(2026, 11, 29);
const METER: &str = "tenant:a:b";
const CENT: u128 = 10_000_000_000_000;
const LIMIT: SpendingLimit = SpendingLimit { amount: Money(100 * CENT), per: Per::Day };

struct Process {
    spend: Spend,
    entries: Entries,
    meter: Arc<Meter>,
}

impl Process {
    fn new(today: Date, others: u64) -> Self {
        let mut spend = Spend::new(Some(today));
        spend.bookkeeping.others.store(others, Relaxed);
        let entries = Entries::default();
        let meter = spend.meter(METER, Some(LIMIT), &entries);
        Self { spend, entries, meter }
    }

    fn pay(&self, cents: u128) {
        self.meter.add(Usage::default(), Money(cents * CENT));
    }

    /// Reads its meters, and gives all its own entries.
    fn tick(&mut self, today: Date, is_cut_off: bool) -> Vec<StateEntry> {
        self.spend.read_meters(today, WhichMeters::WithBudget, is_cut_off, &mut self.entries);
        self.entries.page_for(EntryOrigin::Redis, Cursor::default()).0
    }

    fn hear(&mut self, entries: &[StateEntry]) {
        for entry in entries {
            self.spend.apply(entry).unwrap();
        }
    }

    /// In its day, and in its month.
    fn spent(&self) -> [u128; 2] {
        [Per::Day, Per::Month].map(|per| self.meter.period(per).unwrap().used.spend / CENT)
    }

    fn pledge(&self, budget_cents: u128, cents: u128) -> Result<Pledge, Shortage> {
        self.meter.pledge(SpendingLimit { amount: Money(budget_cents * CENT), per: Per::Day }, Money(cents * CENT))
    }

    /// Makes requests of one cent while Redis is out of reach, and gives how many were let in.
    fn spend_alone(&mut self, today: Date, budget_cents: u128) -> usize {
        self.tick(today, true);
        let mut admitted = 0;
        while let Ok(_pledge) = self.pledge(budget_cents, 1) {
            self.pay(1);
            admitted += 1;
        }
        admitted
    }
}

#[test]
fn each_process_counts_once_in_its_day_and_its_month() {
    let mut a = Process::new(DAY, 1);
    let mut b = Process::new(DAY, 1);
    for (day, expected) in [(DAY, [11, 11]), (date(2026, 11, 30), [11, 22]), (date(2026, 12, 1), [11, 11])] {
        a.tick(day, false);
        b.tick(day, false);
        a.pay(1);
        b.pay(10);
        for _ in 0..2 {
            a.hear(&b.tick(day, false));
            b.hear(&a.tick(day, false));
        }
        assert_eq!([a.spent(), b.spent()], [expected; 2]);
    }
}

#[test]
fn a_clock_that_steps_into_the_next_period_and_back_erases_nothing() {
    for (wrong_day, in_month) in [(date(2026, 11, 30), 117), (date(2026, 12, 1), 112), (date(2027, 1, 29), 112)] {
        let mut earlier = Process::new(DAY, 0);
        earlier.pay(100);
        let mut process = Process::new(DAY, 0);
        process.hear(&earlier.tick(DAY, false));
        process.pay(10);
        process.tick(wrong_day, false);
        process.pay(5);
        process.tick(DAY, false);
        process.pay(2);
        assert_eq!(process.spent(), [112, in_month]);

        let mut later = Process::new(DAY, 0);
        later.hear(&[earlier.tick(DAY, false), process.tick(DAY, false)].concat());
        assert_eq!(later.spent(), [112, in_month]);
    }
}

#[test]
fn only_months_with_later_ones_behind_them_are_forgotten_whatever_the_clock_says() {
    let mut process = Process::new(DAY, 0);
    for month in 8..=11 {
        process.tick(date(2026, month, 1), false);
        process.pay(1);
    }
    for wrong_day in [date(2027, 1, 29), date(2036, 1, 1)] {
        process.tick(wrong_day, false);
        let forgotten = process.spend.forget_old_months(wrong_day, &mut process.entries);
        assert!(forgotten.iter().all(|name| name.starts_with("spend:2026-08:")), "{forgotten:?}");
        assert_eq!(forgotten.len(), usize::from(wrong_day.year() == 2027));
    }
    process.tick(DAY, false);
    assert_eq!(process.spent(), [0, 1]);
}

#[test]
fn a_gateway_that_is_cut_off_keeps_to_its_share_through_a_restart_and_gets_another_the_next_day() {
    let mut first = Process::new(DAY, 2);
    first.pay(40);
    first.tick(DAY, false);
    first.spend.note_heard(first.entries.last_number());
    assert_eq!(first.spend_alone(DAY, 100), 20);

    let mut second = Process::new(DAY, 2);
    second.hear(&first.tick(DAY, true));
    assert_eq!(second.spend_alone(DAY, 100), 0);
    assert_eq!(first.spend_alone(DAY.tomorrow().unwrap(), 99), 33);
}

#[test]
fn a_freed_meter_keeps_its_last_spend_in_the_entries_and_opens_with_what_came_meanwhile() {
    let Process { mut spend, mut entries, meter } = Process::new(DAY, 0);
    spend.release(METER);
    spend.free_released(&mut entries);
    assert_eq!(spend.account_count(), 1, "a request still holds the meter");
    meter.add(Usage::default(), Money(7 * CENT));
    drop(meter);
    for _ in 0..3 {
        spend.free_released(&mut entries);
        spend.note_heard(entries.last_number());
    }

    let mut other = Process::new(DAY, 0);
    other.pay(10);
    for entry in other.tick(DAY, false) {
        spend.apply(&entry).unwrap();
        entries.insert(entry, EntryOrigin::Redis, false);
    }
    assert_eq!(spend.account_count(), 0);

    let meter = spend.meter(METER, Some(LIMIT), &entries);
    let mut reopened = Process { spend, entries, meter };
    reopened.pay(1);
    reopened.tick(DAY, false);
    assert_eq!(reopened.spent(), [18, 18]);
}

/// Gateways exchange entries as `sharing` has them do, in any order and after any delay.
#[test]
fn gateways_that_hear_of_each_other_late_pass_a_budget_by_at_most_one_request_each() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let count = random.usize(1..=5);
        let budget = random.u128(1..600);
        let largest = random.u128(1..12);
        let mut gateways = Vec::from_iter((0..count).map(|_| Process::new(DAY, count as u64 - 1)));
        let names = Vec::from_iter(gateways.iter().map(|gateway| gateway.spend.process.clone()));
        for gateway in &mut gateways {
            let own = gateway.spend.process.clone();
            gateway.spend.set_live(names.iter().filter(|name| **name != own).cloned().collect());
        }
        let mut in_redis = vec![Vec::new(); count];
        // By the time of each call: when it last read, the read that it has acknowledged, and what it had sent.
        let mut read_at = vec![0; count];
        let mut acknowledged = vec![0; count];
        let mut sent = vec![Vec::new(); count];
        let mut open = Vec::new();
        let mut spent = 0;
        let sloth = Vec::from_iter((0..count).map(|_| random.u32(1..40)));
        for time in 1..1_000_000 {
            let at = random.usize(..count);
            if let Ok(pledge) = gateways[at].pledge(budget, largest) {
                open.push((at, pledge));
            }
            if !open.is_empty() && random.u8(..4) == 0 {
                let (at, _pledge) = open.swap_remove(random.usize(..open.len()));
                let cents = if seed % 2 == 0 { largest } else { random.u128(..=largest) };
                gateways[at].pay(cents);
                spent += cents;
            }
            if random.u32(..sloth[at]) == 0 {
                in_redis[at] = gateways[at].tick(DAY, false);
                sent[at].push((time, gateways[at].entries.last_number()));
                acknowledged[at] = read_at[at];
                read_at[at] = time;
                let others = || (0..count).filter(|other| *other != at);
                for other in others() {
                    gateways[at].hear(&in_redis[other]);
                }
                let by_all = others().map(|other| acknowledged[other]).min().unwrap_or(time);
                if let Some((_, number)) = sent[at].iter().rfind(|(sent_at, _)| *sent_at <= by_all) {
                    gateways[at].spend.note_heard(*number);
                }
            }
            if open.is_empty() && gateways.iter().all(|gateway| gateway.spent()[0] >= budget) {
                break;
            }
        }
        assert!((budget..budget + count as u128 * largest).contains(&spent), "seed {seed}: {spent} of {budget}");
    }
}
