//! Reads a Responses request as vLLM does (`entrypoints/openai/responses/utils.py`).

use ahash::AHashMap;

use super::chat;
use super::conversation::{ChatMessage, Conversation, Part, Tool, ToolCall, ToolName};
use super::size::Fallback;
use crate::wire::json::{Json, Object};

/// A namespace is repeated for each of its members, so a long one would multiply the body.
const MAX_NAMESPACE_BYTES: usize = 256;
const FREEFORM_PARAMETERS: Json = Json(
    r#"{"type": "object", "properties": {"input": {"type": "string", "description": "The freeform text payload for this tool."}},
    "required": ["input"], "additionalProperties": false}"#,
);

pub fn read<'a>(body: &Object<'a>) -> Result<Conversation<'a>, Fallback> {
    let input = body.get("input");
    let instructions = body.get("instructions");
    let tools = body.get("tools");
    let mut messages = Vec::new();
    if instructions.escaped().is_some_and(|text| !text.is_empty()) {
        messages.push(ChatMessage::new("system", [Part::Text(instructions)]));
    }
    // Only gpt-oss reads these, in a format of its own.
    for item in body.get("previous_input_messages").items() {
        messages.push(ChatMessage::new("user", [Part::Unknown(item)]));
    }
    if !input.is_array() {
        messages.push(ChatMessage::new("user", [Part::Text(input)]));
    }
    let mut declared = Vec::from_iter(body.items(tools));
    let own_tools = declared.len();
    let mut continues = false;
    for (item, [kind, added]) in body.pick_each(input, ["type", "tools"]) {
        // vLLM moves these into `tools`, where a later definition replaces an earlier one.
        if kind.is("additional_tools") || kind.is("tool_search_output") {
            declared.extend(added.items());
        }
        if !kind.is("additional_tools") {
            continues = add_item(body, &mut messages, item)?;
        }
    }
    let has_added_tools = declared.len() > own_tools;
    if has_added_tools {
        declared = latest(declared);
    }
    Ok(Conversation {
        messages,
        tools: if declared.is_empty() {
            None
        } else {
            Some(declared.into_iter().flat_map(|tool| functions(body, tool)).collect())
        },
        template_options: body.get("chat_template_kwargs"),
        reasoning_effort: body.get("reasoning").at("effort"),
        continues,
        adds_generation_prompt: !continues,
        ..Conversation::default()
    })
}

/// One definition for each name, in the place of its first.
fn latest(declared: Vec<Json>) -> Vec<Json> {
    let mut kept = Vec::new();
    let mut places = AHashMap::new();
    for tool in declared {
        let [kind, name] = tool.pick(["type", "name"]);
        // A namespace keeps the members that it had.
        if kind.is("namespace") {
            kept.push(tool);
            continue;
        }
        let place = *places.entry((kind.0, name.0)).or_insert(kept.len());
        match kept.get_mut(place) {
            Some(earlier) => *earlier = tool,
            None => kept.push(tool),
        }
    }
    kept
}

/// Says whether the item is unfinished.
fn add_item<'a>(body: &Object<'a>, messages: &mut Vec<ChatMessage<'a>>, item: Json<'a>) -> Result<bool, Fallback> {
    let [kind, role, status, content, id, name] =
        body.pick(item, ["type", "role", "status", "content", "call_id", "name"]);
    let kind = kind.word();
    match (kind.as_deref(), role.word()) {
        (Some(kind @ ("function_call" | "custom_tool_call")), _) => {
            let is_freeform = kind == "custom_tool_call";
            let arguments_field = if is_freeform { "input" } else { "arguments" };
            let [namespace, arguments] = body.pick(item, ["namespace", arguments_field]);
            let name = if is_freeform { name.into() } else { within(namespace, name) };
            assistant(messages, |_| true).calls.push(ToolCall { id, name, arguments, is_freeform });
        }
        (Some("function_call_output" | "custom_tool_call_output"), _) => {
            messages.push(ChatMessage::tool_result(id, chat::parts(body, body.pick(item, ["output"])[0])?));
        }
        (Some("reasoning"), _) => {
            let text = content.first().at("text").or(item.at("summary").first().at("text"));
            assistant(messages, |last| last.reasoning.is_none()).reasoning = Some(vec![text]);
        }
        (_, Some(role)) => {
            if role == "assistant"
                && let Some(text) = first_text(body, content)
            {
                assistant(messages, |last| last.parts.is_empty()).parts.push(Part::Text(text));
            } else {
                messages.push(ChatMessage::new(role, chat::parts(body, content)?));
            }
        }
        _ => messages.push(ChatMessage::new("user", [Part::Unknown(item)])),
    }
    let can_continue = matches!(kind.as_deref(), None | Some("message" | "reasoning"));
    Ok(can_continue && (status.is("in_progress") || status.is("incomplete")))
}

/// vLLM reads only the first part of an assistant's message.
fn first_text<'a>(body: &Object<'a>, content: Json<'a>) -> Option<Json<'a>> {
    if content.is_string() {
        return Some(content);
    }
    let (_, [text, refusal]) = body.pick_each(content, ["text", "refusal"]).next()?;
    let text = text.or(refusal);
    text.is_string().then_some(text)
}

/// A run of an assistant's items is one message, until an item finds its place taken.
fn assistant<'a, 'b>(
    messages: &'b mut Vec<ChatMessage<'a>>,
    has_room: fn(&ChatMessage) -> bool,
) -> &'b mut ChatMessage<'a> {
    let joins_last = messages.last().is_some_and(|last| last.role == "assistant" && has_room(last));
    if !joins_last {
        messages.push(ChatMessage::new("assistant", []));
    }
    messages.last_mut().expect("there is a message by now")
}

/// The functions that the model is shown for a tool. Built-in tools have none.
fn functions<'a>(body: &Object<'a>, given: Json<'a>) -> Vec<Tool<'a>> {
    let tool = Tool::read(body, given, "parameters");
    let read_member = |given| {
        let member = Tool::read(body, given, "parameters");
        Tool { name: within(tool.name.own, member.name.own), ..member }
    };
    match body.pick(given, ["type"])[0].word().as_deref() {
        Some("function") => vec![tool],
        Some("namespace") => {
            let members = given.at("tools").items();
            members.filter(|member| member.at("type").is("function")).map(read_member).collect()
        }
        Some("custom") => {
            vec![Tool {
                name: tool.name,
                description: tool.description,
                parameters: FREEFORM_PARAMETERS,
                ..Tool::default()
            }]
        }
        _ => Vec::new(),
    }
}

fn within<'a>(namespace: Json<'a>, own: Json<'a>) -> ToolName<'a> {
    let is_usable = namespace.escaped().is_some_and(|name| (1..=MAX_NAMESPACE_BYTES).contains(&name.len()));
    if is_usable { ToolName { namespace, own } } else { own.into() }
}
