//! Follows each pool's `replicas_file`.
//!
//! Each file is read by itself, so that one on a hung mount holds up no other.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use notify::event::{AccessKind, AccessMode, EventKind, ModifyKind};
use notify::{Event, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use super::settling::Settling;
use crate::config::read_text;
use crate::fleet::Fleet;

/// Files are read this often even with no event, since a network file system sends none.
const INTERVAL: Duration = Duration::from_millis(500);
/// A read gets this long in each round, and is reported once it has taken `HUNG`.
const READ_TURN: Duration = Duration::from_millis(50);
const HUNG: Duration = Duration::from_secs(5);

#[derive(Default)]
struct Changes {
    /// Written to, and not closed since.
    open: Mutex<BTreeSet<PathBuf>>,
    any: Notify,
}

/// One pool's file.
#[derive(Default)]
struct Follower {
    /// The read that has not come back yet, and when it began.
    reading: Option<(JoinHandle<Result<String>>, Instant)>,
    settling: Settling,
}

impl Follower {
    /// `None` while the read goes on.
    async fn read(&mut self, file: &Path) -> Option<Result<String>> {
        let (read, began) = self.reading.get_or_insert_with(|| {
            let path = file.to_owned();
            (tokio::task::spawn_blocking(move || read_text(&path)), Instant::now())
        });
        let Ok(outcome) = tokio::time::timeout(READ_TURN, read).await else {
            return (began.elapsed() > HUNG).then(|| Err(anyhow!("reading it has taken over {HUNG:?}")));
        };
        self.reading = None;
        Some(outcome.unwrap_or_else(|error| Err(error.into())).context("it is missing or unreadable"))
    }
}

pub async fn follow(fleet: &Fleet) {
    let changes = Arc::<Changes>::default();
    let mut watch = None;
    let mut followers = BTreeMap::<(Arc<str>, PathBuf), Follower>::new();
    loop {
        let config = fleet.config();
        let files = BTreeSet::from_iter(config.pools.values().filter_map(|pool| pool.replicas_file.clone()));
        if watch.as_ref().is_none_or(|(watched, _)| *watched != files) {
            let watcher = (!files.is_empty()).then(|| start_watching(&files, &changes)).transpose();
            let watcher =
                watcher.inspect_err(|error| tracing::warn!(%error, "cannot watch replicas_file, so it is only polled"));
            followers.retain(|(_, file), _| files.contains(file));
            watch = Some((files, watcher));
        }
        for pool in fleet.pools() {
            let Some(known) = config.pools.get(&*pool.name) else { continue };
            let Some(file) = &known.replicas_file else { continue };
            let follower = followers.entry((Arc::clone(&pool.name), file.clone())).or_default();
            let Some(text) = follower.read(file).await else { continue };
            let is_open = changes.open.lock().expect("nothing here panics").contains(file);
            let outcome =
                match text.and_then(|text| follower.settling.weigh(text, is_open, &known.listed, Instant::now())) {
                    Ok(listed) if listed != known.listed => fleet.relist(&pool.name, file, listed).await,
                    other => other.map(drop),
                };
            let problem = outcome.err().map(|error| format!("{}: {error:#}", file.display()));
            if std::mem::replace(&mut pool.lock().listing_problem, problem.clone()) != problem {
                problem.inspect(|cause| tracing::warn!(pool = &*pool.name, cause, "the replicas stay as they were"));
            }
        }
        let _ = tokio::time::timeout(INTERVAL, changes.any.notified()).await;
    }
}

/// Folders are watched, since a file that is replaced is another file.
fn start_watching(files: &BTreeSet<PathBuf>, changes: &Arc<Changes>) -> notify::Result<impl Watcher + use<>> {
    let (ours, changes) = (files.clone(), Arc::clone(changes));
    let mut watcher = notify::recommended_watcher(move |event: notify::Result<Event>| {
        let Ok(Event { kind, paths, .. }) = event else { return };
        for path in paths.into_iter().filter(|path| ours.contains(path)) {
            let mut open = changes.open.lock().expect("nothing here panics");
            match kind {
                EventKind::Modify(ModifyKind::Data(_)) => open.insert(path),
                EventKind::Access(AccessKind::Close(AccessMode::Write)) | EventKind::Modify(ModifyKind::Name(_)) => {
                    open.remove(&path)
                }
                _ => continue,
            };
            changes.any.notify_one();
        }
    })?;
    files
        .iter()
        .filter_map(|file| file.parent())
        .try_for_each(|folder| watcher.watch(folder, RecursiveMode::NonRecursive))?;
    Ok(watcher)
}
