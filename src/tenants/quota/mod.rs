//! Every tenant's and key's quota: in this process, or shared with other gateways through Redis.
//!
//! With Redis, one thread runs a [`keeper`] for each quota and the [`link`] that they share.
//! Shards reach it only by messages.

pub mod books;
mod keeper;
mod link;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use scheduler::quota::{BucketKind, Contract};
use serde::Serialize;
use shard::limits::quota::Quota;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use self::keeper::{Keeper, bucket_name};
use self::link::Link;
use crate::config::quota::QuotaConfig;
use crate::config::redis::RedisConfig;
use crate::process::Task;

/// How long starting waits for the first connection, and stopping or freeing for the last settles.
const PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct RedisStatus {
    /// Whether requests are being decided without Redis.
    pub is_degraded: bool,
    /// What the limits are divided by meanwhile.
    pub gateways: u64,
    /// Calls and attempts to connect that failed or timed out.
    pub errors: u64,
}

pub struct Quotas {
    held: Mutex<HeldQuotas>,
    redis: Option<RedisThread>,
}

#[derive(Default)]
struct HeldQuotas {
    by_name: BTreeMap<String, KeptQuota>,
    /// The quotas of tenants and keys that are no longer served.
    released: BTreeMap<String, Removal>,
}

struct KeptQuota {
    quota: Arc<Quota>,
    _keeper: Option<Task>,
}

/// Whether a tenant or a key that is no longer served could be again.
#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    /// Its quota stays until the buckets have refilled, so that removing a tenant and adding it again resets nothing.
    Reversible,
    Final,
}

impl Quotas {
    /// A Redis that is down is no error: the gateway starts without it, and takes there to be `gateways`.
    pub fn start(config: &QuotaConfig, gateways: u64) -> Result<Self> {
        let redis = match &config.redis {
            Some(redis) => Some(RedisThread::start(config, redis, gateways)?),
            None => None,
        };
        Ok(Self { held: Mutex::default(), redis })
    }

    /// The same quota for a name until it is released and freed, under its latest contract.
    pub fn named(&self, name: &str, contract: Contract) -> Arc<Quota> {
        let mut held = self.held();
        held.released.remove(name);
        let kept = held.by_name.entry(name.to_owned()).or_insert_with(|| match &self.redis {
            Some(redis) => redis.keep(name, contract),
            None => KeptQuota { quota: Arc::new(Quota::in_process(contract)), _keeper: None },
        });
        kept.quota.amend(contract);
        Arc::clone(&kept.quota)
    }

    pub fn release(&self, name: &str, removal: Removal) {
        let mut held = self.held();
        if held.by_name.contains_key(name) {
            held.released.insert(name.to_owned(), removal);
        }
    }

    /// Frees each released quota that no request holds, once Redis has its last settles or cannot be reached.
    pub async fn free_released(&self) {
        let mut names = Vec::new();
        let mut flushes = Vec::new();
        {
            let held = self.held();
            for name in held.released.keys().filter(|name| held.can_free(name)) {
                names.push(name.clone());
                flushes.push(held.by_name[name].quota.flush());
            }
        }
        if tokio::time::timeout(PATIENCE, join_all(flushes)).await.is_err() {
            return;
        }
        let mut held = self.held();
        for name in names {
            if held.can_free(&name) {
                held.released.remove(&name);
                held.by_name.remove(&name);
            }
        }
    }

    #[cfg(test)]
    pub fn count(&self) -> usize {
        self.held().by_name.len()
    }

    /// What each bucket that lives in this process has spent and not had refilled.
    pub fn shortfalls(&self) -> BTreeMap<String, u64> {
        let mut shortfalls = BTreeMap::new();
        for (name, kept) in &self.held().by_name {
            for kind in BucketKind::ALL {
                let shortfall = kept.quota.shortfall(kind);
                if shortfall > 0 {
                    shortfalls.insert(bucket_name(name, kind), shortfall);
                }
            }
        }
        shortfalls
    }

    pub fn inherit(&self, shortfalls: &BTreeMap<String, u64>) {
        for (name, kept) in &self.held().by_name {
            for kind in BucketKind::ALL {
                if let Some(&shortfall) = shortfalls.get(&bucket_name(name, kind)) {
                    kept.quota.inherit(kind, shortfall);
                }
            }
        }
    }

    /// `None` without Redis.
    pub fn status(&self) -> Option<RedisStatus> {
        self.redis.as_ref().map(|redis| redis.link.status())
    }

    /// The name of this process's lease in Redis.
    pub fn lease(&self) -> Option<&str> {
        self.redis.as_ref().map(|redis| redis.link.gateway.as_str())
    }

    /// For shutdown: lets pending settles reach Redis, then leaves the count of gateways.
    pub async fn flush(&self) {
        let Some(redis) = &self.redis else { return };
        let flushes = join_all(self.held().by_name.values().map(|kept| kept.quota.flush()));
        let leaving = async {
            flushes.await;
            redis.link.leave().await;
        };
        if tokio::time::timeout(PATIENCE, leaving).await.is_err() {
            tracing::warn!("stopping before Redis has confirmed the last settles");
        }
    }

    fn held(&self) -> MutexGuard<'_, HeldQuotas> {
        self.held.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl HeldQuotas {
    fn can_free(&self, name: &str) -> bool {
        let Some(&removal) = self.released.get(name) else { return false };
        let quota = &self.by_name[name].quota;
        let is_in_use = Arc::strong_count(quota) > 1;
        let is_refilled = BucketKind::ALL.into_iter().all(|kind| quota.shortfall(kind) == 0);
        !is_in_use && (is_refilled || removal == Removal::Final)
    }
}

/// The thread ends when this is dropped.
struct RedisThread {
    link: Arc<Link>,
    runtime: Handle,
    _maintenance: Task,
    _alive: oneshot::Sender<()>,
}

impl RedisThread {
    fn start(config: &QuotaConfig, redis: &RedisConfig, gateways: u64) -> Result<Self> {
        let link = Arc::new(Link::new(config.clone(), gateways)?);
        let owned = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let runtime = owned.handle().clone();
        let (alive, dropped) = oneshot::channel();
        std::thread::Builder::new().name("quota".to_owned()).spawn(move || owned.block_on(dropped))?;

        let (report_attempt, attempted) = mpsc::channel();
        let first_attempt = link.first_attempt();
        runtime.spawn(async move {
            first_attempt.await;
            let _ = report_attempt.send(());
        });
        let maintenance = spawn_on(&runtime, Arc::clone(&link).maintain(redis.clone()));
        let _ = attempted.recv_timeout(PATIENCE);
        Ok(Self { link, runtime, _maintenance: maintenance, _alive: alive })
    }

    fn keep(&self, name: &str, contract: Contract) -> KeptQuota {
        let (quota, inbox) = Quota::shared(contract);
        let quota = Arc::new(quota);
        let keeper = Keeper::new(Arc::clone(&self.link), name, &quota);
        let task = spawn_on(&self.runtime, keeper.run(inbox));
        KeptQuota { quota, _keeper: Some(task) }
    }
}

fn spawn_on(runtime: &Handle, work: impl Future<Output = ()> + Send + 'static) -> Task {
    let _context = runtime.enter();
    Task::spawn(work)
}
