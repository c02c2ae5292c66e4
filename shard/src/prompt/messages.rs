//! Reads a Messages request as a chat, as vLLM does (`entrypoints/anthropic/serving.py`).

use serde_json::{Value, json};

use super::as_chat::{Chat, items, message, object, parse, take, tool, tool_call, tool_result};
use super::chat::BILLING_LINE;
use crate::json::Object;

/// What reaches the prompt before `messages`.
pub const EXTRAS: [&str; 3] = ["chat_template_kwargs", "tools", "system"];

/// With `merges_system`, later system messages join the first, for a template that refuses them.
pub fn to_chat(body: &Object, merges_system: bool) -> Option<Chat> {
    let (tools, is_thinking_off) = (parse(body, "tools")?, parse(body, "thinking")?["type"] == "disabled");
    let effort = take(&mut parse(body, "output_config")?, "effort");
    let mut chat = Chat {
        tools: tools.is_array().then(|| items(tools).into_iter().map(declared_tool).collect()),
        reasoning_effort: if is_thinking_off { "none".into() } else { effort },
        ..Chat::default()
    };
    let mut system = match parse(body, "system")? {
        Value::String(text) => text,
        blocks => system_text(&mut chat, items(blocks)),
    };
    let Value::Array(turns) = parse(body, "messages")? else { return None };
    for mut turn in turns {
        let blocks = blocks(take(&mut turn, "content"));
        match turn["role"].as_str()? {
            "system" => match system_text(&mut chat, blocks) {
                text if merges_system || text.is_empty() => system += &text,
                text => chat.messages.push(message("system", text)),
            },
            role => add_turn(&mut chat, role, blocks),
        }
    }
    if !system.is_empty() {
        chat.messages.insert(0, message("system", system));
    }
    Some(chat)
}

/// Clients write the same text as a string in one turn and as a block in another.
fn blocks(content: Value) -> Vec<Value> {
    if content.is_string() { vec![object([("type", "text".into()), ("text", content)])] } else { items(content) }
}

fn system_text(chat: &mut Chat, blocks: Vec<Value>) -> String {
    let texts: Vec<Value> = blocks
        .into_iter()
        .map(|mut block| if block["type"] == "text" { take(&mut block, "text") } else { chat.approximate(&block) })
        .collect();
    texts.iter().filter_map(Value::as_str).filter(|text| !text.starts_with(BILLING_LINE)).collect()
}

fn add_turn(chat: &mut Chat, role: &str, blocks: Vec<Value>) {
    let (mut parts, mut calls, mut reasoning) = (Vec::new(), Vec::new(), None::<String>);
    for mut block in blocks {
        match block["type"].as_str() {
            Some("text") => parts.extend(Some(take(&mut block, "text")).filter(|text| text != "")),
            Some("image") => parts.push(image(&mut block)),
            Some("thinking") => *reasoning.get_or_insert_default() += block["thinking"].as_str().unwrap_or_default(),
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                calls.push(tool_call(take(&mut block, "id"), take(&mut block, "name"), take(&mut block, "input")));
            }
            Some("tool_result") if role == "user" => add_tool_result(chat, block),
            _ => parts.push(chat.approximate(&block)),
        }
    }
    if role != "user" || !parts.is_empty() {
        let mut turn = message(role, parts);
        if !calls.is_empty() {
            turn["tool_calls"] = calls.into();
        }
        if let Some(reasoning) = reasoning {
            turn["reasoning"] = reasoning.into();
        }
        chat.messages.push(turn);
    }
}

/// A result goes before the turn that holds it, and its images follow it as a user's message.
fn add_tool_result(chat: &mut Chat, mut result: Value) {
    let (mut texts, mut images) = (Vec::new(), Vec::new());
    for mut block in blocks(take(&mut result, "content")) {
        match block["type"].as_str() {
            Some("text") => texts.push(take(&mut block, "text")),
            Some("image") => images.push(image(&mut block)),
            Some("tool_reference") => texts.push(chat.approximate(&block)),
            _ => {}
        }
    }
    let text = texts.iter().filter_map(Value::as_str).collect::<Vec<_>>().join("\n");
    chat.messages.push(tool_result(take(&mut result, "tool_use_id"), text.into()));
    if !images.is_empty() {
        chat.messages.push(message("user", images));
    }
}

fn image(block: &mut Value) -> Value {
    object([("image_url", take(block, "source"))])
}

fn declared_tool(mut given: Value) -> Value {
    let mut schema = take(&mut given, "input_schema");
    if let Some(schema) = schema.as_object_mut() {
        schema.entry("type").or_insert_with(|| json!("object"));
    }
    tool(take(&mut given, "name"), schema, &mut given)
}
