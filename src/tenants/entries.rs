//! A gateway's state as a set of entries, which merge in any order.
//!
//! This copy in memory is the one in force. The disk and Redis each follow it by a [`Cursor`], so neither waits for the other.

use std::collections::{BTreeMap, HashMap};

/// The most entries that are read or written at once.
pub const PAGE: usize = 1000;

/// Of two entries with one name, the one with the higher stamp wins, wherever and in whatever order they meet.
#[derive(Clone, Debug, PartialEq)]
pub struct StateEntry {
    pub name: String,
    pub stamp: i64,
    /// JSON.
    pub value: String,
}

/// Where an entry came from, and so need not be sent.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EntryOrigin {
    Here,
    Disk,
    Redis,
}

#[derive(Default)]
pub struct Entries {
    /// The entries are numbered in the order in which they came.
    by_number: BTreeMap<u64, Held>,
    numbers: HashMap<String, u64>,
    last_number: u64,
}

struct Held {
    entry: StateEntry,
    origin: EntryOrigin,
    is_damaged: bool,
}

/// How far the disk or Redis has been sent the entries.
#[derive(Clone, Copy, Default)]
pub struct Cursor {
    pub number: u64,
    /// Up to this number, the follower may have lost even the entries that came from it.
    lost_through: u64,
}

impl Entries {
    /// A damaged entry keeps its rank, so that an older one cannot come back, but a sound copy replaces it.
    pub fn is_news(&self, entry: &StateEntry) -> bool {
        let Some(held) = self.held(&entry.name) else { return true };
        let may_mend = held.is_damaged && entry.stamp == held.entry.stamp && entry.value != held.entry.value;
        entry.stamp > held.entry.stamp || may_mend
    }

    fn held(&self, name: &str) -> Option<&Held> {
        self.numbers.get(name).map(|number| &self.by_number[number])
    }

    pub fn get(&self, name: &str) -> Option<&StateEntry> {
        self.held(name).map(|held| &held.entry)
    }

    /// The names of the entries that are not damaged.
    pub fn sound_names(&self) -> impl Iterator<Item = &str> {
        self.by_number.values().filter(|held| !held.is_damaged).map(|held| held.entry.name.as_str())
    }

    pub fn insert(&mut self, entry: StateEntry, origin: EntryOrigin, is_damaged: bool) {
        self.last_number += 1;
        if let Some(replaced) = self.numbers.insert(entry.name.clone(), self.last_number) {
            self.by_number.remove(&replaced);
        }
        self.by_number.insert(self.last_number, Held { entry, origin, is_damaged });
    }

    pub fn remove(&mut self, name: &str) {
        if let Some(number) = self.numbers.remove(name) {
            self.by_number.remove(&number);
        }
    }

    pub fn last_number(&self) -> u64 {
        self.last_number
    }

    /// A stamp that outranks the entry of this name, even if that came from a clock that runs ahead.
    pub fn next_stamp(&self, name: &str) -> i64 {
        let known = self.get(name).map_or(0, |entry| entry.stamp);
        known.saturating_add(1).max(jiff::Timestamp::now().as_microsecond())
    }

    /// For a follower that must be sent everything.
    pub fn start_over(&self) -> Cursor {
        Cursor { number: 0, lost_through: self.last_number }
    }

    /// The next page for `follower`, and its cursor once it has that. Damage is not passed on to other gateways.
    pub fn page_for(&self, follower: EntryOrigin, cursor: Cursor) -> (Vec<StateEntry>, Cursor) {
        let mut page = Vec::new();
        for (&number, held) in self.by_number.range(cursor.number + 1..) {
            let has_it = held.origin == follower && number > cursor.lost_through;
            let is_withheld = held.is_damaged && follower == EntryOrigin::Redis;
            if !has_it && !is_withheld {
                page.push(held.entry.clone());
            }
            if page.len() == PAGE {
                return (page, Cursor { number, ..cursor });
            }
        }
        (page, Cursor { number: self.last_number, ..cursor })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str, stamp: i64, value: &str) -> StateEntry {
        StateEntry { name: name.to_owned(), stamp, value: value.to_owned() }
    }

    #[test]
    fn a_follower_gets_what_came_from_it_only_after_starting_over() {
        let mut entries = Entries::default();
        entries.insert(entry("a", 1, ""), EntryOrigin::Redis, false);
        entries.insert(entry("b", 1, ""), EntryOrigin::Disk, false);
        entries.insert(entry("c", 1, ""), EntryOrigin::Disk, true);
        assert_eq!(entries.page_for(EntryOrigin::Redis, Cursor::default()).0, [entry("b", 1, "")]);
        let (page, cursor) = entries.page_for(EntryOrigin::Redis, entries.start_over());
        assert_eq!(page, [entry("a", 1, ""), entry("b", 1, "")]);
        assert_eq!(entries.page_for(EntryOrigin::Redis, cursor).0, []);
    }

    #[test]
    fn a_damaged_entry_gives_way_to_its_own_copy_and_not_to_an_older_one() {
        let mut entries = Entries::default();
        entries.insert(entry("a", 5, "{"), EntryOrigin::Disk, true);
        assert!(!entries.is_news(&entry("a", 4, "{}")));
        assert!(!entries.is_news(&entry("a", 5, "{")));
        assert!(entries.is_news(&entry("a", 5, "{}")));
    }
}
