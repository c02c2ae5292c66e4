//! One pool on the poller core: its replicas' states, and the snapshot that shards read.

use std::collections::BTreeSet;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use futures_channel::mpsc::UnboundedReceiver;
use scheduler::candidate::Candidate;
use scheduler::engine::{Role, Rotation};
use scheduler::review::{self, Handover, Review};
use shard::clock;
use shard::prompt::Tokenizer;
use shard::table::pool::{AdapterNeed, Dispatch, Replicas};
use shard::vllm::OLDEST_VERSION;
use tokio::sync::Notify;

use super::engine::ejection;
use super::probe::Access;
use super::queue::{self, QueueGauge};
use super::replica::{ReplicaSpec, ReplicaState};
use crate::config::{PollerConfig, PoolConfig};
use crate::process::{Task, cpu_time};

/// About what a 64-replica pool serves in half a minute.
const DEFAULT_MAX_WAITING: usize = 10_000;
/// After making a snapshot, the poller lets changes gather for this many times its CPU time. By the clock, one
/// moment in which the core was taken away would leave shards with stale loads for seconds.
const REST_PER_SNAPSHOT: u32 = 50;

pub struct PoolState {
    pub name: Arc<str>,
    pub dispatch: Arc<Dispatch>,
    pub queue: Arc<QueueGauge>,
    /// Locked only on the poller core, and never across an await.
    inner: Mutex<PoolInner>,
    is_stale: Arc<Notify>,
    _reviewing: Task,
    _publishing: Task,
}

pub struct PoolInner {
    pub config: PoolConfig,
    pub poller: PollerConfig,
    pub replicas: Vec<ReplicaState>,
    pub review: Review,
    /// Why its `replicas_file` is not being followed.
    pub listing_problem: Option<String>,
    pub access: Access,
    pub tokenizer: TokenizerState,
    pub tokenizer_search: Option<Task>,
}

#[derive(Clone)]
pub enum TokenizerState {
    Loading,
    Loaded {
        source: String,
        tokenizer: Arc<Tokenizer>,
    },
    /// Prompts are estimated from their bytes.
    Missing {
        cause: String,
    },
}

impl TokenizerState {
    pub fn tokenizer(&self) -> Option<Arc<Tokenizer>> {
        match self {
            Self::Loaded { tokenizer, .. } => Some(Arc::clone(tokenizer)),
            _ => None,
        }
    }
}

impl PoolState {
    pub fn new(name: &str, config: &PoolConfig) -> io::Result<Arc<Self>> {
        let (dispatch, queue) = queue::start(config.max_waiting.unwrap_or(DEFAULT_MAX_WAITING))?;
        let inner = PoolInner {
            config: config.clone(),
            poller: PollerConfig::default(),
            replicas: Vec::new(),
            review: Review::default(),
            listing_problem: None,
            access: Access::default(),
            tokenizer: TokenizerState::Loading,
            tokenizer_search: None,
        };
        let is_stale = Arc::<Notify>::default();
        Ok(Arc::new_cyclic(|pool| Self {
            name: name.into(),
            dispatch: Arc::new(dispatch),
            queue,
            inner: Mutex::new(inner),
            is_stale: Arc::clone(&is_stale),
            _reviewing: Task::spawn(keep_reviewing(pool.clone())),
            _publishing: Task::spawn(keep_publishing(pool.clone(), is_stale)),
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, PoolInner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    /// Whether any table or request still leads here.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.dispatch) > 1 || self.lock().replicas.iter().any(|replica| replica.sequences() > 0)
    }

    /// Whether the pool has a replica or a DNS name that is called so.
    pub fn lists(&self, name: &str) -> bool {
        let inner = self.lock();
        inner.replicas.iter().any(|replica| !replica.is_removed && replica.is_called(name))
    }

    pub fn set_config(&self, config: &PoolConfig, poller: PollerConfig, access: Access) {
        self.dispatch.scheduler.set_headroom(config.headroom());
        self.queue.set_limit(config.max_waiting.unwrap_or(DEFAULT_MAX_WAITING));
        let mut inner = self.lock();
        inner.config = config.clone();
        inner.poller = poller;
        inner.access = access;
    }

    /// Lists the replicas in `specs` that are new, out of rotation until they have been polled.
    /// The others keep all that is known of them.
    pub fn add_replicas(
        &self,
        specs: &[ReplicaSpec],
        drained: &BTreeSet<String>,
    ) -> Vec<(String, UnboundedReceiver<AdapterNeed>)> {
        let mut inner = self.lock();
        let is_serving = inner.replicas.iter().any(|replica| replica.problem().is_none());
        let mut added = Vec::new();
        for spec in specs {
            let name = spec.name();
            if let Some(known) = inner.replicas.iter_mut().find(|replica| replica.name == name) {
                known.handle_spec(spec.clone());
                continue;
            }
            let (replica, needs) = ReplicaState::new(spec.clone(), is_serving);
            inner.replicas.push(replica);
            added.push((name, needs));
        }
        drop(inner);
        self.set_drained(drained);
        added
    }

    /// Takes every replica that is not in `specs` out of rotation. Its streams run on.
    pub fn remove_others(&self, specs: &[ReplicaSpec]) {
        let kept: BTreeSet<_> = specs.iter().map(ReplicaSpec::name).collect();
        self.update_all(|replica| replica.is_removed = !kept.contains(&replica.name));
    }

    pub fn set_drained(&self, drained: &BTreeSet<String>) {
        self.update_all(|replica| replica.is_drained = drained.iter().any(|name| replica.is_called(name)));
    }

    /// Changes one replica's state. Shards see at once that it leaves or enters rotation. They see anything else with
    /// the next snapshot, which a large pool makes for many changes.
    pub fn update<T>(
        &self,
        find: impl FnOnce(&mut [ReplicaState]) -> Option<&mut ReplicaState>,
        change: impl FnOnce(&mut ReplicaState) -> T,
    ) -> Option<T> {
        let mut inner = self.lock();
        let replica = find(&mut inner.replicas)?;
        let healthy_before = replica.healthy_engines();
        let output = self.logging_change(replica, change);
        if replica.healthy_engines() == healthy_before {
            self.is_stale.notify_one();
        } else {
            self.publish(&mut inner);
        }
        Some(output)
    }

    pub fn hand_over(&self) -> Handover {
        let PoolInner { review, replicas, .. } = &mut *self.lock();
        review.hand_over(&self.dispatch.scheduler, &candidates_of(replicas))
    }

    pub fn take_over(&self, handover: Handover) {
        let inner = &mut *self.lock();
        inner.review.inherit(handover, &self.dispatch.scheduler, &mut candidates_of(&mut inner.replicas));
        self.publish(inner);
    }

    fn review(&self) {
        let inner = &mut *self.lock();
        let mut candidates = candidates_of(&mut inner.replicas);
        let before: Vec<_> = candidates.iter().map(|candidate| candidate.rotation).collect();
        if !inner.review.run(&self.dispatch.scheduler, &mut candidates, clock::now()) {
            return;
        }
        for (candidate, rotation_before) in candidates.iter().zip(before) {
            if candidate.rotation != rotation_before {
                self.log_rotation(candidate);
            }
        }
        self.publish(inner);
    }

    fn log_rotation(&self, candidate: &Candidate) {
        let pool = &*self.name;
        let replica = &candidate.engine.name;
        match candidate.rotation {
            Rotation::Ejected => {
                tracing::warn!(pool, replica, cause = ejection(&candidate.engine), "a replica is out of rotation")
            }
            Rotation::Trial => tracing::info!(pool, replica, "a replica is on trial"),
            Rotation::In => tracing::info!(pool, replica, "a replica is in rotation"),
        }
    }

    fn update_all(&self, change: impl Fn(&mut ReplicaState)) {
        let mut inner = self.lock();
        for replica in &mut inner.replicas {
            self.logging_change(replica, &change);
        }
        self.publish(&mut inner);
    }

    fn logging_change<T>(&self, replica: &mut ReplicaState, change: impl FnOnce(&mut ReplicaState) -> T) -> T {
        let before = problem_to_log(replica);
        let output = change(replica);
        replica.refresh_candidates(clock::now());
        let after = problem_to_log(replica);
        if after != before {
            let pool = &*self.name;
            match after {
                Some(cause) => tracing::warn!(pool, replica = replica.name, cause, "a replica is out of rotation"),
                None => tracing::info!(pool, replica = replica.name, "a replica is in rotation"),
            }
        }
        output
    }

    fn publish(&self, inner: &mut PoolInner) {
        inner.replicas.retain(|replica| !replica.is_removed || replica.sequences() > 0);
        let mut snapshot = Replicas::default();
        for replica in inner.replicas.iter().filter(|replica| !replica.is_removed) {
            if replica.spec.config.role == Role::Decode {
                let context = replica.card().and_then(|card| card.max_model_len);
                snapshot.max_model_len = snapshot.max_model_len.max(context);
            } else {
                snapshot.has_prefillers = true;
            }
            snapshot.kind = snapshot.kind.or(replica.identity.kind);
            if !replica.is_drained && replica.identity.is_older_than(OLDEST_VERSION) {
                snapshot.ignores_messages_salt = true;
            }
            for (candidate, endpoint) in replica.candidates() {
                snapshot.endpoints.insert(candidate.engine.id, endpoint);
                snapshot.candidates.push(candidate);
            }
        }
        self.dispatch.replicas.store(Arc::new(snapshot));
        if self.queue.waiting() > 0 {
            self.dispatch.waiting_room.wake();
        }
    }
}

/// Ejections are left out, since the review logs them.
fn problem_to_log(replica: &ReplicaState) -> Option<String> {
    match replica.engines.iter().find(|engine| engine.is_asleep()) {
        Some(sleeper) => replica.problem_of(sleeper),
        None => replica.problem(),
    }
}

fn candidates_of(replicas: &mut [ReplicaState]) -> Vec<&mut Candidate> {
    replicas.iter_mut().flat_map(|replica| &mut replica.engines).map(|engine| &mut engine.candidate).collect()
}

async fn keep_reviewing(pool: Weak<PoolState>) {
    loop {
        tokio::time::sleep(review::INTERVAL).await;
        if let Some(pool) = pool.upgrade() {
            pool.review();
        }
    }
}

async fn keep_publishing(pool: Weak<PoolState>, is_stale: Arc<Notify>) {
    loop {
        is_stale.notified().await;
        let before = cpu_time();
        if let Some(pool) = pool.upgrade() {
            pool.publish(&mut pool.lock());
        }
        tokio::time::sleep((cpu_time() - before) * REST_PER_SNAPSHOT).await;
    }
}
