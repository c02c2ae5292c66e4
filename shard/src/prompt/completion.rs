//! The prompts of a completion or embedding request: a text, token ids, or a list of either.

use serde_json::value::RawValue;

use super::{Fallback, Tokenizer, flag};
use crate::json::{Object, Reader};

/// Every field that may hold a list of prompts. Their length is bounded before any is read.
pub const PROMPT_FIELDS: [&str; 4] = ["prompt", "prompt_embeds", "input", "messages"];

/// A list of numbers is one prompt, and so is a list of messages.
pub fn is_list_of_prompts(json: &str) -> bool {
    json.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['"', '[']))
}

/// The JSON text of each prompt in a field, which holds one prompt or a list of them.
pub fn prompts<'a>(body: &Object<'a>, field: &str) -> Vec<&'a str> {
    debug_assert!(PROMPT_FIELDS.contains(&field));
    let Some(json) = body.get(field) else { return Vec::new() };
    match is_list_of_prompts(json).then(|| serde_json::from_str::<Vec<&RawValue>>(json)) {
        Some(Ok(list)) => list.into_iter().map(RawValue::get).collect(),
        _ => vec![json],
    }
}

/// The ids of a prompt that is given as ids.
pub fn given_ids(prompt: &str) -> Option<Vec<u32>> {
    // serde_json would quote the whole of a text in its error.
    prompt.starts_with('[').then(|| serde_json::from_str(prompt).ok())?
}

/// The ids of each prompt, of which there is at least one.
pub fn ids(
    tokenizer: &Tokenizer,
    body: &Object,
    field: &str,
) -> Result<impl Iterator<Item = Result<Vec<u32>, Fallback>>, Fallback> {
    let add_special_tokens = flag(body, "add_special_tokens", true)?;
    let prompts = prompts(body, field);
    if prompts.is_empty() {
        return Err(Fallback::Unrenderable);
    }
    Ok(prompts.into_iter().map(move |prompt| {
        let tokenize = || tokenizer.text_ids(&Reader::whole(prompt, Reader::string)?, add_special_tokens);
        given_ids(prompt).or_else(tokenize).ok_or(Fallback::Unrenderable)
    }))
}
