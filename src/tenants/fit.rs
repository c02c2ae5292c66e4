//! Whether the tenants and keys of the state fit a configuration file. `serve`, `reload`, `upgrade` and `check` all ask here.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use shard::wire::digest::KeyDigest;

use super::registry::{Key, Registry, Subject};
use crate::config::{Config, Digest, Mistake, TenantConfig, from_json};

pub struct File {
    pub config: Arc<Config>,
    /// The tenant of each key that it lists.
    pub owners: HashMap<KeyDigest, String>,
}

/// How a tenant or a key of the state does not fit the file.
pub struct Misfit {
    /// False if it loses only a pool.
    pub is_shut_out: bool,
    pub mistake: Mistake,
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
        let extent = if self.is_shut_out { "" } else { " of a pool" };
        format!("{who} {verb} shut out{extent}: {}", self.mistake)
    }

    /// The same for as long as the same setting is at fault, in any release.
    pub fn id(&self, entry_name: &str) -> String {
        format!("{entry_name} {}", self.mistake.key)
    }
}

impl File {
    pub fn new(config: Arc<Config>) -> Self {
        let mut owners = HashMap::new();
        for (name, tenant) in &config.tenants {
            owners.extend(tenant.key_sha256.iter().map(|Digest(digest)| (*digest, name.clone())));
        }
        Self { config, owners }
    }

    /// `None` if there is no such tenant, and an error if its limits cannot be known. The file overrules the state.
    pub fn settings(&self, name: &str, registry: &Registry) -> Option<Result<TenantConfig, Mistake>> {
        if let Some(own) = self.config.tenants.get(name) {
            return Some(Ok(own.clone()));
        }
        if registry.is_damaged(Subject::Tenant(name)) {
            return Some(Err(Mistake::new("state", "the tenant's entry in the state is damaged")));
        }
        let settings = from_json(registry.tenant(name)?);
        Some(settings.and_then(|own| self.config.check_tier_and_limits(&own).map(|()| own)))
    }

    /// Damage is no fault of the file's, and is reported by itself.
    pub fn misfit(&self, subject: Subject, registry: &Registry) -> Option<Misfit> {
        match subject {
            _ if registry.is_damaged(subject) => None,
            Subject::Tenant(name) => match self.settings(name, registry)? {
                Err(mistake) => Some(Misfit { is_shut_out: true, mistake }),
                Ok(own) => Some(Misfit { is_shut_out: false, mistake: self.config.check_tenant(name, &own).err()? }),
            },
            Subject::Key(id) => self.misfit_of_key(registry.key(id)?, registry),
        }
    }

    fn misfit_of_key(&self, key: &Key, registry: &Registry) -> Option<Misfit> {
        let conflict = match self.owners.get(&key.key_sha256.0) {
            Some(owner) if key.revoked.is_some() => {
                Some(format!("it has been revoked; take it out of [tenants.{owner}]"))
            }
            Some(owner) if *owner != key.tenant => {
                Some(format!("it belongs to the tenant `{}`; take it out of [tenants.{owner}]", key.tenant))
            }
            _ => None,
        };
        if let Some(conflict) = conflict {
            return Some(Misfit { is_shut_out: true, mistake: Mistake::new("key_sha256", conflict) });
        }
        if key.limits.budget.is_none() || key.revoked.is_some() || key.has_expired() {
            return None;
        }
        let settings = self.settings(&key.tenant, registry)?.ok()?;
        Some(Misfit {
            is_shut_out: false,
            mistake: self.config.check_limits(&key.tenant, &settings, key.limits).err()?,
        })
    }

    pub fn misfits(&self, registry: &Registry) -> Misfits {
        registry.subjects().filter_map(|subject| Some((subject.name(), self.misfit(subject, registry)?))).collect()
    }
}
