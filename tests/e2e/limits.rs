//! A limit refuses what draws on it, as early as it can, and nothing else.

use serde_json::json;

use crate::support::*;

/// A request of 100 tokens spends all of this budget.
const BUDGET: &str = "budget = { amount = 1, per = 'day' }";
const PRICE: &str = "[usage.prices]\npools.p = { input = 10_000, output = 0 }\n";

/// Sends only the head of a request with a body of 15,000 bytes.
fn send_head(client: &mut Connection) -> Message {
    client.send(format!("POST {CHAT} HTTP/1.1\r\nHost: a\r\n{}Content-Length: 15000\r\n\r\n", bearer("t"))).reply()
}

#[test]
fn what_needs_no_count_is_refused_from_the_head_and_keeps_its_connection() {
    let redis = Redis::start();
    for quota in [String::new(), format!("[quota]\nredis = '{}'\ntimeout = '30s'\n", redis.url())] {
        for (limit, code) in [
            ("requests_per_minute = 1", "rate_limit_exceeded"),
            ("max_in_flight = 1", "too_many_in_flight"),
            (BUDGET, "insufficient_quota"),
        ] {
            let mock = Mock::start();
            let gateway = Gateway::start(&format!("{STATE}{}{}{PRICE}{quota}", pool(&[&mock.url]), tenant("t", limit)));
            let mut first = gateway.send_as("t", COMPLETIONS, &completion(0..100, json!({})));
            let mut open = Some(mock.next());
            if code != "too_many_in_flight" {
                open.take().unwrap().respond(200, "", &Exchange::usage(100, 2));
                first.reply();
            }
            let mut client = gateway.connect();
            for _ in 0..2 {
                send_head(&mut client).expect_error(429, code);
                client.send([b'x'; 15_000]);
            }
            assert_eq!(gateway.metric("limited_total{pool=\"p\"}"), 2.0);
        }
    }
}

#[test]
fn a_limit_refuses_only_what_draws_on_it() {
    let redis = Redis::start();
    for quota in [String::new(), format!("[quota]\nredis = '{}'\ntimeout = '30s'\n", redis.url())] {
        let mocks = Mock::serving(2);
        let limits = format!("{BUDGET}\nrequests_per_minute = 3\ntokens_per_second = 0.001\nburst_tokens = 200");
        let free =
            format!("[pools.q]\nmodel = 'm'\naliases = ['free']\ntoken_weight = 0\nreplicas = ['{}']\n", mocks[1].url);
        let gateway = Gateway::start(&format!(
            "{STATE}{}owns_model = true\n{free}{}{PRICE}pools.q = {{ input = 0, output = 0 }}\n{quota}",
            pool(&[&mocks[0].url]),
            tenant("t", &limits)
        ));
        let serve = |path: &str, model: &str| {
            let mut client = gateway.send_as("t", path, &completion(0..100, json!({"model": model})));
            let usage = json!({"prompt_tokens": 100, "completion_tokens": 900});
            mocks[0].next().respond(200, "", &json!({"choices": [], "tokens": [], "usage": usage}));
            assert_eq!(client.reply().status(), 200, "{path} {model}");
        };
        // It spends the budget, and leaves the bucket in debt.
        serve(COMPLETIONS, "m");
        gateway.post_as("t", COMPLETIONS, &completion(0..100, json!({}))).expect_error(429, "insufficient_quota");
        for _ in 0..5 {
            serve("/tokenize", "m");
        }
        serve(COMPLETIONS, "free");
        serve(COMPLETIONS, "free");
        gateway.post_as("t", COMPLETIONS, &json!({"model": "free"})).expect_error(429, "rate_limit_exceeded");
        serve("/tokenize", "m");
    }
}

#[test]
fn a_request_that_moves_to_another_pool_is_held_to_its_limits_there() {
    let mocks = Mock::serving(2);
    let free = format!("[pools.q]\nmodel = 'm'\ntoken_weight = 0\nreplicas = ['{}']\n", mocks[1].url);
    let alias = "[aliases.m]\npools = { q = 1 }\nfallback = ['p']\n";
    let tenants = tenant("paying", BUDGET) + &tenant("counted", "tokens_per_second = 0.001\nburst_tokens = 150");
    let gateway = Gateway::start(&format!(
        "{STATE}{}{free}{alias}{tenants}{PRICE}pools.q = {{ input = 0, output = 0 }}\n",
        pool(&[&mocks[0].url])
    ));
    for (key, code) in [("paying", "insufficient_quota"), ("counted", "rate_limit_exceeded")] {
        let fall_back = || {
            let client = gateway.send_as(key, COMPLETIONS, &completion(0..100, json!({})));
            mocks[0].next().respond(503, "", "{}");
            client
        };
        let mut client = fall_back();
        mocks[0].next().respond(200, "", &Exchange::usage(100, 2));
        assert_eq!(client.reply().status(), 200);
        fall_back().reply().expect_error(429, code);
        assert!(mocks[0].is_untouched());
    }
}
