//! For each way in which the simulator can let clients down, the verdict turns red and names that cause alone.

use std::collections::BTreeSet;

use clap::ValueEnum;
use loadgen::engine::{Profile, Sickness, Surprise};
use serde_json::{Value, json};

use crate::support::*;

fn start(urls: &[String], tier: &str) -> Gateway {
    Gateway::start(&format!("{}[tiers.default]\n{tier}\n", pool(urls)))
}

/// No two share a prefix.
fn stream(gateway: &Gateway, prompt_tokens: u32, output_tokens: u32) -> Connection {
    let prompt = Vec::from_iter((0..prompt_tokens).map(|_| fastrand::u32(..30_000)));
    gateway
        .send(COMPLETIONS, &json!({"prompt": prompt, "stream": true, "max_tokens": output_tokens, "ignore_eos": true}))
}

/// Keeps up the `load` until a verdict names a cause.
#[track_caller]
fn assert_blames(gateway: &Gateway, cause: &str, mut load: impl FnMut()) {
    let (causes, status) = eventually("a cause is named", || {
        load();
        let status = gateway.status();
        let verdicts = status["pools"]["p"]["targets"].as_object().unwrap().values();
        let causes = verdicts.flat_map(|verdict| verdict["causes"].as_array().unwrap()).map(Value::to_string);
        Some((BTreeSet::from_iter(causes), status.clone())).filter(|(causes, _)| !causes.is_empty())
    });
    assert_eq!(causes, [format!("{cause:?}")].into(), "{}", status["pools"]["p"]);
    assert_eq!(status["summary"]["state"], "missed");
}

#[test]
fn a_sick_replica() {
    std::thread::scope(|scope| {
        for &sickness in
            Sickness::value_variants().iter().filter(|it| !matches!(it, Sickness::Slow | Sickness::Swallows))
        {
            let test = move || {
                let fleet = simulate(|_| {});
                let gateway = start(&fleet.urls(), "ttft = '3s'\ntpot = '500ms'");
                set_sickness(&fleet.urls()[0], Some(sickness));
                let _client = stream(&gateway, 9, 9);
                assert_blames(&gateway, "sick_replica", || {});
            };
            std::thread::Builder::new().name(format!("{sickness:?}")).spawn_scoped(scope, test).unwrap();
        }
    });
}

/// Its steps take 53 ms, which a busy host changes little.
fn large_model(change: impl FnOnce(&mut loadgen::sim::Settings)) -> loadgen::sim::Fleet {
    simulate(|settings| {
        settings.profile = Profile::Llama70bTp2;
        change(settings);
    })
}

#[test]
fn a_replica_that_turns_slow() {
    let fleet = large_model(|_| {});
    let gateway = start(&fleet.urls(), "tpot = '150ms'");
    assert_eq!(stream(&gateway, 9, 120).reply().status(), 200);
    set_sickness(&fleet.urls()[0], Some(Sickness::Slow));
    assert_blames(&gateway, "slow_replica", || {
        drop([(); 4].map(|()| stream(&gateway, 9, 24)).map(|mut it| it.reply()))
    });
}

#[test]
fn a_slowdown() {
    // With this seed it begins within half a minute.
    let fleet = large_model(|settings| (settings.surprise, settings.seed) = (Some(Surprise::Slowdown), 169));
    let gateway = start(&fleet.urls(), "tpot = '85ms'");
    assert_blames(&gateway, "slow_replica", || {
        drop([(); 4].map(|()| stream(&gateway, 9, 80)).map(|mut it| it.reply()))
    });
}

#[test]
fn a_delay_in_front_of_the_engine() {
    let fleet = large_model(|settings| settings.surprise = Some(Surprise::Delay));
    let gateway = start(&fleet.urls(), "ttft = '1s'");
    // Another stream opens with each of the engine's steps, which this one shows.
    let mut steps = stream(&gateway, 2, 2_000);
    steps.head();
    let mut clients = Vec::new();
    assert_blames(&gateway, "delay", || {
        clients.push(stream(&gateway, 2, 600));
        steps.chunk().expect("the stream outlasts the test");
    });
}

#[test]
fn load_that_bypasses_the_gateway() {
    let fleet = large_model(|settings| settings.surprise = Some(Surprise::Bypass));
    let gateway = start(&fleet.urls(), "tpot = '70ms'");
    assert_blames(&gateway, "bypass", || drop(stream(&gateway, 9, 20).reply()));
}

#[test]
fn a_cold_cache() {
    let fleet = large_model(|_| {});
    let gateway = start(&fleet.urls(), "ttft = '20s'");
    for _ in 0..3 {
        stream(&gateway, 3_000, 40).reply();
    }
    gateway.reload(&format!("{}[tiers.default]\nttft = '500ms'\n", pool(&fleet.urls())));
    assert_blames(&gateway, "cold_cache", || drop(stream(&gateway, 3_900, 1).reply()));
}

#[test]
fn overload() {
    let fleet = simulate(|settings| settings.kv_tokens = Some(8_000));
    let gateway = start(&fleet.urls(), "ttft = '2s'");
    let _clients = [(); 40].map(|()| stream(&gateway, 1_000, 600));
    assert_blames(&gateway, "overload", || {});
}

#[test]
fn a_quota() {
    let fleet = quick(1);
    let gateway = start(&fleet.urls(), "requests_per_minute = 1");
    assert_blames(&gateway, "quota", || drop(stream(&gateway, 9, 1).reply()));
    assert_eq!(gateway.status()["tenants"]["anonymous"]["recent"]["refusals"], json!({"requests_per_minute": 1}));
}

#[test]
fn a_wait_counts_once_while_it_is_open_and_as_unserved_when_it_is_given_up() {
    let mock = Mock::start();
    let gateway = start(std::slice::from_ref(&mock.url), "ttft = '100ms'");
    let (client, _exchange) = (stream(&gateway, 9, 9), mock.next());
    let missed = || gateway.metric(r#"target_requests_total{pool="p",target="ttft",result="missed",tier="default""#);
    gateway.await_status("/pools/p/tiers/0/ttft/state", "missed");
    drop(client);
    gateway.await_status("/pools/p/targets/unserved/state", "missed");
    assert_eq!([missed(), gateway.metric("unserved_total")], [1.0, 1.0]);
}
