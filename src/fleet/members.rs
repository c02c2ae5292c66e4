//! Which replicas a pool has: those that it lists, and the addresses behind its DNS names.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;

use super::FleetSettings;
use super::probe::{Access, Prober};
use super::replica::ReplicaSpec;
use crate::config::{PoolConfig, ReplicaConfig, ReplicaUrl};

/// One name's addresses beyond these are left out.
const MAX_ADDRESSES: usize = 1024;

pub type Addresses = BTreeMap<ReplicaUrl, BTreeSet<IpAddr>>;

/// A name that cannot be looked up keeps the addresses that it had: DNS fails more often than a whole pool does.
pub async fn look_up(settings: FleetSettings<'_>, known: &Addresses) -> Addresses {
    let names = settings.pools.values().flat_map(PoolConfig::members).filter(|replica| replica.all_addresses);
    let look_up = async |ReplicaConfig { url, .. }: &ReplicaConfig| {
        let addresses = match addresses_of(url, settings.poller.timeout.0).await {
            Ok(addresses) => addresses,
            Err(error) => {
                tracing::warn!(name = url.host(), %error, "cannot look up a pool's replicas");
                known.get(url).cloned().unwrap_or_default()
            }
        };
        (url.clone(), addresses)
    };
    join_all(names.map(look_up)).await.into_iter().collect()
}

async fn addresses_of(url: &ReplicaUrl, timeout: Duration) -> io::Result<BTreeSet<IpAddr>> {
    let addresses = tokio::time::timeout(timeout, tokio::net::lookup_host((url.host(), url.port()))).await??;
    Ok(addresses.take(MAX_ADDRESSES).map(|address| address.ip()).collect())
}

pub fn specs(
    settings: FleetSettings<'_>,
    pool: &PoolConfig,
    access: &Access,
    addresses: &Addresses,
) -> Result<Vec<ReplicaSpec>> {
    let adapters: Arc<[_]> = pool.adapter_sources().into();
    let mut specs = Vec::new();
    for replica in pool.members() {
        let ips = match addresses.get(&replica.url) {
            Some(ips) => ips.iter().copied().map(Some).collect(),
            None => vec![None],
        };
        let is_local = match (settings.zone, &replica.zone) {
            (Some(ours), Some(theirs)) => ours.trim().eq_ignore_ascii_case(theirs.trim()),
            _ => false,
        };
        for ip in ips {
            specs.push(ReplicaSpec {
                config: pool.filled(replica),
                ip,
                model: pool.model.clone(),
                adapters: Arc::clone(&adapters),
                adapter_slots: pool.adapter_slots.map(Into::into),
                follows_kv_events: pool.kv_events.unwrap_or(true),
                is_local,
                access: access.clone(),
                prober: Prober::new(&replica.url, ip, access, settings.poller.timeout.0)?,
            });
        }
    }
    Ok(specs)
}
