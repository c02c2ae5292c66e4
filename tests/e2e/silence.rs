//! What a replica's silence means: work that shows nothing, a passing stall, or nothing at all.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use loadgen::engine::Sickness;
use serde_json::{Value, json};

use crate::support::*;

const JOURNAL: &str = "[usage]\npath = 'usage'\n";
const TIER: &str = "[tiers.default]\nttft = '400ms'\ntpot = '50ms'\n";

fn numbered(number: u32, max_tokens: u32) -> Value {
    completion(number * 500..number * 500 + 500, json!({"stream": true, "max_tokens": max_tokens}))
}

/// Has the mock's counter of tokens rise with every scrape for a time, and calls `meanwhile` after each.
fn generate(gateway: &Gateway, mock: &Mock, running: u32, time: Duration, mut meanwhile: impl FnMut()) {
    let started = Instant::now();
    for tokens in (1..).take_while(|_| started.elapsed() < time) {
        let page = format!("vllm:num_requests_running {running}\nvllm:generation_tokens_total {tokens}\n");
        mock.set_page("/metrics", 200, &page);
        gateway.await_status("/pools/p/replicas/0/reported/tokens_total", tokens);
        meanwhile();
    }
}

#[test]
fn a_tool_call_that_the_parser_holds_back_completes_once() {
    // With no text before it, and with some. Either the comments or the gauge may show that it runs.
    for (text, has_comments) in [(None, true), (Some("a"), true), (Some("a"), false)] {
        let mock = Mock::start();
        let gateway = Gateway::start(&format!("{}{JOURNAL}[limits]\nsilence_timeout = '2s'", pool(&[&mock.url])));
        let mut client = gateway.send(CHAT, &chat(json!({"stream": true})));
        let mut exchange = mock.next().begin_stream();
        if let Some(text) = text {
            exchange.event(Exchange::token(text));
        }
        generate(&gateway, &mock, (!has_comments).into(), Duration::from_secs(4), || {
            if has_comments {
                exchange.chunk(": keep-alive\n\n");
            }
        });
        exchange.event(Exchange::token("call"));
        exchange.end_stream(5, 200);
        assert_eq!(client.reply().events().last(), Some(&"[DONE]"));
        let record = &gateway.records(1)[0];
        assert_eq!(json!([record["attempts"], record["output_tokens"]]), json!([1, 200]));
    }
}

#[test]
fn the_work_of_other_requests_does_not_excuse_a_silence() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}[limits]\nsilence_timeout = '1s'", pool(&[&mock.url])));
    let mut clients = [(); 3].map(|()| gateway.send(CHAT, &chat(json!({"stream": true}))));
    let _exchanges = [(); 3].map(|()| mock.next().begin_stream());
    generate(&gateway, &mock, 0, Duration::from_secs(3), || {});
    assert_eq!(gateway.metric("replica_sequences"), 0.0);
    for client in &mut clients {
        client.reply().expect_error(504, "replica_timeout");
    }
}

#[test]
fn a_thought_that_is_not_shown_counts_as_decoding() {
    // Chat tells of it by the role. On the Responses API only the engine's counters do.
    for has_role in [true, false] {
        let mock = Mock::start();
        let gateway = Gateway::start(&format!("{}{TIER}{JOURNAL}", pool(&[&mock.url])));
        let client = gateway.send(CHAT, &chat(json!({"stream": true, "include_reasoning": false})));
        let mut thinking = mock.next().begin_stream();
        if has_role {
            thinking.event(Exchange::ROLE);
        }
        generate(&gateway, &mock, 1, Duration::from_secs(3), || {});
        assert_eq!(gateway.metric("replica_pending_prefill_tokens"), 0.0);
        let mut other = gateway.send(COMPLETIONS, &completion(0..10, json!({"max_tokens": 1})));
        mock.next().answer();
        assert_eq!(other.reply().status(), 200);
        drop(client);
        assert!(gateway.records(2)[1]["output_tokens"].as_u64() > Some(0));
    }
}

#[test]
fn a_replica_that_produced_nothing_earns_nothing() {
    let (fleet, mock) = (simulate(|settings| settings.sick = Some(Sickness::Silent)), Mock::start());
    for (url, is_streamed) in [(&fleet.urls()[0], false), (&fleet.urls()[0], true), (&mock.url, false)] {
        let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&[url])));
        let client = gateway.send(CHAT, &chat(json!({"stream": is_streamed})));
        gateway.await_status("/pools/p/replicas/0/failures", 1);
        drop(client);
        let record = &gateway.records(1)[0];
        assert_eq!(
            json!([record["outcome"], record["input_tokens"], record["output_tokens"]]),
            json!(["cancelled", 0, 0])
        );
    }
}

#[test]
fn work_that_is_overdue_counts_as_more_and_not_as_done() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}{TIER}", pool(&[&mock.url])));
    // What is under test is the pace: each comes a little after the last should have been prefilled.
    let send = |number| {
        std::thread::sleep(Duration::from_millis(52));
        gateway.send(COMPLETIONS, &numbered(number, 2_000))
    };
    let _clients = Vec::from_iter((0..60).map(send));
    eventually("most are held back", || (gateway.metric("queue_waiting") >= 40.0).then_some(()));
}

#[test]
fn requests_behind_frozen_replicas_are_spread_and_served() {
    let fleet = simulate(|settings| settings.replicas = 4);
    let gateway = Gateway::start(&format!("{}{TIER}{JOURNAL}", pool(&fleet.urls())));
    for url in &fleet.urls() {
        set_sickness(url, Some(Sickness::Frozen));
    }
    // What is under test is the pace: work keeps coming for three seconds, in which no replica gives any event.
    let send = |number| {
        std::thread::sleep(Duration::from_millis(50));
        gateway.send(COMPLETIONS, &numbered(number, 200))
    };
    let mut clients = Vec::from_iter((0..60).map(send));
    for url in &fleet.urls() {
        set_sickness(url, None);
    }
    assert!(clients.iter_mut().all(|client| client.reply().events().last() == Some(&"[DONE]")));
    let records = gateway.records(60);
    let share = |url: &String| records.iter().filter(|record| record["replica"] == *url).count();
    assert!(BTreeSet::from_iter(fleet.urls().iter().map(share)).iter().all(|share| (6..=26).contains(share)));
}

#[test]
fn a_stream_behind_a_long_prefill_is_served_late_and_counted_as_a_miss() {
    let fleet = simulate(|_| {});
    let gateway = Gateway::start(&format!("{}{TIER}{JOURNAL}", pool(&fleet.urls())));
    let _long = gateway.send(COMPLETIONS, &completion(1_000..21_000, json!({"stream": true, "max_tokens": 1})));
    gateway.await_status("/pools/p/replicas/0/ledger/sequences", 1);
    // The first may wait for the stall's end. The second may not, and is sent all the same.
    let mut clients = [100, 2].map(|max_tokens| gateway.send(COMPLETIONS, &numbered(0, max_tokens)));
    assert!(clients.iter_mut().all(|client| client.reply().events().last() == Some(&"[DONE]")));
    let is_late = |record: &&Value| record["input_tokens"] == 500 && record["ttft_ms"].as_f64() > Some(400.0);
    assert_eq!(gateway.records(3).iter().filter(is_late).count(), 2);
    assert!(gateway.status()["pools"]["p"]["ttft_ms"]["p50"].as_f64() > Some(400.0));
}

#[test]
fn output_that_the_engine_hides_is_billed_when_the_client_leaves() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&[&mock.url])));
    let mut client = gateway.send(CHAT, &chat(json!({"stream": true, "max_tokens": 50})));
    let mut exchange = mock.next().begin_stream();
    let usage = json!({"prompt_tokens": 5, "completion_tokens": 1});
    exchange.event(json!({"choices": [{"delta": {"content": "a"}}], "usage": usage}));
    client.head();
    generate(&gateway, &mock, 1, Duration::from_secs(3), || {});
    drop(client);
    assert_eq!(bill(&gateway.records(1)[0]), json!([5, null, 50, true]));
}
