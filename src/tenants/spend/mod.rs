//! Adds up what every process has used and reserved of each tenant's and each key's meter.
//!
//! A process only ever writes its own totals for a month, under a name that no other has. So an entry
//! that is repeated, late or lost and sent again counts once. Nothing is thrown away because of what the
//! clock says, since a clock can be wrong for a while.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;

use jiff::ToSpan;
use jiff::civil::Date;
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};
use shard::limits::meter::{Bookkeeping, Books, Meter, Per, Period, Used};
use shard::limits::money::Money;

use crate::tenants::entries::{Entries, Entry, Origin};

/// Of the months that have any spend. One may be that of a clock that ran ahead.
const MONTHS_KEPT: usize = 3;
/// The start of each entry's name, which goes on `MONTH:PROCESS:METER`.
pub const PREFIX: &str = "spend:";

pub struct Spend {
    pub process: String,
    pub bookkeeping: Arc<Bookkeeping>,
    /// Absent on a gateway that keeps no state.
    outlook: Option<Outlook>,
    accounts: HashMap<Arc<str>, Account>,
    /// Meters that have changed, but have no budget and so can wait.
    unhurried: HashSet<Arc<str>>,
    /// Meters whose latest entries some gateway has yet to hear of.
    unheard: HashSet<Arc<str>>,
    last_stamp: i64,
}

/// What decides which parts count.
#[derive(Clone, PartialEq)]
struct Outlook {
    today: Date,
    /// The other processes that are running. What the rest had reserved will never be spent.
    live: BTreeSet<String>,
    has_been_heard: bool,
}

struct Account {
    meter: Arc<Meter>,
    budget_period: Option<Per>,
    /// What the meter showed when this process's part was brought up to date.
    reading: Used,
    /// By the month and the process.
    parts: HashMap<(String, String), Part>,
    hearing: Hearing,
}

/// One process's part of a month.
#[derive(Clone, Copy, Default, PartialEq, Deserialize, Serialize)]
struct Part {
    day: Date,
    in_day: Used,
    in_month: Used,
    /// The day before it, to which the clock may come back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    other_day: Option<(Date, Used)>,
    #[serde(default)]
    reserved: u128,
    /// Spend that the other gateways may not have heard of. It counts for a successor that cannot reach them either.
    #[serde(default)]
    unheard: u128,
    #[serde(skip)]
    is_own: bool,
}

/// How much of this process's spend and reservations the other gateways are sure to count.
#[derive(Default)]
struct Hearing {
    heard: u128,
    /// The oldest entry that is on its way, by its number, with the least amount of any since.
    awaited: Option<(u64, u128)>,
    latest: (u64, u128),
}

pub fn today() -> Date {
    Offset::UTC.to_datetime(jiff::Timestamp::now()).date()
}

fn month_of(day: Date) -> String {
    day.strftime("%Y-%m").to_string()
}

impl Spend {
    /// `today` is absent on a gateway that keeps no state.
    pub fn new(today: Option<Date>) -> Self {
        Self {
            process: format!("{:016x}", fastrand::u64(..)),
            bookkeeping: Arc::default(),
            outlook: today.map(|today| Outlook { today, live: BTreeSet::new(), has_been_heard: false }),
            accounts: HashMap::new(),
            unhurried: HashSet::new(),
            unheard: HashSet::new(),
            last_stamp: 0,
        }
    }

    /// The same one for a name across reloads.
    pub fn meter(&mut self, name: &str, budget_period: Option<Per>) -> Arc<Meter> {
        let account = self.account(name);
        account.budget_period = budget_period;
        Arc::clone(&account.meter)
    }

    fn account(&mut self, name: &str) -> &mut Account {
        self.accounts.entry(name.into()).or_insert_with_key(|name| {
            let meter = match self.outlook {
                Some(_) => Meter::kept_by(&self.bookkeeping, Arc::clone(name)),
                None => Meter::default(),
            };
            let account = Account {
                meter: Arc::new(meter),
                budget_period: None,
                reading: Used::default(),
                parts: HashMap::new(),
                hearing: Hearing::default(),
            };
            account.publish(self.outlook.as_ref());
            account
        })
    }

    /// Takes another process's entry. Entries of other kinds are passed over.
    pub fn apply(&mut self, entry: &Entry) -> anyhow::Result<()> {
        let Some(name) = entry.name.strip_prefix(PREFIX) else { return Ok(()) };
        let [month, process, meter] = Vec::from_iter(name.splitn(3, ':'))[..] else {
            anyhow::bail!("its name is cut short");
        };
        let part = serde_json::from_str(&entry.value)?;
        self.account(meter).parts.insert((month.to_owned(), process.to_owned()), part);
        self.accounts[meter].publish(self.outlook.as_ref());
        Ok(())
    }

    /// Makes entries of the meters that have changed: of all, or of those that have a budget.
    pub fn read_meters(&mut self, today: Date, is_for_all: bool, is_cut_off: bool, entries: &mut Entries) {
        let Some(counted_day) = self.outlook.as_ref().map(|outlook| outlook.today) else { return };
        let mut due = Vec::new();
        for _ in 0..self.bookkeeping.changed.len() {
            let Some(name) = self.bookkeeping.changed.pop() else { break };
            if self.accounts[&name].budget_period.is_some() {
                due.push(name);
            } else {
                self.unhurried.insert(name);
            }
        }
        if is_for_all || today != counted_day {
            due.extend(self.unhurried.drain());
        }
        for name in due {
            self.read_meter(name, counted_day, entries);
        }
        if today != counted_day {
            self.turn_to(today, is_cut_off, entries);
        }
    }

    fn turn_to(&mut self, today: Date, is_cut_off: bool, entries: &mut Entries) {
        for account in self.accounts.values_mut() {
            // Every gateway has its share of a new period, whatever it did in the last.
            if is_cut_off && self.outlook.as_ref().is_some_and(|old| account.starts_anew(old.today, today)) {
                account.hearing.heard = account.reading.spend;
            }
        }
        self.change_outlook(|outlook| outlook.today = today);
        // A new month needs its own entry for what is still reserved.
        for name in Vec::from_iter(self.accounts.keys().cloned()) {
            self.read_meter(name, today, entries);
        }
    }

    fn read_meter(&mut self, name: Arc<str>, day: Date, entries: &mut Entries) {
        let account = self.accounts.get_mut(&name).expect("no account is ever closed");
        let (reading, Money(reserved)) = account.meter.sample();
        let added = reading - account.reading;
        let unheard = reading.spend.saturating_sub(account.hearing.heard);
        let place = (month_of(day), self.process.clone());
        let mut part = account.parts.get(&place).copied().unwrap_or(Part { day, is_own: true, ..Part::default() });
        if added == Used::default() && (part.reserved, part.unheard) == (reserved, unheard) {
            return;
        }
        part.add(day, added);
        part.reserved = reserved;
        part.unheard = unheard;

        self.last_stamp += 1;
        let entry = Entry {
            name: format!("{PREFIX}{}:{}:{name}", place.0, place.1),
            stamp: self.last_stamp,
            value: serde_json::to_string(&part).expect("it has only plain fields"),
        };
        entries.insert(entry, Origin::Here, false);
        account.parts.insert(place, part);
        account.reading = reading;
        account.hearing.note_sent(entries.last_number(), reading.spend + reserved);
        account.publish(self.outlook.as_ref());
        self.unheard.insert(name);
    }

    /// Every other gateway has the entries up to `number`, and has said what it had reserved when it read them.
    pub fn note_heard(&mut self, number: u64) {
        self.change_outlook(|outlook| outlook.has_been_heard = true);
        self.unheard.retain(|name| {
            let account = self.accounts.get_mut(name).expect("no account is ever closed");
            if account.hearing.note_heard(number) {
                account.publish(self.outlook.as_ref());
                // Its entry may say that it has not been heard.
                self.unhurried.insert(Arc::clone(name));
            }
            account.hearing.awaited.is_some()
        });
    }

    pub fn set_live(&mut self, live: BTreeSet<String>) {
        self.change_outlook(|outlook| outlook.live = live);
    }

    fn change_outlook(&mut self, change: impl FnOnce(&mut Outlook)) {
        let Some(outlook) = &mut self.outlook else { return };
        let before = outlook.clone();
        change(outlook);
        if *outlook != before {
            for account in self.accounts.values() {
                account.publish(Some(outlook));
            }
        }
    }

    /// Drops the parts of old months, and gives the names of their entries.
    pub fn forget_old_months(&mut self, today: Date) -> Vec<String> {
        let this_month = month_of(today);
        let parts = self.accounts.values().flat_map(|account| &account.parts);
        let months = parts.filter(|(_, part)| part.in_month != Used::default()).map(|((month, _), _)| month);
        let past = BTreeSet::from_iter(months.filter(|month| **month <= this_month));
        let Some(oldest_kept) = past.into_iter().nth_back(MONTHS_KEPT - 1).cloned() else { return Vec::new() };
        let mut names = Vec::new();
        for (meter, account) in &mut self.accounts {
            for ((month, process), _) in account.parts.extract_if(|(month, _), _| *month < oldest_kept) {
                names.push(format!("{PREFIX}{month}:{process}:{meter}"));
            }
        }
        names
    }
}

impl Part {
    fn add(&mut self, day: Date, added: Used) {
        if day != self.day {
            let in_day = self.used_on(day);
            self.other_day = Some((self.day, self.in_day));
            self.day = day;
            self.in_day = in_day;
        }
        self.in_day = self.in_day + added;
        self.in_month = self.in_month + added;
    }

    fn used_on(&self, day: Date) -> Used {
        match self.other_day {
            _ if self.day == day => self.in_day,
            Some((other_day, used)) if other_day == day => used,
            _ => Used::default(),
        }
    }
}

impl Hearing {
    fn note_sent(&mut self, number: u64, amount: u128) {
        // A gateway that hears of less may use the difference at once.
        self.heard = self.heard.min(amount);
        let (first_number, least) = self.awaited.unwrap_or((number, amount));
        self.awaited = Some((first_number, least.min(amount)));
        self.latest = (number, amount);
    }

    /// Says whether that was news.
    fn note_heard(&mut self, number: u64) -> bool {
        let Some((_, least)) = self.awaited.filter(|(awaited, _)| *awaited <= number) else { return false };
        let (latest_number, latest_amount) = self.latest;
        if latest_number <= number {
            self.heard = latest_amount;
            self.awaited = None;
        } else {
            self.heard = least;
            self.awaited = Some(self.latest);
        }
        true
    }
}

impl Account {
    fn starts_anew(&self, yesterday: Date, today: Date) -> bool {
        self.budget_period == Some(Per::Day) || yesterday.first_of_month() != today.first_of_month()
    }

    fn publish(&self, outlook: Option<&Outlook>) {
        let Some(Outlook { today, live, has_been_heard }) = outlook else { return };
        let mut in_day = Used::default();
        let mut in_month = Used::default();
        let mut reserved_elsewhere = 0u128;
        let mut unheard_before = 0u128;
        for ((_, process), part) in &self.parts {
            if part.day.first_of_month() != today.first_of_month() {
                continue;
            }
            in_day = in_day + part.used_on(*today);
            in_month = in_month + part.in_month;
            if live.contains(process) {
                reserved_elsewhere = reserved_elsewhere.saturating_add(part.reserved);
            }
            if !has_been_heard && part.day == *today && !part.is_own {
                unheard_before = unheard_before.saturating_add(part.unheard);
            }
        }
        let period = |first_day: Date, length, used| {
            let start = |day: Date| Offset::UTC.to_timestamp(day.into()).unwrap_or_default();
            Period { from: start(first_day), to: start(first_day.saturating_add(length)), used }
        };
        self.meter.books.store(Some(Arc::new(Books {
            periods: [period(*today, 1.day(), in_day), period(today.first_of_month(), 1.month(), in_month)],
            reading: self.reading,
            reserved_elsewhere: Money(reserved_elsewhere),
            heard: Money(self.hearing.heard),
            unheard_before: Money(unheard_before),
        })));
    }
}

#[cfg(test)]
mod tests;
