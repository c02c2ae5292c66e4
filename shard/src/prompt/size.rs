//! What measuring a prompt is given, and what it gives.

use std::ops::Range;

use scheduler::blocks::{self, BlockHash};
use scheduler::demand::Prompt;

use crate::wire::json::Object;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The parent of every prompt's first block.
    pub root: BlockHash,
    /// What one image, sound or video counts as.
    pub media_tokens: u32,
    /// A longer prompt cannot be served, so it is not worth tokenizing to its end.
    pub max_tokens: usize,
    /// With this cause, text that is not known is estimated.
    pub hurry: Option<Fallback>,
}

#[derive(Clone, PartialEq, Debug)]
pub struct Measured {
    /// One for each prompt of a list, and never empty.
    pub prompts: Vec<Prompt>,
    /// Why the figures are estimates, if they are.
    pub fallback: Option<Fallback>,
}

impl Measured {
    /// Applies the settings that cut or pad each prompt to the model's context.
    pub fn fit_to_context(&mut self, body: &Object, context: u32) {
        let is_cut = asks_for_truncation(body);
        let is_padded = body.get("padding").is("max_length");
        for prompt in &mut self.prompts {
            if is_cut && prompt.tokens > context {
                *prompt = Prompt { tokens: context, hashes: Vec::new() };
            }
            if is_padded {
                prompt.tokens = prompt.tokens.max(context);
            }
        }
    }
}

pub fn asks_for_truncation(body: &Object) -> bool {
    body.has("truncate_prompt_tokens") || body.get("truncation").is("auto")
}

/// A prompt has more than [`Settings::max_tokens`].
#[derive(Debug, PartialEq)]
pub struct TooLong;

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Fallback {
    /// The pool has no tokenizer, or not yet.
    NoTokenizer,
    /// There is no chat template, the template failed, or the prompt has a shape that we cannot read.
    Unrenderable,
    /// The prompt holds images, sound, video or embeddings, which only the engine can count.
    Media,
    /// The request waited too long for a worker, or the buffer limit left no room for the work.
    WorkersBusy,
    /// The shard had more to do than it could keep up with.
    Behind,
    /// The work would take more memory than any one prompt may have.
    TooLarge,
    /// Queries and documents, which each kind of model joins in a way that we cannot see.
    Pairs,
}

impl Fallback {
    pub const ALL: [Self; 7] = [
        Self::NoTokenizer,
        Self::Unrenderable,
        Self::Media,
        Self::WorkersBusy,
        Self::Behind,
        Self::TooLarge,
        Self::Pairs,
    ];

    /// The value of a metric's label.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoTokenizer => "no_tokenizer",
            Self::Unrenderable => "unrenderable",
            Self::Media => "media",
            Self::WorkersBusy => "workers_busy",
            Self::Behind => "behind",
            Self::TooLarge => "too_large",
            Self::Pairs => "pairs",
        }
    }
}

/// Why tokenizing gave no ids.
#[derive(Debug)]
pub enum Halt {
    Estimate(Fallback),
    TooLong,
}

impl From<Fallback> for Halt {
    fn from(why: Fallback) -> Self {
        Self::Estimate(why)
    }
}

/// A request's `truncate_prompt_tokens` and `truncation_side`.
#[derive(Clone, Copy, PartialEq)]
pub struct Truncation {
    max_tokens: usize,
    keeps_head: bool,
}

impl Truncation {
    pub const NONE: Self = Self { max_tokens: usize::MAX, keeps_head: false };

    pub fn of(body: &Object) -> Self {
        // -1 stands for the model's context length, which [`Measured::fit_to_context`] applies.
        let max_tokens = match body.integer("truncate_prompt_tokens") {
            Ok(Some(limit)) => limit.try_into().unwrap_or(usize::MAX),
            Ok(None) | Err(_) => usize::MAX,
        };
        Self { max_tokens, keeps_head: body.get("truncation_side").is("right") }
    }

    /// The positions that remain of a prompt of `tokens`.
    pub fn kept(self, tokens: usize) -> Range<usize> {
        let kept = tokens.min(self.max_tokens);
        if self.keeps_head { 0..kept } else { tokens - kept..tokens }
    }

    pub fn prompt(self, ids: &[u32], root: BlockHash) -> Prompt {
        let ids = &ids[self.kept(ids.len())];
        Prompt { tokens: ids.len().try_into().unwrap_or(u32::MAX), hashes: blocks::hash_tokens(root, ids).collect() }
    }
}

/// A boolean field. The engine refuses a request in which it is unreadable.
pub fn flag(body: &Object, field: &'static str, default: bool) -> Result<bool, Fallback> {
    let given = body.boolean(field).map_err(|_| Fallback::Unrenderable)?;
    Ok(given.unwrap_or(default))
}
