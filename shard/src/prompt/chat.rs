//! Turns a chat request into the text of its prompt, reshaping it first as vLLM does
//! (`renderers/chat_utils` and `renderers/hf.py`).
//!
//! Fields are parsed straight into template values, which share their strings, so a message's text
//! is copied once on its way from the body to the template.

use minijinja::value::ValueKind;
use minijinja::{Value, context};
use xxhash_rust::xxh3::xxh3_64;

use super::estimate::CHAT_EXTRAS;
use super::template::Template;
use super::{Fallback, flag, media};
use crate::json::{Next, Object, Reader};

/// Appended to a message that the model is to continue, to find where it ends in the output.
const CONTINUE_HERE: &str = "CONTINUE_FINAL_MESSAGE_TAG ";
/// Starts a line of a system prompt that differs in every request from some clients. vLLM drops the
/// line, so that such prompts still share a prefix.
pub const BILLING_LINE: &str = "x-anthropic-billing-header";
/// Stands in the text for each image, sound or video.
pub const MEDIA_MARK: &str = "\u{fffc}media\u{fffc}";

pub struct Rendered {
    pub text: String,
    /// A digest of the file behind each [`MEDIA_MARK`].
    pub media: Vec<u64>,
}

pub fn render(template: &Template, body: &Object) -> Result<Rendered, Fallback> {
    if body.get("chat_template").is_some() {
        return Err(Fallback::Unrenderable);
    }
    let mut media = Vec::new();
    let messages = list(&parse(body, "messages")?)?.map(|message| Message::read(message, &mut media));
    let mut messages: Vec<Message> = messages.collect::<Result<_, _>>()?;
    if !template.knows_developer_role && messages.iter().any(|message| message.is("developer")) {
        messages = with_one_system_message(messages);
    }
    let continues = flag(body, "continue_final_message", false)?;
    if continues {
        messages.last_mut().ok_or(Fallback::Unrenderable)?.mark_end();
    }
    let messages = messages.into_iter().map(|message| message.into_value(template.takes_parts)).collect();
    let input_bytes = CHAT_EXTRAS.iter().chain(&["messages"]).filter_map(|field| body.get(field)).map(str::len).sum();
    let mut text = template.render(variables(body, messages)?, input_bytes).ok_or(Fallback::Unrenderable)?;
    if continues {
        let end = text.rfind(CONTINUE_HERE.trim_end()).ok_or(Fallback::Unrenderable)?;
        // A template that trimmed the mark's space would have trimmed the message's too.
        let is_trimmed = !text[end..].starts_with(CONTINUE_HERE);
        text.truncate(if is_trimmed { text[..end].trim_end().len() } else { end });
    }
    Ok(Rendered { text, media })
}

/// Of two variables with one name, the later wins.
fn variables(body: &Object, messages: Value) -> Result<Value, Fallback> {
    let tools = match parse(body, "tools")? {
        tools if tools.is_none() => tools,
        tools => list(&tools)?.map(|tool| declared_tool(&tool)).collect(),
    };
    let effort = body.string("reasoning_effort").map_err(|_| Fallback::Unrenderable)?;
    let mut variables: Vec<(Value, Value)> = Vec::with_capacity(8);
    variables.extend([("tools".into(), tools), ("documents".into(), ().into())]);
    variables.extend(effort.as_ref().map(|effort| ("enable_thinking".into(), (effort != "none").into())));
    variables.extend(pairs(&parse(body, "chat_template_kwargs")?));
    variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    if body.get("documents").is_some() {
        variables.push(("documents".into(), parse(body, "documents")?));
    }
    variables.push(("add_generation_prompt".into(), flag(body, "add_generation_prompt", true)?.into()));
    variables.push(("messages".into(), messages));
    Ok(Value::from_pairs(variables))
}

struct Message {
    role: Value,
    /// The strings of its text parts.
    texts: Vec<Value>,
    /// The other fields that reach the template.
    fields: Vec<(&'static str, Value)>,
}

impl Message {
    fn read(given: Value, media: &mut Vec<u64>) -> Result<Self, Fallback> {
        let role = field(&given, "role").ok_or(Fallback::Unrenderable)?;
        let mut texts = match field(&given, "content") {
            None => Vec::new(),
            Some(text) if text.kind() == ValueKind::String => vec![text],
            Some(parts) => list(&parts)?.map(|part| text_of_part(part, media)).collect::<Result<_, _>>()?,
        };
        let mut fields = Vec::new();
        let copied = |name| field(&given, name).map(|value| (name, value));
        match role.as_str().ok_or(Fallback::Unrenderable)? {
            "assistant" => {
                if let Some(calls) = field(&given, "tool_calls").filter(Value::is_true) {
                    fields.push(("tool_calls", list(&calls)?.map(|call| past_tool_call(&call)).collect()));
                }
                if let Some(reasoning) = field(&given, "reasoning").or_else(|| field(&given, "reasoning_content")) {
                    // Anything else is embeddings.
                    reasoning.as_str().ok_or(Fallback::Media)?;
                    fields.extend([("reasoning", reasoning.clone()), ("reasoning_content", reasoning)]);
                }
            }
            "system" => texts = texts.into_iter().filter_map(without_billing_line).collect(),
            "tool" => fields.extend(copied("tool_call_id")),
            "developer" => fields.push(("tools", field(&given, "tools").into())),
            _ => {}
        }
        fields.extend(["name", "task"].into_iter().filter_map(copied));
        Ok(Self { role, texts, fields })
    }

    fn is(&self, role: &str) -> bool {
        self.role.as_str() == Some(role)
    }

    fn mark_end(&mut self) {
        let last = self.texts.pop().unwrap_or_default();
        self.texts.push(format!("{last}{CONTINUE_HERE}").into());
    }

    fn into_value(self, as_parts: bool) -> Value {
        let content = if as_parts && !self.is("tool") {
            self.texts.into_iter().map(|text| context! { type => "text", text }).collect()
        } else {
            joined(&self.texts, "\n")
        };
        Value::from_pairs([("role", self.role), ("content", content)].into_iter().chain(self.fields))
    }
}

fn text_of_part(part: Value, media: &mut Vec<u64>) -> Result<Value, Fallback> {
    if part.kind() == ValueKind::String {
        return Ok(part);
    }
    let text = match field(&part, "type").as_ref().and_then(Value::as_str) {
        // vLLM takes any part with a `uuid` for media.
        _ if field(&part, "uuid").is_some() => None,
        Some("text" | "input_text" | "output_text") => field(&part, "text"),
        Some(kind @ ("refusal" | "thinking")) => field(&part, kind),
        _ => None,
    };
    if let Some(text) = text.filter(|text| text.kind() == ValueKind::String) {
        return Ok(text);
    }
    let mut values = pairs(&part).filter(|(_, value)| !value.is_none());
    match values.find_map(|(key, value)| Some((media::Kind::of_key(key.as_str()?)?, value))) {
        Some((media::Kind::File, file)) => {
            media.push(digest(&file));
            // Any text beside the file is counted too, so that none can hide from a quota.
            Ok(format!("{MEDIA_MARK}{}", field(&part, "text").unwrap_or_default()).into())
        }
        Some((media::Kind::Embeddings, _)) => Err(Fallback::Media),
        None => Err(Fallback::Unrenderable),
    }
}

/// Of a file or its address, given as a string or inside an object.
fn digest(file: &Value) -> u64 {
    let of_members = || pairs(file).fold(0u64, |sum, (_, member)| sum.rotate_left(1) ^ digest(&member));
    file.as_str().map_or_else(of_members, |text| xxh3_64(text.as_bytes()))
}

fn without_billing_line(text: Value) -> Option<Value> {
    let Some(line) = text.as_str().and_then(|text| text.strip_prefix(BILLING_LINE)) else { return Some(text) };
    line.split_once('\n').map(|(_, rest)| rest).filter(|rest| !rest.is_empty()).map(Value::from)
}

/// For a template without the `developer` role: those messages and the system's become the first.
fn with_one_system_message(messages: Vec<Message>) -> Vec<Message> {
    let is_system = |message: &Message| message.is("system") || message.is("developer");
    let only_the_first = !messages.iter().skip(1).any(is_system);
    let (mut systems, others): (Vec<_>, Vec<_>) = messages.into_iter().partition(is_system);
    let (texts, mut fields) = match systems.as_mut_slice() {
        [first] if only_the_first => (std::mem::take(&mut first.texts), std::mem::take(&mut first.fields)),
        all => {
            let texts: Vec<Value> = all.iter().map(|message| joined(&message.texts, "\n")).collect();
            (vec![joined(&texts, "\n\n")], Vec::new())
        }
    };
    fields.retain(|(name, _)| *name != "tools");
    std::iter::once(Message { role: "system".into(), texts, fields }).chain(others).collect()
}

/// The texts that are not empty, as one.
fn joined(texts: &[Value], separator: &str) -> Value {
    if let [only] = texts {
        return only.clone();
    }
    let texts: Vec<&str> = texts.iter().filter_map(Value::as_str).filter(|text| !text.is_empty()).collect();
    texts.join(separator).into()
}

/// A tool with the fields that vLLM knows, in its order.
fn declared_tool(tool: &Value) -> Value {
    let given = field(tool, "function").unwrap_or_default();
    let deferred = field(tool, "defer_loading");
    let always = ["name", "description", "parameters"].map(|name| (name, field(&given, name).into()));
    let if_given =
        [("strict", field(&given, "strict")), ("defer_loading", field(&given, "defer_loading").or(deferred.clone()))];
    let function = always.into_iter().chain(if_given.into_iter().filter_map(|(name, value)| Some((name, value?))));
    let fields = [("type", "function".into()), ("function", Value::from_pairs(function))];
    Value::from_pairs(fields.into_iter().chain(deferred.map(|deferred| ("defer_loading", deferred))))
}

/// A call whose `arguments` are an object, and an empty one if they were anything else.
fn past_tool_call(call: &Value) -> Value {
    let function = field(call, "function").unwrap_or_default();
    let given = field(&function, "arguments").unwrap_or_default();
    let parsed = given.as_str().and_then(|json| serde_json::from_str(json).ok()).unwrap_or(given);
    let arguments = if parsed.kind() == ValueKind::Map {
        parsed
    } else {
        context! {}
    };
    let function = context! { arguments, name => field(&function, "name") };
    context! { id => field(call, "id"), function, type => "function" }
}

/// A field of the request; `none` if it is absent.
fn parse(body: &Object, field: &str) -> Result<Value, Fallback> {
    body.get(field).map_or(Some(().into()), |json| Reader::whole(json, read_value)).ok_or(Fallback::Unrenderable)
}

fn read_value(reader: &mut Reader) -> Option<Value> {
    match reader.look() {
        Next::Object => {
            let mut members = Vec::new();
            reader.object(|key, reader| read_value(reader).map(|value| members.push((key, value))))?;
            Some(Value::from_pairs(members))
        }
        Next::Array => {
            let mut elements = Vec::new();
            reader.array(|reader| read_value(reader).map(|value| elements.push(value)))?;
            Some(elements.into())
        }
        Next::String => reader.string().map(Value::from),
        Next::Other => reader.other(),
    }
}

fn field(object: &Value, name: &str) -> Option<Value> {
    object.get_attr(name).ok().filter(|value| !value.is_undefined() && !value.is_none())
}

fn list(value: &Value) -> Result<impl Iterator<Item = Value> + use<>, Fallback> {
    value.try_iter().ok().filter(|_| value.kind() == ValueKind::Seq).ok_or(Fallback::Unrenderable)
}

/// The members of an object. Any other value has none.
fn pairs(value: &Value) -> impl Iterator<Item = (Value, Value)> + use<> {
    let object = value.as_object().filter(|_| value.kind() == ValueKind::Map);
    object.and_then(|object| object.try_iter_pairs()).into_iter().flatten()
}
