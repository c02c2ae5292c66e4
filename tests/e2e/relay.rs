//! The rules of the relay.

use std::io::Write;
use std::time::Duration;

use serde_json::json;

use crate::support::*;

pub fn with_mock(config: &str, test: impl Fn(&Gateway, &Mock)) {
    on_both_drivers(|shards| {
        let mock = Mock::start();
        test(&Gateway::start(&format!("{shards}{}aliases = ['gpt-fast']\n{config}", pool(&[&mock.url]))), &mock);
    });
}

fn streamed() -> serde_json::Value {
    chat(json!({"stream": true}))
}

#[test]
fn a_stream_cut_at_every_byte_gives_the_same_output_and_usage() {
    with_mock("", |gateway, mock| {
        let events = [
            Exchange::ROLE.to_owned(),
            Exchange::token("naïve 🦀"),
            Exchange::usage(11, 4).to_string(),
            "[DONE]".into(),
        ];
        let body: String = events.iter().map(|data| format!("data: {data}\r\n\r\n")).collect();
        let mut client = gateway.send(CHAT, &streamed());
        let mut exchange = mock.next();
        let chunks = body.bytes().flat_map(|byte| [b'1', b'\r', b'\n', byte, b'\r', b'\n']);
        for byte in Exchange::STREAM_HEAD.bytes().chain(chunks) {
            exchange.connection.send([byte]);
        }
        assert_eq!(client.reply().text(), format!("data: {}\n\ndata: {}\n\ndata: [DONE]\n\n", events[0], events[1]));
        gateway.await_status("/pools/p/input_tokens", 11);
        gateway.await_status("/pools/p/output_tokens", 4);
    });
}

#[test]
fn each_event_leaves_before_the_next_is_sent() {
    with_mock("", |gateway, mock| {
        let mut client = gateway.send(CHAT, &chat(json!({"stream": true, "stream_options": {"include_usage": true}})));
        let mut exchange = mock.next().begin_stream();
        exchange.event(Exchange::ROLE).event(Exchange::token("a"));
        let head = client.head();
        assert_eq!((head.status(), head.header("x-accel-buffering")), (200, Some("no")));
        assert_eq!(client.chunk().unwrap().matches("data: ").count(), 2);
        for text in ["b", "c"] {
            exchange.event(Exchange::token(text));
            assert_eq!(client.chunk().unwrap(), format!("data: {}\n\n", Exchange::token(text)));
        }
        exchange.end_stream(5, 3);
        assert_eq!(client.finish(head).events(), [&Exchange::usage(5, 3).to_string(), "[DONE]"]);
    });
}

#[test]
fn a_stream_that_breaks_ends_in_an_error_event_and_no_done() {
    with_mock("", |gateway, mock| {
        let endings: [fn(&mut Exchange); 3] = [
            |_| {},
            |exchange| _ = exchange.chunk("data: {\"unfinis").chunk(""),
            |exchange| _ = exchange.chunk("data: {\"error\":{\"message\":\"dead\",\"code\":500}}\n\ndata: [DONE]\n\n"),
        ];
        for end in endings {
            let mut client = gateway.send(CHAT, &streamed());
            let mut exchange = mock.next().begin_stream();
            for _ in 0..3 {
                exchange.event(Exchange::token("a"));
            }
            end(&mut exchange);
            drop(exchange);
            let reply = client.reply();
            assert_eq!(reply.events().len(), 4);
            assert!(reply.events()[3].starts_with("{\"error\":{") && !reply.text().contains("finish_reason"));
        }
        gateway.await_status("/pools/p/requests/failed", 3);
    });
}

#[test]
fn an_error_event_before_any_output_gets_its_proper_status() {
    with_mock("", |gateway, mock| {
        let mut client = gateway.send(CHAT, &streamed());
        let error = json!({"error": {"message": "bad regex", "code": 400}});
        mock.next().begin_stream().chunk(format!("data: {}\n\ndata: {error}\n\ndata: [DONE]\n\n", Exchange::ROLE));
        let reply = client.reply();
        assert_eq!((reply.status(), reply.json()), (400, error));
        gateway.await_status("/pools/p/requests/failed", 1);
    });
}

#[test]
fn a_truncated_or_invalid_answer_is_never_a_success() {
    with_mock("", |gateway, mock| {
        for wire in
            ["HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\n{}", "HTTP/1.1 101 Up\r\n\r\n", "nonsense\r\n\r\n", ""]
        {
            let mut client = gateway.send(CHAT, &chat(json!({})));
            mock.next().connection.send(wire);
            client.reply().expect_error(502, "replica_failed");
        }
    });
}

#[test]
fn only_the_fields_that_we_change_differ() {
    with_mock("", |gateway, mock| {
        let kept = r#""x" : {"priority":1.50,"é":"\u00e9"},"messages":[],"tools":[{"type":"function","function":{"name":"f"}}],"stream":"true""#;
        let body = format!(
            r#"{{"priority":-9,"model":"gpt-fast", {kept},"kv_transfer_params":{{}},"stream_options":{{"y":1}}}}"#
        );
        let mut client = gateway.connect();
        client.send(post_bytes(CHAT, "Authorization: Bearer secret\r\nX-Vllm-Priority: -9\r\nX-Mine: 1\r\n", &body));
        let request = mock.next().request;
        assert_eq!(
            request.text(),
            format!(
                r#"{{"model":"m", {kept},"stream_options":{{"y":1,"include_usage":true,"continuous_usage_stats":true}}}}"#
            )
        );
        let headers = ["authorization", "x-vllm-priority", "x-mine", "via"].map(|name| request.header(name));
        assert_eq!(headers, [None, None, Some("1"), Some("1.1 expediter")]);
    });
}

#[test]
fn eight_megabytes_pass_each_way() {
    with_mock("", |gateway, mock| {
        let text = "word ".repeat(8 << 20 >> 2);
        let request = chat(json!({"padding": text}));
        let mut client = gateway.send(CHAT, &request);
        let exchange = mock.next();
        assert!(exchange.request.json() == request);
        exchange.respond(200, "", &json!({"choices": [], "text": text}));
        assert!(client.reply().json()["text"] == text);

        client.send(post_bytes(CHAT, "", &streamed()));
        let mut exchange = mock.next().begin_stream();
        exchange.event(Exchange::token(&text));
        exchange.end_stream(1, 1);
        assert!(client.reply().events() == [&Exchange::token(&text), "[DONE]"]);
    });
}

#[test]
fn answers_and_events_are_bounded() {
    with_mock("[limits]\nmax_event = '1KiB'\nmax_answer = '1KiB'", |gateway, mock| {
        let mut client = gateway.send(CHAT, &streamed());
        mock.next().begin_stream().chunk(format!("data: {}", "x".repeat(2000)));
        client.reply().expect_error(502, "answer_too_large");
        client.send(post_bytes(CHAT, "", &chat(json!({}))));
        mock.next().respond(200, "", &"x".repeat(2000));
        client.reply().expect_error(502, "answer_too_large");
    });
}

#[test]
fn a_pooled_socket_that_closes_as_it_is_reused_costs_nothing() {
    with_mock("", |gateway, mock| {
        let (mut client, mut closed) = (gateway.connect(), 0);
        for _ in 0..5 {
            client.send(post_bytes(CHAT, "", &chat(json!({}))));
            let mut exchange = mock.next();
            if exchange.is_reused {
                closed += 1;
                drop(exchange);
                exchange = mock.next();
            }
            exchange.answer();
            assert_eq!(client.reply().status(), 200);
        }
        assert_eq!((closed, gateway.metric("errors_total")), (4, 0.0));
    });
}

#[test]
fn token_id_prompts_are_counted_exactly() {
    with_mock("", |gateway, mock| {
        for (prompt, tokens, sequences) in [(json!([1, 2, 3]), 3, 1), (json!([[1, 2], [3, 4]]), 4, 2)] {
            let mut client = gateway.send(COMPLETIONS, &json!({"model": "m", "prompt": prompt, "stream": true}));
            let exchange = mock.next().begin_stream();
            gateway.await_status("/pools/p/replicas/0/ledger/prefill_tokens", tokens);
            gateway.await_status("/pools/p/replicas/0/ledger/sequences", sequences);
            exchange.end_stream(tokens, 0);
            assert_eq!(client.reply().status(), 200);
        }
        assert_eq!(gateway.metric("tokenizer_fallbacks_total"), 0.0);
    });
}

#[test]
fn the_only_replicas_429_reaches_the_client_with_its_retry_after() {
    with_mock("", |gateway, mock| {
        let mut client = gateway.send(CHAT, &streamed());
        mock.next().respond(429, "Retry-After: 7\r\n", &json!({"error": {"message": "busy"}}));
        let reply = client.reply();
        assert_eq!((reply.status(), reply.header("retry-after")), (429, Some("7")));
    });
}

#[test]
fn a_quiet_stream_gets_comments_and_a_silent_one_an_error() {
    with_mock("[limits]\nkeep_alive_interval = '20ms'\nsilence_timeout = '2s'", |gateway, mock| {
        let mut client = gateway.send(CHAT, &streamed());
        let mut exchange = mock.next().begin_stream();
        exchange.event(Exchange::token("a"));
        // The engine's own comments go on after SIGTERM, and must not count as life.
        let mut reply = client.head();
        while let Some(chunk) = client.chunk() {
            reply.body.extend(chunk.bytes());
            let _ = exchange.connection.0.get_mut().write_all(b"3\r\n:\n\n\r\n");
        }
        exchange.connection.expect_close();
        assert!(reply.text().contains(": keep-alive\n\n") && reply.events()[1].contains("replica_timeout"));
    });
}

#[test]
fn a_client_that_does_not_read_pauses_its_replica_and_loses_nothing() {
    with_mock("", |gateway, mock| {
        let mut client = gateway.send(CHAT, &streamed());
        let mut exchange = mock.next().begin_stream();
        let event = format!("data: {}\n\n", Exchange::token(&"x".repeat(30_000)));
        let chunk = format!("{:x}\r\n{event}\r\n", event.len()).into_bytes();
        let socket = exchange.connection.0.get_mut();
        socket.set_write_timeout(Some(Duration::from_millis(500))).unwrap();
        let mut written = 0;
        while let Ok(bytes) = socket.write(&chunk[written % chunk.len()..]) {
            written += bytes;
            assert!(written < 200 << 20, "the gateway reads without bound");
        }
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        let reader = std::thread::spawn(move || client.reply());
        exchange.connection.send(&chunk[written % chunk.len()..]);
        exchange.end_stream(1, 1);
        assert_eq!(reader.join().unwrap().events().len(), written / chunk.len() + 2);
    });
}

#[test]
fn single_tokens_that_fill_a_clients_socket_arrive_whole_and_in_order() {
    on_both_drivers(|shards| {
        let mock = Mock::start();
        let gateway = Gateway::start(&format!("{shards}socket_send_buffer = '4KiB'\n{}", pool(&[&mock.url])));
        let mut client = gateway.send(CHAT, &streamed());
        let mut exchange = mock.next().begin_stream();
        let mut events = Vec::from_iter((0..300).map(|number| Exchange::token(&format!("{number:01000}"))));
        for event in &events {
            exchange.event(event);
            // A turn of the shards' loops, so that each event is a read of its own.
            gateway.status();
        }
        exchange.end_stream(1, 300);
        events.push("[DONE]".to_owned());
        assert_eq!(client.reply().events(), events);
    });
}
