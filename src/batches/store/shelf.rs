//! One tenant's part of the folder. Nothing here can reach another's.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::ops::Deref;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::disk;
use crate::batches::batch::Batch;
use crate::batches::file::StoredFile;
use crate::batches::id;

#[derive(Clone)]
pub struct Shelf {
    pub name: String,
    pub keep_seconds: u64,
    folder: PathBuf,
    open_folder: PathBuf,
}

/// The right to change a shelf's entries.
pub struct LockedShelf<'a> {
    shelf: &'a Shelf,
    _lock: File,
}

impl Shelf {
    pub(super) fn new(store: &Path, name: &str, keep_seconds: u64) -> Self {
        let folder = store.join("tenants").join(name);
        Self { name: name.to_owned(), keep_seconds, folder, open_folder: store.join("open") }
    }

    pub fn lock(&self) -> io::Result<LockedShelf<'_>> {
        disk::make_folder(&self.files_folder())?;
        disk::make_folder(&self.batches_folder())?;
        let lock = disk::private().append(true).create(true).open(self.folder.join("lock"))?;
        disk::lock(&lock)?;
        Ok(LockedShelf { shelf: self, _lock: lock })
    }

    /// A file that has expired is gone, whether or not it has been swept.
    pub fn file(&self, id: &str) -> io::Result<Option<StoredFile>> {
        if id::number(id::FILE, id).is_none() {
            return Ok(None);
        }
        let file: Option<StoredFile> = disk::read_json(&self.file_entry(id))?;
        Ok(file.filter(|file| file.expires_at(self.keep_seconds) > id::unix_now()))
    }

    /// So is a batch that ended more than `keep` ago.
    pub fn batch(&self, id: &str) -> io::Result<Option<Batch>> {
        if id::number(id::BATCH, id).is_none() {
            return Ok(None);
        }
        let batch: Option<Batch> = disk::read_json(&self.batch_entry(id))?;
        let is_old = |ended_at: u64| ended_at.saturating_add(self.keep_seconds) <= id::unix_now();
        Ok(batch.filter(|batch| !batch.ended_at.is_some_and(is_old)))
    }

    /// The oldest come first.
    pub fn file_ids(&self) -> io::Result<Vec<String>> {
        ids_in(&self.files_folder())
    }

    pub fn batch_ids(&self) -> io::Result<Vec<String>> {
        ids_in(&self.batches_folder())
    }

    pub fn open_batches(&self) -> io::Result<usize> {
        Ok(disk::names(&self.folder.join("work"))?.len())
    }

    /// Files, uploads that are under way, and open batches' results. An input that two names share counts once.
    pub fn used_bytes(&self) -> io::Result<u64> {
        let mut seen = HashSet::new();
        let mut bytes = 0;
        for entry in WalkDir::new(self.files_folder()).into_iter().chain(WalkDir::new(self.folder.join("work"))) {
            let metadata = entry.and_then(|entry| entry.metadata()).map_err(io::Error::from);
            if let Some(metadata) = disk::if_present(metadata)?
                && metadata.is_file()
                && seen.insert(metadata.ino())
            {
                bytes += metadata.len();
            }
        }
        Ok(bytes)
    }

    pub fn content(&self, file_id: &str) -> PathBuf {
        self.files_folder().join(format!("{file_id}.jsonl"))
    }

    pub(super) fn files_folder(&self) -> PathBuf {
        self.folder.join("files")
    }

    pub(super) fn batches_folder(&self) -> PathBuf {
        self.folder.join("batches")
    }

    pub(super) fn work(&self, batch_id: &str) -> PathBuf {
        self.folder.join("work").join(batch_id)
    }

    pub(super) fn marker(&self, batch_id: &str) -> PathBuf {
        self.open_folder.join(format!("{batch_id}.{}", self.name))
    }

    fn file_entry(&self, id: &str) -> PathBuf {
        self.files_folder().join(format!("{id}.json"))
    }

    fn batch_entry(&self, id: &str) -> PathBuf {
        self.batches_folder().join(format!("{id}.json"))
    }
}

impl Deref for LockedShelf<'_> {
    type Target = Shelf;

    fn deref(&self) -> &Shelf {
        self.shelf
    }
}

impl LockedShelf<'_> {
    pub fn save_file(&self, file: &StoredFile) -> io::Result<()> {
        disk::write_json(&self.file_entry(&file.id), file)
    }

    pub fn delete_file(&self, id: &str) -> io::Result<()> {
        disk::remove(&self.file_entry(id))?;
        disk::remove(&self.content(id))
    }

    /// The marker comes first, so that whoever claims it clears up after a crash in between. The batch gets its
    /// own name for the input, and so outlives the file.
    pub fn add_batch(&self, batch: &Batch) -> io::Result<()> {
        let marker = self.marker(&batch.id);
        disk::create(&marker)?;
        disk::sync_name(&marker)?;

        let work = self.work(&batch.id);
        disk::make_folder(&work)?;
        disk::sync_name(&work)?;
        let content = self.content(&batch.input_file_id);
        let input = work.join("input");
        if fs::hard_link(&content, &input).is_err() {
            fs::copy(&content, &input)?;
            File::open(&input)?.sync_data()?;
        }
        disk::sync_name(&input)?;
        self.save_batch(batch)
    }

    pub fn save_batch(&self, batch: &Batch) -> io::Result<()> {
        disk::write_json(&self.batch_entry(&batch.id), batch)
    }

    pub fn delete_batch(&self, id: &str) -> io::Result<()> {
        disk::remove(&self.batch_entry(id))
    }
}

fn ids_in(folder: &Path) -> io::Result<Vec<String>> {
    let names = disk::names(folder)?;
    Ok(names.iter().filter_map(|name| name.strip_suffix(".json")).map(str::to_owned).collect())
}
