//! Every tenant's quota: in this process, or shared with other gateways through Redis.
//!
//! With Redis, one thread runs a [`keeper`] for each tenant and the [`link`] that they share.
//! Shards reach it only by messages.

pub mod books;
mod keeper;
mod link;

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use scheduler::quota::Contract;
use serde::Serialize;
use shard::limits::quota::Quota;
use tokio::runtime::Handle;
use tokio::sync::oneshot;

use self::keeper::Keeper;
use self::link::Link;
use crate::config::quota::QuotaConfig;
use crate::config::redis::RedisConfig;
use crate::process::Task;

/// How long starting waits for the first connection, and stopping for the last settles.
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
    /// A tenant that a reload removes stays here, so that adding it again resets nothing.
    tenants: Mutex<HashMap<String, Tenant>>,
    redis: Option<RedisThread>,
}

struct Tenant {
    quota: Arc<Quota>,
    _keeper: Option<Task>,
}

impl Quotas {
    /// A Redis that is down is no error: the gateway starts without it, and takes there to be `gateways`.
    pub fn start(config: &QuotaConfig, gateways: u64) -> Result<Self> {
        let redis = config.redis.as_ref().map(|redis| RedisThread::start(config, redis, gateways)).transpose()?;
        Ok(Self { tenants: Mutex::default(), redis })
    }

    /// The same quota for a name across reloads, under its latest contract. The name is its key in Redis.
    pub fn named(&self, name: &str, contract: Contract) -> Arc<Quota> {
        let mut tenants = self.tenants();
        let tenant = tenants.entry(name.to_owned()).or_insert_with(|| match &self.redis {
            Some(redis) => redis.add_tenant(name, contract),
            None => Tenant { quota: Arc::new(Quota::in_process(contract)), _keeper: None },
        });
        tenant.quota.amend(contract);
        tenant.quota.clone()
    }

    /// What each quota that lives in this process has spent and not had refilled.
    pub fn shortfalls(&self) -> BTreeMap<String, u64> {
        let shortfall = |(name, tenant): (&String, &Tenant)| {
            Some((name.clone(), tenant.quota.shortfall().filter(|tokens| *tokens > 0)?))
        };
        self.tenants().iter().filter_map(shortfall).collect()
    }

    pub fn inherit(&self, shortfalls: &BTreeMap<String, u64>) {
        let tenants = self.tenants();
        for (name, &tokens) in shortfalls {
            tenants.get(name).inspect(|tenant| tenant.quota.inherit(tokens));
        }
    }

    /// `None` without Redis.
    pub fn status(&self) -> Option<RedisStatus> {
        self.redis.as_ref().map(|redis| redis.link.status())
    }

    /// For shutdown: lets pending settles reach Redis, then leaves the count of gateways.
    pub async fn flush(&self) {
        let Some(redis) = &self.redis else { return };
        let flushes = join_all(self.tenants().values().map(|tenant| tenant.quota.flush()));
        let leaving = async {
            flushes.await;
            redis.link.leave().await;
        };
        if tokio::time::timeout(PATIENCE, leaving).await.is_err() {
            tracing::warn!("stopping before Redis has confirmed the last settles");
        }
    }

    fn tenants(&self) -> MutexGuard<'_, HashMap<String, Tenant>> {
        self.tenants.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Ends when dropped.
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
        let (_alive, dropped) = oneshot::channel();
        std::thread::Builder::new().name("quota".to_owned()).spawn(move || owned.block_on(dropped))?;

        let (first_attempt, attempted) = mpsc::channel();
        let _maintenance = spawn_on(&runtime, link.clone().maintain(redis.clone(), first_attempt));
        let _ = attempted.recv_timeout(PATIENCE);
        Ok(Self { link, runtime, _maintenance, _alive })
    }

    fn add_tenant(&self, name: &str, contract: Contract) -> Tenant {
        let (quota, inbox) = Quota::shared(contract);
        let quota = Arc::new(quota);
        let keeper = Keeper::new(self.link.clone(), name, quota.clone(), contract);
        Tenant { quota, _keeper: Some(spawn_on(&self.runtime, keeper.run(inbox))) }
    }
}

fn spawn_on(runtime: &Handle, work: impl Future<Output = ()> + Send + 'static) -> Task {
    let _context = runtime.enter();
    Task::spawn(work)
}
