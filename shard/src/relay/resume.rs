//! Continues a broken stream on another replica, for pools that ask for it.
//!
//! The text sent so far goes back as the start of the answer, and the new replica's events are
//! made to look like the old one's. That is sound only for one choice of plain text. Every event
//! of such a stream is parsed in full, which is why this is not the ordinary relay.

use scheduler::demand::Demand;
use serde_json::{Value, json};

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
    /// The first event's `id` and `created`, which every later one must carry.
    identity: Option<[Value; 2]>,
    is_finished: bool,
    resumes: u32,
    /// White space that the client has and the new replica was not told of, since templates trim it.
    already_sent: String,
    /// What turns the request into one for the rest of the answer.
    pub changes: Vec<Change>,
}

impl Resume {
    pub fn if_sound(Order { call, model, demand, .. }: &Order) -> Option<Self> {
        let fields = (model.pool.resumes && demand.sequences() == 1).then(|| call.fields())?;
        let is_set = |field: &&str| !["null", "false", "[]", r#"{"type":"text"}"#].contains(&fields.get(field).0);
        let can_go_on = match call.route.form? {
            Form::Chat => {
                fields.get("messages").is_array() && fields.boolean("add_generation_prompt").ok()? != Some(false)
            }
            Form::Completion => fields.get("prompt").is_string(),
            _ => false,
        };
        (can_go_on && !UNSOUND_FIELDS.iter().any(is_set) && call.shown_usage < ShownUsage::Running)
            .then(|| Self { text: Some(String::new()), ..Self::default() })
    }

    pub fn held_bytes(&self) -> usize {
        self.text.as_ref().map_or(0, String::capacity)
    }

    /// Notes the text of the `events` that are about to be sent, and after a resume, rewrites them.
    pub fn follow(&mut self, events: &mut Vec<u8>, usage: Usage) {
        let mut rewritten = Vec::new();
        let _ = EventSplitter::new(usize::MAX).split(events, |_, data| {
            self.text.take_if(|_| data.len() > MAX_PARSED_BYTES);
            match serde_json::from_slice::<Value>(&data[..data.len().min(MAX_PARSED_BYTES)]) {
                Ok(mut event) if event["choices"].is_array() => {
                    if self.follow_event(&mut event, usage) && self.resumes > 0 {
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
        let [id, created] =
            self.identity.get_or_insert_with(|| [event["id"].clone(), event["created"].clone()]).clone();
        (event["id"], event["created"]) = (id, created);
        if event["usage"].is_object() {
            event["usage"] = usage_json(usage);
        }
        let Some(choice) = event["choices"].get_mut(0).and_then(Value::as_object_mut) else { return true };
        self.is_finished |= choice.get("finish_reason").is_some_and(Value::is_string);
        let mut has_role = false;
        let text = match choice.get_mut("delta").and_then(Value::as_object_mut) {
            Some(delta) => {
                has_role = delta.shift_remove("role").is_some();
                if delta.iter().any(|(field, value)| field != "content" && !value.is_null() && *value != json!([])) {
                    self.text = None;
                }
                delta.get_mut("content")
            }
            None => choice.get_mut("text"),
        };
        let Some(Value::String(text)) = text else { return !has_role || self.is_finished };
        let repeated: usize =
            text.chars().zip(self.already_sent.chars()).take_while(|(a, b)| a == b).map(|(a, _)| a.len_utf8()).sum();
        self.already_sent.drain(..if repeated == text.len() { repeated } else { self.already_sent.len() });
        text.drain(..repeated);
        self.text = self.text.take().map(|sent| sent + text).filter(|sent| sent.len() <= MAX_TEXT_BYTES);
        !has_role || !text.is_empty() || self.is_finished
    }

    /// If the engine had given its finish reason, only the counts and `[DONE]` were lost. This writes them.
    pub fn finish(&self, order: &Order, unsent_usage: Option<Usage>, out: &mut Vec<u8>) -> bool {
        if self.text.is_none() || !self.is_finished {
            return false;
        }
        if let Some(usage) = unsent_usage.filter(|_| order.call.shown_usage > ShownUsage::None).map(usage_json) {
            let ([id, created], model) = (self.identity.clone().unwrap_or_default(), &order.model.served_name);
            let event = json!({"id": id, "created": created, "model": model, "choices": [], "usage": usage});
            write_event(out, event.to_string().as_bytes());
        }
        write_event(out, b"[DONE]");
        true
    }

    pub fn can_go_on(&self) -> bool {
        self.text.is_some() && self.resumes < MAX_RESUMES
    }

    /// Asks for what follows the `sent_tokens` that the client has, and gives the demand of that.
    pub fn go_on(&mut self, order: &Order, sent_tokens: u32) -> Option<Demand> {
        let text = self.text.as_ref().filter(|_| self.resumes < MAX_RESUMES)?;
        let mut demand = Demand::clone(&order.demand);
        demand.prompts[0].tokens = demand.prompts[0].tokens.saturating_add(sent_tokens);
        demand.output_limit = order.output_limit.tokens.map(|limit| limit.saturating_sub(sent_tokens).max(1));
        self.changes = vec![Change::set("max_completion_tokens", "")];
        self.changes.extend(demand.output_limit.map(|limit| Change::set("max_tokens", limit)));
        let is_chat = order.call.route.form == Some(Form::Chat);
        let told = if is_chat { text.trim_end() } else { text };
        if !is_chat {
            let quoted = json!(told).to_string();
            self.changes.push(Change::append("prompt", quoted[1..quoted.len() - 1].to_owned()));
        } else if !told.is_empty() {
            self.changes
                .push(Change::append("messages", format!(",{}", json!({"role": "assistant", "content": told}))));
            self.changes
                .extend([Change::set("continue_final_message", true), Change::set("add_generation_prompt", false)]);
        }
        (self.resumes, self.already_sent) = (self.resumes + 1, text[told.len()..].to_owned());
        Some(demand)
    }
}

fn usage_json(Usage { input_tokens, output_tokens, .. }: Usage) -> Value {
    json!({"prompt_tokens": input_tokens, "completion_tokens": output_tokens, "total_tokens": input_tokens + output_tokens})
}
