//! The folder, which several gateways may share.
//!
//! ```text
//! version
//! open/BATCH.SHELF                 one for each batch that has not ended; whoever has locked it runs the batch
//! tenants/SHELF/lock               held for every change to an entry below
//! tenants/SHELF/files/FILE.json    a file exists once it has this entry
//! tenants/SHELF/files/FILE.jsonl
//! tenants/SHELF/batches/BATCH.json
//! tenants/SHELF/work/BATCH/        an open batch's `input`, `output` and `errors`
//! ```
//!
//! The kernel drops a lock with its process, so there is no lease to run out and no clock to trust.

mod claim;
pub mod disk;
mod shelf;
mod sweep;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use shard::table::tenant::Tenant;
use shard::wire::digest::{hex, sha256};

pub use self::claim::Claim;
pub use self::shelf::{LockedShelf, Shelf};
use super::id;

const VERSION: &str = "1";

#[derive(Clone)]
pub struct Store {
    folder: PathBuf,
    keep_seconds: u64,
}

/// A batch that has not ended.
pub struct OpenBatch {
    pub id: String,
    pub shelf: Shelf,
}

impl Store {
    pub fn open(folder: &Path, keep: Duration) -> Result<Self> {
        disk::make_folder(folder)?;
        let mut file = disk::private().read(true).append(true).create(true).open(folder.join("version"))?;
        disk::lock(&file)?;
        let version = io::read_to_string(&file)?;
        if version.is_empty() {
            writeln!(file, "{VERSION}")?;
            file.sync_all()?;
        } else {
            let version = version.trim();
            ensure!(version == VERSION, "the folder has version {version:.20}, and this release reads {VERSION}");
        }
        disk::make_folder(&folder.join("open"))?;
        disk::make_folder(&folder.join("tenants"))?;
        Ok(Self { folder: folder.to_owned(), keep_seconds: keep.as_secs() })
    }

    /// A tenant's name may hold anything, so its shelf is named by a digest.
    pub fn shelf_name(tenant: &Tenant) -> String {
        if tenant.is_anonymous { "anonymous".to_owned() } else { hex(&sha256(tenant.name.as_bytes())[..16]) }
    }

    pub fn shelf(&self, name: &str) -> Shelf {
        Shelf::new(&self.folder, name, self.keep_seconds)
    }

    /// The oldest come first.
    pub fn open_batches(&self) -> io::Result<Vec<OpenBatch>> {
        let mut batches = Vec::new();
        for name in disk::names(&self.folder.join("open"))? {
            if let Some((id, shelf)) = name.split_once('.')
                && id::number(id::BATCH, id).is_some()
            {
                batches.push(OpenBatch { id: id.to_owned(), shelf: self.shelf(shelf) });
            }
        }
        Ok(batches)
    }

    /// Deletes what has been kept for long enough. One shelf's failure does not spare the others.
    pub fn sweep(&self) -> io::Result<()> {
        let mut outcome = Ok(());
        for entry in fs::read_dir(self.folder.join("tenants"))? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                let swept = sweep::sweep(&self.shelf(&entry.file_name().to_string_lossy()));
                outcome = outcome.and(swept);
            }
        }
        outcome
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_releases_folder_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        Store::open(folder.path(), Duration::ZERO).unwrap();
        Store::open(folder.path(), Duration::ZERO).unwrap();
        fs::write(folder.path().join("version"), "2\n").unwrap();
        let error = Store::open(folder.path(), Duration::ZERO).err().unwrap();
        assert_eq!(error.to_string(), "the folder has version 2, and this release reads 1");
    }
}
