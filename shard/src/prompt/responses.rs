//! Reads a Responses request as a chat, as vLLM does (`entrypoints/openai/responses/utils.py`).

use serde_json::{Value, json};

use super::as_chat::{Chat, items, message, object, parse, take, tool, tool_call, tool_result};
use crate::json::Object;

/// What reaches the prompt before `input`.
pub const EXTRAS: [&str; 4] = ["chat_template_kwargs", "tools", "instructions", "previous_input_messages"];

pub fn to_chat(body: &Object) -> Option<Chat> {
    let tools = items(parse(body, "tools")?);
    let mut chat = Chat {
        tools: (!tools.is_empty()).then(|| tools.into_iter().flat_map(functions).collect()),
        reasoning_effort: take(&mut parse(body, "reasoning")?, "effort"),
        ..Chat::default()
    };
    let instructions = body.string("instructions").ok()?.filter(|text| !text.is_empty());
    chat.messages.extend(instructions.map(|text| message("system", text)));
    // Only gpt-oss reads these, in a format of its own.
    for earlier in items(parse(body, "previous_input_messages")?) {
        let text = chat.approximate(&earlier);
        chat.messages.push(message("user", text));
    }
    match parse(body, "input")? {
        Value::Array(input) => {
            chat.continues = input.last().is_some_and(is_unfinished);
            input.into_iter().for_each(|item| add_item(&mut chat, item));
        }
        text => chat.messages.push(message("user", text.as_str()?)),
    }
    Some(chat)
}

fn is_unfinished(item: &Value) -> bool {
    matches!(item["type"].as_str(), None | Some("message" | "reasoning"))
        && matches!(item["status"].as_str(), Some("in_progress" | "incomplete"))
}

fn add_item(chat: &mut Chat, mut item: Value) {
    let id = take(&mut item, "call_id");
    match (item["type"].as_str(), item["role"].as_str()) {
        (Some("function_call"), _) => {
            add_call(chat, tool_call(id, full_name(&item["namespace"], &item), take(&mut item, "arguments")));
        }
        (Some("custom_tool_call"), _) => {
            let arguments = object([("input", take(&mut item, "input"))]);
            add_call(chat, tool_call(id, take(&mut item, "name"), arguments));
        }
        (Some("function_call_output" | "custom_tool_call_output"), _) => {
            chat.messages.push(tool_result(id, take(&mut item, "output")));
        }
        (Some("reasoning"), _) => {
            let text = item["content"][0]["text"].as_str().or(item["summary"][0]["text"].as_str());
            *assistant_field(chat, "reasoning", Value::is_null) = text.unwrap_or_default().into();
        }
        // vLLM reads only the first part of an assistant's message.
        (_, Some("assistant")) if let Some(text) = item["content"].as_str().or(item["content"][0]["text"].as_str()) => {
            *assistant_field(chat, "content", Value::is_null) = text.into();
        }
        (_, Some(_)) => chat.messages.push(object(["role", "content"].map(|field| (field, take(&mut item, field))))),
        _ => {
            let text = chat.approximate(&item);
            chat.messages.push(message("user", text));
        }
    }
}

fn add_call(chat: &mut Chat, call: Value) {
    match assistant_field(chat, "tool_calls", |_| true) {
        Value::Array(calls) => calls.push(call),
        absent => *absent = vec![call].into(),
    }
}

/// A run of an assistant's items is one message, until an item finds its field taken.
fn assistant_field<'a>(chat: &'a mut Chat, field: &str, has_room: fn(&Value) -> bool) -> &'a mut Value {
    if !chat.messages.last().is_some_and(|last| last["role"] == "assistant" && has_room(&last[field])) {
        chat.messages.push(json!({"role": "assistant"}));
    }
    let last = chat.messages.len() - 1;
    &mut chat.messages[last][field]
}

/// The functions that the model is shown for a tool. Built-in tools have none.
fn functions(mut given: Value) -> Vec<Value> {
    let function = |namespace: &Value, mut given: Value| {
        tool(full_name(namespace, &given), take(&mut given, "parameters"), &mut given)
    };
    match given["type"].as_str() {
        Some("function") => vec![function(&Value::Null, given)],
        Some("namespace") => {
            let members = items(take(&mut given, "tools")).into_iter().filter(|member| member["type"] == "function");
            members.map(|member| function(&given["name"], member)).collect()
        }
        Some("custom") => {
            let input = json!({"type": "string", "description": "The freeform text payload for this tool."});
            let parameters = json!({
                "type": "object", "properties": {"input": input}, "required": ["input"], "additionalProperties": false,
            });
            vec![tool(take(&mut given, "name"), parameters, &mut json!({"description": given["description"]}))]
        }
        _ => Vec::new(),
    }
}

fn full_name(namespace: &Value, named: &Value) -> Value {
    /// A namespace is repeated for each of its members, so a long one would multiply the body.
    const MAX_NAMESPACE_BYTES: usize = 256;
    match (namespace.as_str(), named["name"].as_str()) {
        (Some(namespace), Some(name)) if (1..=MAX_NAMESPACE_BYTES).contains(&namespace.len()) => {
            format!("{namespace}__{name}").into()
        }
        (_, name) => name.into(),
    }
}
