//! Reads a chat request as vLLM does (`renderers/chat_utils`).

use super::conversation::{ChatMessage, Conversation, Part, Tool, ToolCall};
use super::media::MediaKind;
use super::size::{Fallback, flag};
use crate::wire::json::{Json, Object};

const MESSAGE_FIELDS: [&str; 10] = [
    "role",
    "content",
    "tool_calls",
    "reasoning",
    "reasoning_content",
    "tool_call_id",
    "tools",
    "name",
    "task",
    "refusal",
];
const PART_FIELDS: [&str; 5] = ["type", "uuid", "text", "refusal", "thinking"];

pub fn read<'a>(body: &Object<'a>) -> Result<Conversation<'a>, Fallback> {
    let messages = body.get("messages");
    let tools = body.get("tools");
    let is_well_formed = messages.is_array() && (tools.is_array() || tools.is_null());
    if !is_well_formed || body.has("chat_template") {
        return Err(Fallback::Unrenderable);
    }
    let conversation = Conversation {
        messages: body
            .pick_each(messages, MESSAGE_FIELDS)
            .map(|(_, fields)| message(body, fields))
            .collect::<Result<_, _>>()?,
        tools: if tools.is_array() { Some(read_tools(body, tools)) } else { None },
        documents: body.get("documents"),
        template_options: body.get("chat_template_kwargs"),
        reasoning_effort: body.get("reasoning_effort"),
        continues: flag(body, "continue_final_message", false)?,
        adds_generation_prompt: flag(body, "add_generation_prompt", true)?,
        adds_special_tokens: flag(body, "add_special_tokens", false)?,
    };
    let has_unknown = conversation.parts().any(|part| matches!(part, Part::Unknown(_)));
    if has_unknown { Err(Fallback::Unrenderable) } else { Ok(conversation) }
}

fn message<'a>(body: &Object<'a>, fields: [Json<'a>; MESSAGE_FIELDS.len()]) -> Result<ChatMessage<'a>, Fallback> {
    let [role, content, calls, reasoning, old_reasoning, call_id, tools, name, task, refusal] = fields;
    let role = role.word().ok_or(Fallback::Unrenderable)?;
    let mut message = ChatMessage::new(role, parts(body, content)?);
    match &*message.role {
        "assistant" => {
            let reasoning = reasoning.or(old_reasoning);
            if reasoning.is_string() {
                message.reasoning = Some(vec![reasoning]);
            } else if !reasoning.is_null() {
                // The reasoning is given as embeddings.
                return Err(Fallback::Media);
            }
            if refusal.is_string() && (message.parts.is_empty() || content.is("")) {
                message.parts = vec![Part::Text(refusal)];
            }
            message.calls = body.pick_each(calls, ["id", "function"]).map(|(_, call)| tool_call(body, call)).collect();
        }
        "tool" if !call_id.is_null() => message.fields.push(("tool_call_id", call_id)),
        "developer" => message.fields.push(("tools", tools)),
        _ => {}
    }
    if !name.is_null() {
        message.fields.push(("name", name));
    }
    if !task.is_null() {
        message.fields.push(("task", task));
    }
    Ok(message)
}

/// A message's content: nothing, a text or a list of parts.
pub fn parts<'a>(body: &Object<'a>, content: Json<'a>) -> Result<Vec<Part<'a>>, Fallback> {
    if content.is_null() {
        Ok(Vec::new())
    } else if content.is_string() {
        Ok(vec![Part::Text(content)])
    } else if content.is_array() {
        body.pick_each(content, PART_FIELDS).map(|(given, fields)| part(given, fields)).collect()
    } else {
        Ok(vec![part(content, content.pick(PART_FIELDS))?])
    }
}

fn part<'a>(given: Json<'a>, fields: [Json<'a>; PART_FIELDS.len()]) -> Result<Part<'a>, Fallback> {
    let [kind, uuid, text, refusal, thinking] = fields;
    let own_text = match kind.word().as_deref() {
        Some("text" | "input_text" | "output_text") => text,
        Some("refusal") => refusal,
        Some("thinking") => thinking,
        _ => given,
    };
    // vLLM takes any part with a `uuid` for media.
    if own_text.is_string() && uuid.is_null() {
        return Ok(Part::Text(own_text));
    }
    for (key, value) in given.members().filter(|(_, value)| !value.is_null()) {
        let Some(kind) = MediaKind::of_key(&key) else { continue };
        // With any text beside the file, the part is counted by its bytes, so that none can hide from a quota.
        let has_text = text.0.len() > Json::NULL.0.len();
        if kind == MediaKind::File && !has_text {
            return Ok(Part::File(value));
        }
        return Err(Fallback::Media);
    }
    Ok(Part::Unknown(given))
}

fn read_tools<'a>(body: &Object<'a>, list: Json<'a>) -> Vec<Tool<'a>> {
    let mut tools = Vec::new();
    for (_, [function, deferred]) in body.pick_each(list, ["function", "defer_loading"]) {
        let mut tool = Tool::read(body, function, "parameters");
        tool.function_deferred = tool.function_deferred.or(deferred);
        tool.tool_deferred = deferred;
        tools.push(tool);
    }
    tools
}

fn tool_call<'a>(body: &Object<'a>, [id, function]: [Json<'a>; 2]) -> ToolCall<'a> {
    let [name, arguments] = body.pick(function, ["name", "arguments"]);
    ToolCall { id, name: name.into(), arguments, is_freeform: false }
}
