//! Continues a broken stream on another replica, for pools that ask for it.
//!
//! The text sent so far goes back as the start of the answer, and the new replica's events are
//! made to look like the old one's. That is sound only for one choice of plain text. Every event
//! of such a stream is parsed in full, which is why this is not the ordinary relay.

use scheduler::demand::Demand;
use serde_json::{Map, Value, json};

use super::order::Order;
use crate::api::call::Change;
use crate::api::event::Usage;
use crate::api::route::Form;
use crate::api::stream::ShownUsage;
use crate::wire::sse::{EventSplitter, write_event};

const MAX_RESUMES: u32 = 3;
/// A longer answer is not kept, and cannot be resumed.
const MAX_TEXT_BYTES: usize = 1 << 20;
/// A larger event is passed on as it is, since parsing it would stall the shard.
const MAX_PARSED_BYTES: usize = 64 << 10;
/// With any of these set, the text alone does not say where the answer stands.
const UNSOUND_FIELDS: [&str; 18] = [
    "tools",
    "functions",
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "logprobs",
    "prompt_logprobs",
    "return_token_ids",
    "echo",
    "suffix",
    "use_beam_search",
    "continue_final_message",
    "truncate_prompt_tokens",
    "prompt_embeds",
    "min_tokens",
];

#[derive(Default)]
pub struct Resume {
    /// The answer so far, or `None` once it has shown more than plain text.
    text: Option<String>,
    identity: Option<AnswerIdentity>,
    is_finished: bool,
    resumes: u32,
    /// White space that the client has and the new replica was not told of, since templates trim it.
    already_sent: String,
    /// What turns the request into one for the rest of the answer.
    pub changes: Vec<Change>,
}

/// The first event's fields, which every later one must carry.
#[derive(Clone, Default)]
struct AnswerIdentity {
    id: Value,
    created: Value,
}

impl Resume {
    pub fn if_sound(order: &Order) -> Option<Self> {
        let Order { call, model, demand, .. } = order;
        if !model.pool.resumes || demand.sequences() != 1 || call.shown_usage == ShownUsage::Running {
            return None;
        }
        let fields = call.fields();
        let can_append = match call.route.form? {
            Form::Chat => {
                fields.get("messages").is_array() && fields.boolean("add_generation_prompt").ok()? != Some(false)
            }
            Form::Completion => fields.get("prompt").is_string(),
            _ => false,
        };
        let is_set = |field: &&str| !["null", "false", "[]", r#"{"type":"text"}"#].contains(&fields.get(field).0);
        if !can_append || UNSOUND_FIELDS.iter().any(is_set) {
            return None;
        }
        Some(Self { text: Some(String::new()), ..Self::default() })
    }

    pub fn held_bytes(&self) -> usize {
        self.text.as_ref().map_or(0, String::capacity)
    }

    /// Notes the text of the `events` that are about to be sent, and after a resume, rewrites them.
    pub fn follow(&mut self, events: &mut Vec<u8>, usage: Usage) {
        let mut rewritten = Vec::new();
        let _ = EventSplitter::new(usize::MAX).split(events, |_, data| {
            if data.len() > MAX_PARSED_BYTES {
                self.text = None;
            }
            match serde_json::from_slice::<Value>(&data[..data.len().min(MAX_PARSED_BYTES)]) {
                Ok(mut event) if event["choices"].is_array() => {
                    let is_wanted = self.follow_event(&mut event, usage);
                    if is_wanted && self.resumes > 0 {
                        write_event(&mut rewritten, event.to_string().as_bytes());
                    }
                }
                _ => write_event(&mut rewritten, data),
            }
        });
        if self.resumes > 0 {
            *events = rewritten;
        }
    }

    /// Returns whether the client should get the event.
    fn follow_event(&mut self, event: &mut Value, usage: Usage) -> bool {
        let identity = self
            .identity
            .get_or_insert_with(|| AnswerIdentity { id: event["id"].clone(), created: event["created"].clone() });
        event["id"] = identity.id.clone();
        event["created"] = identity.created.clone();
        if event["usage"].is_object() {
            event["usage"] = usage_json(usage);
        }
        let Some(choice) = event["choices"].get_mut(0).and_then(Value::as_object_mut) else { return true };
        self.is_finished |= choice.get("finish_reason").is_some_and(Value::is_string);
        let mut has_role = false;
        let text = match choice.get_mut("delta").and_then(Value::as_object_mut) {
            Some(delta) => {
                has_role = delta.shift_remove("role").is_some();
                if has_more_than_text(delta) {
                    self.text = None;
                }
                delta.get_mut("content")
            }
            None => choice.get_mut("text"),
        };
        let mut has_text = false;
        if let Some(Value::String(text)) = text {
            self.drop_repeated(text);
            self.keep(text);
            has_text = !text.is_empty();
        }
        // The client has been told the role already.
        !has_role || has_text || self.is_finished
    }

    /// Takes from the start of `text` the white space that the client already has.
    fn drop_repeated(&mut self, text: &mut String) {
        let pairs = text.chars().zip(self.already_sent.chars());
        let repeated: usize = pairs.take_while(|(new, sent)| new == sent).map(|(new, _)| new.len_utf8()).sum();
        if repeated == text.len() {
            self.already_sent.drain(..repeated);
        } else {
            self.already_sent.clear();
        }
        text.drain(..repeated);
    }

    fn keep(&mut self, text: &str) {
        let Some(kept) = &mut self.text else { return };
        kept.push_str(text);
        if kept.len() > MAX_TEXT_BYTES {
            self.text = None;
        }
    }

    /// If the engine had given its finish reason, only the counts and `[DONE]` were lost. This writes them.
    pub fn finish(&self, order: &Order, unsent_usage: Option<Usage>, out: &mut Vec<u8>) -> bool {
        if self.text.is_none() || !self.is_finished {
            return false;
        }
        if order.call.shown_usage > ShownUsage::None
            && let Some(usage) = unsent_usage
        {
            let AnswerIdentity { id, created } = self.identity.clone().unwrap_or_default();
            let model = &order.model.served_name;
            let usage = usage_json(usage);
            let event = json!({"id": id, "created": created, "model": model, "choices": [], "usage": usage});
            write_event(out, event.to_string().as_bytes());
        }
        write_event(out, b"[DONE]");
        true
    }

    pub fn can_go_on(&self) -> bool {
        self.text.is_some() && self.resumes < MAX_RESUMES
    }

    /// Whether the stream may be stopped on purpose. That must leave it a resume for a replica that fails.
    pub fn can_pause(&self) -> bool {
        self.text.is_some() && !self.is_finished && self.resumes + 1 < MAX_RESUMES
    }

    /// Asks for what follows the `sent_tokens` that the client has, and gives the demand of that.
    pub fn go_on(&mut self, order: &Order, sent_tokens: u32) -> Option<Demand> {
        if !self.can_go_on() {
            return None;
        }
        let text = self.text.as_ref()?;
        let mut demand = Demand::clone(&order.demand);
        demand.prompts[0].tokens = demand.prompts[0].tokens.saturating_add(sent_tokens);
        demand.output_limit = order.output_limit.tokens.map(|limit| limit.saturating_sub(sent_tokens).max(1));
        self.changes = vec![Change::set("max_completion_tokens", "")];
        if let Some(limit) = demand.output_limit {
            self.changes.push(Change::set("max_tokens", limit));
        }
        let is_chat = order.call.route.form == Some(Form::Chat);
        let told = if is_chat { text.trim_end() } else { text };
        if !is_chat {
            let quoted = json!(told).to_string();
            self.changes.push(Change::append("prompt", quoted[1..quoted.len() - 1].to_owned()));
        } else if !told.is_empty() {
            let message = json!({"role": "assistant", "content": told});
            self.changes.push(Change::append("messages", format!(",{message}")));
            self.changes.push(Change::set("continue_final_message", true));
            self.changes.push(Change::set("add_generation_prompt", false));
        }
        self.already_sent = text[told.len()..].to_owned();
        self.resumes += 1;
        Some(demand)
    }
}

fn has_more_than_text(delta: &Map<String, Value>) -> bool {
    let is_empty = |value: &Value| value.is_null() || *value == json!([]);
    delta.iter().any(|(field, value)| field != "content" && !is_empty(value))
}

fn usage_json(Usage { input_tokens, output_tokens, .. }: Usage) -> Value {
    json!({"prompt_tokens": input_tokens, "completion_tokens": output_tokens, "total_tokens": input_tokens + output_tokens})
}
