//! One pool on the poller core: its replicas' states, and the snapshot that shards read.

use std::sync::{Arc, Mutex, MutexGuard};

use arc_swap::ArcSwap;
use scheduler::pool::Pool;
use scheduler::replica::ReplicaId;
use shard::table::Replicas;

use super::replica::ReplicaState;
use super::tokenizers::TokenizerState;
use crate::config::PoolConfig;

pub struct PoolState {
    pub name: Arc<str>,
    pub snapshot: Arc<ArcSwap<Replicas>>,
    pub admission: Arc<Pool>,
    /// Locked only on the poller core, and never across an await.
    inner: Mutex<PoolInner>,
}

pub struct PoolInner {
    pub config: PoolConfig,
    pub replicas: Vec<ReplicaState>,
    pub tokenizer: TokenizerState,
}

impl PoolState {
    pub fn new(name: &str, config: PoolConfig, tokenizer: TokenizerState) -> Arc<Self> {
        let inner = Mutex::new(PoolInner { config, replicas: Vec::new(), tokenizer });
        Arc::new(Self { name: name.into(), snapshot: Arc::default(), admission: Pool::new(|| {}), inner })
    }

    pub fn lock(&self) -> MutexGuard<'_, PoolInner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    /// Changes one replica's state, and publishes the result.
    pub fn update(&self, id: ReplicaId, change: impl FnOnce(&mut ReplicaState)) {
        let mut inner = self.lock();
        let Some(replica) = inner.replicas.iter_mut().find(|replica| replica.shared.id == id) else { return };
        let before = replica.problem();
        change(replica);
        match replica.problem() {
            unchanged if unchanged == before => {}
            Some(cause) => {
                tracing::warn!(pool = &*self.name, replica = replica.shared.name, cause, "a replica is down")
            }
            None => tracing::info!(pool = &*self.name, replica = replica.shared.name, "a replica is up"),
        }
        self.snapshot.store(Arc::new(snapshot(&inner.replicas)));
    }
}

fn snapshot(replicas: &[ReplicaState]) -> Replicas {
    Replicas {
        candidates: replicas.iter().map(ReplicaState::candidate).collect(),
        endpoints: replicas.iter().filter_map(|replica| Some((replica.shared.id, replica.endpoint.clone()?))).collect(),
        max_model_len: replicas.iter().filter_map(|replica| replica.card.as_ref()?.max_model_len).max(),
    }
}
