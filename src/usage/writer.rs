//! The journal's threads. One appends records, one syncs them, so that a slow sync delays no write,
//! and one watches the other two.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use crossbeam::channel::{self, Receiver, RecvTimeoutError, Sender};
use jiff::Timestamp;
use serde::Serialize;
use shard::usage::Journal;

use super::config::UsageConfig;
use super::health::{self, Health, Task};
use super::line;
use super::segment::Segment;

/// Open requests and unwritten records together. Full, the channel takes about 170 MB.
const CAPACITY: u64 = 500_000;
/// Leaves 5 of the promised 20 ms for being scheduled and for the write.
const WRITE_INTERVAL: Duration = Duration::from_millis(15);
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const BATCH_BYTES: usize = 256 << 10;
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
    pub problem: Option<String>,
}

pub struct JournalWriter {
    shared: Arc<Shared>,
    /// Nothing is sent: the threads stop when this is dropped.
    running: Mutex<Option<Sender<Infallible>>>,
    /// The outcome of the last write and sync.
    closed: Receiver<Result<()>>,
}

struct Shared {
    folder: PathBuf,
    journal: Arc<Journal>,
    health: Health,
    /// Segments with bytes that no sync has been started for.
    unsynced: Mutex<Vec<Arc<File>>>,
    /// Held during a sync, so that the last one waits for any before it.
    syncing: Mutex<()>,
    written: AtomicU64,
    /// Records taken from the channel and not yet written.
    batched: AtomicU64,
}

impl JournalWriter {
    /// Returns `None` if the configuration asks for no journal.
    pub fn start(config: &UsageConfig, gateway_name: &str) -> Result<Option<Self>> {
        let Some(folder) = &config.path else { return Ok(None) };
        std::fs::create_dir_all(folder)
            .and_then(|()| tempfile::tempfile_in(folder))
            .with_context(|| format!("cannot write the usage journal in {}", folder.display()))?;

        let journal = Journal::new(CAPACITY, config.on_failure);
        let shared = Arc::new(Shared {
            folder: folder.clone(),
            health: Health::new(Arc::clone(&journal)),
            journal,
            unsynced: Mutex::default(),
            syncing: Mutex::default(),
            written: AtomicU64::new(0),
            batched: AtomicU64::new(0),
        });
        let (running, stop) = channel::bounded(0);
        let (report_closed, closed) = channel::bounded(1);
        let spawn = |name: &str, work: Work| {
            let (shared, stop) = (Arc::clone(&shared), Stop(stop.clone()));
            std::thread::Builder::new().name(name.to_owned()).spawn(move || work(&shared, stop))
        };
        let gateway = gateway_name.to_owned();
        spawn("usage-write", Box::new(move |shared, stop| drop(report_closed.send(write(shared, &gateway, &stop)))))?;
        spawn("usage-sync", Box::new(sync))?;
        spawn("usage-watch", Box::new(watch))?;
        Ok(Some(Self { shared, running: Mutex::new(Some(running)), closed }))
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
            shipped: None,
            problem,
        }
    }

    /// Writes and syncs every record handed in so far. Call it once the shards have stopped.
    pub fn close(&self) -> Result<()> {
        if lock(&self.running).take().is_none() {
            return Ok(());
        }
        self.shared.health.log_drops();
        let Ok(result) = self.closed.recv_timeout(CLOSE_TIMEOUT) else {
            bail!("the usage journal has stalled, with {} records unwritten", self.shared.waiting());
        };
        result?;
        let open = self.shared.journal.held();
        ensure!(open == 0, "the usage journal was closed without the records of {open} requests still open");
        Ok(())
    }
}

type Work = Box<dyn FnOnce(&Shared, Stop) + Send>;

struct Stop(Receiver<Infallible>);

impl Stop {
    /// Returns false as soon as the journal is closing.
    fn sleep(&self, duration: Duration) -> bool {
        self.0.recv_timeout(duration) == Err(RecvTimeoutError::Timeout)
    }
}

fn write(shared: &Shared, gateway: &str, stop: &Stop) -> Result<()> {
    let mut appender = Appender { shared, gateway, segment: None, batch: Vec::new(), sent: 0 };
    let describe = |error| format!("cannot write the usage journal in {}: {error}", shared.folder.display());
    while stop.sleep(WRITE_INTERVAL) {
        if let Err(error) = appender.drain() {
            shared.health.report(Task::Write, Some(describe(error)));
        }
    }
    let (drained, synced) = (appender.drain(), shared.sync());
    if let Err(error) = drained {
        bail!("{}; {} records are lost", describe(error), shared.waiting());
    }
    synced
}

fn sync(shared: &Shared, stop: Stop) {
    let mut took = Duration::ZERO;
    while stop.sleep(SYNC_INTERVAL.saturating_sub(took)) {
        let started = Instant::now();
        shared.health.report(Task::Sync, shared.sync().err().map(|error| format!("{error:#}")));
        took = started.elapsed();
    }
}

fn watch(shared: &Shared, stop: Stop) {
    while stop.sleep(health::TICK) {
        shared.health.handle_tick();
    }
}

impl Shared {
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
        let folder = File::open(&self.folder).and_then(|folder| folder.sync_all());
        files.iter().map(|file| file.sync_data()).fold(folder, io::Result::and).with_context(|| {
            format!("cannot sync the usage journal in {}, so its latest records may be lost", self.folder.display())
        })
    }
}

/// Moves records from the channel to the current segment, and keeps those that it could not write.
struct Appender<'a> {
    shared: &'a Shared,
    gateway: &'a str,
    segment: Option<Segment>,
    /// Whole lines.
    batch: Vec<u8>,
    /// How much of the batch the OS has taken.
    sent: usize,
}

impl Appender<'_> {
    fn drain(&mut self) -> io::Result<()> {
        let Shared { journal, health, written, batched, .. } = self.shared;
        loop {
            if self.batch.is_empty() {
                self.segment.take_if(|segment| segment.is_finished(Timestamp::now()));
                while self.batch.len() < BATCH_BYTES
                    && let Some(record) = journal.pop()
                {
                    batched.fetch_add(1, Relaxed);
                    line::append(&record, self.gateway, &mut self.batch);
                }
            }
            if !self.batch.is_empty() {
                self.write_batch()?;
            }
            let records = batched.swap(0, Relaxed);
            journal.release(records);
            written.fetch_add(records, Relaxed);
            health.report(Task::Write, None);
            if journal.queued() == 0 {
                return Ok(());
            }
        }
    }

    /// After an error the next call carries on in mid-line, so a full disk tears nothing.
    fn write_batch(&mut self) -> io::Result<()> {
        self.segment.take_if(|segment| segment.is_deleted());
        let segment = match &mut self.segment {
            Some(segment) => segment,
            none => {
                // The whole batch again: a record that is written twice is still counted once.
                self.sent = 0;
                none.insert(Segment::create(&self.shared.folder, self.gateway, Timestamp::now())?)
            }
        };
        while self.sent < self.batch.len() {
            match (&*segment.file).write(&self.batch[self.sent..]) {
                Ok(0) => return Err(ErrorKind::WriteZero.into()),
                Ok(bytes) => {
                    self.sent += bytes;
                    segment.bytes += bytes as u64;
                }
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => {
                    // Any error but a lack of room may be the file's own, so the next try takes a new one.
                    if segment.bytes > 0 && !matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded) {
                        self.segment = None;
                    }
                    return Err(error);
                }
            }
            let mut unsynced = lock(&self.shared.unsynced);
            if !unsynced.last().is_some_and(|last| Arc::ptr_eq(last, &segment.file)) {
                unsynced.push(Arc::clone(&segment.file));
            }
        }
        self.batch.clear();
        self.sent = 0;
        Ok(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
