//! The tenants and keys that were made at run time, as their entries describe them.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shard::table::keys::key_id;

use super::entries::StateEntry;
use crate::config::{AllowanceConfig, Digest};

/// No later entry can outrank a revocation.
const FINAL: i64 = i64::MAX;

#[derive(Default)]
pub struct Registry {
    tenants: BTreeMap<String, StoredTenant>,
    keys: BTreeMap<String, Key>,
    /// The ids of each tenant's keys that have not been revoked.
    key_ids: KeyIndex,
    /// The same for the keys that each managing key has made.
    child_ids: KeyIndex,
    /// By their names, the entries that cannot be read, each with the cause.
    pub damaged: BTreeMap<String, String>,
}

#[derive(Default)]
struct KeyIndex(BTreeMap<String, BTreeSet<String>>);

enum StoredTenant {
    Table(Value),
    Removed,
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
    /// In place of its tenant's, if it is lower.
    pub tier: Option<String>,
    #[serde(default)]
    pub limits: AllowanceConfig,
    #[serde(default)]
    pub manage: bool,
    /// As the audit names them.
    pub created_by: Option<String>,
    /// The id of the managing key that made this one, and bounds it.
    pub parent: Option<String>,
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

    /// The name of the subject's entry, and of its quota and its meter too.
    pub fn name(self) -> String {
        match self {
            Self::Tenant(name) => format!("tenant:{name}"),
            Self::Key(id) => format!("key:{id}"),
        }
    }
}

impl Registry {
    /// Entries of other kinds are passed over.
    pub fn apply(&mut self, entry: &StateEntry) -> Result<()> {
        match Subject::of(&entry.name) {
            Some(Subject::Tenant(name)) => {
                let table: Option<serde_json::Map<_, _>> = serde_json::from_str(&entry.value)?;
                let tenant = match table {
                    Some(table) => StoredTenant::Table(Value::Object(table)),
                    None => StoredTenant::Removed,
                };
                self.tenants.insert(name.to_owned(), tenant);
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
        if let Some(old) = self.keys.get(&key.key_id) {
            self.key_ids.remove(&old.tenant, &old.key_id);
            if let Some(parent) = &old.parent {
                self.child_ids.remove(parent, &old.key_id);
            }
        }
        if key.revoked.is_none() {
            self.key_ids.insert(&key.tenant, &key.key_id);
            if let Some(parent) = &key.parent {
                self.child_ids.insert(parent, &key.key_id);
            }
        }
        self.keys.insert(key.key_id.clone(), key);
    }

    pub fn is_damaged(&self, subject: Subject) -> bool {
        !self.damaged.is_empty() && self.damaged.contains_key(&subject.name())
    }

    /// Every tenant and key, even those that are damaged, removed or revoked.
    pub fn subjects(&self) -> impl Iterator<Item = Subject<'_>> {
        let tenants = self.tenants.keys().map(|name| Subject::Tenant(name));
        let keys = self.keys.keys().map(|id| Subject::Key(id));
        let sound = tenants.chain(keys).filter(|subject| !self.is_damaged(*subject));
        let damaged = self.damaged.keys().filter_map(|name| Subject::of(name));
        sound.chain(damaged)
    }

    pub fn tenant_count(&self) -> usize {
        let is_tenant = |subject: &Subject| matches!(subject, Subject::Tenant(name) if !self.was_removed(name));
        self.subjects().filter(is_tenant).count()
    }

    pub fn tenant(&self, name: &str) -> Option<&Value> {
        match self.tenants.get(name)? {
            StoredTenant::Table(table) => Some(table),
            StoredTenant::Removed => None,
        }
    }

    pub fn was_removed(&self, name: &str) -> bool {
        matches!(self.tenants.get(name), Some(StoredTenant::Removed))
    }

    pub fn key(&self, id: &str) -> Option<&Key> {
        self.keys.get(id)
    }

    /// The tenant's keys that have not been revoked.
    pub fn keys_of(&self, tenant: &str) -> impl Iterator<Item = &Key> {
        self.key_ids.ids(tenant).map(|id| &self.keys[id])
    }

    /// The keys that a managing key has made, and that have not been revoked.
    pub fn keys_made_by(&self, id: &str) -> impl Iterator<Item = &Key> {
        self.child_ids.ids(id).map(|id| &self.keys[id])
    }

    /// The key that made this one, unless it has been revoked.
    pub fn parent_of(&self, key: &Key) -> Option<&Key> {
        self.key(key.parent.as_deref()?).filter(|parent| parent.revoked.is_none())
    }

    /// Another gateway may have made a key while its parent was being revoked.
    pub fn has_lost_parent(&self, key: &Key) -> bool {
        key.parent.is_some() && self.parent_of(key).is_none()
    }

    /// The key's own expiry, or its parent's if that is sooner.
    pub fn expiry_of(&self, key: &Key) -> Option<Timestamp> {
        let of_parent = self.parent_of(key).and_then(|parent| parent.expires);
        key.expires.into_iter().chain(of_parent).min()
    }
}

impl KeyIndex {
    fn insert(&mut self, owner: &str, id: &str) {
        self.0.entry(owner.to_owned()).or_default().insert(id.to_owned());
    }

    fn remove(&mut self, owner: &str, id: &str) {
        let Some(ids) = self.0.get_mut(owner) else { return };
        ids.remove(id);
        if ids.is_empty() {
            self.0.remove(owner);
        }
    }

    fn ids(&self, owner: &str) -> impl Iterator<Item = &String> {
        self.0.get(owner).into_iter().flatten()
    }
}

impl Key {
    /// One that is made now, and has no terms.
    pub fn new(key_sha256: Digest, tenant: &str) -> Self {
        let now = Timestamp::now();
        Self {
            key_id: key_id(&key_sha256.0),
            key_sha256,
            tenant: tenant.to_owned(),
            label: None,
            created: Timestamp::from_second(now.as_second()).unwrap_or(now),
            expires: None,
            revoked: None,
            tier: None,
            limits: AllowanceConfig::default(),
            manage: false,
            created_by: None,
            parent: None,
        }
    }

    pub fn has_expired(&self) -> bool {
        self.expires.is_some_and(|time| time <= Timestamp::now())
    }

    pub fn entry(&self, stamp: i64) -> StateEntry {
        let value = serde_json::to_string(self).expect("a key has only plain fields");
        StateEntry { name: Subject::Key(&self.key_id).name(), stamp, value }
    }

    pub fn revocation(&self) -> StateEntry {
        let time = self.revoked.unwrap_or_else(Timestamp::now);
        let revoked = Self { revoked: Some(time), ..self.clone() };
        revoked.entry(FINAL)
    }
}
