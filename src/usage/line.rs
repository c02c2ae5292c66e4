//! A record as a line of the journal.

use std::time::Duration;

use serde::Serialize;
use shard::usage::Record;

/// The `v` of every line. It changes only if a field changes its meaning.
pub const VERSION: u32 = 1;

#[derive(Serialize)]
struct Line<'a> {
    v: u32,
    #[serde(serialize_with = "hex")]
    id: u128,
    request_id: &'a str,
    time: &'a str,
    gateway: &'a str,
    tenant: &'a str,
    key_id: Option<&'a str>,
    route: Option<&'a str>,
    pool: Option<&'a str>,
    model: Option<&'a str>,
    adapter: Option<&'a str>,
    replica: Option<&'a str>,
    outcome: &'a str,
    status: Option<u16>,
    error_code: Option<&'a str>,
    input_tokens: u64,
    output_tokens: u64,
    cached_tokens: Option<u64>,
    estimated: bool,
    attempts: u32,
    queue_ms: f64,
    ttft_ms: Option<f64>,
    duration_ms: f64,
}

pub fn append(record: &Record, gateway: &str, out: &mut Vec<u8>) {
    let time = jiff::Timestamp::try_from(record.time).unwrap_or_default();
    let line = Line {
        v: VERSION,
        id: record.id,
        request_id: &record.request_id,
        time: &format!("{time:.3}"),
        gateway,
        tenant: &record.tenant,
        key_id: record.key_id.as_deref(),
        route: record.route,
        pool: record.pool.as_deref(),
        model: record.model.as_deref(),
        adapter: record.adapter.as_deref(),
        replica: record.replica.as_ref().map(|replica| replica.name.as_str()),
        outcome: record.outcome.name(),
        status: record.status,
        error_code: record.error_code,
        input_tokens: record.input_tokens,
        output_tokens: record.output_tokens,
        cached_tokens: record.cached_tokens,
        estimated: record.estimated,
        attempts: record.attempts,
        queue_ms: millis(record.queue),
        ttft_ms: record.ttft.map(millis),
        duration_ms: millis(record.duration),
    };
    serde_json::to_writer(&mut *out, &line).expect("strings and numbers can be written to memory");
    out.push(b'\n');
}

fn hex<S: serde::Serializer>(id: &u128, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{id:032x}"))
}

fn millis(duration: Duration) -> f64 {
    duration.as_micros() as u64 as f64 / 1000.0
}
