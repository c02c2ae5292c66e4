//! Responses, Messages, embeddings, counting, single models and CORS.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::{
    CHAT, Gateway, Message, Mock, bearer, chat, pool, post_bytes, simulate, tenant, tokenizer_folder,
};

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
const EMBEDDINGS: &str = "/v1/embeddings";
const JOURNAL: &str = "[usage]\npath = 'usage'\n";

/// A request that both APIs take, since each ignores the other's fields.
fn request(fields: Value) -> Value {
    let mut request = chat(json!({"input": "Hello", "max_tokens": 5, "max_output_tokens": 5}));
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

fn mocked(replicas: usize, config: &str) -> (Vec<Mock>, Gateway) {
    let mocks = Mock::serving(replicas);
    let gateway = Gateway::start(&(pool(&Vec::from_iter(mocks.iter().map(|mock| &mock.url))) + config + JOURNAL));
    (mocks, gateway)
}

/// The body of a reply that was captured from vLLM.
fn captured(name: &str) -> String {
    let wire = std::fs::read_to_string(format!("loadgen/tests/captures/{name}.response")).unwrap();
    match wire.split_once("\r\n\r\n").unwrap() {
        (head, chunks) if head.contains("chunked") => chunks.split("\r\n").skip(1).step_by(2).collect(),
        (_, body) => body.to_owned(),
    }
}

/// A captured stream up to its first output, and that output.
fn captured_start(name: &str) -> (String, String) {
    let stream = captured(name);
    let mut events = stream.split_inclusive("\n\n");
    let is_output = |event: &&str| event.lines().next().unwrap().ends_with("delta");
    (events.clone().take_while(|event| !is_output(event)).collect(), events.find(is_output).unwrap().to_owned())
}

fn counts(record: &Value) -> Value {
    json!([record["outcome"], record["input_tokens"], record["output_tokens"], record["estimated"]])
}

fn last_event(reply: &Message) -> (&str, Value) {
    let (name, data) = reply.text().rsplit_once("event: ").unwrap().1.split_once("\ndata: ").unwrap();
    (name, serde_json::from_str(data).unwrap())
}

#[test]
fn vllms_answers_pass_unchanged_and_their_counts_are_the_bill() {
    let (mocks, gateway) = mocked(1, "");
    let cases = [(RESPONSES, "responses"), (MESSAGES, "messages")];
    let cases =
        cases.map(|(path, api)| ["", "-stream", "-tool", "-tool-stream"].map(|kind| (path, format!("{api}{kind}"))));
    for (index, (path, name)) in cases.as_flattened().iter().enumerate() {
        let (is_streamed, answer) = (name.ends_with("stream"), captured(name));
        let mut client = gateway.send(path, &request(json!({"stream": is_streamed})));
        let exchange = mocks[0].next();
        assert!(exchange.request.start_line.contains(path) && exchange.request.json()["stream_options"].is_null());
        if is_streamed {
            exchange.begin_stream().chunk(&answer).chunk("");
        } else {
            exchange.respond(200, "", &answer);
        }
        assert_eq!(client.reply().text(), answer, "{name}");

        let usage = answer.rsplit_once("\"usage\":").unwrap().1;
        let usage: Value = serde_json::Deserializer::from_str(usage).into_iter().next().unwrap().unwrap();
        let parts = ["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"];
        let prompt_tokens: u64 = parts.iter().filter_map(|part| usage[part].as_u64()).sum();
        let record = &gateway.records(index + 1)[index];
        assert_eq!(counts(record), json!(["completed", prompt_tokens, usage["output_tokens"], false]), "{name}");
        assert_eq!(record["route"], *path);
    }
}

#[test]
fn a_failure_before_output_is_retried_and_one_after_it_is_the_apis_own_event() {
    for (path, capture) in [(RESPONSES, "responses-stream"), (MESSAGES, "messages-stream")] {
        let (mocks, gateway) = mocked(2, "resume = true\n");
        let (opening, output) = captured_start(capture);
        let mut client = gateway.send(path, &request(json!({"stream": true, "stream_options": {}})));
        mocks[0].next().begin_stream().chunk(&opening);
        mocks[0].next().begin_stream().chunk(&opening).chunk(&output).chunk("");
        let reply = client.reply();
        let (_, error) = last_event(&reply);
        let (name, cause) = if path == RESPONSES {
            ("response.failed", &error["response"]["error"])
        } else {
            ("error", &error["error"])
        };
        assert!(reply.text().starts_with(&format!("{opening}{output}event: error\n")), "{}", reply.text());
        assert!(error["type"] == name && cause["message"].as_str().unwrap().contains("replica failed"), "{error}");
        match path {
            RESPONSES => assert_eq!(error["sequence_number"], reply.events().len() - 1),
            _ => assert_eq!([&cause["type"], &cause["code"]], ["api_error", "replica_failed"]),
        }
        let record = &gateway.records(1)[0];
        assert_eq!(json!([record["outcome"], record["attempts"], record["estimated"]]), json!(["failed", 2, true]));
    }
}

#[test]
fn messages_errors_take_anthropics_form_and_a_callers_fault_is_not_retried() {
    let (mocks, gateway) = mocked(2, &tenant("a", "tokens_per_second = 1\nburst_tokens = 100"));
    let send = |key: &str, body: Value| {
        let mut client = gateway.connect();
        client.send(post_bytes(MESSAGES, &format!("x-api-key: {key}\r\n"), &request(body)));
        client
    };
    let expect = |reply: Message, status: u16, kind: &str| {
        let body = reply.json();
        assert_eq!(json!([reply.status(), body["type"], body["error"]["type"]]), json!([status, "error", kind]));
        assert_eq!(reply.header("request-id").unwrap(), reply.header("x-request-id").unwrap());
    };
    expect(send("wrong", json!({})).reply(), 401, "authentication_error");
    expect(send("a", json!({"model": "other"})).reply(), 404, "not_found_error");
    expect(send("a", json!({"max_tokens": 1000})).reply(), 400, "invalid_request_error");

    let mut client = send("a", json!({"stream": true}));
    let error = json!({"type": "error", "error": {"type": "invalid_request_error", "message": "bad schema"}});
    mocks[0].next().begin_stream().chunk(format!("event: error\ndata: {error}\n\n"));
    expect(client.reply(), 400, "invalid_request_error");
    let mut client = send("a", json!({}));
    mocks[0].next().respond(400, "", &json!({"error": {"message": "no", "type": "Bad Request", "code": 400}}));
    expect(client.reply(), 400, "invalid_request_error");
    assert!(mocks[0].is_untouched());
}

#[test]
fn nothing_reads_or_writes_a_replicas_store() {
    let (mocks, gateway) = mocked(1, "");
    for (field, value) in
        [("previous_response_id", json!("resp_1")), ("conversation", json!({"id": "c"})), ("background", json!("yes"))]
    {
        let reply = gateway.post(RESPONSES, &request(json!({field: value})));
        reply.expect_error(400, "state_not_supported");
        assert_eq!(reply.json()["error"]["param"], field);
    }
    gateway.get("/v1/responses/resp_1").expect_error(404, "route_not_found");
    gateway.post("/v1/responses/resp_1/cancel", "{}").expect_error(404, "route_not_found");

    let body = r#"{"store":true,"model":"m","request_\u0069d":"resp_1","input":"a","previous_response_id":null}"#;
    let _client = gateway.send(RESPONSES, body);
    assert_eq!(
        mocks[0].next().request.text(),
        r#"{"store":false,"model":"m","input":"a","previous_response_id":null}"#
    );
}

#[test]
fn every_prompt_gets_its_tenants_salt_and_the_served_name() {
    let mock = Mock::start();
    let gateway = Gateway::start(&(pool(&[&mock.url]) + "aliases = ['alias']\n" + &tenant("a", "")));
    let salts = [CHAT, RESPONSES, MESSAGES, EMBEDDINGS].map(|path| {
        let mut client = gateway.connect();
        let headers = bearer("a") + "traceparent: 00-1-2-01\r\n";
        client.send(post_bytes(
            path,
            &headers,
            &request(json!({"model": "alias", "cache_salt": "own", "priority": -1})),
        ));
        let exchange = mock.next();
        let sent = exchange.request.json();
        assert_eq!(json!([sent["model"], sent["priority"]]), json!(["m", null]));
        assert_eq!(exchange.request.header("traceparent"), Some("00-1-2-01"));
        exchange.answer();
        assert!(client.reply().header("x-request-id").is_some());
        sent["cache_salt"].as_str().unwrap().to_owned()
    });
    assert!(salts.iter().all(|salt| *salt == salts[0] && salt != "own"));
}

#[test]
fn each_route_reserves_what_it_can_use() {
    let (mocks, gateway) = mocked(1, &tenant("a", "tokens_per_second = 1\nburst_tokens = 100\nmax_in_flight = 2"));
    let refused = |path, body: Value| gateway.send_as("a", path, &body).reply().expect_error(400, "exceeds_quota");
    refused(RESPONSES, json!({"input": "a", "max_output_tokens": 101, "max_tokens": 1}));
    refused(MESSAGES, json!({"messages": [], "max_tokens": 101, "max_completion_tokens": 1}));
    refused(EMBEDDINGS, json!({"input": vec![1; 101]}));
    let raw = json!({"input": "a", "encoding_format": "bytes"});
    gateway.send_as("a", EMBEDDINGS, &raw).reply().expect_error(400, "invalid_field");

    let mut client = gateway.send_as("a", EMBEDDINGS, &json!({"input": vec![1; 90], "n": 9, "stream": true}));
    mocks[0].next().respond(200, "", &json!({"data": [], "usage": {"prompt_tokens": 90, "total_tokens": 90}}));
    assert_eq!(client.reply().header("x-ratelimit-remaining-tokens"), Some("10"));
    assert_eq!(counts(&gateway.records(5)[4]), json!(["completed", 90, 0, false]));
}

#[test]
fn counting_takes_a_slot_but_no_tokens_and_no_adapter() {
    let adapter = "[pools.p.adapters.tuned]\npath = '/tuned'\ntenants = ['a']\n";
    let limits = "tokens_per_second = 1\nburst_tokens = 100\nmax_in_flight = 1";
    let (mocks, gateway) = mocked(1, &(adapter.to_owned() + &tenant("a", limits)));
    let long = "word ".repeat(1000);
    let body = json!({"model": "tuned", "prompt": long, "messages": [{"role": "user", "content": long}]});
    for path in ["/tokenize", COUNT_TOKENS] {
        gateway.post(path, &body).expect_error(401, "invalid_api_key");
        let mut client = gateway.send_as("a", path, &body);
        let exchange = mocks[0].next();
        assert_eq!(exchange.request.json()["model"], "m");
        assert_eq!(
            gateway.metric("replica_pending_prefill_tokens") + gateway.metric("replica_kv_promised_tokens"),
            0.0
        );
        gateway.send_as("a", path, &body).reply().expect_error(429, "too_many_in_flight");
        exchange.respond(200, "", &json!({"tokens": [], "input_tokens": 1000}));
        assert_eq!(client.reply().header("x-ratelimit-remaining-tokens"), Some("100"));
    }
    let served = gateway.records(4).into_iter().filter(|record| record["status"] == 200);
    assert_eq!(Vec::from_iter(served.map(|record| counts(&record))), vec![json!(["completed", 0, 0, false]); 2]);
}

#[test]
fn a_client_that_leaves_stops_the_replica_and_pays_for_what_it_got() {
    let (mocks, gateway) = mocked(1, "");
    for (path, capture) in [(RESPONSES, "responses-stream"), (MESSAGES, "messages-stream")] {
        let mut client = gateway.send(path, &request(json!({"stream": true})));
        let (mut exchange, (opening, output)) = (mocks[0].next().begin_stream(), captured_start(capture));
        exchange.chunk(opening + &output);
        client.head();
        drop(client);
        exchange.connection.expect_close();
    }
    for record in gateway.records(2) {
        assert!(record["outcome"] == "cancelled" && record["output_tokens"].as_u64() > Some(0), "{record}");
    }
    gateway.await_idle();
}

/// The request for an agent's turn. From the third on, tool results hold a screenshot. As with real
/// agents, the cache mark moves to the newest message, and the billing line differs each time.
fn agent_turn(path: &str, agent: usize, turn: usize) -> Value {
    let task = format!("Task {agent}. {}", "Read the file and mend it. ".repeat(150));
    let (mut items, schema) = (vec![json!({"role": "user", "content": task})], json!({"type": "object"}));
    for step in 0..turn {
        let (id, text, picture) = (format!("c{step}"), format!("Line {step}. ").repeat(20), "AAAA".repeat(9000));
        let kept = if step == 0 { 1 } else { 2 };
        items.extend(if path == MESSAGES {
            let result = [json!({"type": "text", "text": text}), json!({"type": "image", "source": {"data": picture}})];
            [
                json!({"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "read", "input": {}}]}),
                json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result[..kept]}]}),
            ]
        } else {
            let result =
                [json!({"type": "input_text", "text": text}), json!({"type": "input_image", "image_url": picture})];
            [
                json!({"type": "function_call", "call_id": id, "name": "read", "arguments": "{}"}),
                json!({"type": "function_call_output", "call_id": id, "output": result[..kept]}),
            ]
        });
    }
    if path == RESPONSES {
        let tools = json!([{"type": "function", "name": "read", "parameters": schema}]);
        return json!({"max_output_tokens": 2, "tools": tools, "input": items});
    }
    if turn == 0 {
        items[0]["content"] = json!([{"type": "text", "text": task, "cache_control": {"type": "ephemeral"}}]);
    }
    let system = json!([{"type": "text", "text": format!("x-anthropic-billing-header: {turn}")}]);
    json!({"max_tokens": 2, "system": system, "tools": [{"name": "read", "input_schema": schema}], "messages": items})
}

#[test]
fn an_agents_turn_finds_the_turn_before_with_a_tokenizer_and_without() {
    let fleet = simulate(|settings| (settings.replicas, settings.fixed_pace) = (4, Some(Duration::ZERO)));
    for tokenizer in [String::new(), format!("tokenizer = '{}'\n", tokenizer_folder())] {
        let gateway = Gateway::start(&(pool(&fleet.urls()) + &tokenizer + JOURNAL));
        let (predicted, mut sent) = (r#"cached_tokens_total{pool="p",kind="predicted"}"#, 0);
        for (agent, path) in [RESPONSES, MESSAGES].into_iter().enumerate() {
            let replicas = [0, 1, 2, 3].map(|turn| {
                let before = gateway.metric(predicted);
                assert_eq!(gateway.post(path, &agent_turn(path, agent, turn)).status(), 200);
                sent += 1;
                let replica = gateway.records(sent)[sent - 1]["replica"].clone();
                let found = gateway.metric(predicted) - before;
                assert_eq!(found > 900.0, turn > 0, "{path} turn {turn} found {found} tokens {tokenizer}");
                replica
            });
            assert!(replicas.iter().all(|replica| *replica == replicas[0]), "{replicas:?}");
        }
    }
}

#[test]
fn one_model_is_shown_only_to_those_who_may_use_it() {
    let config = "aliases = ['org/fast']\n[pools.p.adapters.tuned]\npath = '/tuned'\ntenants = ['a']\n";
    let (_mocks, gateway) = mocked(1, &(config.to_owned() + &tenant("a", "") + &tenant("b", "")));
    let get = |key, name| {
        gateway.connect().send(format!("GET /v1/models/{name} HTTP/1.1\r\nHost: test\r\n{}\r\n", bearer(key))).reply()
    };
    for (name, id) in [("org/fast", "org/fast"), ("org%2Ffast", "org/fast"), ("tuned", "tuned")] {
        assert_eq!(get("a", name).json()["id"], id);
    }
    for name in ["tuned", "%ff", ""] {
        get("b", name).expect_error(404, "model_not_found");
    }
    get("c", "m").expect_error(401, "invalid_api_key");
}

#[test]
fn only_listed_origins_get_cors_headers() {
    let mock = Mock::start();
    let rest = pool(&[&mock.url]) + &tenant("a", "");
    let ask = |gateway: &Gateway, method: &str, origin: &str| {
        let headers = format!("Host: test\r\nOrigin: {origin}\r\nAccess-Control-Request-Headers: authorization\r\n");
        gateway.connect().send(format!("{method} {CHAT} HTTP/1.1\r\n{headers}\r\n")).reply()
    };
    let (app, allow) = ("https://app.example", "access-control-allow-origin");
    let gateway = Gateway::start(&format!("cors_origins = ['HTTPS://App.example:443/']\n{rest}"));
    let preflight = ask(&gateway, "OPTIONS", app);
    assert_eq!((preflight.status(), preflight.header(allow)), (200, Some(app)));
    assert_eq!(preflight.header("access-control-allow-headers"), Some("authorization"));
    let refusal = ask(&gateway, "POST", app);
    assert_eq!((refusal.status(), refusal.header(allow), refusal.header("vary")), (401, Some(app), Some("origin")));
    assert_eq!(ask(&gateway, "OPTIONS", "https://app.example.org").header(allow), None);

    gateway.rewrite(&format!("cors_origins = ['app.example']\n{rest}"));
    assert!(gateway.order(&["reload"]).1.contains("`app.example` is not an origin"));
    for (origins, allowed) in [("'*'", Some("*")), ("", None)] {
        gateway.rewrite(&format!("cors_origins = [{origins}]\n{rest}"));
        assert!(gateway.order(&["reload"]).0);
        assert_eq!(ask(&gateway, "OPTIONS", app).header(allow), allowed);
    }
}
