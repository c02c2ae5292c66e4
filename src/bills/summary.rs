//! Folds records that a tenant's report cannot tell apart into one, which stands for them all.
//!
//! A summary is itself a journal, so it is totalled and priced by the same code as a bill, and can be folded again.

use std::collections::HashMap;

use jiff::Timestamp;
use jiff::civil::Date;
use jiff::tz::Offset;
use serde::Serialize;
use shard::reporting::record::Outcome;

use crate::records::line::{Count, VERSION};
use crate::records::report::entry::{Billable, RawText};

/// How the `agent` of a batch's line starts.
const BATCH_AGENT: &str = "batch_";

pub struct Summary {
    by_user: bool,
    rows: HashMap<RowKey, RowSums>,
}

#[derive(PartialEq, Eq, Hash, Serialize)]
struct RowKey {
    /// Only of a record that may be in another file too, and so must still be known by it.
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<&'static str>,
    #[serde(skip)]
    day: Date,
    key_id: Option<String>,
    user: Option<String>,
    tier: Option<String>,
    pool: Option<String>,
    model: Option<String>,
    adapter: Option<String>,
    outcome: &'static str,
    estimated: bool,
}

#[derive(Default, Serialize)]
struct RowSums {
    /// Of any one of the records.
    time: Timestamp,
    count: u64,
    input_tokens: u64,
    cached_tokens: Option<u64>,
    output_tokens: u64,
    audio_seconds: u64,
}

#[derive(Serialize)]
struct SummaryLine<'a> {
    v: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    tenant: &'a str,
    #[serde(flatten)]
    key: &'a RowKey,
    #[serde(flatten)]
    sums: &'a RowSums,
}

impl Summary {
    pub fn new(by_user: bool) -> Self {
        Self { by_user, rows: HashMap::new() }
    }

    /// `may_repeat` says that the file's records may be in others too. A batch's line always may.
    pub fn add(&mut self, record: &Billable, may_repeat: bool) {
        let text = |name: &Option<RawText>| name.as_ref().map(|name| text_of(name.bytes()));
        let is_of_batch = record.agent.as_ref().is_some_and(|agent| agent.bytes().starts_with(BATCH_AGENT.as_bytes()));
        let key = RowKey {
            id: (may_repeat || is_of_batch).then(|| text_of(record.id.bytes())),
            agent: is_of_batch.then_some(BATCH_AGENT),
            day: Offset::UTC.to_datetime(record.time).date(),
            key_id: text(&record.key_id),
            user: record.person().filter(|_| self.by_user).map(text_of),
            tier: text(&record.tier),
            pool: text(&record.pool),
            model: text(&record.model).filter(|_| record.is_served()),
            adapter: text(&record.adapter),
            outcome: Outcome::name(record.outcome),
            estimated: record.estimated,
        };
        let is_known_by_id = key.id.is_some();
        let sums = self.rows.entry(key).or_default();
        let is_repeat = is_known_by_id && sums.count > 0;
        if !is_repeat {
            sums.add(record);
        }
    }

    pub fn lines(&self, tenant: &str) -> Vec<u8> {
        // In the order of their times, so that of two runs of a batch's line the first counts, as in a bill.
        let mut rows = Vec::from_iter(&self.rows);
        rows.sort_by_key(|(_, sums)| sums.time);
        // Consecutive ids take the least memory when they are totalled.
        let mut number = fastrand::u128(..);
        let mut lines = Vec::new();
        for (key, sums) in rows {
            number = number.wrapping_add(1);
            let id = key.id.is_none().then(|| format!("{number:032x}"));
            let line = SummaryLine { v: VERSION, id, tenant, key, sums };
            serde_json::to_writer(&mut lines, &line).expect("a line has only plain fields");
            lines.push(b'\n');
        }
        lines
    }
}

impl RowSums {
    fn add(&mut self, record: &Billable) {
        let Count(input_tokens) = record.input_tokens;
        self.time = record.time;
        self.count += u64::from(record.requests());
        self.input_tokens = self.input_tokens.saturating_add(input_tokens);
        self.output_tokens = self.output_tokens.saturating_add(record.output_tokens.0);
        self.audio_seconds = self.audio_seconds.saturating_add(record.audio_seconds.unwrap_or_default().0);
        if let Some(Count(tokens)) = record.cached_tokens {
            self.cached_tokens = Some(self.cached_tokens.unwrap_or(0).saturating_add(tokens.min(input_tokens)));
        }
    }
}

pub fn text_of(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}
