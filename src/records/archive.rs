//! Compresses the journal's old segments, deletes those past `keep`, and measures the rest, on a thread of its own.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result};
use arc_swap::ArcSwapOption;
use serde::Serialize;

use super::segment::{self, is_acquired};
use super::ship::is_shipped;
use crate::config::usage::UsageConfig;

const INTERVAL: Duration = Duration::from_secs(60);
/// Until then a segment is searched often, and may be copied or followed by others' tools.
const COMPRESS_AFTER: Duration = Duration::from_secs(24 * 3600);
/// The thread shares the poller's core.
const NICENESS: i32 = 19;

#[derive(Clone, Copy, Debug, Serialize)]
pub struct JournalSize {
    pub bytes: u64,
    /// Of the file system that holds the journal.
    pub disk_bytes: u64,
    pub disk_free_bytes: u64,
}

pub struct Archive {
    folder: PathBuf,
    keep: Option<Duration>,
    is_shipping: bool,
    size: ArcSwapOption<JournalSize>,
}

impl Archive {
    /// The thread ends once the archive is dropped.
    pub fn start(config: &UsageConfig, folder: PathBuf) -> io::Result<Arc<Self>> {
        let keep = config.keep.map(|keep| keep.0);
        let archive = Arc::new(Self { folder, keep, is_shipping: config.ship.is_some(), size: None.into() });
        archive.measure();
        let weak = Arc::downgrade(&archive);
        crate::process::spawn_vital("usage-archive".to_owned(), move || run(&weak))?;
        Ok(archive)
    }

    /// Up to a minute old.
    pub fn size(&self) -> Option<JournalSize> {
        self.size.load().as_deref().copied()
    }

    fn measure(&self) {
        self.size.store(size_of_folder(&self.folder).map(Arc::new));
    }

    /// Oldest first, so that deleting makes room for compressing. One segment that fails holds up no other.
    fn tidy(&self, deadline: Instant) -> Result<()> {
        let entries = fs::read_dir(&self.folder).with_context(|| self.folder.display().to_string())?;
        let mut names = Vec::from_iter(entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok()));
        names.sort();
        let mut outcome = Ok(());
        for name in &names {
            if Instant::now() >= deadline {
                break;
            }
            let tidied = self.tidy_file(name).with_context(|| name.clone());
            if outcome.is_ok() {
                outcome = tidied;
            }
        }
        outcome
    }

    fn tidy_file(&self, file_name: &str) -> io::Result<()> {
        // Files that the gateway did not name are not its own.
        let Some(name) = segment::name_in(file_name) else { return Ok(()) };
        let Some(opened) = segment::opened_at(file_name) else { return Ok(()) };
        let path = self.folder.join(file_name);
        let opened = SystemTime::try_from(opened).unwrap_or(SystemTime::UNIX_EPOCH);
        let metadata = fs::metadata(&path)?;
        let closed = metadata.modified()?.max(opened);
        let age = closed.elapsed().unwrap_or_default();
        let is_past_keeping = self.keep.is_some_and(|keep| age > keep);
        let is_expired = is_past_keeping && (!self.is_shipping || is_shipped(&self.folder, name));
        let is_plain = name == file_name;
        // Once compressed, a segment that somebody has emptied would pass for a whole one.
        let is_due = is_plain && age > COMPRESS_AFTER && metadata.len() > 0;
        if !is_expired && !is_due {
            return Ok(());
        }
        // The segment's writer holds this lock, and so does another process that is compressing the segment.
        let file = File::options().read(true).append(true).open(&path)?;
        if !is_acquired(file.try_lock())? || file.metadata()?.nlink() == 0 {
            return Ok(());
        }
        if is_expired {
            return fs::remove_file(&path);
        }
        // Hidden, so that no reader takes it for a segment.
        let unfinished = self.folder.join(format!(".{name}.compressing"));
        let outcome = self.compress(&file, &path, &unfinished);
        if outcome.is_err() {
            let _ = fs::remove_file(&unfinished);
        }
        outcome
    }

    /// The copy is whole and on disk before the segment goes, so a crash leaves at worst both.
    fn compress(&self, mut plain: &File, path: &Path, unfinished: &Path) -> io::Result<()> {
        let copy = File::options().write(true).create(true).truncate(true).mode(0o640).open(unfinished)?;
        let mut encoder = zstd::Encoder::new(copy, zstd::DEFAULT_COMPRESSION_LEVEL)?;
        encoder.include_checksum(true)?;
        io::copy(&mut plain, &mut encoder)?;
        let copy = encoder.finish()?;
        // That time says when the segment closed.
        copy.set_modified(plain.metadata()?.modified()?)?;
        copy.sync_all()?;
        fs::rename(unfinished, segment::compressed(path))?;
        File::open(&self.folder)?.sync_all()?;
        fs::remove_file(path)
    }
}

fn run(archive: &Weak<Archive>) {
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), NICENESS);
    let mut was_failing = false;
    while let Some(archive) = archive.upgrade() {
        let next_round = Instant::now() + INTERVAL;
        let outcome = archive.tidy(next_round);
        if let Err(error) = &outcome
            && !was_failing
        {
            tracing::warn!(error = format!("{error:#}"), "old usage segments are not being tidied");
        }
        was_failing = outcome.is_err();
        archive.measure();
        drop(archive);
        std::thread::sleep(next_round.saturating_duration_since(Instant::now()));
    }
}

fn size_of_folder(folder: &Path) -> Option<JournalSize> {
    let disk = rustix::fs::statvfs(folder).ok()?;
    let files = fs::read_dir(folder).ok()?.filter_map(|entry| entry.ok()?.metadata().ok());
    Some(JournalSize {
        bytes: files.filter(|file| file.is_file()).map(|file| file.len()).sum(),
        disk_bytes: disk.f_blocks * disk.f_frsize,
        disk_free_bytes: disk.f_bavail * disk.f_frsize,
    })
}
