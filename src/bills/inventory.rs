//! Which files some journals hold, found without reading them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use tempfile::NamedTempFile;

use crate::records::{files, segment};

/// Tells a journal from the empty one that takes its place when a host is replaced.
const ID_FILE: &str = ".id";

#[derive(Default)]
pub struct Inventory {
    /// By the names that their gateways gave them.
    pub segments: BTreeMap<String, SegmentCopies>,
    /// The files that no gateway has named.
    pub others: Vec<PathBuf>,
    folders: BTreeSet<PathBuf>,
}

pub struct SegmentCopies {
    pub opened: Timestamp,
    /// Never empty.
    pub paths: Vec<PathBuf>,
}

impl Inventory {
    pub fn of_folder(folder: &Path) -> Result<Self> {
        Ok(Self::of_files(files::segments_in(folder, |_| {})?, &[folder.to_owned()]))
    }

    /// `roots` are where the files were looked for.
    pub fn of_files(paths: Vec<PathBuf>, roots: &[PathBuf]) -> Self {
        let mut inventory = Self { folders: roots.iter().cloned().collect(), ..Self::default() };
        for path in paths {
            inventory.folders.insert(path.with_file_name(""));
            let file_name = path.file_name().unwrap_or_default().to_string_lossy();
            let name = file_name.split_inclusive(".jsonl").next().unwrap_or_default();
            let Some(opened) = segment::opened_at(name) else {
                inventory.others.push(path);
                continue;
            };
            let copies = inventory.segments.entry(name.to_owned());
            copies.or_insert(SegmentCopies { opened, paths: Vec::new() }).paths.push(path);
        }
        inventory
    }

    pub fn has_folder(&self, id: &str) -> bool {
        self.folders.iter().any(|folder| folder_id(folder).is_ok_and(|found| found == id))
    }

    /// One that has been emptied to make room is as good as deleted.
    pub fn segments_of(&self, gateway: &str) -> impl Iterator<Item = (&String, &SegmentCopies)> {
        let label = segment::label_for(gateway);
        let own = self.segments.iter().filter(move |(name, _)| segment::label_in(name) == Some(&label));
        own.filter(|(_, copies)| copies.has_at_least(1))
    }
}

impl SegmentCopies {
    pub fn is_in(&self, folder: &Path) -> bool {
        self.paths.iter().any(|path| path.parent() == Some(folder))
    }

    /// It is 0 once the segment has been compressed.
    pub fn plain_bytes(&self) -> u64 {
        self.paths.iter().filter(|path| is_plain(path)).map(|path| length_of(path)).max().unwrap_or(0)
    }

    pub fn has_at_least(&self, bytes: u64) -> bool {
        fullness_of(self.fullest()) >= bytes
    }

    pub fn fullest(&self) -> &Path {
        match &self.paths[..] {
            [only] => only,
            paths => paths.iter().max_by_key(|path| fullness_of(path)).expect("a segment has a copy"),
        }
    }
}

pub fn is_plain(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "jsonl")
}

/// A segment is compressed only once it is whole, and a part of the result cannot be read.
fn fullness_of(path: &Path) -> u64 {
    let length = length_of(path);
    if is_plain(path) || length == 0 { length } else { u64::MAX }
}

pub fn length_of(path: &Path) -> u64 {
    path.metadata().map_or(0, |metadata| metadata.len())
}

pub fn month_of(time: Timestamp) -> String {
    time.strftime("%Y-%m").to_string()
}

pub fn folder_id(folder: &Path) -> io::Result<String> {
    Ok(fs::read_to_string(folder.join(ID_FILE))?.trim().to_owned())
}

/// Gives the folder's id, which is made if it has none.
pub fn claim_folder(folder: &Path) -> io::Result<String> {
    match folder_id(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        found => return found,
    }
    let draft = draft_in(folder, format!("{:032x}\n", fastrand::u128(..)).as_bytes())?;
    match draft.persist_noclobber(folder.join(ID_FILE)) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => folder_id(folder),
    }
}

/// A hidden file that is whole and on disk, for the caller to give its name.
pub fn draft_in(folder: &Path, content: &[u8]) -> io::Result<NamedTempFile> {
    let mut draft = tempfile::Builder::new().permissions(Permissions::from_mode(0o640)).tempfile_in(folder)?;
    draft.write_all(content)?;
    draft.as_file().sync_all()?;
    Ok(draft)
}
