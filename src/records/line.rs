//! A record as a line of the journal. The one type is written, searched, served by the admin port and told as a story.

use std::borrow::Cow;
use std::net::IpAddr;

use serde::{Deserialize, Deserializer, Serialize, de};
use serde_json::value::RawValue;
use serde_json::{Map, Value};
use shard::reporting::record::{AttemptRecord, Part, Record};

use crate::millis;

/// The `v` of every line. It changes only if a field changes its meaning.
pub const VERSION: u32 = 1;
pub const LINE_START: &[u8] = br#"{"v":"#;
/// Readers take a longer line for damage. A record is about 900 bytes.
pub const MAX_LINE_BYTES: usize = 1 << 20;
/// Keeps a line within its limit, whatever a client puts in the strings that it chooses.
const MAX_CLIENT_TEXT_BYTES: usize = 1024;

/// The fields are written in this order. A line that is read may be of another release, so any field may be
/// missing, and names are kept as text.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Line<'a> {
    pub v: Count,
    pub id: Cow<'a, str>,
    pub request_id: Cow<'a, str>,
    pub time: Cow<'a, str>,
    pub gateway: Cow<'a, str>,
    pub tenant: Option<Cow<'a, str>>,
    pub key_id: Option<Cow<'a, str>>,
    pub route: Option<Cow<'a, str>>,
    pub pool: Option<Cow<'a, str>>,
    pub model: Option<Cow<'a, str>>,
    pub adapter: Option<Cow<'a, str>>,
    pub replica: Option<Cow<'a, str>>,
    pub outcome: Cow<'a, str>,
    pub status: Option<Count>,
    pub error_code: Option<Cow<'a, str>>,
    pub input_tokens: Count,
    pub output_tokens: Count,
    pub cached_tokens: Option<Count>,
    pub audio_seconds: Option<Count>,
    pub estimated: bool,
    pub attempts: Count,
    pub queue_ms: f64,
    pub ttft_ms: Option<f64>,
    pub duration_ms: f64,
    /// The requests that the line stands for, if not one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub count: Option<Count>,
    pub client: Option<IpAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tier: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused_by: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub asked: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prefill_replica: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub body_bytes: Option<Count>,
    pub prompt_tokens: Option<Count>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_estimate: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backlog_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received_ms: Option<f64>,
    pub prepared_ms: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub moves: Option<Vec<LineMove<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tries: Option<Vec<LineAttempt<'a>>>,
    /// What a later release has added is passed on.
    #[serde(flatten)]
    pub unknown: Map<String, Value>,
    /// In what the admin port and `explain` give, and never in a journal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub story: Option<Vec<String>>,
    /// Likewise: where and when other requests held this one up.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_up: Option<HeldUp>,
}

/// A moment in a pool, which is all that is needed to find who filled it.
#[derive(Clone, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct HeldUp {
    pub pool: String,
    pub at: jiff::Timestamp,
    /// The id of the request that was held up, which is no part of the crowd.
    pub except: Option<String>,
}

/// A pool that the request left.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LineMove<'a> {
    pub pool: Cow<'a, str>,
    pub cause: Cow<'a, str>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LineAttempt<'a> {
    pub replica: Cow<'a, str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part: Option<Part>,
    pub reason: Cow<'a, str>,
    pub forecast: LineForecast,
    /// Whether it waited for sessions to make room.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub held: bool,
    /// Of a session's history, with the time for which that had lain idle.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lost_tokens: Option<Count>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idle_ms: Option<Count>,
    pub start_ms: f64,
    pub headers_ms: Option<f64>,
    pub first_token_ms: Option<f64>,
    pub duration_ms: f64,
    pub status: Option<Count>,
    pub end: Cow<'a, str>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct LineForecast {
    pub ttft_ms: Count,
    pub prefill_ms: Count,
    pub backlog_ms: Count,
    pub cached_tokens: Count,
}

/// A whole number. Back from a data frame or a warehouse, it may be written `600.0` or `"600"`.
#[derive(Clone, Copy, Default, Serialize)]
pub struct Count(pub u64);

impl<'de> Deserialize<'de> for Count {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = <&RawValue>::deserialize(deserializer)?.get();
        let count = text.trim_matches('"').trim_end_matches(".0").parse();
        count.map(Self).map_err(|_| de::Error::custom(format_args!("`{text:.40}` is not a whole number")))
    }
}

pub fn append(record: &Record, gateway: &str, out: &mut Vec<u8>) {
    Line::new(record, gateway).write(out);
}

/// For a record that stands for `count` requests.
pub fn append_counted(record: &Record, count: u32, gateway: &str, out: &mut Vec<u8>) {
    let mut line = Line::new(record, gateway);
    if count > 1 {
        line.count = Some(Count(count.into()));
        // The other requests may have had other users.
        line.user = None;
    }
    line.write(out);
}

impl<'a> Line<'a> {
    pub fn new(record: &'a Record, gateway: &'a str) -> Self {
        let sender = &record.sender;
        let time = jiff::Timestamp::try_from(record.time).unwrap_or_default();
        let model = record.model.as_deref().map(clip);
        let adapter = if record.is_adapter { model } else { None };
        let prefill_replica = match &record.attempt_log[..] {
            [.., prefill, last] if last.part == Part::Decode => Some(prefill.replica.name.as_str()),
            _ => None,
        };
        let mut moves = Vec::new();
        for (pool, cause) in &record.moves {
            moves.push(LineMove { pool: Cow::Borrowed(pool), cause: Cow::Borrowed(cause) });
        }
        Self {
            v: Count(VERSION.into()),
            id: hex(record.id),
            request_id: clip(&record.request_id).into(),
            time: format!("{time:.3}").into(),
            gateway: gateway.into(),
            tenant: record.tenant.as_deref().map(Cow::from),
            key_id: record.key_id.as_deref().map(Cow::from),
            route: record.route.map(Cow::from),
            pool: record.pool.as_deref().map(Cow::from),
            model: model.map(Cow::from),
            adapter: adapter.map(Cow::from),
            replica: record.attempt_log.last().map(|attempt| attempt.replica.name.as_str().into()),
            outcome: record.outcome.name().into(),
            status: record.status.map(|status| Count(status.into())),
            error_code: record.error_code.map(Cow::from),
            input_tokens: Count(record.usage.input_tokens),
            output_tokens: Count(record.usage.output_tokens),
            cached_tokens: record.usage.cached_tokens.map(Count),
            audio_seconds: record.usage.audio_seconds.map(|seconds| Count(seconds.into())),
            estimated: record.estimated,
            attempts: Count(record.attempts.into()),
            queue_ms: millis(record.queue),
            ttft_ms: record.ttft.map(millis),
            duration_ms: millis(record.duration),
            count: None,
            client: sender.address,
            agent: sender.agent.as_deref().map(Cow::from),
            user: sender.user.as_deref().map(Cow::from),
            trace_id: sender.trace.map(|trace| hex(trace.id)),
            tier: record.tier.as_deref().map(Cow::from),
            refused_by: record.refused_by.map(Cow::from),
            asked: sender.asked.as_deref().map(Cow::from),
            prefill_replica: prefill_replica.map(Cow::from),
            body_bytes: Some(Count(sender.body_bytes as u64)),
            prompt_tokens: record.prompt_tokens.map(Count),
            prompt_estimate: record.prompt_estimate.map(Cow::from),
            backlog_ms: (!record.backlog.is_zero()).then(|| millis(record.backlog)),
            received_ms: Some(millis(record.received)),
            prepared_ms: record.prepared.map(millis),
            moves: if moves.is_empty() { None } else { Some(moves) },
            tries: Some(record.attempt_log.iter().map(LineAttempt::new).collect()),
            unknown: Map::new(),
            story: None,
            held_up: None,
        }
    }

    fn write(&self, out: &mut Vec<u8>) {
        serde_json::to_writer(&mut *out, self).expect("strings and numbers can be written to memory");
        out.push(b'\n');
    }
}

impl<'a> LineAttempt<'a> {
    fn new(attempt: &'a AttemptRecord) -> Self {
        let grounds = &attempt.grounds;
        let has_lost = grounds.lost_tokens > 0;
        Self {
            held: grounds.was_held,
            lost_tokens: has_lost.then_some(Count(grounds.lost_tokens.into())),
            idle_ms: has_lost.then_some(Count((grounds.idle * 1e3) as u64)),
            replica: attempt.replica.name.as_str().into(),
            part: if attempt.part == Part::Whole { None } else { Some(attempt.part) },
            reason: name_of(grounds.reason).into(),
            forecast: LineForecast {
                ttft_ms: whole_millis(grounds.ttft),
                prefill_ms: whole_millis(grounds.prefill),
                backlog_ms: whole_millis(grounds.backlog),
                cached_tokens: Count(grounds.cached_tokens.into()),
            },
            start_ms: millis(attempt.began),
            headers_ms: attempt.headers.map(millis),
            first_token_ms: attempt.first_token.map(millis),
            duration_ms: millis(attempt.duration),
            status: attempt.status.map(|status| Count(status.into())),
            end: attempt.end.name().into(),
        }
    }
}

fn whole_millis(seconds: f32) -> Count {
    let millis = (seconds * 1e3).round() as u32;
    Count(millis.into())
}

fn hex(id: u128) -> Cow<'static, str> {
    format!("{id:032x}").into()
}

/// A variant's name, as JSON has it.
pub fn name_of(variant: impl Serialize) -> String {
    match serde_json::to_value(variant) {
        Ok(Value::String(name)) => name,
        _ => String::new(),
    }
}

fn clip(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_CLIENT_TEXT_BYTES)]
}

#[cfg(test)]
pub mod tests {
    use std::time::{Duration, SystemTime};

    use scheduler::router::{Grounds, Reason};
    use shard::api::event::Usage;
    use shard::reporting::record::{AttemptEnd, Outcome, Sender};

    use super::*;

    pub fn record(id: u128) -> Record {
        let ms = Duration::from_millis;
        let attempt = AttemptRecord {
            number: 1,
            replica: scheduler::engine::Engine::new("gpu-1:8000".to_owned()),
            part: Part::Whole,
            grounds: Grounds {
                reason: Reason::Cache,
                was_held: false,
                lost_tokens: 0,
                idle: 0.0,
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
            prompt_estimate: None,
            attempts: 1,
            attempt_log: vec![attempt],
            moves: Vec::new(),
            backlog: ms(0),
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
        let text = "\0\u{20ac}".repeat(MAX_LINE_BYTES);
        let mut line = Vec::new();
        append(&Record { model: Some(text.as_str().into()), request_id: text, ..record(1) }, "gw", &mut line);
        assert!(line.len() < MAX_LINE_BYTES);
    }

    #[test]
    fn every_released_line_is_read_whole() {
        let releases = std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/released")).unwrap();
        for release in releases.map(|entry| entry.unwrap().path()).filter(|folder| !folder.ends_with("batches-1")) {
            let journal = std::fs::read_to_string(release.join("journal.jsonl")).unwrap();
            for text in journal.lines() {
                let line: Line = serde_json::from_str(text).unwrap();
                assert!(line.unknown.is_empty(), "{text}");
                let written = serde_json::to_value(&line).unwrap();
                for (field, value) in serde_json::from_str::<Map<String, Value>>(text).unwrap() {
                    assert_eq!(written[&field], value, "{field} in {text}");
                }
            }
        }
    }

    #[test]
    fn a_line_of_a_later_release_or_from_a_data_frame_is_read() {
        let text = r#"{"v":1,"status":200.0,"moves":null,"tries":[{"reason":"new"}],"region":"eu"}"#;
        let line: Line = serde_json::from_str(text).unwrap();
        let written = serde_json::to_value(&line).unwrap();
        assert_eq!(written["status"], 200);
        assert_eq!(written["tries"][0]["reason"], "new");
        assert_eq!(written["region"], "eu");
    }
}
