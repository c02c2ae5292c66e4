//! The prompts of a completion or embedding request: a text, token ids, or a list of either.

use serde_json::value::RawValue;

use super::{Fallback, Tokenizer, flag};
use crate::json::{Object, Reader};

/// The JSON text of each prompt in a field, which holds one prompt or a list of them.
pub fn prompts<'a>(body: &Object<'a>, field: &str) -> Vec<&'a str> {
    let Some(json) = body.get(field) else { return Vec::new() };
    let is_list = json.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with(['"', '[']));
    match is_list.then(|| serde_json::from_str::<Vec<&RawValue>>(json)) {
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
