//! What an upgrade hands over that no file holds: balances, prefix maps, and what the router has learned.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Running;
use crate::config::ReplicaConfig;

/// The first byte. A release that reads another starts afresh, as after a restart.
const VERSION: u8 = 1;

#[derive(Deserialize, Serialize)]
struct Handover {
    shortfalls: BTreeMap<String, u64>,
    pools: BTreeMap<String, scheduler::review::Handover>,
    /// Of the tenants and keys that do not fit its file.
    #[serde(default)]
    misfits: BTreeSet<String>,
    /// By pool: its `replicas_file`, and the replicas that it has from there.
    #[serde(default)]
    listed: BTreeMap<String, (PathBuf, Vec<ReplicaConfig>)>,
}

impl Running {
    pub fn pack_handover(&self) -> Result<Vec<u8>> {
        let pools = self.fleet.pools().iter().map(|pool| (pool.name.to_string(), pool.hand_over())).collect();
        let mut bytes = vec![VERSION];
        let mut listed = BTreeMap::new();
        for (name, pool) in &self.config().pools {
            if let Some(file) = &pool.replicas_file {
                listed.insert(name.clone(), (file.clone(), pool.listed.clone()));
            }
        }
        let shortfalls = self.tenants.quotas.shortfalls();
        let handover = Handover { shortfalls, pools, misfits: self.tenants.misfit_ids(), listed };
        rmp_serde::encode::write_named(&mut bytes, &handover)?;
        Ok(bytes)
    }

    /// Gives the misfits that the old process had.
    pub async fn take_handover(&self, bytes: &[u8]) -> Result<BTreeSet<String>> {
        let (&version, rest) = bytes.split_first().context("it sent nothing")?;
        ensure!(version == VERSION, "it is of version {version}, and this release reads {VERSION}");
        let Handover { shortfalls, mut pools, misfits, listed } = rmp_serde::from_slice(rest)?;
        self.tenants.quotas.inherit(&shortfalls);
        self.fleet.inherit_listed(listed).await?;
        for pool in self.fleet.pools() {
            pools.remove(&*pool.name).into_iter().for_each(|handover| pool.inherit(handover));
        }
        Ok(misfits)
    }
}
