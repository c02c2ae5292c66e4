//! Decides which replicas a file lists, although it may be only half written.
//!
//! A replica is added as soon as its line is whole. One is removed only once its own line has stayed away for a while.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::config::{ReplicaConfig, ReplicaUrl, listing};

/// A script may empty the file and then append to it line by line.
const SETTLING: Duration = Duration::from_secs(1);
/// For a file that its writer still has open, or that goes on growing.
const LONG_SETTLING: Duration = Duration::from_secs(60);
/// A line that this many writings have left out is not on its way in the next.
const WRITINGS_TO_BE_SURE: u64 = 3;

#[derive(Default)]
pub struct Settling {
    text: String,
    changed: Option<Instant>,
    /// How often the text has been replaced by one that does not go on from it.
    writings: u64,
    absences: BTreeMap<ReplicaUrl, Absence>,
}

#[derive(Clone, Copy)]
struct Absence {
    since: Instant,
    first_writing: u64,
}

impl Settling {
    /// The replicas that the pool should have, now that its file holds `text`.
    pub fn weigh(
        &mut self,
        text: String,
        is_open: bool,
        known: &[ReplicaConfig],
        now: Instant,
    ) -> Result<Vec<ReplicaConfig>> {
        let unchanged_for = self.handle_text(text, now);
        let whole_lines_end = self.text.rfind('\n').map_or(0, |end| end + 1);
        let (whole_lines, last_line) = self.text.split_at(whole_lines_end);
        let last_line = last_line.trim();
        let is_cut = is_cut(last_line, known);
        let settling = if is_open { LONG_SETTLING } else { SETTLING };
        let is_settled = !is_cut && unchanged_for >= settling;
        let mut listed = listing::parse(if is_settled { &self.text } else { whole_lines })?;
        ensure!(
            !is_cut || unchanged_for < SETTLING,
            "its last line looks cut short; end it with a line break if it is not"
        );

        let unfinished = listing::parse(last_line).unwrap_or_default();
        let unlisted: Vec<_> = known.iter().filter(|replica| !is_in(replica, &listed)).collect();
        let earlier = std::mem::take(&mut self.absences);
        for replica in unlisted {
            if is_in(replica, &unfinished) {
                listed.push(replica.clone());
                continue;
            }
            let new_absence = Absence { since: now, first_writing: self.writings };
            let absence = earlier.get(&replica.url).copied().unwrap_or(new_absence);
            let is_left_out = self.writings >= absence.first_writing + WRITINGS_TO_BE_SURE && !is_open;
            let patience = if is_settled || is_left_out { SETTLING } else { LONG_SETTLING };
            let is_gone = !is_cut && now >= absence.since + patience;
            if !is_gone {
                listed.push(replica.clone());
            }
            self.absences.insert(replica.url.clone(), absence);
        }
        listed.sort_by(|a, b| a.url.cmp(&b.url));
        Ok(listed)
    }

    /// Gives how long the file has held this text.
    fn handle_text(&mut self, text: String, now: Instant) -> Duration {
        if let Some(changed) = self.changed
            && text == self.text
        {
            return now - changed;
        }
        if !text.starts_with(&self.text) {
            self.writings += 1;
        }
        self.changed = Some(now);
        self.text = text;
        Duration::ZERO
    }
}

fn is_in(replica: &ReplicaConfig, list: &[ReplicaConfig]) -> bool {
    list.iter().any(|other| other.url == replica.url)
}

/// Whether a last line that has no line break is only the start of a known replica's URL.
fn is_cut(line: &str, known: &[ReplicaConfig]) -> bool {
    let spellings = || known.iter().flat_map(|replica| [replica.url.to_string(), replica.url.authority().to_owned()]);
    !line.is_empty() && spellings().any(|url| url.starts_with(line)) && spellings().all(|url| url != line)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fewest replicas that the pool has, and how many at the end, when the file holds each text for 400 ms.
    fn follow(texts: impl IntoIterator<Item = String>) -> (usize, usize) {
        let mut known = listing::parse("a:1\nb:1\nc:1\nd:1").unwrap();
        let mut settling = Settling::default();
        let mut now = Instant::now();
        let mut fewest = known.len();
        for text in texts {
            known = settling.weigh(text, false, &known, now).unwrap();
            fewest = fewest.min(known.len());
            now += Duration::from_millis(400);
        }
        (fewest, known.len())
    }

    fn line_by_line(text: &str) -> impl Iterator<Item = String> {
        (0..=text.lines().count()).map(|count| text.split_inclusive('\n').take(count).collect())
    }

    #[test]
    fn a_line_that_stays_away_goes_although_the_file_never_rests() {
        assert_eq!(follow((0..8).map(|number| format!("# {number}\na:1\nb:1\nc:1"))), (3, 3));
        assert_eq!(follow((0..5).flat_map(|_| line_by_line("a:1\nb:1\nc:1\n"))), (3, 3));
    }

    #[test]
    fn a_slow_writer_removes_nobody_even_if_it_starts_again() {
        let slow = "x:1\ny:1\nz:1\na:1\nb:1\nc:1\nd:1\n";
        assert_eq!(follow(line_by_line(slow).take(5).chain(line_by_line(slow))), (4, 7));
    }
}
