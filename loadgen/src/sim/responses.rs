//! An answer in the Responses API, as vLLM writes it.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;
use super::named::{Answer, Telling};
use super::unix_time;

/// What a response repeats of its request, and what it says of a field that was left out.
const REPEATED: &str = r#"{
    "instructions": null, "metadata": null, "parallel_tool_calls": true, "temperature": 1.0, "tool_choice": "none",
    "tools": [], "top_p": 1.0, "background": false, "max_output_tokens": null, "max_tool_calls": null,
    "previous_response_id": null, "prompt": null, "prompt_cache_options": null, "prompt_cache_key": null,
    "prompt_cache_retention": null, "reasoning": null, "safety_identifier": null, "service_tier": "auto",
    "text": null, "top_logprobs": null, "truncation": "disabled", "user": null, "presence_penalty": 0.0,
    "frequency_penalty": 0.0, "kv_transfer_params": null, "ec_transfer_params": null, "input_messages": null,
    "output_messages": null
}"#;
const TOOL_FIELDS: [&str; 7] =
    ["description", "parameters", "strict", "allowed_callers", "async", "defer_loading", "output_schema"];

pub(super) struct Responses {
    /// The fields that are the same from the first event to the last.
    constant: Value,
}

impl Responses {
    pub fn new(request: &Fields<'_>) -> Result<Self, ApiError> {
        let mut constant: serde_json::Map<_, _> = serde_json::from_str(REPEATED).expect("it is a JSON object");
        for (name, value) in &mut constant {
            if let Some(given) = request.typed(name)? {
                *value = given;
            }
        }
        for tool in constant["tools"].as_array_mut().into_iter().flatten().filter_map(Value::as_object_mut) {
            for name in TOOL_FIELDS {
                tool.entry(name).or_insert(Value::Null);
            }
        }
        let id = request.typed("request_id")?.unwrap_or_else(|| format!("resp_{:016x}", fastrand::u64(..)));
        let own = json!({"id": id, "created_at": unix_time() as u64, "object": "response"});
        Ok(Self { constant: merged(own, constant.into()) })
    }

    fn response(&self, answer: &Answer, status: &str, output: Value, usage: Value) -> Value {
        let details = (status == "incomplete").then(|| json!({"reason": "max_output_tokens"}));
        let progress = json!({
            "incomplete_details": details, "model": answer.model, "output": output, "status": status, "usage": usage,
        });
        merged(self.constant.clone(), progress)
    }
}

impl Telling for Responses {
    const NUMBERS_EVENTS: bool = true;

    fn before_prefill(&self, answer: &Answer) -> Vec<Value> {
        let response = self.response(answer, "in_progress", json!([]), Value::Null);
        ["response.created", "response.in_progress"].map(|kind| json!({"response": response, "type": kind})).into()
    }

    fn opening(&self, answer: &Answer) -> Vec<Value> {
        let part = json!({"part": merged(part(""), json!({"logprobs": []}))});
        let mut events = vec![item_event("added", item(answer, "in_progress", None))];
        if answer.tool.is_none() {
            events.push(within_item(answer, "content_part.added", part));
        }
        events
    }

    fn delta(&self, answer: &Answer, text: &str) -> Value {
        match answer.tool {
            Some(_) => within_item(answer, "function_call_arguments.delta", json!({"delta": text})),
            None => within_item(answer, "output_text.delta", json!({"delta": text, "logprobs": []})),
        }
    }

    fn ending(&self, answer: &Answer) -> Vec<Value> {
        let text = &answer.text;
        let status = status(answer);
        let mut events = match &answer.tool {
            Some(name) => {
                vec![within_item(answer, "function_call_arguments.done", json!({"arguments": text, "name": name}))]
            }
            None => vec![
                within_item(answer, "output_text.done", json!({"text": text, "logprobs": []})),
                within_item(answer, "content_part.done", json!({"part": part(text)})),
            ],
        };
        events.push(item_event("done", item(answer, status, Some(text))));
        events.push(json!({"response": self.whole(answer), "type": format!("response.{status}")}));
        events
    }

    fn whole(&self, answer: &Answer) -> Value {
        let &Answer { input_tokens, output_tokens, .. } = answer;
        let (read, written) = answer.cache.unwrap_or_default();
        let usage = json!({
            "input_tokens": input_tokens,
            "input_tokens_details": {
                "cached_tokens": read, "cache_write_tokens": written,
                "input_tokens_per_turn": [], "cached_tokens_per_turn": [],
            },
            "output_tokens": output_tokens,
            "output_tokens_details": {
                "reasoning_tokens": 0, "tool_output_tokens": 0,
                "output_tokens_per_turn": [], "tool_output_tokens_per_turn": [],
            },
            "total_tokens": input_tokens + output_tokens,
        });
        self.response(answer, status(answer), json!([item(answer, status(answer), Some(&answer.text))]), usage)
    }
}

fn status(answer: &Answer) -> &'static str {
    if answer.stops { "completed" } else { "incomplete" }
}

fn item_id(answer: &Answer) -> String {
    format!("{}_{:016x}", if answer.tool.is_some() { "fc" } else { "msg" }, answer.id)
}

fn item(answer: &Answer, status: &str, text: Option<&str>) -> Value {
    let fields = match &answer.tool {
        Some(name) => json!({
            "type": "function_call", "call_id": format!("chatcmpl-tool-{:016x}", answer.id), "name": name,
            "async": null, "caller": null, "namespace": null, "arguments": text.unwrap_or_default(),
        }),
        None => {
            json!({"type": "message", "role": "assistant", "content": Vec::from_iter(text.map(part)), "phase": null})
        }
    };
    merged(json!({"id": item_id(answer), "status": status}), fields)
}

fn part(text: &str) -> Value {
    json!({"annotations": [], "text": text, "type": "output_text", "logprobs": null})
}

fn item_event(kind: &str, item: Value) -> Value {
    json!({"item": item, "output_index": 0, "type": format!("response.output_item.{kind}")})
}

fn within_item(answer: &Answer, kind: &str, fields: Value) -> Value {
    let mut place = json!({"item_id": item_id(answer), "output_index": 0, "type": format!("response.{kind}")});
    if answer.tool.is_none() {
        place["content_index"] = 0.into();
    }
    merged(fields, place)
}

fn merged(mut object: Value, more: Value) -> Value {
    if let (Some(members), Value::Object(more)) = (object.as_object_mut(), more) {
        members.extend(more);
    }
    object
}
