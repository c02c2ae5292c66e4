//! Tells, through inotify, when a file has changed and whether its writer still has it open.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use tokio::io::unix::AsyncFd;

#[derive(Default)]
pub struct Watcher {
    files: BTreeSet<PathBuf>,
    /// Absent if there is nothing to watch, or watching has failed.
    watches: Option<Watches>,
    /// Written to, and not closed since.
    open: BTreeSet<PathBuf>,
    has_changed: bool,
}

struct Watches {
    inotify: AsyncFd<OwnedFd>,
    /// For each file, the number of the watch on its folder.
    numbers: BTreeMap<PathBuf, i32>,
}

impl Watches {
    /// Folders are watched, since a file that is replaced is another file.
    fn new(files: &BTreeSet<PathBuf>) -> io::Result<Self> {
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        let events = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE | WatchFlags::MOVED_FROM | WatchFlags::MOVED_TO;
        let mut numbers = BTreeMap::new();
        for file in files {
            if let Some(folder) = file.parent() {
                numbers.insert(file.clone(), inotify::add_watch(&inotify, folder, events)?);
            }
        }
        // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
        let inotify = unsafe { AsyncFd::register(inotify) }?;
        Ok(Self { inotify, numbers })
    }
}

impl Watcher {
    /// Does nothing for the same files as last time, so a failure is returned only once.
    pub fn watch(&mut self, files: BTreeSet<PathBuf>) -> io::Result<()> {
        if files == self.files {
            return Ok(());
        }
        self.read_events();
        self.files = files;
        self.watches = None;
        if !self.files.is_empty() {
            self.watches = Some(Watches::new(&self.files)?);
        }
        Ok(())
    }

    pub fn is_open(&mut self, file: &Path) -> bool {
        self.read_events();
        self.open.contains(file)
    }

    /// Waits until a file has changed since this last returned.
    pub async fn changed(&mut self) {
        while !self.has_changed {
            let Some(watches) = &self.watches else { return std::future::pending().await };
            let Ok(mut readiness) = watches.inotify.readable().await else { return std::future::pending().await };
            readiness.clear_ready();
            self.read_events();
        }
        self.has_changed = false;
    }

    fn read_events(&mut self) {
        let Some(watches) = &self.watches else { return };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(watches.inotify.get_ref(), &mut buffer);
        while let Ok(event) = events.next() {
            let Some(name) = event.file_name() else { continue };
            for (file, &number) in &watches.numbers {
                let has_name = file.file_name().is_some_and(|own| own.as_bytes() == name.to_bytes());
                if number != event.wd() || !has_name {
                    continue;
                }
                if event.events().contains(ReadFlags::MODIFY) {
                    self.open.insert(file.clone());
                } else {
                    self.open.remove(file);
                }
                self.has_changed = true;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_file_is_open_from_a_write_until_it_is_closed_or_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("replicas.txt");
        let other = folder.path().join("replicas.new");
        let mut watcher = Watcher::default();
        watcher.watch([file.clone()].into()).unwrap();

        std::fs::write(&other, "a:1\n").unwrap();
        assert!(!watcher.is_open(&file));
        assert!(watcher.changed().now_or_never().is_none());

        let mut writer = std::fs::File::create(&file).unwrap();
        writeln!(writer, "a:1").unwrap();
        watcher.changed().await;
        assert!(watcher.is_open(&file));
        std::fs::rename(&other, &file).unwrap();
        assert!(!watcher.is_open(&file));
        watcher.changed().await;

        std::fs::write(&file, "b:1\n").unwrap();
        // A child process that another test is starting may hold the file for a moment.
        while watcher.is_open(&file) {
            watcher.changed().await;
        }
    }
}
