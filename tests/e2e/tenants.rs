//! Keys, quotas in process, and what is billed.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::*;

const JOURNAL: &str = "[usage]\npath = 'usage'\n";

/// 100 tokens in, exactly.
fn completion(fields: Value) -> Value {
    let mut request = json!({"model": "m", "prompt": vec![7; 100]});
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

#[test]
fn a_key_from_the_command_lets_its_tenant_in_and_goes_no_further() {
    let (_, printed) = run(expediter().arg("key"));
    let line_of = |start| printed.lines().find(|line| line.starts_with(start)).unwrap();
    let (key, line) = (line_of("sk-exp-"), line_of("key_sha256"));
    let mock = Mock::start();
    let config = format!("{}api_key_env = 'REPLICA_KEY'\n[tenants.acme]\n{line}\n{JOURNAL}", pool(&[&mock.url]));
    let gateway = Gateway::start_with(&config, expediter().env("REPLICA_KEY", "theirs\n"));
    for header in [format!("Authorization: bearer {key}\r\n"), format!("x-api-key: {key}\r\n")] {
        let mut client = gateway.connect();
        client.send(post_bytes(CHAT, &header, &chat(json!({}))));
        let exchange = mock.next();
        assert_eq!(exchange.request.header("authorization"), Some("Bearer theirs"));
        assert!(!format!("{:?}", exchange.request.headers).contains(key));
        exchange.answer();
        assert_eq!(client.reply().status(), 200);
    }
    let record = &gateway.records(2)[0];
    assert!(line.contains(record["key_id"].as_str().unwrap()) && record["tenant"] == "acme");
    assert!(!format!("{record}{}{}", gateway.log(), gateway.status()).contains(key));
}

#[test]
fn an_unknown_key_is_refused_before_its_body() {
    let gateway = Gateway::start(&format!("{}{}", pool(&[Mock::start().url]), tenant("acme", "")));
    for header in ["", "Authorization: Bearer wrong\r\n"] {
        let head = format!("POST {CHAT} HTTP/1.1\r\nHost: a\r\n{header}Content-Length: 1000000\r\n\r\n");
        let reply = gateway.connect().send(head).reply();
        reply.expect_error(401, "invalid_api_key");
        assert_eq!(reply.header("www-authenticate"), Some("Bearer"));
    }
    assert_eq!(gateway.get("/readyz").status(), 200);
}

#[test]
fn a_tenant_sees_only_its_pools_and_the_adapters_that_name_it() {
    let mocks = Mock::serving(2);
    let more = format!(
        "[pools.p.adapters.own]\npath = '/a'\ntenants = ['acme']\n[pools.q]\nmodel = 'n'\nreplicas = ['{}']\n",
        mocks[1].url
    );
    let gateway = Gateway::start(&format!(
        "{}{more}{}{}",
        pool(&[&mocks[0].url]),
        tenant("acme", "pools = ['p']"),
        tenant("other", "")
    ));
    for (name, offered, hidden) in [("acme", ["m", "own"], "n"), ("other", ["m", "n"], "own")] {
        let list = gateway
            .connect()
            .send(format!("GET /v1/models HTTP/1.1\r\nHost: a\r\n{}\r\n", bearer(name)))
            .reply()
            .json();
        assert_eq!(list["data"].as_array().unwrap().iter().map(|model| &model["id"]).collect::<Vec<_>>(), offered);
        gateway.send_as(name, CHAT, &chat(json!({"model": hidden}))).reply().expect_error(404, "model_not_found");
    }
}

#[test]
fn of_fifty_parallel_requests_across_cores_a_budget_admits_three() {
    on_both_drivers(|shards| {
        let mock = Mock::start();
        let contract = "tokens_per_second = 0.001\nburst_tokens = 1000";
        let gateway = Gateway::start(&format!("{shards}{}{}", pool(&[&mock.url]), tenant("acme", contract)));
        let mut clients: Vec<_> =
            (0..50).map(|_| gateway.send_as("acme", COMPLETIONS, &completion(json!({"max_tokens": 200})))).collect();
        gateway.await_status("/tenants/acme/requests/rejected", 47);
        for _ in 0..3 {
            mock.next().answer();
        }
        let replies: Vec<_> = clients.iter_mut().map(Connection::reply).collect();
        let refused: Vec<_> = replies.iter().filter(|reply| reply.status() != 200).collect();
        assert_eq!(refused.len(), 47);
        refused[0].expect_error(429, "rate_limit_exceeded");
        assert!(refused[0].header("retry-after").is_some());
        assert_eq!(refused[0].header("x-ratelimit-remaining-tokens"), Some("100"));

        // Each used ten tokens of its 300, and the refusals cost nothing.
        let mut client = gateway.send_as("acme", COMPLETIONS, &completion(json!({"max_tokens": 1})));
        mock.next().answer();
        assert_eq!(client.reply().header("x-ratelimit-remaining-tokens"), Some("869"));
    });
}

#[test]
fn a_request_without_a_limit_is_served_in_full_and_leaves_a_debt() {
    let mock = Mock::start();
    let contract = "tokens_per_second = 0.001\nburst_tokens = 1000\nmax_in_flight = 4";
    let gateway = Gateway::start(&format!("{}token_weight = 2\n{}", pool(&[&mock.url]), tenant("acme", contract)));
    for never_fits in [json!({"max_tokens": 401}), json!({"max_tokens": "101", "n": 4.0}), json!({"n": 5})] {
        let reply = gateway.send_as("acme", COMPLETIONS, &completion(never_fits)).reply();
        reply.expect_error(400, "exceeds_quota");
        assert_eq!((reply.header("x-should-retry"), reply.header("retry-after")), (Some("false"), None));
    }
    let mut client = gateway.send_as("acme", CHAT, &chat(json!({})));
    let exchange = mock.next();
    assert_eq!(exchange.request.unsalted_json(), chat(json!({})));
    exchange.respond(200, "", &Exchange::usage(10, 3000));
    assert_eq!(client.reply().status(), 200);
    gateway.send_as("acme", COMPLETIONS, &completion(json!({}))).reply().expect_error(429, "rate_limit_exceeded");
}

#[test]
fn slots_count_sequences_and_come_back_when_a_client_leaves() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}{}", pool(&[&mock.url]), tenant("acme", "max_in_flight = 3")));
    let request = completion(json!({"n": 2}));
    let (holder, _exchange) = (gateway.send_as("acme", COMPLETIONS, &request), mock.next());
    gateway.send_as("acme", COMPLETIONS, &request).reply().expect_error(429, "too_many_in_flight");
    drop(holder);
    gateway.await_status("/tenants/acme/in_flight", 0);
}

#[test]
fn each_ending_is_billed_by_its_rule() {
    on_both_drivers(|shards| {
        let mock = Mock::start();
        let gateway = Gateway::start(&format!(
            "{shards}{}tokenizer = '{}'\n{}{JOURNAL}",
            pool(&[&mock.url]),
            tokenizer_folder(),
            tenant("acme", "")
        ));
        let mut count = 0;
        let mut expect = |outcome: &str, status: Value, tokens: [u64; 2], estimated: bool| {
            count += 1;
            let record = gateway.records(count).pop().unwrap();
            let seen = ["outcome", "status", "input_tokens", "output_tokens", "estimated", "cached_tokens"]
                .map(|field| &record[field]);
            assert_eq!(json!(seen), json!([outcome, status, tokens[0], tokens[1], estimated, null]), "{record}");
        };
        let stream = || {
            (
                gateway.send_as("acme", COMPLETIONS, &completion(json!({"stream": true, "max_tokens": 50}))),
                mock.next().begin_stream(),
            )
        };

        // The engine counts seven more than we did, and the client did not ask for usage.
        let (mut client, mut exchange) = stream();
        exchange.event(Exchange::token(" a"));
        exchange.end_stream(107, 9);
        assert!(!client.reply().text().contains("usage"));
        expect("completed", json!(200), [107, 9], false);
        assert_eq!(gateway.metric("prompt_drift_tokens_total"), 7.0);

        let (mut client, mut exchange) = stream();
        exchange.chunk(format!("data: {}\n\n", Exchange::token(" the river ran past")).repeat(5));
        client.head();
        client.chunk();
        drop(client);
        expect("cancelled", json!(200), [100, 20], true);

        let (mut client, mut exchange) = stream();
        for _ in 0..3 {
            exchange.event(Exchange::token(" a"));
        }
        drop(exchange);
        client.reply();
        expect("failed", json!(200), [100, 3], true);

        let (mut client, mut exchange) = stream();
        exchange.event(json!({"error": {"message": "bad", "code": 400}})).event("[DONE]");
        client.reply();
        expect("failed", json!(400), [0, 0], false);

        gateway.send_as("acme", COMPLETIONS, "{").reply();
        expect("rejected", json!(400), [0, 0], false);

        let (client, _exchange) =
            (gateway.send_as("acme", COMPLETIONS, &completion(json!({"max_tokens": 2}))), mock.next());
        // This waits for no event: time is the input, since an unstreamed answer is billed by how long the engine had.
        // A slow machine only lengthens it, and `max_tokens` caps the bill.
        std::thread::sleep(Duration::from_millis(500));
        drop(client);
        expect("cancelled", Value::Null, [100, 2], true);
    });
}

#[test]
fn a_client_that_leaves_while_its_adapter_loads_pays_nothing() {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}adapters.a.path = '/a'\n{JOURNAL}", pool(&[&mock.url])));
    let (client, _load) = (gateway.send(COMPLETIONS, &completion(json!({"model": "a"}))), mock.next());
    drop(client);
    assert_eq!(gateway.records(1)[0]["input_tokens"], 0);
}

#[test]
fn after_a_rough_run_the_journal_agrees_with_the_engine_and_every_slot_is_free() {
    let fleet = simulate(|settings| (settings.replicas, settings.fixed_pace) = (2, Some(Duration::from_millis(1))));
    let gateway = Gateway::start(&format!("{}{}{JOURNAL}", pool(&fleet.urls()), tenant("acme", "max_in_flight = 50")));
    let mut random = fastrand::Rng::with_seed(5);
    let mut engine_totals = [0, 0];
    for _ in 0..200 {
        let request = json!({"model": "m", "prompt": vec![7; random.usize(1..300)], "max_tokens": random.u32(1..6), "n": random.u32(1..3)});
        match random.u8(..6) {
            0 => drop(
                gateway.send_as("acme", COMPLETIONS, &completion(json!({"stream": true, "max_tokens": 30_000}))).head(),
            ),
            1 => assert_eq!(gateway.send_as("acme", COMPLETIONS, &completion(json!({"n": 99}))).reply().status(), 400),
            2 => assert_eq!(
                gateway.send_as("acme", COMPLETIONS, &completion(json!({"max_tokens": 0}))).reply().status(),
                400
            ),
            _ => {
                let usage = &gateway.send_as("acme", COMPLETIONS, &request).reply().json()["usage"];
                engine_totals[0] += usage["prompt_tokens"].as_u64().unwrap();
                engine_totals[1] += usage["completion_tokens"].as_u64().unwrap();
            }
        }
    }
    let records = gateway.records(200);
    let completed = |field| {
        records
            .iter()
            .filter(|record| record["outcome"] == "completed")
            .map(|record| record[field].as_u64().unwrap())
            .sum::<u64>()
    };
    assert_eq!([completed("input_tokens"), completed("output_tokens")], engine_totals);
    gateway.await_status("/tenants/acme/in_flight", 0);
    gateway.await_idle();
}
