//! What vLLM does and does not promise.

use serde_json::{Value, json};

use crate::support::*;

#[test]
fn an_engine_is_asked_for_by_its_place_on_its_server() {
    let mock = Mock::start();
    mock.set_page(
        "/metrics",
        200,
        "vllm:num_requests_running{engine=\"4\"} 0\nvllm:num_requests_running{engine=\"5\"} 0\n",
    );
    let gateway = Gateway::start(&pool(&[&mock.url]));
    let open = Vec::from_iter(
        (1..20).map(|n| (gateway.send(COMPLETIONS, &completion(n * 100..n * 100 + 90, json!({}))), mock.next())),
    );
    let ranks = open.iter().map(|(_, exchange)| exchange.request.header("x-data-parallel-rank").unwrap());
    assert_eq!(std::collections::BTreeSet::from_iter(ranks), ["0", "1"].into());
}

#[test]
fn a_reply_that_is_not_what_the_route_returns_is_a_failed_attempt() {
    let stream = format!("{}e\r\ndata: [DONE]\n\n\r\n0\r\n\r\n", Exchange::STREAM_HEAD);
    let whole = |body: &str| format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    let answer = Exchange::usage(1, 1).to_string();
    for (path, is_streamed, reply) in [
        (CHAT, true, whole(&answer)),
        (CHAT, false, stream),
        (CHAT, false, whole(r#"{"error":{"message":"no text here"},"usage":{"prompt_tokens":1}}"#)),
        (CHAT, false, whole(r#"{"choices":[{"message":{"content":"cut"}}"#)),
        ("/v1/embeddings", false, whole(&answer)),
        ("/v1/rerank", false, whole(r#"{"data":[]}"#)),
        ("/tokenize", false, whole("{}")),
    ] {
        let mock = Mock::start();
        let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&[&mock.url])));
        let mut client = gateway.send(path, &chat(json!({"stream": is_streamed})));
        mock.next().connection.send(&reply);
        client.reply().expect_error(502, "replica_failed");
        assert_eq!(bill(&gateway.records(1)[0]), json!([0, null, 0, false]), "{reply}");
    }
}

#[test]
fn a_tier_asks_for_tokens_in_groups_unless_the_client_asks_for_larger_ones() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}[tiers.default]\ntokens_per_event = 4\n", pool(&[&mock.url])));
    for (fields, interval) in [
        (json!({"stream": true}), json!(4)),
        (json!({"stream": true, "stream_interval": 1}), json!(4)),
        (json!({"stream": true, "stream_interval": 9}), json!(9)),
        (json!({}), Value::Null),
    ] {
        let _client = gateway.send(CHAT, &chat(fields));
        assert_eq!(mock.next().request.json()["stream_interval"], interval);
    }
}
