//! A request that ends early is billed what the engine did, by the engine's own counts.

use std::io::Write;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

fn start(more: &str) -> (Mock, Gateway) {
    let mock = Mock::start();
    mock.set_page("/v1/models", 200, &json!({"data": [{"id": "m", "max_model_len": 32_768}]}).to_string());
    let gateway = Gateway::start(&format!("{}{more}\n{JOURNAL}", pool(&[&mock.url])));
    (mock, gateway)
}

fn counted(choice: Value, input: u64, output: u64) -> Value {
    json!({"choices": [choice], "usage": {"prompt_tokens": input, "completion_tokens": output}, "more": null})
}

/// Leaves once it has had output.
fn stop(mut client: Connection) -> String {
    assert_eq!(client.head().status(), 200);
    client.chunk().unwrap()
}

#[test]
fn running_counts_bill_a_stopped_stream_and_reach_only_a_client_that_asked() {
    let (mock, gateway) = start("");
    let both = json!({"include_usage": true, "continuous_usage_stats": true});
    for (options, is_shown) in [(Value::Null, false), (json!({"include_usage": true}), false), (both.clone(), true)] {
        let client = gateway.send(CHAT, &chat(json!({"stream": true, "n": 2, "stream_options": options})));
        let mut exchange = mock.next().begin_stream();
        assert_eq!(exchange.request.json()["stream_options"], both);
        let event = |index, output| counted(json!({"index": index, "delta": {"content": "a"}}), 20_000, output);
        exchange.chunk(format!("data: {}\n\ndata: {}\n\ndata: {}\n\n", event(0, 1), event(1, 4), event(0, 7)));
        let seen = stop(client);
        assert_eq!((seen.contains("usage"), seen.matches(r#","more":null}"#).count()), (is_shown, 3), "{seen}");
        exchange.connection.expect_close();
    }
    for record in gateway.records(3) {
        assert_eq!(bill(&record), json!([20_000, null, 11, false]));
    }
}

#[test]
fn a_stream_that_breaks_or_is_aborted_is_billed_by_its_last_counts() {
    let (mock, gateway) = start("");
    let mut client = gateway.send(CHAT, &chat(json!({"stream": true})));
    let mut exchange = mock.next().begin_stream();
    exchange.event(counted(json!({"delta": {"content": "a"}}), 900, 1));
    let head = client.head();
    exchange.event(counted(json!({"delta": {}, "finish_reason": "abort"}), 900, 5));
    assert!(client.finish(head).text().contains("replica_failed"));
    assert_eq!(bill(&gateway.records(1)[0]), json!([900, null, 5, false]));
}

#[test]
fn a_stopped_message_is_billed_the_prompt_that_its_first_event_gave() {
    let (mock, gateway) = start("");
    let client = gateway.send("/v1/messages", &chat(json!({"stream": true, "max_tokens": 9})));
    let opening = json!({"message": {"usage": {"input_tokens": 20_000, "output_tokens": 0}}});
    let mut exchange = mock.next().begin_stream();
    exchange.chunk(format!("event: message_start\ndata: {opening}\n\n"));
    exchange.chunk(format!("event: content_block_delta\ndata: {}\n\n", json!({"delta": {"text": "a"}})));
    stop(client);
    assert_eq!(bill(&gateway.records(1)[0]), json!([20_000, null, 1, true]));
}

#[test]
fn stopping_a_cached_prompt_costs_no_more_than_finishing_it() {
    let fleet = simulate(|settings| settings.replicas = 1);
    let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&fleet.urls())));
    let request =
        |tokens, limit: u32| completion(tokens, json!({"stream": true, "max_tokens": limit, "ignore_eos": true}));
    for _ in 0..2 {
        assert_eq!(gateway.post(COMPLETIONS, &request(0..6_000, 2)).status(), 200);
    }
    let finished = gateway.records(2)[1]["cached_tokens"].as_u64().unwrap();
    stop(gateway.send(COMPLETIONS, &request(0..6_000, 9_000)));
    let stopped = gateway.records(3).remove(2);
    assert!(finished > 5_900 && stopped["cached_tokens"].as_u64() >= Some(finished), "{stopped}");
    assert_eq!((&stopped["input_tokens"], &stopped["estimated"]), (&json!(6_000), &json!(true)));

    stop(gateway.send(COMPLETIONS, &request(10_000..16_000, 9_000)));
    assert_eq!(gateway.records(4)[3]["cached_tokens"], Value::Null, "a new prompt earns no discount");
}

#[test]
fn cached_tokens_weigh_on_the_quota_as_the_pool_says() {
    for (setting, charge) in [("", 2 * 1_010), ("cached_token_weight = 0.1", 2 * 210 + 80)] {
        let quota = tenant("t", "tokens_per_second = 0.001\nburst_tokens = 10_000");
        let (mock, gateway) = start(&format!("token_weight = 2\n{setting}\n{quota}"));
        let remaining = || {
            let mut client = gateway.send_as("t", COMPLETIONS, &completion(0..1_000, json!({"max_tokens": 10})));
            let mut answer = Exchange::usage(1_000, 10);
            answer["usage"]["prompt_tokens_details"] = json!({"cached_tokens": 800});
            mock.next().respond(200, "", &answer);
            client.reply().header("x-ratelimit-remaining-tokens").unwrap().parse::<u64>().unwrap()
        };
        assert_eq!(remaining() - remaining(), charge);
    }
}

#[test]
fn padding_and_truncation_are_reserved_as_the_engine_counts() {
    let (mock, gateway) = start(&tenant("t", "tokens_per_second = 0.001\nburst_tokens = 1_000_000"));
    for (fields, tokens) in [
        (json!({"input": [[1], [2]], "padding": "max_length"}), 2 * 32_768),
        (json!({"input": vec![1; 70_000], "truncate_prompt_tokens": -1}), 32_768),
    ] {
        let mut client = gateway.send_as("t", "/v1/embeddings", &fields);
        mock.next().respond(200, "", &json!({"data": [], "usage": {"prompt_tokens": 0}}));
        assert_eq!(client.reply().header("x-ratelimit-remaining-tokens"), Some(&*(1_000_000 - tokens).to_string()));
    }
}

#[test]
fn a_stopped_stream_has_the_cached_count_of_its_first_event() {
    let (mock, gateway) = start("");
    let client = gateway.send(CHAT, &chat(json!({"stream": true})));
    let mut opening = counted(json!({"delta": {"role": "assistant", "content": ""}}), 900, 0);
    opening["usage"]["prompt_tokens_details"] = json!({"cached_tokens": 640});
    let mut exchange = mock.next().begin_stream();
    exchange.event(opening).event(counted(json!({"delta": {"content": "a"}}), 900, 1));
    stop(client);
    assert_eq!(bill(&gateway.records(1)[0]), json!([900, 640, 1, false]));

    let client = gateway.send("/v1/messages", &chat(json!({"stream": true, "max_tokens": 9})));
    let usage = json!({"input_tokens": 260, "cache_read_input_tokens": 640, "output_tokens": 0});
    let mut exchange = mock.next().begin_stream();
    exchange.chunk(format!("event: message_start\ndata: {}\n\n", json!({"message": {"usage": usage}})));
    exchange.chunk(format!("event: content_block_delta\ndata: {}\n\n", json!({"delta": {"text": "a"}})));
    stop(client);
    assert_eq!(bill(&gateway.records(2)[1]), json!([900, 640, 1, true]));
}

#[test]
fn a_client_cannot_keep_its_output_out_of_sight_by_a_long_interval() {
    let (mock, gateway) = start("");
    let _client = gateway.send(CHAT, &chat(json!({"stream": true, "stream_interval": "100000"})));
    assert_eq!(mock.next().request.json()["stream_interval"], 16);
}

#[test]
fn a_client_that_stops_reading_and_leaves_is_billed_what_the_engine_had_made() {
    let (mock, gateway) = start("[limits]\nwrite_timeout = '5s'");
    let client = gateway.send(CHAT, &chat(json!({"stream": true})));
    let mut exchange = mock.next().begin_stream();
    // It writes until every buffer on the way has been full for a moment, and then makes no more.
    let socket = exchange.connection.0.get_mut();
    socket.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    // Otherwise the backlog is megabytes, which an unoptimised gateway cannot read in the time that it allows.
    rustix::net::sockopt::set_socket_send_buffer_size(&*socket, 65_536).unwrap();
    let mut made = 0;
    loop {
        let event = format!("data: {}\n\n", counted(json!({"delta": {"content": "a".repeat(4_000)}}), 900, made + 1));
        let chunk = format!("{:x}\r\n{event}\r\n", event.len());
        if socket.write(chunk.as_bytes()).ok() != Some(chunk.len()) {
            break;
        }
        made += 1;
    }
    assert_eq!(bill(&gateway.records(1)[0]), json!([900, null, made, false]));
    drop(client);
}

#[test]
fn choices_that_cannot_share_a_prefill_each_take_a_slot_and_pay_for_the_prompt() {
    let (mock, gateway) = start(&tenant("t", "max_in_flight = 4\ntokens_per_second = 0.001\nburst_tokens = 10_000"));
    let scoring =
        |choices: u32| completion(0..100, json!({"n": choices, "echo": true, "max_tokens": 0, "logprobs": 0}));
    gateway.post_as("t", COMPLETIONS, &scoring(5)).expect_error(400, "exceeds_quota");

    let mut client = gateway.send_as("t", COMPLETIONS, &scoring(4));
    mock.next().respond(200, "", &Exchange::usage(100, 4));
    let reply = client.reply();
    let remaining = ["tokens", "requests"].map(|what| reply.header(&format!("x-ratelimit-remaining-{what}")).unwrap());
    assert_eq!(remaining, ["9600", "0"]);
    assert_eq!(bill(&gateway.records(2)[1]), json!([400, null, 4, false]));

    let mut client = gateway.send_as("t", COMPLETIONS, &completion(0..100, json!({"n": 4, "logprobs": 0})));
    mock.next().respond(200, "", &Exchange::usage(100, 8));
    client.reply();
    assert_eq!(bill(&gateway.records(3)[2]), json!([100, null, 8, false]));
}

#[test]
fn an_answer_that_is_too_large_to_pass_on_is_not_free() {
    let (mock, gateway) = start("[limits]\nmax_answer = '1KiB'");
    let mut client = gateway.send(COMPLETIONS, &completion(0..100, json!({})));
    mock.next().respond(200, "", &json!({"choices": ["a".repeat(2_000)]}));
    client.reply().expect_error(502, "answer_too_large");
    assert_eq!(gateway.records(1)[0]["input_tokens"], 100);
}

#[test]
fn a_tenant_that_asks_about_itself_adds_nothing_to_its_bill() {
    let (mock, gateway) = start(&tenant("t", ""));
    for path in ["/v1/usage", "/v1/models", "/v1/models/m"] {
        assert_eq!(gateway.get_as("t", path).status(), 200);
    }
    let _client = gateway.send_as("t", CHAT, &chat(json!({})));
    mock.next().answer();
    assert_eq!(gateway.records(1)[0]["route"], CHAT);
    assert_eq!(gateway.get_as("t", "/v1/usage").json()["requests"], 1);
}
