//! Renders only the end of a conversation whose start is known.
//!
//! The template is given an *excerpt*: the new messages, after a few of the known ones with a mark in place of their
//! texts. What it writes after the last mark is what it would write there in the whole. That holds for a template
//! which passes the [probe](is_sound_for), as long as it opens the excerpt as it did when the start was learned.

use std::collections::HashMap;
use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::chat;
use super::conversation::{ChatMessage, Conversation, Part, Tool};
use super::render::render;
use super::template::Template;
use crate::wire::json::{Json, Object};

/// Random, so that no client can write one.
static MARKS: LazyLock<Marks> = LazyLock::new(|| {
    let random_word = || String::from_iter(std::iter::repeat_with(fastrand::lowercase).take(16));
    let left_out = random_word();
    let last = random_word();
    Marks {
        arguments: format!(r#"{{"{left_out}":"{left_out}"}}"#),
        left_out: format!(r#""{left_out}""#),
        last: format!(r#""{last}""#),
        left_out_finder: Finder::new(&left_out).into_owned(),
        last_finder: Finder::new(&last).into_owned(),
    }
});

/// Sample chats with the habits of real ones, such as a call's id that comes twice. Some templates refuse a system
/// prompt or tools.
const PROBES: [&str; 3] = [
    r#"{"tools":[{"type":"function","function":{"name":"f","description":"F","parameters":{"type":"object","properties":{}}}},
        {"type":"function","function":{"name":"g","description":"G","parameters":{"type":"object","properties":{}}}}],
    "messages":[{"role":"system","content":"s"},{"role":"user","content":"u1"},
    {"role":"assistant","content":"a1","reasoning":"r1","tool_calls":[{"id":"call00001","function":{"name":"g","arguments":"{\"k\":1}"}}]},
    {"role":"tool","tool_call_id":"call00001","content":"t1"},
    {"role":"assistant","content":"<think>r2</think>a2","tool_calls":[{"id":"call00002","function":{"name":"f","arguments":"{}"}}]},
    {"role":"tool","tool_call_id":"call00002","content":"t2"},
    {"role":"assistant","tool_calls":[{"id":"call00003","function":{"name":"g","arguments":"{}"}}]},
    {"role":"tool","tool_call_id":"call00003","content":"t3"},
    {"role":"assistant","content":"a3","reasoning":"r3"},{"role":"user","content":"u2"},
    {"role":"assistant","reasoning":"r4","tool_calls":[{"id":"call00001","function":{"name":"f","arguments":"{}"}}]},
    {"role":"tool","tool_call_id":"call00001","content":"t4"},
    {"role":"assistant","content":"a4"},{"role":"user","content":"u3"}]}"#,
    r#"{"messages":[{"role":"system","content":"s"},{"role":"user","content":"<think>r0</think>u1"},
    {"role":"assistant","content":"<think>r1</think>a1"},{"role":"user","content":"u2"},
    {"role":"assistant","content":"a2","reasoning":"r2"},{"role":"user","content":"<think>r3</think>u3"},
    {"role":"assistant","content":"a3"},{"role":"user","content":"u4"}]}"#,
    r#"{"messages":[{"role":"user","content":"u1"},{"role":"assistant","content":"a1"},{"role":"user","content":"u2"},
    {"role":"assistant","content":"a2"},{"role":"user","content":"u3"},{"role":"assistant","content":"a3"},
    {"role":"user","content":"u4"}]}"#,
];

/// The texts are JSON.
struct Marks {
    left_out: String,
    arguments: String,
    /// For the text of the last known message.
    last: String,
    left_out_finder: Finder<'static>,
    last_finder: Finder<'static>,
}

/// The numbers of messages after which a conversation's start can be known.
///
/// Templates drop the model's thoughts once the user has spoken again. So what ends with a tool's result is known
/// only until then.
pub fn places(conversation: &Conversation) -> impl Iterator<Item = usize> {
    let messages = &conversation.messages;
    let last_user = messages.iter().rposition(|message| message.role == "user");
    let first_answer = messages.iter().position(|message| message.role == "assistant").unwrap_or(usize::MAX);
    (0..messages.len()).filter_map(move |index| {
        let message = &messages[index];
        let has_text = message.parts.last().and_then(|part| part.text()?.escaped()).is_some_and(|it| !it.is_empty());
        let is_settled = message.role == "user" || index < first_answer;
        let is_place = has_text && message.role != "assistant" && (is_settled || last_user < Some(index));
        is_place.then_some(index + 1)
    })
}

/// `known` is one of the conversation's [`places`].
pub fn after<'a>(known: usize, conversation: &Conversation<'a>) -> Conversation<'a> {
    let (start, rest) = conversation.messages.split_at(known);
    let first_turn = start.iter().position(|message| !message.is_system());
    let last_question = start.iter().rposition(|message| message.role == "user");
    let last_answer = start.iter().rposition(|message| message.role == "assistant").unwrap_or(0);
    let mut messages = Vec::with_capacity(rest.len() + 5);
    for (index, message) in start.iter().enumerate() {
        // Templates look for the system's messages, the first turn, the last question, and a result's call.
        let is_landmark = message.is_system() || [first_turn, last_question].contains(&Some(index));
        if is_landmark || index >= last_answer {
            let mark = if index + 1 == known { &MARKS.last } else { &MARKS.left_out };
            messages.push(without_texts(message, Json(mark)));
        }
    }
    messages.extend_from_slice(rest);
    let one_tool = |tools: &Vec<Tool>| if tools.is_empty() { Vec::new() } else { vec![marked_tool()] };
    Conversation { messages, tools: conversation.tools.as_ref().map(one_tool), ..*conversation }
}

fn without_texts<'a>(message: &ChatMessage<'a>, mark: Json<'a>) -> ChatMessage<'a> {
    let mut calls = message.calls.clone();
    for call in &mut calls {
        call.arguments = Json(&MARKS.arguments);
    }
    ChatMessage {
        role: message.role.clone(),
        parts: if message.parts.is_empty() { Vec::new() } else { vec![Part::Text(mark)] },
        joint: message.joint,
        calls,
        reasoning: message.reasoning.as_ref().map(|_| vec![Json(&MARKS.left_out)]),
        fields: message.fields.clone(),
    }
}

fn marked_tool() -> Tool<'static> {
    Tool {
        name: Json(&MARKS.left_out).into(),
        description: Json(&MARKS.left_out),
        parameters: Json(r#"{"type":"object","properties":{}}"#),
        ..Tool::default()
    }
}

/// Where the last known message's text ends in a rendered excerpt.
pub fn end_of_known(text: &str) -> Option<usize> {
    Some(MARKS.last_finder.find(text.as_bytes())? + MARKS.last_finder.needle().len())
}

/// Whether the template has put into this text something that the excerpt left out.
pub fn lacks_anything(text: &str) -> bool {
    [&MARKS.left_out_finder, &MARKS.last_finder].iter().any(|finder| finder.find(text.as_bytes()).is_some())
}

/// Whether excerpts give the same text as the whole, at each turn of the sample chats and from each of their places.
/// They do not for a template that numbers its turns, or that shortens all but the latest.
pub fn is_sound_for(template: &Template) -> bool {
    PROBES.iter().all(|probe| is_sound_on(template, probe))
}

fn is_sound_on(template: &Template, probe: &str) -> bool {
    let body = Object::parse(probe).expect("a probe is JSON");
    let mut conversation = chat::read(&body).expect("a probe is a chat");
    let mut known_texts = HashMap::new();
    for message in std::mem::take(&mut conversation.messages) {
        let is_answer = message.role == "assistant";
        conversation.messages.push(message);
        if is_answer {
            continue;
        }
        let Some(whole) = render(template, &conversation) else { continue };
        for place in places(&conversation) {
            let Some(text) = render(template, &after(place, &conversation)) else { continue };
            let Some(end) = end_of_known(&text) else { continue };
            let (opening, rest) = text.split_at(end);
            if lacks_anything(rest) {
                continue;
            }
            let Some(known) = whole.strip_suffix(rest) else { return false };
            let known_before = known_texts.entry((place, opening.to_owned())).or_insert_with(|| known.to_owned());
            if known_before != known {
                return false;
            }
        }
    }
    true
}
