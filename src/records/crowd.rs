//! Who filled a pool at some moment, worked out afterwards from the records of the requests that ran then.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::files;
use super::find::{likely_ends, likely_segments, scan};
use super::line::{Count, HeldUp, Line};

const MAX_NAMED_TENANTS: usize = 3;
/// No pool runs this many requests at once, so only a wrong clock can reach it.
const MAX_REQUESTS: usize = 1_000_000;

/// Both maps are by the tenant's name.
#[derive(Default, Deserialize, Serialize)]
pub struct Crowd {
    /// The requests that were running then, and have ended.
    pub ended: BTreeMap<String, Share>,
    /// The sequences in flight now. They have no records yet, and some may have been running then.
    pub in_flight: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub struct Share {
    pub requests: u64,
    /// In and out.
    pub tokens: u64,
}

/// The few fields that are needed, since every record of the pool's next ten minutes is read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Stay<'a> {
    id: Cow<'a, str>,
    time: Cow<'a, str>,
    tenant: Option<Cow<'a, str>>,
    pool: Option<Cow<'a, str>>,
    attempts: Count,
    input_tokens: Count,
    output_tokens: Count,
    prepared_ms: Option<f64>,
    queue_ms: f64,
    duration_ms: f64,
}

impl<'a> Stay<'a> {
    fn of(line: Line<'a>) -> Self {
        let Line { id, time, tenant, pool, attempts, input_tokens, output_tokens, .. } = line;
        let Line { prepared_ms, queue_ms, duration_ms, .. } = line;
        Self { id, time, tenant, pool, attempts, input_tokens, output_tokens, prepared_ms, queue_ms, duration_ms }
    }

    fn was_running_at(&self, moment: &HeldUp) -> bool {
        if self.attempts.0 == 0 || self.pool.as_deref() != Some(&moment.pool) {
            return false;
        }
        let Ok(end) = self.time.parse::<Timestamp>() else { return false };
        let running_ms = self.duration_ms - self.queue_ms - self.prepared_ms.unwrap_or(0.0);
        // A record's time is cut to the millisecond.
        (0.0..=running_ms + 1.0).contains(&end.duration_since(moment.at).as_millis_f64())
    }
}

/// A record counts once, even if it is among the `latest` and in several journals.
pub fn find<'a>(
    moment: &HeldUp,
    latest: impl IntoIterator<Item = Line<'a>>,
    journals: &[PathBuf],
    deadline: Option<Instant>,
) -> Result<Crowd> {
    let mut crowd = Crowd::default();
    let mut seen: HashSet<String> = moment.except.iter().cloned().collect();
    let mut consider = |stay: Stay| {
        if stay.was_running_at(moment) && seen.len() < MAX_REQUESTS && seen.insert(stay.id.into_owned()) {
            let tokens = stay.input_tokens.0.saturating_add(stay.output_tokens.0);
            crowd.add_share(stay.tenant.unwrap_or_default().into_owned(), Share { requests: 1, tokens });
        }
    };
    for line in latest {
        consider(Stay::of(line));
    }
    let ends = likely_ends(Some(moment.at), Some(moment.at));
    let needle = [Value::from(moment.pool.as_str()).to_string()];
    for path in likely_segments(files::find(journals)?, ends, ends.from) {
        scan(&path, &needle, ends, deadline, |text| {
            if let Ok(stay) = serde_json::from_slice(text) {
                consider(stay);
            }
        })?;
    }
    Ok(crowd)
}

impl Crowd {
    /// Adds what another gateway had in the pool.
    pub fn add(&mut self, other: Self) {
        for (tenant, share) in other.ended {
            self.add_share(tenant, share);
        }
        for (tenant, sequences) in other.in_flight {
            let total = self.in_flight.entry(tenant).or_default();
            *total = total.saturating_add(sequences);
        }
    }

    fn add_share(&mut self, tenant: String, share: Share) {
        let total = self.ended.entry(tenant).or_default();
        total.requests = total.requests.saturating_add(share.requests);
        total.tokens = total.tokens.saturating_add(share.tokens);
    }

    /// This names other tenants, so it is only for an operator.
    pub fn tell(&self, moment: &HeldUp) -> Vec<String> {
        let HeldUp { pool, at, .. } = moment;
        let mut story = Vec::new();
        if !self.ended.is_empty() {
            let all_tokens: f64 = self.ended.values().map(|share| share.tokens as f64).sum();
            let mut shares = Vec::from_iter(&self.ended);
            shares.sort_by_key(|(_, share)| Reverse((share.tokens, share.requests)));
            let names = list(shares.into_iter().map(|(tenant, share)| {
                let percent = 100.0 * share.tokens as f64 / all_tokens.max(1.0);
                format!("{tenant} ({}, {percent:.0}% of the tokens)", plural(share.requests, "request"))
            }));
            story.push(format!("At {at:.3}, the pool {pool} was running requests, since ended, of {names}."));
        }
        if !self.in_flight.is_empty() {
            let mut counts = Vec::from_iter(&self.in_flight);
            counts.sort_by_key(|(_, sequences)| Reverse(**sequences));
            let describe =
                |(tenant, sequences): (&String, &u64)| format!("{tenant} ({})", plural(*sequences, "sequence"));
            let names = list(counts.into_iter().map(describe));
            story.push(format!("The pool {pool} now has requests, which may have been running then, of {names}."));
        }
        if story.is_empty() {
            story.push(format!("No other request that is on record was running in the pool {pool} at {at:.3}."));
        }
        story
    }
}

fn list(tenants: impl ExactSizeIterator<Item = String>) -> String {
    let others = tenants.len().saturating_sub(MAX_NAMED_TENANTS);
    let names = Vec::from_iter(tenants.take(MAX_NAMED_TENANTS)).join(", ");
    if others == 0 { names } else { format!("{names} and {}", plural(others as u64, "other tenant")) }
}

fn plural(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_requests_that_ran_in_the_pool_at_that_moment_count_and_each_once() {
        let record = |id: &str, tenant: &str, pool: &str, end: &str, queue_ms: u64| {
            let time = format!("2026-11-18T12:00:{end}Z");
            let record = json!({
                "id": id, "time": time, "tenant": tenant, "pool": pool, "attempts": 1,
                "input_tokens": 90, "output_tokens": 10, "queue_ms": queue_ms, "duration_ms": 20_000,
            });
            format!("{record}\n")
        };
        let records = [
            record("running", "job", "p", "35", 0),
            record("running", "job", "p", "35", 0),
            record("also running", "job", "p", "49", 0),
            record("third", "job", "p", "31", 9_000),
            record("small", "chat", "p", "31", 0),
            record("itself", "chat", "p", "35", 0),
            record("ended before", "other", "p", "29", 0),
            record("began later", "other", "p", "51", 0),
            record("still queued", "other", "p", "45", 9_000),
            record("elsewhere", "p", "q", "35", 0),
        ];
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("all.jsonl"), records.concat()).unwrap();
        let at = "2026-11-18T12:00:30Z".parse().unwrap();
        let moment = HeldUp { pool: "p".to_owned(), at, except: Some("itself".to_owned()) };
        let latest: Line = serde_json::from_str(&records[0]).unwrap();
        let crowd = find(&moment, [latest], &[folder.path().to_owned()], None).unwrap();
        let expected = "At 2026-11-18T12:00:30.000Z, the pool p was running requests, since ended, of \
                        job (3 requests, 75% of the tokens), chat (1 request, 25% of the tokens).";
        assert_eq!(crowd.tell(&moment), [expected]);
    }
}
