//! Who changed what, and when.
//!
//! Each record is an entry of the state, so it is stored and shared together with its change. A release that has no
//! audit keeps such entries and passes them on unread.

use std::collections::BTreeMap;
use std::net::IpAddr;

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use serde_json::{Value, json};

use super::entries::{Entries, StateEntry};

/// The start of each entry's name. The rest is the record's id, and ids sort by time.
pub const PREFIX: &str = "audit:";
/// Starts the name of an actor that is a tenant's key.
const KEY_ACTOR: &str = "key:";
/// What a tenant's keys do is kept apart, so that it pushes out nobody else's records.
const KEPT_OF_OPERATORS: usize = 20_000;
const KEPT_OF_EACH_TENANT: usize = 1000;
const MAX_DETAILS_BYTES: usize = 4096;
const RECORDS_IN_A_PAGE: usize = 1000;

#[derive(Clone)]
pub struct Actor {
    pub name: String,
    /// A signal has none.
    pub address: Option<IpAddr>,
}

pub struct Event {
    pub action: &'static str,
    pub tenant: Option<String>,
    pub key_id: Option<String>,
    /// Never a key, a digest or a value from the file.
    pub details: Value,
}

/// An index of the records, which themselves stay in the entries.
#[derive(Default)]
pub struct Audit {
    /// Each tenant has a book for what its keys did, and the operators have the one under `None`.
    books: BTreeMap<Option<String>, Book>,
}

/// By each record's id, the tenant that it concerns.
type Book = BTreeMap<String, Option<String>>;

impl Actor {
    pub fn key(key_id: &str, address: Option<IpAddr>) -> Self {
        Self { name: format!("{KEY_ACTOR}{key_id}"), address }
    }

    pub fn signal(name: &str) -> Self {
        Self { name: format!("signal:{name}"), address: None }
    }
}

impl Event {
    /// One that concerns no tenant.
    pub fn order(action: &'static str, details: Value) -> Self {
        Self { action, tenant: None, key_id: None, details }
    }

    pub fn entry(&self, actor: &Actor, gateway: &str, time: Timestamp) -> StateEntry {
        let id = format!("{}-{:08x}", start_of_id(time), fastrand::u32(..));
        let text = self.details.to_string();
        let details = if text.len() > MAX_DETAILS_BYTES {
            json!({"cut_short": text[..text.floor_char_boundary(MAX_DETAILS_BYTES)]})
        } else {
            self.details.clone()
        };
        let record = json!({
            "id": id,
            "time": format!("{time:.3}"),
            "by": actor.name,
            "address": actor.address,
            "gateway": gateway,
            "action": self.action,
            "tenant": self.tenant,
            "key_id": self.key_id,
            "details": details,
        });
        StateEntry { name: format!("{PREFIX}{id}"), stamp: time.as_microsecond(), value: record.to_string() }
    }
}

impl Audit {
    /// Entries of other kinds are passed over.
    pub fn apply(&mut self, entry: &StateEntry) -> Result<()> {
        #[derive(Deserialize)]
        struct Indexed {
            by: String,
            tenant: Option<String>,
        }
        let Some(id) = entry.name.strip_prefix(PREFIX) else { return Ok(()) };
        let Indexed { by, tenant } = serde_json::from_str(&entry.value)?;
        let owner = if by.starts_with(KEY_ACTOR) { tenant.clone() } else { None };
        self.books.entry(owner).or_default().insert(id.to_owned(), tenant);
        Ok(())
    }

    /// The oldest records after the id `after`.
    pub fn page(&self, tenant: Option<&str>, after: &str, entries: &Entries) -> Value {
        let mut ids = Vec::new();
        for book in self.books.values() {
            let wanted = book
                .iter()
                .filter(|(id, about)| id.as_str() > after && (tenant.is_none() || about.as_deref() == tenant));
            ids.extend(wanted.map(|(id, _)| id).take(RECORDS_IN_A_PAGE + 1));
        }
        ids.sort_unstable();
        let has_more = ids.len() > RECORDS_IN_A_PAGE;
        ids.truncate(RECORDS_IN_A_PAGE);
        let mut records = Vec::new();
        for id in &ids {
            if let Some(entry) = entries.get(&format!("{PREFIX}{id}"))
                && let Ok(record) = serde_json::from_str::<Value>(&entry.value)
            {
                records.push(record);
            }
        }
        json!({"audit": records, "next": ids.last().filter(|_| has_more)})
    }

    /// How many changes the tenant's keys have made in the 24 hours before `now`.
    pub fn changes_in_a_day(&self, tenant: &str, now: Timestamp) -> usize {
        let Some(book) = self.books.get(&Some(tenant.to_owned())) else { return 0 };
        book.range(start_of_id(now - SignedDuration::from_hours(24))..).count()
    }

    /// Removes the oldest records of each book that is too long, and gives their entries' names. Gateways that have the
    /// same records remove the same ones.
    pub fn forget_oldest(&mut self, entries: &mut Entries) -> Vec<String> {
        let mut names = Vec::new();
        for (owner, book) in &mut self.books {
            let kept = if owner.is_some() { KEPT_OF_EACH_TENANT } else { KEPT_OF_OPERATORS };
            while book.len() > kept
                && let Some((id, _)) = book.pop_first()
            {
                let name = format!("{PREFIX}{id}");
                entries.remove(&name);
                names.push(name);
            }
        }
        names
    }
}

fn start_of_id(time: Timestamp) -> String {
    format!("{:017}", time.as_microsecond())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tenants::entries::EntryOrigin;

    #[test]
    fn a_busy_tenant_pushes_out_only_its_own_oldest_records() {
        let mut audit = Audit::default();
        let mut entries = Entries::default();
        let start = Timestamp::UNIX_EPOCH + SignedDuration::from_hours(100);
        let mut record = |actor: &Actor, tenant: &str, minute: usize| {
            let event = Event { action: "key.add", tenant: Some(tenant.into()), key_id: None, details: minute.into() };
            let entry = event.entry(actor, "g", start + SignedDuration::from_mins(minute as i64));
            audit.apply(&entry).unwrap();
            entries.insert(entry, EntryOrigin::Here, false);
        };
        record(&Actor::signal("SIGHUP"), "busy", 0);
        record(&Actor::key("1", None), "quiet", 1);
        for minute in (10..15 + KEPT_OF_EACH_TENANT).rev() {
            record(&Actor::key("2", None), "busy", minute);
        }
        assert_eq!(audit.forget_oldest(&mut entries).len(), 5);
        assert_eq!(entries.sound_names().count(), KEPT_OF_EACH_TENANT + 2);

        let first = audit.page(None, "", &entries);
        assert_eq!([0, 1, 2].map(|index| &first["audit"][index]["details"]), [0, 1, 15]);
        let second = audit.page(None, first["next"].as_str().unwrap(), &entries);
        assert_eq!((second["audit"].as_array().unwrap().len(), &second["next"]), (2, &Value::Null));
        assert_eq!(audit.page(Some("quiet"), "", &entries)["audit"].as_array().unwrap().len(), 1);

        let next_day = start + SignedDuration::from_mins(24 * 60 + 115);
        assert_eq!(audit.changes_in_a_day("busy", next_day), KEPT_OF_EACH_TENANT - 100);
    }
}
