//! What a request's prompt will cost: its tokens, and the chained hashes of its blocks.
//!
//! [`measure`] renders and tokenizes a prompt as vLLM will. It never fails: what it cannot
//! reproduce, it [`estimate`]s from the bytes, and says why.

mod as_chat;
mod cache;
mod chat;
mod completion;
mod encoder;
mod estimate;
mod family;
mod media;
mod messages;
mod python;
mod responses;
mod template;
mod tokenizer;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use scheduler::blocks::{self, BlockHash};
pub use scheduler::demand::Prompt;

use self::as_chat::Chat;
pub use self::completion::{PROMPT_FIELDS, is_list_of_prompts};
pub use self::estimate::{BYTES_PER_TOKEN, estimate};
pub use self::tokenizer::{FILES, LoadError, Tokenizer};
use crate::json::Object;

/// Where a request keeps its prompt.
#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Form {
    Chat,
    Completion,
    Responses,
    Messages,
    Embedding,
}

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    /// The parent of every prompt's first block.
    pub root: BlockHash,
    /// What one image, sound or video counts as.
    pub media_tokens: u32,
}

#[derive(Clone, PartialEq, Debug)]
pub struct Measured {
    /// One for each prompt of a list, and never empty.
    pub prompts: Vec<Prompt>,
    /// Why the figures are estimates, if they are.
    pub fallback: Option<Fallback>,
}

#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Fallback {
    /// The pool has no tokenizer, or not yet.
    NoTokenizer,
    /// There is no chat template, the template failed, or the prompt has a shape that we cannot read.
    Unrenderable,
    /// The prompt holds images, sound, video or embeddings, which only the engine can count.
    Media,
    /// The prompt is too large to tokenize on a shard, and no worker had room for it.
    WorkersBusy,
}

impl Fallback {
    pub const ALL: [Self; 4] = [Self::NoTokenizer, Self::Unrenderable, Self::Media, Self::WorkersBusy];

    /// The value of a metric's label.
    pub fn name(self) -> &'static str {
        match self {
            Self::NoTokenizer => "no_tokenizer",
            Self::Unrenderable => "unrenderable",
            Self::Media => "media",
            Self::WorkersBusy => "workers_busy",
        }
    }
}

/// Counts and hashes the prompts of a request, exactly where that is possible.
pub fn measure(tokenizer: Option<&Tokenizer>, form: Form, body: &Object, settings: Settings) -> Measured {
    // Two libraries run here on a client's text and a model's template. A bug in either should cost
    // the request its exact count and no more.
    catch_unwind(AssertUnwindSafe(|| tokenize(tokenizer, form, body, settings)))
        .unwrap_or(Err(Fallback::Unrenderable))
        .unwrap_or_else(|why| estimate(form, body, settings, why))
}

fn tokenize(
    tokenizer: Option<&Tokenizer>,
    form: Form,
    body: &Object,
    settings: Settings,
) -> Result<Measured, Fallback> {
    let prompt = |ids: &[u32]| prompt_of_ids(ids, Truncation::of(body), settings.root);
    let converted = |chat: Option<Chat>| measure_converted(tokenizer, chat?, body, settings);
    let field = match form {
        Form::Responses => return converted(responses::to_chat(body)).ok_or(Fallback::Unrenderable),
        Form::Messages => {
            let chat = messages::to_chat(body, tokenizer.is_some_and(Tokenizer::needs_system_first));
            return converted(chat).ok_or(Fallback::Unrenderable);
        }
        Form::Chat => {
            let (ids, has_media) = tokenizer.ok_or(Fallback::NoTokenizer)?.chat_ids(body, settings.media_tokens)?;
            return Ok(Measured { prompts: vec![prompt(&ids)], fallback: has_media.then_some(Fallback::Media) });
        }
        Form::Completion if body.get("prompt_embeds").is_some() => return Err(Fallback::Media),
        Form::Completion => "prompt",
        Form::Embedding if body.get("messages").is_some() => return Err(Fallback::Unrenderable),
        Form::Embedding => "input",
    };
    let prompts = completion::ids(tokenizer.ok_or(Fallback::NoTokenizer)?, body, field)?.map(|ids| Ok(prompt(&ids?)));
    Ok(Measured { prompts: prompts.collect::<Result<_, _>>()?, fallback: None })
}

fn measure_converted(tokenizer: Option<&Tokenizer>, chat: Chat, body: &Object, settings: Settings) -> Option<Measured> {
    let doubt = chat.is_approximate.then_some(Fallback::Unrenderable);
    let json = chat.into_json(body)?;
    let Measured { prompts, fallback } = measure(tokenizer, Form::Chat, &Object::parse(&json).ok()?, settings);
    Some(Measured { prompts, fallback: fallback.or(doubt) })
}

fn prompt_of_ids(ids: &[u32], truncation: Truncation, root: BlockHash) -> Prompt {
    let ids = &ids[truncation.kept(ids.len())];
    Prompt { tokens: ids.len().try_into().unwrap_or(u32::MAX), hashes: blocks::hash_tokens(root, ids).collect() }
}

/// A request's `truncate_prompt_tokens` and `truncation_side`.
#[derive(Clone, Copy)]
struct Truncation {
    max_tokens: usize,
    keeps_head: bool,
}

impl Truncation {
    const NONE: Self = Self { max_tokens: usize::MAX, keeps_head: false };

    fn of(body: &Object) -> Self {
        // -1 stands for the model's context length, which we do not know. Too many is the safe error.
        let limit = body.integer("truncate_prompt_tokens").ok().flatten().and_then(|limit| limit.try_into().ok());
        let side = body.string("truncation_side").ok().flatten();
        Self { max_tokens: limit.unwrap_or(usize::MAX), keeps_head: side.is_some_and(|side| side == "right") }
    }

    /// The positions that remain of a prompt of `tokens`.
    fn kept(self, tokens: usize) -> Range<usize> {
        let kept = tokens.min(self.max_tokens);
        if self.keeps_head { 0..kept } else { tokens - kept..tokens }
    }
}

/// A boolean field. The engine refuses a request in which it is unreadable.
fn flag(body: &Object, field: &'static str, default: bool) -> Result<bool, Fallback> {
    body.boolean(field).map(|value| value.unwrap_or(default)).map_err(|_| Fallback::Unrenderable)
}
