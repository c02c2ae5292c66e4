//! Finds records in journals without reading a whole day of them.
//!
//! Segments are named by the time at which they were opened, and our ids start with the time at which
//! their requests began. So only a few segments can hold a record, and those are scanned for one string.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use memchr::memmem::Finder;
use memchr::{memchr, memrchr};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use shard::reporting::record::time_in;

use super::files;
use super::line::{LINE_START, MAX_LINE_BYTES};
use super::segment::opened_at;

const HOUR: SignedDuration = SignedDuration::from_hours(1);
/// A record is written within this of its request's end, unless the disk has failed.
const WRITING: SignedDuration = SignedDuration::from_secs(5);
/// A record is written when its request ends, which is nearly always within this of its start.
const USUAL_LENGTH: SignedDuration = SignedDuration::from_mins(10);
const CHUNK_BYTES: usize = 1 << 20;

#[derive(Clone, Default, Deserialize, Serialize)]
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
    /// Clients also see it as part of an answer's `id`, after vLLM's prefix.
    fn bare_id(&self) -> Option<String> {
        let id = self.id.as_deref()?.trim().trim_matches(['"', '\'']);
        Some(
            ["chatcmpl-", "cmpl-"]
                .iter()
                .find_map(|prefix| id.strip_prefix(prefix))
                .filter(|rest| began(rest).is_some())
                .unwrap_or(id)
                .to_owned(),
        )
        .map(|id| if began(&id).is_some() { id.to_lowercase() } else { id })
    }

    pub fn limit(&self) -> usize {
        self.limit.unwrap_or(20).min(1000)
    }

    pub fn matches(&self, record: &Value) -> bool {
        let end = record["time"].as_str().and_then(|time| time.parse::<Timestamp>().ok()).unwrap_or_default();
        let length = SignedDuration::from_millis(record["duration_ms"].as_f64().unwrap_or(0.0) as i64);
        let is_within =
            |time: Timestamp| self.from.is_none_or(|from| from <= time) && self.to.is_none_or(|to| time < to);
        self.bare_id().is_none_or(|id| ["id", "request_id", "trace_id"].iter().any(|field| record[field] == *id))
            && self.tenant.as_ref().is_none_or(|tenant| record["tenant"] == **tenant)
            && (is_within(end) || end.checked_sub(length).is_ok_and(is_within))
    }

    /// The latest come first, but within a span of time, those that went worst.
    pub fn keep_best(&self, records: &mut Vec<Value>) {
        let time = |record: &Value, field: &str| record[field].as_f64();
        let wait = |record: &Value| time(record, "ttft_ms").or(time(record, "duration_ms")).unwrap_or(0.0);
        let is_fine = |record: &Value| record["outcome"] == "completed";
        records.sort_by(|a, b| (b["time"].as_str(), b["id"].as_str()).cmp(&(a["time"].as_str(), a["id"].as_str())));
        records.dedup_by(|a, b| a["id"] == b["id"]);
        if self.id.is_none() && self.from.is_some() {
            records.sort_by(|a, b| is_fine(a).cmp(&is_fine(b)).then(wait(b).total_cmp(&wait(a))));
        }
        records.truncate(self.limit());
    }

    /// For a request of ours that a first search has missed, since it ran for unusually long.
    pub fn widened(&self) -> Option<Self> {
        let began = began(&self.bare_id()?).filter(|_| self.from.is_none())?;
        Some(Self { from: Some(began), to: began.checked_add(7 * HOUR).ok(), ..self.clone() })
    }

    /// Whether nothing else could match.
    pub fn is_answered_by(&self, records: &[Value]) -> bool {
        self.bare_id().is_some_and(|id| records.iter().any(|record| record["id"] == *id))
    }
}

/// When the request began, if the id could be one of ours. The first release's are random, and seldom pass.
fn began(id: &str) -> Option<Timestamp> {
    let time = Timestamp::try_from(time_in(u128::from_str_radix(id, 16).ok().filter(|_| id.len() == 32)?)).ok()?;
    (time.as_second() > 1_700_000_000 && time < Timestamp::now() + 24 * HOUR).then_some(time)
}

/// Gives up at the `deadline`, if there is one.
pub fn search(journals: &[PathBuf], filter: &Filter, deadline: Option<Instant>) -> Result<Vec<Value>> {
    let id = filter.bare_id();
    let began = id.as_deref().and_then(began);
    let (from, to) = match began.filter(|_| filter.from.is_none()) {
        Some(time) => (Some(time), time.checked_add(USUAL_LENGTH).ok()),
        None => (filter.from, filter.to.and_then(|to| to.checked_add(USUAL_LENGTH).ok())),
    };
    let needle = id
        .as_ref()
        .or(filter.tenant.as_ref())
        .map_or_else(|| "\"time\"".to_owned(), |text| Value::from(&**text).to_string());
    let mut found = Vec::new();
    for path in likely_segments(files::find(journals)?, from, to) {
        let consider = |line: &[u8]| {
            if is_near(line, from, to) {
                found.extend(serde_json::from_slice(line).ok().filter(|record| filter.matches(record)));
            }
            if found.len() > 2 * filter.limit() + 100 {
                filter.keep_best(&mut found);
            }
        };
        scan(&path, &Finder::new(&needle), deadline, consider)?;
        let has_the_latest = from.is_none() && found.len() >= if id.is_some() { 1 } else { filter.limit() };
        if filter.is_answered_by(&found) || has_the_latest {
            break;
        }
    }
    filter.keep_best(&mut found);
    Ok(found)
}

/// With a start, those that were opened nearest to it first, and otherwise the latest. A file with another kind of name may hold anything.
fn likely_segments(paths: Vec<PathBuf>, from: Option<Timestamp>, to: Option<Timestamp>) -> Vec<PathBuf> {
    let opened = |path: &Path| opened_at(path.file_name()?.to_str()?);
    let changed = |path: &Path| Timestamp::try_from(path.metadata().and_then(|file| file.modified()).ok()?).ok();
    let may_hold = |path: &PathBuf| {
        let Some(opened) = opened(path) else { return true };
        let hour_end = Timestamp::from_second((opened.as_second() / 3600 + 1) * 3600).unwrap_or(Timestamp::MAX);
        let closed = changed(path).map_or(hour_end, |time| time.min(hour_end));
        from.is_none_or(|from| from - WRITING <= closed) && to.is_none_or(|to| opened - WRITING <= to)
    };
    let mut paths = Vec::from_iter(paths.into_iter().filter(may_hold));
    paths.sort_by_cached_key(|path| match (opened(path), from) {
        (Some(opened), Some(from)) => (0, from.duration_since(opened).abs()),
        (Some(opened), None) => (0, Timestamp::MAX.duration_since(opened)),
        (None, _) => (1, SignedDuration::ZERO),
    });
    paths
}

/// Spares most lines their parsing.
fn is_near(line: &[u8], from: Option<Timestamp>, to: Option<Timestamp>) -> bool {
    const KEY: &[u8] = b"\"time\":\"";
    let time =
        memchr::memmem::find(line, KEY).and_then(|at| line.get(at + KEY.len()..)?.split(|byte| *byte == b'"').next());
    let time = time.and_then(|time| str::from_utf8(time).ok()?.parse::<Timestamp>().ok());
    time.is_none_or(|time| from.is_none_or(|from| from <= time + WRITING) && to.is_none_or(|to| time < to))
}

/// Gives each line that holds the needle.
fn scan(path: &Path, needle: &Finder, deadline: Option<Instant>, mut each: impl FnMut(&[u8])) -> Result<()> {
    let context = || format!("cannot read {}", path.display());
    let (mut source, mut text) = (files::open(path).with_context(context)?, Vec::new());
    loop {
        ensure!(
            deadline.is_none_or(|deadline| Instant::now() < deadline),
            "the search took too long; give the time of the request"
        );
        let has_ended = source.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut text).with_context(context)? == 0;
        let whole = if has_ended || text.len() > CHUNK_BYTES + MAX_LINE_BYTES {
            text.len()
        } else {
            memrchr(b'\n', &text).unwrap_or(0)
        };
        let mut done = 0;
        while let Some(at) = needle.find(&text[done..whole]).map(|at| done + at) {
            let start = memrchr(b'\n', &text[..at]).map_or(0, |end| end + 1);
            // A torn line may have the next record right behind it.
            let start = start + memchr::memmem::rfind(&text[start..at], LINE_START).unwrap_or(0);
            done = memchr(b'\n', &text[at..whole]).map_or(whole, |length| at + length);
            each(&text[start..done]);
        }
        text.drain(..whole);
        if has_ended {
            return Ok(());
        }
    }
}
