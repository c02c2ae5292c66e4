//! The connection that all keepers share, and its breaker.
//!
//! One failed call takes the connection away from everyone, so that no further request waits on
//! it. Only this module's own probes then try Redis, until one is answered in time.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Error, Result, anyhow};
use redis::RedisResult;
use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep, timeout};

use super::RedisStatus;
use super::books::{BucketReply, BucketReport, TENANT_SCRIPT};
use crate::config::quota::{QuotaConfig, WhenDown};
use crate::config::redis::RedisConfig;
use crate::redis::{RedisConnection, Script, SupervisedConnection};

const HEARTBEAT: Duration = Duration::from_secs(1);
/// What is probed when no quota's key is under suspicion.
const PROBE_KEY: &str = "probe";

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
    session: watch::Sender<Option<Arc<RedisSession>>>,
    /// The key of the last call that opened the breaker.
    suspect_key: Mutex<String>,
    is_outage_announced: AtomicBool,
    background_calls: Semaphore,
    gateways_seen: AtomicU64,
    errors: AtomicU64,
    is_leaving: AtomicBool,
}

/// One connection, from its first answer to its first failure.
pub struct RedisSession {
    connection: RedisConnection,
    first_failure: Mutex<Option<Error>>,
}

impl Link {
    pub fn new(config: QuotaConfig, gateways: u64) -> Result<Self> {
        let mut name = [0; 8];
        rustix::rand::getrandom(&mut name, rustix::rand::GetRandomFlags::empty())?;
        Ok(Self {
            suspect_key: Mutex::new(config.key(PROBE_KEY)),
            is_outage_announced: AtomicBool::new(false),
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
        match self.config.gateways {
            Some(configured) => configured.into(),
            None => self.gateways_seen.load(Relaxed),
        }
    }

    /// Leaves two more chances before a lease lapses.
    pub fn renewal(&self) -> Duration {
        self.config.lease.0 / 3
    }

    pub fn session(&self) -> Option<Arc<RedisSession>> {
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
    pub async fn report(&self, session: &RedisSession, key: &str, report: BucketReport<'_>) -> Option<BucketReply> {
        match self.within(TENANT.run(session.connection.clone(), &[key], report)).await {
            Ok(reply) => Some(reply),
            Err(error) => {
                self.fail(session, key, error);
                None
            }
        }
    }

    /// Takes this gateway out of the count.
    pub async fn leave(&self) {
        self.is_leaving.store(true, Relaxed);
        if let Some(session) = self.session() {
            let _ = self.heartbeat(&session.connection).await;
        }
    }

    /// Ends once a session is up, or the first attempt has failed. Call it before [`Self::maintain`].
    pub fn first_attempt(&self) -> impl Future<Output = ()> + use<> {
        let mut session = self.session.subscribe();
        async move {
            let _ = session.changed().await;
        }
    }

    /// Keeps a session up.
    pub async fn maintain(self: Arc<Self>, redis: RedisConfig) {
        let run_session = |connection| self.run_session(connection, &redis);
        let note_outage = |error: Error| self.note_outage(&error);
        SupervisedConnection::new(redis.clone()).keep_running(run_session, note_outage).await;
    }

    /// Closes the breaker if Redis answers a probe, and ends with the failure that opens it again.
    async fn run_session(&self, connection: RedisConnection, redis: &RedisConfig) -> Result<()> {
        self.probe(connection.clone()).await?;
        let session = Arc::new(RedisSession { connection, first_failure: Mutex::new(None) });
        self.session.send_replace(Some(Arc::clone(&session)));
        self.is_outage_announced.store(false, Relaxed);
        tracing::info!(gateway = self.gateway, "quotas are shared through {redis}");
        tokio::select! {
            error = self.count_gateways(&session) => self.fail(&session, &self.config.key(PROBE_KEY), error),
            () = self.lost() => {}
        }
        let failure = lock(&session.first_failure).take();
        Err(failure.expect("only a failure opens the breaker"))
    }

    /// In a Cluster the node that failed may not be the one that takes heartbeats, so the probe
    /// also makes an empty write to the suspect key.
    async fn probe(&self, mut connection: RedisConnection) -> Result<()> {
        let suspect_key = lock(&self.suspect_key).clone();
        self.within(redis::cmd("HDEL").arg(suspect_key).arg("").exec_async(&mut connection)).await?;
        let count = self.heartbeat(&connection).await?;
        self.gateways_seen.fetch_max(count, Relaxed);
        Ok(())
    }

    /// Goes on until a heartbeat fails.
    async fn count_gateways(&self, session: &RedisSession) -> Error {
        // After a restart of Redis the others take a moment to return. Until then the count only grows.
        let all_are_back = Instant::now() + self.config.lease.0;
        loop {
            sleep(HEARTBEAT.min(self.renewal())).await;
            let count = match self.heartbeat(&session.connection).await {
                Ok(count) => count,
                Err(error) => return error,
            };
            if Instant::now() < all_are_back {
                self.gateways_seen.fetch_max(count, Relaxed);
            } else {
                self.gateways_seen.store(count, Relaxed);
            }
        }
    }

    /// Renews this gateway's lease, and gives the number of gateways.
    async fn heartbeat(&self, connection: &RedisConnection) -> Result<u64> {
        let lease = if self.is_leaving.load(Relaxed) { 0 } else { self.config.lease.0.as_micros() };
        let key = self.config.key("gateways");
        let keys = [key.as_str()];
        let counting = GATEWAYS.run::<u64>(connection.clone(), &keys, (&self.gateway, lease));
        Ok(self.within(counting).await?.max(1))
    }

    async fn within<T>(&self, call: impl Future<Output = RedisResult<T>>) -> Result<T> {
        let patience = self.config.timeout.0;
        match timeout(patience, call).await {
            Ok(Ok(answer)) => Ok(answer),
            // As text, since the library's error repeats itself in its source.
            Ok(Err(error)) => Err(anyhow!("{error}")),
            Err(_) => Err(anyhow!("no answer within {patience:?}")),
        }
    }

    pub fn count_error(&self) {
        self.errors.fetch_add(1, Relaxed);
    }

    /// Only the present session's failure opens the breaker: a late one of an earlier session must not end this one.
    fn fail(&self, session: &RedisSession, key: &str, error: Error) {
        let is_present = self.session().is_some_and(|present| std::ptr::eq(&*present, session));
        if !is_present {
            self.count_error();
            return;
        }
        *lock(&session.first_failure) = Some(error);
        *lock(&self.suspect_key) = key.to_owned();
        self.session.send_replace(None);
    }

    /// For the failure that ended a session, and for each failed attempt to start one.
    fn note_outage(&self, error: &Error) {
        self.count_error();
        let was_announced = self.is_outage_announced.swap(true, Relaxed);
        if was_announced {
            tracing::debug!(error = format!("{error:#}"), "Redis is still down");
            return;
        }
        let outcome = match self.config.when_down {
            WhenDown::Share => "this gateway enforces its share of each quota",
            WhenDown::Refuse => "tenants with a quota are refused",
        };
        tracing::warn!(error = format!("{error:#}"), gateways = self.gateways(), "Redis is down, so {outcome}");
        // This ends the wait for a first attempt.
        self.session.send_replace(None);
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
