//! The journal's threads. One appends records, one syncs them, so that a slow sync delays no write,
//! and one watches the other two.

mod appender;
mod health;
mod repeats;

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use serde::Serialize;
use shard::reporting::journal::Journal;

use self::appender::Appender;
use self::health::{Duty, Watchdog};
use super::archive::{Archive, JournalSize};
use super::ship::Shipper;
use crate::config::usage::UsageConfig;

/// Open requests and unwritten records together. Full, the channel takes about 400 MB.
const CAPACITY: u64 = 500_000;
/// Leaves 5 of the promised 20 ms for being scheduled and for the write.
const WRITE_INTERVAL: Duration = Duration::from_millis(15);
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Serialize)]
pub struct JournalStatus {
    /// Records are reaching the disk. Shipping has no part in this.
    pub healthy: bool,
    pub written: u64,
    /// Records that are only in memory.
    pub waiting: u64,
    /// Requests turned away because they could not have been recorded.
    pub refused: u64,
    pub dropped: u64,
    /// Records that this process has sent to Redis, if shipping is on.
    pub shipped: Option<u64>,
    /// Why records are not reaching the disk or, if they are, Redis.
    pub problem: Option<String>,
    #[serde(flatten)]
    pub size: Option<JournalSize>,
}

pub struct JournalWriter {
    shared: Arc<Shared>,
    gateway: String,
    shipper: Option<Shipper>,
    archive: Arc<Archive>,
    /// Nothing is sent: the threads stop when this is dropped.
    running: Mutex<Option<Sender<Infallible>>>,
    /// The outcome of the last write and sync.
    closed: Receiver<Result<()>>,
}

struct Shared {
    folder: PathBuf,
    journal: Arc<Journal>,
    health: Watchdog,
    /// Segments with bytes that no sync has been started for.
    unsynced: Mutex<Vec<Arc<File>>>,
    /// Held during a sync, so that the last one waits for any before it.
    syncing: Mutex<()>,
    written: AtomicU64,
    /// Records taken from the channel and not yet written.
    batched: AtomicU64,
    /// A copy of their lines, since a writer that has stalled cannot give them back.
    in_hand: Mutex<Vec<u8>>,
}

impl JournalWriter {
    /// Returns `None` if the configuration asks for no journal.
    pub fn start(config: &UsageConfig, gateway_name: &str) -> Result<Option<Self>> {
        let Some(folder) = &config.path else { return Ok(None) };
        check_writable(folder).with_context(|| format!("cannot write the usage journal in {}", folder.display()))?;

        let shipper = match &config.ship {
            Some(ship) => Some(Shipper::start(ship.clone(), folder.clone())?),
            None => None,
        };
        let archive = Archive::start(config, folder.clone())?;
        let shared = Arc::new(Shared::new(folder.clone(), Journal::new(CAPACITY, config.on_failure)));
        let (running, stop) = channel::bounded(0);
        let (report_closed, closed) = channel::bounded(1);
        let spawn = |name: &str, work: ThreadBody| {
            let shared = Arc::clone(&shared);
            let stop = StopSignal(stop.clone());
            crate::process::spawn_vital(name.to_owned(), move || work(&shared, stop))
        };
        let gateway = gateway_name.to_owned();
        let write_and_report = move |shared: &Shared, stop: StopSignal| {
            let outcome = write(shared, &gateway, &stop);
            let _ = report_closed.send(outcome);
        };
        spawn("usage-write", Box::new(write_and_report))?;
        spawn("usage-sync", Box::new(sync))?;
        spawn("usage-watch", Box::new(watch))?;
        Ok(Some(Self {
            shared,
            gateway: gateway_name.to_owned(),
            shipper,
            archive,
            running: Mutex::new(Some(running)),
            closed,
        }))
    }

    pub fn journal(&self) -> Arc<Journal> {
        Arc::clone(&self.shared.journal)
    }

    pub fn status(&self) -> JournalStatus {
        let Shared { journal, health, written, .. } = &*self.shared;
        let problem = health.problem();
        JournalStatus {
            healthy: problem.is_none(),
            written: written.load(Relaxed),
            waiting: self.shared.waiting(),
            refused: journal.refused(),
            dropped: journal.dropped(),
            shipped: self.shipper.as_ref().map(Shipper::shipped),
            problem: problem.or_else(|| self.shipper.as_ref()?.problem()),
            size: self.archive.size(),
        }
    }

    /// Writes and syncs every record handed in so far. Call it once the shards have stopped.
    pub fn close(&self) -> Result<()> {
        if lock(&self.running).take().is_none() {
            return Ok(());
        }
        self.shared.health.log_drops();
        let result =
            self.closed.recv_timeout(CLOSE_TIMEOUT).unwrap_or_else(|_| Err(anyhow!("the usage journal has stalled")));
        let unwritten = self.shared.waiting();
        if unwritten > 0 {
            self.log_unwritten()?;
        }
        if let Some(shipper) = &self.shipper {
            shipper.close();
        }
        result.with_context(|| format!("{unwritten} usage records are in the log, and not in the journal"))?;
        let open = self.shared.journal.held();
        ensure!(open == 0, "the usage journal was closed without the records of {open} requests still open");
        Ok(())
    }

    /// The last resort. The records go round the log's queue, which drops what it has no room for.
    fn log_unwritten(&self) -> io::Result<()> {
        let mut log = io::stderr().lock();
        let mut lines = lock(&self.shared.in_hand).clone();
        loop {
            log.write_all(&lines)?;
            let Some(record) = self.shared.journal.pop() else { return Ok(()) };
            lines.clear();
            super::line::append(&record, &self.gateway, &mut lines);
        }
    }
}

/// A segment needs a lock too, which not every file system gives.
fn check_writable(folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder)?.lock()
}

type ThreadBody = Box<dyn FnOnce(&Shared, StopSignal) + Send>;

struct StopSignal(Receiver<Infallible>);

impl StopSignal {
    /// Returns false as soon as the journal is closing.
    fn sleep(&self, duration: Duration) -> bool {
        self.0.recv_timeout(duration) == Err(RecvTimeoutError::Timeout)
    }
}

fn write(shared: &Shared, gateway: &str, stop: &StopSignal) -> Result<()> {
    let mut appender = Appender::new(shared, gateway);
    while stop.sleep(WRITE_INTERVAL) {
        // A failure has raised the alarm, and the next round tries again.
        let _ = appender.drain();
    }
    appender.is_closing = true;
    // Room may yet appear. The last second is for the sync.
    let deadline = Instant::now() + CLOSE_TIMEOUT - SYNC_INTERVAL;
    if appender.drain().is_err() {
        tracing::warn!(records = shared.waiting(), "waiting for the usage journal to take its last records");
        while appender.drain().is_err() && Instant::now() < deadline {
            std::thread::sleep(WRITE_INTERVAL);
        }
    }
    let written = appender.drain();
    let synced = shared.sync();
    written.and(synced)
}

fn sync(shared: &Shared, stop: StopSignal) {
    let mut took = Duration::ZERO;
    while stop.sleep(SYNC_INTERVAL.saturating_sub(took)) {
        let started = Instant::now();
        let problem = shared.sync().err().map(|error| format!("{error:#}"));
        shared.health.report(Duty::Sync, problem);
        took = started.elapsed();
    }
}

fn watch(shared: &Shared, stop: StopSignal) {
    while stop.sleep(health::TICK) {
        shared.health.handle_tick();
    }
}

impl Shared {
    fn new(folder: PathBuf, journal: Arc<Journal>) -> Self {
        Self {
            folder,
            health: Watchdog::new(Arc::clone(&journal)),
            journal,
            unsynced: Mutex::default(),
            syncing: Mutex::default(),
            written: AtomicU64::new(0),
            batched: AtomicU64::new(0),
            in_hand: Mutex::default(),
        }
    }

    fn waiting(&self) -> u64 {
        self.journal.queued() + self.batched.load(Relaxed)
    }

    fn sync(&self) -> Result<()> {
        let _syncing = lock(&self.syncing);
        let files = std::mem::take(&mut *lock(&self.unsynced));
        if files.is_empty() {
            return Ok(());
        }
        // The folder too, or a crash could lose a new segment's name. That costs little when it is unchanged.
        let mut outcome = File::open(&self.folder).and_then(|folder| folder.sync_all());
        // Each file is synced, whatever has failed before it.
        for file in &files {
            let synced = file.sync_data();
            outcome = outcome.and(synced);
        }
        outcome.with_context(|| {
            format!("cannot sync the usage journal in {}, so its latest records may be lost", self.folder.display())
        })
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
