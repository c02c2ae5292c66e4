//! What an upgrade hands over that no file holds.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::Running;
use crate::config::ReplicaConfig;
use crate::sign_in::KeptKeys;

/// The first byte of the late part. A release that reads another starts afresh, as after a restart.
const VERSION: u8 = 1;

/// What the new process needs before it opens anything. Without this part, it does not start.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct EarlyHandover {
    pub drained: BTreeSet<String>,
    /// Such a gateway stays closed, although its file may have no tenant.
    pub had_tenants: bool,
    #[serde(default)]
    pub sign_in_keys: Option<KeptKeys>,
}

/// Balances, prefix maps and what the router has learned. They age quickly, so the new process asks for them last.
#[derive(Deserialize, Serialize)]
struct LateHandover {
    shortfalls: BTreeMap<String, u64>,
    pools: BTreeMap<String, scheduler::review::Handover>,
    /// The ids of the tenants and keys that do not fit the old process's file.
    #[serde(default)]
    misfits: BTreeSet<String>,
    /// By pool: its `replicas_file`, and the replicas that it has from there.
    #[serde(default)]
    listed: BTreeMap<String, (PathBuf, Vec<ReplicaConfig>)>,
}

impl Running {
    pub fn early_handover(&self) -> EarlyHandover {
        let sign_in_keys = self.sign_in().map(|sign_in| sign_in.kept_keys());
        EarlyHandover { drained: self.fleet.drained(), had_tenants: self.tenants.has_had_tenants(), sign_in_keys }
    }

    pub fn pack_late_handover(&self) -> Result<Vec<u8>> {
        let pools = self.fleet.pools().iter().map(|pool| (pool.name.to_string(), pool.hand_over())).collect();
        let mut listed = BTreeMap::new();
        for (name, pool) in &self.config().pools {
            if let Some(file) = &pool.replicas_file {
                listed.insert(name.clone(), (file.clone(), pool.listed.clone()));
            }
        }
        let shortfalls = self.tenants.quotas.shortfalls();
        let handover = LateHandover { shortfalls, pools, misfits: self.tenants.misfit_ids(), listed };
        let mut bytes = vec![VERSION];
        rmp_serde::encode::write_named(&mut bytes, &handover)?;
        Ok(bytes)
    }

    /// Gives the misfits that the old process had.
    pub async fn take_late_handover(&self, bytes: &[u8]) -> Result<BTreeSet<String>> {
        let (&version, rest) = bytes.split_first().context("it sent nothing")?;
        ensure!(version == VERSION, "it is of version {version}, and this release reads {VERSION}");
        let LateHandover { shortfalls, mut pools, misfits, listed } = rmp_serde::from_slice(rest)?;
        self.tenants.quotas.inherit(&shortfalls);
        for (pool, (file, replicas)) in listed {
            self.add_listed(&pool, &file, replicas).await?;
        }
        for pool in self.fleet.pools() {
            if let Some(handover) = pools.remove(&*pool.name) {
                pool.take_over(handover);
            }
        }
        Ok(misfits)
    }
}
