//! Reranking, scoring, classifying and audio. The answers have the shapes that vLLM 0.33 gives.

use serde_json::{Value, json};

use crate::support::*;

const AUDIO: &str = "/v1/audio/transcriptions";

fn start() -> (Vec<Mock>, Gateway) {
    start_priced("audio_second = 0.0001\ninput = 2")
}

fn start_priced(price: &str) -> (Vec<Mock>, Gateway) {
    let mocks = Mock::serving(2);
    let tenant = tenant("t", "tokens_per_second = 0.001\nburst_tokens = 100_000");
    let prices = format!("[usage.prices.pools.p]\n{price}\n");
    let config = format!("{}aliases = ['best']\n{tenant}{JOURNAL}{prices}", pool(&[&mocks[0].url, &mocks[1].url]));
    let gateway = Gateway::start(&config);
    (mocks, gateway)
}

fn upload(gateway: &Gateway, path: &str, fields: &[(&str, &str)]) -> Connection {
    upload_file(gateway, path, fields, recording().as_bytes())
}

fn upload_file(gateway: &Gateway, path: &str, fields: &[(&str, &str)], file: &[u8]) -> Connection {
    let mut body = Vec::new();
    for (name, value) in fields {
        body.extend(format!("--b\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{value}\r\n").bytes());
    }
    body.extend(b"--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a.wav\"\r\n\r\n");
    body.extend(file);
    body.extend(b"\r\n--b--\r\n");
    let headers = format!("{}Content-Type: multipart/form-data; boundary=b\r\n", bearer("t"));
    let mut client = gateway.connect();
    client.send(format!("POST {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {}\r\n\r\n", body.len()));
    client.send(body);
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
fn a_stream_is_billed_for_at_least_the_seconds_that_its_engine_heard() {
    let (mocks, gateway) = start();
    let mut client = upload(&gateway, AUDIO, &[("stream", "true")]);
    let mut exchange = mocks[0].next().begin_stream();
    assert!(form(&exchange.request).contains(&("stream_continuous_usage_stats".into(), "true".into())));
    exchange.event(
        json!({"choices": [{"delta": {"content": "a"}}], "usage": {"prompt_tokens": 6_004, "completion_tokens": 2}}),
    );
    client.head();
    assert_eq!(client.chunk().unwrap(), "data: {\"choices\":[{\"delta\":{\"content\":\"a\"}}]}\n\n");
    drop(client);
    exchange.connection.expect_close();
    let record = gateway.records(1).remove(0);
    assert_eq!((bill(&record), &record["audio_seconds"]), (json!([0, null, 0, true]), &json!(60)));
}

#[test]
fn a_recording_costs_the_same_in_each_form_whichever_price_its_pool_has() {
    let file = include_bytes!("../recordings/silence.ogg");
    for price in ["audio_second = 0.01", "input = 100"] {
        let (mocks, gateway) = start_priced(price);
        let spend = |mut client: Connection| {
            assert_eq!(client.reply().status(), 200);
            gateway.get_as("t", "/v1/usage").json()["spend"].take()
        };
        let client = upload_file(&gateway, AUDIO, &[], file);
        mocks[0].next().respond(200, "", &json!({"text": "Hi", "usage": {"type": "duration", "seconds": 5}}));
        assert_eq!(spend(client), "0.05");

        let client = upload_file(&gateway, "/v1/audio/translations", &[], file);
        mocks[0].next().respond(200, "", &json!({"text": "Hi"}));
        assert_eq!(spend(client), "0.10");

        let client = upload_file(&gateway, AUDIO, &[("stream", "true")], file);
        let mut exchange = mocks[0].next().begin_stream();
        exchange.event(Exchange::token("Hi"));
        exchange.end_stream(454, 1);
        assert_eq!(spend(client), "0.15");
    }
}

#[test]
fn a_recording_that_is_no_form_is_refused_with_the_cause() {
    let (mocks, gateway) = start();
    let reply = gateway.post_as("t", AUDIO, &json!({"model": "m"}));
    reply.expect_error(400, "invalid_field");
    assert!(reply.text().contains("must be multipart/form-data") && mocks[0].is_untouched());
}
