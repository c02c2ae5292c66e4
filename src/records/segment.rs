//! The files of the journal. A segment has one writer and only grows, until a compressed copy takes its place.

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

const MAX_BYTES: u64 = 256 << 20;
const COMPRESSED: &str = ".zst";
const TIME_FORMAT: &str = "%Y%m%dT%H%M%S%.3fZ";

pub struct Segment {
    /// Shared with the thread that syncs it.
    pub file: Arc<File>,
    pub bytes: u64,
    opened: Timestamp,
}

impl Segment {
    pub fn create(folder: &Path, gateway: &str, now: Timestamp) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let path = folder.join(name(gateway, now));
        let file = File::options().append(true).create_new(true).mode(0o640).open(&path)?;
        // Tells the shipper that more may come, until this process closes the file or dies.
        if let Err(error) = file.lock() {
            let _ = fs::remove_file(&path);
            return Err(error);
        }
        Ok(Self { file: Arc::new(file), bytes: 0, opened: now })
    }

    /// A segment ends with its UTC hour, so that its name says when it is safe to archive.
    pub fn is_finished(&self, now: Timestamp) -> bool {
        let hour = |time: Timestamp| time.as_second() / 3600;
        self.bytes >= MAX_BYTES || hour(now) != hour(self.opened)
    }

    /// Writes to a deleted file succeed and are lost. `gzip` deletes the file that it has compressed.
    pub fn is_deleted(&self) -> bool {
        self.file.metadata().map_or(true, |metadata| metadata.nlink() == 0)
    }
}

/// The name of the segment that a file of this name holds, compressed or not.
pub fn name_in(file_name: &str) -> Option<&str> {
    let name = file_name.strip_suffix(COMPRESSED).unwrap_or(file_name);
    name.ends_with(".jsonl").then_some(name)
}

pub fn compressed(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(COMPRESSED);
    name.into()
}

pub struct OpenSegment {
    pub file: File,
    pub is_compressed: bool,
}

/// Opens a segment, or the compressed copy that has taken its place.
pub fn open(path: &Path) -> io::Result<OpenSegment> {
    match File::open(path) {
        Ok(file) => Ok(OpenSegment { file, is_compressed: false }),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            Ok(OpenSegment { file: File::open(compressed(path))?, is_compressed: true })
        }
        Err(error) => Err(error),
    }
}

pub fn is_acquired(attempt: Result<(), TryLockError>) -> io::Result<bool> {
    match attempt {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(error)) => Err(error),
    }
}

/// When the segment of this name was opened.
pub fn opened_at(name: &str) -> Option<Timestamp> {
    let time = jiff::civil::DateTime::strptime(TIME_FORMAT, name.split_once('-')?.0).ok()?;
    jiff::tz::Offset::UTC.to_timestamp(time).ok()
}

/// Whether a segment that was `opened` then can hold no record of `time` or later. The second hour is a margin.
pub fn had_ended(opened: Timestamp, time: Timestamp) -> bool {
    time.duration_since(opened) > SignedDuration::from_hours(2)
}

/// What stands for a gateway in its segments' names.
pub fn label_for(gateway: &str) -> String {
    let plain = |character: char| if character.is_ascii_alphanumeric() { character } else { '-' };
    gateway.chars().take(64).map(plain).collect()
}

pub fn label_in(name: &str) -> Option<&str> {
    Some(name.split_once('-')?.1.rsplit_once('-')?.0)
}

/// Sorts by time. The random part keeps apart two processes of one gateway, as during an upgrade.
fn name(gateway: &str, now: Timestamp) -> String {
    format!("{}-{}-{:08x}.jsonl", now.strftime(TIME_FORMAT), label_for(gateway), fastrand::u32(..))
}
