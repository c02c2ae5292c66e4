//! This gateway's own journal, as the source of its answers.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use jiff::{SignedDuration, Timestamp};
use serde::Deserialize;
use shard::reporting::journal::Journal;

use super::index::Index;
use super::inventory::{self, Inventory, SegmentCopies};
use super::parcel::{EachFile, Receipt};
use super::question::Wanted;
use super::roll::{self, Roll};
use crate::records::line::MAX_LINE_BYTES;
use crate::records::report::period::TimeRange;
use crate::records::{files, segment};

/// Records are written in nearly the order of their times, even if a full disk has held them back for days.
const DISORDER: SignedDuration = SignedDuration::from_hours(1);
/// No copy of its journal can make up for this.
pub const UNWRITTEN: &str = "it has records that it cannot write to its journal";

pub struct Books {
    folder: PathBuf,
    name: String,
    journal: Arc<Journal>,
    index: Arc<Index>,
}

impl Books {
    pub fn new(folder: &Path, name: &str, journal: Arc<Journal>) -> Self {
        Self { folder: folder.to_owned(), name: name.to_owned(), journal, index: Arc::new(Index::new(folder)) }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its id in the roll, if it has ever been listed.
    pub fn id(&self) -> Option<String> {
        Some(roll::gateway_id(&inventory::folder_id(&self.folder).ok()?, &self.name))
    }

    pub fn answer(&self, period: TimeRange, wanted: &Wanted, roll: &Roll, each: EachFile) -> Result<Receipt> {
        let inventory = Inventory::of_folder(&self.folder)?;
        let receipt = self.receipt(&inventory, period, roll);
        match wanted {
            Wanted::Nothing => {}
            Wanted::Records => self.send_records(&inventory, period, each)?,
            Wanted::Summaries { tenant, by_user } => self.index.send(&inventory, period, tenant, *by_user, each)?,
        }
        Ok(receipt)
    }

    fn receipt(&self, inventory: &Inventory, period: TimeRange, roll: &Roll) -> Receipt {
        let mut flaw = None;
        if !self.journal.is_writable() && self.journal.held() > 0 {
            flaw = Some(UNWRITTEN.to_owned());
        } else if self.has_gaps(inventory, period, roll) {
            flaw = Some("segments of this period are gone from its journal".to_owned());
        }
        Receipt { held: roll.held_by(inventory, period), flaw }
    }

    /// A period without a start is about what is still kept.
    fn has_gaps(&self, inventory: &Inventory, period: TimeRange, roll: &Roll) -> bool {
        let Some(listing) = self.id().and_then(|id| roll.0.get(&id)) else { return false };
        period.from.is_some() && !listing.months.are_held_by(inventory, &self.name, period)
    }

    fn send_records(&self, inventory: &Inventory, period: TimeRange, each: EachFile) -> Result<()> {
        let segments = inventory.segments.values().filter(|copies| may_hold(copies, period));
        for path in segments.flat_map(|copies| &copies.paths).chain(&inventory.others) {
            let mut send = || {
                let file: File = segment::open(path)?.file;
                // A segment may grow as fast as it is sent.
                let length = file.metadata()?.len();
                each(&path.to_string_lossy(), &mut file.take(length))
            };
            send().with_context(|| format!("cannot send {}", path.display()))?;
        }
        Ok(())
    }
}

fn may_hold(copies: &SegmentCopies, period: TimeRange) -> bool {
    if period.from.is_some_and(|from| segment::had_ended(copies.opened, from)) {
        return false;
    }
    let is_later = |time: Timestamp| period.to.is_some_and(|to| time.duration_since(to) > DISORDER);
    !is_later(copies.opened) || !first_time_in(copies.fullest()).is_some_and(is_later)
}

fn first_time_in(path: &Path) -> Option<Timestamp> {
    #[derive(Deserialize)]
    struct Timed {
        time: Timestamp,
    }
    let mut line = Vec::new();
    BufReader::new(files::open(path).ok()?.take(MAX_LINE_BYTES as u64)).read_until(b'\n', &mut line).ok()?;
    Some(serde_json::from_slice::<Timed>(&line).ok()?.time)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::report::period::month;

    #[test]
    fn a_part_is_not_whole_while_records_cannot_be_written() {
        let folder = tempfile::tempdir().unwrap();
        let journal = Journal::new(1, Default::default());
        let books = Books::new(folder.path(), "g", Arc::clone(&journal));
        let flaw = || books.receipt(&Inventory::default(), TimeRange::default(), &Roll::default()).flaw;
        let _room = journal.reserve().unwrap();
        assert_eq!(flaw(), None);
        journal.set_writable(false);
        assert_eq!(flaw().as_deref(), Some(UNWRITTEN));
    }

    #[test]
    fn a_month_takes_the_segments_that_may_hold_its_records() {
        let folder = tempfile::tempdir().unwrap();
        let files = [
            ("20261031T120000.000Z-g-0.jsonl", "2026-10-31T12:00:00Z", false),
            ("20261031T235959.999Z-g-1.jsonl", "2026-10-31T23:59:59Z", true),
            ("20261201T000000.010Z-g-2.jsonl", "2026-12-01T00:00:00Z", true),
            ("20261203T090000.000Z-g-3.jsonl", "2026-11-30T09:00:00Z", true),
            ("20261203T100000.000Z-g-4.jsonl", "2026-12-03T10:00:00Z", false),
            ("rescued.jsonl", "2026-01-01T00:00:00Z", true),
        ];
        for (name, time, _) in files {
            std::fs::write(folder.path().join(name), format!("{{\"time\":\"{time}\"}}\n")).unwrap();
        }
        let mut sent = String::new();
        let mut note = |name: &str, _: &mut dyn Read| {
            sent += name;
            Ok(())
        };
        let books = Books::new(folder.path(), "g", Journal::new(1, Default::default()));
        books.answer(month("2026-11").unwrap(), &Wanted::Records, &Roll::default(), &mut note).unwrap();
        for (name, _, is_sent) in files {
            assert_eq!(sent.contains(name), is_sent, "{name}");
        }
    }
}
