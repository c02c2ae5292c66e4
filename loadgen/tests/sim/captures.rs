//! Sends requests that were captured from vLLM, and compares our replies with its own in status,
//! framing, order of events and shape of JSON. Words and counts are the model's, and may differ.

use std::path::Path;
use std::time::Duration;

use expediter_loadgen::sim::{Fleet, Settings};
use serde_json::{Value, json};

use crate::client::{Client, Response, settings, start};

/// Fields whose values must match, and not only their types.
const EXACT_FIELDS: [&str; 9] =
    ["object", "model", "role", "index", "type", "param", "code", "detail", "max_model_len"];

const PLAIN: &str = "
    chat chat-both-limits chat-coerced-types chat-duplicate-keys chat-n2 chat-no-model chat-priority-fcfs
    chat-stream chat-stream-continuous-usage chat-stream-n2 chat-stream-usage
    completion completion-best-of completion-default-max-tokens completion-list completion-list-n2-stream
    completion-max-completion-tokens completion-null-max-tokens completion-stream completion-stream-usage
    completion-token-ids health kv-event-sources models tokenize-chat tokenize-text version";

const ERRORS: &str = "
    error-bad-json error-bad-temperature error-bad-type error-content-type error-context-too-long-stream
    error-continue-final-alone error-empty-messages error-empty-prompt error-in-stream-dp-rank
    error-in-stream-logit-bias error-in-stream-token-id error-logit-bias error-max-tokens-above-context
    error-max-tokens-zero error-method error-missing-messages error-n2-greedy error-no-route error-request-template
    error-stream-options-without-stream error-unknown-model";

pub fn capture(file: &str) -> Vec<u8> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/captures").join(file);
    std::fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The server on which captures without a key were made.
fn default_server() -> Settings {
    Settings { block_size: 32, max_model_len: Some(4096), vocab_size: 49_152, no_cached_tokens: true, ..settings() }
}

/// The server on which captures with a key were made.
pub fn keyed_server() -> Settings {
    Settings {
        api_key: Some("test-key".into()),
        kv_tokens: Some(45 * 32),
        max_model_len: Some(1024),
        max_loras: 1,
        max_queued: 4,
        kv_events: Some(0),
        no_cached_tokens: false,
        ..default_server()
    }
}

/// Replays each named capture, and returns the last pair of replies: ours, then vLLM's.
pub fn replay(fleet: &Fleet, names: &str) -> (Response, Response) {
    let mut client = Client::new(fleet);
    let replies = names.split_whitespace().map(|name| {
        client.send(&capture(&format!("{name}.request")));
        let ours = Response::read(&mut client.0);
        let real = Response::read(&mut capture(&format!("{name}.response")).as_slice());
        assert_eq!(ours.status, real.status, "{name}: {}", ours.text());
        for header in ["content-type", "transfer-encoding", "allow"] {
            assert_eq!(ours.header(header), real.header(header), "{name}: {header}");
        }
        assert_eq!(body_shape(&ours), body_shape(&real), "{name}");
        (ours, real)
    });
    replies.reduce(|_, last| last).unwrap()
}

fn body_shape(response: &Response) -> Value {
    match response.header("content-type") {
        Some("application/json") => shape(response.json()),
        Some("text/event-stream; charset=utf-8") if response.text().starts_with("event: ") => {
            let named = |chunk: &String| {
                let (name, data) = chunk.split_once("\ndata: ").unwrap();
                json!([name, shape(serde_json::from_str(data).unwrap())])
            };
            let mut events: Vec<_> = response.chunks.iter().map(named).collect();
            events.dedup();
            events.into()
        }
        Some("text/event-stream; charset=utf-8") => {
            // Choices interleave by chance, and the model decides how many tokens each has.
            let mut events: Vec<_> = response.events().into_iter().map(shape).collect();
            let last = events.pop();
            events.sort_by_key(|event| event["choices"][0]["index"].as_u64());
            events.dedup();
            events.into_iter().chain(last).collect()
        }
        _ => response.text().into(),
    }
}

fn shape(value: Value) -> Value {
    match value {
        Value::Object(mut fields) => {
            // A call's arguments are the model's words.
            fields.entry("input").and_modify(|input| *input = input.is_object().into());
            let exact = |name: &str| EXACT_FIELDS.contains(&name);
            fields
                .into_iter()
                .map(|(name, value)| if exact(&name) { (name, value) } else { (name, shape(value)) })
                .collect()
        }
        Value::Array(items) => {
            let mut shapes: Vec<_> = items.into_iter().map(shape).collect();
            shapes.dedup();
            shapes.into()
        }
        Value::String(_) => "a string".into(),
        Value::Number(_) => "a number".into(),
        Value::Bool(_) | Value::Null => value,
    }
}

#[test]
fn the_engine_answers_as_vllm_does() {
    let fleet = start(default_server());
    replay(&fleet, PLAIN);
    replay(&fleet, ERRORS);
}

#[test]
fn a_fixed_pace_answers_as_vllm_does() {
    let fleet = start(Settings { fixed_pace: Some(Duration::ZERO), ..default_server() });
    replay(&fleet, PLAIN);
    replay(&fleet, ERRORS);
}

#[test]
fn the_other_apis_and_tool_calls_answer_as_vllm_does() {
    let fleet = start(Settings { no_cached_tokens: false, ..default_server() });
    for api in ["responses", "messages"] {
        replay(
            &fleet,
            &["", "-stream", "-tool", "-tool-stream", "-unknown-model"].map(|kind| format!("{api}{kind} ")).concat(),
        );
    }
    replay(&fleet, "chat-tool chat-tool-stream messages-count-tokens messages-no-limit responses-previous");
    replay(&start(Settings { model: "mini".into(), ..default_server() }), "embeddings embeddings-base64");
}

#[test]
fn output_limits_are_read_as_vllm_reads_them() {
    let fleet = start(default_server());
    for name in [
        "chat-both-limits",
        "chat-duplicate-keys",
        "completion-default-max-tokens",
        "completion-max-completion-tokens",
        "completion-null-max-tokens",
        "completion-list",
    ] {
        let (ours, real) = replay(&fleet, name);
        assert_eq!(ours.json()["usage"]["completion_tokens"], real.json()["usage"]["completion_tokens"], "{name}");
    }
}

#[test]
fn cache_hits_on_token_ids_equal_vllms() {
    let fleet = start(keyed_server());
    for name in ["kv-first", "kv-repeat", "kv-exact-two-blocks", "kv-extend", "kv-salt"] {
        let (ours, real) = replay(&fleet, name);
        assert_eq!(ours.json()["usage"], real.json()["usage"], "{name}");
    }
}

#[test]
fn a_server_with_its_options_on_answers_as_vllm_does() {
    let fleet = start(Settings { check_lora_paths: true, ..keyed_server() });
    replay(&fleet, "error-unauthorized kv-event-sources-on lora-load-missing");
    replay(&fleet, "cached-with-flag-2 cached-with-flag-stream cached-with-flag-completion-list");
    let (ours, real) = replay(&fleet, "chat-request-id-echo");
    assert_eq!(ours.events()[0]["id"], real.events()[0]["id"]);
}

#[test]
fn adapters_load_and_unload_as_in_vllm() {
    let fleet = start(keyed_server());
    replay(&fleet, "lora-load lora-load-duplicate lora-load-second lora-models lora-completion");
    replay(&fleet, "lora-unload lora-unload-unknown lora-after-unload");
}

#[test]
fn a_full_queue_is_refused_as_in_vllm() {
    let fixed_pace = Some(Duration::ZERO);
    let ttft = Duration::from_secs(3600);
    let fleet = start(Settings { fixed_pace, ttft, kv_events: None, ..keyed_server() });
    let _waiting = [(); 4].map(|()| {
        let mut client = Client::new(&fleet);
        client.send(&capture("error-queue-full.request"));
        assert_eq!(Response::read_head(&mut client.0).status, 200, "the head comes before the first token");
        client
    });
    replay(&fleet, "error-queue-full");
}

#[test]
fn every_vllm_metric_and_label_that_we_report_is_a_real_one() {
    let real = Response::read(&mut capture("lora-metrics-busy.response").as_slice());
    let ours = Client::new(&start(keyed_server())).get("/metrics");
    assert_eq!(ours.header("content-type"), real.header("content-type"));
    // That replica had no connector. These lines are from vLLM 0.33 with NixlConnector.
    let nixl = r#"vllm:nixl_num_kv_expired_reqs_total{engine="0",model_name="smol"} 0.0
vllm:nixl_num_failed_transfers_total{engine="0",model_name="smol"} 0.0"#;
    let real = format!("{}{nixl}", real.text());
    let ours = ours.text();
    for line in ours.lines().filter(|line| line.starts_with("vllm:")) {
        let (name, labels) = line.rsplit_once('}').unwrap().0.split_once('{').unwrap();
        let matches =
            |real: &str| real.starts_with(&format!("{name}{{")) && labels.split(',').all(|label| real.contains(label));
        assert!(real.lines().any(matches), "{line}");
    }
    assert!(ours.contains("vllm:cache_config_info{") && ours.contains("\nprocess_start_time_seconds 1"));
}
