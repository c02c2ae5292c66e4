//! Bounds how many sequences one request may ask for, before any work is done for each.

use serde::de::IgnoredAny;

use super::error::{ApiError, Code};
use crate::json::Object;
use crate::prompt::{PROMPT_FIELDS, is_list_of_prompts};

/// vLLM's own ceiling.
const MAX_CHOICES: i64 = 16_384;
/// OpenAI's ceiling for embeddings. vLLM takes half as many prompts.
const MAX_PROMPTS: usize = 2048;

pub fn check(fields: &Object) -> Result<(), ApiError> {
    let refuse = |field, message| Err(ApiError::new(Code::InvalidField, message).with_param(field));
    if fields.integer("n")?.is_some_and(|choices| choices > MAX_CHOICES) {
        return refuse("n", format!("`n` must be at most {MAX_CHOICES}."));
    }
    match PROMPT_FIELDS.into_iter().find(|field| fields.get(field).is_some_and(has_too_many_prompts)) {
        Some(field) => refuse(field, format!("`{field}` must list at most {MAX_PROMPTS} prompts.")),
        None => Ok(()),
    }
}

fn has_too_many_prompts(value: &str) -> bool {
    is_list_of_prompts(value)
        && serde_json::from_str::<Vec<IgnoredAny>>(value).is_ok_and(|items| items.len() > MAX_PROMPTS)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_flood_of_sequences_is_refused() {
        let passes = |body: serde_json::Value| check(&Object::parse(&body.to_string()).unwrap()).is_ok();
        assert!(passes(json!({"n": 16_384, "prompt": vec![1; 9000], "input": vec![json!({}); 9000]})));
        assert!(passes(json!({"prompt": vec![""; MAX_PROMPTS]})));
        for body in [json!({"n": "16385"}), json!({"prompt": vec![""; 2049]}), json!({"input": vec![[1]; 2049]})] {
            assert!(!passes(body));
        }
        assert!(!passes(json!({"prompt_embeds": vec![""; 2049]})));
    }
}
