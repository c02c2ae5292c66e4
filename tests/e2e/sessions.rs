//! Agents whose sessions fill a replica's cache.

use serde_json::{Value, json};

use crate::support::*;

const SESSIONS: &str = "/pools/p/sessions";

fn turn(session: u32, tokens: u32) -> Value {
    completion(session * 10_000..session * 10_000 + tokens, json!({"stream": true}))
}

fn answer(exchange: Exchange, mut client: Connection) {
    let mut exchange = exchange.begin_stream();
    exchange.event(json!({"choices": [{"index": 0, "text": "a"}]}));
    exchange.end_stream(1, 1);
    assert_eq!(client.reply().status(), 200);
}

/// Three sessions have had three turns each, and fill a cache of 3,200 tokens.
fn crowded(config: &str, mock: &Mock) -> Gateway {
    let gateway = Gateway::start(&format!("{}kv_tokens = 3200\n{config}", pool(&[&mock.url])));
    gateway.await_status("/pools/p/replicas/0/sessions/remembered_tokens", 3_200);
    for tokens in [800, 900, 1_000] {
        for session in 0..3 {
            let client = gateway.send(COMPLETIONS, &turn(session, tokens));
            answer(mock.next(), client);
        }
    }
    gateway.await_status(&format!("{SESSIONS}/resident"), 3);
    gateway
}

#[test]
fn a_cold_turn_is_held_with_signs_of_life_while_a_chat_goes_past() {
    let mock = Mock::start();
    let gateway = crowded(&format!("{JOURNAL}[limits]\nkeep_alive_interval = '200ms'\n"), &mock);
    let first = gateway.send(COMPLETIONS, &turn(7, 800));
    let prefilling = mock.next();
    let mut held = gateway.send(COMPLETIONS, &turn(8, 801));
    let head = held.head();
    assert!(head.status() == 200 && held.chunk().unwrap().starts_with(':'));
    gateway.await_status(&format!("{SESSIONS}/waiting"), 1);
    assert_eq!(gateway.metric(r#"sessions{pool="p",state="waiting"}"#), 1.0);

    let chat = gateway.send(COMPLETIONS, &turn(9, 20));
    let passed = mock.next();
    assert_eq!(passed.request.json()["prompt"].as_array().unwrap().len(), 20);
    answer(passed, chat);
    answer(prefilling, first);
    let mut exchange = mock.next().begin_stream();
    exchange.event(json!({"choices": [{"index": 0, "text": "a"}]}));
    exchange.end_stream(1, 1);
    let id = head.header("x-request-id").unwrap().to_owned();
    assert_eq!(held.finish(head).events().last(), Some(&"[DONE]"));
    gateway.records(12);
    assert!(gateway.must(&format!("explain {id}")).contains("It was held"));
}

#[test]
fn sessions_outlast_a_reload_and_an_upgrade() {
    let mock = Mock::start();
    let gateway = crowded("", &mock);
    gateway.reload(&format!("{}kv_tokens = 3200\naliases = ['other']\n", pool(&[&mock.url])));
    let _successor = gateway.upgrade();
    eventually("the successor serves", || (gateway.status()["process_id"] != gateway.process.id()).then_some(()));
    gateway.await_status("/pools/p/replicas/0/sessions/resident", 3);
}

#[test]
fn another_gateway_knows_the_sessions() {
    let redis = Redis::start();
    let mock = Mock::start();
    let config = format!("[quota]\nredis = '{}'\n", redis.url());
    let start = || Gateway::start(&format!("{}kv_tokens = 3200\n{config}", pool(&[&mock.url])));
    let gateways = [start(), start()];
    for gateway in &gateways {
        eventually("they hear each other", || (gateway.metric("gossip_gateways") == 1.0).then_some(()));
    }
    for (gateway, tokens) in gateways.iter().cycle().zip([800, 900, 1_000]) {
        let client = gateway.send(COMPLETIONS, &turn(0, tokens));
        answer(mock.next(), client);
    }
    for gateway in &gateways {
        gateway.await_status(&format!("{SESSIONS}/resident"), 1);
    }
}

#[test]
fn the_load_generators_agents_show_a_replicas_host_memory() {
    let flags = "--agents 8 --max-prompt-tokens 4000 --output-tokens 2 --max-pause 100ms --duration 4s --json";
    let fleet = simulate(|settings| {
        settings.kv_tokens = Some(8_192);
        settings.host_kv_tokens = 100_000;
        settings.kv_events = Some(0);
    });
    let gateway = Gateway::start(&pool(&fleet.urls()));
    gateway.await_status("/pools/p/replicas/0/kv_events/state", "subscribed");
    let url = format!("http://{}", gateway.address);
    let output = expediter().arg("loadgen").arg(url).args(flags.split(' ')).output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(report["errors"] == json!([]) && report["requests"]["completed"].as_u64() > Some(0), "{report}");
    eventually("host memory is known", || (gateway.metric("replica_remembered_tokens") > 8_192.0).then_some(()));
}
