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
use crate::records::segment::{self, is_acquired};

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
    /// Since when, and why.
    unreadable: BTreeMap<String, (Instant, io::Error)>,
    _lock: File,
}

struct Unpacking {
    segment: String,
    offset: u64,
    reader: Box<dyn BufRead + Send>,
}

/// Whole records from one segment.
pub struct Batch {
    /// Each id with its line.
    pub records: Vec<(String, String)>,
    segment: String,
    end: u64,
}

impl Backlog {
    /// Gives `None` while another process ships this folder.
    pub fn claim(folder: &Path) -> io::Result<Option<Self>> {
        fs::create_dir_all(folder.join(POSITIONS))?;
        let lock = File::options().append(true).create(true).open(folder.join(POSITIONS).join("lock"))?;
        let is_ours = is_acquired(lock.try_lock())?;
        let (folder, open, done) = (folder.to_owned(), BTreeMap::new(), HashSet::new());
        Ok(is_ours.then_some(Self {
            folder,
            open,
            done,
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
        self.unreadable.retain(|_, (since, _)| since.elapsed() < UNREADABLE_PAUSE);
        for (name, &offset) in &self.open {
            if self.unreadable.contains_key(name) {
                continue;
            }
            match read_segment(&self.folder, name, offset, &mut self.unpacking) {
                Ok((batch, _)) if batch.end > offset => {
                    found = Some(batch);
                    break;
                }
                Ok((_, true)) => finished.push(name.clone()),
                Ok((_, false)) => {}
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                Err(error) => drop(self.unreadable.insert(name.clone(), (Instant::now(), error))),
            }
        }
        for name in finished {
            self.save(&name, DONE)?;
            self.open.remove(&name);
            self.done.insert(name);
        }
        Ok(found)
    }

    /// A segment that cannot be read holds up no other.
    pub fn problem(&self) -> Option<String> {
        self.unreadable.first_key_value().map(|(name, (_, error))| format!("{name} cannot be read: {error}"))
    }

    pub fn acknowledge(&mut self, batch: Batch) -> io::Result<()> {
        self.open.insert(batch.segment.clone(), batch.end);
        self.save(&batch.segment, &batch.end.to_string())
    }

    /// Of one width and in place, so that it needs no new block on a full disk.
    fn save(&self, name: &str, position: &str) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(self.position_path(name))?;
        file.write_all_at(format!("{position:20}\n").as_bytes(), 0)
    }

    fn position_path(&self, name: &str) -> PathBuf {
        self.folder.join(POSITIONS).join(name)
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
            if self.load(name).is_some() {
                tracing::error!(segment = name, "a usage segment was removed before it was known to be shipped");
            }
            fs::remove_file(self.position_path(name))?;
        }
        self.open.retain(|name, _| segments.contains(name));
        self.done.retain(|name| segments.contains(name));
        for name in segments {
            if self.done.contains(&name) || self.open.contains_key(&name) {
                continue;
            }
            if let Some(offset) = self.load(&name) {
                self.save(&name, &offset.to_string())?;
                self.open.insert(name, offset);
            } else {
                self.done.insert(name);
            }
        }
        self.listed = is_settled.then_some(changed);
        Ok(())
    }

    /// Gives `None` for a segment that is done.
    fn load(&self, name: &str) -> Option<u64> {
        let position = fs::read_to_string(self.position_path(name)).unwrap_or_default();
        (position.trim() != DONE).then(|| position.trim().parse().unwrap_or(0))
    }
}

fn segment_names(folder: &Path) -> io::Result<HashSet<String>> {
    let mut names = HashSet::new();
    for entry in fs::read_dir(folder)? {
        names.extend(entry?.file_name().to_str().and_then(segment::name_in).map(str::to_owned));
    }
    Ok(names)
}

/// Whether all of a segment has been shipped.
pub fn is_shipped(folder: &Path, segment: &str) -> bool {
    fs::read_to_string(folder.join(POSITIONS).join(segment)).is_ok_and(|position| position.trim() == DONE)
}

/// Also says whether its writer has let go of it.
fn read_segment(
    folder: &Path,
    name: &str,
    offset: u64,
    unpacking: &mut Option<Unpacking>,
) -> io::Result<(Batch, bool)> {
    let (mut file, is_compressed) = segment::open(&folder.join(name))?;
    if !is_compressed {
        // Asked before reading, so that nothing can follow what is read. A writer locks before it writes.
        let is_finished = file.metadata()?.len() > 0 && is_acquired(file.try_lock_shared())?;
        file.seek(SeekFrom::Start(offset))?;
        let batch = read_batch(&mut BufReader::with_capacity(64 << 10, file), name, offset, is_finished)?;
        return Ok((batch, is_finished));
    }
    let mut reader = match unpacking.take() {
        Some(open) if open.segment == name && open.offset == offset => open.reader,
        _ => unpack(file, offset)?,
    };
    let batch = read_batch(&mut reader, name, offset, true)?;
    if batch.end > offset {
        *unpacking = Some(Unpacking { segment: name.to_owned(), offset: batch.end, reader });
    }
    Ok((batch, true))
}

fn unpack(file: File, offset: u64) -> io::Result<Box<dyn BufRead + Send>> {
    let mut reader = BufReader::new(zstd::Decoder::new(file)?);
    io::copy(&mut reader.by_ref().take(offset), &mut io::sink())?;
    Ok(Box::new(reader))
}

fn read_batch(reader: &mut impl BufRead, segment: &str, offset: u64, is_finished: bool) -> io::Result<Batch> {
    #[derive(Deserialize)]
    struct Identified {
        id: String,
    }

    let mut batch = Batch { records: Vec::new(), segment: segment.to_owned(), end: offset };
    let mut line = Vec::new();
    while batch.end - offset < BATCH_BYTES {
        line.clear();
        let length = reader.by_ref().take(MAX_LINE_BYTES as u64).read_until(b'\n', &mut line)?;
        let may_grow = !is_finished && !line.ends_with(b"\n") && length < MAX_LINE_BYTES;
        if length == 0 || may_grow {
            break;
        }
        let text = str::from_utf8(&line).map(str::trim).ok();
        match text.and_then(|text| Some((serde_json::from_str::<Identified>(text).ok()?.id, text.to_owned()))) {
            Some(record) => batch.records.push(record),
            None => tracing::warn!(segment, offset = batch.end, "a torn line of the usage journal is not shipped"),
        }
        batch.end += length as u64;
    }
    Ok(batch)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;
    use crate::records::segment::Segment;

    fn ship(backlog: &mut Backlog) -> Vec<String> {
        let mut ids = Vec::new();
        while let Some(batch) = backlog.next_batch().unwrap() {
            ids.extend(batch.records.iter().map(|(id, _)| id.clone()));
            backlog.acknowledge(batch).unwrap();
        }
        ids
    }

    #[test]
    fn half_a_line_waits_for_its_writer_and_holds_up_no_other_segment() {
        let folder = tempfile::tempdir().unwrap();
        let create = |second| Segment::create(folder.path(), "gw", jiff::Timestamp::from_second(second).unwrap());
        let (old, new) = (create(0).unwrap(), create(1).unwrap());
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
        fs::write(backlog.position_path("1.jsonl"), "\0\0").unwrap();
        assert_eq!(ship(&mut restart(backlog)), ["a"]);
    }
}
