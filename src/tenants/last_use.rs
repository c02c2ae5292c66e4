//! When each key was last used, on any gateway.
//!
//! A key has one entry, whose stamp is that time in seconds. So the latest use wins wherever entries meet.

use jiff::Timestamp;

use super::entries::{Entries, EntryOrigin, StateEntry};

/// The start of each entry's name, which goes on with the key's id.
pub const PREFIX: &str = "used:";

pub fn note(key_id: &str, unix_seconds: u64, entries: &mut Entries) {
    let entry = StateEntry { name: format!("{PREFIX}{key_id}"), stamp: unix_seconds as i64, value: "{}".to_owned() };
    if entries.is_news(&entry) {
        entries.insert(entry, EntryOrigin::Here, false);
    }
}

pub fn of(key_id: &str, entries: &Entries) -> Option<Timestamp> {
    Timestamp::from_second(entries.get(&format!("{PREFIX}{key_id}"))?.stamp).ok()
}
