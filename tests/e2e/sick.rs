//! Replicas that pass `/health` and still fail their requests.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use loadgen::engine::Sickness;
use loadgen::sim::Fleet;
use serde_json::{Value, json};

use crate::support::*;

const JOURNAL: &str = "[usage]\npath = 'usage'\n";
const CLIENTS: u32 = 8;

/// A stream of a prompt that shares nothing with any other number's.
fn unrelated(number: u32) -> Value {
    completion(number * 40..number * 40 + 40, json!({"stream": true, "max_tokens": 10}))
}

fn paced(replicas: usize) -> Fleet {
    simulate(|settings| (settings.replicas, settings.fixed_pace) = (replicas, Some(Duration::from_millis(10))))
}

/// Whether a whole answer came before the client had heard nothing for `patience`.
fn is_answered(gateway: &Gateway, key: &str, request: &Value, patience: Duration) -> bool {
    let mut client = TcpStream::connect(&gateway.address).unwrap();
    client.set_read_timeout(Some(patience)).unwrap();
    client.write_all(post_bytes(COMPLETIONS, &(bearer(key) + "Connection: close\r\n"), request).as_bytes()).unwrap();
    let mut reply = String::new();
    client.read_to_string(&mut reply).is_ok() && reply.contains(r#""finish_reason":"length""#)
}

/// Keeps a few clients asking until `wait` returns. Gives the requests that were sent, and those not answered.
fn under_load(gateway: &Gateway, patience: Duration, wait: impl FnOnce()) -> (u32, u32) {
    static NUMBER: AtomicU32 = AtomicU32::new(0);
    let (is_over, sent, unanswered) = (AtomicBool::new(false), AtomicU32::new(0), AtomicU32::new(0));
    std::thread::scope(|scope| {
        let ask = || {
            while !is_over.load(Relaxed) {
                sent.fetch_add(1, Relaxed);
                let request = unrelated(NUMBER.fetch_add(1, Relaxed) % 5_000);
                unanswered.fetch_add((!is_answered(gateway, "good", &request, patience)).into(), Relaxed);
            }
        };
        for _ in 0..CLIENTS {
            scope.spawn(ask);
        }
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(wait));
        is_over.store(true, Relaxed);
        outcome.unwrap();
    });
    (sent.into_inner(), unanswered.into_inner())
}

fn await_more_answers(gateway: &Gateway, count: u64) {
    let completed = || gateway.status()["pools"]["p"]["requests"]["completed"].as_u64().unwrap();
    let enough = completed() + count;
    eventually("more requests are answered", || (completed() >= enough).then_some(()));
}

fn ejections(gateway: &Gateway) -> Vec<String> {
    gateway.log().lines().filter(|line| line.contains("ejected")).map(str::to_owned).collect()
}

#[test]
fn a_replica_that_breaks_its_streams_leaves_and_never_draws_more_than_its_share() {
    for sickness in [Sickness::Breaks, Sickness::Aborts, Sickness::Stalls] {
        let fleet = paced(8);
        set_sickness(&fleet.urls()[0], Some(sickness));
        let gateway = Gateway::start(&pool(&fleet.urls()));
        let (sent, unanswered) = under_load(&gateway, Duration::from_secs(4), || {
            gateway.await_status("/pools/p/replicas/0/rotation", "ejected");
            await_more_answers(&gateway, 100);
        });
        assert!((1..=sent / 8).contains(&unanswered), "{sickness:?}: {unanswered} of {sent}");
        assert!(ejections(&gateway).iter().all(|line| line.contains(&fleet.urls()[0])), "{sickness:?}");
    }
}

#[test]
fn a_replica_that_fails_before_any_output_leaves_unseen_and_earns_its_way_back() {
    for sickness in [Sickness::Errors, Sickness::Declines, Sickness::Nonsense, Sickness::Silent] {
        let fleet = paced(if sickness == Sickness::Declines { 2 } else { 4 });
        set_sickness(&fleet.urls()[0], Some(sickness));
        // With so few retries, a replica that stayed in rotation would soon be seen.
        let gateway = Gateway::start(&format!("{}retry_burst = 30\nretry_ratio = 0.0", pool(&fleet.urls())));
        let (_, unanswered) = under_load(&gateway, PATIENCE, || {
            gateway.await_log("ejected");
            await_more_answers(&gateway, 100);
            assert_ne!(gateway.status()["pools"]["p"]["replicas"][0]["rotation"], "in");
            set_sickness(&fleet.urls()[0], None);
            gateway.await_status("/pools/p/replicas/0/rotation", "in");
        });
        assert_eq!(unanswered, 0, "{sickness:?}");
    }
}

#[test]
fn a_replica_whose_answers_are_far_too_slow_leaves() {
    let fleet = paced(4);
    let gateway = Gateway::start(&format!("{}[tiers.default]\ntpot = '50ms'", pool(&fleet.urls())));
    // All at once, or the first slow answer would send the rest elsewhere.
    under_load(&gateway, PATIENCE, || await_more_answers(&gateway, 40));
    set_sickness(&fleet.urls()[0], Some(Sickness::Slow));
    let _burst = Vec::from_iter((0..32).map(|number| gateway.send(COMPLETIONS, &unrelated(6_000 + number))));
    under_load(&gateway, PATIENCE, || gateway.await_status("/pools/p/replicas/0/rotation", "ejected"));
}

#[test]
fn a_conversation_does_not_hang_twice_on_one_replica() {
    let mocks = Mock::serving(4);
    let gateway = Gateway::start(&pool(&Vec::from_iter(mocks.iter().map(|mock| &mock.url))));
    let conversation = completion(0..1_000, json!({"stream": true}));
    let (client, silent) = (gateway.send(COMPLETIONS, &conversation), mocks[0].next());
    let index = mocks.iter().position(|mock| mock.url == silent.replica()).unwrap();
    gateway.await_status(&format!("/pools/p/replicas/{index}/failures"), 1);
    drop(client);
    gateway.await_idle();
    let _client = gateway.send(COMPLETIONS, &conversation);
    assert_ne!(mocks[0].next().replica(), silent.replica());
}

#[test]
fn a_tenant_whose_clients_give_up_at_once_ejects_nobody() {
    let fleet = simulate(|settings| {
        (settings.replicas, settings.fixed_pace) = (4, Some(Duration::from_millis(2)));
        settings.ttft = Duration::from_millis(200);
    });
    let gateway = Gateway::start(&[pool(&fleet.urls()), tenant("good", ""), tenant("hasty", "")].concat());
    under_load(&gateway, PATIENCE, || {
        for patience in (20..180).step_by(4).map(Duration::from_millis) {
            is_answered(&gateway, "hasty", &completion(0..400, json!({"stream": true})), patience);
        }
    });
    assert_eq!(ejections(&gateway), [""; 0]);
}

#[test]
fn a_tenant_whose_streams_break_anywhere_ejects_nobody() {
    let mocks = Mock::serving(4);
    let urls = Vec::from_iter(mocks.iter().map(|mock| &mock.url));
    let gateway = Gateway::start(&[pool(&urls), tenant("good", ""), tenant("bad", "")].concat());
    for round in 0..60 {
        // One prefix, so that they all have one favourite replica.
        let poison = completion(0..2_000 + round, json!({"stream": true}));
        let mut clients = [(); 4].map(|()| gateway.send_as("bad", COMPLETIONS, &poison));
        for _ in 0..4 {
            mocks[0].next().begin_stream().event(Exchange::token("a"));
        }
        assert!(clients.iter_mut().all(|client| client.reply().text().contains("replica_failed")));
        let mut client = gateway.send_as("good", COMPLETIONS, &completion(round * 40..round * 40 + 40, json!({})));
        mocks[0].next().answer();
        assert_eq!(client.reply().status(), 200);
    }
    assert_eq!(ejections(&gateway), [""; 0]);
}

#[test]
fn a_fault_of_the_whole_pool_empties_no_pool() {
    let fleet = paced(4);
    let gateway = Gateway::start(&pool(&fleet.urls()));
    under_load(&gateway, PATIENCE, || {
        await_more_answers(&gateway, 50);
        for url in &fleet.urls() {
            set_sickness(url, Some(Sickness::Breaks));
        }
        let failed = || gateway.status()["pools"]["p"]["requests"]["failed"].as_u64();
        eventually("many have failed", || (failed() > Some(300)).then_some(()));
        assert_eq!(gateway.metric("replica_up"), 4.0);
        for url in &fleet.urls() {
            set_sickness(url, None);
        }
        await_more_answers(&gateway, 50);
    });
    assert_eq!(gateway.status()["errors"]["no_healthy_replica"], Value::Null);
}

#[test]
fn a_sleeping_engine_gets_nothing_until_it_wakes() {
    let fleet = paced(2);
    let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&fleet.urls())));
    let ask = || assert_eq!(gateway.post(COMPLETIONS, &completion(0..2_000, json!({}))).status(), 200);
    ask();
    let index = fleet.urls().iter().position(|url| gateway.records(1)[0]["replica"] == *url).unwrap();
    set_sickness(&fleet.urls()[index], Some(Sickness::Asleep));
    gateway.await_status(&format!("/pools/p/replicas/{index}/problems/0"), "asleep");
    for _ in 0..5 {
        ask();
    }
    assert!(gateway.records(6).iter().all(|record| record["attempts"] == 1));
    set_sickness(&fleet.urls()[index], None);
    gateway.await_status(&format!("/pools/p/replicas/{index}/healthy"), true);
}

#[test]
fn an_abort_or_nonsense_is_a_failed_attempt() {
    let abort =
        json!({"choices": [{"index": 0, "delta": {}, "finish_reason": "abort"}], "usage": {"prompt_tokens": 5}});
    let failures: [(bool, &dyn Fn(Exchange)); 6] = [
        (true, &|exchange| _ = exchange.begin_stream().event(Exchange::ROLE).event(&abort).event("[DONE]")),
        (true, &|exchange| _ = exchange.begin_stream().event("<html>")),
        (true, &|exchange| _ = exchange.begin_stream().event(Exchange::ROLE).event("[DONE]")),
        (false, &|exchange| exchange.respond(200, "", &abort)),
        (false, &|exchange| exchange.respond(200, "", "<html>")),
        (false, &|exchange| exchange.respond(200, "", r#"{"status":"ok"}"#)),
    ];
    for (is_streamed, fail) in failures {
        let mocks = Mock::serving(2);
        let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&[&mocks[0].url, &mocks[1].url])));
        let mut client = gateway.send(CHAT, &chat(json!({"stream": is_streamed})));
        fail(mocks[0].next());
        if is_streamed {
            mocks[0].next().begin_stream().end_stream(7, 3);
        } else {
            mocks[0].next().answer();
        }
        assert_eq!((client.reply().status(), &gateway.records(1)[0]["output_tokens"]), (200, &json!(3)));
        assert_eq!(gateway.records(1)[0]["attempts"], 2);
    }
}

#[test]
fn a_request_goes_where_its_context_fits() {
    let [short, long] = [2_048, 8_192].map(|context| simulate(|settings| settings.max_model_len = Some(context)));
    let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&[short.urls(), long.urls()].concat())));
    for start in (0..20).map(|conversation| conversation * 5_000) {
        for tokens in [40, 2_100] {
            let reply = gateway.post(COMPLETIONS, &completion(start..start + tokens, json!({"max_tokens": 1})));
            assert_eq!(reply.status(), 200, "{}", reply.text());
        }
    }
    assert!(gateway.records(40).iter().any(|record| record["replica"] == short.urls()[0]));
    let _long_answer = gateway.send(COMPLETIONS, &completion(0..40, json!({"max_tokens": 4_000})));
    gateway.await_status("/pools/p/replicas/1/ledger/sequences", 1);
}

#[test]
fn unrelated_requests_are_spread_over_idle_replicas() {
    let fleet = simulate(|settings| settings.replicas = 4);
    let gateway = Gateway::start(&format!("{}{JOURNAL}", pool(&fleet.urls())));
    // The second forty are too short for a block. No answer shows a replica's speed, so a busy host makes none look faster.
    for (number, tokens) in (0..80).map(|number| (number, if number < 40 { 300 } else { 5 })) {
        let request = completion(number * 300..number * 300 + tokens, json!({"max_tokens": 7}));
        assert_eq!(gateway.post(COMPLETIONS, &request).status(), 200);
    }
    for records in gateway.records(80).chunks(40) {
        let mut shares = BTreeMap::<_, u32>::new();
        for record in records {
            *shares.entry(record["replica"].as_str()).or_default() += 1;
        }
        assert!(shares.len() >= 3 && shares.values().all(|&share| share <= 24), "{shares:?}");
    }
}
