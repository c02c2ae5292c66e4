//! Deletes a shelf's expired files and batches, and what a crash has left there.

use std::fs;
use std::io;
use std::path::Path;
use std::time::Duration;

use super::disk;
use super::shelf::Shelf;

/// An upload that is under way writes far more often than this.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);

/// The shelf is locked only for each deletion, so that a large one holds nobody up. A damaged entry is reported,
/// after the rest have had their turn.
pub fn sweep(shelf: &Shelf) -> io::Result<()> {
    let mut outcome = Ok(());
    for id in shelf.file_ids()? {
        match shelf.file(&id) {
            Ok(Some(_)) => {}
            Ok(None) => shelf.lock()?.delete_file(&id)?,
            Err(error) => outcome = Err(error),
        }
    }
    for id in shelf.batch_ids()? {
        match shelf.batch(&id) {
            Ok(Some(_)) => {}
            Ok(None) => shelf.lock()?.delete_batch(&id)?,
            Err(error) => outcome = Err(error),
        }
    }
    for folder in [shelf.files_folder(), shelf.batches_folder()] {
        for name in disk::names(&folder)? {
            let path = folder.join(name);
            if is_abandoned(&path)? {
                let _lock = shelf.lock()?;
                if is_abandoned(&path)? {
                    disk::remove(&path)?;
                }
            }
        }
    }
    outcome
}

fn is_abandoned(path: &Path) -> io::Result<bool> {
    let is_draft = path.extension().is_some_and(|extension| extension == "draft");
    if !is_draft && path.with_extension("json").try_exists()? {
        return Ok(false);
    }
    let Some(metadata) = disk::if_present(fs::metadata(path))? else { return Ok(false) };
    Ok(metadata.modified()?.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::batches::batch::Batch;
    use crate::batches::file::StoredFile;
    use crate::batches::id;

    #[test]
    fn only_what_has_expired_or_was_abandoned_is_deleted() {
        let folder = tempfile::tempdir().unwrap();
        let shelf = Shelf::new(folder.path(), "a", 1000);
        let locked = shelf.lock().unwrap();
        let add_content = |age: u64| {
            let id = id::new(id::FILE).unwrap();
            let content = disk::create(&shelf.content(&id)).unwrap();
            content.set_modified(SystemTime::now() - Duration::from_secs(age)).unwrap();
            id
        };
        let add_file = |age: u64, lifetime| {
            let id = add_content(age);
            let created_at = id::unix_now() - age;
            let (filename, purpose) = Default::default();
            locked
                .save_file(&StoredFile { id: id.clone(), filename, purpose, bytes: 0, created_at, lifetime })
                .unwrap();
            id
        };
        let add_batch = |ended_at| {
            let batch = Batch { id: id::new(id::BATCH).unwrap(), ended_at, ..Batch::default() };
            locked.save_batch(&batch).unwrap();
            batch.id
        };
        let kept = [add_file(900, None), add_content(0)];
        let deleted = [add_file(1100, None), add_file(1100, Some(5000)), add_file(20, Some(10)), add_content(900)];
        let open_batch = add_batch(None);
        add_batch(Some(id::unix_now() - 1100));
        drop(locked);

        sweep(&shelf).unwrap();
        assert!(kept.iter().all(|id| shelf.content(id).exists()));
        assert!(deleted.iter().all(|id| !shelf.content(id).exists()));
        assert_eq!(shelf.file_ids().unwrap(), kept[..1]);
        assert_eq!(shelf.batch_ids().unwrap(), [open_batch]);
    }
}
