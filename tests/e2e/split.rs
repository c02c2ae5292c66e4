//! Requests whose prefill runs on one replica and their answer on another.

use serde_json::{Value, json};

use crate::support::*;

const PLACE: &str = r#"{"do_remote_prefill":true,"remote_block_ids":[[1,2]],"remote_host":"p", "later":1.50}"#;

fn config(prefiller: &str, decoder: &str) -> String {
    format!("[pools.p]\nmodel = 'm'\nreplicas = [{{ url = '{prefiller}', role = 'prefill' }}, '{decoder}']\n{JOURNAL}")
}

struct Rig {
    prefiller: Mock,
    decoder: Mock,
    gateway: Gateway,
}

impl Rig {
    fn start() -> Self {
        let (prefiller, decoder) = (Mock::start(), Mock::start());
        Self { gateway: Gateway::start(&config(&prefiller.url, &decoder.url)), prefiller, decoder }
    }

    /// Long enough to be worth splitting.
    fn send(&self, more: Value) -> Connection {
        let mut request = completion(0..4_000, json!({"stream": true, "max_tokens": 9}));
        request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        self.gateway.send(COMPLETIONS, &request)
    }

    fn prefill(&self) -> Value {
        let (exchange, usage) =
            (self.prefiller.next(), json!({"prompt_tokens": 4_000, "prompt_tokens_details": {"cached_tokens": 16}}));
        let body = exchange.request.json();
        exchange.respond(200, "", &format!(r#"{{"choices":[],"usage":{usage},"kv_transfer_params":{PLACE}}}"#));
        body
    }

    /// Gives what the decoder was sent.
    fn answer(&self, mut client: Connection) -> (String, Message) {
        let mut exchange = self.decoder.next().begin_stream();
        let usage =
            json!({"prompt_tokens": 4_000, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": 3_999}});
        exchange.event(Exchange::token("Hi")).event(json!({"choices": [], "usage": usage})).event("[DONE]").chunk("");
        (exchange.request.text().to_owned(), client.reply())
    }

    fn await_figure(&self, replica: usize, figure: &str, value: u64) {
        self.gateway.await_status(&format!("/pools/p/replicas/{replica}/{figure}"), value);
    }
}

#[test]
fn two_legs_give_one_answer_and_one_record_with_the_prefill_replicas_cache() {
    let rig = Rig::start();
    let client = rig.send(json!({"min_tokens": 5, "stream_options": {"include_usage": true}, "kv_transfer_params": {"remote_host": "mine"}}));
    rig.await_figure(1, "ledger/kv_tokens", 4_009);
    let first = rig.prefill();
    assert_eq!(
        json!([first["stream"], first["max_tokens"], first["min_tokens"], first["stream_options"]]),
        json!([false, 1, null, null])
    );
    assert_eq!(
        [&first["kv_transfer_params"]["do_remote_decode"], &first["kv_transfer_params"]["remote_host"]],
        [&json!(true), &Value::Null]
    );
    let (second, reply) = rig.answer(client);
    assert!(second.contains(PLACE) && second.contains(r#""min_tokens":5"#) && !second.contains("mine"), "{second}");
    assert!(
        reply.text().contains(r#""cached_tokens":16}"#) && reply.text().ends_with("data: [DONE]\n\n"),
        "{}",
        reply.text()
    );

    let record = rig.gateway.records(1).remove(0);
    assert_eq!(bill(&record), json!([4_000, 16, 1, false]));
    assert_eq!(
        [&record["prefill_replica"], &record["replica"]],
        [&rig.prefiller.url, &rig.decoder.url].map(|url| json!(url)).each_ref()
    );
    assert!(
        rig.gateway.must(&format!("explain {}", record["id"].as_str().unwrap())).contains("for its prefill, because")
    );
    rig.gateway.await_idle();
}

#[test]
fn what_is_unsafe_or_not_worth_it_goes_unsplit() {
    for more in [
        json!({"n": 2}),
        json!({"prompt": [vec![1; 4_000], vec![2; 9]]}),
        json!({"echo": true}),
        json!({"max_tokens": 1}),
        json!({"prompt": [1, 2]}),
    ] {
        let rig = Rig::start();
        let _client = rig.send(more);
        assert!(!rig.decoder.next().request.text().contains("kv_transfer_params") && rig.prefiller.is_untouched());
    }
}

#[test]
fn a_failed_prefill_is_invisible_and_its_replica_gets_the_blame() {
    let failures: [(fn(Exchange), u64); 4] =
        [(drop, 1), (|it| it.respond(500, "", "{}"), 1), (Exchange::answer, 1), (|it| it.respond(400, "", "{}"), 0)];
    for (fail, blame) in failures {
        let rig = Rig::start();
        let client = rig.send(json!({}));
        fail(rig.prefiller.next());
        let (body, reply) = rig.answer(client);
        assert!(reply.status() == 200 && !body.contains("kv_transfer_params"));
        assert_eq!(bill(&rig.gateway.records(1)[0]), json!([4_000, 3_999, 1, false]));
        rig.await_figure(0, "failures", blame);
        rig.gateway.await_idle();
    }
}

#[test]
fn a_failed_transfer_is_the_prefill_replicas_fault_if_the_other_then_answers() {
    for (is_decoder_sick, blamed) in [(false, 0), (true, 1)] {
        let rig = Rig::start();
        let mut client = rig.send(json!({}));
        rig.prefill();
        rig.decoder.next().respond(500, "", "{}");
        if is_decoder_sick {
            rig.decoder.next().respond(500, "", "{}");
            assert_eq!(client.reply().status(), 500);
        } else {
            assert!(!rig.answer(client).0.contains("kv_transfer_params"));
        }
        rig.await_figure(blamed, "failures", 1);
        rig.await_figure(1 - blamed, "failures", 0);
        // Nobody has read the prefill, so its replica keeps it until the lease ends.
        rig.await_figure(0, "ledger/kv_tokens", 4_000);
    }
}

#[test]
fn an_unstreamed_second_leg_that_fails_late_still_goes_on_unsplit() {
    let rig = Rig::start();
    let mut client = rig.send(json!({"stream": false}));
    rig.prefill();
    let second_leg = rig.decoder.next();
    rig.await_figure(0, "ledger/kv_tokens", 0);
    second_leg.respond(500, "", "{}");
    let whole = rig.decoder.next();
    // The replica never got that prompt, whatever was planned.
    rig.await_figure(1, "ledger/prefill_tokens", 4_000);
    whole.answer();
    assert_eq!(client.reply().status(), 200);
    assert_ne!(rig.gateway.records(1)[0]["cached_tokens"], 16);
}

#[test]
fn a_second_leg_that_is_refused_frees_the_lease() {
    let rig = Rig::start();
    let mut client = rig.send(json!({}));
    rig.prefill();
    for _ in 0..2 {
        rig.decoder.next().respond(400, "", "{}");
    }
    assert_eq!(client.reply().status(), 400);
    assert_eq!(rig.gateway.status()["pools"]["p"]["replicas"][0]["ledger"]["kv_tokens"], 0);
}

#[test]
fn a_tools_input_is_never_taken_for_a_count() {
    let rig = Rig::start();
    let messages = json!([{"role": "user", "content": "word ".repeat(4_000)}]);
    let mut client = rig.gateway.send("/v1/messages", &json!({"model": "m", "max_tokens": 9, "messages": messages}));
    let usage =
        r#""stop_reason":"max_tokens","usage":{"input_tokens":9,"output_tokens":1,"cache_read_input_tokens":16}"#;
    rig.prefiller.next().respond(200, "", &format!(r#"{{"content":[],{usage},"kv_transfer_params":{PLACE}}}"#));
    let answer = format!(r#"{{"content":[{{"type":"tool_use","input":{{"cached_tokens":5}}}}],{usage}}}"#);
    rig.decoder.next().respond(200, "", &answer);
    assert_eq!(client.reply().text(), answer);
}

#[test]
fn a_hang_up_in_either_leg_closes_it_and_leaves_nothing_held() {
    for is_in_second_leg in [false, true] {
        let rig = Rig::start();
        let client = rig.send(json!({}));
        let mut exchange = if is_in_second_leg { (rig.prefill(), rig.decoder.next()).1 } else { rig.prefiller.next() };
        drop(client);
        exchange.connection.expect_close();
        rig.gateway.await_idle();
        assert_eq!(rig.gateway.records(1)[0]["input_tokens"], 4_000);
    }
}

#[test]
fn the_simulator_splits_on_every_route_and_its_prefill_replica_can_be_lost() {
    let [prefiller, decoder] = [(); 2].map(|()| simulate(|_| {}));
    let gateway = Gateway::start(&config(&prefiller.urls()[0], &decoder.urls()[0]));
    let ask = |path: &str, stream: bool, salt: &str| {
        let text = format!("{salt} {path} {stream} {}", "a few plain words ".repeat(1_500));
        let request = chat(
            json!({"stream": stream, "max_tokens": 3, "max_output_tokens": 3, "prompt": text, "input": text, "messages": [{"role": "user", "content": text}]}),
        );
        assert_eq!(gateway.post(path, &request).status(), 200);
    };
    for path in [CHAT, COMPLETIONS, "/v1/responses", "/v1/messages"] {
        for stream in [false, true] {
            ask(path, stream, "first");
        }
    }
    assert!(gateway.records(8).iter().all(|it| it["prefill_replica"].is_string()
        && it["output_tokens"] == 3
        && it["cached_tokens"].as_u64() < Some(32)));
    gateway.await_status("/pools/p/replicas/0/reported/kv_usage", 0.0);
    let scraped = eventually("the decoder is read", || {
        Some(gateway.status()["pools"]["p"]["replicas"][1]["reported"].clone())
            .filter(|it| it["external_hits"].as_u64() > Some(47_000))
    });
    assert!(
        scraped["prefix_queries"].as_u64().unwrap()
            <= scraped["external_hits"].as_u64().unwrap() + scraped["prefix_hits"].as_u64().unwrap() + 8
    );
    assert!(gateway.metric("prefill_replicas_wanted") >= 1.0);
    drop(prefiller);
    ask(CHAT, true, "second");
}

#[test]
fn check_reports_a_replica_without_the_connector() {
    let (prefiller, decoder) = (Mock::start(), quick(1));
    let gateway = Gateway::start(&config(&prefiller.url, &decoder.urls()[0]));
    let (_, report) = run(expediter()
        .args(["check", "--no-inference", "--config"])
        .arg(gateway.folder.path().join("expediter.toml")));
    assert!(
        report.matches("no sign of NixlConnector").count() == 1 && report.contains("it runs NixlConnector"),
        "{report}"
    );
}

#[test]
fn a_request_that_forces_a_tool_is_not_split() {
    let rig = Rig::start();
    let messages = json!([{"role": "user", "content": "word ".repeat(3_000)}]);
    let request = json!({"messages": messages, "max_tokens": 9, "stream": true, "tool_choice": {"type": "any"}});
    let _client = rig.gateway.send("/v1/messages", &request);
    assert_eq!(rig.decoder.next().request.json()["max_tokens"], 9);
    assert!(rig.prefiller.is_untouched());
}

#[test]
fn a_first_leg_that_streams_is_never_taken_for_the_answer() {
    let rig = Rig::start();
    let client = rig.send(json!({}));
    let mut first_leg = rig.prefiller.next().begin_stream();
    first_leg.event(Exchange::token("Only"));
    first_leg.end_stream(4_000, 1);
    let (_, reply) = rig.answer(client);
    assert!(reply.text().contains("Hi") && !reply.text().contains("Only"));
}
