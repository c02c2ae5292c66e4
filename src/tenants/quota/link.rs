//! The connection that all keepers share, and its breaker.
//!
//! One failed call takes the connection away from everyone, so that no further request waits on
//! it. Only this module's own probes then try Redis, until one is answered in time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, OnceLock, mpsc};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use redis::RedisResult;
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep, timeout};

use super::RedisStatus;
use super::books::{BucketReply, BucketReport, TENANT_SCRIPT};
use crate::config::quota::{QuotaConfig, WhenDown};
use crate::config::redis::RedisConfig;
use crate::redis::{Connection, Script};

const RETRY_PAUSE: Duration = Duration::from_millis(250);
const HEARTBEAT: Duration = Duration::from_secs(1);

/// Calls at once that no request waits for. After an outage every busy tenant has one to make, and
/// thousands together would keep the requests behind them past the timeout.
const BACKGROUND_CALLS: usize = 32;

static TENANT: LazyLock<Script> = LazyLock::new(|| Script::new(TENANT_SCRIPT));
static GATEWAYS: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("gateways.lua")));

pub struct Link {
    pub config: QuotaConfig,
    /// This process's name in Redis. A restart takes a new one, since the old may still be draining.
    pub gateway: String,
    /// `None` while the breaker is open.
    session: watch::Sender<Option<Arc<Session>>>,
    background_calls: Semaphore,
    gateways_seen: AtomicU64,
    errors: AtomicU64,
    is_leaving: AtomicBool,
}

/// One connection, from its first answer to its first failure.
pub struct Session {
    connection: Connection,
    /// With the key of the call that failed.
    failure: OnceLock<(String, Error)>,
}

impl Link {
    pub fn new(config: QuotaConfig, gateways: u64) -> Result<Self> {
        let mut name = [0; 8];
        rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self {
            config,
            gateway: format!("{:016x}", u64::from_le_bytes(name)),
            session: watch::Sender::new(None),
            background_calls: Semaphore::new(BACKGROUND_CALLS),
            gateways_seen: AtomicU64::new(gateways.max(1)),
            errors: AtomicU64::new(0),
            is_leaving: AtomicBool::new(false),
        })
    }

    pub fn status(&self) -> RedisStatus {
        let is_degraded = self.session.borrow().is_none();
        RedisStatus { is_degraded, gateways: self.gateways(), errors: self.errors.load(Relaxed) }
    }

    pub fn gateways(&self) -> u64 {
        self.config.gateways.map_or_else(|| self.gateways_seen.load(Relaxed), u64::from)
    }

    /// Leaves two more chances before a lease lapses.
    pub fn renewal(&self) -> Duration {
        self.config.lease.0 / 3
    }

    pub fn session(&self) -> Option<Arc<Session>> {
        self.session.borrow().clone()
    }

    /// Ends when the breaker is open.
    pub async fn lost(&self) {
        let _ = self.session.subscribe().wait_for(Option::is_none).await;
    }

    /// Waits for Redis to be up, and to have room for a call that no request waits for.
    pub async fn turn(&self) -> Option<SemaphorePermit<'_>> {
        let _ = self.session.subscribe().wait_for(Option::is_some).await;
        self.background_calls.acquire().await.ok()
    }

    /// `None` if Redis gave no answer within the timeout, which opens the breaker.
    pub async fn report(&self, session: &Session, key: &str, report: BucketReport<'_>) -> Option<BucketReply> {
        let reply = self.within(TENANT.run(session.connection.clone(), &[key], report)).await;
        reply.map_err(|error| self.fail(session, key, error)).ok()
    }

    /// Takes this gateway out of the count.
    pub async fn leave(&self) {
        self.is_leaving.store(true, Relaxed);
        if let Some(session) = self.session() {
            let _ = self.heartbeat(&session.connection).await;
        }
    }

    /// Keeps a session up. `first_attempt` is dropped once one is up, or has failed.
    pub async fn maintain(self: Arc<Self>, redis: RedisConfig, first_attempt: mpsc::Sender<()>) {
        let mut first_attempt = Some(first_attempt);
        let mut suspect = self.config.key("probe");
        loop {
            match self.connect(&redis, &suspect).await {
                Ok(session) => {
                    self.session.send_replace(Some(session.clone()));
                    first_attempt = None;
                    tracing::info!(gateway = self.gateway, "quotas are shared through {redis}");
                    tokio::select! {
                        () = self.beat(&session) => {}
                        () = self.lost() => {}
                    }
                    if let Some((key, error)) = session.failure.get() {
                        self.announce_outage(error);
                        suspect.clone_from(key);
                    }
                }
                Err(error) => {
                    self.count_error();
                    match first_attempt.take() {
                        Some(_) => self.announce_outage(&error),
                        None => tracing::debug!(error = format!("{error:#}"), "Redis is still down"),
                    }
                }
            }
            sleep(RETRY_PAUSE).await;
        }
    }

    /// In a Cluster the node that failed may not be the one that takes heartbeats, so the probe
    /// also makes an empty write to the `suspect` key.
    async fn connect(&self, redis: &RedisConfig, suspect: &str) -> Result<Arc<Session>> {
        let mut connection = redis.connect().await?;
        self.within(redis::cmd("HDEL").arg(suspect).arg("").exec_async(&mut connection)).await?;
        self.gateways_seen.fetch_max(self.heartbeat(&connection).await?, Relaxed);
        Ok(Arc::new(Session { connection, failure: OnceLock::new() }))
    }

    /// Counts the gateways, until the session fails.
    async fn beat(&self, session: &Session) {
        // After a restart of Redis the others take a moment to return. Until then the count only grows.
        let all_are_back = Instant::now() + self.config.lease.0;
        loop {
            sleep(HEARTBEAT.min(self.renewal())).await;
            match self.heartbeat(&session.connection).await {
                Ok(count) if Instant::now() < all_are_back => _ = self.gateways_seen.fetch_max(count, Relaxed),
                Ok(count) => self.gateways_seen.store(count, Relaxed),
                Err(error) => return self.fail(session, &self.config.key("probe"), error),
            }
        }
    }

    async fn heartbeat(&self, connection: &Connection) -> Result<u64> {
        let lease = if self.is_leaving.load(Relaxed) { 0 } else { self.config.lease.0.as_micros() };
        let key = self.config.key("gateways");
        let keys = [key.as_str()];
        let counting = GATEWAYS.run::<u64>(connection.clone(), &keys, (&self.gateway, lease));
        Ok(self.within(counting).await?.max(1))
    }

    async fn within<T>(&self, call: impl Future<Output = RedisResult<T>>) -> Result<T> {
        let patience = self.config.timeout.0;
        let answer = timeout(patience, call).await.map_err(|_| anyhow!("no answer within {patience:?}"));
        answer?.map_err(|error| anyhow!("{error}"))
    }

    pub fn count_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    /// Only a session's first failure counts against the breaker: a later one must not end its successor.
    fn fail(&self, session: &Session, key: &str, error: Error) {
        self.count_error();
        if session.failure.set((key.to_owned(), error)).is_ok() {
            self.session.send_replace(None);
        }
    }

    fn announce_outage(&self, error: &Error) {
        let outcome = match self.config.when_down {
            WhenDown::Share => "this gateway enforces its share of each quota",
            WhenDown::Refuse => "tenants with a quota are refused",
        };
        tracing::warn!(error = format!("{error:#}"), gateways = self.gateways(), "Redis is down, so {outcome}");
    }
}
