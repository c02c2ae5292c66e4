//! What the gateway believes a replica has cached, with and without KV events.

use std::io::Write;
use std::ops::Range;

use rmpv::Value as Pack;
use serde_json::{Value, json};

use crate::support::*;

const EVENTS: &str = "/pools/p/replicas/0/kv_events";
const ADAPTERS: &str = "[pools.p.adapters.a]\npath = '/a'\n[pools.p.adapters.b]\npath = '/b'\n";

/// Four whole blocks and one token, shared with no other number.
fn prompt(number: u32) -> Range<u32> {
    number * 1000..number * 1000 + 65
}

/// Sends a request, which `replica` serves, and gives the cached tokens that were predicted and reported.
fn forecast(gateway: &Gateway, request: &Value, replica: impl FnOnce()) -> [u32; 2] {
    let totals = || {
        gateway.await_status("/pools/p/replicas/0/ledger/sequences", 0);
        ["predicted", "actual"].map(|kind| gateway.metric(&format!("cached_tokens_total{{pool=\"p\",kind=\"{kind}\"")))
    };
    let (before, mut client) = (totals(), gateway.send(COMPLETIONS, request));
    replica();
    assert_eq!(client.reply().status(), 200);
    let after = totals();
    [0, 1].map(|kind| (after[kind] - before[kind]) as u32)
}

/// A gateway in front of one scripted replica.
struct Rig {
    gateway: Gateway,
    mock: Mock,
}

impl Rig {
    fn start(config: &str, sources: Value) -> Self {
        let mock = Mock::start();
        mock.set_page("/kv_event_sources", if sources.is_null() { 404 } else { 200 }, &sources.to_string());
        Self { gateway: Gateway::start(&format!("{}kv_tokens = 3200\n{config}", pool(&[&mock.url]))), mock }
    }

    /// Asking also teaches the gateway the prompt.
    fn predicts(&self, tokens: Range<u32>) -> u32 {
        let usage = json!({"prompt_tokens": 1, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 0}});
        let replica = || self.mock.next().respond(200, "", &json!({"choices": [], "usage": usage}));
        forecast(&self.gateway, &completion(tokens, json!({})), replica)[0]
    }

    /// Sends unique prompts that total ten times the replica's KV cache.
    fn flood(&self) {
        for number in 100..116 {
            let mut client = self.gateway.send(COMPLETIONS, &completion(number * 2000..(number + 1) * 2000, json!({})));
            self.mock.next().answer();
            assert_eq!(client.reply().status(), 200);
        }
    }

    #[track_caller]
    fn await_events(&self, field: &str, expected: impl Into<Value>) {
        self.gateway.await_status(&format!("{EVENTS}/{field}"), expected);
    }
}

fn sources(events: &ZmqPort, replay: Option<&ZmqPort>) -> Value {
    let endpoint = |port: &ZmqPort| format!("tcp://*:{}", port.number());
    json!({"0": {"endpoint": endpoint(events), "replay_endpoint": replay.map(endpoint)}})
}

/// The engine's hash of each block is its first token.
fn stored(number: u32) -> Pack {
    let tokens = prompt(number).take(64);
    let hashes = tokens.clone().step_by(16).collect();
    event([("type", "BlockStored".into()), ("block_hashes", hashes), ("token_ids", tokens.collect())])
}

/// The prompt's last two blocks.
fn tail_removed(number: u32) -> Pack {
    removed([48, 32].map(|first| number * 1000 + first).into_iter().collect())
}

fn removed(hashes: Pack) -> Pack {
    event([("type", "BlockRemoved".into()), ("block_hashes", hashes)])
}

fn event<const N: usize>(fields: [(&str, Pack); N]) -> Pack {
    Pack::Map(fields.map(|(name, value)| (name.into(), value)).into())
}

#[test]
fn adapters_and_salts_keep_their_prefixes_apart() {
    let fleet = simulate(|_| {});
    let gateway = Gateway::start(&format!("{}{ADAPTERS}", pool(&fleet.urls())));
    let owners = [json!({"model": "a"}), json!({"model": "b"}), json!({}), json!({"cache_salt": "s"})];
    for cached in [0, 64] {
        for owner in &owners {
            assert_eq!(forecast(&gateway, &completion(prompt(1), owner.clone()), || {}), [cached; 2], "{owner}");
        }
    }
}

#[test]
fn a_replica_that_restarts_loses_its_cache_credit() {
    let rig = Rig::start("", Value::Null);
    let set_start = |time: u32| {
        rig.mock.set_page(
            "/metrics",
            200,
            &format!("process_start_time_seconds {time}\nvllm:prefix_cache_hits_total {time}"),
        );
        rig.gateway.await_status("/pools/p/replicas/0/reported/prefix_hits", time);
    };
    set_start(1);
    assert_eq!([rig.predicts(prompt(1)), rig.predicts(prompt(1))], [0, 64]);
    set_start(2);
    assert_eq!([rig.predicts(prompt(1)), rig.predicts(prompt(1))], [0, 64]);
}

#[test]
fn unique_prompts_of_ten_times_the_cache_push_the_old_ones_out() {
    let rig = Rig::start("", Value::Null);
    rig.await_events("state", "unpublished");
    rig.predicts(prompt(1));
    rig.flood();
    assert_eq!([rig.predicts(prompt(1)), rig.predicts(prompt(1))], [0, 64]);
}

#[test]
fn events_teach_one_gateway_what_another_sent_and_what_that_evicted() {
    let fleet = simulate(|settings| (settings.kv_events, settings.kv_tokens) = (Some(0), Some(1600)));
    let config = format!("{}{ADAPTERS}", pool(&fleet.urls()));
    let other = Gateway::start(&config);
    let owners = [json!({}), json!({"model": "a"}), json!({"model": "b", "cache_salt": "pepper"})];
    let requests = owners.map(|owner| completion(prompt(1), owner));
    for request in &requests {
        assert_eq!(other.post(COMPLETIONS, request).status(), 200);
    }

    let gateway = Gateway::start(&config);
    gateway.await_status(&format!("{EVENTS}/sequence"), 2);
    for request in &requests {
        assert_eq!(forecast(&gateway, request, || {}), [64, 64]);
    }
    assert_eq!(forecast(&gateway, &completion(prompt(1), json!({"model": "b"})), || {}), [0, 0]);

    gateway.await_status(&format!("{EVENTS}/sequence"), 3);
    assert_eq!(other.post(COMPLETIONS, &completion(5000..6570, json!({}))).status(), 200);
    gateway.await_status(&format!("{EVENTS}/sequence"), 4);
    assert_eq!(forecast(&gateway, &requests[0], || {}), [0, 0]);
    assert!(!gateway.log().contains("pepper"));
}

#[test]
fn a_gap_is_filled_by_a_replay() {
    let (events, replay) = (ZmqPort::bind(), ZmqPort::bind());
    let rig = Rig::start("", sources(&events, Some(&replay)));
    let mut subscriber = events.next_subscriber();
    replay.replay(0, &[(0, stored(1))]);
    subscriber.publish(1, &stored(2));
    subscriber.publish(3, &stored(3));
    replay.replay(2, &[(2, tail_removed(2)), (3, stored(3))]);
    // Had the replayed batch been applied twice, one removal would not be enough.
    subscriber.publish(4, &tail_removed(3));
    rig.await_events("sequence", 4);
    assert_eq!([1, 2, 3].map(|number| rig.predicts(prompt(number))), [64, 32, 32]);
    rig.await_events("losses", 0);
}

#[test]
fn the_block_size_of_the_events_wins_over_the_one_that_was_expected() {
    let events = ZmqPort::bind();
    let rig = Rig::start(&format!("block_size = 32\nkv_events_port = {}", events.number()), Value::Null);
    let mut first = events.next_subscriber();
    first.publish(0, &stored(1));
    let mut second = events.next_subscriber();
    second.publish(1, &stored(2));
    rig.await_events("sequence", 1);
    assert_eq!(rig.predicts(prompt(2)), 64);
}

#[test]
fn confirmed_blocks_age_only_once_events_are_lost() {
    let events = ZmqPort::bind();
    let rig = Rig::start(&format!("kv_events_port = {}", events.number()), Value::Null);
    let mut subscriber = events.next_subscriber();
    subscriber.publish(7, &stored(1));
    rig.await_events("sequence", 7);
    rig.flood();
    assert_eq!(rig.predicts(prompt(1)), 64);
    subscriber.publish(9, &stored(2));
    rig.await_events("losses", 1);
    rig.flood();
    assert_eq!([1, 2].map(|number| rig.predicts(prompt(number))), [0, 64]);
}

#[test]
fn a_publisher_that_starts_again_has_lost_its_cache() {
    for replay in [None, Some(ZmqPort::bind())] {
        let events = ZmqPort::bind();
        let rig = Rig::start("", sources(&events, replay.as_ref()));
        let mut subscriber = events.next_subscriber();
        if let Some(replay) = &replay {
            replay.replay(0, &[]);
        }
        subscriber.publish(5, &stored(1));
        rig.await_events("sequence", 5);
        drop(subscriber);

        let mut subscriber = events.next_subscriber();
        match &replay {
            Some(replay) => {
                for _ in 0..2 {
                    replay.replay(0, &[(0, stored(2))]);
                }
            }
            None => subscriber.publish(0, &stored(2)),
        }
        subscriber.publish(1, &tail_removed(2));
        rig.await_events("sequence", 1);
        assert_eq!([1, 2].map(|number| rig.predicts(prompt(number))), [0, 32]);
    }
}

#[test]
fn bad_messages_are_reported_without_their_content_and_survived() {
    let events = ZmqPort::bind();
    let rig = Rig::start("", sources(&events, None));
    let mut subscriber = events.next_subscriber();
    subscriber.publish(0, &removed("pepper".into()));
    rig.await_events("problem", "a batch has no valid `block_hashes`");
    rig.gateway.await_log("KV events are being missed");
    assert!(!rig.gateway.log().contains("pepper"));

    // The head of a frame of 2^62 bytes.
    subscriber.0.write_all(&[2, 0x40, 0, 0, 0, 0, 0, 0, 0]).unwrap();
    rig.await_events("problem", "a message is larger than 1048576 bytes");
    let mut subscriber = events.next_subscriber();
    subscriber.publish(1, &stored(1));
    rig.await_events("sequence", 1);
    assert_eq!(rig.predicts(prompt(1)), 64);
}

#[test]
fn only_the_replicas_own_address_is_connected_to() {
    let (events, elsewhere) = (ZmqPort::bind(), "127.0.0.2");
    let bystander = std::net::TcpListener::bind((elsewhere, events.number())).unwrap();
    bystander.set_nonblocking(true).unwrap();
    let _rig = Rig::start("", json!({"0": {"endpoint": format!("tcp://{elsewhere}:{}", events.number())}}));
    events.next_subscriber();
    assert!(bystander.accept().is_err());
}

#[test]
fn a_reload_switches_events_off() {
    let events = ZmqPort::bind();
    let rig = Rig::start("", sources(&events, None));
    let mut subscriber = events.next_subscriber();
    subscriber.publish(0, &stored(1));
    rig.await_events("sequence", 0);
    rig.gateway.rewrite(&format!("{}kv_tokens = 3200\nkv_events = false", pool(&[&rig.mock.url])));
    assert!(rig.gateway.order(&["reload"]).0);
    Connection::over(subscriber.0).expect_close();
    rig.await_events("state", "off");
    rig.flood();
    assert_eq!(rig.predicts(prompt(1)), 0);
}
