//! What a gateway has written, so that a journal which has lost segments can be told from a whole one.

use std::collections::BTreeMap;
use std::path::Path;

use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::inventory::{Inventory, month_of};
use crate::records::report::period::{self, TimeRange};
use crate::records::segment;

const DAY: SignedDuration = SignedDuration::from_hours(24);

/// One gateway's months, as in `2026-11`. Deleting a segment takes nothing from them.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Extents(BTreeMap<String, Extent>);

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
struct Extent {
    /// By the day of the month.
    segments: [u32; 31],
    last_segment: String,
    /// That segment has at least so many.
    last_bytes: u64,
}

impl Extents {
    /// Adds what `gateway` has written in `folder` since the last time. Copies in folders below it are not its work.
    pub fn update(&mut self, inventory: &Inventory, gateway: &str, folder: &Path) {
        let mut found = BTreeMap::<Timestamp, u32>::new();
        for (name, copies) in inventory.segments_of(gateway).filter(|(_, copies)| copies.is_in(folder)) {
            let extent = self.0.entry(month_of(copies.opened)).or_default();
            let count = &mut extent.segments[day_index(copies.opened)];
            if *name > extent.last_segment {
                *count = count.saturating_add(1);
                extent.last_segment.clone_from(name);
                extent.last_bytes = 0;
            }
            // A clock that has been set back gives a new segment an earlier name.
            let found_on_day = found.entry(day_start(copies.opened)).or_default();
            *found_on_day += 1;
            *count = (*count).max(*found_on_day);
        }
        for extent in self.0.values_mut() {
            if let Some(last) = inventory.segments.get(&extent.last_segment) {
                extent.last_bytes = extent.last_bytes.max(last.plain_bytes());
            }
        }
    }

    pub fn month_count(&self) -> usize {
        self.0.len()
    }

    pub fn has_any_in(&self, period: TimeRange) -> bool {
        self.days_in(period).next().is_some()
    }

    /// Whether `inventory` has all that `gateway` is known to have written on the days of `period`.
    pub fn are_held_by(&self, inventory: &Inventory, gateway: &str, period: TimeRange) -> bool {
        let mut found = BTreeMap::<Timestamp, u32>::new();
        for (_, copies) in inventory.segments_of(gateway) {
            *found.entry(day_start(copies.opened)).or_default() += 1;
        }
        let has_each_day = self.days_in(period).all(|(day, count)| found.get(&day).is_some_and(|held| *held >= count));
        let mut ending_in_period = self.0.values().filter(|extent| extent.ends_in(period));
        has_each_day && ending_in_period.all(|extent| extent.has_end_in(inventory))
    }

    /// Whether `inventory` has all of the very last segment. It is `None` if there has been none.
    pub fn has_end_in(&self, inventory: &Inventory) -> Option<bool> {
        Some(self.0.last_key_value()?.1.has_end_in(inventory))
    }

    /// The start of each day that has segments, with their number.
    fn days_in(&self, period: TimeRange) -> impl Iterator<Item = (Timestamp, u32)> {
        let days = self.0.iter().flat_map(|(month, extent)| {
            let first = period::month(month).ok().and_then(|month| month.from);
            std::iter::successors(first, |day| day.checked_add(DAY).ok()).zip(extent.segments)
        });
        days.filter(move |(day, count)| *count > 0 && day_overlaps(*day, period))
    }
}

impl Extent {
    fn ends_in(&self, period: TimeRange) -> bool {
        segment::opened_at(&self.last_segment).is_some_and(|opened| day_overlaps(day_start(opened), period))
    }

    fn has_end_in(&self, inventory: &Inventory) -> bool {
        inventory.segments.get(&self.last_segment).is_some_and(|last| last.has_at_least(self.last_bytes))
    }
}

fn day_index(time: Timestamp) -> usize {
    Offset::UTC.to_datetime(time).day() as usize - 1
}

fn day_start(time: Timestamp) -> Timestamp {
    Offset::UTC.to_timestamp(Offset::UTC.to_datetime(time).start_of_day()).unwrap_or(time)
}

fn day_overlaps(start: Timestamp, period: TimeRange) -> bool {
    period.overlaps(TimeRange { from: Some(start), to: start.checked_add(DAY).ok() })
}

#[cfg(test)]
pub mod tests {
    use std::fs;

    use super::*;

    const FIRST: &str = "20261101T000000.000Z-gw-1-0000000a.jsonl";
    const LAST: &str = "20261130T220000.000Z-gw-1-0000000b.jsonl";

    fn folder_with(files: &[(&str, &str)]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        folder
    }

    fn update(extents: &mut Extents, files: &[(&str, &str)]) {
        let journal = folder_with(files);
        extents.update(&Inventory::of_folder(journal.path()).unwrap(), "gw.1", journal.path());
    }

    fn are_held(extents: &Extents, period: TimeRange, files: &[(&str, &str)]) -> bool {
        let copy = folder_with(files);
        extents.are_held_by(&Inventory::of_folder(copy.path()).unwrap(), "gw.1", period)
    }

    pub fn in_november() -> Extents {
        let anothers = "20261130T235900.000Z-gw-2-0000000c.jsonl";
        let namesakes = "old/20261102T000000.000Z-gw-1-0000000d.jsonl";
        let mut extents = Extents::default();
        update(&mut extents, &[(FIRST, "1\n"), (LAST, "2\n3\n"), (anothers, "4\n"), (namesakes, "5\n")]);
        extents
    }

    #[test]
    fn a_copy_holds_a_month_only_with_every_segment_and_all_of_the_last() {
        let holds = |files: &[(&str, &str)]| are_held(&in_november(), period::month("2026-11").unwrap(), files);
        assert!(holds(&[(FIRST, "1\n"), (LAST, "2\n3\n")]));
        assert!(holds(&[(FIRST, "1\n"), (LAST, "2\n"), (&format!("{LAST}.zst"), "z")]));
        assert!(!holds(&[(FIRST, "1\n"), (LAST, "2\n")]));
        assert!(!holds(&[(LAST, "2\n3\n"), (&FIRST.replace("gw-1", "gw-2"), "4\n")]));
        assert!(!holds(&[(FIRST, "1\n")]));
        assert!(!holds(&[(FIRST, ""), (LAST, "2\n3\n")]));
        assert!(!holds(&[(&format!("{FIRST}.zst"), ""), (LAST, "2\n3\n")]));
    }

    #[test]
    fn a_stale_copy_does_not_pass_once_the_original_is_compressed() {
        let mut extents = in_november();
        update(&mut extents, &[(FIRST, "1\n"), (&format!("{LAST}.zst"), "z")]);
        assert!(!are_held(&extents, period::month("2026-11").unwrap(), &[(FIRST, "1\n"), (LAST, "2\n")]));
    }

    #[test]
    fn a_deleted_segment_is_missed_on_its_own_day_even_if_another_takes_its_place() {
        let since = |day| TimeRange { from: period::instant(day).ok(), to: None };
        let mut extents = in_november();
        let kept = [(LAST, "2\n3\n")];
        update(&mut extents, &kept);
        assert!(!are_held(&extents, since("2026-11-01T23:00"), &kept));
        assert!(are_held(&extents, since("2026-11-02"), &kept));

        let replaced = [("20261130T230000.000Z-gw-1-0000000e.jsonl", "6\n")];
        update(&mut extents, &replaced);
        assert!(!are_held(&extents, since("2026-11-02"), &replaced));
        assert!(are_held(&extents, since("2026-11-02"), &[kept[0], replaced[0]]));
    }
}
