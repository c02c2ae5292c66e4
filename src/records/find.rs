//! Finds records in journals without reading a whole day of them.
//!
//! Segments are named by the time at which they were opened, and our ids start with the time at which
//! their requests began. So only a few segments can hold a record, and those are scanned for one string.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use memchr::memmem::{self, Finder};
use memchr::{memchr, memrchr};
use serde::Deserialize;
use serde_json::Value;
use shard::reporting::record::time_in;

use super::files;
use super::line::{LINE_START, Line, MAX_LINE_BYTES};
use super::report::period::TimeRange;
use super::segment::opened_at;

const HOUR: SignedDuration = SignedDuration::from_hours(1);
/// A record is written within this of its request's end, unless the disk has failed.
const WRITING: SignedDuration = SignedDuration::from_secs(5);
/// A record is written when its request ends, which is nearly always within this of its start.
const USUAL_LENGTH: SignedDuration = SignedDuration::from_mins(10);
const CHUNK_BYTES: usize = 1 << 20;
const DEFAULT_LIMIT: usize = 20;
const MAX_LIMIT: usize = 1000;
/// No id of ours is older than this second since 1970.
const FIRST_SECOND: i64 = 1_700_000_000;

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Filter {
    /// Ours, the client's own, or a trace's.
    pub id: Option<String>,
    pub tenant: Option<String>,
    /// The request began or ended from then until just before `to`.
    pub from: Option<Timestamp>,
    pub to: Option<Timestamp>,
    pub limit: Option<usize>,
}

impl Filter {
    /// Clients also see our id as part of an answer's `id`, after vLLM's prefix.
    fn bare_id(&self) -> Option<String> {
        let id = self.id.as_deref()?.trim().trim_matches(['"', '\'']);
        let unprefixed = id.strip_prefix("chatcmpl-").or(id.strip_prefix("cmpl-")).unwrap_or(id);
        let is_ours = began(unprefixed).is_some();
        Some(if is_ours { unprefixed.to_lowercase() } else { id.to_owned() })
    }

    /// Whether the filter asks for anything but the latest requests.
    pub fn is_search(&self) -> bool {
        self.id.is_some() || self.tenant.is_some() || self.from.is_some() || self.to.is_some()
    }

    pub fn limit(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).min(MAX_LIMIT)
    }

    pub fn matches(&self, line: &Line) -> bool {
        let has_id = |id: String| line.id == id || line.request_id == id || line.trace_id.as_deref() == Some(&*id);
        let has_tenant = |tenant: &str| line.tenant.as_deref() == Some(tenant);
        self.bare_id().is_none_or(has_id) && self.tenant.as_deref().is_none_or(has_tenant) && self.has_time_of(line)
    }

    fn has_time_of(&self, line: &Line) -> bool {
        let period = TimeRange { from: self.from, to: self.to };
        let end: Timestamp = line.time.parse().unwrap_or_default();
        let start = end.checked_sub(SignedDuration::from_millis(line.duration_ms as i64));
        period.contains(end) || start.is_ok_and(|start| period.contains(start))
    }

    /// The latest come first, but within a span of time, those that went worst.
    pub fn keep_best(&self, lines: &mut Vec<Line>) {
        lines.sort_by(|a, b| b.time.cmp(&a.time).then(b.id.cmp(&a.id)));
        lines.dedup_by(|a, b| a.id == b.id);
        if self.id.is_none() && self.from.is_some() {
            let is_fine = |line: &Line| line.outcome == "completed";
            let wait = |line: &Line| line.ttft_ms.unwrap_or(line.duration_ms);
            lines.sort_by(|a, b| is_fine(a).cmp(&is_fine(b)).then(wait(b).total_cmp(&wait(a))));
        }
        lines.truncate(self.limit());
    }

    /// For a request of ours that a first search has missed, since it ran for unusually long.
    pub fn widened(&self) -> Option<Self> {
        let began = self.start_by_id()?;
        Some(Self { from: Some(began), to: began.checked_add(7 * HOUR).ok(), ..self.clone() })
    }

    /// Whether nothing else could match.
    pub fn is_answered_by(&self, lines: &[Line]) -> bool {
        self.bare_id().is_some_and(|id| lines.iter().any(|line| line.id == id))
    }

    /// When the request began, if only its id tells.
    fn start_by_id(&self) -> Option<Timestamp> {
        if self.from.is_some() {
            return None;
        }
        began(&self.bare_id()?)
    }

    /// When the requests that match are likely to have ended.
    fn likely_ends(&self) -> TimeRange {
        let usual_end = |start: Timestamp| start.checked_add(USUAL_LENGTH).ok();
        match self.start_by_id() {
            Some(start) => TimeRange { from: Some(start), to: usual_end(start) },
            None => TimeRange { from: self.from, to: self.to.and_then(usual_end) },
        }
    }

    /// A JSON string that every matching line holds.
    fn needle(&self) -> String {
        let text = self.bare_id().or(self.tenant.clone());
        Value::from(text.as_deref().unwrap_or("time")).to_string()
    }
}

/// When the request began, if the id could be one of ours. The first release's are random, and seldom pass.
fn began(id: &str) -> Option<Timestamp> {
    if id.len() != 32 {
        return None;
    }
    let number = u128::from_str_radix(id, 16).ok()?;
    let time = Timestamp::try_from(time_in(number)).ok()?;
    let is_plausible = time.as_second() > FIRST_SECOND && time < Timestamp::now() + 24 * HOUR;
    is_plausible.then_some(time)
}

/// Gives up at the `deadline`, if there is one.
pub fn search(journals: &[PathBuf], filter: &Filter, deadline: Option<Instant>) -> Result<Vec<Line<'static>>> {
    let ends = filter.likely_ends();
    let needle = filter.needle();
    let enough = if filter.id.is_some() { 1 } else { filter.limit() };
    let mut found = Vec::new();
    for path in likely_segments(files::find(journals)?, ends) {
        let consider = |text: &[u8]| {
            if is_near(text, ends)
                && let Ok(line) = serde_json::from_slice(text)
                && filter.matches(&line)
            {
                found.push(line);
            }
            if found.len() > 2 * filter.limit() + 100 {
                filter.keep_best(&mut found);
            }
        };
        scan(&path, &Finder::new(&needle), deadline, consider)?;
        let has_the_latest = ends.from.is_none() && found.len() >= enough;
        if filter.is_answered_by(&found) || has_the_latest {
            break;
        }
    }
    filter.keep_best(&mut found);
    Ok(found)
}

/// With a start, those that were opened nearest to it come first, and otherwise the latest.
fn likely_segments(mut paths: Vec<PathBuf>, ends: TimeRange) -> Vec<PathBuf> {
    paths.retain(|path| may_hold(path, ends));
    let start = ends.from.unwrap_or(Timestamp::MAX);
    paths.sort_by_cached_key(|path| match opened(path) {
        Some(opened) => start.duration_since(opened).abs(),
        None => SignedDuration::MAX,
    });
    paths
}

fn opened(segment: &Path) -> Option<Timestamp> {
    opened_at(segment.file_name()?.to_str()?)
}

fn changed(segment: &Path) -> Option<Timestamp> {
    let time = segment.metadata().ok()?.modified().ok()?;
    Timestamp::try_from(time).ok()
}

fn may_hold(segment: &Path, ends: TimeRange) -> bool {
    // A file with another kind of name may hold anything.
    let Some(opened) = opened(segment) else { return true };
    let hour_end = Timestamp::from_second((opened.as_second() / 3600 + 1) * 3600).unwrap_or(Timestamp::MAX);
    let closed = changed(segment).map_or(hour_end, |time| time.min(hour_end));
    let closed_too_early = ends.from.is_some_and(|from| closed < from - WRITING);
    let opened_too_late = ends.to.is_some_and(|to| to < opened - WRITING);
    !closed_too_early && !opened_too_late
}

/// Spares most lines their parsing.
fn is_near(line: &[u8], ends: TimeRange) -> bool {
    let Some(time) = time_of(line) else { return true };
    ends.from.is_none_or(|from| from <= time + WRITING) && ends.to.is_none_or(|to| time < to)
}

fn time_of(line: &[u8]) -> Option<Timestamp> {
    const KEY: &[u8] = b"\"time\":\"";
    let rest = &line[memmem::find(line, KEY)? + KEY.len()..];
    let time = &rest[..memchr(b'"', rest)?];
    str::from_utf8(time).ok()?.parse().ok()
}

/// Gives each line that holds the needle.
fn scan(path: &Path, needle: &Finder, deadline: Option<Instant>, mut each: impl FnMut(&[u8])) -> Result<()> {
    let context = || format!("cannot read {}", path.display());
    let mut source = files::open(path).with_context(context)?;
    let mut text = Vec::new();
    loop {
        let has_time = deadline.is_none_or(|deadline| Instant::now() < deadline);
        ensure!(has_time, "the search took too long; give the time of the request");
        let length = source.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut text).with_context(context)?;
        let has_ended = length == 0;
        let is_overlong = text.len() > CHUNK_BYTES + MAX_LINE_BYTES;
        let whole_lines = if has_ended || is_overlong { text.len() } else { memrchr(b'\n', &text).unwrap_or(0) };
        scan_lines(&text[..whole_lines], needle, &mut each);
        text.drain(..whole_lines);
        if has_ended {
            return Ok(());
        }
    }
}

fn scan_lines(text: &[u8], needle: &Finder, each: &mut impl FnMut(&[u8])) {
    let mut end = 0;
    while let Some(offset) = needle.find(&text[end..]) {
        let at = end + offset;
        let line_start = memrchr(b'\n', &text[..at]).map_or(0, |newline| newline + 1);
        // A torn line may have the next record right behind it.
        let start = line_start + memmem::rfind(&text[line_start..at], LINE_START).unwrap_or(0);
        end = memchr(b'\n', &text[at..]).map_or(text.len(), |length| at + length);
        each(&text[start..end]);
    }
}
