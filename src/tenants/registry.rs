//! The tenants and keys that were made at run time, as their entries describe them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shard::table::keys::key_id;

use super::entries::Entry;
use crate::config::{AllowanceConfig, Digest};

/// No later entry can outrank a revocation.
const FINAL: i64 = i64::MAX;

#[derive(Default)]
pub struct Registry {
    /// Each one's table, or null for one that was removed.
    tenants: BTreeMap<String, Value>,
    keys: BTreeMap<String, Key>,
    /// The ids of each tenant's keys that have not been revoked.
    key_ids: BTreeMap<String, BTreeSet<String>>,
    /// By their names, the entries that cannot be read, each with the cause.
    pub damaged: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Key {
    pub key_id: String,
    pub key_sha256: Digest,
    pub tenant: String,
    pub label: Option<String>,
    pub created: Timestamp,
    pub expires: Option<Timestamp>,
    pub revoked: Option<Timestamp>,
    #[serde(default)]
    pub limits: AllowanceConfig,
}

/// Whom an entry is about: a tenant by its name, or a key by its id.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    Tenant(&'a str),
    Key(&'a str),
}

impl<'a> Subject<'a> {
    pub fn of(entry_name: &'a str) -> Option<Self> {
        match entry_name.split_once(':')? {
            ("tenant", name) => Some(Self::Tenant(name)),
            ("key", id) => Some(Self::Key(id)),
            _ => None,
        }
    }

    /// That of its entry, and of its quota and its meter too.
    pub fn name(self) -> String {
        match self {
            Self::Tenant(name) => format!("tenant:{name}"),
            Self::Key(id) => format!("key:{id}"),
        }
    }
}

impl Registry {
    /// Entries of other kinds are passed over.
    pub fn apply(&mut self, entry: &Entry) -> Result<()> {
        match Subject::of(&entry.name) {
            Some(Subject::Tenant(name)) => {
                let table: Option<serde_json::Map<_, _>> = serde_json::from_str(&entry.value)?;
                self.tenants.insert(name.to_owned(), table.map_or(Value::Null, Value::Object));
            }
            Some(Subject::Key(id)) => {
                let key: Key = serde_json::from_str(&entry.value)?;
                ensure!(key.key_id == id && key_id(&key.key_sha256.0) == id, "it holds another key");
                ensure!(key.revoked.is_some() || entry.stamp != FINAL, "it is a revocation with no time");
                self.set_key(key);
            }
            None => {}
        }
        Ok(())
    }

    fn set_key(&mut self, key: Key) {
        if let Some(ids) = self.keys.get(&key.key_id).and_then(|old| self.key_ids.get_mut(&old.tenant)) {
            ids.remove(&key.key_id);
        }
        if key.revoked.is_none() {
            self.key_ids.entry(key.tenant.clone()).or_default().insert(key.key_id.clone());
        }
        self.keys.insert(key.key_id.clone(), key);
    }

    pub fn is_damaged(&self, subject: Subject) -> bool {
        !self.damaged.is_empty() && self.damaged.contains_key(&subject.name())
    }

    /// With those that are damaged, removed or revoked.
    pub fn subjects(&self) -> impl Iterator<Item = Subject<'_>> {
        let tenants = self.tenants.keys().map(|name| Subject::Tenant(name));
        let sound = tenants.chain(self.keys.keys().map(|id| Subject::Key(id)));
        let damaged = self.damaged.keys().filter_map(|name| Subject::of(name));
        sound.filter(|subject| !self.is_damaged(*subject)).chain(damaged)
    }

    pub fn tenant(&self, name: &str) -> Option<&Value> {
        self.tenants.get(name).filter(|table| !table.is_null())
    }

    pub fn was_removed(&self, name: &str) -> bool {
        self.tenants.get(name).is_some_and(Value::is_null)
    }

    pub fn key(&self, id: &str) -> Option<&Key> {
        self.keys.get(id)
    }

    /// Those that have not been revoked.
    pub fn keys_of(&self, tenant: &str) -> impl Iterator<Item = &Key> {
        self.key_ids.get(tenant).into_iter().flatten().map(|id| &self.keys[id])
    }
}

impl Key {
    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= Timestamp::now())
    }

    pub fn entry(&self, stamp: i64) -> Entry {
        let value = serde_json::to_string(self).expect("it has only plain fields");
        Entry { name: Subject::Key(&self.key_id).name(), stamp, value }
    }

    pub fn revocation(&self) -> Entry {
        Self { revoked: self.revoked.or(Some(Timestamp::now())), ..self.clone() }.entry(FINAL)
    }
}
