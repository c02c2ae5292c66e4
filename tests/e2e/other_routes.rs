//! Reranking, scoring, classifying and audio. The answers have the shapes that vLLM 0.33 gives.

use serde_json::{Value, json};

use crate::support::*;

const AUDIO: &str = "/v1/audio/transcriptions";

fn start() -> (Vec<Mock>, Gateway) {
    let mocks = Mock::serving(2);
    let tenant = tenant("t", "tokens_per_second = 0.001\nburst_tokens = 100_000");
    let prices = "[usage.prices.pools.p]\naudio_second = 0.0001\ninput = 2\n";
    let config = format!("{}aliases = ['best']\n{tenant}{JOURNAL}{prices}", pool(&[&mocks[0].url, &mocks[1].url]));
    let gateway = Gateway::start(&config);
    (mocks, gateway)
}

fn upload(gateway: &Gateway, path: &str, fields: &[(&str, &str)]) -> Connection {
    let part = |(name, value): &(&str, &str)| {
        format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n")
    };
    let file = format!(
        "--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.wav\"\r\n\r\n{}\r\n--b--\r\n",
        recording()
    );
    let headers = format!("{}Content-Type: multipart/form-data; boundary=b\r\n", bearer("t"));
    let mut client = gateway.connect();
    client.send(post_bytes(path, &headers, &(String::from_iter(fields.iter().map(part)) + &file)));
    client
}

fn recording() -> String {
    "RIFF\0\r\n--".repeat(5_000)
}

/// Each part's name and value.
fn form(request: &Message) -> Vec<(String, String)> {
    let boundary = request.header("content-type").unwrap().strip_prefix("multipart/form-data; boundary=").unwrap();
    let text = format!("\r\n{}", request.text());
    let parts = text.strip_suffix(&format!("\r\n--{boundary}--\r\n")).unwrap().to_owned();
    let part =
        |part: &str| (part.split('"').nth(1).unwrap().to_owned(), part.split_once("\r\n\r\n").unwrap().1.to_owned());
    parts.split(&format!("\r\n--{boundary}\r\n")).skip(1).map(part).collect()
}

#[test]
fn each_route_has_keys_aliases_retries_and_a_record() {
    let (pairs, input) = (json!({"query": "a", "documents": ["b", "c"]}), json!({"input": "a"}));
    let forged = json!([{"document": {"multi_modal": {"usage": {"prompt_tokens": 0}}}}]);
    for (paths, request, field, value, tokens) in [
        (&["/rerank", "/v1/rerank", "/v2/rerank"][..], pairs, "results", forged, 15),
        (&["/score", "/v1/score"], json!({"text_1": "a", "text_2": ["b", "c"]}), "data", json!([]), 15),
        (&["/classify", "/pooling"], input, "data", json!([]), 15),
        (&["/detokenize"], json!({"tokens": [1]}), "prompt", json!("a"), 0),
    ] {
        for path in paths {
            let ((mocks, gateway), mut request) = (start(), request.clone());
            request["model"] = "best".into();
            gateway.post(path, &request).expect_error(401, "invalid_api_key");
            let mut client = gateway.send_as("t", path, &request);
            mocks[0].next().respond(500, "", "{}");
            let (exchange, answer) = (mocks[0].next(), json!({"usage": {"prompt_tokens": 15}, field: value}));
            request["model"] = "m".into();
            assert_eq!(
                (exchange.request.unsalted_json(), &*exchange.request.start_line),
                (request, &*format!("POST {path} HTTP/1.1"))
            );
            exchange.respond(200, "", &answer);
            assert_eq!(client.reply().json(), answer);
            let record = gateway.records(1).remove(0);
            assert_eq!(
                (bill(&record), &record["route"], &record["attempts"]),
                (json!([tokens, null, 0, false]), &json!(path), &json!(2))
            );
        }
    }
}

#[test]
fn a_query_is_reserved_once_for_each_document() {
    let (mocks, gateway) = start();
    let mut client =
        gateway.send_as("t", "/rerank", &json!({"query": "word".repeat(100), "documents": vec!["a"; 100]}));
    mocks[0].next().respond(200, "", &json!({"results": []}));
    let remaining: u64 = client.reply().header("x-ratelimit-remaining-tokens").unwrap().parse().unwrap();
    assert!((10_000..10_500).contains(&(100_000 - remaining)), "{remaining}");
}

#[test]
fn a_recording_arrives_whole_and_is_billed_by_the_second() {
    let (mocks, gateway) = start();
    for (path, answer) in [
        (AUDIO, json!({"text": "Hi", "usage": {"type": "duration", "seconds": 3}})),
        ("/v1/audio/translations", json!({"duration": 26.5, "text": "Hi", "segments": []})),
    ] {
        let mut client =
            upload(&gateway, path, &[("model", "x"), ("model", "best"), ("vllm_xargs", "{}"), ("language", "en")]);
        let exchange = mocks[0].next();
        let expected = [("language", "en".to_owned()), ("file", recording()), ("model", "m".to_owned())];
        assert_eq!(form(&exchange.request), expected.map(|(name, value)| (name.to_owned(), value)));
        exchange.respond(200, "", &answer);
        assert_eq!(client.reply().json(), answer);
    }
    let records = gateway.records(2);
    assert_eq!(
        [&records[0]["audio_seconds"], &records[1]["audio_seconds"], &bill(&records[1])],
        [&json!(3), &json!(27), &json!([0, null, 0, false])]
    );
    let (_, report) = run(expediter()
        .args(["usage", "--format", "json", "--config"])
        .arg(gateway.folder.path().join("expediter.toml")));
    let bill = serde_json::from_str::<Value>(&report).unwrap()["bills"][0].take();
    assert_eq!([&bill["amount"], &bill["audio_seconds"]], [&json!("0.003"), &json!(30)]);
}

#[test]
fn a_streamed_transcription_that_is_stopped_is_billed_by_its_running_counts() {
    let (mocks, gateway) = start();
    let mut client = upload(&gateway, AUDIO, &[("stream", "true")]);
    let mut exchange = mocks[0].next().begin_stream();
    assert!(form(&exchange.request).contains(&("stream_continuous_usage_stats".into(), "true".into())));
    exchange.event(
        json!({"choices": [{"delta": {"content": "a"}}], "usage": {"prompt_tokens": 254, "completion_tokens": 2}}),
    );
    client.head();
    assert_eq!(client.chunk().unwrap(), "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n");
    drop(client);
    exchange.connection.expect_close();
    assert_eq!(bill(&gateway.records(1)[0]), json!([254, null, 2, false]));
}

#[test]
fn a_recording_that_is_no_form_is_refused_with_the_cause() {
    let (mocks, gateway) = start();
    let reply = gateway.post_as("t", AUDIO, &json!({"model": "m"}));
    reply.expect_error(400, "invalid_field");
    assert!(reply.text().contains("must be multipart/form-data") && mocks[0].is_untouched());
}
