//! Admission, the queue, and what the router knows of each replica's load.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::*;

const WAITING: &str = "/pools/p/waiting";

/// A stream of which a replica of [`small`] holds one at a time. [`number_of`] gives its number back.
fn large(number: u32) -> Value {
    completion(number * 1000..number * 1000 + 600, json!({"stream": true}))
}

fn number_of(exchange: &Exchange) -> u64 {
    exchange.request.json()["prompt"][0].as_u64().unwrap() / 1000
}

fn small(mock: &Mock) -> String {
    format!("{}kv_tokens = 1000\n", pool(&[&mock.url]))
}

/// A gateway whose one replica is full until [`Self::release`].
struct Full {
    gateway: Gateway,
    mock: Mock,
    occupant: Option<(Connection, Exchange)>,
}

impl Full {
    fn start(config: &str) -> Self {
        let mock = Mock::start();
        let gateway = Gateway::start(&format!("{}{config}\n{}", small(&mock), tenant("plain", "")));
        let occupant = Some((gateway.send_as("plain", COMPLETIONS, &large(0)), mock.next()));
        Self { gateway, mock, occupant }
    }

    /// Sends a request for each tenant in turn, numbered from 1, and sees it wait.
    fn queue(&self, tenants: &[&str]) -> Vec<Connection> {
        let join = |(number, tenant): (u32, &&str)| {
            let client = self.gateway.send_as(tenant, COMPLETIONS, &large(number));
            self.gateway.await_status(WAITING, number);
            client
        };
        (1..).zip(tenants).map(join).collect()
    }

    /// Ends the occupant and the next `count` requests, and gives their numbers.
    fn release(&mut self, count: usize) -> Vec<u64> {
        assert!(self.mock.is_untouched());
        let (_client, occupant) = self.occupant.take().unwrap();
        finish(occupant);
        let serve = |_| {
            let exchange = self.mock.next();
            let number = number_of(&exchange);
            finish(exchange);
            number
        };
        (0..count).map(serve).collect()
    }
}

fn finish(exchange: Exchange) {
    let mut stream = exchange.begin_stream();
    stream.event(Exchange::token("a"));
    stream.end_stream(600, 1);
}

#[test]
fn a_request_waits_for_kv_room_and_goes_on_release() {
    let mut full = Full::start("");
    let mut clients = full.queue(&["plain"]);
    assert_eq!(full.release(1), [1]);
    assert_eq!(clients.remove(0).reply().status(), 200);
    full.gateway.await_status(WAITING, 0);
    full.gateway.await_idle();
}

#[test]
fn a_request_that_cannot_start_in_time_is_told_when_to_retry() {
    for limit in ["ttft = '100ms'", "max_queue = '100ms'", "max_queue = '0s'"] {
        let full = Full::start(&format!("[tiers.t]\n{limit}\n{}", tenant("a", "tier = 't'")));
        let reply = full.gateway.send_as("a", COMPLETIONS, &large(1)).reply();
        reply.expect_error(429, "overloaded");
        assert!((1..=60).contains(&reply.header("retry-after").unwrap().parse::<u32>().unwrap()));
        assert!(full.mock.is_untouched());
    }
}

#[test]
fn max_queue_lets_a_request_outwait_its_ttft() {
    let tiers = "[tiers.patient]\nttft = '50ms'\nmax_queue = '5m'\n[tiers.hasty]\nmax_queue = '200ms'\n";
    let mut full = Full::start(&[tiers, &tenant("a", "tier = 'patient'"), &tenant("b", "tier = 'hasty'")].concat());
    let _clients = full.queue(&["a"]);
    full.gateway.send_as("b", COMPLETIONS, &large(2)).reply().expect_error(429, "overloaded");
    assert_eq!(full.release(1), [1]);
}

#[test]
fn a_prompt_that_could_never_fit_is_refused_for_good_even_behind_a_queue() {
    let full = Full::start("");
    for waiting in [&[][..], &["plain"]] {
        let _clients = full.queue(waiting);
        let reply = full.gateway.send_as("plain", COMPLETIONS, &completion(0..1001, json!({}))).reply();
        reply.expect_error(400, "context_length_exceeded");
        assert_eq!((reply.header("x-should-retry"), reply.header("retry-after")), (Some("false"), None));
    }
}

#[test]
fn a_higher_tier_leaves_the_queue_first() {
    let mut full = Full::start(&format!("[tiers.high]\npriority = 10\n{}", tenant("urgent", "tier = 'high'")));
    let _clients = full.queue(&["plain", "plain", "urgent"]);
    assert_eq!(full.release(3), [3, 1, 2]);
}

#[test]
fn tenants_of_one_tier_take_turns() {
    let mut full = Full::start(&[tenant("greedy", ""), tenant("modest", "")].concat());
    let _clients = full.queue(&["greedy", "greedy", "greedy", "modest", "modest"]);
    assert_eq!(full.release(5), [1, 4, 2, 5, 3]);
}

#[test]
fn a_client_that_leaves_the_queue_never_reaches_the_replica() {
    let mut full = Full::start("");
    let mut clients = full.queue(&["plain", "plain"]);
    clients.remove(0);
    full.gateway.await_status(WAITING, 1);
    assert_eq!(full.release(1), [2]);
    assert_eq!(clients.remove(0).reply().status(), 200);
    full.gateway.await_idle();
    full.gateway.await_status("/tenants/plain/in_flight", 0);
    assert!(full.mock.is_untouched());
}

#[test]
fn a_full_queue_turns_away_the_tenant_that_fills_it() {
    let mut full = Full::start(&format!("max_waiting = 2\n{}", tenant("modest", "")));
    let mut clients = full.queue(&["plain", "plain"]);
    full.gateway.send_as("plain", COMPLETIONS, &large(3)).reply().expect_error(429, "overloaded");
    let _modest = full.gateway.send_as("modest", COMPLETIONS, &large(4));
    clients[1].reply().expect_error(429, "overloaded");
    assert_eq!(full.release(2), [1, 4]);
}

#[test]
fn waiting_requests_are_refused_when_the_last_replica_fails() {
    let full = Full::start("");
    let mut clients = full.queue(&["plain"]);
    full.mock.set_page("/health", 503, "");
    clients[0].reply().expect_error(503, "no_healthy_replica");
}

#[test]
fn a_pool_that_is_slower_than_its_tier_says_so_and_serves_on() {
    let fleet = simulate(|settings| settings.profile = loadgen::engine::Profile::Llama70bTp2);
    let gateway = Gateway::start(&format!("{}[tiers.default]\ntpot = '20ms'", pool(&fleet.urls())));
    let request = chat(json!({"stream": true, "max_tokens": 12}));
    assert_eq!(gateway.metric("target_out_of_reach"), 0.0);
    eventually("the replica's speed is learned", || {
        assert_eq!(gateway.post(CHAT, &request).status(), 200);
        (gateway.metric("target_out_of_reach") == 1.0).then_some(())
    });
    let _clients: Vec<_> = (0..8).map(|_| gateway.send(CHAT, &chat(json!({"max_tokens": 2000})))).collect();
    gateway.await_status("/pools/p/replicas/0/reported/running", 8);
}

#[test]
fn a_decision_shows_each_candidates_figures() {
    let mocks = Mock::serving(2);
    let gateway = Gateway::start(&format!("{}kv_tokens = 1000", pool(&[&mocks[0].url, &mocks[1].url])));
    let (_first, busy) = (gateway.send(COMPLETIONS, &large(1)), mocks[0].next());
    assert_eq!(gateway.admin_page("/decisions").json(), json!([]));
    let mut second = gateway.connect();
    second.send(post_bytes(COMPLETIONS, "X-Request-Id: second\r\n", &large(2)));
    let free = mocks[0].next();

    let decision = &gateway.admin_page("/decisions").json()[0];
    assert_eq!((&decision["request_id"], &decision["prompt_tokens"]), (&json!("second"), &json!(600)));
    let figures = |exchange: &Exchange| {
        let candidate = candidate(decision, &exchange.replica());
        json!([candidate["chosen"], candidate["obstacle"], candidate["load"]["sequences"]])
    };
    assert_eq!([figures(&busy), figures(&free)], [json!([false, "kv_room", 1]), json!([true, null, 0])]);
}

fn candidate<'a>(decision: &'a Value, url: &str) -> &'a Value {
    decision["candidates"].as_array().unwrap().iter().find(|candidate| candidate["replica"] == url).unwrap()
}

#[test]
fn each_data_parallel_engine_is_a_replica() {
    let mock = Mock::start();
    let engine = |rank| format!("vllm:num_requests_running{{engine=\"{rank}\"}} 0\n");
    mock.set_page("/metrics", 200, &[engine(0), engine(1)].concat());
    let gateway = Gateway::start(&small(&mock));
    gateway.await_status("/pools/p/replicas/1/name", format!("{}#1", mock.url));
    let send = |number| {
        let mut client = gateway.connect();
        client.send(post_bytes(COMPLETIONS, "X-data-parallel-rank: 7\r\n", &large(number)));
        client
    };
    let rank = |exchange: &Exchange| {
        let headers = exchange.request.headers.iter().filter(|(name, _)| name == "x-data-parallel-rank");
        headers.map(|(_, rank)| rank.as_str()).collect::<String>()
    };
    let (_clients, first, second) = ([send(1), send(2)], mock.next(), mock.next());
    assert_eq!(BTreeSet::from([rank(&first), rank(&second)]), ["0".into(), "1".into()].into());
    let _third = send(3);
    gateway.await_status(WAITING, 1);
    let freed = rank(&second);
    finish(second);
    assert_eq!(rank(&mock.next()), freed);
}

#[test]
fn ten_streams_held_across_twenty_polls_count_as_ten() {
    let mock = Mock::start();
    let gateway = Gateway::start(&pool(&[&mock.url]));
    let _streams: Vec<_> = (0..10).map(|number| (gateway.send(COMPLETIONS, &large(number)), mock.next())).collect();
    for poll in 1..=20 {
        mock.set_page("/metrics", 200, &format!("vllm:num_requests_running 10\nvllm:prefix_cache_hits_total {poll}\n"));
        gateway.await_status("/pools/p/replicas/0/reported/prefix_hits", poll);
        let replica = &gateway.status()["pools"]["p"]["replicas"][0];
        assert_eq!((&replica["ledger"]["sequences"], &replica["foreign_sequences"]), (&json!(10), &json!(0)));
    }
}

#[test]
fn a_replica_whose_metrics_always_fail_serves_but_is_not_taken_for_idle() {
    let mocks = Mock::serving(2);
    let (busy, blind) = (&mocks[0], &mocks[1]);
    busy.set_page("/metrics", 200, "vllm:num_requests_running 40\n");
    blind.set_page("/metrics", 500, "");
    let gateway = Gateway::start(&pool(&[&busy.url, &blind.url]));
    gateway.admin_page("/decisions");
    let streams: Vec<_> = (0..8).map(|number| (gateway.send(COMPLETIONS, &large(number)), busy.next())).collect();
    let blind_share = streams.iter().filter(|(_, exchange)| exchange.replica() == blind.url).count();
    assert!((1..8).contains(&blind_share), "{blind_share}");
    let first_decision = &gateway.admin_page("/decisions").json()[7];
    assert_eq!(candidate(first_decision, &blind.url)["foreign"]["sequences"], 40);
}
