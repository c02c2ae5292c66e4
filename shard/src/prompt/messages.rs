//! Reads a Messages request as vLLM does (`entrypoints/anthropic/serving.py`).

use super::conversation::{ChatMessage, Conversation, Part, Tool, ToolCall};
use super::size::Fallback;
use crate::vllm::BILLING_LINE;
use crate::wire::json::{Json, Object};

const EMPTY: Json = Json("\"\"");

/// With `merges_system`, later system messages join the first, for a template that refuses them.
pub fn read<'a>(body: &Object<'a>, merges_system: bool) -> Result<Conversation<'a>, Fallback> {
    let turns = body.get("messages");
    if !turns.is_array() {
        return Err(Fallback::Unrenderable);
    }
    let system = body.get("system");
    let mut first_system =
        if system.is_string() && system != EMPTY { vec![Part::Text(system)] } else { system_parts(body, system) };
    let mut messages = Vec::new();
    for (_, [role, content]) in body.pick_each(turns, ["role", "content"]) {
        let role = role.word().ok_or(Fallback::Unrenderable)?;
        if role != "system" {
            add_turn(body, &mut messages, ChatMessage::new(role, []), content);
            continue;
        }
        let parts = system_parts(body, content);
        if merges_system {
            first_system.extend(parts);
        } else if !parts.is_empty() {
            messages.push(system_message(parts));
        }
    }
    if !first_system.is_empty() {
        messages.insert(0, system_message(first_system));
    }
    let tools = body.get("tools");
    let is_thinking_off = body.get("thinking").at("type").is("disabled");
    let tool = |given| Tool { takes_object: true, ..Tool::read(body, given, "input_schema") };
    Ok(Conversation {
        messages,
        tools: if tools.is_array() { Some(body.items(tools).map(tool).collect()) } else { None },
        template_options: body.get("chat_template_kwargs"),
        reasoning_effort: if is_thinking_off { Json("\"none\"") } else { body.get("output_config").at("effort") },
        adds_generation_prompt: true,
        ..Conversation::default()
    })
}

/// One item of a message's content.
struct ContentBlock<'a> {
    json: Json<'a>,
    kind: Json<'a>,
    part: Part<'a>,
}

/// A string is one block, since clients write the same text as a string in one turn and as a block in another.
fn blocks<'a>(body: &Object<'a>, content: Json<'a>) -> impl Iterator<Item = ContentBlock<'a>> {
    let listed = body.pick_each(content, ["type", "text", "source"]).map(|(json, [kind, text, source])| {
        let part = match kind.word().as_deref() {
            Some("text") => Part::Text(text),
            Some("image") => Part::File(source),
            _ if json.is_string() => Part::Text(json),
            _ => Part::Unknown(json),
        };
        ContentBlock { json, kind, part }
    });
    let whole = ContentBlock { json: content, kind: Json::NULL, part: Part::Text(content) };
    listed.chain(content.is_string().then_some(whole))
}

fn system_message(parts: Vec<Part>) -> ChatMessage {
    ChatMessage { joint: Some(""), ..ChatMessage::new("system", parts) }
}

fn system_parts<'a>(body: &Object<'a>, content: Json<'a>) -> Vec<Part<'a>> {
    let is_dropped = |text: Json| text.escaped().is_none_or(|text| text.is_empty() || text.starts_with(BILLING_LINE));
    blocks(body, content).map(|block| block.part).filter(|part| !part.text().is_some_and(is_dropped)).collect()
}

fn add_turn<'a>(body: &Object<'a>, messages: &mut Vec<ChatMessage<'a>>, mut turn: ChatMessage<'a>, content: Json<'a>) {
    for ContentBlock { json: block, kind, part } in blocks(body, content) {
        match (kind.word().as_deref(), part) {
            (Some("redacted_thinking"), _) | (_, Part::Text(EMPTY)) => {}
            (Some("thinking"), _) => turn.reasoning.get_or_insert_default().push(body.pick(block, ["thinking"])[0]),
            (Some("tool_use"), _) => {
                let [id, name, arguments] = body.pick(block, ["id", "name", "input"]);
                turn.calls.push(ToolCall { id, name: name.into(), arguments, is_freeform: false });
            }
            (Some("tool_result"), _) if turn.role == "user" => add_tool_result(body, messages, block),
            _ => turn.parts.push(part),
        }
    }
    if turn.role != "assistant" {
        turn.calls = Vec::new();
        turn.reasoning = None;
    }
    if turn.role != "user" || !turn.parts.is_empty() {
        messages.push(turn);
    }
}

/// A result goes before the turn that holds it, and its images follow it as a user's message.
fn add_tool_result<'a>(body: &Object<'a>, messages: &mut Vec<ChatMessage<'a>>, result: Json<'a>) {
    let [call_id, content] = body.pick(result, ["tool_use_id", "content"]);
    let mut texts = Vec::new();
    let mut images = Vec::new();
    for ContentBlock { kind, part, .. } in blocks(body, content) {
        match part {
            Part::Text(_) => texts.push(part),
            Part::File(_) => images.push(part),
            Part::Unknown(_) if kind.is("tool_reference") => texts.push(part),
            Part::Unknown(_) => {}
        }
    }
    messages.push(ChatMessage { joint: Some("\n"), ..ChatMessage::tool_result(call_id, texts) });
    if !images.is_empty() {
        messages.push(ChatMessage::new("user", images));
    }
}
