//! The state's entries and the file's tenants, turned into what shards look up, one tenant or key at a time.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use anyhow::Result;
use ring::hmac;
use scheduler::request::TenantId;
use shard::api::service_tier::FLEX;
use shard::limits::allowance::Allowance;
use shard::table::keys::{Keys, key_id};
use shard::table::last_use::{KeyUse, KeyUses, LastUse};
use shard::table::tenant::{Caller, Tariff, Tenant, TenantState};
use shard::table::tier::NamedTier;
use shard::wire::digest::{hex, sha256};

use super::audit::Audit;
use super::entries::{Entries, EntryOrigin, StateEntry};
use super::fit::{ConfigFile, Misfits};
use super::last_use;
use super::quota::{Quotas, Removal};
use super::registry::{Key, Registry, Subject};
use super::spend::Spend;
use crate::config::{AllowanceConfig, Config, Secret, TenantConfig};

/// Whoever calls a gateway that has no tenants.
const ANONYMOUS: &str = "anonymous";

pub struct Roster {
    pub file: ConfigFile,
    pub entries: Entries,
    pub registry: Registry,
    pub spend: Spend,
    pub audit: Audit,
    uses: Arc<KeyUses>,
    quotas: Arc<Quotas>,
    tariff: Option<Arc<dyn Tariff>>,
    pub served: BTreeMap<String, Arc<Tenant>>,
    /// The tenants that are not served, each with the cause.
    pub shut_out: BTreeMap<String, String>,
    pub misfits: Misfits,
    pub keys: Keys,
    pub has_had_tenants: bool,
}

impl Roster {
    pub fn new(config: Arc<Config>, spend: Spend, quotas: Arc<Quotas>, has_had_tenants: bool) -> Self {
        let mut roster = Self {
            file: ConfigFile::new(Arc::default()),
            entries: Entries::default(),
            registry: Registry::default(),
            spend,
            audit: Audit::default(),
            uses: Arc::default(),
            quotas,
            tariff: None,
            served: BTreeMap::new(),
            shut_out: BTreeMap::new(),
            misfits: Misfits::new(),
            keys: Keys::default(),
            has_had_tenants,
        };
        roster.set_config(config);
        roster
    }

    /// Balances, slots and counters carry over.
    pub fn set_config(&mut self, config: Arc<Config>) {
        let prices = &config.usage.prices;
        self.tariff = if prices.is_empty() { None } else { Some(Arc::new(prices.clone())) };
        let old_file = std::mem::replace(&mut self.file, ConfigFile::new(Arc::clone(&config)));
        for digest in old_file.owners.keys() {
            self.keys.set(*digest, None);
        }
        for name in old_file.config.tenants.keys().chain(config.tenants.keys()) {
            self.set_tenant(name);
        }
        for (digest, owner) in &self.file.owners {
            let caller = self.plain_caller(&self.served[owner], &key_id(digest));
            self.keys.set(*digest, Some(caller));
        }
        // After the file's keys, since a key's entry in the state overrules its line there.
        let entry_names = Vec::from_iter(self.registry.subjects().map(Subject::name));
        for name in entry_names {
            self.refresh(&name);
        }
        self.set_anonymous();
    }

    /// An entry that cannot be read is kept as damaged, and shuts out only whoever it is about.
    pub fn apply(&mut self, entry: StateEntry, origin: EntryOrigin) -> Result<()> {
        if let Some(Subject::Key(id)) = Subject::of(&entry.name)
            && let Some(old) = self.registry.key(id)
        {
            self.keys.set(old.key_sha256.0, None);
        }
        let outcome =
            self.registry.apply(&entry).and_then(|()| self.spend.apply(&entry)).and_then(|()| self.audit.apply(&entry));
        match &outcome {
            Ok(()) => self.registry.damaged.remove(&entry.name),
            Err(error) => self.registry.damaged.insert(entry.name.clone(), error.to_string()),
        };
        self.refresh(&entry.name);
        if self.keys.anonymous.is_some() != self.is_open() {
            self.set_anonymous();
        }
        self.entries.insert(entry, origin, outcome.is_err());
        outcome
    }

    /// Makes entries of the uses of keys that the shards have reported.
    pub fn note_uses(&mut self) {
        while let Some(KeyUse { key_id, unix_seconds }) = self.uses.pop() {
            last_use::note(&key_id, unix_seconds, &mut self.entries);
        }
    }

    /// The ids of the tenant's keys in the file, except those that an entry of the state overrules.
    pub fn file_key_ids(&self, tenant: &str) -> impl Iterator<Item = String> {
        let digests = self.file.config.tenants.get(tenant).into_iter().flat_map(|own| &own.key_sha256);
        digests.filter_map(|digest| {
            let id = key_id(&digest.0);
            let is_in_state = self.registry.key(&id).is_some_and(|key| key.key_sha256 == *digest);
            let is_overruled = is_in_state || self.registry.is_damaged(Subject::Key(&id));
            (!is_overruled).then_some(id)
        })
    }

    fn refresh(&mut self, entry_name: &str) {
        match Subject::of(entry_name) {
            // The file's own tenant of that name stays as it is.
            Some(Subject::Tenant(name)) if self.file.config.tenants.contains_key(name) => {}
            Some(Subject::Tenant(name)) => self.set_tenant(name),
            Some(Subject::Key(id)) => {
                self.set_key(id);
                let child_ids = Vec::from_iter(self.registry.keys_made_by(id).map(|key| key.key_id.clone()));
                for child_id in child_ids {
                    self.set_key(&child_id);
                }
            }
            None => {}
        }
    }

    fn set_tenant(&mut self, name: &str) {
        let state = self.served.remove(name).map(|known| Arc::clone(&known.state)).unwrap_or_default();
        self.shut_out.remove(name);
        match self.file.settings(name, &self.registry) {
            Some(Ok(settings)) => {
                let tenant = self.build_tenant(name, &settings, state, false);
                self.keys.set_tenant(name, Some(Ok(Arc::clone(&tenant))));
                self.served.insert(name.to_owned(), tenant);
            }
            Some(Err(mistake)) => {
                self.keys.set_tenant(name, Some(Err(mistake.message.as_str().into())));
                self.shut_out.insert(name.to_owned(), mistake.message);
            }
            None => self.keys.set_tenant(name, None),
        }
        self.release_unless_served(name);
        self.has_had_tenants = true;
        self.keys.has_several_tenants = self.served.len() > 1;
        self.note_misfit(Subject::Tenant(name));
        let key_ids = Vec::from_iter(self.registry.keys_of(name).map(|key| key.key_id.clone()));
        for id in key_ids {
            self.set_key(&id);
        }
    }

    fn set_key(&mut self, id: &str) {
        self.note_misfit(Subject::Key(id));
        let cause = self.why_blocked(id);
        self.keys.block(id, cause);
        let Some(key) = self.registry.key(id).cloned() else { return };
        let caller = self.build_caller(&key);
        if key.revoked.is_some() {
            self.keys.note_revoked(key.key_sha256.0, &key.tenant);
            self.release(Subject::Key(id), Removal::Final);
        } else if caller.as_ref().is_none_or(|caller| caller.allowance.is_none()) {
            self.release(Subject::Key(id), Removal::Reversible);
        }
        self.keys.set(key.key_sha256.0, caller);
    }

    /// The key's holder is told the cause, so it names no other tenant.
    fn why_blocked(&self, id: &str) -> Option<String> {
        if self.registry.is_damaged(Subject::Key(id)) {
            return Some("its entry in the state is damaged".to_owned());
        }
        let key = self.registry.key(id)?;
        if key.revoked.is_some() {
            return None;
        }
        match self.file.owners.get(&key.key_sha256.0) {
            Some(owner) if *owner != key.tenant => Some("it is listed for two tenants".to_owned()),
            _ => self.shut_out.get(&key.tenant).cloned(),
        }
    }

    fn note_misfit(&mut self, subject: Subject) {
        let name = subject.name();
        let known = self.misfits.remove(&name);
        let Some(misfit) = self.file.misfit(subject, &self.registry) else { return };
        if known.is_none_or(|known| known.mistake.key != misfit.mistake.key) {
            tracing::error!("{}", misfit.describe(&name, "is"));
        }
        self.misfits.insert(name, misfit);
    }

    fn is_open(&self) -> bool {
        let has_tenants = !self.served.is_empty() || !self.shut_out.is_empty();
        !has_tenants && self.file.config.is_open(self.has_had_tenants)
    }

    fn set_anonymous(&mut self) {
        let state = self.keys.anonymous.take().map(|known| Arc::clone(&known.tenant.state)).unwrap_or_default();
        if self.is_open() {
            let anyone = self.build_tenant(ANONYMOUS, &TenantConfig::default(), state, true);
            self.keys.anonymous = Some(Caller::new(&anyone, None));
        } else {
            self.release_unless_served(ANONYMOUS);
        }
    }

    fn build_tenant(
        &mut self,
        name: &str,
        own: &TenantConfig,
        state: Arc<TenantState>,
        is_anonymous: bool,
    ) -> Arc<Tenant> {
        let config = Arc::clone(&self.file.config);
        Arc::new(Tenant {
            name: name.into(),
            id: tenant_id(name),
            tier: config.tier_of(own).map(|(name, _)| self.file.tier(name)),
            flex: self.file.tier(FLEX),
            pools: own.pools.as_ref().map(|pools| pools.iter().cloned().collect()),
            salt: salt(config.server.cache_secret.as_ref(), name),
            shares_cache: !config.isolate_cache(own).unwrap_or(!is_anonymous),
            is_anonymous,
            is_paused: own.paused,
            allowance: self.build_allowance(Subject::Tenant(name), config.limits_of(own)),
            tariff: self.tariff.clone(),
            state,
        })
    }

    fn build_caller(&mut self, key: &Key) -> Option<Caller> {
        if key.revoked.is_some() || self.registry.has_lost_parent(key) {
            return None;
        }
        let mut caller = self.plain_caller(self.served.get(&key.tenant)?, &key.key_id);
        caller.expires = self.registry.expiry_of(key).and_then(|time| SystemTime::try_from(time).ok());
        if let Some(tier) = self.lowered_tier(key) {
            caller.tier = Some(tier);
        }
        caller.manages = key.manage;
        caller.allowance = self.allowance_of(key);
        if let Some(parent) = self.registry.parent_of(key).cloned() {
            caller.parent_allowance = self.allowance_of(&parent);
        }
        Some(caller)
    }

    /// The lower of the key's tier and its parent's, if that is below its tenant's. Any of the three may have changed
    /// since the key was made.
    pub fn lowered_tier(&self, key: &Key) -> Option<Arc<NamedTier>> {
        let of_tenant = self.served.get(&key.tenant).and_then(|tenant| tenant.tier.as_ref());
        let ceiling = of_tenant.map(|tier| tier.rules).unwrap_or_default().priority;
        let names = self.registry.parent_of(key).into_iter().chain([key]).filter_map(|key| key.tier.as_deref());
        let lower = names.map(|name| self.file.tier(name)).filter(|tier| tier.rules.priority < ceiling);
        lower.min_by_key(|tier| tier.rules.priority)
    }

    /// For a key with no terms of its own.
    fn plain_caller(&self, tenant: &Arc<Tenant>, id: &str) -> Caller {
        let id = Arc::<str>::from(id);
        let mut caller = Caller::new(tenant, Some(Arc::clone(&id)));
        if self.file.config.server.state.is_some() {
            caller.last_use = Some(Arc::new(LastUse::new(id, Arc::clone(&self.uses))));
        }
        caller
    }

    fn allowance_of(&mut self, key: &Key) -> Option<Arc<Allowance>> {
        if key.limits == AllowanceConfig::default() {
            return None;
        }
        Some(Arc::new(self.build_allowance(Subject::Key(&key.key_id), key.limits)))
    }

    fn build_allowance(&mut self, subject: Subject, limits: AllowanceConfig) -> Allowance {
        let name = subject.name();
        Allowance {
            is_of_key: matches!(subject, Subject::Key(_)),
            quota: self.quotas.named(&name, limits.contract()),
            budget: limits.budget,
            meter: self.spend.meter(&name, limits.budget, &self.entries),
        }
    }

    fn release_unless_served(&mut self, tenant: &str) {
        if !self.served.contains_key(tenant) {
            self.release(Subject::Tenant(tenant), Removal::Reversible);
        }
    }

    /// Has the subject's quota and meter freed once its last request has ended.
    fn release(&mut self, subject: Subject, removal: Removal) {
        let name = subject.name();
        self.quotas.release(&name, removal);
        self.spend.release(&name);
    }
}

fn tenant_id(name: &str) -> TenantId {
    let digest = sha256(name.as_bytes());
    TenantId(u64::from_le_bytes(*digest.first_chunk().expect("a digest has 32 bytes")))
}

/// A salt follows from the tenant's name and not from a key, so that rotating keys loses no cache.
fn salt(secret: Option<&Secret>, tenant: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.map_or("", Secret::expose).as_bytes());
    hex(hmac::sign(&key, tenant.as_bytes()).as_ref())
}
