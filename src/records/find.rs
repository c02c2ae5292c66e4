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
/// Hardly any request takes longer.
const LONGEST: SignedDuration = SignedDuration::from_hours(7);
/// What vLLM puts before a request's id, in its answer and in its log.
const ID_PREFIXES: [&str; 3] = ["chatcmpl-", "cmpl-", "embd-"];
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
    /// What a record may have for the id: the text itself, that without vLLM's prefix, or an id of ours within it.
    fn ids(&self) -> Vec<String> {
        let Some(id) = self.id.as_deref() else { return Vec::new() };
        let id = id.trim().trim_matches(['"', '\'']);
        let mut ids = vec![id.to_owned()];
        let unprefixed = ID_PREFIXES.iter().find_map(|prefix| id.strip_prefix(prefix));
        ids.extend(unprefixed.map(str::to_owned));
        // vLLM's log has a suffix too.
        let bare = unprefixed.and_then(|rest| rest.split('-').next()).unwrap_or(id);
        if began(bare).is_some() {
            ids.push(bare.to_lowercase());
        }
        ids.dedup();
        ids
    }

    /// Whether the filter asks for anything but the latest requests.
    pub fn is_search(&self) -> bool {
        self.id.is_some() || self.tenant.is_some() || self.from.is_some() || self.to.is_some()
    }

    pub fn limit(&self) -> usize {
        self.limit.unwrap_or(DEFAULT_LIMIT).min(MAX_LIMIT)
    }

    pub fn matches(&self, line: &Line) -> bool {
        let has_id = |id: &String| line.id == *id || line.request_id == *id || line.trace_id.as_deref() == Some(id);
        let has_tenant = |tenant: &str| line.tenant.as_deref() == Some(tenant);
        let is_id_right = self.id.is_none() || self.ids().iter().any(has_id);
        is_id_right && self.tenant.as_deref().is_none_or(has_tenant) && self.has_time_of(line)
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

    /// Searches to try in turn, of which the first is quick even for a gateway that does not have the request.
    /// The second may find more than this filter matches.
    pub fn rounds(&self) -> Vec<Self> {
        if let Some(start) = self.start_by_id() {
            let around = Self { from: Some(start - WRITING), to: Some(start + WRITING), ..self.clone() };
            return vec![around, self.clone()];
        }
        match (&self.id, self.to) {
            (Some(_), Some(to)) => vec![self.clone(), Self { to: to.checked_add(LONGEST).ok(), ..self.clone() }],
            _ => vec![self.clone()],
        }
    }

    /// Whether nothing else could match.
    pub fn is_answered_by(&self, lines: &[Line]) -> bool {
        self.ids().iter().any(|id| lines.iter().any(|line| line.id == *id))
    }

    /// When the request began, if only its id tells. This is a guess, since a UUIDv7 has the form of our ids.
    fn start_by_id(&self) -> Option<Timestamp> {
        if self.from.is_some() || self.to.is_some() {
            return None;
        }
        began(self.ids().last()?)
    }

    /// JSON strings, of which every matching line holds one.
    fn needles(&self) -> Vec<String> {
        let mut texts = self.ids();
        if texts.is_empty() {
            texts.push(self.tenant.clone().unwrap_or("time".to_owned()));
        }
        texts.into_iter().map(|text| Value::from(text).to_string()).collect()
    }
}

/// When requests that began within this time are likely to have ended.
pub(super) fn likely_ends(from: Option<Timestamp>, to: Option<Timestamp>) -> TimeRange {
    TimeRange { from, to: to.and_then(|to| to.checked_add(USUAL_LENGTH).ok()) }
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
    let segments = files::find(journals)?;
    if let Some(start) = filter.start_by_id() {
        let found = search_within(likely_ends(Some(start), Some(start)), segments.clone(), filter, deadline)?;
        if !found.is_empty() {
            return Ok(found);
        }
    }
    search_within(likely_ends(filter.from, filter.to), segments, filter, deadline)
}

fn search_within(
    ends: TimeRange,
    segments: Vec<PathBuf>,
    filter: &Filter,
    deadline: Option<Instant>,
) -> Result<Vec<Line<'static>>> {
    let needles = filter.needles();
    let enough = if filter.id.is_some() { 1 } else { filter.limit() };
    let mut found = Vec::new();
    for path in likely_segments(segments, ends, ends.from.or(filter.start_by_id())) {
        scan(&path, &needles, ends, deadline, |text| {
            if let Ok(line) = serde_json::from_slice(text)
                && filter.matches(&line)
            {
                found.push(line);
            }
            if found.len() > 2 * filter.limit() + 100 {
                filter.keep_best(&mut found);
            }
        })?;
        let has_the_latest = ends.from.is_none() && found.len() >= enough;
        if filter.is_answered_by(&found) || has_the_latest {
            break;
        }
    }
    filter.keep_best(&mut found);
    Ok(found)
}

/// With a start, those that were opened nearest to it come first, and otherwise the latest.
pub(super) fn likely_segments(mut paths: Vec<PathBuf>, ends: TimeRange, start: Option<Timestamp>) -> Vec<PathBuf> {
    paths.retain(|path| may_hold(path, ends));
    let start = start.unwrap_or(Timestamp::MAX);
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
    let closed_too_early = ends.from.is_some_and(|from| from.duration_since(closed) > WRITING);
    let opened_too_late = ends.to.is_some_and(|to| opened.duration_since(to) > WRITING);
    !closed_too_early && !opened_too_late
}

/// Spares most lines their parsing.
fn is_near(line: &[u8], ends: TimeRange) -> bool {
    let Some(time) = time_of(line) else { return true };
    ends.from.is_none_or(|from| from.duration_since(time) <= WRITING) && ends.to.is_none_or(|to| time < to)
}

fn time_of(line: &[u8]) -> Option<Timestamp> {
    const KEY: &[u8] = b"\"time\":\"";
    let rest = &line[memmem::find(line, KEY)? + KEY.len()..];
    let time = &rest[..memchr(b'"', rest)?];
    str::from_utf8(time).ok()?.parse().ok()
}

/// Gives each line that may have ended in that time, once for each of the needles that it holds.
pub(super) fn scan(
    path: &Path,
    needles: &[String],
    ends: TimeRange,
    deadline: Option<Instant>,
    mut each: impl FnMut(&[u8]),
) -> Result<()> {
    let mut each_near = |line: &[u8]| {
        if is_near(line, ends) {
            each(line);
        }
    };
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
        for needle in needles {
            scan_lines(&text[..whole_lines], &Finder::new(needle), &mut each_near);
        }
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
