//! A record as a line of the journal.

use std::net::IpAddr;
use std::time::Duration;

use scheduler::router::Reason;
use serde::Serialize;
use shard::reporting::record::{AttemptRecord, Part, Record};

use crate::millis;

/// The `v` of every line. It changes only if a field changes its meaning.
pub const VERSION: u32 = 1;
pub const LINE_START: &[u8] = br#"{"v":"#;
/// Readers take a longer line for damage. A record is about 900 bytes.
pub const MAX_LINE_BYTES: usize = 1 << 20;
/// Keeps a line within its limit, whatever a client puts in the strings that it chooses.
const MAX_CLIENT_TEXT_BYTES: usize = 1024;

#[derive(Serialize)]
struct Line<'a> {
    v: u32,
    id: Hex,
    request_id: &'a str,
    time: &'a str,
    gateway: &'a str,
    tenant: Option<&'a str>,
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
    audio_seconds: Option<u32>,
    estimated: bool,
    attempts: u32,
    queue_ms: f64,
    ttft_ms: Option<f64>,
    duration_ms: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    count: Option<u32>,
    client: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    agent: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    trace_id: Option<Hex>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tier: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    refused_by: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    asked: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prefill_replica: Option<&'a str>,
    body_bytes: usize,
    prompt_tokens: Option<u64>,
    received_ms: f64,
    prepared_ms: Option<f64>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    moves: Vec<Move<'a>>,
    tries: Vec<Try<'a>>,
}

#[derive(Serialize)]
struct Move<'a> {
    pool: &'a str,
    cause: &'a str,
}

#[derive(Serialize)]
struct Try<'a> {
    replica: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    part: Option<Part>,
    reason: Reason,
    forecast: Forecast,
    start_ms: f64,
    headers_ms: Option<f64>,
    first_token_ms: Option<f64>,
    duration_ms: f64,
    status: Option<u16>,
    end: &'a str,
}

#[derive(Serialize)]
struct Forecast {
    ttft_ms: u32,
    prefill_ms: u32,
    backlog_ms: u32,
    cached_tokens: u32,
}

pub fn append(record: &Record, gateway: &str, out: &mut Vec<u8>) {
    append_counted(record, 1, gateway, out);
}

/// For a record that stands for `count` requests, which may have had other users.
pub fn append_counted(record: &Record, count: u32, gateway: &str, out: &mut Vec<u8>) {
    let (time, sender) = (jiff::Timestamp::try_from(record.time).unwrap_or_default(), &record.sender);
    let prefill = record.attempt_log.last_chunk().filter(|[_, last]| last.part == Part::Decode).map(|[first, _]| first);
    let line = Line {
        v: VERSION,
        id: Hex(record.id),
        request_id: clip(&record.request_id),
        time: &format!("{time:.3}"),
        gateway,
        tenant: record.tenant.as_deref(),
        key_id: record.key_id.as_deref(),
        route: record.route,
        pool: record.pool.as_deref(),
        model: record.model.as_deref().map(clip),
        adapter: record.model.as_deref().filter(|_| record.is_adapter).map(clip),
        replica: record.attempt_log.last().map(|leg| leg.replica.name.as_str()),
        outcome: record.outcome.name(),
        status: record.status,
        error_code: record.error_code,
        input_tokens: record.usage.input_tokens,
        output_tokens: record.usage.output_tokens,
        cached_tokens: record.usage.cached_tokens,
        audio_seconds: record.usage.audio_seconds,
        estimated: record.estimated,
        attempts: record.attempts,
        queue_ms: millis(record.queue),
        ttft_ms: record.ttft.map(millis),
        duration_ms: millis(record.duration),
        count: (count > 1).then_some(count),
        client: sender.address,
        agent: sender.agent.as_deref(),
        user: sender.user.as_deref().filter(|_| count == 1),
        trace_id: sender.trace.map(|trace| Hex(trace.id)),
        tier: record.tier.as_deref(),
        refused_by: record.refused_by,
        asked: sender.asked.as_deref(),
        prefill_replica: prefill.map(|leg| leg.replica.name.as_str()),
        body_bytes: sender.body_bytes,
        prompt_tokens: record.prompt_tokens,
        received_ms: millis(record.received),
        prepared_ms: record.prepared.map(millis),
        moves: record.moves.iter().map(|(pool, cause)| Move { pool, cause }).collect(),
        tries: record.attempt_log.iter().map(describe).collect(),
    };
    serde_json::to_writer(&mut *out, &line).expect("strings and numbers can be written to memory");
    out.push(b'\n');
}

fn describe(
    AttemptRecord { replica, part, grounds, began, headers, first_token, duration, end, status, .. }: &AttemptRecord,
) -> Try<'_> {
    let [ttft_ms, prefill_ms, backlog_ms] =
        [grounds.ttft, grounds.prefill, grounds.backlog].map(|seconds| (seconds * 1e3).round() as u32);
    let [headers_ms, first_token_ms] = [headers, first_token].map(|time: &Option<Duration>| time.map(millis));
    Try {
        replica: &replica.name,
        part: Some(*part).filter(|part| *part != Part::Whole),
        reason: grounds.reason,
        forecast: Forecast { ttft_ms, prefill_ms, backlog_ms, cached_tokens: grounds.cached_tokens },
        start_ms: millis(*began),
        headers_ms,
        first_token_ms,
        duration_ms: millis(*duration),
        status: *status,
        end: end.name(),
    }
}

/// A variant's name, as JSON has it.
pub fn name_of(variant: impl Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(serde_json::Value::String(name)) => name,
        _ => String::new(),
    }
}

fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_CLIENT_TEXT_BYTES)]
}

struct Hex(u128);

impl Serialize for Hex {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(&format_args!("{:032x}", self.0))
    }
}

#[cfg(test)]
pub mod tests {
    use std::time::SystemTime;

    use scheduler::router::Grounds;
    use shard::api::event::Usage;
    use shard::reporting::record::{AttemptEnd, Outcome, Sender};

    use super::*;

    pub fn record(id: u128) -> Record {
        let ms = Duration::from_millis;
        let leg = AttemptRecord {
            number: 1,
            replica: scheduler::engine::Engine::new("gpu-1:8000".to_owned()),
            part: Part::Whole,
            grounds: Grounds {
                reason: Reason::Cache,
                ttft: 0.1,
                prefill: 0.06,
                backlog: 0.03,
                step: 0.01,
                cached_tokens: 1024,
            },
            queue: ms(0),
            began: ms(2),
            headers: Some(ms(5)),
            first_token: Some(ms(118)),
            duration: ms(8_998),
            end: AttemptEnd::Completed,
            status: Some(200),
        };
        Record {
            id,
            request_id: "req-1".to_owned(),
            time: SystemTime::UNIX_EPOCH + Duration::from_millis(1_795_000_000_050),
            tenant: Some("acme".into()),
            key_id: Some("9f86d081".into()),
            tier: None,
            sender: Sender { address: "192.0.2.1".parse().ok(), body_bytes: 7000, ..Sender::default() },
            route: Some("/v1/chat/completions"),
            pool: Some("small".into()),
            model: Some("m".into()),
            is_adapter: false,
            outcome: Outcome::Completed,
            status: Some(200),
            error_code: None,
            refused_by: None,
            usage: Usage { input_tokens: 1800, output_tokens: 300, ..Usage::default() },
            estimated: false,
            prompt_tokens: Some(1800),
            attempts: 1,
            attempt_log: vec![leg],
            moves: Vec::new(),
            received: ms(1),
            prepared: Some(ms(2)),
            queue: Duration::ZERO,
            ttft: Some(Duration::from_micros(120_345)),
            duration: Duration::from_secs(9),
        }
    }

    #[test]
    fn a_line_has_the_promised_fields() {
        let mut line = Vec::new();
        append(&record(255), "gw", &mut line);
        let expected = concat!(
            r#"{"v":1,"id":"000000000000000000000000000000ff","request_id":"req-1","time":"2026-11-18T11:06:40.050Z","#,
            r#""gateway":"gw","tenant":"acme","key_id":"9f86d081","route":"/v1/chat/completions","pool":"small","#,
            r#""model":"m","adapter":null,"replica":"gpu-1:8000","outcome":"completed","status":200,"error_code":null,"#,
            r#""input_tokens":1800,"output_tokens":300,"cached_tokens":null,"audio_seconds":null,"estimated":false,"attempts":1,"#,
            r#""queue_ms":0.0,"ttft_ms":120.345,"duration_ms":9000.0,"client":"192.0.2.1","body_bytes":7000,"#,
            r#""prompt_tokens":1800,"received_ms":1.0,"prepared_ms":2.0,"tries":[{"replica":"gpu-1:8000","reason":"cache","#,
            r#""forecast":{"ttft_ms":100,"prefill_ms":60,"backlog_ms":30,"cached_tokens":1024},"start_ms":2.0,"#,
            r#""headers_ms":5.0,"first_token_ms":118.0,"duration_ms":8998.0,"status":200,"end":"completed"}]}"#,
            "\n"
        );
        assert_eq!(String::from_utf8(line).unwrap(), expected);
    }

    #[test]
    fn a_client_cannot_make_a_line_too_long_to_read() {
        let (text, mut line) = ("\0\u{20ac}".repeat(MAX_LINE_BYTES), Vec::new());
        append(&Record { model: Some(text.as_str().into()), request_id: text, ..record(1) }, "gw", &mut line);
        assert!(line.len() < MAX_LINE_BYTES);
    }
}
