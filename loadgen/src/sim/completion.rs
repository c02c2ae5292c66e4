//! A request that has been read, and the tokens of its answer.

use std::sync::Arc;

use super::adapters::Adapter;
use super::error::ApiError;
use crate::engine::Leg;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Api {
    Chat,
    Completions,
}

/// Which events of a stream carry usage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum StreamUsage {
    None,
    AtEnd,
    Continuous,
}

/// A request that passed the checks that vLLM makes before it answers 200.
pub(super) struct Completion {
    pub api: Api,
    pub leg: Leg,
    pub adapter: Option<Arc<Adapter>>,
    pub salt: Option<String>,
    pub prompts: Vec<Prompt>,
    /// Choices for each prompt.
    pub n: usize,
    pub tool: Option<ToolCall>,
    pub stream: Option<StreamUsage>,
    /// After a choice's first token, its events hold this many.
    pub stream_interval: usize,
    /// A fault that vLLM finds only in its engine, after a stream has begun.
    pub late_error: Option<ApiError>,
}

/// The call that a request's `tool_choice` forces, which is then the whole answer.
pub(super) struct ToolCall {
    pub name: String,
    /// Whether the request named the function, or would have taken any.
    pub is_named: bool,
}

pub(super) struct Prompt {
    /// Empty for text at a fixed pace, which is not tokenized.
    pub ids: Vec<u32>,
    pub tokens: usize,
    pub output_tokens: usize,
    /// Whether the answer ends by itself, short of its limit.
    pub stops: bool,
}

/// One token of one choice.
#[derive(Clone, Copy)]
pub(super) struct Output {
    pub choice: usize,
    pub index: usize,
    pub cached_tokens: usize,
}

impl Completion {
    pub fn choices(&self) -> usize {
        self.prompts.len() * self.n
    }

    pub fn prompt_of(&self, choice: usize) -> &Prompt {
        &self.prompts[choice / self.n]
    }
}
