//! Adds up what every process has used and reserved of each tenant's and each key's meter.
//!
//! A process only ever writes its own totals for a month, under a name that no other has. So an entry
//! that is repeated, late or lost and sent again counts once. Nothing is thrown away because of what the
//! clock says, since a clock can be wrong for a while.
//!
//! Only a tenant or a key that is served has an account. The spend of any other stays in the entries alone.

mod account;
mod part;
mod warning;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anyhow::Result;
use jiff::civil::Date;
use jiff::tz::Offset;
use shard::limits::meter::{Bookkeeping, Meter, SpendingLimit, Used};

use self::account::{MeterAccount, SpendScope};
pub use self::part::PREFIX;
use self::part::{PartId, SpendPart, month_of};
use super::entries::{Entries, EntryOrigin, StateEntry};

/// Of the months that have any spend. One may be that of a clock that ran ahead.
const MONTHS_KEPT: usize = 3;

pub struct Spend {
    pub process: String,
    pub bookkeeping: Arc<Bookkeeping>,
    /// Absent on a gateway that keeps no state.
    scope: Option<SpendScope>,
    accounts: BTreeMap<Arc<str>, MeterAccount>,
    /// Every month and process that has an entry. An account that opens finds its parts by them.
    part_ids: BTreeSet<PartId>,
    months_with_spend: BTreeSet<String>,
    /// Meters that have changed, but have no budget and so can wait.
    unhurried: BTreeSet<Arc<str>>,
    /// Meters whose latest entries some gateway has yet to hear of.
    unheard: BTreeSet<Arc<str>>,
    /// Meters of tenants and keys that are no longer served.
    released: BTreeSet<Arc<str>>,
    last_stamp: i64,
}

/// Which of the meters that have changed are read.
#[derive(Clone, Copy, PartialEq)]
pub enum WhichMeters {
    WithBudget,
    All,
}

pub fn today() -> Date {
    Offset::UTC.to_datetime(jiff::Timestamp::now()).date()
}

impl Spend {
    /// `today` is absent on a gateway that keeps no state.
    pub fn new(today: Option<Date>) -> Self {
        let process = format!("{:016x}", fastrand::u64(..));
        let scope = today.map(|today| SpendScope {
            today,
            own_process: process.clone(),
            live: BTreeSet::new(),
            has_been_heard: false,
        });
        Self {
            process,
            bookkeeping: Arc::default(),
            scope,
            accounts: BTreeMap::new(),
            part_ids: BTreeSet::new(),
            months_with_spend: BTreeSet::new(),
            unhurried: BTreeSet::new(),
            unheard: BTreeSet::new(),
            released: BTreeSet::new(),
            last_stamp: 0,
        }
    }

    /// The same meter for a name until it is released and freed.
    pub fn meter(&mut self, name: &str, budget: Option<SpendingLimit>, entries: &Entries) -> Arc<Meter> {
        self.released.remove(name);
        if !self.accounts.contains_key(name) {
            self.open_account(name.into(), entries);
        }
        let account = self.accounts.get_mut(name).expect("the account has just been opened");
        account.budget = budget;
        Arc::clone(&account.meter)
    }

    fn open_account(&mut self, name: Arc<str>, entries: &Entries) {
        let Some(scope) = &self.scope else {
            self.accounts.insert(name, MeterAccount::new(Meter::default()));
            return;
        };
        let mut account = MeterAccount::new(Meter::kept_by(&self.bookkeeping, Arc::clone(&name)));
        for id in &self.part_ids {
            if let Some(entry) = entries.get(&id.entry_name(&name))
                && let Ok(part) = serde_json::from_str(&entry.value)
            {
                account.parts.insert(id.clone(), part);
            }
        }
        account.publish(scope);
        self.accounts.insert(name, account);
    }

    pub fn release(&mut self, name: &str) {
        if let Some((name, _)) = self.accounts.get_key_value(name) {
            self.released.insert(Arc::clone(name));
        }
    }

    /// Closes each released account that no request holds, once the other gateways have its last spend.
    pub fn free_released(&mut self, entries: &mut Entries) {
        for name in std::mem::take(&mut self.released) {
            if self.settle(&name, entries) {
                self.accounts.remove(&name);
                self.unhurried.remove(&name);
            } else {
                self.released.insert(name);
            }
        }
    }

    /// Says whether the account has nothing more to record.
    fn settle(&mut self, name: &Arc<str>, entries: &mut Entries) -> bool {
        let Some(account) = self.accounts.get_mut(name) else { return true };
        let is_held = Arc::get_mut(&mut account.meter).is_none();
        if is_held {
            return false;
        }
        self.read_meter(name, entries);
        !self.unheard.contains(name)
    }

    #[cfg(test)]
    pub fn account_count(&self) -> usize {
        self.accounts.len()
    }

    /// Takes another process's entry. Entries of other kinds are passed over.
    pub fn apply(&mut self, entry: &StateEntry) -> Result<()> {
        let Some((id, meter)) = PartId::parse(&entry.name)? else { return Ok(()) };
        let part = serde_json::from_str(&entry.value)?;
        self.set_part(meter, id, part);
        Ok(())
    }

    fn set_part(&mut self, meter: &str, id: PartId, part: SpendPart) {
        if part.in_month != Used::default() {
            self.months_with_spend.insert(id.month.clone());
        }
        self.part_ids.insert(id.clone());
        if let Some(account) = self.accounts.get_mut(meter)
            && let Some(scope) = &self.scope
        {
            account.parts.insert(id, part);
            account.publish(scope);
        }
    }

    /// Makes entries of the meters that have changed.
    pub fn read_meters(&mut self, today: Date, which: WhichMeters, is_cut_off: bool, entries: &mut Entries) {
        let Some(scope) = &self.scope else { return };
        let is_new_day = today != scope.today;
        let mut due = Vec::new();
        for _ in 0..self.bookkeeping.changed.len() {
            let Some(name) = self.bookkeeping.changed.pop() else { break };
            let Some(account) = self.accounts.get(&name) else { continue };
            if account.budget.is_some() {
                due.push(name);
            } else {
                self.unhurried.insert(name);
            }
        }
        if which == WhichMeters::All || is_new_day {
            due.extend(std::mem::take(&mut self.unhurried));
        }
        for name in due {
            self.read_meter(&name, entries);
        }
        if is_new_day {
            self.turn_to(today, is_cut_off, entries);
        }
    }

    fn turn_to(&mut self, today: Date, is_cut_off: bool, entries: &mut Entries) {
        let Some(scope) = &mut self.scope else { return };
        let yesterday = std::mem::replace(&mut scope.today, today);
        for account in self.accounts.values_mut() {
            // Every gateway has its share of a new period, whatever it did in the last.
            if is_cut_off && account.starts_new_period(yesterday, today) {
                account.delivery.heard = account.reading.spend;
            }
        }
        self.publish_all();
        // A new month needs its own entry for what is still reserved.
        let names = Vec::from_iter(self.accounts.keys().cloned());
        for name in names {
            self.read_meter(&name, entries);
        }
    }

    /// Brings this process's part up to date, and makes an entry of it if it has changed.
    fn read_meter(&mut self, name: &Arc<str>, entries: &mut Entries) {
        let Some(scope) = &self.scope else { return };
        let Some(account) = self.accounts.get_mut(name) else { return };
        let sample = account.meter.sample();
        let added = sample.used - account.reading;
        let reserved = sample.reserved.0;
        let unheard = sample.used.spend.saturating_sub(account.delivery.heard);
        let id = PartId { month: month_of(scope.today), process: self.process.clone() };
        let mut part = account.parts.get(&id).copied().unwrap_or(SpendPart::starting(scope.today));
        let is_unchanged = added == Used::default() && part.reserved == reserved && part.unheard == unheard;
        if is_unchanged {
            return;
        }
        part.add(scope.today, added);
        part.reserved = reserved;
        part.unheard = unheard;

        self.last_stamp += 1;
        let value = serde_json::to_string(&part).expect("a part has only plain fields");
        entries.insert(
            StateEntry { name: id.entry_name(name), stamp: self.last_stamp, value },
            EntryOrigin::Here,
            false,
        );
        if let Some(budget) = account.budget {
            warning::warn_if_low(name, &account.meter, budget, &mut account.warning);
        }
        account.reading = sample.used;
        account.delivery.note_sent(entries.last_number(), sample.used.spend + reserved);
        self.set_part(name, id, part);
        self.unheard.insert(Arc::clone(name));
    }

    /// Every other gateway has the entries up to `number`, and has said what it had reserved when it read them.
    pub fn note_heard(&mut self, number: u64) {
        if let Some(scope) = &mut self.scope
            && !scope.has_been_heard
        {
            scope.has_been_heard = true;
            self.publish_all();
        }
        let Some(scope) = &self.scope else { return };
        for name in std::mem::take(&mut self.unheard) {
            let Some(account) = self.accounts.get_mut(&name) else { continue };
            if account.delivery.note_heard(number) {
                account.publish(scope);
                // The meter's entry may still say that its spend has not been heard of.
                self.unhurried.insert(Arc::clone(&name));
            }
            if account.delivery.is_awaited() {
                self.unheard.insert(name);
            }
        }
    }

    pub fn set_live(&mut self, live: BTreeSet<String>) {
        if let Some(scope) = &mut self.scope
            && scope.live != live
        {
            scope.live = live;
            self.publish_all();
        }
    }

    fn publish_all(&self) {
        let Some(scope) = &self.scope else { return };
        for account in self.accounts.values() {
            account.publish(scope);
        }
    }

    /// Removes the entries of old months, and gives their names.
    pub fn forget_old_months(&mut self, today: Date, entries: &mut Entries) -> Vec<String> {
        let mut past_months = self.months_with_spend.range(..=month_of(today));
        let Some(oldest_kept) = past_months.nth_back(MONTHS_KEPT - 1).cloned() else { return Vec::new() };
        let is_old = |id: &PartId| id.month < oldest_kept;
        if !self.part_ids.first().is_some_and(is_old) {
            return Vec::new();
        }
        self.months_with_spend.retain(|month| *month >= oldest_kept);
        self.part_ids.retain(|id| !is_old(id));
        for account in self.accounts.values_mut() {
            account.parts.retain(|id, _| !is_old(id));
        }
        let is_of_old_month = |name: &&str| matches!(PartId::parse(name), Ok(Some((id, _))) if is_old(&id));
        let names = Vec::from_iter(entries.sound_names().filter(is_of_old_month).map(str::to_owned));
        for name in &names {
            entries.remove(name);
        }
        names
    }
}

#[cfg(test)]
mod tests;
