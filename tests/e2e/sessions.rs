//! Agents whose sessions fill a replica's cache.

use serde_json::{Value, json};

use crate::support::*;

const SESSIONS: &str = "/pools/p/sessions";

fn turn(session: u32, tokens: u32) -> Value {
    completion(session..session + tokens, json!({"stream": true}))
}

fn answer(exchange: Exchange, mut client: Connection) {
    let mut exchange = exchange.begin_stream();
    exchange.event(json!({"choices": [{"index": 0, "text": "a"}]}));
    exchange.end_stream(1, 1);
    assert_eq!(client.reply().status(), 200);
}

/// A replica whose cache three long histories mostly fill.
fn replica() -> (Mock, String) {
    let mock = Mock::start();
    mock.set_page("/v1/models", 200, &json!({"data": [{"id": "m", "max_model_len": 200_000}]}).to_string());
    let config = format!("{}kv_tokens = 400_000\n", pool(&[&mock.url]));
    (mock, config)
}

/// Three sessions have had four turns each, whose prefill would take longer than a minute with no cache.
fn crowded(config: &str, mock: &Mock) -> Gateway {
    let gateway = Gateway::start(config);
    gateway.await_status("/pools/p/replicas/0/sessions/remembered_tokens", 400_000);
    for tokens in [97_000, 98_000, 99_000, 100_000] {
        for session in 0..3 {
            // An answer that is not streamed does not show how quick the mock is.
            let mut client = gateway.send(COMPLETIONS, &completion(session..session + tokens, json!({})));
            mock.next().answer();
            assert_eq!(client.reply().status(), 200);
        }
    }
    gateway.await_status(&format!("{SESSIONS}/resident"), 3);
    gateway
}

#[test]
fn a_cold_turn_is_held_with_signs_of_life_while_a_chat_goes_past() {
    let (mock, config) = replica();
    let gateway = crowded(&format!("{config}{JOURNAL}[limits]\nkeep_alive_interval = '200ms'\n"), &mock);
    let first = gateway.send(COMPLETIONS, &turn(7, 20_000));
    let prefilling = mock.next();
    let mut held = gateway.send(COMPLETIONS, &turn(8, 20_001));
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
    gateway.records(15);
    assert!(gateway.must(&format!("explain {id}")).contains("It was held"));
}

#[test]
fn sessions_outlast_a_reload_and_an_upgrade() {
    let (mock, config) = replica();
    let gateway = crowded(&config, &mock);
    gateway.reload(&format!("{config}aliases = ['other']\n"));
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
    for (session, gateway) in (0..).zip(&gateways) {
        for tokens in [800, 900, 1_000] {
            let client = gateway.send(COMPLETIONS, &turn(session, tokens));
            answer(mock.next(), client);
        }
    }
    for gateway in &gateways {
        gateway.await_status(&format!("{SESSIONS}/resident"), 2);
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
