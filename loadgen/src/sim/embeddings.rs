//! Embeddings: a prefill, and for each input a unit vector that depends on that input alone.

use std::future::poll_fn;
use std::rc::Rc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::completion::{Api, Completion};
use super::error::ApiError;
use super::fields::{Fields, wrong};
use super::replica::Replica;
use super::unix_time;
use super::words::fingerprint;

const DEFAULT_DIMENSIONS: i64 = 384;
const MAX_DIMENSIONS: i64 = 4096;

pub(super) async fn embed(replica: &Rc<Replica>, body: &str) -> Result<String, ApiError> {
    let fields = Fields::parse(body)?;
    let input: Value = fields.typed("input")?.ok_or_else(|| wrong("input", "field required"))?;
    let dimensions = fields.integer("dimensions")?.unwrap_or(DEFAULT_DIMENSIONS);
    if !(1..=MAX_DIMENSIONS).contains(&dimensions) {
        return Err(ApiError::invalid(format!("dimensions must be 1 to {MAX_DIMENSIONS}.")).at("dimensions"));
    }
    let is_base64 = fields.typed::<String>("encoding_format")?.is_some_and(|format| format == "base64");
    let model = fields.typed::<String>("model")?;
    let salt = fields.typed::<String>("cache_salt")?;
    let prefill = json!({"model": model, "cache_salt": salt, "prompt": input, "max_tokens": 1}).to_string();
    let mut generation = replica.generate(Completion::read(replica, Api::Completions, &prefill)?)?;
    while poll_fn(|cx| generation.poll_output(cx)).await.is_some() {}

    let list = input.as_array().filter(|items| !items.first().is_some_and(Value::is_number));
    let data = list.map_or(std::slice::from_ref(&input), Vec::as_slice).iter().enumerate().map(|(index, input)| {
        let vector = vector(input, dimensions);
        let encoded = || BASE64_STANDARD.encode(Vec::from_iter(vector.iter().flat_map(|number| number.to_le_bytes())));
        json!({"index": index, "object": "embedding", "embedding": if is_base64 { json!(encoded()) } else { json!(vector) }})
    });
    let tokens: usize = generation.completion.prompts.iter().map(|prompt| prompt.tokens).sum();
    let usage = json!({
        "prompt_tokens": tokens, "total_tokens": tokens, "completion_tokens": 0,
        "prompt_tokens_details": null, "completion_tokens_details": null,
    });
    let answer = json!({
        "id": format!("embd-{:016x}", fastrand::u64(..)), "object": "list", "created": unix_time() as u64,
        "model": model.as_ref().unwrap_or(&replica.settings.model), "data": data.collect::<Value>(), "usage": usage,
    });
    Ok(answer.to_string())
}

fn vector(input: &Value, dimensions: i64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(fingerprint(&input.to_string()));
    let size = (dimensions as f32).sqrt().recip();
    (0..dimensions).map(|_| if random.bool() { size } else { -size }).collect()
}
