//! Who may call the gateway: the tenants and keys of the file, those that were made at run time, and what they have spent.
//!
//! The state is a set of [entries] in memory, which is what is in force. [`saving`] keeps the `state` folder in step
//! with it, and [`sharing`] the other gateways. No shard ever waits for either.

mod audit;
pub mod changes;
mod database;
mod entries;
mod faults;
mod fit;
mod freeing;
mod key_changes;
mod last_use;
mod lists;
mod mirror;
pub mod quota;
mod registry;
mod roster;
mod saving;
pub mod secret;
mod self_service;
mod sharing;
mod spend;
mod tenant_changes;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_channel::mpsc;
use shard::Gateway;
use shard::api::keys::KeysCall;
use shard::table::keys::Keys;
use shard::table::tenant::Tenant;
use tokio::sync::{Notify, watch};

pub use self::audit::{Actor, Event};
pub use self::database::Disk;
use self::database::{FileIdentity, StateContents};
use self::entries::{Cursor, EntryOrigin, StateEntry};
pub use self::faults::inspect;
use self::faults::{describe_damage, describe_faults, refuse_new};
use self::fit::ConfigFile;
pub use self::key_changes::ItsKeys;
use self::quota::Quotas;
use self::registry::Subject;
use self::roster::Roster;
use self::spend::{Spend, WhichMeters};
use crate::config::Config;
use crate::config::quota::WhenDown;
use crate::process;

/// How long starting waits for what other gateways changed meanwhile.
const CATCH_UP_TIMEOUT: Duration = Duration::from_secs(10);
/// How long stopping waits for Redis to take the last spend.
const LEAVING_TIMEOUT: Duration = Duration::from_secs(2);
/// The process that last had the folder.
const PROCESS_NOTE: &str = "process";
/// How many gateways that process saw, for a start while Redis is down.
const GATEWAYS_NOTE: &str = "gateways";
/// A longer list says less.
const MAX_PROBLEMS: usize = 8;

pub struct Tenants {
    pub quotas: Arc<Quotas>,
    pub disk: Option<Disk>,
    /// The folder's notes, as they were at the start.
    pub notes: BTreeMap<String, String>,
    gateway: Arc<Gateway>,
    /// For the audit.
    gateway_name: String,
    keys_calls: tokio::sync::Mutex<mpsc::UnboundedReceiver<KeysCall>>,
    /// This process's name among the others.
    process: String,
    /// The process that had the folder before, unless that is still running.
    dead_process: Option<String>,
    /// Locked only on the poller core, and never across an await.
    inner: Mutex<TenantsState>,
    /// Held from a change's checks until it is in force.
    changing: tokio::sync::Mutex<()>,
    disk_progress: tokio::sync::Mutex<DiskProgress>,
    sharing: watch::Sender<Sharing>,
    has_unsent: Notify,
}

struct TenantsState {
    roster: Roster,
    /// Old tables of keys that a shard was still reading. They are held here so that no shard has to free one.
    replaced_keys: Vec<Arc<Keys>>,
    /// The other processes that Redis lists.
    peers: BTreeSet<String>,
    /// With `successor`, the other process of an upgrade.
    predecessor: Option<String>,
    successor: Option<String>,
    /// The names of deleted entries, for Redis to delete too.
    forgotten: Vec<String>,
    disk_problem: Option<String>,
    is_stopping: bool,
}

struct DiskProgress {
    identity: Option<FileIdentity>,
    /// The last entry that has been read, in the file's own numbers.
    read: i64,
    saved: Cursor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Sharing {
    /// There is no Redis, or no state.
    Alone,
    Connecting,
    OutOfReach,
    /// We have the others' entries, and they have ours up to the number `heard`.
    InStep {
        heard: u64,
        is_anyone_silent: bool,
    },
    /// The process is stopping, and has told Redis so.
    Left,
}

impl Tenants {
    /// Reads the state, and puts it in force with the tenants of `config`.
    pub fn open(gateway: Arc<Gateway>, name: &str, config: Arc<Config>, has_had_tenants: bool) -> Result<Self> {
        let folder = config.server.state.as_deref();
        let contents = match folder {
            Some(folder) => read_state(folder)?,
            None => StateContents::default(),
        };
        let disk = folder.map(Disk::new).transpose()?;
        let gateways = contents.notes.get(GATEWAYS_NOTE).and_then(|count| count.parse().ok()).unwrap_or(1);
        let quotas = Arc::new(Quotas::start(&config.quota, gateways).context("[quota]")?);
        let spend = Spend::new(disk.is_some().then(spend::today));
        let own_process = spend.process.clone();
        let is_shared = disk.is_some() && config.quota.redis.is_some();

        let mut roster = Roster::new(Arc::clone(&config), spend, Arc::clone(&quotas), has_had_tenants);
        // An order, or a request with a key of the file, leaves these even before the others have been heard.
        let is_mere_trace =
            |entry: &StateEntry| [audit::PREFIX, last_use::PREFIX].iter().any(|prefix| entry.name.starts_with(prefix));
        let is_empty = contents.entries.iter().all(is_mere_trace);
        roster.keys.are_awaited = is_shared && is_empty && !config.is_open(true);
        let mut inner = TenantsState::new(roster);
        let earlier_process = contents.notes.get(PROCESS_NOTE).cloned();
        let mut dead_process = None;
        if process::has_predecessor() {
            inner.predecessor = earlier_process;
        } else {
            dead_process = earlier_process;
        }
        let disk_progress = DiskProgress { identity: None, read: contents.last_number, saved: Cursor::default() };
        let (keys_desk, keys_calls) = mpsc::unbounded();
        ensure!(gateway.keys_desk.set(keys_desk).is_ok(), "the tenants have been opened already");
        let tenants = Self {
            quotas,
            disk,
            notes: contents.notes,
            gateway,
            gateway_name: name.to_owned(),
            keys_calls: tokio::sync::Mutex::new(keys_calls),
            process: own_process,
            dead_process,
            inner: Mutex::new(inner),
            changing: tokio::sync::Mutex::new(()),
            disk_progress: tokio::sync::Mutex::new(disk_progress),
            sharing: watch::Sender::new(if is_shared { Sharing::Connecting } else { Sharing::Alone }),
            has_unsent: Notify::new(),
        };
        tenants.merge(contents.entries, EntryOrigin::Disk);
        tenants.lock().count_others(&tenants.quotas);
        tenants.publish(&mut tenants.lock());
        Ok(tenants)
    }

    fn lock(&self) -> MutexGuard<'_, TenantsState> {
        self.inner.lock().expect("a panic on the poller core ends the process")
    }

    /// Keeps the state in step with its folder and with the other gateways, frees what has gone and answers
    /// `/v1/keys`, for as long as the future is polled.
    pub async fn follow(&self) {
        tokio::join!(self.keep_saving(), self.keep_sharing(), self.keep_freeing(), self.keep_serving_managers());
    }

    /// Waits for what the other gateways changed while this one was down, unless Redis is out of reach.
    pub async fn catch_up(&self) {
        let mut sharing = self.sharing.subscribe();
        let connected = sharing.wait_for(|sharing| *sharing != Sharing::Connecting);
        let _ = tokio::time::timeout(CATCH_UP_TIMEOUT, connected).await;
    }

    /// Saves and shares the last spend. The shards must have stopped.
    pub async fn close(&self) -> Result<()> {
        self.quotas.flush().await;
        let Some(disk) = &self.disk else { return Ok(()) };
        self.read_meters(WhichMeters::All);
        self.lock().is_stopping = true;
        self.has_unsent.notify_one();
        let saved = self.save(disk).await;
        let checkpointed = disk.with(|database| database.checkpoint()).await;

        let mut sharing = self.sharing.subscribe();
        let is_over = |sharing: &Sharing| matches!(sharing, Sharing::Alone | Sharing::OutOfReach | Sharing::Left);
        let _ = tokio::time::timeout(LEAVING_TIMEOUT, sharing.wait_for(is_over)).await;
        saved.and(checkpointed)
    }

    /// Refuses a file that would shut out whoever is let in now.
    pub fn check_config(&self, config: &Config) -> Result<()> {
        let file = ConfigFile::new(Arc::new(config.clone()));
        let misfits = file.misfits(&self.lock().roster.registry);
        refuse_new(&misfits, &self.misfit_ids())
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
        self.publish(&mut inner);
    }

    pub fn served(&self) -> Vec<Arc<Tenant>> {
        let roster = &self.lock().roster;
        let anonymous = roster.keys.anonymous.as_ref().map(|anyone| &anyone.tenant);
        roster.served.values().chain(anonymous).cloned().collect()
    }

    pub fn has_had_tenants(&self) -> bool {
        self.lock().roster.has_had_tenants
    }

    pub fn problems(&self) -> Vec<String> {
        let Some(disk) = &self.disk else { return Vec::new() };
        let inner = self.lock();
        let faults = describe_faults(&inner.roster.registry, &inner.roster.misfits, &disk.path);
        let mut problems = Vec::from_iter(faults.take(MAX_PROBLEMS));
        if let Some(problem) = &inner.disk_problem {
            problems.push(problem.clone());
        }
        if *self.sharing.borrow() == Sharing::OutOfReach {
            problems.push("keys, tenants and spend are not being shared".to_owned());
        }
        problems
    }

    /// Puts in force those entries that are news, and says whether any was.
    fn merge(&self, entries: Vec<StateEntry>, origin: EntryOrigin) -> bool {
        let inner = &mut *self.lock();
        let mut has_news = false;
        let mut have_keys_changed = false;
        for entry in entries {
            if !inner.roster.entries.is_news(&entry) {
                continue;
            }
            has_news = true;
            have_keys_changed |= Subject::of(&entry.name).is_some();
            let name = entry.name.clone();
            if let Err(error) = inner.roster.apply(entry, origin)
                && let Some(disk) = &self.disk
            {
                tracing::error!("{}", describe_damage(&name, &error.to_string(), &disk.path));
            }
        }
        if have_keys_changed {
            inner.roster.keys.are_awaited = false;
            self.publish(inner);
        }
        has_news
    }

    fn publish(&self, inner: &mut TenantsState) {
        let replaced = self.gateway.keys.swap(Arc::new(inner.roster.keys.clone()));
        if let Err(still_read) = Arc::try_unwrap(replaced) {
            inner.replaced_keys.push(still_read);
        }
    }

    /// Makes entries of the keys that have been used, and of what has been spent and reserved, since the last time.
    fn read_meters(&self, which: WhichMeters) {
        let is_cut_off = *self.sharing.borrow() == Sharing::OutOfReach;
        let roster = &mut self.lock().roster;
        let refuses = is_cut_off && roster.file.config.quota.when_down == WhenDown::Refuse;
        roster.spend.bookkeeping.refuses.store(refuses, Relaxed);
        roster.note_uses();
        roster.spend.read_meters(spend::today(), which, is_cut_off, &mut roster.entries);
    }
}

impl TenantsState {
    fn new(roster: Roster) -> Self {
        Self {
            roster,
            replaced_keys: Vec::new(),
            peers: BTreeSet::new(),
            predecessor: None,
            successor: None,
            forgotten: Vec::new(),
            disk_problem: None,
            is_stopping: false,
        }
    }

    /// Tells the meters who else may be spending.
    fn count_others(&mut self, quotas: &Quotas) {
        if !process::has_predecessor() {
            self.predecessor = None;
        }
        let live = BTreeSet::from_iter(self.peers.iter().chain(&self.predecessor).chain(&self.successor).cloned());
        // These two counts also have the processes of an earlier release, which name themselves nowhere.
        let with_quotas = quotas.status().map_or(0, |redis| redis.gateways - 1);
        let in_upgrade = u64::from(process::has_predecessor() || process::is_handing_over());
        let others = (live.len() as u64).max(with_quotas).max(in_upgrade);
        self.roster.spend.bookkeeping.others.store(others, Relaxed);
        self.roster.spend.set_live(live);
    }
}

fn read_state(folder: &Path) -> Result<StateContents> {
    let path = database::file_in(folder);
    if path.metadata().is_ok_and(|file| file.len() == 0) {
        tracing::error!("{} has been emptied, so the keys and the spend that it held are gone", path.display());
    }
    StateContents::read(&path)
}
