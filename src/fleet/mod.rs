//! The poller core: it watches the replicas, and is the only writer of what shards read.

mod adapters;
pub mod discover;
mod engine;
pub mod kv_events;
pub mod members;
mod models;
mod poll;
mod pool;
pub mod probe;
mod queue;
mod replica;
pub mod scrape;
mod tenants;
pub mod tokenizers;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use shard::Gateway;
use shard::table::Table;
use shard::tenant::Tenant;

pub use self::engine::{Engine, cache_size};
use self::members::Addresses;
use self::poll::ReplicaPoller;
pub use self::pool::PoolState;
use self::probe::Access;
pub use self::replica::ReplicaState;
use self::replica::Spec;
use self::tenants::Tenants;
use self::tokenizers::TokenizerState;
use crate::config::{Config, PoolConfig, ReplicaUrl};
use crate::process::Task;
use crate::quota::Quotas;
use crate::usage::JournalWriter;

pub struct Fleet {
    pub gateway: Arc<Gateway>,
    pub quotas: Quotas,
    pub journal: Option<JournalWriter>,
    created: u64,
    /// Held through a whole change of members, so that a reload and a DNS change take turns.
    changing: tokio::sync::Mutex<()>,
    /// Locked only on the poller core, never across an await, and before any pool.
    inner: Mutex<FleetInner>,
}

#[derive(Default)]
struct FleetInner {
    config: Arc<Config>,
    pools: BTreeMap<String, RunningPool>,
    /// Pools that a reload removed, which serve on for the requests that had already chosen them.
    retired: Vec<Arc<PoolState>>,
    tenants: Tenants,
    tls: Option<Arc<rustls::ServerConfig>>,
    addresses: Addresses,
    /// Kept by name, so that a drain outlasts reloads.
    drained: BTreeSet<String>,
    /// Replicas given by `--replica` that have not said what they serve, and why.
    undiscovered: BTreeMap<String, String>,
}

pub enum DrainError {
    /// No replica has the name.
    Unknown,
    /// An address was restored, but this DNS name, which stands for it too, is still drained.
    HeldBy(String),
}

#[derive(Clone)]
struct RunningPool {
    state: Arc<PoolState>,
    access: Access,
    tokenizer_search: Option<Arc<Task>>,
}

/// A pool for which all that can fail has been done.
struct PreparedPool {
    running: RunningPool,
    specs: Vec<Spec>,
    new_tokenizer: Option<TokenizerState>,
}

impl Fleet {
    /// A fleet with the quotas and the journal of `config`, but none of its pools until it is applied.
    pub fn new(gateway: Arc<Gateway>, config: &Config, drained: BTreeSet<String>) -> Result<Arc<Self>> {
        let host = || rustix::system::uname().nodename().to_string_lossy().into_owned();
        let journal =
            JournalWriter::start(&config.usage, &config.server.name.clone().unwrap_or_else(host)).context("[usage]")?;
        Ok(Arc::new(Self {
            gateway,
            quotas: Quotas::start(&config.quota).context("[quota]")?,
            journal,
            created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            changing: Default::default(),
            inner: Mutex::new(FleetInner { drained, ..FleetInner::default() }),
        }))
    }

    fn lock(&self) -> MutexGuard<'_, FleetInner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.lock().config)
    }

    pub fn pools(&self) -> Vec<Arc<PoolState>> {
        self.lock().pools.values().map(|pool| Arc::clone(&pool.state)).collect()
    }

    pub fn tenants(&self) -> Vec<Arc<Tenant>> {
        self.lock().tenants.by_name.values().cloned().collect()
    }

    pub fn drained(&self) -> BTreeSet<String> {
        self.lock().drained.clone()
    }

    pub fn undiscovered(&self) -> BTreeMap<String, String> {
        self.lock().undiscovered.clone()
    }

    fn note_undiscovered(&self, url: &ReplicaUrl, cause: Option<String>) {
        let undiscovered = &mut self.lock().undiscovered;
        let Some(cause) = cause else { return drop(undiscovered.remove(&url.to_string())) };
        if undiscovered.insert(url.to_string(), cause.clone()).is_none() {
            tracing::warn!(replica = %url, cause, "a replica has not said which model it serves");
        }
    }

    /// Takes a replica out of rotation or puts it back, and gives the sequences that it still has.
    pub fn set_drained(&self, name: &str, is_drained: bool) -> Result<u64, DrainError> {
        let inner = &mut *self.lock();
        let pools: Vec<_> = inner.pools.values().map(|pool| &pool.state).chain(&inner.retired).collect();
        let (mut is_known, mut holder) = (inner.drained.contains(name), None);
        for pool in &pools {
            for replica in pool.lock().replicas.iter().filter(|replica| replica.is_called(name)) {
                is_known = true;
                if !is_drained {
                    inner.drained.remove(&replica.name);
                    let set = replica.spec.config.url.to_string();
                    holder = holder.or((set != name && inner.drained.contains(&set)).then_some(set));
                }
            }
        }
        match (is_known, is_drained) {
            (false, _) => return Err(DrainError::Unknown),
            (true, true) => inner.drained.insert(name.to_owned()),
            (true, false) => inner.drained.remove(name),
        };
        let mut sequences = 0;
        for pool in pools {
            pool.set_drained(&inner.drained);
            let replicas = &pool.lock().replicas;
            sequences +=
                replicas.iter().filter(|replica| replica.is_called(name)).map(ReplicaState::sequences).sum::<u64>();
        }
        holder.map_or(Ok(sequences), |set| Err(DrainError::HeldBy(set)))
    }

    /// Makes `config` the running one, and returns once each new replica has been polled.
    /// If it fails, nothing has changed. Calls must not overlap.
    pub async fn apply(self: &Arc<Self>, config: Config) -> Result<()> {
        config.check()?;
        config.poller.warning().inspect(|warning| tracing::warn!("{warning}"));
        let tls = config.server.tls.as_ref().map(crate::tls::toward_clients).transpose().context("[server.tls]")?;
        // Before taking a turn, since a download must not keep DNS from being followed.
        let mut tokenizers = Vec::new();
        for (name, pool) in &config.pools {
            tokenizers.push(self.new_tokenizer(name, pool).await.with_context(|| format!("[pools.{name}]"))?);
        }
        let _turn = self.changing.lock().await;
        let known_addresses = self.lock().addresses.clone();
        let addresses = members::look_up(&config, &known_addresses).await;
        let mut prepared = Vec::new();
        for ((name, pool), tokenizer) in config.pools.iter().zip(tokenizers) {
            let pool = self.prepare(&config, name, pool, &addresses, tokenizer);
            prepared.push(pool.with_context(|| format!("[pools.{name}]"))?);
        }

        for pool in &prepared {
            pool.running.state.set_config(&config.pools[&*pool.running.state.name], config.poller);
        }
        self.set_members(prepared.iter().map(|pool| (&pool.running.state, &pool.specs[..])).collect()).await;
        let pools = prepared.into_iter().map(|pool| (pool.running.state.name.to_string(), self.commit(pool))).collect();
        {
            let inner = &mut *self.lock();
            let before = std::mem::replace(&mut inner.pools, pools);
            inner.retired.extend(
                before.into_iter().filter(|(name, _)| !config.pools.contains_key(name)).map(|(_, pool)| pool.state),
            );
            inner.tenants = inner.tenants.reloaded(&config, &self.quotas);
            (inner.config, inner.tls, inner.addresses) = (Arc::new(config), tls, addresses);
        }
        self.publish();
        Ok(())
    }

    /// `None` if the pool keeps the one that it has. A tokenizer that the configuration names must load.
    async fn new_tokenizer(&self, name: &str, pool: &PoolConfig) -> Result<Option<TokenizerState>> {
        let is_unchanged = self.lock().pools.get(name).is_some_and(|known| {
            let before = &known.state.lock().config;
            (&before.tokenizer, &before.chat_template, &before.model)
                == (&pool.tokenizer, &pool.chat_template, &pool.model)
        });
        Ok(match &pool.tokenizer {
            _ if is_unchanged => None,
            Some(source) => Some(TokenizerState::load(source, pool.chat_template.clone()).await?),
            None => Some(TokenizerState::Loading),
        })
    }

    fn prepare(
        &self,
        config: &Config,
        name: &str,
        pool: &PoolConfig,
        addresses: &Addresses,
        new_tokenizer: Option<TokenizerState>,
    ) -> Result<PreparedPool> {
        let known = self.lock().pools.get(name).cloned();
        let access = Access::to(pool)?;
        let specs = members::specs(config, pool, &access, addresses)?;
        let running = match known {
            Some(known) => RunningPool { access, ..known },
            None => RunningPool { state: PoolState::new(name, pool)?, access, tokenizer_search: None },
        };
        Ok(PreparedPool { running, specs, new_tokenizer })
    }

    fn commit(self: &Arc<Self>, PreparedPool { mut running, new_tokenizer, .. }: PreparedPool) -> RunningPool {
        if let Some(tokenizer) = new_tokenizer {
            let search =
                || Arc::new(Task::spawn(tokenizers::keep_looking(Arc::downgrade(self), Arc::clone(&running.state))));
            running.tokenizer_search = matches!(tokenizer, TokenizerState::Loading).then(search);
            running.state.lock().tokenizer = tokenizer;
        }
        running
    }

    /// The new replicas are serving before the old ones stop, so that a pool is never empty in between.
    async fn set_members(&self, pools: Vec<(&Arc<PoolState>, &[Spec])>) {
        let drained = self.drained();
        let pollers: Vec<_> = pools.iter().flat_map(|(pool, specs)| pool.add_replicas(specs, &drained)).collect();
        join_all(pollers.into_iter().map(ReplicaPoller::start)).await;
        pools.iter().for_each(|(pool, specs)| pool.remove_others(specs));
    }

    /// Follows the DNS names that stand for sets of replicas, and lets go of pools that nobody needs.
    pub async fn follow_names(&self) -> Result<()> {
        loop {
            tokio::time::sleep(self.config().poller.dns_interval.0).await;
            self.lock().retired.retain(|pool| pool.is_in_use());
            let _turn = self.changing.lock().await;
            let (config, known) = (self.config(), self.lock().addresses.clone());
            let addresses = members::look_up(&config, &known).await;
            if addresses != known {
                let pools = self.lock().pools.clone();
                let specs = pools
                    .iter()
                    .map(|(name, pool)| members::specs(&config, &config.pools[name], &pool.access, &addresses));
                let specs = specs.collect::<Result<Vec<_>>>()?;
                self.set_members(pools.values().zip(&specs).map(|(pool, specs)| (&pool.state, &specs[..])).collect())
                    .await;
                self.lock().addresses = addresses;
            }
        }
    }

    /// Gives the shards a new table.
    fn publish(&self) {
        let pools = self.pools();
        let inner = self.lock();
        let loading = pools.iter().find(|pool| matches!(pool.lock().tokenizer, TokenizerState::Loading));
        let was_ready = {
            let table = self.gateway.table.load();
            !table.models.is_empty() && table.unready.is_none()
        };
        let unready = match loading {
            _ if pools.is_empty() => Some("no replica has said which model it serves".to_owned()),
            // A pool that a reload adds must not take the whole gateway out of its balancer.
            Some(pool) if !was_ready => Some(format!("the tokenizer of pool `{}` is loading", pool.name)),
            _ => None,
        };
        self.gateway.table.store(Arc::new(Table {
            models: models::by_name(&inner.config, &pools),
            keys: Arc::clone(&inner.tenants.keys),
            journal: self.journal.as_ref().map(JournalWriter::journal),
            limits: inner.config.limits.limits(),
            tls: inner.tls.clone(),
            cors_origins: inner.config.server.cors_origins.iter().map(|origin| origin.0.clone()).collect(),
            unready,
            created: self.created,
        }));
    }
}
