//! Requests that would wait for what will not come.

use std::time::Duration;

use loadgen::engine::{Profile, Sickness};
use serde_json::{Value, json};

use crate::support::*;

fn numbered(number: u32, fields: Value) -> Value {
    completion(number..number + 9, fields)
}

#[test]
fn a_stream_that_later_ones_overtake_is_sent_again_even_to_the_only_replica() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&[&mock.url])));
    let mut lost = gateway.send(COMPLETIONS, &numbered(0, json!({"stream": true})));
    let swallowed = mock.next().begin_stream();
    let mut later = gateway.send(COMPLETIONS, &numbered(1, json!({})));
    mock.next().answer();
    assert_eq!(later.reply().status(), 200);

    let mut again = mock.next().begin_stream();
    assert_eq!(again.request.text(), swallowed.request.text());
    again.event(Exchange::token("a"));
    again.end_stream(9, 1);
    assert_eq!(lost.reply().events().last(), Some(&"[DONE]"));
    assert_eq!(bill(&gateway.records(2)[1]), json!([9, null, 1, false]));
    assert_eq!(gateway.metric(r#"retries_total{pool="p",cause="lost""#), 1.0);
}

#[test]
fn an_overtaken_stream_is_left_alone_while_the_gauges_show_it() {
    let mock = Mock::start();
    mock.set_page("/metrics", 200, "vllm:num_requests_running 0\nvllm:num_requests_waiting 1\n");
    let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&[&mock.url])));
    let mut client = gateway.send(COMPLETIONS, &numbered(0, json!({"stream": true})));
    let mut waiting = mock.next().begin_stream();
    let mut later = gateway.send(COMPLETIONS, &numbered(1, json!({})));
    mock.next().answer();
    later.reply();
    gateway.await_status("/pools/p/targets/unserved/state", "missed");
    waiting.event(Exchange::token("a"));
    waiting.end_stream(9, 1);
    client.reply();
    assert!(gateway.records(2).iter().all(|record| record["attempts"] == 1));
}

#[test]
fn every_swallowed_request_is_answered_in_every_api() {
    let fleet =
        simulate(|settings| (settings.fixed_pace, settings.sick) = (Some(Duration::ZERO), Some(Sickness::Swallows)));
    let gateway = Gateway::start(&pool(&fleet.urls()));
    for stream in [true, false] {
        for (path, request) in [
            (CHAT, chat(json!({"stream": stream, "max_tokens": 2}))),
            ("/v1/messages", chat(json!({"stream": stream, "max_tokens": 2}))),
            ("/v1/responses", json!({"input": "Hi", "stream": stream, "max_output_tokens": 2})),
        ] {
            let retries = gateway.metric("retries_total");
            while gateway.metric("retries_total") == retries {
                let mut clients = [(); 50].map(|()| gateway.send(path, &request));
                assert!(clients.iter_mut().all(|client| client.reply().status() == 200));
            }
        }
    }
}

#[test]
fn requests_leave_a_hung_or_frozen_pool_for_its_fallback_and_new_ones_follow() {
    for sickness in [Sickness::Silent, Sickness::Frozen] {
        let hung = simulate(|settings| settings.replicas = 3);
        let spare = quick(1);
        let pools = pool(&hung.urls()) + &pool(&spare.urls()).replace("pools.p", "pools.spare");
        let gateway =
            Gateway::start(&format!("{pools}[aliases.m]\npools = {{ p = 1 }}\nfallback = ['spare']\n{JOURNAL}"));
        for url in &hung.urls() {
            set_sickness(url, Some(sickness));
        }
        let send =
            |number: u32| gateway.send(COMPLETIONS, &numbered(number, json!({"stream": number.is_multiple_of(2)})));
        let mut clients = Vec::from_iter((0..12).map(send));
        assert!(clients.iter_mut().all(|client| client.reply().status() == 200));
        assert_eq!(send(12).reply().status(), 200);
        let records = gateway.records(13);
        assert!(records.iter().all(|record| record["pool"] == "spare"));
        assert_eq!(records[12]["attempts"], 1);
    }
}

#[test]
fn a_replica_that_has_another_model_now_fails_nobody() {
    let mocks = Mock::serving(2);
    let gateway = Gateway::start(&pool(&[&mocks[0].url, &mocks[1].url]));
    let mut client = gateway.send(CHAT, &chat(json!({})));
    let error = json!({"error": {"message": "The model `m` does not exist.", "type": "NotFoundError", "code": 404}});
    mocks[0].next().respond(404, "", &error);
    mocks[0].next().answer();
    assert_eq!(client.reply().status(), 200);
}

#[test]
fn a_message_with_no_reason_for_its_end_was_aborted() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    let usage = json!({"input_tokens": 3, "output_tokens": 1});
    let mut client = gateway.send("/v1/messages", &chat(json!({"max_tokens": 9})));
    mock.next().respond(200, "", &json!({"content": [], "usage": usage}));
    assert_eq!(client.reply().status(), 502);

    let mut client = gateway.send("/v1/messages", &chat(json!({"max_tokens": 9, "stream": true})));
    let mut exchange = mock.next().begin_stream();
    exchange.chunk(format!("event: content_block_delta\ndata: {}\n\n", json!({"delta": {"text": "a"}})));
    exchange
        .chunk(format!("event: message_delta\ndata: {}\n\n", json!({"delta": {"stop_reason": null}, "usage": usage})));
    exchange.chunk("event: message_stop\ndata: {}\n\n");
    let reply = client.reply();
    assert!(reply.text().contains("it aborted the answer") && !reply.text().contains("message_stop"));
}

#[test]
fn clients_that_give_up_teach_the_gateway_to_refuse_what_it_cannot_finish() {
    let fleet = simulate(|settings| settings.kv_tokens = Some(8_000));
    let gateway = Gateway::start(&pool(&fleet.urls()));
    let flags =
        "--rate 12 --duration 12s --timeout 4s --workload fixed --prompt-tokens 1000 --output-tokens 100 --json";
    let url = format!("http://{}", gateway.address);
    let load = || expediter().args(["loadgen", &url]).args(flags.split(' ')).output().unwrap();
    // The first run is the lesson.
    load();
    let output = load();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{output:?}"));
    let count = |cause: &str| {
        let mut errors = report["errors"].as_array().unwrap().iter();
        errors
            .find(|errors| errors["cause"].as_str().unwrap().contains(cause))
            .map_or(0, |it| it["count"].as_u64().unwrap())
    };
    assert!(
        count("429") > 5 * count("time") && report["requests"]["completed"].as_u64() > Some(2 * count("time")),
        "{report}"
    );
    let pool = &gateway.status()["pools"]["p"];
    assert_eq!(json!([pool["overloaded"], pool["targets"]["unserved"]["causes"]]), json!([true, ["overload"]]));
    assert_eq!(pool["tiers"][0]["unserved"]["state"], "missed");
}

#[test]
fn a_slow_replica_whose_unstreamed_clients_give_up_is_named_and_leaves() {
    let fleet = simulate(|settings| (settings.replicas, settings.profile) = (3, Profile::H200));
    let gateway = Gateway::start(&pool(&fleet.urls()));
    let slow = &fleet.urls()[0];
    let load = |seconds: &str| {
        let flags = "--unstreamed --rate 6 --timeout 4s --workload fixed --prompt-tokens 30 --output-tokens 120";
        let url = format!("http://{}", gateway.address);
        run(expediter().args(["loadgen", &url, "--duration", seconds]).args(flags.split(' ')));
    };
    load("2s");
    set_sickness(slow, Some(Sickness::Slow));
    let pool = eventually("it has left", || {
        load("5s");
        let pool = gateway.status()["pools"]["p"].take();
        pool["replicas"].to_string().contains("ejected, because it is slow").then_some(pool)
    });
    let verdict = &pool["targets"]["unserved"];
    assert!(verdict["causes"] == json!(["slow_replica"]) && verdict["why"].to_string().contains(slow), "{verdict}");
}

#[test]
fn a_request_does_not_try_every_replica_of_a_large_hung_pool() {
    let hung = quick(8);
    let spare = quick(1);
    for url in &hung.urls() {
        set_sickness(url, Some(Sickness::Silent));
    }
    let pools = pool(&hung.urls()) + &pool(&spare.urls()).replace("pools.p", "pools.spare");
    let gateway = Gateway::start(&format!("{pools}[aliases.m]\npools = {{ p = 1 }}\nfallback = ['spare']\n{JOURNAL}"));
    assert_eq!(gateway.post(COMPLETIONS, &numbered(0, json!({"stream": true}))).status(), 200);
    assert_eq!(gateway.records(1)[0]["attempts"], 3);
}
