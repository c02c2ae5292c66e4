//! The sole right to run one batch, and the steps by which a batch ends. A crash may repeat any of them.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use super::disk;
use super::shelf::{LockedShelf, Shelf};
use crate::batches::batch::Batch;
use crate::batches::file::{OUTPUT_PURPOSE, StoredFile};
use crate::batches::id;

pub struct Claim {
    pub id: String,
    pub shelf: Shelf,
    _lock: File,
}

impl Claim {
    /// `None` if the batch is being run, or has ended.
    pub fn take(shelf: Shelf, id: String) -> io::Result<Option<Self>> {
        let opened = disk::private().write(true).open(shelf.marker(&id));
        let Some(marker) = disk::if_present(opened)? else { return Ok(None) };
        if !disk::try_lock(&marker)? {
            return Ok(None);
        }
        Ok(Some(Self { id, shelf, _lock: marker }))
    }

    pub fn input(&self) -> PathBuf {
        self.shelf.work(&self.id).join("input")
    }

    pub fn output(&self) -> PathBuf {
        self.shelf.work(&self.id).join("output")
    }

    pub fn errors(&self) -> PathBuf {
        self.shelf.work(&self.id).join("errors")
    }

    /// This waits for a gateway that is still making the batch. `None` means that it never finished.
    pub fn load(&self) -> io::Result<Option<Batch>> {
        self.shelf.lock()?.batch(&self.id)
    }

    /// Any gateway may have cancelled the batch, so it is read anew for each change.
    pub fn update(&self, change: impl FnOnce(&mut Batch)) -> io::Result<Batch> {
        let shelf = self.shelf.lock()?;
        let before = self.read(&shelf)?;
        let mut batch = before.clone();
        change(&mut batch);
        if batch != before {
            shelf.save_batch(&batch)?;
        }
        Ok(batch)
    }

    /// Turns a sealed batch's results into its tenant's files, and ends it.
    pub fn publish(&self) -> io::Result<Batch> {
        let shelf = self.shelf.lock()?;
        let mut batch = self.read(&shelf)?;
        let logs = [(&batch.output_file_id, self.output(), "output"), (&batch.error_file_id, self.errors(), "error")];
        for (id, log, kind) in logs {
            let Some(id) = id else { continue };
            let Some(metadata) = disk::if_present(fs::metadata(&log))? else { continue };
            shelf.save_file(&StoredFile {
                id: id.clone(),
                filename: format!("{}_{kind}.jsonl", batch.id),
                purpose: OUTPUT_PURPOSE.to_owned(),
                bytes: metadata.len(),
                created_at: id::unix_now(),
                lifetime: batch.output_lifetime,
            })?;
            fs::rename(log, shelf.content(id))?;
            disk::sync_name(&shelf.content(id))?;
        }
        batch.end(id::unix_now());
        shelf.save_batch(&batch)?;
        Ok(batch)
    }

    /// For a batch that has ended, or was never made.
    pub fn clear_away(&self) -> io::Result<()> {
        disk::if_present(fs::remove_dir_all(self.shelf.work(&self.id)))?;
        disk::remove(&self.shelf.marker(&self.id))
    }

    fn read(&self, shelf: &LockedShelf) -> io::Result<Batch> {
        shelf.batch(&self.id)?.ok_or_else(|| io::Error::new(ErrorKind::NotFound, "its entry has been deleted"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::batches::batch::Status;

    fn shelf_with_batch(folder: &tempfile::TempDir) -> (Shelf, String) {
        fs::create_dir(folder.path().join("open")).unwrap();
        let shelf = Shelf::new(folder.path(), "a", 3600);
        let batch = Batch { id: id::new(id::BATCH).unwrap(), input_file_id: "file-1".into(), ..Batch::default() };
        let locked = shelf.lock().unwrap();
        fs::write(shelf.content("file-1"), "input").unwrap();
        locked.add_batch(&batch).unwrap();
        drop(locked);
        (shelf, batch.id)
    }

    #[test]
    fn a_batch_has_one_claim_at_a_time_and_its_input_counts_once() {
        let folder = tempfile::tempdir().unwrap();
        let (shelf, id) = shelf_with_batch(&folder);
        let claim = Claim::take(shelf.clone(), id.clone()).unwrap();
        assert!(claim.is_some());
        assert!(Claim::take(shelf.clone(), id).unwrap().is_none());
        assert_eq!(shelf.used_bytes().unwrap(), 5);
    }

    #[test]
    fn publishing_goes_on_after_a_crash_between_its_files() {
        let folder = tempfile::tempdir().unwrap();
        let (shelf, id) = shelf_with_batch(&folder);
        let claim = Claim::take(shelf.clone(), id).unwrap().unwrap();
        let [output, errors] = [(); 2].map(|()| id::new(id::FILE).unwrap());
        let seal = |batch: &mut Batch| {
            batch.output_file_id = Some(output.clone());
            batch.error_file_id = Some(errors.clone());
            batch.seal(Status::Completed, 1);
        };
        claim.update(seal).unwrap();
        fs::write(claim.output(), "good").unwrap();
        fs::write(claim.errors(), "bad").unwrap();

        // A folder in its place stops the second file.
        fs::create_dir(shelf.content(&errors)).unwrap();
        assert!(claim.publish().is_err());
        fs::remove_dir(shelf.content(&errors)).unwrap();
        assert_eq!(claim.publish().unwrap().status, Status::Completed);
        assert_eq!(fs::read(shelf.content(&output)).unwrap(), b"good");
        assert_eq!(shelf.file(&errors).unwrap().unwrap().bytes, 3);
    }
}
