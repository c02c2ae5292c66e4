//! Counts and hashes a request's prompts, within bounds of memory and in turns.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;

use super::conversation::{Conversation, Part};
use super::recall::Recall;
use super::render::render;
use super::size::{Fallback, Halt, Measured, Settings, TooLong, Truncation, asks_for_truncation, flag};
use super::template::Template;
use super::tokenizer::Tokenizer;
use super::turns::give_way;
use super::{chat, estimate, messages, responses};
use crate::api::fan_out::prompts;
use crate::api::route::Form;
use crate::buffers::Share;
use crate::wire::json::{Json, Object};

/// The most that one request may take to be tokenized: enough for a million tokens of prose.
const MAX_SCRATCH_BYTES: usize = 24 << 20;
/// A text is held as template values and rendered, or rendered and as ids of four bytes each.
const SCRATCH_PER_TEXT_BYTE: usize = 6;
/// What one comma, colon or bracket can become at most: a template's map.
const SCRATCH_PER_VALUE: usize = 400;
/// A thread is done with a smaller body in one turn, so its memory is not worth counting.
const UNCOUNTED_BODY_BYTES: usize = 16 << 10;

/// The count is exact where that is possible. `share` counts the memory that this takes, and afterwards the hashes.
pub async fn measure(
    tokenizer: Result<&Tokenizer, Fallback>,
    form: Form,
    body: &Object<'_>,
    mut settings: Settings,
    share: &mut Share,
) -> Result<Measured, TooLong> {
    if asks_for_truncation(body) {
        settings.max_tokens = usize::MAX;
    }
    let mut measuring = Measuring { tokenizer, body, settings, share, scratch_bytes: 0 };
    // Two libraries run here on a client's text and a model's template. A bug in either should cost
    // the request its exact count and no more.
    let measured = match AssertUnwindSafe(measuring.measure(form)).catch_unwind().await {
        Ok(Ok(measured)) => measured,
        Ok(Err(Halt::TooLong)) => return Err(TooLong),
        Ok(Err(Halt::Estimate(why))) => estimate::of_body(form, body, settings, why),
        Err(_) => estimate::of_body(form, body, settings, Fallback::Unrenderable),
    };
    let kept_bytes = measured.prompts.iter().map(|prompt| size_of_val(prompt) + size_of_val(&prompt.hashes[..])).sum();
    share.resize(kept_bytes);
    Ok(measured)
}

struct Measuring<'a> {
    tokenizer: Result<&'a Tokenizer, Fallback>,
    body: &'a Object<'a>,
    settings: Settings,
    share: &'a mut Share,
    scratch_bytes: usize,
}

impl Measuring<'_> {
    async fn measure(&mut self, form: Form) -> Result<Measured, Halt> {
        let body = self.body;
        match form {
            Form::Completion if body.has("prompt_embeds") => return Err(Fallback::Media.into()),
            // Only some models are shown the suffix, each in a frame of its own.
            Form::Completion if body.has("suffix") => return Err(Fallback::Unrenderable.into()),
            Form::Completion => return self.list(body.get("prompt")).await,
            Form::Embedding if body.has("messages") => return Err(Fallback::Unrenderable.into()),
            Form::Embedding => return self.list(body.get("input")).await,
            Form::Pairs => return Err(Fallback::Pairs.into()),
            Form::Audio => return Err(Fallback::Media.into()),
            // Without a tokenizer, a chat is estimated from its body and need not be read.
            Form::Chat => {
                self.tokenizer?;
            }
            Form::Responses | Form::Messages => {}
        }
        self.reserve_scratch(|| SCRATCH_PER_VALUE * body.values)?;
        let conversation = match form {
            Form::Responses => responses::read(body)?,
            Form::Messages => messages::read(body, self.tokenizer.is_ok_and(Tokenizer::needs_system_first))?,
            _ => chat::read(body)?,
        };
        let truncation = if form == Form::Chat { Truncation::of(body) } else { Truncation::NONE };
        match self.conversation(&conversation, truncation).await {
            Err(Halt::Estimate(why)) if form != Form::Chat => {
                Ok(estimate::of_conversation(&conversation, self.settings, why))
            }
            measured => measured,
        }
    }

    async fn conversation(
        &mut self,
        conversation: &Conversation<'_>,
        truncation: Truncation,
    ) -> Result<Measured, Halt> {
        let tokenizer = self.tokenizer?;
        let fallback = why_inexact(conversation);
        let mut settings = self.settings;
        if fallback.is_some() {
            // An estimate cannot show that a prompt is too long.
            settings.max_tokens = usize::MAX;
        }
        let template = tokenizer.template_for(conversation)?;
        let is_plain = truncation == Truncation::NONE && !conversation.continues && !conversation.adds_special_tokens;
        if fallback.is_none() && is_plain && template.takes_excerpts {
            let recall = Recall::new(conversation, template, tokenizer.encoder.cached_under(settings.root), settings);
            return self.recalled(conversation, template, recall).await;
        }
        if let Some(why) = settings.hurry {
            return Err(why.into());
        }
        let text = self.render(template, conversation, settings)?;
        let ids = tokenizer.conversation_ids(conversation, &text, settings).await?;
        Ok(Measured { prompts: vec![truncation.prompt(&ids, settings.root)], fallback })
    }

    async fn recalled(
        &mut self,
        conversation: &Conversation<'_>,
        template: &Template,
        mut recall: Recall<'_>,
    ) -> Result<Measured, Halt> {
        let mut continuation = None;
        if let Some(excerpt) = recall.excerpt() {
            self.reserve_for(&excerpt, self.settings)?;
            continuation = recall.render(&excerpt);
        }
        if let Some(why) = self.settings.hurry {
            let prompt = recall.estimate().ok_or(why)?;
            return Ok(Measured { prompts: vec![prompt], fallback: Some(why) });
        }
        let prompt = match continuation {
            Some(continuation) => recall.finish(continuation.new_text()).await?,
            None => recall.finish(&self.render(template, conversation, self.settings)?).await?,
        };
        Ok(Measured { prompts: vec![prompt], fallback: None })
    }

    fn render(&mut self, template: &Template, conversation: &Conversation, settings: Settings) -> Result<String, Halt> {
        self.reserve_for(conversation, settings)?;
        let text = render(template, conversation).ok_or(Fallback::Unrenderable)?;
        // A template may have written several times what it was given.
        self.reserve_scratch(|| SCRATCH_PER_TEXT_BYTE * text.len().saturating_sub(conversation.text_bytes()))?;
        Ok(text)
    }

    /// Counts the memory that rendering and tokenizing a conversation will take.
    fn reserve_for(&mut self, conversation: &Conversation, settings: Settings) -> Result<(), Halt> {
        let scratch_bytes = || {
            SCRATCH_PER_TEXT_BYTE * conversation.text_bytes() + SCRATCH_PER_VALUE * conversation.values_in_arguments()
        };
        let Err(why) = self.reserve_scratch(scratch_bytes) else { return Ok(()) };
        let least_bytes = conversation.parts().filter_map(Part::text).map(Json::least_bytes).sum();
        Err(self.tokenizer?.judge_unread(least_bytes, settings, why))
    }

    /// A text, token ids, or a list of either. Ids need no tokenizer.
    async fn list(&mut self, field: Json<'_>) -> Result<Measured, Halt> {
        let settings = self.settings;
        let truncation = Truncation::of(self.body);
        let adds_special_tokens = flag(self.body, "add_special_tokens", true)?;
        if let Err(why) = self.reserve_scratch(|| SCRATCH_PER_TEXT_BYTE * field.0.len()) {
            let longest = prompts(field).filter(|prompt| prompt.is_string()).map(Json::least_bytes).max();
            return Err(self.tokenizer?.judge_unread(longest.unwrap_or(0), settings, why));
        }
        let mut measured = Measured { prompts: Vec::new(), fallback: None };
        for prompt in prompts(field) {
            let mut ids = Vec::new();
            if prompt.is_array() {
                let why = self.tokenizer.err().unwrap_or(Fallback::Unrenderable);
                ids = serde_json::from_str(prompt.0).map_err(|_| why)?;
            } else {
                let tokenizer = self.tokenizer?;
                if let Some(why) = settings.hurry {
                    return Err(why.into());
                }
                let text = prompt.string().ok_or(Fallback::Unrenderable)?;
                let encoder = tokenizer.encoder.cached_under(settings.root);
                encoder.encode(&text, adds_special_tokens, settings.max_tokens, &mut ids).await?;
            }
            measured.prompts.push(truncation.prompt(&ids, settings.root));
            give_way().await;
        }
        if measured.prompts.is_empty() { Err(Fallback::Unrenderable.into()) } else { Ok(measured) }
    }

    /// Counts more scratch memory against the buffer limit. `bytes` is not worked out for a small body.
    fn reserve_scratch(&mut self, bytes: impl FnOnce() -> usize) -> Result<(), Fallback> {
        if self.body.text().len() <= UNCOUNTED_BODY_BYTES {
            return Ok(());
        }
        self.scratch_bytes += bytes();
        if self.scratch_bytes >= MAX_SCRATCH_BYTES {
            return Err(Fallback::TooLarge);
        }
        let has_room = self.share.resize(self.scratch_bytes);
        if has_room { Ok(()) } else { Err(Fallback::WorkersBusy) }
    }
}

/// Why the conversation's ids can only be close to the engine's, if so. Media outranks any other cause.
fn why_inexact(conversation: &Conversation) -> Option<Fallback> {
    let mut why = None;
    for part in conversation.parts() {
        match part {
            Part::Text(_) => {}
            Part::Unknown(_) => why = Some(Fallback::Unrenderable),
            Part::File(_) => return Some(Fallback::Media),
        }
    }
    why
}
