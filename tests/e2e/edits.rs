//! A cap or a default of ours never makes a valid request invalid.

use serde_json::{Value, json};

use crate::support::*;

fn start(more: &str) -> (Mock, Gateway) {
    let mock = Mock::start();
    let gateway = Gateway::start(&format!("{}{more}", pool(&[&mock.url])));
    (mock, gateway)
}

/// The `fields` of what the replica is sent.
fn sent((mock, gateway): &(Mock, Gateway), path: &str, request: Value, fields: &[&str]) -> Value {
    let _client = gateway.send(path, &request);
    let body = mock.next().request.json();
    fields.iter().map(|field| body[field].clone()).collect()
}

fn thinking(budget: u32) -> Value {
    json!({"type": "enabled", "budget_tokens": budget})
}

#[test]
fn what_must_stay_under_a_lowered_limit_is_lowered_too() {
    let request = chat(json!({"max_tokens": 4_000, "min_tokens": 3_500, "thinking": thinking(3_000)}));
    let fields = ["max_tokens", "min_tokens", "thinking"];
    let rig = start("max_output_tokens = 2000");
    assert_eq!(sent(&rig, "/v1/messages", request.clone(), &fields), json!([2_000, 2_000, thinking(1_500)]));
    assert_eq!(sent(&rig, CHAT, request.clone(), &fields[..2]), json!([2_000, 2_000]));
    assert_eq!(sent(&start("max_output_tokens = 1000"), "/v1/messages", request, &fields), json!([1_000, 1_000, null]));
}

#[test]
fn defaults_come_in_each_apis_spelling_and_give_way_to_the_client() {
    let defaults = "{ max_tokens = 512, reasoning_effort = 'low', chat_template_kwargs = { enable_thinking = false } }";
    let rig = start(&format!("[aliases.m]\npools = {{ p = 1 }}\ndefaults = {defaults}\n"));
    let request = json!({"model": "m", "input": "Hi", "chat_template_kwargs": {}});
    assert_eq!(
        sent(&rig, "/v1/responses", request, &["max_output_tokens", "max_tokens", "reasoning", "chat_template_kwargs"]),
        json!([512, null, {"effort": "low"}, {"enable_thinking": false}])
    );
    assert_eq!(sent(&rig, CHAT, chat(json!({"min_tokens": 600})), &["max_tokens", "min_tokens"]), json!([600, 600]));
    let long = completion(0..4_000, json!({"max_tokens": null}));
    assert_eq!(sent(&rig, COMPLETIONS, long, &["max_tokens"]), json!([96]));
    let overestimated = chat(json!({"messages": [{"role": "user", "content": "internationalization ".repeat(900)}]}));
    assert_eq!(sent(&rig, CHAT, overestimated, &["max_tokens"]), json!([512]));
}

#[test]
fn an_added_limit_that_the_engine_finds_too_long_is_taken_out() {
    let (mock, gateway) = start("max_output_tokens = 100");
    let mut client = gateway.send(CHAT, &chat(json!({})));
    let first = mock.next();
    assert_eq!(first.request.json()["max_tokens"], 100);
    first.respond(400, "", &json!({"error": {"message": "This model's maximum context length is 4096 tokens."}}));
    let second = mock.next();
    assert_eq!(second.request.json()["max_tokens"], Value::Null);
    second.answer();
    assert_eq!(client.reply().status(), 200);
}
