//! Gateway processes that hold one tenant to one contract through Redis.

use std::sync::mpsc;

use serde_json::{Value, json};
use shard::wire::digest::{hex, sha256};

use crate::support::{
    COMPLETIONS, Connection, Exchange, Gateway, Mock, PATIENCE, Redis, Security, eventually, expediter, pool,
    post_bytes, simulate,
};

const KEY: &str = "sk-acme";
/// No test lasts long enough to refill a token.
const BUDGET: &str = "tokens_per_second = 0.001\nburst_tokens = 1000";

fn config(replica: &str, contract: &str, quota: &str) -> String {
    let (pool, digest) = (pool(&[replica]), hex(&sha256(KEY.as_bytes())));
    format!("{pool}[tenants.acme]\nkey_sha256 = ['{digest}']\n{contract}\n[quota]\ntimeout = '20s'\n{quota}\n")
}

fn start(replica: &str, contract: &str, redis: &Redis, quota: &str) -> Gateway {
    let gateway = Gateway::start(&config(replica, contract, &format!("redis = '{}'\n{quota}", redis.url())));
    gateway.await_status("/redis/is_degraded", false);
    gateway
}

/// Sends a prompt of 100 tokens, which are counted exactly because they are ids.
fn send(gateway: &Gateway, max_tokens: impl Into<Value>, choices: u64) -> Connection {
    let body = json!({"model": "m", "prompt": vec![7; 100], "max_tokens": max_tokens.into(), "n": choices});
    let mut connection = gateway.connect();
    connection.send(post_bytes(COMPLETIONS, &format!("Authorization: Bearer {KEY}\r\n"), &body));
    connection
}

fn await_balance(redis: &Redis, tokens: i64) {
    let balance = || redis.run::<Option<f64>>("HGET expediter:v1:tenant:acme tokens");
    eventually(&format!("the balance is {tokens}"), || (balance()?.floor() as i64 == tokens).then_some(()));
}

#[test]
fn fifty_requests_across_two_gateways_share_one_budget() {
    let (redis, mock) = (Redis::start(), Mock::start());
    let gateways = [(); 2].map(|()| start(&mock.url, BUDGET, &redis, ""));
    let (sender, replies) = mpsc::channel();
    for gateway in gateways.iter().cycle().take(50) {
        let (mut connection, sender) = (send(gateway, 200, 1), sender.clone());
        std::thread::spawn(move || sender.send(connection.reply()).unwrap());
    }
    let next_reply = || replies.recv_timeout(PATIENCE).unwrap();
    for _ in 0..47 {
        let refusal = next_reply();
        refusal.expect_error(429, "rate_limit_exceeded");
        assert_eq!(refusal.header("x-ratelimit-remaining-tokens"), Some("100"));
    }
    for _ in 0..3 {
        mock.next().respond(200, "", &Exchange::usage(100, 10));
        assert_eq!(next_reply().status(), 200);
    }
    await_balance(&redis, 670);
}

#[test]
fn a_request_without_a_limit_is_served_and_every_gateway_waits_out_its_debt() {
    let (redis, mock) = (Redis::start(), Mock::start());
    let [first, second] = [(); 2].map(|()| start(&mock.url, BUDGET, &redis, ""));
    send(&first, 901, 1).reply().expect_error(400, "exceeds_quota");

    let mut unlimited = send(&first, Value::Null, 1);
    mock.next().respond(200, "", &Exchange::usage(100, 1_400));
    assert_eq!(unlimited.reply().status(), 200);
    await_balance(&redis, -500);
    send(&second, 1, 1).reply().expect_error(429, "rate_limit_exceeded");
}

#[test]
fn a_dead_gateway_loses_its_slots_and_a_long_stream_keeps_its_own() {
    let (redis, mock, fleet) = (Redis::start(), Mock::start(), simulate(|_| ()));
    let start = |replica| start(replica, "max_in_flight = 3", &redis, "lease = '3s'");
    let (steady, mut doomed, busy) = (start(&mock.url), start(&mock.url), start(&fleet.urls()[0]));
    // The long stream begins first, so without renewal its lease would end first.
    let _long = (send(&steady, 1, 1), mock.next());
    let _lost = (send(&doomed, 1, 2), mock.next());
    send(&busy, 1, 1).reply().expect_error(429, "too_many_in_flight");

    doomed.process.kill().unwrap();
    let served =
        eventually("the slots return", || Some(send(&busy, 1, 2).reply()).filter(|reply| reply.status() == 200));
    assert_eq!(served.header("x-ratelimit-remaining-requests"), Some("0"));
    send(&busy, 1, 3).reply().expect_error(429, "too_many_in_flight");
    busy.await_status("/redis/gateways", 2);
}

#[test]
fn gateways_split_the_contract_during_an_outage_and_settle_after_it() {
    let (mut redis, mock) = (Redis::start(), Mock::start());
    let gateways = [(); 2].map(|()| start(&mock.url, BUDGET, &redis, ""));
    for gateway in &gateways {
        gateway.await_status("/redis/gateways", 2);
    }
    redis.kill();
    let streams = gateways.each_ref().map(|gateway| (send(gateway, 200, 1), mock.next()));
    for gateway in &gateways {
        let refusal = send(gateway, 200, 1).reply();
        assert_eq!((refusal.status(), refusal.header("x-ratelimit-limit-tokens")), (429, Some("500")));
        eventually("it has tried again", || (gateway.metric("redis_errors_total") > 2.0).then_some(()));
        assert_eq!((gateway.metric("redis_degraded"), gateway.log().matches("Redis is down").count()), (1.0, 1));
    }

    redis.restart();
    await_balance(&redis, 400);
    for (mut client, exchange) in streams {
        exchange.respond(200, "", &Exchange::usage(100, 10));
        assert_eq!(client.reply().status(), 200);
    }
    await_balance(&redis, 780);
}

#[test]
fn a_gateway_starts_without_redis_and_may_refuse_until_it_comes() {
    let (security, mock) = (Security::strict(), Mock::start());
    let mut redis = Redis::start_with(&security, "");
    redis.kill();
    let (url, certificates) = (redis.url(), security.certificate_keys());
    let quota = format!("when_down = 'refuse'\nredis = {{ url = '{url}', password_env = 'SECRET', {certificates} }}");
    let gateway =
        Gateway::start_with(&config(&mock.url, BUDGET, &quota), expediter().env("SECRET", Security::PASSWORD));
    send(&gateway, 200, 1).reply().expect_error(503, "quota_unavailable");

    redis.restart();
    gateway.await_status("/redis/is_degraded", false);
    let mut client = send(&gateway, 200, 1);
    mock.next().answer();
    assert_eq!(client.reply().header("x-ratelimit-remaining-tokens"), Some("700"));
    gateway.await_log("quotas are shared");
    assert!(!(gateway.log() + &gateway.status().to_string()).contains(Security::PASSWORD));
}
