//! Follows each pool's `replicas_file`.
//!
//! Each file is read by itself, so that one on a hung mount holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use tokio::task::JoinHandle;

use super::Running;
use super::settling::Settling;
use super::watcher::Watcher;
use crate::config::{Config, ReplicaConfig, read_text};
use crate::fleet::PoolState;

/// Files are read this often even with no event, since a network file system sends none.
const INTERVAL: Duration = Duration::from_millis(500);
/// A read gets this long in each round, and is reported once it has taken `HUNG`.
const READ_TURN: Duration = Duration::from_millis(50);
const HUNG: Duration = Duration::from_secs(5);

/// One pool's file.
#[derive(Default)]
struct Follower {
    pending: Option<PendingRead>,
    settling: Settling,
}

struct PendingRead {
    task: JoinHandle<Result<String>>,
    began: Instant,
}

impl Follower {
    /// `None` while the read goes on.
    async fn read(&mut self, file: &Path) -> Option<Result<String>> {
        let read = self.pending.get_or_insert_with(|| {
            let path = file.to_owned();
            PendingRead { task: tokio::task::spawn_blocking(move || read_text(&path)), began: Instant::now() }
        });
        match tokio::time::timeout(READ_TURN, &mut read.task).await {
            Ok(outcome) => {
                self.pending = None;
                let text = outcome.unwrap_or_else(|error| Err(error.into()));
                Some(text.context("it is missing or unreadable"))
            }
            Err(_) if read.began.elapsed() > HUNG => Some(Err(anyhow!("reading it has taken over {HUNG:?}"))),
            Err(_) => None,
        }
    }
}

pub async fn follow(running: &Running) {
    let mut watcher = Watcher::default();
    let mut followers = BTreeMap::<(Arc<str>, PathBuf), Follower>::new();
    loop {
        let config = running.config();
        let files: BTreeSet<_> = config.pools.values().filter_map(|pool| pool.replicas_file.clone()).collect();
        followers.retain(|(_, file), _| files.contains(file));
        if let Err(error) = watcher.watch(files) {
            tracing::warn!(%error, "cannot watch replicas_file, so it is only polled");
        }
        for pool in running.fleet.pools() {
            let Some(known) = config.pools.get(&*pool.name) else { continue };
            let Some(file) = &known.replicas_file else { continue };
            let follower = followers.entry((Arc::clone(&pool.name), file.clone())).or_default();
            let Some(text) = follower.read(file).await else { continue };
            let is_open = watcher.is_open(file);
            let listed = text.and_then(|text| follower.settling.weigh(text, is_open, &known.listed, Instant::now()));
            let outcome = match listed {
                Ok(listed) if listed == known.listed => Ok(()),
                Ok(listed) => running.set_listed(&pool.name, file, listed).await,
                Err(error) => Err(error),
            };
            set_problem(&pool, outcome.err().map(|error| format!("{}: {error:#}", file.display())));
        }
        let _ = tokio::time::timeout(INTERVAL, watcher.changed()).await;
    }
}

/// Logs a problem once, however long it lasts.
fn set_problem(pool: &PoolState, problem: Option<String>) {
    let mut inner = pool.lock();
    if let Some(cause) = &problem
        && inner.listing_problem != problem
    {
        tracing::warn!(pool = &*pool.name, cause, "the replicas stay as they were");
    }
    inner.listing_problem = problem;
}

/// A pool that keeps its file through a reload keeps the replicas that it has from there.
pub(super) fn keep_listed(config: &mut Config, before: &Config) {
    for (name, known) in &before.pools {
        if let Some(pool) = config.pools.get_mut(name)
            && pool.replicas_file == known.replicas_file
        {
            pool.listed.clone_from(&known.listed);
        }
    }
}

impl Running {
    /// Gives a pool the replicas that its file lists, unless a reload has meanwhile given it another file.
    async fn set_listed(&self, pool: &str, file: &Path, listed: Vec<ReplicaConfig>) -> Result<()> {
        let _turn = self.changing_fleet.lock().await;
        let mut config = Config::clone(&self.config());
        if let Some(pool) = config.pools.get_mut(pool)
            && pool.replicas_file.as_deref() == Some(file)
        {
            pool.listed = listed;
        }
        self.set_config(config, BTreeMap::new()).await
    }

    /// Adds those that the old process had from a pool's file, which may have been half written when we read it.
    pub(super) async fn add_listed(&self, pool: &str, file: &Path, mut listed: Vec<ReplicaConfig>) -> Result<()> {
        let Some(own) = self.config().pools.get(pool).map(|pool| pool.listed.clone()) else { return Ok(()) };
        listed.retain(|replica| own.iter().all(|known| known.url != replica.url));
        if listed.is_empty() {
            return Ok(());
        }
        listed.extend(own);
        self.set_listed(pool, file, listed).await
    }
}
