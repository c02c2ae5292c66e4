//! A shard that has more requests than it can take does less, says so, and recovers.

use rustix::process::Signal;
use serde_json::json;

use crate::support::*;

const BURST: usize = 300;

/// One shard, for which a few rounds of its loop are too long a wait.
fn start(replicas: &[String], tenants: &str) -> Gateway {
    let shards = format!("[shards]\ncpus = {:?}\nmax_backlog = '2ms'\n", &host::cpus::allowed()[..1]);
    let pool = format!("{}tokenizer = '{}'\n", pool(replicas), tokenizer_folder());
    Gateway::start(&format!("{shards}{pool}{JOURNAL}{tenants}"))
}

/// The gateway finds all these requests at once.
fn burst(gateway: &Gateway, key: &str) -> Vec<Message> {
    let mut clients = Vec::from_iter((0..BURST).map(|_| gateway.connect()));
    for client in &mut clients {
        assert_eq!(client.send("GET /readyz HTTP/1.1\r\nHost: localhost\r\n\r\n").reply().status(), 200);
    }
    let request = post_bytes(CHAT, &bearer(key), &chat(json!({"max_tokens": 2})));
    gateway.signal(Signal::STOP);
    for client in &mut clients {
        client.send(&request);
    }
    gateway.signal(Signal::CONT);
    clients.iter_mut().map(Connection::reply).collect()
}

#[test]
fn what_a_shard_cannot_take_is_refused_and_the_page_names_the_gateway() {
    let fleet = quick(1);
    let gateway = start(&fleet.urls(), &tenant("t", ""));
    let (served, refused): (Vec<_>, Vec<_>) = burst(&gateway, "t").into_iter().partition(|it| it.status() == 200);
    assert!(!served.is_empty() && !refused.is_empty(), "{} were served", served.len());
    for reply in &refused {
        reply.expect_error(503, "gateway_busy");
        assert!(matches!(reply.header("retry-after"), Some("1" | "2")));
    }
    gateway.await_status("/pools/p/targets/unserved/causes", json!(["gateway"]));
    assert_eq!(gateway.metric(r#"errors_total{code="gateway_busy"}"#), refused.len() as f64);

    gateway.await_idle();
    assert_eq!(gateway.post_as("t", CHAT, &chat(json!({"max_tokens": 2}))).status(), 200);
}

#[test]
fn a_tier_that_may_wait_is_served_whole_with_its_prompts_estimated() {
    let fleet = quick(1);
    let tenants = format!("[tiers.patient]\nmax_queue = '10m'\n{}", tenant("t", "tier = 'patient'"));
    let gateway = start(&fleet.urls(), &tenants);
    assert!(burst(&gateway, "t").iter().all(|reply| reply.status() == 200));
    let records = gateway.records(BURST);
    let estimated = Vec::from_iter(records.iter().filter(|record| record["prompt_estimate"] == "behind"));
    assert!(!estimated.is_empty() && estimated.len() < BURST, "{} were estimated", estimated.len());
    assert!(estimated.iter().all(|record| record["backlog_ms"].is_number() && record["estimated"] == false));
    assert_eq!(gateway.metric(r#"tokenizer_fallbacks_total{cause="behind"}"#), estimated.len() as f64);
}
