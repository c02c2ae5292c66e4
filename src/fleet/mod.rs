//! Watches the replicas of every pool, and keeps each pool's snapshot of them up to date.

mod adapters;
mod drains;
mod engine;
pub mod gossip;
mod handle;
pub mod hub;
pub mod identity;
pub mod kv_events;
pub mod members;
mod poll;
mod pool;
pub mod probe;
mod queue;
mod replica;
pub mod scrape;
mod subscription;
mod tokenizer;
pub mod tokenizer_source;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use futures_util::future::join_all;

pub use self::drains::DrainError;
pub use self::engine::{EngineState, cache_size};
use self::handle::ReplicaHandle;
use self::members::Addresses;
pub use self::pool::{PoolState, TokenizerState};
use self::probe::Access;
use self::replica::ReplicaSpec;
pub use self::replica::ReplicaState;
use crate::config::{Config, PollerConfig, PoolConfig};
use crate::process::Task;

/// The part of the configuration that the fleet goes by.
#[derive(Clone, Copy)]
pub struct FleetSettings<'a> {
    pub pools: &'a BTreeMap<String, PoolConfig>,
    pub poller: PollerConfig,
    /// The gateway's own.
    pub zone: Option<&'a str>,
}

impl<'a> FleetSettings<'a> {
    pub fn of(config: &'a Config) -> Self {
        Self { pools: &config.pools, poller: config.poller, zone: config.server.zone.as_deref() }
    }
}

pub struct Fleet {
    /// Called when a pool has found its tokenizer, or given up on it.
    on_tokenizer: Arc<dyn Fn() + Send + Sync>,
    /// Locked only on the poller core, never across an await, and before any pool.
    inner: Mutex<FleetInner>,
}

#[derive(Default)]
struct FleetInner {
    pools: BTreeMap<String, Arc<PoolState>>,
    /// Pools that a reload removed, which serve on for the requests that had already chosen them.
    retired: Vec<Arc<PoolState>>,
    addresses: Addresses,
    /// See [`drains`].
    drained: BTreeSet<String>,
}

/// A pool, and the replicas that it is to have.
struct Membership {
    pool: Arc<PoolState>,
    specs: Vec<ReplicaSpec>,
    access: Access,
}

impl Fleet {
    /// The `drained` replicas are known before the pools are, so that none of them ever gets a request.
    pub fn new(drained: BTreeSet<String>, on_tokenizer: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self { on_tokenizer, inner: Mutex::new(FleetInner { drained, ..FleetInner::default() }) }
    }

    fn lock(&self) -> MutexGuard<'_, FleetInner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    pub fn pools(&self) -> Vec<Arc<PoolState>> {
        self.lock().pools.values().cloned().collect()
    }

    fn pool(&self, name: &str) -> Option<Arc<PoolState>> {
        self.lock().pools.get(name).cloned()
    }

    /// By the name of each pool that cannot keep the one that it has. A tokenizer that a pool names must load.
    pub async fn new_tokenizers(&self, settings: FleetSettings<'_>) -> Result<BTreeMap<String, TokenizerState>> {
        let mut tokenizers = BTreeMap::new();
        for (name, pool) in settings.pools {
            if self.pool(name).is_some_and(|known| tokenizer::is_same(&known.lock().config, pool)) {
                continue;
            }
            let tokenizer = tokenizer::load_named(pool).await.with_context(|| format!("[pools.{name}]"))?;
            tokenizers.insert(name.clone(), tokenizer);
        }
        Ok(tokenizers)
    }

    /// Watches these pools, and returns once each new replica has been polled. If it fails, nothing has changed.
    /// A call must not overlap another, nor one of [`Self::look_up_again`].
    pub async fn apply(
        &self,
        settings: FleetSettings<'_>,
        mut tokenizers: BTreeMap<String, TokenizerState>,
    ) -> Result<()> {
        let known_addresses = self.lock().addresses.clone();
        let addresses = members::look_up(settings, &known_addresses).await;
        let mut memberships = Vec::new();
        for name in settings.pools.keys() {
            memberships.push(self.prepare(name, settings, &addresses).with_context(|| format!("[pools.{name}]"))?);
        }

        for Membership { pool, access, .. } in &memberships {
            pool.set_config(&settings.pools[&*pool.name], settings.poller, access.clone());
        }
        self.set_members(&memberships).await;
        let mut pools = BTreeMap::new();
        for Membership { pool, .. } in memberships {
            if let Some(tokenizer) = tokenizers.remove(&*pool.name) {
                self.set_tokenizer(&pool, tokenizer);
            }
            pools.insert(pool.name.to_string(), pool);
        }

        let mut inner = self.lock();
        for (name, pool) in std::mem::replace(&mut inner.pools, pools) {
            if !settings.pools.contains_key(&name) {
                inner.retired.push(pool);
            }
        }
        inner.addresses = addresses;
        Ok(())
    }

    /// Does all that can fail for one pool, and changes nothing.
    fn prepare(&self, name: &str, settings: FleetSettings<'_>, addresses: &Addresses) -> Result<Membership> {
        let config = &settings.pools[name];
        let access = Access::to(config)?;
        let specs = members::specs(settings, config, &access, addresses)?;
        let pool = match self.pool(name) {
            Some(known) => known,
            None => PoolState::new(name, config)?,
        };
        Ok(Membership { pool, specs, access })
    }

    fn set_tokenizer(&self, pool: &Arc<PoolState>, tokenizer: TokenizerState) {
        let mut inner = pool.lock();
        inner.tokenizer_search = None;
        if matches!(tokenizer, TokenizerState::Loading) {
            let search = tokenizer::keep_looking(Arc::downgrade(pool), Arc::clone(&self.on_tokenizer));
            inner.tokenizer_search = Some(Task::spawn(search));
        }
        inner.tokenizer = tokenizer;
    }

    /// The new replicas are serving before the old ones stop, so that a pool is never empty in between.
    async fn set_members(&self, memberships: &[Membership]) {
        let drained = self.drained();
        let listed_drains = self.listed_drains();
        let mut first_polls = Vec::new();
        for Membership { pool, specs, .. } in memberships {
            for (name, adapter_needs) in pool.add_replicas(specs, &drained) {
                first_polls.push(poll::start(ReplicaHandle::new(Arc::downgrade(pool), name), adapter_needs));
            }
        }
        join_all(first_polls).await;
        for Membership { pool, specs, .. } in memberships {
            pool.remove_others(specs);
        }
        self.end_drains_of_removed(listed_drains, memberships);
    }

    /// Follows the DNS names that stand for sets of replicas. `settings` are those that were last applied.
    pub async fn look_up_again(&self, settings: FleetSettings<'_>) -> Result<()> {
        let known = self.lock().addresses.clone();
        let addresses = members::look_up(settings, &known).await;
        if addresses == known {
            return Ok(());
        }
        let mut memberships = Vec::new();
        for pool in self.pools() {
            let access = pool.lock().access.clone();
            let specs = members::specs(settings, &settings.pools[&*pool.name], &access, &addresses)?;
            memberships.push(Membership { pool, specs, access });
        }
        self.set_members(&memberships).await;
        self.lock().addresses = addresses;
        Ok(())
    }

    pub fn drop_unused_pools(&self) {
        self.lock().retired.retain(|pool| pool.is_in_use());
    }
}
