//! The records that are still to be shipped, and how far each segment has got.
//!
//! `.shipped/NAME` holds the offset reached in the segment `NAME`, or `done` once its writer has let
//! go of it and all of it is shipped. A position moves only after Redis has answered, and one that is
//! lost or unreadable means zero, so any crash repeats records and skips none.

use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use serde::Deserialize;

use crate::records::line::MAX_LINE_BYTES;
use crate::records::segment::{self, OpenSegment, is_acquired};

const POSITIONS: &str = ".shipped";
const DONE: &str = "done";
const UNREADABLE_PAUSE: Duration = Duration::from_secs(60);
const BATCH_BYTES: u64 = 256 << 10;

pub struct Backlog {
    folder: PathBuf,
    /// Offsets by name, so oldest first.
    open: BTreeMap<String, u64>,
    done: HashSet<String>,
    /// The folder's time of change, once a listing is known to include that change.
    listed: Option<SystemTime>,
    /// A compressed segment cannot be entered in the middle, so it stays open between its batches.
    unpacking: Option<Unpacking>,
    unreadable: BTreeMap<String, Unreadable>,
    _lock: File,
}

struct Unreadable {
    since: Instant,
    error: io::Error,
}

/// How far a segment has been shipped.
#[derive(PartialEq)]
enum Position {
    Offset(u64),
    Done,
}

struct Unpacking {
    segment: String,
    offset: u64,
    reader: Box<dyn BufRead + Send>,
}

/// Whole records from one segment.
pub struct Batch {
    pub records: Vec<Shipment>,
    segment: String,
    end: u64,
    /// The segment's writer had let go of it before this was read.
    is_segment_finished: bool,
}

pub struct Shipment {
    pub id: String,
    pub line: String,
}

impl Backlog {
    /// Gives `None` while another process ships this folder.
    pub fn claim(folder: &Path) -> io::Result<Option<Self>> {
        fs::create_dir_all(folder.join(POSITIONS))?;
        let lock = File::options().append(true).create(true).open(folder.join(POSITIONS).join("lock"))?;
        if !is_acquired(lock.try_lock())? {
            return Ok(None);
        }
        Ok(Some(Self {
            folder: folder.to_owned(),
            open: BTreeMap::new(),
            done: HashSet::new(),
            listed: None,
            unpacking: None,
            unreadable: BTreeMap::new(),
            _lock: lock,
        }))
    }

    /// The oldest records that have not been acknowledged.
    pub fn next_batch(&mut self) -> io::Result<Option<Batch>> {
        self.list()?;
        let mut finished = Vec::new();
        let mut found = None;
        self.unreadable.retain(|_, unreadable| unreadable.since.elapsed() < UNREADABLE_PAUSE);
        for (name, &offset) in &self.open {
            if self.unreadable.contains_key(name) {
                continue;
            }
            match read_segment(&self.folder, name, offset, &mut self.unpacking) {
                Ok(batch) if batch.end > offset => {
                    found = Some(batch);
                    break;
                }
                Ok(batch) if batch.is_segment_finished => finished.push(name.clone()),
                Ok(_) => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => {
                    self.unreadable.insert(name.clone(), Unreadable { since: Instant::now(), error });
                }
            }
        }
        for name in finished {
            self.save(&name, Position::Done)?;
            self.open.remove(&name);
            self.done.insert(name);
        }
        Ok(found)
    }

    /// A segment that cannot be read holds up no other.
    pub fn problem(&self) -> Option<String> {
        let (name, unreadable) = self.unreadable.first_key_value()?;
        Some(format!("{name} cannot be read: {}", unreadable.error))
    }

    pub fn acknowledge(&mut self, batch: Batch) -> io::Result<()> {
        self.open.insert(batch.segment.clone(), batch.end);
        self.save(&batch.segment, Position::Offset(batch.end))
    }

    /// A position has one width and is written in place, so that it needs no new block on a full disk.
    fn save(&self, name: &str, position: Position) -> io::Result<()> {
        let text = match position {
            Position::Offset(offset) => offset.to_string(),
            Position::Done => DONE.to_owned(),
        };
        let path = position_path(&self.folder, name);
        let file = File::options().write(true).create(true).truncate(false).open(path)?;
        file.write_all_at(format!("{text:20}\n").as_bytes(), 0)
    }

    /// A month can be 25,000 segments, so the folder is listed only when it has changed.
    fn list(&mut self) -> io::Result<()> {
        let changed = fs::metadata(&self.folder)?.modified()?;
        if self.listed == Some(changed) {
            return Ok(());
        }
        // File times are coarse: a change just after this listing could leave a recent one as it is.
        let is_settled = changed.elapsed().is_ok_and(|age| age > Duration::from_secs(2));
        let segments = segment_names(&self.folder)?;
        for name in segment_names(&self.folder.join(POSITIONS))?.difference(&segments) {
            if !is_shipped(&self.folder, name) {
                tracing::error!(segment = name, "a usage segment was removed before it was known to be shipped");
            }
            fs::remove_file(position_path(&self.folder, name))?;
        }
        self.open.retain(|name, _| segments.contains(name));
        self.done.retain(|name| segments.contains(name));
        for name in segments {
            if self.done.contains(&name) || self.open.contains_key(&name) {
                continue;
            }
            match load_position(&self.folder, &name) {
                Position::Offset(offset) => {
                    self.save(&name, Position::Offset(offset))?;
                    self.open.insert(name, offset);
                }
                Position::Done => {
                    self.done.insert(name);
                }
            }
        }
        self.listed = is_settled.then_some(changed);
        Ok(())
    }
}

fn position_path(folder: &Path, segment: &str) -> PathBuf {
    folder.join(POSITIONS).join(segment)
}

fn load_position(folder: &Path, segment: &str) -> Position {
    let text = fs::read_to_string(position_path(folder, segment)).unwrap_or_default();
    match text.trim() {
        DONE => Position::Done,
        offset => Position::Offset(offset.parse().unwrap_or(0)),
    }
}

/// Whether all of a segment has been shipped.
pub fn is_shipped(folder: &Path, segment: &str) -> bool {
    load_position(folder, segment) == Position::Done
}

fn segment_names(folder: &Path) -> io::Result<HashSet<String>> {
    let mut names = HashSet::new();
    for entry in fs::read_dir(folder)? {
        if let Some(name) = entry?.file_name().to_str().and_then(segment::name_in) {
            names.insert(name.to_owned());
        }
    }
    Ok(names)
}

fn read_segment(folder: &Path, name: &str, offset: u64, unpacking: &mut Option<Unpacking>) -> io::Result<Batch> {
    let OpenSegment { mut file, is_compressed } = segment::open(&folder.join(name))?;
    if !is_compressed {
        // Asked before reading, so that nothing can follow what is read. A writer locks before it writes.
        let is_finished = file.metadata()?.len() > 0 && is_acquired(file.try_lock_shared())?;
        file.seek(SeekFrom::Start(offset))?;
        return read_batch(&mut BufReader::with_capacity(64 << 10, file), name, offset, is_finished);
    }
    let mut reader = match unpacking.take() {
        Some(open) if open.segment == name && open.offset == offset => open.reader,
        _ => unpack(file, offset)?,
    };
    let batch = read_batch(&mut reader, name, offset, true)?;
    if batch.end > offset {
        *unpacking = Some(Unpacking { segment: name.to_owned(), offset: batch.end, reader });
    }
    Ok(batch)
}

fn unpack(file: File, offset: u64) -> io::Result<Box<dyn BufRead + Send>> {
    let mut reader = BufReader::new(zstd::Decoder::new(file)?);
    io::copy(&mut reader.by_ref().take(offset), &mut io::sink())?;
    Ok(Box::new(reader))
}

fn read_batch(reader: &mut impl BufRead, segment: &str, offset: u64, is_finished: bool) -> io::Result<Batch> {
    let mut batch =
        Batch { records: Vec::new(), segment: segment.to_owned(), end: offset, is_segment_finished: is_finished };
    let mut line = Vec::new();
    while batch.end - offset < BATCH_BYTES {
        line.clear();
        let length = reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)?;
        let may_grow = !is_finished && !line.ends_with(b"\n") && length < MAX_LINE_BYTES;
        if length == 0 || may_grow {
            break;
        }
        match read_shipment(&line) {
            Some(record) => batch.records.push(record),
            None => tracing::warn!(segment, offset = batch.end, "a torn line of the usage journal is not shipped"),
        }
        batch.end += length as u64;
    }
    Ok(batch)
}

/// Only the id is read, so that a line of any release is shipped as it is.
fn read_shipment(line: &[u8]) -> Option<Shipment> {
    #[derive(Deserialize)]
    struct Identified {
        id: String,
    }

    let text = str::from_utf8(line).ok()?.trim();
    let Identified { id } = serde_json::from_str(text).ok()?;
    Some(Shipment { id, line: text.to_owned() })
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::records::segment::Segment;

    fn ship(backlog: &mut Backlog) -> Vec<String> {
        let mut ids = Vec::new();
        while let Some(batch) = backlog.next_batch().unwrap() {
            ids.extend(batch.records.iter().map(|record| record.id.clone()));
            backlog.acknowledge(batch).unwrap();
        }
        ids
    }

    #[test]
    fn half_a_line_waits_for_its_writer_and_holds_up_no_other_segment() {
        let folder = tempfile::tempdir().unwrap();
        let create = |second| Segment::create(folder.path(), "gw", jiff::Timestamp::from_second(second).unwrap());
        let old = create(0).unwrap();
        let new = create(1).unwrap();
        let mut backlog = Backlog::claim(folder.path()).unwrap().unwrap();
        assert!(Backlog::claim(folder.path()).unwrap().is_none());

        (&*old.file).write_all(b"{\"id\":\"a\"}\n{\"id\"").unwrap();
        (&*new.file).write_all(b"{\"id\":\"b\"}\n").unwrap();
        assert_eq!(ship(&mut backlog), ["a", "b"]);
        (&*old.file).write_all(b":\"c\"}\n{\"id\":\"torn").unwrap();
        old.file.unlock().unwrap();
        assert_eq!(ship(&mut backlog), ["c"]);
        assert_eq!((backlog.done.len(), backlog.open.len()), (1, 1));
    }

    #[test]
    fn a_segment_that_is_compressed_half_way_is_shipped_whole_and_once() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("1.jsonl");
        let ids = Vec::from_iter((0..9_000).map(|number| format!("{number:0100}")));
        let text = String::from_iter(ids.iter().map(|id| format!("{{\"id\":\"{id}\"}}\n")));
        fs::write(&path, &text).unwrap();
        let mut backlog = Backlog::claim(folder.path()).unwrap().unwrap();
        let first = backlog.next_batch().unwrap().unwrap();
        let shipped = first.records.len();
        backlog.acknowledge(first).unwrap();

        fs::write(segment::compressed(&path), zstd::encode_all(text.as_bytes(), 1).unwrap()).unwrap();
        fs::remove_file(&path).unwrap();
        assert!(!is_shipped(folder.path(), "1.jsonl"));
        assert_eq!(ship(&mut backlog), ids[shipped..]);
        assert!(is_shipped(folder.path(), "1.jsonl"));
    }

    #[test]
    fn a_damaged_segment_is_named_and_holds_up_no_other() {
        let folder = tempfile::tempdir().unwrap();
        let packed = zstd::encode_all(&b"{\"id\":\"a\"}\n"[..], 1).unwrap();
        fs::write(folder.path().join("1.jsonl.zst"), &packed[..packed.len() / 2]).unwrap();
        fs::write(folder.path().join("2.jsonl"), "{\"id\":\"b\"}\n").unwrap();
        let mut backlog = Backlog::claim(folder.path()).unwrap().unwrap();
        assert_eq!(ship(&mut backlog), ["b"]);
        assert!(backlog.problem().unwrap().starts_with("1.jsonl cannot be read"));
        assert!(!is_shipped(folder.path(), "1.jsonl"));
    }

    #[test]
    fn a_restart_repeats_only_what_was_not_acknowledged() {
        let folder = tempfile::tempdir().unwrap();
        let restart = |backlog: Backlog| {
            // A child that another test has just forked may share the descriptor.
            backlog._lock.unlock().unwrap();
            Backlog::claim(folder.path()).unwrap().unwrap()
        };
        fs::write(folder.path().join("1.jsonl"), "{\"id\":\"a\"}\n").unwrap();
        let mut backlog = Backlog::claim(folder.path()).unwrap().unwrap();
        assert_eq!(ship(&mut backlog), ["a"]);
        fs::write(folder.path().join("0.jsonl"), "{\"id\":\"b\"}\n").unwrap();
        assert!(backlog.next_batch().unwrap().is_some());

        backlog = restart(backlog);
        assert_eq!(ship(&mut backlog), ["b"]);
        fs::write(position_path(folder.path(), "1.jsonl"), "\0\0").unwrap();
        assert_eq!(ship(&mut restart(backlog)), ["a"]);
    }
}
