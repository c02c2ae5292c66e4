//! Bounds how many sequences one request may ask for, before any work is done for each.

use super::error::{ApiError, Code};
use super::route::Form;
use crate::vllm::MAX_CHOICES;
use crate::wire::json::{Json, Object};

/// Every field that may hold a list of prompts.
const PROMPT_FIELDS: [&str; 4] = ["prompt", "prompt_embeds", "input", "messages"];
/// OpenAI's ceiling for embeddings. vLLM takes half as many prompts.
const MAX_PROMPTS: usize = 2048;

/// The names that each side of a pair may have.
pub const QUERY_FIELDS: [&str; 4] = ["query", "queries", "text_1", "data_1"];
pub const DOCUMENT_FIELDS: [&str; 4] = ["documents", "items", "text_2", "data_2"];
/// Above the 10,000 documents of Cohere's API.
const MAX_PAIRS: usize = 16_384;

pub fn check(form: Option<Form>, fields: &Object) -> Result<(), ApiError> {
    let refuse = |field, message| Err(ApiError::new(Code::InvalidField, message).with_param(field));
    if fields.integer("n")?.is_some_and(|choices| choices > MAX_CHOICES) {
        return refuse("n", format!("`n` must be at most {MAX_CHOICES}."));
    }
    if form == Some(Form::Pairs) {
        for field in QUERY_FIELDS.into_iter().chain(DOCUMENT_FIELDS) {
            if fields.get(field).items().nth(MAX_PAIRS).is_some() {
                return refuse(field, format!("`{field}` must list at most {MAX_PAIRS} prompts."));
            }
        }
    } else {
        for field in PROMPT_FIELDS {
            if prompts(fields.get(field)).nth(MAX_PROMPTS).is_some() {
                return refuse(field, format!("`{field}` must list at most {MAX_PROMPTS} prompts."));
            }
        }
    }
    Ok(())
}

/// The prompts in a field, which holds one or a list. A list of numbers is one, and so is a list of messages.
pub fn prompts(field: Json) -> impl Iterator<Item = Json> {
    let is_list = field.0.strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['"', '[']));
    let list = if is_list { field } else { Json::NULL };
    let single = if is_list || field.is_null() { None } else { Some(field) };
    list.items().chain(single)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_flood_of_sequences_is_refused() {
        let passes = |body: serde_json::Value| check(None, &Object::parse(&body.to_string()).unwrap()).is_ok();
        assert!(passes(json!({"n": 16_384, "prompt": vec![1; 9000], "input": vec![json!({}); 9000]})));
        assert!(passes(json!({"prompt": vec![""; MAX_PROMPTS]})));
        for body in [json!({"n": "16385"}), json!({"prompt": vec![""; 2049]}), json!({"input": vec![[1]; 2049]})] {
            assert!(!passes(body));
        }
        assert!(!passes(json!({"prompt_embeds": vec![""; 2049]})));
    }
}
