//! Gateways that share a Redis share their picture of the fleet.

use std::collections::{BTreeMap, BTreeSet};

use rustix::process::Signal;
use scheduler::gossip::Bulletin;
use serde_json::{Value, json};

use crate::support::*;

const STREAM: &str = "expediter:v1:gossip";
const REPLICA: &str = "/pools/p/replicas/0";
const OTHER: &str = "/other_gateways/0";

/// `redis` is the value of the key of that name.
fn start(name: &str, config: &str, redis: &str) -> Gateway {
    Gateway::start(&format!("name = '{name}'\n{config}[quota]\nredis = {redis}\n"))
}

fn url_of(redis: &Redis) -> String {
    format!("'{}'", redis.url())
}

fn pair(config: &str, redis: &str) -> [Gateway; 2] {
    let [a, b] = ["a", "b"].map(|name| start(name, config, redis));
    await_each_other(&a, &b);
    [a, b]
}

fn await_each_other(a: &Gateway, b: &Gateway) {
    a.await_status(&format!("{OTHER}/name"), "b");
    b.await_status(&format!("{OTHER}/name"), "a");
}

/// Sends a request through `a`, and sees `b` count it until it ends.
fn load_is_heard(a: &Gateway, b: &Gateway, mock: &Mock) {
    let mut client = a.send(COMPLETIONS, &completion(0..100, json!({})));
    let exchange = mock.next();
    b.await_status(&format!("{REPLICA}/other_gateways/sequences"), 1);
    exchange.answer();
    assert_eq!(client.reply().status(), 200);
    b.await_status(&format!("{REPLICA}/other_gateways/sequences"), 0);
}

/// Waits until `reader` has heard all that `sender` has said so far.
fn await_hearing(sender: &Gateway, reader: &Gateway) {
    let _open = sender.send(COMPLETIONS, &completion(0..1, json!({"stream": true, "max_tokens": 4_000})));
    eventually("its stream is heard of", || {
        (reader.status()["other_gateways"]
            .as_array()?
            .iter()
            .any(|other| other["pools"]["p"]["load"]["kv_tokens"].as_u64() > Some(0)))
        .then_some(())
    });
}

/// The number of engines whose prefix maps have been sent to the gateway of this name.
fn maps_sent_to(name: &str, redis: &Redis) -> usize {
    let entries: Vec<(String, BTreeMap<String, Vec<u8>>)> = redis.run(&format!("XRANGE {STREAM} - +"));
    let mut id = Value::Null;
    let mut engines = BTreeSet::new();
    for (_, fields) in &entries {
        for bulletin in rmp_serde::from_slice::<Vec<Bulletin>>(&fields["bulletins.1"]).unwrap() {
            let bulletin = json!(bulletin);
            if fields["name"] == name.as_bytes() {
                id = bulletin["sender"].clone();
            }
            let answers = bulletin["answers"].as_array().unwrap().iter().filter(|answer| answer["to"] == id);
            engines.extend(answers.map(|answer| answer["engine"].to_string()));
        }
    }
    engines.len()
}

#[test]
fn a_conversation_finds_its_cache_through_any_gateway_and_through_a_new_one() {
    let fleet = simulate(|settings| settings.replicas = 6);
    let redis = Redis::start();
    let [a, b] = pair(&pool(&fleet.urls()), &url_of(&redis));
    // They share their first 256 tokens, by which gateways would agree on a replica without a word.
    let turn = |number: u32, tokens: u32| {
        let prompt = Vec::from_iter((0..256).chain(number * 5_000..number * 5_000 + tokens));
        completion(0..0, json!({"prompt": prompt}))
    };
    let hits = |gateway: &Gateway, tokens| {
        let mut clients = Vec::from_iter((1..=6).map(|number| gateway.send(COMPLETIONS, &turn(number, tokens))));
        let usages = clients.iter_mut().map(|client| client.reply().json()["usage"].take());
        Vec::from_iter(usages.map(|usage| usage["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()))
    };
    let predicted = |gateway: &Gateway| gateway.metric("cached_tokens_total{pool=\"p\",kind=\"predicted\"");
    hits(&a, 2_048);
    await_hearing(&a, &b);
    assert_eq!(hits(&b, 2_100), [2_304; 6]);
    eventually("every hit was foreseen", || (predicted(&b) == 6.0 * 2_304.0).then_some(()));

    let c = start("c", &pool(&fleet.urls()), &url_of(&redis));
    eventually("an older gateway has sent it every map", || (maps_sent_to("c", &redis) == 6).then_some(()));
    c.await_status("/other_gateways/1/name", "b");
    await_hearing(&b, &c);
    assert_eq!(hits(&c, 2_200), [2_352; 6]);
    eventually("every hit was foreseen", || (predicted(&c) == 6.0 * 2_352.0).then_some(()));
}

#[test]
fn status_tells_a_gateways_load_from_foreign_load_until_that_gateway_dies() {
    let mock = Mock::start();
    let redis = Redis::start();
    let [a, b] = pair(&pool(&[&mock.url]), &url_of(&redis));
    let secret = "the words of a private prompt, which are long enough for several blocks. ".repeat(9);
    let _client = a.send(CHAT, &chat(json!({"messages": [{"role": "user", "content": secret}]})));
    let _exchange = mock.next();
    mock.set_page("/metrics", 200, "vllm:num_requests_running 3\nvllm:num_requests_waiting 0\n");
    b.await_status(&format!("{OTHER}/pools/p/load/sequences"), 1);
    b.await_status(&format!("{REPLICA}/foreign_sequences"), 2);
    assert_eq!(
        ["replica_other_gateways_sequences", "gossip_gateways", "gossip_healthy"].map(|it| b.metric(it)),
        [1.0; 3]
    );
    let entries: Vec<(String, Vec<Vec<u8>>)> = redis.run(&format!("XRANGE {STREAM} - +"));
    assert!(entries.iter().all(|(_, fields)| !String::from_utf8_lossy(&fields.concat()).contains("private")));
    assert!(redis.run::<i64>(&format!("TTL {STREAM}")) > 0);

    a.signal(Signal::KILL);
    b.await_status(&format!("{REPLICA}/foreign_sequences"), 3);
    b.await_status("/other_gateways", json!([]));
}

#[test]
fn a_higher_tier_on_another_gateway_gets_the_next_room() {
    let mock = Mock::start();
    let redis = Redis::start();
    let tiers = "kv_tokens = 1000\n[tiers.high]\npriority = 10\n";
    let config = [pool(&[&mock.url]), tiers.to_owned(), tenant("low", ""), tenant("high", "tier = 'high'")].concat();
    let [a, b] = pair(&config, &url_of(&redis));
    let large = |number: u32| completion(number * 1000..number * 1000 + 600, json!({"stream": true}));
    let _first = a.send_as("low", COMPLETIONS, &large(0));
    let occupant = mock.next();
    b.await_status(&format!("{REPLICA}/other_gateways/sequences"), 1);
    let _high = b.send_as("high", COMPLETIONS, &large(1));
    a.await_status(&format!("{OTHER}/pools/p/has_waiters"), true);
    let _low = a.send_as("low", COMPLETIONS, &large(2));
    a.await_status("/pools/p/waiting", 1);
    occupant.begin_stream().end_stream(600, 1);
    assert_eq!(mock.next().request.json()["prompt"][0], 1000);
}

#[test]
fn requests_go_on_while_redis_hangs_or_is_gone_and_sharing_returns_with_it() {
    let mock = Mock::start();
    let mut redis = Redis::start();
    let [a, b] = pair(&pool(&[&mock.url]), &url_of(&redis));
    let _client = a.send(COMPLETIONS, &completion(0..100, json!({})));
    let exchange = mock.next();
    b.await_status(&format!("{REPLICA}/other_gateways/sequences"), 1);
    redis.freeze();
    b.await_status(&format!("{REPLICA}/other_gateways/sequences"), 0);
    exchange.answer();
    let mut client = b.send(COMPLETIONS, &completion(0..100, json!({})));
    mock.next().answer();
    assert_eq!(client.reply().status(), 200);
    b.await_log("the fleet's load is not being shared");

    redis.restart();
    await_each_other(&a, &b);
    load_is_heard(&a, &b, &mock);
    redis.run::<()>("FLUSHALL");
    load_is_heard(&a, &b, &mock);
    b.await_status("/gossip_problem", Value::Null);
}

#[test]
fn other_fleets_other_versions_and_rubbish_confuse_nobody() {
    let mock = Mock::start();
    let redis = Redis::start();
    let other_model = pool(&[&mock.url]).replace("'m'", "'n'");
    let stranger = start("another fleet", &other_model, &url_of(&redis));
    let [a, b] = pair(&pool(&[&mock.url]), &url_of(&redis));
    let listed = eventually("the unreadable ones are listed", || {
        redis.run::<String>(&format!("XADD {STREAM} * rubbish 1"));
        redis.run::<String>(&format!("XADD {STREAM} * process 1 name later bulletins.2 x"));
        redis.run::<String>(&format!("XADD {STREAM} * process 2 name mangled bulletins.1 x"));
        let others = b.status()["other_gateways"].take();
        (others.as_array()?.len() >= 3).then_some(others)
    });
    let summary = Vec::from_iter(listed.as_array().unwrap().iter().map(|it| json!([it["name"], it["is_understood"]])));
    assert_eq!(json!(summary), json!([["a", true], ["later", false], ["mangled", false]]));
    load_is_heard(&a, &b, &mock);
    assert_eq!(stranger.metric("gossip_gateways"), 0.0);
}

#[test]
fn the_same_url_is_another_replica_if_its_process_is_another() {
    let mock = Mock::start();
    let page = |start: u32| format!("vllm:num_requests_running 0\nprocess_start_time_seconds {start}\n");
    mock.set_page("/metrics", 200, &page(1));
    let redis = Redis::start();
    let [a, b] = pair(&pool(&[&mock.url]), &url_of(&redis));
    // With its poller as good as stopped, this one goes on meaning the first process.
    let slow =
        Gateway::full_config(&format!("name = 'slow'\n{}[quota]\nredis = '{}'\n", pool(&[&mock.url]), redis.url()));
    let slow = Gateway::start_exactly(&slow.replace("'100ms'", "'1h'"), &mut expediter());
    b.await_status("/other_gateways/1/name", "slow");
    mock.set_page("/metrics", 200, &page(2));
    slow.await_status("/other_gateways", json!([]));
    await_each_other(&a, &b);
    load_is_heard(&a, &b, &mock);
}

#[test]
fn the_documented_acl_is_enough_and_a_lesser_one_is_named() {
    let page = include_str!("../../docs/redis.md");
    let rule = page.lines().find(|line| line.starts_with("ACL SETUSER")).unwrap();
    let mock = Mock::start();
    let redis = Redis::start();
    redis.run::<()>(rule);
    redis.run::<()>("ACL SETUSER expediter -xread");
    let url = url_of(&redis).replace("://", "://expediter:PASSWORD@");
    let [a, b] = ["a", "b"].map(|name| start(name, &pool(&[&mock.url]), &url));
    eventually("the page says so", || a.status()["summary"]["troubles"].to_string().contains("xread").then_some(()));
    let (_, findings) =
        run(expediter().args(["check", "--no-inference", "--config"]).arg(a.folder.path().join("expediter.toml")));
    assert!(findings.contains("xread"), "{findings}");
    redis.run::<()>(rule);
    await_each_other(&a, &b);
    load_is_heard(&a, &b, &mock);
}

#[test]
fn it_works_in_a_cluster() {
    let mock = Mock::start();
    let nodes = Redis::start_cluster(&Security::default());
    let [a, b] = pair(&pool(&[&mock.url]), &format!("{{ cluster = ['{}'] }}", nodes[0].url()));
    load_is_heard(&a, &b, &mock);
}

#[test]
fn it_follows_a_failover_under_sentinel() {
    let mock = Mock::start();
    let mut primary = Redis::start();
    let _replica = primary.start_replica();
    let sentinel = primary.start_sentinel();
    let [a, b] = pair(&pool(&[&mock.url]), &format!("{{ sentinels = ['{}'], primary = 'main' }}", sentinel.url()));
    primary.kill();
    b.await_log("the fleet's load is being shared again");
    load_is_heard(&a, &b, &mock);
}
