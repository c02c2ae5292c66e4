//! Every tenant's quota.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use scheduler::quota::Contract;
use serde::{Deserialize, Serialize};
use shard::quota::Quota;

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct QuotaConfig {}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct RedisStatus {
    pub is_degraded: bool,
    pub gateways: u64,
    pub errors: u64,
}

pub struct Quotas {
    tenants: Mutex<HashMap<String, Arc<Quota>>>,
}

impl Quotas {
    pub fn start(_config: &QuotaConfig) -> Result<Self> {
        Ok(Self { tenants: Mutex::default() })
    }

    /// The same quota for a name across reloads, under its latest contract.
    pub fn for_tenant(&self, name: &str, contract: Contract) -> Arc<Quota> {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        let quota = tenants.entry(name.to_owned()).or_insert_with(|| Arc::new(Quota::in_process(contract)));
        quota.amend(contract);
        quota.clone()
    }

    pub fn status(&self) -> Option<RedisStatus> {
        None
    }

    pub async fn flush(&self) {}
}
