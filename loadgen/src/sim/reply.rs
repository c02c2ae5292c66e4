//! Answers in vLLM's JSON, whole or as a stream of events, field for field.
//!
//! At a fixed pace this code shares a core with the load generator, so the JSON is put together
//! from literal pieces. Only the id and the model's name need escaping, once for each request.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use serde_json::Value;

use super::completion::{Api, Completion, Output, StreamUsage, ToolCall};
use super::replica::Generation;
use super::words::{answer_word, argument_piece};
use super::{Settings, unix_time, vllm_version};

const FINGERPRINT: &str = concat!(r#","system_fingerprint":"vllm-"#, vllm_version!(), r#"-simulated""#);
pub(super) const DONE: &str = "data: [DONE]\n\n";

/// Enough for an event with continuous usage, after its opening.
const EVENT_BYTES: usize = 384;

/// Appends formatted text to a `String`.
macro_rules! put {
    ($text:expr, $($format:tt)*) => {
        std::fmt::Write::write_fmt(&mut $text, format_args!($($format)*)).expect("writing to memory cannot fail")
    };
}

pub(super) struct Reply {
    generation: Generation,
    /// What the reply, or each event, starts with: everything up to the first choice.
    opening: String,
    /// As in vLLM, those of the last prompt. `None` if they are not to be reported.
    cached_tokens: Option<usize>,
    block_size: usize,
}

/// A streamed reply.
pub(super) struct Events {
    reply: Reply,
    usage: StreamUsage,
    ready: VecDeque<Bytes>,
    started: bool,
    ended: bool,
}

impl Reply {
    pub fn new(generation: Generation, settings: &Settings, request_id: Option<&str>) -> Self {
        let completion = &generation.completion;
        let (kind, object) = match (completion.api, completion.stream) {
            (Api::Chat, Some(_)) => ("chatcmpl", "chat.completion.chunk"),
            (Api::Chat, None) => ("chatcmpl", "chat.completion"),
            (Api::Completions, _) => ("cmpl", "text_completion"),
        };
        let id = Value::from(match request_id {
            Some(id) => format!("{kind}-{id}"),
            None => format!("{kind}-{:016x}", fastrand::u64(..)),
        });
        let model = Value::from(completion.adapter.as_ref().map_or(&settings.model, |adapter| &adapter.name).as_str());
        let created = unix_time() as u64;
        Self {
            opening: format!(r#"{{"id":{id},"object":"{object}","created":{created},"model":{model},"choices":["#),
            generation,
            cached_tokens: (!settings.no_cached_tokens).then_some(0),
            block_size: settings.block_size,
        }
    }

    pub fn into_events(self, usage: StreamUsage) -> Events {
        Events { reply: self, usage, ready: VecDeque::new(), started: false, ended: false }
    }

    /// Waits for every choice to end.
    pub async fn into_whole(mut self) -> String {
        while poll_fn(|cx| self.poll_output(cx)).await.is_some() {}
        let completion = self.completion();
        let mut json = self.opening.clone();
        for choice in 0..completion.choices() {
            let tokens = completion.prompt_of(choice).output_tokens;
            let text: String = (0..tokens).map(|index| self.token(choice, index).0).collect();
            let ending = self.token(choice, tokens - 1).1.unwrap_or_default();
            put!(json, r#"{}{{"index":{choice},"#, if choice == 0 { "" } else { "," });
            match completion.api {
                Api::Chat => {
                    json += r#""message":{"role":"assistant","#;
                    match &completion.tool {
                        Some(tool) => {
                            let call = open_call(tool);
                            let arguments = Value::from(text);
                            put!(json, r#""content":"","tool_calls":[{{{call},"arguments":{arguments}}}}}],"#);
                        }
                        None => put!(json, r#""content":"{text}","#),
                    }
                    json += r#""refusal":null,"#;
                    json += r#""annotations":null,"audio":null,"function_call":null,"reasoning":null},"#;
                }
                Api::Completions => put!(json, r#""text":"{text}","prompt_logprobs":null,"prompt_token_ids":null,"#),
            }
            put!(json, r#""logprobs":null,"finish_reason":{ending},"stop_reason":null,"#);
            json += r#""token_ids":null,"routed_experts":null,"weight_versions":null}"#;
        }
        put!(json, r#"],"service_tier":null{FINGERPRINT}"#);
        self.open_total_usage(&mut json);
        match self.cache_counts() {
            Some((cached, created)) => {
                let created = Value::from(created);
                put!(json, r#","prompt_tokens_details":{{"cached_tokens":{cached},"#);
                put!(json, r#""created_cache_tokens":{created},"multimodal_tokens":null}}"#);
            }
            None => json += r#","prompt_tokens_details":null"#,
        }
        json += r#","completion_tokens_details":null}"#;
        if completion.api == Api::Chat {
            json += r#","prompt_logprobs":null,"prompt_token_ids":null,"prompt_text":null"#;
        }
        json + r#","kv_transfer_params":null,"ec_transfer_params":null,"metrics":null}"#
    }

    pub fn completion(&self) -> &Completion {
        &self.generation.completion
    }

    pub fn poll_output(&mut self, cx: &mut Context<'_>) -> Poll<Option<Output>> {
        let output = ready!(self.generation.poll_output(cx));
        if let Some(Output { choice, index: 0, cached_tokens }) = output
            && choice == self.completion().choices() - self.completion().n
        {
            self.cached_tokens = self.cached_tokens.and(Some(cached_tokens));
        }
        Poll::Ready(output)
    }

    /// A token's text and, for a choice's last, the finish reason as JSON. The token that ends an
    /// answer by itself is counted but has no text.
    pub fn token(&self, choice: usize, index: usize) -> (&'static str, Option<&'static str>) {
        let prompt = self.completion().prompt_of(choice);
        let tool = &self.completion().tool;
        let text = if tool.is_some() { argument_piece(choice, index) } else { answer_word(choice, index) };
        match (index + 1 == prompt.output_tokens, prompt.stops) {
            (false, _) => (text, None),
            (true, false) => (text, Some(r#""length""#)),
            (true, true) if tool.as_ref().is_some_and(|tool| !tool.is_named) => ("", Some(r#""tool_calls""#)),
            (true, true) => ("", Some(r#""stop""#)),
        }
    }

    /// Prompt tokens found in the cache and, for chat only, those added to it.
    pub fn cache_counts(&self) -> Option<(usize, Option<usize>)> {
        let cached = self.cached_tokens?;
        let completion = self.completion();
        let full_blocks = completion.prompts[0].tokens / self.block_size;
        Some((cached, (completion.api == Api::Chat).then(|| (full_blocks * self.block_size).saturating_sub(cached))))
    }

    /// Each prompt counts once, and every choice's output.
    fn open_total_usage(&self, json: &mut String) {
        let Completion { prompts, n, .. } = self.completion();
        let output_tokens: usize = prompts.iter().map(|prompt| prompt.output_tokens * n).sum();
        open_usage(json, prompts.iter().map(|prompt| prompt.tokens).sum(), output_tokens);
    }
}

impl Events {
    pub fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        while self.ready.is_empty() && !self.ended {
            match ready!(self.reply.poll_output(cx)) {
                Some(output) => self.queue_token(output),
                None => self.queue_ending(),
            }
        }
        Poll::Ready(self.ready.pop_front())
    }

    fn queue_token(&mut self, Output { choice, index, .. }: Output) {
        let api = self.reply.completion().api;
        if !std::mem::replace(&mut self.started, true) && api == Api::Chat {
            for choice in 0..self.reply.completion().choices() {
                self.queue_role(choice);
            }
        }
        if let (0, Some(tool)) = (index, &self.reply.completion().tool) {
            let mut event = self.open_event();
            put!(
                event,
                r#"{{"index":{choice},"delta":{{"content":null,"tool_calls":[{{"index":0,{}}}}}]}},"#,
                open_call(tool)
            );
            event += r#""logprobs":null,"finish_reason":null,"token_ids":null}]"#;
            self.put_running_usage(&mut event, choice, 0);
            self.queue(event, r#","kv_transfer_params":null}"#);
        }
        let (text, ending) = self.reply.token(choice, index);
        let interval = self.reply.completion().stream_interval;
        let group: String;
        let text = match (index % interval, ending) {
            _ if interval == 1 || index == 0 => text,
            (1.., None) => return,
            _ => {
                group =
                    ((index - 1) / interval * interval + 1..=index).map(|at| self.reply.token(choice, at).0).collect();
                &group
            }
        };
        let reason = ending.unwrap_or("null");
        let mut event = self.open_event();
        match api {
            Api::Chat => {
                put!(event, r#"{{"index":{choice},"delta":{{"#);
                match self.reply.completion().tool {
                    None => put!(event, r#""content":"{text}""#),
                    Some(_) if text.is_empty() => {}
                    Some(_) => {
                        let text = Value::from(text);
                        put!(event, r#""content":null,"tool_calls":[{{"index":0,"function":{{"arguments":{text}}}}}]"#);
                    }
                }
                put!(event, r#"}},"logprobs":null,"finish_reason":{reason},"#);
                event += match ending {
                    Some(_) => r#""stop_reason":null,"token_ids":null,"weight_versions":null}]"#,
                    None => r#""token_ids":null}]"#,
                };
            }
            Api::Completions => {
                put!(event, r#"{{"index":{choice},"text":"{text}","logprobs":null,"finish_reason":{reason},"#);
                event += r#""stop_reason":null,"prompt_token_ids":null,"token_ids":null,"weight_versions":null}]"#;
            }
        }
        self.put_running_usage(&mut event, choice, index + 1);
        if ending.is_some() && self.usage == StreamUsage::None {
            event += FINGERPRINT;
        }
        self.queue(event, r#","kv_transfer_params":null}"#);
    }

    fn queue_role(&mut self, choice: usize) {
        let mut event = self.open_event();
        put!(event, r#"{{"index":{choice},"delta":{{"role":"assistant","content":""}},"#);
        event += r#""logprobs":null,"finish_reason":null}]"#;
        self.put_running_usage(&mut event, choice, 0);
        self.queue(event, r#","prompt_token_ids":null,"prompt_text":null}"#);
    }

    fn queue_ending(&mut self) {
        if self.usage != StreamUsage::None {
            let mut event = self.open_event() + "]";
            self.reply.open_total_usage(&mut event);
            if let Some((cached, created)) = self.reply.cache_counts() {
                put!(event, r#","prompt_tokens_details":{{"cached_tokens":{cached}"#);
                if let Some(created) = created {
                    put!(event, r#","created_cache_tokens":{created}"#);
                }
                event += "}";
            }
            self.queue(event + "}" + FINGERPRINT, "}");
        }
        self.ready.push_back(DONE.into());
        self.ended = true;
    }

    fn put_running_usage(&self, event: &mut String, choice: usize, output_tokens: usize) {
        if self.usage == StreamUsage::Continuous {
            let completion = self.reply.completion();
            open_usage(event, completion.prompt_of(choice).tokens, output_tokens);
            *event += if completion.api == Api::Chat { r#","completion_tokens_details":null}"# } else { "}" };
        }
    }

    fn open_event(&self) -> String {
        String::with_capacity(self.reply.opening.len() + EVENT_BYTES) + "data: " + &self.reply.opening
    }

    fn queue(&mut self, event: String, closing: &str) {
        self.ready.push_back((event + closing + "\n\n").into());
    }
}

/// The members of a call, up to its function's name and without that object's closing brace.
fn open_call(tool: &ToolCall) -> String {
    let id = fastrand::u64(..);
    let name = Value::from(tool.name.as_str());
    format!(r#""id":"chatcmpl-tool-{id:016x}","type":"function","function":{{"name":{name}"#)
}

/// Appends the `usage` field without its closing brace.
fn open_usage(json: &mut String, prompt: usize, output: usize) {
    let total = prompt + output;
    put!(*json, r#","usage":{{"prompt_tokens":{prompt},"total_tokens":{total},"completion_tokens":{output}"#);
}
