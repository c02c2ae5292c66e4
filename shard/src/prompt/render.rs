//! Turns a conversation into the text of its prompt, reshaping it first as vLLM does (`renderers/hf.py`).
//!
//! Template values share their strings, so a text is copied once on its way from the body to the template.

use std::borrow::Cow;

use minijinja::value::ValueKind;
use minijinja::{Value, context};

use super::conversation::{ChatMessage, Conversation, Part, Tool, ToolCall, ToolName};
use super::fields::map;
use super::template::{InputSize, Template};
use crate::vllm::BILLING_LINE;
use crate::wire::json::Json;

/// Appended to a message that the model is to continue, to find where it ends in the output.
const CONTINUE_HERE: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
/// Stands in the text for each image, sound or video.
pub const MEDIA_MARK: &str = "\u{fffc}media\u{fffc}";

pub fn render(template: &Template, conversation: &Conversation) -> Option<String> {
    let mut messages: Vec<UnescapedMessage> =
        conversation.messages.iter().map(UnescapedMessage::of).collect::<Option<_>>()?;
    if !template.knows_developer_role && messages.iter().any(|message| message.role == "developer") {
        messages = with_one_system_message(messages);
    }
    if conversation.continues {
        let texts = &mut messages.last_mut()?.texts;
        let last = texts.pop().unwrap_or_default();
        texts.push(format!("{last}{CONTINUE_HERE}").into());
    }
    let messages = messages.into_iter().map(|message| message.into_value(template.takes_parts)).collect();
    let size = InputSize { bytes: conversation.text_bytes(), messages: conversation.messages.len() };
    let mut text = template.render(variables(conversation, messages)?, size)?;
    if conversation.continues {
        cut_where_continued(&mut text)?;
    }
    Some(text)
}

/// Ends the text where the message that the model continues ends.
fn cut_where_continued(text: &mut String) -> Option<()> {
    let mut end = text.rfind(CONTINUE_HERE.trim_end())?;
    // A template that trimmed the mark's space would have trimmed the message's too.
    if !text[end..].starts_with(CONTINUE_HERE) {
        end = text[..end].trim_end().len();
    }
    text.truncate(end);
    Some(())
}

/// Of two variables with one name, the later wins.
fn variables(conversation: &Conversation, messages: Value) -> Option<Value> {
    let effort = conversation.reasoning_effort;
    let mut variables: Vec<(Cow<'static, str>, Value)> = Vec::with_capacity(8);
    variables.push(("tools".into(), declared_tools(conversation)?));
    variables.push(("documents".into(), ().into()));
    if effort.is_string() {
        variables.push(("enable_thinking".into(), Value::from(!effort.is("none"))));
    }
    for (name, option) in conversation.template_options.members() {
        // vLLM takes these two values for unset, so they hide no tools.
        if !option.is_null() && !option.is("auto") {
            variables.push((name.into_owned().into(), value(option)?));
        }
    }
    if !effort.is_null() {
        variables.push(("reasoning_effort".into(), value(effort)?));
    }
    if !conversation.documents.is_null() {
        variables.push(("documents".into(), value(conversation.documents)?));
    }
    variables.push(("add_generation_prompt".into(), conversation.adds_generation_prompt.into()));
    variables.push(("messages".into(), messages));
    Some(map(variables))
}

fn declared_tools(conversation: &Conversation) -> Option<Value> {
    let Some(tools) = &conversation.tools else { return Some(().into()) };
    tools.iter().map(declared_tool).collect()
}

struct UnescapedMessage<'a> {
    role: &'a str,
    texts: Vec<Value>,
    fields: Vec<(&'static str, Value)>,
}

impl<'a> UnescapedMessage<'a> {
    fn of(message: &'a ChatMessage) -> Option<Self> {
        let ChatMessage { role, parts, joint, calls, reasoning, fields: others } = message;
        let mut texts: Vec<Value> = parts.iter().map(|part| text_of(*part)).collect::<Option<_>>()?;
        if let Some(joint) = joint {
            texts = vec![joined(&texts, joint, |_| true)];
        }
        if role == "system" {
            texts = texts.into_iter().filter_map(without_billing_line).collect();
        }
        let mut fields = Vec::new();
        if !calls.is_empty() {
            fields.push(("tool_calls", calls.iter().map(past_tool_call).collect::<Option<_>>()?));
        }
        if let Some(reasoning) = reasoning {
            let reasoning = Value::from(String::from_iter(reasoning.iter().filter_map(|text| text.string())));
            fields.push(("reasoning", reasoning.clone()));
            fields.push(("reasoning_content", reasoning));
        }
        for &(name, other) in others {
            fields.push((name, value(other)?));
        }
        Some(Self { role, texts, fields })
    }

    fn into_value(self, as_parts: bool) -> Value {
        let content = if as_parts && self.role != "tool" {
            self.texts.into_iter().map(|text| context! { type => "text", text }).collect()
        } else {
            joined(&self.texts, "\n", has_text)
        };
        let fields = [("role", self.role.into()), ("content", content)].into_iter().chain(self.fields);
        map(fields.map(|(name, value)| (name.into(), value)).collect())
    }
}

fn text_of(part: Part) -> Option<Value> {
    match part {
        Part::Text(text) => text.string().map(Value::from),
        Part::Unknown(Json(json)) => Some(json.into()),
        Part::File(_) => Some(MEDIA_MARK.into()),
    }
}

fn without_billing_line(text: Value) -> Option<Value> {
    let Some(line) = text.as_str().and_then(|text| text.strip_prefix(BILLING_LINE)) else { return Some(text) };
    let (_, rest) = line.split_once('\n')?;
    if rest.is_empty() { None } else { Some(rest.into()) }
}

/// For a template without the `developer` role: those messages and the system's become the first.
fn with_one_system_message(messages: Vec<UnescapedMessage>) -> Vec<UnescapedMessage> {
    let is_system = |message: &UnescapedMessage| matches!(message.role, "system" | "developer");
    let only_the_first = !messages.iter().skip(1).any(is_system);
    let (mut systems, others): (Vec<_>, Vec<_>) = messages.into_iter().partition(is_system);
    let mut system = UnescapedMessage { role: "system", texts: Vec::new(), fields: Vec::new() };
    if only_the_first && let Some(first) = systems.pop() {
        system.texts = first.texts;
        system.fields = first.fields;
        system.fields.retain(|(name, _)| *name != "tools");
    } else {
        let texts: Vec<Value> = systems.iter().map(|message| joined(&message.texts, "\n", has_text)).collect();
        system.texts = vec![joined(&texts, "\n\n", has_text)];
    }
    std::iter::once(system).chain(others).collect()
}

fn has_text(text: &&str) -> bool {
    !text.is_empty()
}

fn joined(texts: &[Value], joint: &str, is_kept: fn(&&str) -> bool) -> Value {
    match texts {
        [only] => only.clone(),
        _ => Vec::from_iter(texts.iter().filter_map(Value::as_str).filter(is_kept)).join(joint).into(),
    }
}

/// A tool with the fields that vLLM knows, in its order.
fn declared_tool(tool: &Tool) -> Option<Value> {
    let mut function = Vec::with_capacity(5);
    function.push(("name", full_name(tool.name)?));
    function.push(("description", value(tool.description)?));
    function.push(("parameters", schema_of(tool)?));
    if !tool.strict.is_null() {
        function.push(("strict", value(tool.strict)?));
    }
    if !tool.function_deferred.is_null() {
        function.push(("defer_loading", value(tool.function_deferred)?));
    }
    let fields = [("type", "function".into()), ("function", Value::from_pairs(function))];
    if tool.tool_deferred.is_null() {
        return Some(Value::from_pairs(fields));
    }
    let deferred = ("defer_loading", value(tool.tool_deferred)?);
    Some(Value::from_pairs(fields.into_iter().chain([deferred])))
}

fn schema_of(tool: &Tool) -> Option<Value> {
    let schema = value(tool.parameters)?;
    let needs_type =
        tool.takes_object && schema.kind() == ValueKind::Map && schema.get_attr("type").ok()?.is_undefined();
    if !needs_type {
        return Some(schema);
    }
    let members = schema.as_object()?.try_iter_pairs()?;
    Some(Value::from_pairs(members.chain([("type".into(), "object".into())])))
}

/// A call whose `arguments` are an object, and an empty one if they were anything else.
fn past_tool_call(call: &ToolCall) -> Option<Value> {
    let given = if call.is_freeform {
        Some(context! { input => value(call.arguments)? })
    } else if let Some(text) = call.arguments.string() {
        serde_json::from_str(&text).ok()
    } else {
        value(call.arguments)
    };
    let arguments = match given {
        Some(arguments) if arguments.kind() == ValueKind::Map => arguments,
        _ => context! {},
    };
    let function = context! { arguments, name => full_name(call.name)? };
    Some(context! { id => value(call.id)?, function, type => "function" })
}

fn full_name(name: ToolName) -> Option<Value> {
    if let Some(namespace) = name.namespace.string()
        && let Some(own) = name.own.string()
    {
        return Some(format!("{namespace}__{own}").into());
    }
    value(name.own)
}

fn value(json: Json) -> Option<Value> {
    if json.is_string() { json.string().map(Value::from) } else { serde_json::from_str(json.0).ok() }
}
