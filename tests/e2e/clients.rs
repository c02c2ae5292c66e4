//! What ordinary clients send, and what they expect back.

use std::io::Write;

use serde_json::{Value, json};

use crate::support::*;

/// The limits of the manual's sample tenant.
const SAMPLE: &str = "tokens_per_second = 20_000\nburst_tokens = 200_000\nmax_in_flight = 64";

fn start(more: &str) -> (Mock, Gateway) {
    let mock = Mock::start();
    mock.set_page("/v1/models", 200, &json!({"data": [{"id": "m", "max_model_len": 131_072}]}).to_string());
    let gateway = Gateway::start(&format!("{}{more}\n{}{JOURNAL}", pool(&[&mock.url]), tenant("t", SAMPLE)));
    (mock, gateway)
}

#[test]
fn a_stream_that_waits_shows_signs_of_life_and_can_still_be_retried() {
    let mocks = Mock::serving(2);
    let limits = "[limits]\nbegin_stream_after = '10ms'\nkeep_alive_interval = '10ms'\n";
    let gateway = Gateway::start(&format!("{}{limits}{JOURNAL}", pool(&[&mocks[0].url, &mocks[1].url])));
    let mut client = gateway.send(CHAT, &chat(json!({"stream": true})));
    let (first, head) = (mocks[0].next(), client.head());
    assert_eq!(
        (head.status(), [(); 2].map(|()| client.chunk().unwrap())),
        (200, [(); 2].map(|()| ": keep-alive\n\n".to_owned()))
    );
    first.respond(500, "", "{}");
    let mut second = mocks[0].next().begin_stream();
    second.event(Exchange::token("a"));
    second.end_stream(7, 1);
    assert_eq!(client.finish(head).events(), [&Exchange::token("a"), "[DONE]"]);

    let mut client = gateway.send(CHAT, &chat(json!({"stream": true})));
    let head = client.head();
    mocks[0].next().respond(400, "", &json!({"error": {"message": "bad regex"}}));
    assert_eq!(client.finish(head).events(), [r#"{"error":{"message":"bad regex"}}"#]);
    let record = gateway.records(2).remove(1);
    assert_eq!(
        [&record["status"], &record["outcome"], &record["ttft_ms"]],
        [&json!(200), &json!("failed"), &Value::Null]
    );

    let mut unstreamed = gateway.send(CHAT, &chat(json!({})));
    mocks[0].next().respond(400, "", "{}");
    assert_eq!(unstreamed.reply().status(), 400);
}

#[test]
fn an_agents_output_limit_is_lowered_to_the_pools_or_refused_with_that_remedy() {
    let say_hi = chat(json!({"max_tokens": 32_000}));
    let refusal = start("token_weight = 8").1.post_as("t", "/v1/messages", &say_hi);
    refusal.expect_error(400, "exceeds_quota");
    assert!(refusal.text().contains("token_weight of 8") && refusal.text().contains("max_output_tokens"));

    let (mock, gateway) = start("token_weight = 8\nmax_output_tokens = 8192");
    for (path, fields, field, sent) in [
        ("/v1/messages", say_hi, "max_tokens", json!(8192)),
        ("/v1/responses", json!({"input": "Hi", "max_output_tokens": 32_000}), "max_output_tokens", json!(8192)),
        (CHAT, chat(json!({"max_completion_tokens": 32_000})), "max_completion_tokens", json!(8192)),
        (CHAT, chat(json!({"max_tokens": 100})), "max_tokens", json!(100)),
        (CHAT, chat(json!({})), "max_tokens", json!(8192)),
        (COMPLETIONS, json!({"prompt": "Hi"}), "max_tokens", Value::Null),
    ] {
        let mut client = gateway.send_as("t", path, &fields);
        let exchange = mock.next();
        assert_eq!(exchange.request.json()[field], sent, "{fields}");
        exchange.respond(400, "", "{}");
        client.reply();
    }
}

#[test]
fn a_batch_of_inputs_takes_one_slot() {
    let (mock, gateway) = start("");
    let mut client = gateway.send_as("t", "/v1/embeddings", &json!({"input": vec!["short"; 100]}));
    mock.next().respond(200, "", &json!({"data": [], "usage": {"prompt_tokens": 300}}));
    let reply = client.reply();
    assert_eq!((reply.status(), reply.header("x-ratelimit-remaining-requests")), (200, Some("63")));
}

#[test]
fn either_good_key_lets_a_client_in() {
    let (_mock, gateway) = start("");
    let status = |headers: &str| {
        gateway.connect().send(format!("GET /v1/models HTTP/1.1\r\nHost: a\r\n{headers}\r\n")).reply().status()
    };
    let both = |bearer, other| status(&format!("Authorization: Bearer {bearer}\r\nx-api-key: {other}\r\n"));
    assert_eq!(
        [both("stale", "t"), both("t", "stale"), both("stale", "old"), status("api-key: t\r\n")],
        [200, 200, 401, 200]
    );
}

#[test]
fn a_websocket_and_an_unlisted_origin_are_told_what_is_wrong() {
    let (_mock, gateway) = start("");
    let upgrade = format!(
        "GET /v1/responses HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n{}\r\n",
        bearer("t")
    );
    gateway.connect().send(upgrade).reply().expect_error(426, "websocket_not_supported");
    let preflight =
        gateway.connect().send("OPTIONS /v1/models HTTP/1.1\r\nHost: a\r\nOrigin: https://app.example\r\n\r\n").reply();
    preflight.expect_error(403, "origin_not_allowed");
    assert!(preflight.text().contains("cors_origins") && preflight.header("access-control-allow-origin").is_none());
}

#[test]
fn a_response_that_breaks_ends_as_failed() {
    let (mock, gateway) = start("");
    let mut client = gateway.send_as("t", "/v1/responses", &json!({"input": "Hi", "stream": true}));
    let mut exchange = mock.next().begin_stream();
    let created = json!({"response": {"id": "resp_1", "created_at": 5, "model": "m", "instructions": "secret"}});
    exchange.chunk(format!(
        "event: response.created\ndata: {created}\n\nevent: response.output_text.delta\ndata: {{\"delta\":\"a\"}}\n\n"
    ));
    let head = client.head();
    drop(exchange);
    let reply = client.finish(head);
    let [error, failed] = [2, 3].map(|at| serde_json::from_str::<Value>(reply.events()[at]).unwrap());
    assert_eq!(
        [&error["type"], &failed["type"], &failed["sequence_number"]],
        [&json!("error"), &json!("response.failed"), &json!(3)]
    );
    let response = &failed["response"];
    assert_eq!(
        [&response["id"], &response["status"], &response["error"]["code"]],
        ["resp_1", "failed", "replica_failed"]
    );
}

#[test]
fn a_compressed_body_is_read_within_max_body() {
    let (mock, gateway) = start("[limits]\nmax_body = '1MiB'");
    let gzip = |bytes: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).and_then(|()| encoder.finish()).unwrap()
    };
    let send = |coding: &str, body: &[u8]| {
        let head = format!(
            "POST {CHAT} HTTP/1.1\r\nHost: a\r\n{}Content-Encoding: {coding}\r\nContent-Length: {}\r\n\r\n",
            bearer("t"),
            body.len()
        );
        let mut client = gateway.connect();
        client.send([head.as_bytes(), body].concat());
        client
    };
    let (body, bomb) = (chat(json!({})).to_string(), vec![b' '; 8 << 20]);
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 3).unwrap();
    for (coding, compress) in [("gzip", &gzip as &dyn Fn(&[u8]) -> Vec<u8>), ("ZSTD", &zstd)] {
        let compressed = compress(body.as_bytes());
        let (mut client, exchange) = (send(coding, &compressed), mock.next());
        assert_eq!(
            (exchange.request.unsalted_json(), exchange.request.header("content-encoding")),
            (chat(json!({})), None)
        );
        exchange.answer();
        assert_eq!(client.reply().status(), 200);
        send(coding, &compress(&bomb)).reply().expect_error(413, "body_too_large");
        send(coding, &compressed[..compressed.len() - 9]).reply().expect_error(400, "invalid_http");
    }
    send("br", b"x").reply().expect_error(415, "unsupported_content_encoding");
    gateway.await_status("/buffered_bytes", 0);
}

#[test]
fn the_list_of_models_suits_both_sdks_and_says_what_each_is_for() {
    let mock = Mock::start();
    for route in ["/v1/rerank", "/classify"] {
        mock.set_page(route, 405, "");
    }
    let list = Gateway::start(&pool(&[&mock.url])).get("/v1/models").json();
    let model = &list["data"][0];
    assert_eq!(
        [&model["kind"], &model["type"], &model["display_name"], &list["last_id"]],
        ["rerank", "model", "m", "m"]
    );
    assert_eq!(model["created_at"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap().as_second(), model["created"]);
}
