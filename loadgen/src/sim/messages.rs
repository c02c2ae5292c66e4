//! An answer in the Messages API, as vLLM writes it.

use serde_json::{Value, json};

use super::named::{Answer, Telling};

pub(super) struct Messages;

impl Telling for Messages {
    const NUMBERS_EVENTS: bool = false;

    fn before_prefill(&self, _: &Answer) -> Vec<Value> {
        Vec::new()
    }

    fn opening(&self, answer: &Answer) -> Vec<Value> {
        let usage = json!({"input_tokens": answer.input_tokens, "output_tokens": 0});
        let mut message = message(answer, json!([]), Value::Null, usage);
        message["stop_sequence"] = Value::Null;
        vec![
            json!({"type": "message_start", "message": message}),
            json!({"type": "content_block_start", "content_block": block(answer, ""), "index": 0}),
        ]
    }

    fn delta(&self, answer: &Answer, text: &str) -> Value {
        let delta = match answer.tool {
            Some(_) => json!({"type": "input_json_delta", "partial_json": text}),
            None => json!({"type": "text_delta", "text": text}),
        };
        json!({"type": "content_block_delta", "delta": delta, "index": 0})
    }

    fn ending(&self, answer: &Answer) -> Vec<Value> {
        let delta = json!({"stop_reason": stop_reason(answer), "stop_sequence": null});
        vec![
            json!({"type": "content_block_stop", "index": 0}),
            json!({"type": "message_delta", "delta": delta, "usage": usage(answer)}),
            json!({"type": "message_stop"}),
        ]
    }

    fn whole(&self, answer: &Answer) -> Value {
        message(answer, json!([block(answer, &answer.text)]), stop_reason(answer).into(), usage(answer))
    }
}

fn message(answer: &Answer, content: Value, stop_reason: Value, usage: Value) -> Value {
    json!({
        "id": format!("chatcmpl-{:016x}", answer.id), "type": "message", "role": "assistant", "content": content,
        "model": answer.model, "stop_reason": stop_reason, "usage": usage,
    })
}

fn block(answer: &Answer, text: &str) -> Value {
    let Some(name) = &answer.tool else { return json!({"type": "text", "text": text}) };
    let input = serde_json::from_str(text).unwrap_or(json!({}));
    json!({"type": "tool_use", "id": format!("chatcmpl-tool-{:016x}", answer.id), "name": name, "input": input})
}

fn stop_reason(answer: &Answer) -> &'static str {
    match (answer.stops, &answer.tool) {
        (false, _) => "max_tokens",
        (true, Some(_)) => "tool_use",
        (true, None) => "end_turn",
    }
}

fn usage(&Answer { input_tokens, output_tokens, cache, .. }: &Answer) -> Value {
    let Some((read, written)) = cache else {
        return json!({"input_tokens": input_tokens, "output_tokens": output_tokens});
    };
    json!({
        "input_tokens": input_tokens - read - written, "output_tokens": output_tokens,
        "cache_creation_input_tokens": written, "cache_read_input_tokens": read,
    })
}
