//! A Responses or Messages request, rewritten as the chat that vLLM makes of it. This is only for
//! counting and hashing: the replica gets the original.
//!
//! The rewriting also drops what changes from turn to turn without changing the prompt, such as
//! item ids and `cache_control` marks, so hashes of its bytes hold from one turn to the next.

use serde_json::{Value, json};

use crate::json::Object;

#[derive(Default)]
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Option<Vec<Value>>,
    pub reasoning_effort: Value,
    pub continues: bool,
    /// Something that we cannot reproduce stands in the chat as its JSON.
    pub is_approximate: bool,
}

impl Chat {
    /// The text that stands for an unknown item or block. The turns before it keep their hashes.
    pub fn approximate(&mut self, unknown: &Value) -> Value {
        self.is_approximate = true;
        unknown.to_string().into()
    }

    /// The body of the chat request.
    pub fn into_json(self, original: &Object) -> Option<String> {
        let body = object([
            ("messages", self.messages.into()),
            ("tools", self.tools.into()),
            ("reasoning_effort", self.reasoning_effort),
            ("chat_template_kwargs", parse(original, "chat_template_kwargs")?),
            ("continue_final_message", self.continues.into()),
            ("add_generation_prompt", (!self.continues).into()),
        ]);
        serde_json::to_string(&body).ok()
    }
}

/// A field of the request: `null` if it is absent, and `None` if it cannot be read.
pub fn parse(body: &Object, field: &str) -> Option<Value> {
    body.get(field).map_or(Some(Value::Null), |json| serde_json::from_str(json).ok())
}

/// Moves a member out of an object. Any other value has none.
pub fn take(value: &mut Value, key: &str) -> Value {
    value.get_mut(key).map(Value::take).unwrap_or_default()
}

/// The items of a list. Any other value has none.
pub fn items(value: Value) -> Vec<Value> {
    if let Value::Array(items) = value { items } else { Vec::new() }
}

/// Moves its values, where `json!` would copy them.
pub fn object<const N: usize>(members: [(&str, Value); N]) -> Value {
    members.into_iter().collect()
}

pub fn message(role: &str, content: impl Into<Value>) -> Value {
    object([("role", role.into()), ("content", content.into())])
}

pub fn tool_call(id: Value, name: Value, arguments: Value) -> Value {
    json!({"id": id, "function": {"name": name, "arguments": arguments}})
}

pub fn tool_result(id: Value, content: Value) -> Value {
    object([("role", "tool".into()), ("tool_call_id", id), ("content", content)])
}

/// A chat's tool, with the other fields that both APIs keep beside the name.
pub fn tool(name: Value, parameters: Value, given: &mut Value) -> Value {
    let [description, strict, deferred] =
        ["description", "strict", "defer_loading"].map(|field| (field, take(given, field)));
    object([("function", object([("name", name), description, ("parameters", parameters), strict, deferred]))])
}
