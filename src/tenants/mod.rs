//! Who may call the gateway: the tenants and keys of the file, those that were made at run time, and what they have spent.
//!
//! The state is a set of [entries] in memory, which is what is in force. [`saving`] keeps the `state` folder in step
//! with it, and [`sharing`] the other gateways. No shard ever waits for either.

pub mod changes;
mod database;
mod entries;
mod fit;
mod lists;
mod mirror;
pub mod quota;
mod registry;
mod roster;
mod saving;
pub mod secret;
mod sharing;
mod spend;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use shard::Gateway;
use shard::table::tenant::Tenant;
use tokio::sync::{Notify, watch};

pub use self::database::Disk;
use self::database::{Contents, Identity};
use self::entries::{Cursor, Entries, Entry, Origin};
use self::fit::{File, Misfits};
use self::registry::{Registry, Subject};
use self::roster::Roster;
use self::spend::Spend;
use crate::config::Config;
use crate::config::quota::WhenDown;
use crate::process;
use crate::tenants::quota::Quotas;

/// How long starting waits for what other gateways changed meanwhile, and stopping for Redis to take the last spend.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
const LEAVING_TIMEOUT: Duration = Duration::from_secs(2);
/// The process that last had the folder, and how many gateways it saw. A start while Redis is down needs the second.
const PROCESS_NOTE: &str = "process";
const GATEWAYS_NOTE: &str = "gateways";
/// A longer list says less.
const MAX_PROBLEMS: usize = 8;

pub struct Tenants {
    pub quotas: Arc<Quotas>,
    pub disk: Option<Disk>,
    /// As they were at the start.
    pub notes: BTreeMap<String, String>,
    gateway: Arc<Gateway>,
    /// This process's name among the others.
    process: String,
    /// The one that had the folder before, unless that is still running.
    dead_process: String,
    /// Locked only on the poller core, and never across an await.
    inner: Mutex<Inner>,
    /// Held from a change's checks until it is in force.
    changing: tokio::sync::Mutex<()>,
    disk_progress: tokio::sync::Mutex<DiskProgress>,
    sharing: watch::Sender<Sharing>,
    has_unsent: Notify,
}

struct Inner {
    entries: Entries,
    roster: Roster,
    /// The other processes that are running: those that Redis lists, and the other one of an upgrade.
    peers: BTreeSet<String>,
    predecessor: Option<String>,
    successor: Option<String>,
    /// The names of deleted entries, for Redis to delete too.
    forgotten: Vec<String>,
    disk_problem: Option<String>,
    is_stopping: bool,
}

struct DiskProgress {
    identity: Option<Identity>,
    /// In the file's own numbers.
    read: i64,
    saved: Cursor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sharing {
    /// There is no Redis, or no state.
    Alone,
    Connecting,
    OutOfReach,
    /// We have the others' entries, and they have ours up to this number.
    InStep {
        heard: u64,
        is_anyone_silent: bool,
    },
    Left,
}

impl Tenants {
    /// Reads the state, and puts it in force with the tenants of `config`.
    pub fn open(gateway: Arc<Gateway>, config: Arc<Config>, has_had_tenants: bool) -> Result<Self> {
        let folder = config.server.state.as_deref();
        let Contents { entries, number, notes } = folder.map(read_state).transpose()?.unwrap_or_default();
        let disk = folder.map(Disk::new).transpose()?;
        let gateways = notes.get(GATEWAYS_NOTE).and_then(|count| count.parse().ok()).unwrap_or(1);
        let quotas = Arc::new(Quotas::start(&config.quota, gateways).context("[quota]")?);
        let spend = Spend::new(folder.map(|_| spend::today()));
        let is_shared = folder.is_some() && config.quota.redis.is_some();
        let earlier = notes.get(PROCESS_NOTE).cloned();
        let (predecessor, dead_process) = if process::has_predecessor() { (earlier, None) } else { (None, earlier) };

        let mut roster = Roster::new(Arc::clone(&config), spend, Arc::clone(&quotas), has_had_tenants);
        roster.keys.are_awaited = is_shared && entries.is_empty() && !config.is_open(true);
        let tenants = Self {
            quotas,
            disk,
            notes,
            gateway,
            process: roster.spend.process.clone(),
            dead_process: dead_process.unwrap_or_default(),
            inner: Mutex::new(Inner {
                entries: Entries::default(),
                roster,
                peers: BTreeSet::new(),
                predecessor,
                successor: None,
                forgotten: Vec::new(),
                disk_problem: None,
                is_stopping: false,
            }),
            changing: Default::default(),
            disk_progress: DiskProgress { identity: None, read: number, saved: Cursor::default() }.into(),
            sharing: watch::Sender::new(if is_shared { Sharing::Connecting } else { Sharing::Alone }),
            has_unsent: Notify::new(),
        };
        tenants.merge(entries, Origin::Disk);
        tenants.lock().count_others(&tenants.quotas);
        tenants.publish(&tenants.lock());
        Ok(tenants)
    }

    fn lock(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    /// Keeps the state in step with its folder and with the other gateways, for as long as it is polled.
    pub async fn follow(&self) {
        let Some(disk) = &self.disk else { return };
        let config = Arc::clone(&self.lock().roster.file.config);
        let sharing = async {
            if let Some(redis) = &config.quota.redis {
                self.keep_sharing(redis, &config.quota).await;
            }
        };
        tokio::join!(self.keep_saving(disk), sharing);
    }

    /// Waits for what the other gateways changed while this one was down, unless Redis is out of reach.
    pub async fn catch_up(&self) {
        let mut sharing = self.sharing.subscribe();
        let _ = tokio::time::timeout(CATCH_UP_TIMEOUT, sharing.wait_for(|it| *it != Sharing::Connecting)).await;
    }

    /// Call it once the shards have stopped.
    pub async fn close(&self) -> Result<()> {
        self.quotas.flush().await;
        let Some(disk) = &self.disk else { return Ok(()) };
        self.read_meters(true);
        self.lock().is_stopping = true;
        self.has_unsent.notify_one();
        let saved = self.save(disk).await.and(disk.with(|database| database.checkpoint()).await);
        let is_over = |sharing: &Sharing| matches!(sharing, Sharing::Alone | Sharing::OutOfReach | Sharing::Left);
        let _ = tokio::time::timeout(LEAVING_TIMEOUT, self.sharing.subscribe().wait_for(is_over)).await;
        saved
    }

    /// Refuses a file that would shut out whoever is let in now.
    pub fn check_config(&self, config: &Config) -> Result<()> {
        let known = self.misfit_ids();
        refuse_new(&File::new(Arc::new(config.clone())).misfits(&self.lock().roster.registry), &known)
    }

    /// The same for the file in force, where the process that this one replaces had the misfits `known`.
    pub fn check_upgrade(&self, known: &BTreeSet<String>) -> Result<()> {
        refuse_new(&self.lock().roster.misfits, known)
    }

    pub fn misfit_ids(&self) -> BTreeSet<String> {
        self.lock().roster.misfits.iter().map(|(name, misfit)| misfit.id(name)).collect()
    }

    pub fn set_config(&self, config: Arc<Config>) {
        let mut inner = self.lock();
        inner.roster.set_config(config);
        self.publish(&inner);
    }

    pub fn served(&self) -> Vec<Arc<Tenant>> {
        let roster = &self.lock().roster;
        roster.served.values().chain(roster.keys.anonymous.iter().map(|anyone| &anyone.tenant)).cloned().collect()
    }

    pub fn has_had_tenants(&self) -> bool {
        self.lock().roster.has_had_tenants
    }

    pub fn problems(&self) -> Vec<String> {
        let Some(disk) = &self.disk else { return Vec::new() };
        let inner = self.lock();
        let faults = describe_faults(&inner.roster.registry, &inner.roster.misfits, &disk.path);
        let mut problems = Vec::from_iter(faults.take(MAX_PROBLEMS));
        problems.extend(inner.disk_problem.clone());
        if *self.sharing.borrow() == Sharing::OutOfReach {
            problems.push("keys, tenants and spend are not being shared".to_owned());
        }
        problems
    }

    /// Puts in force those that are news, and says whether any was.
    fn merge(&self, entries: Vec<Entry>, origin: Origin) -> bool {
        let inner = &mut *self.lock();
        let last_number = inner.entries.last_number();
        let mut have_keys_changed = false;
        for entry in entries {
            if !inner.entries.is_news(&entry) {
                continue;
            }
            let outcome = inner.roster.apply(&entry);
            if let (Err(error), Some(disk)) = (&outcome, &self.disk) {
                tracing::error!("{}", describe_damage(&entry.name, &error.to_string(), &disk.path));
            }
            have_keys_changed |= Subject::of(&entry.name).is_some();
            inner.entries.insert(entry, origin, outcome.is_err());
        }
        if have_keys_changed {
            inner.roster.keys.are_awaited = false;
            self.publish(inner);
        }
        inner.entries.last_number() > last_number
    }

    fn publish(&self, inner: &Inner) {
        self.gateway.keys.store(Arc::new(inner.roster.keys.clone()));
    }

    /// Makes entries of what has been spent and reserved since the last time.
    pub fn read_meters(&self, is_for_all: bool) {
        let is_cut_off = *self.sharing.borrow() == Sharing::OutOfReach;
        let Inner { entries, roster, .. } = &mut *self.lock();
        let refuses = is_cut_off && roster.file.config.quota.when_down == WhenDown::Refuse;
        roster.spend.bookkeeping.refuses.store(refuses, Relaxed);
        roster.spend.read_meters(spend::today(), is_for_all, is_cut_off, entries);
    }
}

impl Inner {
    /// Tells the meters who else may be spending.
    fn count_others(&mut self, quotas: &Quotas) {
        if !process::has_predecessor() {
            self.predecessor = None;
        }
        let live = BTreeSet::from_iter(self.peers.iter().chain(&self.predecessor).chain(&self.successor).cloned());
        // These counts also have the processes of an earlier release, which name themselves nowhere.
        let with_quotas = quotas.status().map_or(0, |redis| redis.gateways - 1);
        let in_upgrade = u64::from(process::has_predecessor() || process::is_handing_over());
        let others = (live.len() as u64).max(with_quotas).max(in_upgrade);
        self.roster.spend.bookkeeping.others.store(others, Relaxed);
        self.roster.spend.set_live(live);
    }
}

/// What a gateway with this file would find in its state: how many tenants, and what is wrong.
pub fn inspect(config: &Config, folder: &Path) -> Result<(usize, Vec<String>)> {
    let path = database::file_in(folder);
    let mut registry = Registry::default();
    let mut spend = Spend::new(None);
    for entry in Contents::read(&path)?.entries {
        if let Err(error) = registry.apply(&entry).and_then(|()| spend.apply(&entry)) {
            registry.damaged.insert(entry.name, error.to_string());
        }
    }
    let misfits = File::new(Arc::new(config.clone())).misfits(&registry);
    let is_tenant = |subject: &Subject| matches!(subject, Subject::Tenant(name) if !registry.was_removed(name));
    Ok((registry.subjects().filter(is_tenant).count(), describe_faults(&registry, &misfits, &path).collect()))
}

fn read_state(folder: &Path) -> Result<Contents> {
    let path = database::file_in(folder);
    if path.metadata().is_ok_and(|file| file.len() == 0) {
        tracing::error!("{} has been emptied, so the keys and the spend that it held are gone", path.display());
    }
    Contents::read(&path)
}

fn refuse_new(misfits: &Misfits, known: &BTreeSet<String>) -> Result<()> {
    match misfits.iter().find(|(name, misfit)| !known.contains(&misfit.id(name))) {
        Some((name, misfit)) => bail!(misfit.describe(name, "would be")),
        None => Ok(()),
    }
}

fn describe_faults(registry: &Registry, misfits: &Misfits, path: &Path) -> impl Iterator<Item = String> {
    let damage = registry.damaged.iter().map(move |(name, cause)| describe_damage(name, cause, path));
    damage.chain(misfits.iter().map(|(name, misfit)| misfit.describe(name, "is")))
}

fn describe_damage(entry_name: &str, cause: &str, path: &Path) -> String {
    format!("the entry `{entry_name}` in {} is damaged, or of a later release: {cause}", path.display())
}
