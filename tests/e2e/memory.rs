//! What input can make the gateway hold, and what one tenant's can cost another.

use std::io::Write;

use serde_json::json;

use crate::support::*;

fn with_tokenizer(mock: &Mock, config: &str) -> Gateway {
    Gateway::start(&format!("{}tokenizer = '{}'\n{config}", pool(&[&mock.url]), tokenizer_folder()))
}

fn saying(text: String) -> serde_json::Value {
    chat(json!({"messages": [{"role": "user", "content": text}]}))
}

#[test]
fn a_prompt_that_can_fit_neither_the_context_nor_the_quota_is_refused_unread() {
    let mock = Mock::start();
    let gateway = with_tokenizer(&mock, &[tenant("free", ""), tenant("small", "burst_tokens = 1000")].concat());
    for text in [" ".repeat(12 << 20), "ACGT".repeat(2 << 20), " word".repeat(40_000)] {
        let request = saying(text);
        gateway.send_as("free", CHAT, &request).reply().expect_error(400, "context_length_exceeded");
        gateway.send_as("small", CHAT, &request).reply().expect_error(400, "exceeds_quota");
    }
    assert!(mock.is_untouched());
    gateway.await_status("/buffered_bytes", 0);
}

#[test]
fn a_body_of_countless_values_is_estimated_and_sent_as_it_came() {
    let mock = Mock::start();
    let gateway = with_tokenizer(&mock, "");
    let schema = json!({"enum": vec![json!([]); 100_000]});
    let tools = [
        (CHAT, json!({"type": "function", "function": {"name": "f", "parameters": schema}})),
        ("/v1/messages", json!({"name": "f", "input_schema": schema})),
        ("/v1/responses", json!({"type": "function", "name": "f", "parameters": schema})),
    ];
    for (path, tool) in tools {
        let mut client = gateway.send(path, &chat(json!({"input": "Hello", "tools": [tool]})));
        let exchange = mock.next();
        assert_eq!(exchange.request.json()["tools"][0], tool);
        exchange.respond(200, "", &json!({"choices": [], "content": [], "stop_reason": "end_turn", "output": []}));
        assert_eq!(client.reply().status(), 200);
    }
    assert_eq!(gateway.metric(r#"tokenizer_fallbacks_total{cause="too_large""#), 3.0);
}

#[test]
fn events_that_no_client_takes_count_against_the_budget() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}[limits]\nmax_buffered = '16MiB'", pool(&[&mock.url])));
    let mut streams = Vec::from_iter(
        (0..6).map(|_| (gateway.send(CHAT, &chat(json!({"stream": true}))), mock.next().begin_stream())),
    );
    let event = format!("data: {}\n\n", Exchange::token(&"x".repeat(12 << 20)));
    for (client, exchange) in &mut streams {
        exchange.event(Exchange::token("a"));
        client.head();
    }
    for (_, exchange) in &mut streams {
        // The gateway closes the connections that it has no room for.
        let _ = exchange.connection.0.get_mut().write_all(format!("{:x}\r\n{event}\r\n", event.len()).as_bytes());
    }
    eventually("streams are shed", || (gateway.metric(r#"errors_total{code="buffers_full""#) >= 4.0).then_some(()));
    let held = gateway.status()["buffered_bytes"].as_u64().unwrap();
    assert!((12 << 20..48 << 20).contains(&held), "{held}");
    drop(streams);
    gateway.await_status("/buffered_bytes", 0);
}

#[test]
fn silent_connections_make_room_for_clients() {
    let mock = Mock::start();
    let shards = format!("[shards]\ncpus = [{}]\nmax_connections = 4\n", host::cpus::allowed()[0]);
    let gateway = Gateway::start(&format!("{shards}{}", pool(&[&mock.url])));
    let (mut busy, exchange) = (gateway.send(CHAT, &chat(json!({}))), mock.next());
    let mut silent = [(); 3].map(|()| gateway.connect());
    eventually("a client is let in", || {
        let reply = gateway.connect().send("GET /readyz HTTP/1.1\r\nHost: a\r\n\r\n").try_head();
        reply.filter(|reply| reply.status() == 200)
    });
    let is_closed = |connection: &mut Connection| connection.has_closed();
    eventually("one silent connection is closed", || {
        (silent.iter_mut().map(is_closed).filter(|is| *is).count() == 1).then_some(())
    });
    exchange.answer();
    assert_eq!(busy.reply().status(), 200);
}

#[test]
fn the_descriptors_that_replicas_need_are_not_given_to_clients() {
    let fleet = simulate(|settings| (settings.replicas, settings.fixed_pace) = (100, Some(std::time::Duration::ZERO)));
    let mut command = command("sh");
    command.args(["-c", r#"ulimit -n 512 && exec "$0" "$@""#, env!("CARGO_BIN_EXE_expediter")]);
    let gateway = Gateway::start_with(&pool(&fleet.urls()), &mut command);
    let shards = gateway.status()["shards"].as_array().unwrap().clone();
    let connections: u64 = shards.iter().map(|shard| shard["settings"]["max_connections"].as_u64().unwrap()).sum();
    assert!((50..=(512 - 300 - 32) / 2).contains(&connections), "{connections}");
}
