//! An alias's default fields, in the spelling of each API.
//!
//! A default never overrules the client, and is left out where the two together would be invalid.

use serde_json::{Map, Value, json};

use super::dialect::Dialect;
use crate::wire::json::{Edit, Json, Object};

const LIMITS: [&str; 3] = ["max_completion_tokens", "max_tokens", "max_output_tokens"];
const EFFORTS: [&str; 3] = ["/reasoning_effort", "/reasoning/effort", "/output_config/effort"];
/// Any of these decides the form of the answer, and the engine takes only one.
const FORMATS: [&str; 2] = ["response_format", "structured_outputs"];

#[derive(Default)]
pub struct Defaults {
    /// This limit is applied beside the pool's own limit, once the size of the prompt is known.
    pub output_limit: Option<u32>,
    chat: Map<String, Value>,
    responses: Map<String, Value>,
    messages: Map<String, Value>,
}

impl Defaults {
    pub fn new(given: &Map<String, Value>) -> Self {
        let limit = LIMITS.iter().find_map(|field| given.get(*field)?.as_u64());
        Self {
            output_limit: limit.map(|tokens| tokens.try_into().unwrap_or(u32::MAX)),
            chat: respell(given, Dialect::Chat),
            responses: respell(given, Dialect::Responses),
            messages: respell(given, Dialect::Messages),
        }
    }

    /// The fields that the request needs, with their new JSON.
    pub fn fill<'a>(&'a self, dialect: Dialect, request: &Object) -> Vec<(&'a str, String)> {
        let defaults = match dialect {
            Dialect::Chat => &self.chat,
            Dialect::Responses => &self.responses,
            Dialect::Messages => &self.messages,
        };
        let mut edits = merge(defaults, request);
        edits.retain(|(field, _)| goes_with(field, defaults, request));
        edits
    }
}

fn respell(given: &Map<String, Value>, dialect: Dialect) -> Map<String, Value> {
    let mut fields = Value::Object(given.clone());
    if let Some(effort) = EFFORTS.iter().find_map(|place| fields.pointer(place)).cloned() {
        set_effort(&mut fields, dialect, effort);
    }
    if let Some(stop) = given.get("stop").or(given.get("stop_sequences")) {
        let field = if dialect == Dialect::Messages { "stop_sequences" } else { "stop" };
        fields[field] = if stop.is_string() { json!([stop]) } else { stop.clone() };
    }
    if let Some(format) = given.get("response_format") {
        set_format(&mut fields, dialect, format);
    }
    let Value::Object(mut fields) = fields else { return Map::new() };
    fields.retain(|field, value| !LIMITS.contains(&field.as_str()) && is_known_to(dialect, field, value));
    fields
}

fn set_effort(fields: &mut Value, dialect: Dialect, effort: Value) {
    match (dialect, effort.as_str()) {
        (Dialect::Chat, _) => fields["reasoning_effort"] = effort,
        (Dialect::Responses, _) => set_within(&mut fields["reasoning"], "effort", effort),
        (Dialect::Messages, Some("none")) => fields["thinking"] = json!({"type": "disabled"}),
        (Dialect::Messages, Some("minimal")) => set_within(&mut fields["output_config"], "effort", "low".into()),
        (Dialect::Messages, _) => set_within(&mut fields["output_config"], "effort", effort),
    }
}

/// `format` is a chat's `response_format`. The other APIs keep its schema beside its type.
fn set_format(fields: &mut Value, dialect: Dialect, format: &Value) {
    let mut flat = format["json_schema"].as_object().cloned().unwrap_or_default();
    flat.insert("type".to_owned(), format["type"].clone());
    match dialect {
        Dialect::Messages if flat.contains_key("schema") => {
            set_within(&mut fields["output_config"], "format", flat.into());
        }
        Dialect::Responses => set_within(&mut fields["text"], "format", flat.into()),
        Dialect::Chat | Dialect::Messages => {}
    }
}

fn set_within(object: &mut Value, key: &str, value: Value) {
    if object.is_null() || object.is_object() {
        object[key] = value;
    }
}

/// Tools have another shape in each API, so they are given only to the one that they were written for.
fn is_known_to(dialect: Dialect, field: &str, value: &Value) -> bool {
    match (field, dialect) {
        ("reasoning_effort" | "response_format", _) => dialect == Dialect::Chat,
        ("reasoning" | "text", _) => dialect == Dialect::Responses,
        ("output_config" | "stop_sequences", _) => dialect == Dialect::Messages,
        ("stop", _) => dialect != Dialect::Messages,
        ("tools", Dialect::Chat) => value[0]["function"].is_object(),
        ("tools", Dialect::Responses) => value[0]["function"].is_null() && value[0]["input_schema"].is_null(),
        ("tools", Dialect::Messages) => value[0]["input_schema"].is_object(),
        ("tool_choice", Dialect::Chat) => value.is_string() || value["function"].is_object(),
        ("tool_choice", Dialect::Responses) => {
            value.is_string() || (value["type"] == "function" && value["name"].is_string())
        }
        ("tool_choice", Dialect::Messages) => value.is_object() && value["type"] != "function",
        _ => true,
    }
}

/// Objects merge by key. One that has a `type` is a single choice, which the client makes whole.
fn merge<'a>(defaults: &'a Map<String, Value>, given: &Object) -> Vec<(&'a str, String)> {
    let mut edits = Vec::new();
    for (field, default) in defaults {
        let own = given.get(field);
        if own.is_null() {
            edits.push((field.as_str(), default.to_string()));
            continue;
        }
        let Value::Object(inner) = default else { continue };
        let is_single_choice = inner.contains_key("type") || FORMATS.contains(&field.as_str());
        if !is_single_choice && let Some(merged) = merge_object(inner, own) {
            edits.push((field.as_str(), merged));
        }
    }
    edits
}

fn merge_object(defaults: &Map<String, Value>, Json(own): Json) -> Option<String> {
    let own = Object::within(own, usize::MAX)?;
    let edits = merge(defaults, &own);
    if edits.is_empty() {
        return None;
    }
    let mut merged = String::new();
    splice(&own, &edits, |piece| merged.push_str(piece));
    Some(merged)
}

/// Passes on the edited object in pieces.
pub fn splice(object: &Object, edits: &[(&str, String)], out: impl FnMut(&str)) {
    let values = Vec::from_iter(edits.iter().map(|(_, json)| [json.as_str()]));
    let edits: Vec<Edit> = edits.iter().zip(&values).map(|((field, _), value)| (*field, &value[..])).collect();
    object.splice(&edits, out);
}

/// Whether the engine takes that default beside what the client sent.
fn goes_with(field: &str, defaults: &Map<String, Value>, request: &Object) -> bool {
    let is_true = |field| request.boolean(field) == Ok(Some(true));
    let has_format = FORMATS.iter().any(|format| request.has(format)) || !request.get("text").at("format").is_null();
    match field {
        "temperature" if defaults[field].as_f64() == Some(0.0) => !matches!(request.integer("n"), Ok(Some(2..))),
        "n" => request.get("temperature").0.parse() != Ok(0.0),
        "tool_choice" if has_format => defaults[field] == "auto" || defaults[field] == "none",
        "tool_choice" if request.has("tools") => has_chosen_tool(request.get("tools"), &defaults[field]),
        "tool_choice" => defaults.contains_key("tools"),
        "top_logprobs" if request.has("logprobs") => is_true("logprobs"),
        "top_logprobs" => defaults.contains_key("logprobs"),
        "logprobs" => !request.has("top_logprobs") || defaults[field] != false,
        "add_generation_prompt" => !is_true("continue_final_message"),
        "continue_final_message" => !is_true("add_generation_prompt"),
        "response_format" | "structured_outputs" => !has_format && !forces_tool(request),
        "text" => !request.has("structured_outputs"),
        _ => true,
    }
}

/// Whether `tools` has the tool that `choice` names, or any tool if it names none.
fn has_chosen_tool(tools: Json, choice: &Value) -> bool {
    match choice["function"]["name"].as_str().or(choice["name"].as_str()) {
        Some(name) => tools.items().any(|tool| tool.at("function").or(tool).at("name").is(name)),
        None => tools.items().next().is_some(),
    }
}

/// Whether the answer must be a tool call, in any API's spelling.
pub fn forces_tool(request: &Object) -> bool {
    let choice = request.get("tool_choice");
    let kind = choice.at("type").or(choice);
    ["required", "any", "tool", "function"].iter().any(|forced| kind.is(forced))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(defaults: Value, dialect: Dialect, request: Value) -> Value {
        let defaults = Defaults::new(defaults.as_object().unwrap());
        let text = request.to_string();
        let request = Object::parse(&text).unwrap();
        let mut filled = String::new();
        splice(&request, &defaults.fill(dialect, &request), |piece| filled.push_str(piece));
        serde_json::from_str(&filled).unwrap()
    }

    #[test]
    fn each_api_gets_its_own_spelling() {
        let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": {}}});
        let flat = json!({"type": "json_schema", "name": "a", "schema": {}});
        let defaults = json!({"reasoning_effort": "low", "stop": "x", "response_format": format, "max_tokens": 5});
        for (dialect, expected) in [
            (Dialect::Chat, json!({"reasoning_effort": "low", "stop": ["x"], "response_format": format})),
            (Dialect::Responses, json!({"reasoning": {"effort": "low"}, "stop": ["x"], "text": {"format": flat}})),
            (Dialect::Messages, json!({"output_config": {"effort": "low", "format": flat}, "stop_sequences": ["x"]})),
        ] {
            assert_eq!(filled(defaults.clone(), dialect, json!({})), expected);
        }
    }

    #[test]
    fn objects_merge_by_key_and_the_client_wins() {
        let defaults =
            json!({"kwargs": {"a": 1, "b": {"c": 1}}, "thinking": {"type": "enabled", "budget_tokens": 1024}});
        let request = json!({"kwargs": {"a": 2, "b": {}}, "thinking": {"type": "disabled"}});
        let expected = json!({"kwargs": {"a": 2, "b": {"c": 1}}, "thinking": {"type": "disabled"}});
        assert_eq!(filled(defaults, Dialect::Chat, request), expected);
    }

    #[test]
    fn a_default_that_would_make_the_request_invalid_is_left_out() {
        let named = json!({"type": "function", "function": {"name": "a"}});
        for (defaults, request) in [
            (json!({"temperature": 0}), json!({"n": 2})),
            (json!({"n": 2}), json!({"temperature": 0})),
            (json!({"tool_choice": "required"}), json!({})),
            (json!({"tool_choice": named}), json!({"tools": [{"function": {"name": "b"}}]})),
            (json!({"tool_choice": named}), json!({"tools": [named], "structured_outputs": {"regex": "a"}})),
            (json!({"top_logprobs": 2}), json!({"logprobs": false})),
            (json!({"add_generation_prompt": true}), json!({"continue_final_message": true})),
            (json!({"response_format": {"type": "json_object"}}), json!({"structured_outputs": {"regex": "a"}})),
            (json!({"structured_outputs": {"regex": "a"}}), json!({"tool_choice": named})),
        ] {
            assert_eq!(filled(defaults, Dialect::Chat, request.clone()), request);
        }
    }
}
