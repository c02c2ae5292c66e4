//! HTTP toward clients.

use serde_json::json;

use crate::relay::with_mock;
use crate::support::*;

#[test]
fn pipelined_requests_are_answered_in_order() {
    with_mock("", |gateway, mock| {
        let request =
            |number: u32| post_bytes(CHAT, &format!("x-request-id: r{number}\r\n"), &chat(json!({"seed": number})));
        let mut client = gateway.connect();
        client.send([request(1), "GET /v1/models HTTP/1.1\r\nHost: a\r\n\r\n".into(), request(2)].concat());
        for number in 1..=3 {
            let exchange = mock.next();
            assert_eq!(exchange.request.json()["seed"], number);
            if number == 1 {
                client.send(request(3));
            }
            exchange.answer();
        }
        let replies: Vec<_> = (0..4).map(|_| client.reply()).collect();
        assert_eq!(replies[1].json()["object"], "list");
        assert_eq!([0, 2, 3].map(|index| replies[index].header("x-request-id").unwrap()), ["r1", "r2", "r3"]);
    });
}

#[test]
fn a_chunked_upload_sent_byte_by_byte_reaches_the_engine_under_a_length() {
    with_mock("", |gateway, mock| {
        let body = chat(json!({})).to_string();
        let (first, second) = body.split_at(10);
        let head = format!("POST {CHAT} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n");
        let wire = format!("{head}a;x=y\r\n{first}\r\n{:X}\r\n{second}\r\n0\r\nx-trailer: 1\r\n\r\n", second.len());
        let mut client = gateway.connect();
        for byte in wire.bytes() {
            client.send([byte]);
        }
        let request = mock.next().request;
        assert_eq!(
            (request.text(), request.header("transfer-encoding"), request.header("x-trailer")),
            (&*body, None, None)
        );
    });
}

#[test]
fn an_upload_over_the_limit_gets_a_413_that_can_still_be_read() {
    with_mock("[limits]\nmax_body = '100KB'", |gateway, mock| {
        let chunks = format!("10000\r\n{}\r\n", "x".repeat(0x10000)).repeat(128);
        let chunked = format!("POST {CHAT} HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n{chunks}0\r\n\r\n");
        for wire in [chunked, post_bytes(CHAT, "", &chunks)] {
            let reply = gateway.connect().send(wire).reply();
            reply.expect_error(413, "body_too_large");
            assert_eq!(reply.header("connection"), Some("close"));
        }
        assert!(mock.is_untouched());
    });
}

#[test]
fn expect_gets_a_100_or_a_refusal_before_the_body() {
    with_mock("", |gateway, mock| {
        let wire = post_bytes(CHAT, "Expect: 100-continue\r\n", &chat(json!({})));
        let (head, body) = wire.split_at(wire.find('{').unwrap());
        let mut client = gateway.connect();
        assert_eq!(client.send(head).head().status(), 100);
        client.send(body);
        assert_eq!(mock.next().request.header("expect"), None);
        gateway.connect().send(head.replace(CHAT, "/invocations")).reply().expect_error(404, "route_not_found");
    });
}

#[test]
fn an_http_10_stream_has_no_chunks_and_ends_by_closing() {
    with_mock("", |gateway, mock| {
        let mut client = gateway.connect();
        client.send(
            post_bytes(CHAT, "Connection: keep-alive\r\n", &chat(json!({"stream": true})))
                .replace("HTTP/1.1", "HTTP/1.0"),
        );
        let mut exchange = mock.next().begin_stream();
        exchange.event(Exchange::token("a"));
        exchange.end_stream(1, 1);
        assert_eq!(client.reply().text(), format!("data: {}\n\ndata: [DONE]\n\n", Exchange::token("a")));
    });
}

#[test]
fn bad_requests_get_clear_errors_while_another_stream_goes_on() {
    with_mock("", |gateway, mock| {
        let mut bystander = gateway.send(CHAT, &chat(json!({"stream": true})));
        let exchange = mock.next().begin_stream();
        let post = |body: &str| post_bytes(CHAT, "", body);
        for (wire, status, code, cause) in [
            (post(r#"{"model":"m","#), 400, "invalid_json", "column 13"),
            (post("[1]"), 400, "invalid_json", "JSON object"),
            (post(r#"{"model":"m","max_tokens":"1_0"}"#), 400, "invalid_field", "`max_tokens` must be an integer"),
            (post(r#"{"model":"nope"}"#), 404, "model_not_found", "`nope`"),
            (post_bytes(CHAT, "Transfer-Encoding: chunked\r\n", "{}"), 400, "invalid_http", "both Content-Length"),
            (post_bytes(CHAT, "Bad : 1\r\n", "{}"), 400, "invalid_http", "name is invalid"),
            (post_bytes(CHAT, &format!("A: {}\r\n", "x".repeat(70_000)), "{}"), 431, "head_too_large", "max_head"),
            (post_bytes(&format!("/{}", "x".repeat(9000)), "", "{}"), 414, "target_too_long", "too long"),
            (post_bytes("/v1/load_lora_adapter", "", "{}"), 404, "route_not_found", "load_lora_adapter"),
            (post_bytes("/v1/models", "", "{}"), 405, "method_not_allowed", "GET"),
        ] {
            let reply = gateway.connect().send(wire).reply();
            reply.expect_error(status, code);
            assert!(reply.text().contains(cause), "{}", reply.text());
            assert!(reply.header("x-request-id").is_some() && reply.header("date").is_some());
            assert_eq!(reply.header("allow").is_some(), status == 405);
        }
        exchange.end_stream(1, 0);
        assert_eq!(bystander.reply().events(), ["[DONE]"]);
        assert!(mock.is_untouched());
    });
}

#[test]
fn head_gets_no_body() {
    with_mock("", |gateway, _| {
        let mut client = gateway.connect();
        let head = client.send("HEAD /v1/models HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n").head();
        assert_eq!(head.header("content-length").unwrap().parse(), Ok(gateway.get("/v1/models").body.len()));
        client.expect_close();
    });
}

#[test]
fn slow_and_idle_clients_are_timed_out() {
    with_mock("[limits]\nhead_timeout = '50ms'\nbody_timeout = '50ms'\nidle_timeout = '1s'", |gateway, _| {
        let mut idle = gateway.connect();
        // A line break after a request starts no other, so there is no 408 for it.
        idle.send("GET /v1/models HTTP/1.1\r\nHost: a\r\n\r\n\r\n").reply();
        let request = post_bytes(CHAT, "", "{}");
        for part in [&request[..10], &request[..request.len() - 1]] {
            gateway.connect().send(part).reply().expect_error(408, "request_timeout");
        }
        idle.expect_close();
    });
}

#[test]
fn connections_spread_over_the_shards_up_to_their_limit() {
    on_both_drivers(|shards| {
        let gateway = Gateway::start(&format!("{shards}max_connections = 4\n{}", pool(&[Mock::start().url])));
        let mut held = Vec::new();
        for each in 1..=4 {
            for _ in 0..2 {
                held.push(gateway.connect());
                held.last_mut().unwrap().send("GET /v1/models HTTP/1.1\r\nHost: a\r\n\r\n").reply();
            }
            assert_eq!(gateway.status()["shards"][0]["connections"], each);
        }
        gateway.get("/v1/models").expect_error(503, "too_many_connections");
        drop(held);
        gateway.await_idle();
        assert_eq!(gateway.get("/v1/models").status(), 200);
    });
}
