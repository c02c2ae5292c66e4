//! Retries, health and resuming.

use serde_json::{Value, json};

use crate::support::*;

fn with_replicas(count: usize, config: &str) -> (Gateway, Vec<Mock>) {
    let mocks = Mock::serving(count);
    let urls: Vec<_> = mocks.iter().map(|mock| &mock.url).collect();
    (Gateway::start(&format!("{}{config}\n[usage]\npath = 'usage'", pool(&urls))), mocks)
}

fn streamed() -> Value {
    chat(json!({"stream": true}))
}

fn engine_error(code: u16) -> Value {
    json!({"error": {"message": "no", "code": code}})
}

#[test]
fn any_failure_before_the_first_token_is_invisible_and_billed_once() {
    let early_error = format!("data: {}\n\ndata: {}\n\n", Exchange::ROLE, engine_error(500));
    let failures: [&dyn Fn(Exchange); 5] = [
        &|exchange| drop(exchange.begin_stream()),
        &|exchange| exchange.respond(500, "", &engine_error(500)),
        &|exchange| exchange.respond(503, "", &engine_error(503)),
        &|exchange| _ = exchange.begin_stream().chunk(&early_error),
        &|exchange| exchange.begin_stream().connection.expect_close(),
    ];
    for fail in failures {
        let (gateway, mocks) = with_replicas(2, "[limits]\nsilence_timeout = '2s'");
        let mut client = gateway.send(CHAT, &streamed());
        let first = mocks[0].next();
        let failed_replica = first.replica();
        fail(first);
        let mut second = mocks[0].next().begin_stream();
        assert_ne!(second.replica(), failed_replica);
        second.event(Exchange::ROLE).event(Exchange::token("a"));
        second.end_stream(5, 1);
        assert_eq!(client.reply().events(), [Exchange::ROLE, &Exchange::token("a"), "[DONE]"]);
        let record = &gateway.records(1)[0];
        assert_eq!(json!([record["attempts"], record["input_tokens"], record["outcome"]]), json!([2, 5, "completed"]));
    }
}

#[test]
fn fifty_400s_are_relayed_without_a_retry_or_an_ejection() {
    let (gateway, mocks) = with_replicas(2, "");
    for _ in 0..50 {
        let mut client = gateway.send(CHAT, &streamed());
        mocks[0].next().respond(400, "", &engine_error(400));
        assert_eq!(client.reply().json(), engine_error(400));
    }
    assert_eq!((gateway.metric("retries_total"), gateway.metric("replica_up")), (0.0, 2.0));
}

#[test]
fn a_request_that_breaks_replicas_stops_at_two_and_ejects_none() {
    let (gateway, mocks) = with_replicas(4, "");
    for _ in 0..20 {
        let mut client = gateway.send(CHAT, &streamed());
        for _ in 0..2 {
            mocks[0].next().respond(500, "", &engine_error(500));
        }
        assert_eq!(client.reply().status(), 500);
    }
    assert!(mocks[0].is_untouched() && !gateway.log().contains("ejected"));
}

#[test]
fn a_replica_that_fails_what_others_serve_is_ejected_and_readmitted_gradually() {
    let (gateway, mocks) = with_replicas(2, "");
    let mut seed = 0;
    eventually("the replica is ejected", || {
        seed += 1;
        let mut client = gateway.send(COMPLETIONS, &json!({"prompt": vec![seed; 40]}));
        let mut exchange = mocks[0].next();
        if exchange.replica() == mocks[0].url {
            exchange.respond(500, "", &engine_error(500));
            exchange = mocks[0].next();
        }
        exchange.answer();
        assert_eq!(client.reply().status(), 200);
        gateway.log().contains("ejected").then_some(())
    });
    let readmitted =
        || Some(gateway.status()["pools"]["p"]["replicas"][0].clone()).filter(|replica| replica["healthy"] == true);
    assert!(eventually("it is readmitted", readmitted)["ramp"].as_f64().unwrap() < 1.0);
}

#[test]
fn an_empty_retry_credit_lets_the_error_through() {
    let (gateway, mocks) = with_replicas(2, "retry_burst = 0");
    let mut client = gateway.send(CHAT, &streamed());
    mocks[0].next().respond(503, "", &engine_error(503));
    assert_eq!(client.reply().status(), 503);
}

#[test]
fn a_lost_zone_costs_no_request_and_the_own_zone_is_preferred() {
    let (near, far) = (simulate(|settings| settings.replicas = 3), simulate(|_| {}));
    let entries = |urls: Vec<String>, zone| {
        urls.iter().map(|url| format!("{{ url = '{url}', zone = '{zone}' }},")).collect::<String>()
    };
    let replicas = entries(near.urls(), "a") + &entries(far.urls(), "b");
    let gateway = Gateway::start(&format!(
        "zone = 'a'\n[pools.p]\nmodel = 'm'\nreplicas = [{replicas}]\n[usage]\npath = 'usage'"
    ));
    let ask = |seed: u32| {
        assert_eq!(gateway.post(COMPLETIONS, &json!({"prompt": vec![seed; 40], "max_tokens": 1})).status(), 200)
    };
    ask(0);
    assert_ne!(gateway.records(1)[0]["replica"], far.urls()[0]);
    drop(near);
    for number in 1..20 {
        ask(number);
    }
}

#[test]
fn a_request_leaves_a_frozen_replica_as_soon_as_the_probes_give_up() {
    let mocks = Mock::serving(2);
    let config =
        Gateway::full_config(&pool(&[&mocks[0].url, &mocks[1].url])).replace("timeout = '10s'", "timeout = '3s'");
    let gateway = Gateway::start_exactly(&config, &mut expediter());
    eventually("both are up", || (gateway.metric("replica_up") == 2.0).then_some(()));
    let mut client = gateway.send(CHAT, &chat(json!({})));
    let stuck = mocks[0].next();
    mocks.iter().find(|mock| mock.url == stuck.replica()).unwrap().freeze_page("/health");
    mocks[0].next().answer();
    assert_eq!(client.reply().status(), 200);
}

fn chunk(id: &str, delta: Value) -> Value {
    json!({"id": id, "created": id.len(), "choices": [{"index": 0, "delta": delta}]})
}

#[test]
fn a_resumed_stream_is_one_stream_with_nothing_repeated() {
    let (gateway, mocks) = with_replicas(2, &format!("resume = true\ntokenizer = '{}'", tokenizer_folder()));
    let request = chat(json!({"stream": true, "max_completion_tokens": 10, "stream_options": {"include_usage": true}}));
    let mut client = gateway.send(CHAT, &request);
    let mut first = mocks[0].next().begin_stream();
    for delta in [json!({"role": "assistant", "content": ""}), json!({"content": "One"}), json!({"content": "\n"})] {
        first.event(chunk("first", delta));
    }
    drop(first);

    let mut second = mocks[0].next().begin_stream();
    let asked = second.request.json();
    assert_eq!(asked["messages"][1], json!({"role": "assistant", "content": "One"}));
    assert_eq!(
        json!([asked["continue_final_message"], asked["max_tokens"], asked["max_completion_tokens"]]),
        json!([true, 8, null])
    );
    for delta in [json!({"role": "assistant", "content": ""}), json!({"content": "\n"}), json!({"content": "Two"})] {
        second.event(chunk("another", delta));
    }
    second.end_stream(32, 2);

    let reply = client.reply();
    let events: Vec<Value> = reply.events().iter().filter_map(|data| serde_json::from_str(data).ok()).collect();
    assert!(events.iter().all(|event| event["id"] == "first" && event["created"] == 5), "{events:?}");
    assert_eq!(
        events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect::<String>(),
        "One\nTwo"
    );
    assert_eq!((reply.text().matches("role").count(), reply.events().last()), (1, Some(&"[DONE]")));
    let record = &gateway.records(1)[0];
    assert_eq!(
        json!([record["outcome"], record["input_tokens"], record["output_tokens"]]),
        json!(["completed", 31, 4])
    );
    assert_eq!(events.last().unwrap()["usage"]["prompt_tokens"], 31);
    gateway.await_status("/pools/p/replicas/0/ledger/sequences", 0);
}

#[test]
fn a_stream_is_not_resumed_by_default_or_where_that_is_unsound() {
    let tools = json!({"stream": true, "tools": [{"type": "function", "function": {"name": "f"}}]});
    for (config, request, delta) in [
        ("", json!({"stream": true}), json!({"content": "a"})),
        ("resume = true", json!({"stream": true, "n": 2}), json!({"content": "a"})),
        ("resume = true", tools, json!({"content": "a"})),
        ("resume = true", json!({"stream": true, "response_format": {"type": "json_object"}}), json!({"content": "{"})),
        ("resume = true", json!({"stream": true}), json!({"reasoning": "a"})),
    ] {
        let (gateway, mocks) = with_replicas(2, config);
        let mut client = gateway.send(CHAT, &chat(request));
        mocks[0].next().begin_stream().event(chunk("first", delta));
        assert!(client.reply().events()[1].contains("replica_failed") && mocks[0].is_untouched());
    }
}

#[test]
fn a_resumed_stream_keeps_to_its_pools_output_limit_as_a_whole() {
    let (gateway, mocks) = with_replicas(2, "resume = true\nmax_output_tokens = 10");
    let _client = gateway.send(CHAT, &chat(json!({"stream": true})));
    let mut first = mocks[0].next().begin_stream();
    assert_eq!(first.request.json()["max_tokens"], 10);
    for _ in 0..3 {
        first.event(chunk("first", json!({"content": "a"})));
    }
    drop(first);
    assert_eq!(mocks[0].next().request.json()["max_tokens"], 7);
}

#[test]
fn a_stream_that_breaks_after_its_finish_reason_needs_no_other_replica() {
    let (gateway, mocks) = with_replicas(2, "resume = true");
    let mut client = gateway.send(COMPLETIONS, &json!({"prompt": "a", "stream": true}));
    mocks[0].next().begin_stream().event(json!({"choices": [{"text": "b", "finish_reason": "stop"}]}));
    assert!(client.reply().events()[1] == "[DONE]" && mocks[0].is_untouched());
}
