//! Chooses one summary of each segment, where several gateways hold it. Summaries have lost their records' ids, so a
//! segment is known by its name. A copy may be stale, and counts only if the original does not come.

use std::collections::{BTreeMap, HashSet};
use std::io::Read;

use anyhow::{Result, ensure};

use crate::records::segment;

const MAX_HELD_BYTES: u64 = 256 << 20;

#[derive(Default)]
pub struct Copies {
    originals: HashSet<String>,
    /// By the segment's name, the longest that has come.
    held: BTreeMap<String, Vec<u8>>,
    read_bytes: u64,
}

impl Copies {
    /// Says whether the file is to be counted now. A copy is read, and held back.
    pub fn sort_out(&mut self, gateway: &str, file: &str, content: &mut dyn Read) -> Result<bool> {
        if segment::opened_at(file).is_none() {
            return Ok(true);
        }
        if segment::label_in(file) == Some(&segment::label_for(gateway)) {
            return Ok(self.originals.insert(file.to_owned()));
        }
        let mut lines = Vec::new();
        self.read_bytes += content.take(MAX_HELD_BYTES - self.read_bytes).read_to_end(&mut lines)? as u64;
        ensure!(self.read_bytes < MAX_HELD_BYTES, "its summaries of copied journals are too large");
        let held = self.held.entry(file.to_owned()).or_default();
        if lines.len() > held.len() {
            *held = lines;
        }
        Ok(false)
    }

    pub fn without_originals(self) -> impl Iterator<Item = (String, Vec<u8>)> {
        self.held.into_iter().filter(move |(file, _)| !self.originals.contains(file))
    }
}
