//! Watches the replicas of every pool, and keeps each pool's snapshot of them up to date.

mod adapters;
mod engine;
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
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result};
use futures_util::future::join_all;

pub use self::engine::{EngineState, cache_size};
use self::members::Addresses;
pub use self::pool::{PoolState, TokenizerState};
use self::probe::Access;
pub use self::replica::ReplicaState;
use self::replica::Spec;
use crate::config::{Config, PoolConfig, ReplicaConfig};
use crate::process::Task;

pub struct Fleet {
    /// Called when a pool has found its tokenizer, or given up on it.
    on_tokenizer: Arc<dyn Fn() + Send + Sync>,
    /// Held through a whole change of members, so that a reload and a DNS change take turns.
    changing: tokio::sync::Mutex<()>,
    /// Locked only on the poller core, never across an await, and before any pool.
    inner: Mutex<Inner>,
}

#[derive(Default)]
struct Inner {
    config: Arc<Config>,
    pools: BTreeMap<String, Arc<PoolState>>,
    /// Pools that a reload removed, which serve on for the requests that had already chosen them.
    retired: Vec<Arc<PoolState>>,
    addresses: Addresses,
    /// Kept by name, so that a drain outlasts reloads for as long as its replica is listed.
    drained: BTreeSet<String>,
}

pub enum DrainError {
    /// No replica has the name.
    Unknown,
    /// An address was restored, but this DNS name, which stands for it too, is still drained.
    HeldBy(String),
}

impl Fleet {
    pub fn new(on_tokenizer: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self { on_tokenizer, changing: Default::default(), inner: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.lock().config)
    }

    pub fn pools(&self) -> Vec<Arc<PoolState>> {
        self.lock().pools.values().cloned().collect()
    }

    pub fn drained(&self) -> BTreeSet<String> {
        self.lock().drained.clone()
    }

    /// For a fleet that has no pools yet.
    pub fn inherit_drained(&self, drained: BTreeSet<String>) {
        self.lock().drained = drained;
    }

    /// Takes a replica out of rotation or puts it back, and gives the sequences that it still has.
    pub fn set_drained(&self, name: &str, is_drained: bool) -> Result<u64, DrainError> {
        let inner = &mut *self.lock();
        let pools: Vec<_> = inner.pools.values().chain(&inner.retired).collect();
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
            // One that has been removed is only asked about.
            (true, true) => inner.pools.values().any(|pool| pool.lists(name)) && inner.drained.insert(name.to_owned()),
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

    /// Watches the pools of `config`, and returns once each new replica has been polled. If it fails, nothing has changed.
    pub async fn apply(&self, mut config: Config) -> Result<()> {
        // Before taking a turn, since a download must not keep DNS from being followed.
        let mut tokenizers = Vec::new();
        for (name, pool) in &config.pools {
            tokenizers.push(self.new_tokenizer(name, pool).await.with_context(|| format!("[pools.{name}]"))?);
        }
        let _turn = self.changing.lock().await;
        for (name, known) in &self.config().pools {
            if let Some(pool) = config.pools.get_mut(name).filter(|pool| pool.replicas_file == known.replicas_file) {
                pool.listed.clone_from(&known.listed);
            }
        }
        config.check()?;
        self.put_in_force(config, tokenizers).await
    }

    /// Adds those that an earlier process had from each pool's file, which may have been half written when we read it.
    pub async fn inherit_listed(&self, earlier: BTreeMap<String, (PathBuf, Vec<ReplicaConfig>)>) -> Result<()> {
        for (name, (file, mut listed)) in earlier {
            let Some(own) = self.config().pools.get(&name).map(|pool| pool.listed.clone()) else { continue };
            listed.retain(|replica| own.iter().all(|known| known.url != replica.url));
            if !listed.is_empty() {
                listed.extend(own);
                self.relist(&name, &file, listed).await?;
            }
        }
        Ok(())
    }

    /// Gives a pool the replicas that its file lists, unless a reload has meanwhile given it another file.
    pub async fn relist(&self, name: &str, file: &Path, listed: Vec<ReplicaConfig>) -> Result<()> {
        let _turn = self.changing.lock().await;
        let mut config = Config::clone(&self.config());
        let pool = config.pools.get_mut(name).filter(|pool| pool.replicas_file.as_deref() == Some(file));
        pool.into_iter().for_each(|pool| pool.listed.clone_from(&listed));
        config.check()?;
        self.put_in_force(config, Vec::new()).await
    }

    /// The caller has its turn. `tokenizers` are in the order of the pools.
    async fn put_in_force(&self, config: Config, tokenizers: Vec<Option<TokenizerState>>) -> Result<()> {
        let (known, known_addresses) = (self.pools(), self.lock().addresses.clone());
        let addresses = members::look_up(&config, &known_addresses).await;
        let prepare = |name: &str, pool| {
            let access = Access::to(pool)?;
            let specs = members::specs(&config, pool, &access, &addresses)?;
            let known = known.iter().find(|known| *known.name == *name).cloned();
            anyhow::Ok(((known.map_or_else(|| PoolState::new(name, pool), Ok)?, specs), access))
        };
        let prepared =
            config.pools.iter().map(|(name, pool)| prepare(name, pool).with_context(|| format!("[pools.{name}]")));
        let (members, accesses): (Vec<_>, Vec<_>) = prepared.collect::<Result<_>>()?;

        for ((pool, _), access) in members.iter().zip(accesses) {
            pool.set_config(&config.pools[&*pool.name], config.poller, access);
        }
        self.set_members(&members).await;
        for ((pool, _), tokenizer) in members.iter().zip(tokenizers) {
            let Some(tokenizer) = tokenizer else { continue };
            let search = || Task::spawn(tokenizer::keep_looking(Arc::downgrade(pool), Arc::clone(&self.on_tokenizer)));
            let inner = &mut *pool.lock();
            (inner.tokenizer_search, inner.tokenizer) =
                (matches!(tokenizer, TokenizerState::Loading).then(search), tokenizer);
        }
        let inner = &mut *self.lock();
        inner.retired.extend(known.into_iter().filter(|pool| !config.pools.contains_key(&*pool.name)));
        inner.pools = members.into_iter().map(|(pool, _)| (pool.name.to_string(), pool)).collect();
        (inner.config, inner.addresses) = (Arc::new(config), addresses);
        Ok(())
    }

    /// `None` if the pool keeps the one that it has. A tokenizer that the configuration names must load.
    async fn new_tokenizer(&self, name: &str, pool: &PoolConfig) -> Result<Option<TokenizerState>> {
        let is_unchanged = self.lock().pools.get(name).is_some_and(|known| {
            let before = &known.lock().config;
            (&before.tokenizer, &before.chat_template, &before.model)
                == (&pool.tokenizer, &pool.chat_template, &pool.model)
        });
        Ok(match &pool.tokenizer {
            _ if is_unchanged => None,
            Some(source) => Some(tokenizer::load(source, pool.chat_template.clone()).await?),
            None => Some(TokenizerState::Loading),
        })
    }

    /// The new replicas are serving before the old ones stop, so that a pool is never empty in between.
    async fn set_members(&self, pools: &[(Arc<PoolState>, Vec<Spec>)]) {
        let (drained, known) = (self.drained(), self.pools());
        let listed = Vec::from_iter(drained.iter().filter(|name| known.iter().any(|pool| pool.lists(name))));
        let start = |(pool, specs): &(Arc<PoolState>, Vec<Spec>)| {
            let added = pool.add_replicas(specs, &drained).into_iter();
            Vec::from_iter(
                added.map(|(name, needs)| poll::start(handle::Handle::new(Arc::downgrade(pool), name), needs)),
            )
        };
        join_all(Vec::from_iter(pools.iter().flat_map(start))).await;
        pools.iter().for_each(|(pool, specs)| pool.remove_others(specs));
        // Whatever comes to that address later is another replica.
        for name in listed.into_iter().filter(|name| !pools.iter().any(|(pool, _)| pool.lists(name))) {
            self.lock().drained.remove(name);
        }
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
                let with_specs = |pool: Arc<PoolState>| {
                    let specs = members::specs(&config, &config.pools[&*pool.name], &pool.lock().access, &addresses)?;
                    Ok((pool, specs))
                };
                let members = self.pools().into_iter().map(with_specs).collect::<Result<Vec<_>>>()?;
                self.set_members(&members).await;
                self.lock().addresses = addresses;
            }
        }
    }
}
