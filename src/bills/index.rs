//! Each tenant's [summary](super::summary) of each of the journal's files, so that a question reads no other tenant's
//! records, and no record twice.
//!
//! The index is only a cache. It is begun at the first question, and from then on a thread keeps it up.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Once, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use jiff::SignedDuration;
use rusqlite::{Connection, ErrorCode, OptionalExtension, Transaction, TransactionBehavior, params};

use super::inventory::{Inventory, is_plain, length_of, month_of};
use super::parcel::EachFile;
use super::summary::{Summary, text_of};
use crate::process;
use crate::records::line::MAX_LINE_BYTES;
use crate::records::report::entry;
use crate::records::report::period::TimeRange;
use crate::records::{files, segment};

/// The number is the format's version. A release that changes it begins another file.
const FILE_NAME: &str = ".summaries-1.sqlite";
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS files (name TEXT PRIMARY KEY, length INTEGER, resume_at INTEGER);
    CREATE TABLE IF NOT EXISTS summaries (
        tenant TEXT, month TEXT, by_user INTEGER, file TEXT, lines BLOB, PRIMARY KEY (tenant, month, by_user, file));
    CREATE INDEX IF NOT EXISTS summaries_by_file ON summaries (file);";
/// The other process of an upgrade may be in the middle of a step.
const BUSY_TIMEOUT: Duration = Duration::from_secs(10);
/// A step is one transaction. It ends with the file that it has reached by then.
const STEP_TIME: Duration = Duration::from_millis(500);
/// Lets a question in between two steps.
const STEP_PAUSE: Duration = Duration::from_millis(20);
const UPKEEP_INTERVAL: Duration = Duration::from_secs(60);
/// How long a question works on what the index lacks.
const MAX_CATCH_UP: Duration = Duration::from_secs(10);
/// A question does not wait for a segment that was opened this long after its month.
const LATENESS: SignedDuration = SignedDuration::from_hours(24);
/// Bounds the memory for one file. A full segment has about 300,000.
const MAX_FILE_RECORDS: u64 = 1_000_000;

pub struct Index {
    folder: PathBuf,
    /// Held through a step, so that summarising never takes more than one core.
    stepping: Mutex<()>,
    upkeep: Once,
}

struct Source<'a> {
    /// A segment's name, or another file's path.
    name: &'a str,
    path: &'a Path,
    is_segment: bool,
}

/// A tenant, a month, and whether users are kept apart.
type Summaries = HashMap<(String, String, bool), Summary>;

impl Index {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), stepping: Mutex::default(), upkeep: Once::new() }
    }

    pub fn send(
        self: &Arc<Self>,
        inventory: &Inventory,
        month: TimeRange,
        tenant: &str,
        by_user: bool,
        each: EachFile,
    ) -> Result<()> {
        self.upkeep.call_once(|| self.start_upkeep());
        let outcome = self.send_summaries(inventory, month, tenant, by_user, each);
        self.drop_if_corrupt(&outcome);
        outcome
    }

    fn send_summaries(
        &self,
        inventory: &Inventory,
        month: TimeRange,
        tenant: &str,
        by_user: bool,
        each: EachFile,
    ) -> Result<()> {
        let mut database = self.open()?;
        let deadline = Instant::now() + MAX_CATCH_UP;
        let mut due = due_among(&database, sources(inventory, month))?;
        while !due.is_empty() {
            ensure!(Instant::now() < deadline, "it is still summarising its journal");
            self.step(&mut database, &mut due)?;
        }
        let month = month_of(month.from.context("a month is needed")?);
        // One at a time, so that a slow reader holds no lock.
        for source in sources(inventory, TimeRange::default()) {
            if let Some(lines) = stored_lines(&database, tenant, &month, by_user, source.name)? {
                each(source.name, &mut &lines[..])?;
            }
        }
        Ok(())
    }

    fn open(&self) -> Result<Connection> {
        let path = self.folder.join(FILE_NAME);
        // Closing any descriptor of the file would end this process's locks on it, so an existing one is not opened.
        let _ = File::options().write(true).create_new(true).mode(0o640).open(&path);
        let database = Connection::open(&path)?;
        database.busy_timeout(BUSY_TIMEOUT)?;
        database.execute_batch(SCHEMA)?;
        Ok(database)
    }

    fn drop_if_corrupt(&self, outcome: &Result<()>) {
        let Err(error) = outcome else { return };
        let code = error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code);
        if matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) {
            let _ = std::fs::remove_file(self.folder.join(FILE_NAME));
        }
    }

    /// Takes files from the end of `due`. One that fails is the step's last, and undoes none before it.
    fn step(&self, database: &mut Connection, due: &mut Vec<Source>) -> Result<()> {
        let _stepping = self.stepping.lock().unwrap_or_else(PoisonError::into_inner);
        let started = Instant::now();
        let mut change = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
        let mut outcome = Ok(());
        while let Some(source) = due.pop() {
            outcome = summarise(&mut change, &source).with_context(|| format!("cannot summarise {}", source.name));
            if outcome.is_err() || started.elapsed() > STEP_TIME {
                break;
            }
        }
        change.commit()?;
        outcome
    }

    fn start_upkeep(self: &Arc<Self>) {
        let index = Arc::downgrade(self);
        // Without the thread, questions still catch up by themselves.
        let _ = process::spawn_modest("bills-index", move || {
            let mut was_failing = false;
            while let Some(index) = index.upgrade() {
                let outcome = index.keep_up();
                index.drop_if_corrupt(&outcome);
                if let Err(error) = &outcome
                    && !was_failing
                {
                    tracing::warn!(error = format!("{error:#}"), "the journal is not being summarised for tenants");
                }
                was_failing = outcome.is_err();
                drop(index);
                std::thread::sleep(UPKEEP_INTERVAL);
            }
        });
    }

    /// The latest files come first. One that fails holds up no other.
    fn keep_up(&self) -> Result<()> {
        let mut database = self.open()?;
        let mut gone = known_lengths(&database)?;
        let inventory = Inventory::of_folder(&self.folder)?;
        let all = sources(&inventory, TimeRange::default());
        for source in &all {
            gone.remove(source.name);
        }
        for name in gone.keys() {
            let change = database.transaction_with_behavior(TransactionBehavior::Immediate)?;
            forget(&change, name)?;
            change.commit()?;
        }
        let mut due = due_among(&database, all)?;
        let mut outcome = Ok(());
        while !due.is_empty() {
            let left = due.len();
            let stepped = self.step(&mut database, &mut due);
            if due.len() == left {
                return stepped;
            }
            outcome = outcome.and(stepped);
            std::thread::sleep(STEP_PAUSE);
        }
        outcome
    }
}

/// The files that may hold records of `period`, oldest first.
fn sources(inventory: &Inventory, period: TimeRange) -> Vec<Source<'_>> {
    let mut sources = Vec::new();
    for (name, copies) in &inventory.segments {
        let is_early = period.from.is_some_and(|from| segment::had_ended(copies.opened, from));
        let is_late = period.to.is_some_and(|to| copies.opened.duration_since(to) > LATENESS);
        if !is_early && !is_late {
            sources.push(Source { name, path: copies.fullest(), is_segment: true });
        }
    }
    for path in &inventory.others {
        sources.extend(path.to_str().map(|name| Source { name, path, is_segment: false }));
    }
    sources
}

fn known_lengths(database: &Connection) -> Result<BTreeMap<String, i64>> {
    let mut query = database.prepare("SELECT name, length FROM files")?;
    let rows = query.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?;
    Ok(rows.collect::<Result<_, _>>()?)
}

fn due_among<'a>(database: &Connection, mut sources: Vec<Source<'a>>) -> Result<Vec<Source<'a>>> {
    let known = known_lengths(database)?;
    sources.retain(|source| known.get(source.name) != Some(&(length_of(source.path) as i64)));
    Ok(sources)
}

/// A growing segment is read on from where it was left. Any other file that has changed is read anew.
fn summarise(change: &mut Transaction, source: &Source) -> Result<()> {
    let change = change.savepoint()?;
    let opened = segment::open(source.path)?;
    let length = opened.file.metadata()?.len();
    let known: Option<(i64, Option<i64>)> = change
        .query_row("SELECT length, resume_at FROM files WHERE name = ?1", [source.name], |row| row.try_into())
        .optional()?;
    if known.is_some_and(|(known_length, _)| known_length as u64 == length) {
        return Ok(());
    }
    let only_grows = source.is_segment && is_plain(source.path) && !opened.is_compressed;
    let start = match known {
        Some((known_length, Some(resume_at))) if only_grows && (known_length as u64) < length => resume_at as u64,
        _ => 0,
    };
    if start == 0 {
        forget(&change, source.name)?;
    }
    let mut file = opened.file;
    let end = if only_grows { end_of_whole_lines(&file, start, length)? } else { length };
    file.seek(SeekFrom::Start(start))?;

    for ((tenant, month, by_user), mut summary) in fold(source, file.take(end - start))? {
        let earlier = stored_lines(&change, &tenant, &month, by_user, source.name)?.unwrap_or_default();
        for line in earlier.split_inclusive(|byte| *byte == b'\n') {
            entry::read_line(line, |record| {
                summary.add(&record?, false);
                Ok(())
            })?;
        }
        let lines = zstd::bulk::compress(&summary.lines(&tenant), zstd::DEFAULT_COMPRESSION_LEVEL)?;
        let mut insert = change.prepare_cached("INSERT OR REPLACE INTO summaries VALUES (?1, ?2, ?3, ?4, ?5)")?;
        insert.execute(params![tenant, month, by_user, source.name, lines])?;
    }
    let resume_at = only_grows.then_some(end as i64);
    change
        .execute("INSERT OR REPLACE INTO files VALUES (?1, ?2, ?3)", params![source.name, length as i64, resume_at])?;
    Ok(change.commit()?)
}

/// The last line may still be being written.
fn end_of_whole_lines(file: &File, start: u64, length: u64) -> Result<u64> {
    let tail_start = start.max(length.saturating_sub(MAX_LINE_BYTES as u64));
    let mut tail = vec![0; (length - tail_start) as usize];
    file.read_exact_at(&mut tail, tail_start)?;
    Ok(tail_start + memchr::memrchr(b'\n', &tail).map_or(0, |position| position as u64 + 1))
}

/// A line that is no record is passed over. It is for a bill to name it.
fn fold(source: &Source, content: impl Read) -> Result<Summaries> {
    let mut summaries = Summaries::new();
    files::for_each_line_in(source.name, content, |number, line| {
        ensure!(number <= MAX_FILE_RECORDS, "it has over {MAX_FILE_RECORDS} lines");
        entry::read_line(line, |record| {
            let Ok(record) = record else { return Ok(()) };
            for by_user in [false, true] {
                let key = (text_of(record.tenant.bytes()), month_of(record.time), by_user);
                summaries.entry(key).or_insert_with(|| Summary::new(by_user)).add(&record, !source.is_segment);
            }
            Ok(())
        })
    })?;
    Ok(summaries)
}

fn stored_lines(
    database: &Connection,
    tenant: &str,
    month: &str,
    by_user: bool,
    file: &str,
) -> Result<Option<Vec<u8>>> {
    let mut query = database.prepare_cached(
        "SELECT lines FROM summaries WHERE tenant = ?1 AND month = ?2 AND by_user = ?3 AND file = ?4",
    )?;
    let packed: Option<Vec<u8>> =
        query.query_row(params![tenant, month, by_user, file], |row| row.get(0)).optional()?;
    Ok(packed.map(|packed| zstd::decode_all(&packed[..])).transpose()?)
}

fn forget(database: &Connection, file: &str) -> Result<()> {
    database.execute("DELETE FROM summaries WHERE file = ?1", [file])?;
    database.execute("DELETE FROM files WHERE name = ?1", [file])?;
    Ok(())
}

#[cfg(test)]
mod tests;
