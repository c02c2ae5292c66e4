//! The poller core: it watches the replicas, and is the only writer of what shards read.

pub mod discover;
mod poll;
mod pool;
mod probe;
mod replica;
mod scrape;
mod task;
pub mod tokenizers;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use scheduler::replica::ReplicaId;
use shard::Gateway;
use shard::table::{Model, Pool, Table};

use self::poll::ReplicaPoller;
pub use self::pool::PoolState;
use self::probe::Prober;
pub use self::replica::ReplicaState;
pub use self::task::Task;
use self::tokenizers::TokenizerState;
use crate::config::{self, Config, PoolConfig, ReplicaUrl};

/// About what a 1,024-pixel square costs the common vision models.
const DEFAULT_MEDIA_TOKENS: u32 = 1024;

pub struct Fleet {
    pub gateway: Arc<Gateway>,
    http: reqwest::Client,
    created: u64,
    /// Locked only on the poller core, never across an await, and before any pool.
    inner: Mutex<FleetInner>,
}

struct FleetInner {
    config: Config,
    pools: BTreeMap<String, RunningPool>,
    /// Replicas given by `--replica` that have not said what they serve, and why.
    undiscovered: BTreeMap<String, String>,
}

/// Dropping it stops its tasks.
struct RunningPool {
    state: Arc<PoolState>,
    pollers: Vec<(ReplicaId, Task)>,
    tokenizer_search: Option<Task>,
}

impl Fleet {
    /// A fleet with the settings of `config`, but none of its pools until it is applied.
    pub fn new(gateway: Arc<Gateway>, config: &Config) -> Result<Arc<Self>> {
        let config = Config { pools: BTreeMap::new(), ..config.clone() };
        let inner = Mutex::new(FleetInner { config, pools: BTreeMap::new(), undiscovered: BTreeMap::new() });
        let created = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        Ok(Arc::new(Self { gateway, http: probe::client()?, created, inner }))
    }

    fn lock(&self) -> MutexGuard<'_, FleetInner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    pub fn config(&self) -> Config {
        self.lock().config.clone()
    }

    pub fn pools(&self) -> Vec<Arc<PoolState>> {
        self.lock().pools.values().map(|pool| Arc::clone(&pool.state)).collect()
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

    fn prober(&self, url: &ReplicaUrl) -> Prober {
        Prober::new(self.http.clone(), url.clone(), self.lock().config.poller.timeout.0)
    }

    /// Why the gateway should not get traffic yet, if it should not.
    pub fn unready(&self) -> Option<String> {
        let pools = self.pools();
        if pools.is_empty() {
            return Some("no replica has said which model it serves".to_owned());
        }
        let loading = pools.iter().find(|pool| matches!(pool.lock().tokenizer, TokenizerState::Loading));
        loading.map(|pool| format!("the tokenizer of pool `{}` is loading", pool.name))
    }

    /// Starts the pools and replicas of `config` that are new, and returns once each has been polled.
    pub async fn apply(self: &Arc<Self>, config: Config) -> Result<()> {
        config::model_names(&config.pools)?;
        for (name, pool) in &config.pools {
            if !self.lock().pools.contains_key(name) {
                let state = PoolState::new(
                    name,
                    pool.clone(),
                    first_tokenizer(pool).await.with_context(|| format!("[pools.{name}]"))?,
                );
                self.lock()
                    .pools
                    .insert(name.clone(), RunningPool { state, pollers: Vec::new(), tokenizer_search: None });
            }
        }
        self.lock().config = config.clone();
        let pollers: Vec<_> = self.pools().iter().flat_map(|pool| self.add_replicas(pool, &config)).collect();
        join_all(pollers.iter().map(ReplicaPoller::poll_once)).await;
        {
            let mut inner = self.lock();
            for poller in pollers {
                if let Some(pool) = inner.pools.get_mut(&*poller.pool.name) {
                    pool.pollers.push((poller.replica.id, Task::spawn(poller.keep_polling())));
                }
            }
            for pool in inner.pools.values_mut().filter(|pool| pool.state.lock().config.tokenizer.is_none()) {
                let search = || Task::spawn(tokenizers::keep_looking(Arc::downgrade(self), Arc::clone(&pool.state)));
                pool.tokenizer_search.get_or_insert_with(search);
            }
        }
        self.publish();
        Ok(())
    }

    fn add_replicas(&self, pool: &Arc<PoolState>, config: &Config) -> Vec<ReplicaPoller> {
        let pool_config = &config.pools[&*pool.name];
        let mut inner = pool.lock();
        inner.config = pool_config.clone();
        let mut pollers = Vec::new();
        for replica in &pool_config.replicas {
            if inner.replicas.iter().all(|known| known.config.url != replica.url) {
                let state = ReplicaState::new(replica, pool_config);
                let prober = Prober::new(self.http.clone(), replica.url.clone(), config.poller.timeout.0);
                let (pool, replica) = (Arc::clone(pool), Arc::clone(&state.shared));
                pollers.push(ReplicaPoller { pool, replica, prober, interval: config.poller.interval.0 });
                inner.replicas.push(state);
            }
        }
        pollers
    }

    /// Gives the shards a new table.
    fn publish(&self) {
        let inner = self.lock();
        let shared_pool = |running: &RunningPool| {
            let pool = running.state.lock();
            Arc::new(Pool {
                name: Arc::clone(&running.state.name),
                tokenizer: pool.tokenizer.tokenizer(),
                media_tokens: pool.config.media_tokens.unwrap_or(DEFAULT_MEDIA_TOKENS),
                replicas: Arc::clone(&running.state.snapshot),
                admission: Arc::clone(&running.state.admission),
            })
        };
        let pools: BTreeMap<&str, _> =
            inner.pools.iter().map(|(name, pool)| (name.as_str(), shared_pool(pool))).collect();
        let model = |(name, pool): (&str, &str)| {
            let served_name = inner.config.pools[pool].model.clone();
            (name.to_owned(), Arc::new(Model { name: name.into(), served_name, pool: Arc::clone(&pools[pool]) }))
        };
        let models = config::model_names(&inner.config.pools).unwrap_or_default().into_iter().map(model).collect();
        self.gateway.table.store(Arc::new(Table {
            models,
            limits: inner.config.limits.limits(),
            created: self.created,
        }));
    }
}

/// A tokenizer that the configuration names must load.
async fn first_tokenizer(pool: &PoolConfig) -> Result<TokenizerState> {
    match &pool.tokenizer {
        Some(source) => TokenizerState::load(source, pool.chat_template.clone()).await,
        None => Ok(TokenizerState::Loading),
    }
}
