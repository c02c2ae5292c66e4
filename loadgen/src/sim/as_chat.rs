//! Rewrites a Responses or Messages request as a chat, which is how vLLM serves them.
//!
//! Each item becomes a message of plain text. That is near enough to the real prompt in size, and
//! keeps one turn a prefix of the next.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::{Fields, wrong};
use super::words::fingerprint;

const SHARED_FIELDS: [&str; 6] = ["model", "stream", "temperature", "cache_salt", "ignore_eos", "logit_bias"];

pub(super) fn of_response(fields: &Fields<'_>) -> Result<String, ApiError> {
    if let Some(id) = fields.typed::<String>("previous_response_id")? {
        let message = format!("Response with id '{id}' not found.");
        return Err(ApiError::new(hyper::StatusCode::NOT_FOUND, "invalid_request_error", message).at("response_id"));
    }
    let items = match fields.typed("input")?.ok_or_else(|| wrong("input", "field required"))? {
        Value::Array(items) => items,
        text => vec![json!({"content": text})],
    };
    chat(fields, "instructions", &items, "max_output_tokens")
}

pub(super) fn of_message(fields: &Fields<'_>) -> Result<String, ApiError> {
    let messages: Vec<Value> = fields.typed("messages")?.ok_or_else(|| wrong("messages", "field required"))?;
    chat(fields, "system", &messages, "max_tokens")
}

fn chat(fields: &Fields<'_>, system_field: &str, items: &[Value], limit_field: &str) -> Result<String, ApiError> {
    let value = |name| fields.typed::<Value>(name).map(Option::unwrap_or_default);
    let message = |role: &str, content: &Value| json!({"role": role, "content": text_of(content)});
    let system = fields.typed(system_field)?.map(|content| message("system", &content));
    let turns = items.iter().map(|item| message(item["role"].as_str().unwrap_or("user"), item));
    let mut chat = json!({"messages": system.into_iter().chain(turns).collect::<Value>()});
    chat["max_tokens"] = value(limit_field)?;
    for name in SHARED_FIELDS {
        chat[name] = value(name)?;
    }
    let choice = value("tool_choice")?;
    let tools = value("tools")?;
    let forced = if choice == "required" || choice["type"] == "any" { &tools[0] } else { &choice };
    if let Some(name) = forced["name"].as_str() {
        chat["tool_choice"] = json!({"function": {"name": name}});
    }
    Ok(chat.to_string())
}

/// What the model would read of an item or a block. An image is one word.
fn text_of(value: &Value) -> String {
    let lines: Vec<String> = match value {
        Value::String(text) if !text.starts_with("x-anthropic-billing-header") => return text.clone(),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        Value::Object(members) => Vec::from_iter(members.iter().map(|(name, member)| match name.as_str() {
            "text" | "thinking" | "content" | "output" | "name" | "arguments" => text_of(member),
            "input" => member.to_string(),
            "source" | "image_url" => format!("{:x}", fingerprint(&member.to_string())),
            _ => String::new(),
        })),
        _ => Vec::new(),
    };
    Vec::from_iter(lines.into_iter().filter(|line| !line.is_empty())).join("\n")
}
