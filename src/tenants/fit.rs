//! Whether the tenants and keys of the state fit a configuration file. `serve`, `reload`, `upgrade` and `check` all ask here.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use serde_json::Value;
use shard::api::service_tier::FLEX;
use shard::table::tier::NamedTier;
use shard::wire::digest::KeyDigest;

use super::registry::{Key, Registry, Subject};
use crate::config::{Config, Digest, Mistake, TenantConfig, from_json};

pub struct ConfigFile {
    pub config: Arc<Config>,
    /// The tenant of each key that the file lists.
    pub owners: HashMap<KeyDigest, String>,
    tiers: HashMap<String, Arc<NamedTier>>,
}

/// How a tenant or a key of the state does not fit the file.
pub struct Misfit {
    loss: AccessLoss,
    pub mistake: Mistake,
}

enum AccessLoss {
    Everything,
    OnePool,
}

/// By the names of their entries.
pub type Misfits = BTreeMap<String, Misfit>;

impl Misfit {
    /// `verb` is "is" or "would be".
    pub fn describe(&self, entry_name: &str, verb: &str) -> String {
        let who = match Subject::of(entry_name) {
            Some(Subject::Tenant(name)) => format!("the tenant `{name}`, which was set at run time,"),
            Some(Subject::Key(id)) => format!("the key {id}"),
            None => entry_name.to_owned(),
        };
        let extent = match self.loss {
            AccessLoss::Everything => "",
            AccessLoss::OnePool => " of a pool",
        };
        format!("{who} {verb} shut out{extent}: {}", self.mistake)
    }

    /// An id stays the same for as long as the same setting is at fault, in any release.
    pub fn id(&self, entry_name: &str) -> String {
        format!("{entry_name} {}", self.mistake.key)
    }
}

impl ConfigFile {
    pub fn new(config: Arc<Config>) -> Self {
        let mut owners = HashMap::new();
        for (name, tenant) in &config.tenants {
            for Digest(digest) in &tenant.key_sha256 {
                owners.insert(*digest, name.clone());
            }
        }
        let mut tiers = HashMap::new();
        for name in config.tiers.keys().map(String::as_str).chain([FLEX]) {
            tiers.extend(config.named_tier(name).map(|tier| (name.to_owned(), Arc::new(tier))));
        }
        Self { config, owners, tiers }
    }

    /// The lowest tier stands in for one that is gone, since any other might be a promotion.
    pub fn tier(&self, name: &str) -> Arc<NamedTier> {
        Arc::clone(self.tiers.get(name).unwrap_or(&self.tiers[FLEX]))
    }

    /// `None` if there is no such tenant, and an error if its limits cannot be known. The file overrules the state.
    pub fn settings(&self, name: &str, registry: &Registry) -> Option<Result<TenantConfig, Mistake>> {
        if let Some(own) = self.config.tenants.get(name) {
            return Some(Ok(own.clone()));
        }
        if registry.is_damaged(Subject::Tenant(name)) {
            return Some(Err(Mistake::new("state", "the tenant's entry in the state is damaged")));
        }
        let table = registry.tenant(name)?;
        Some(self.read_settings(table))
    }

    fn read_settings(&self, table: &Value) -> Result<TenantConfig, Mistake> {
        let settings = from_json(table)?;
        self.config.check_tier_and_limits(&settings)?;
        Ok(settings)
    }

    /// Damage is no fault of the file's, and is reported by itself.
    pub fn misfit(&self, subject: Subject, registry: &Registry) -> Option<Misfit> {
        if registry.is_damaged(subject) {
            return None;
        }
        match subject {
            Subject::Tenant(name) => self.misfit_of_tenant(name, registry),
            Subject::Key(id) => self.misfit_of_key(registry.key(id)?, registry),
        }
    }

    fn misfit_of_tenant(&self, name: &str, registry: &Registry) -> Option<Misfit> {
        let settings = match self.settings(name, registry)? {
            Ok(settings) => settings,
            Err(mistake) => return Some(Misfit { loss: AccessLoss::Everything, mistake }),
        };
        let mistake = self.config.check_tenant(name, &settings).err()?;
        Some(Misfit { loss: AccessLoss::OnePool, mistake })
    }

    fn misfit_of_key(&self, key: &Key, registry: &Registry) -> Option<Misfit> {
        if let Some(conflict) = self.conflict_over(key) {
            return Some(Misfit { loss: AccessLoss::Everything, mistake: Mistake::new("key_sha256", conflict) });
        }
        let is_usable = key.revoked.is_none() && !key.has_expired();
        if !is_usable || key.limits.budget.is_none() {
            return None;
        }
        let settings = self.settings(&key.tenant, registry)?.ok()?;
        let mistake = self.config.check_limits(&key.tenant, &settings, key.limits).err()?;
        Some(Misfit { loss: AccessLoss::OnePool, mistake })
    }

    /// Why the file must not list this key of the state, if it does.
    fn conflict_over(&self, key: &Key) -> Option<String> {
        let owner = self.owners.get(&key.key_sha256.0)?;
        if key.revoked.is_some() {
            Some(format!("it has been revoked; take it out of [tenants.{owner}]"))
        } else if *owner != key.tenant {
            Some(format!("it belongs to the tenant `{}`; take it out of [tenants.{owner}]", key.tenant))
        } else {
            None
        }
    }

    pub fn misfits(&self, registry: &Registry) -> Misfits {
        let mut misfits = Misfits::new();
        for subject in registry.subjects() {
            if let Some(misfit) = self.misfit(subject, registry) {
                misfits.insert(subject.name(), misfit);
            }
        }
        misfits
    }
}
