//! Says what is wrong with a state: the entries that are damaged, and those that do not fit the file.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail};

use super::audit::Audit;
use super::database::{self, StateContents};
use super::fit::{ConfigFile, Misfits};
use super::registry::Registry;
use super::spend::Spend;
use crate::config::Config;

/// What a gateway with this file would find in its state: how many tenants, and what is wrong.
pub fn inspect(config: &Config, folder: &Path) -> Result<(usize, Vec<String>)> {
    let path = database::file_in(folder);
    let mut registry = Registry::default();
    let mut spend = Spend::new(None);
    let mut audit = Audit::default();
    for entry in StateContents::read(&path)?.entries {
        if let Err(error) = registry.apply(&entry).and_then(|()| spend.apply(&entry)).and_then(|()| audit.apply(&entry))
        {
            registry.damaged.insert(entry.name, error.to_string());
        }
    }
    let misfits = ConfigFile::new(Arc::new(config.clone())).misfits(&registry);
    let faults = describe_faults(&registry, &misfits, &path).collect();
    Ok((registry.tenant_count(), faults))
}

/// Fails if any of the `misfits` is not among the `known` ids.
pub fn refuse_new(misfits: &Misfits, known: &BTreeSet<String>) -> Result<()> {
    for (name, misfit) in misfits {
        if !known.contains(&misfit.id(name)) {
            bail!(misfit.describe(name, "would be"));
        }
    }
    Ok(())
}

pub fn describe_faults(registry: &Registry, misfits: &Misfits, path: &Path) -> impl Iterator<Item = String> {
    let damage = registry.damaged.iter().map(move |(name, cause)| describe_damage(name, cause, path));
    let misfits = misfits.iter().map(|(name, misfit)| misfit.describe(name, "is"));
    damage.chain(misfits)
}

pub fn describe_damage(entry_name: &str, cause: &str, path: &Path) -> String {
    format!("the entry `{entry_name}` in {} is damaged, or of a later release: {cause}", path.display())
}
