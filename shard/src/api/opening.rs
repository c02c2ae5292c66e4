//! What stays the same through all the turns of a conversation.

use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::call::Call;
use super::route::Form;
use crate::wire::json::Json;

/// A completion's prompt grows at its end, so only its start is the same each time.
const PROMPT_BYTES: usize = 1024;

/// The client's `prompt_cache_key`, or else its `user` and what they said before the first answer. System prompts are
/// left out, since some hold the time. A call that is no conversation gets a random number.
pub fn hash(call: &Call, seed: u64) -> u64 {
    let fields = call.fields();
    let add = |hash: u64, Json(text): Json| xxh3_64_with_seed(text.as_bytes(), hash);
    if fields.has("prompt_cache_key") {
        return add(seed, fields.get("prompt_cache_key"));
    }
    let seed = call.user().map_or(seed, |user| xxh3_64_with_seed(user.as_bytes(), seed));
    let turns = match call.route.form {
        Some(Form::Chat | Form::Messages) => fields.get("messages"),
        Some(Form::Responses) if fields.get("input").is_string() => return add(seed, fields.get("input")),
        Some(Form::Responses) => fields.get("input"),
        Some(Form::Completion) => {
            let prompt = fields.get("prompt").0.as_bytes();
            return xxh3_64_with_seed(&prompt[..prompt.len().min(PROMPT_BYTES)], seed);
        }
        _ => return fastrand::u64(..),
    };
    let mut hash = seed;
    for turn in turns.items() {
        let [role, content] = turn.pick(["role", "content"]);
        match role.word().as_deref() {
            Some("system" | "developer") => {}
            Some("user") if content.is_array() => {
                for part in content.items() {
                    hash = add(hash, text_or_source(part));
                }
            }
            Some("user") => hash = add(hash, content),
            _ => break,
        }
    }
    hash
}

/// A client may send a text alone in one turn, and as a part with a cache mark in the next.
fn text_or_source(part: Json) -> Json {
    let [text, source] = part.pick(["text", "source"]);
    text.or(source).or(part)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::api::route::Route;

    fn of(path: &str, body: Value) -> u64 {
        hash(&Call::read(Route::at(path).unwrap(), &[], body.to_string().into(), 8).unwrap(), 0)
    }

    #[test]
    fn later_turns_marks_and_system_prompts_change_nothing() {
        let user = json!({"role": "user", "content": "Hello"});
        let other = json!({"role": "user", "content": "Goodbye"});
        let marked = json!({"role": "user", "content": [{"type": "text", "text": "Hello", "cache_control": {}}]});
        let system = json!({"role": "system", "content": "At noon"});
        let answer = json!({"role": "assistant", "content": "At noon"});
        let first = of("/v1/chat/completions", json!({"messages": [user]}));
        assert_eq!(first, of("/v1/messages", json!({"messages": [system, marked, answer, other]})));
        assert_eq!(first, of("/v1/responses", json!({"input": "Hello"})));
        assert_eq!(first, of("/v1/responses", json!({"input": [user, {"type": "reasoning"}, other]})));
        assert_ne!(first, of("/v1/chat/completions", json!({"messages": [other]})));
    }

    #[test]
    fn users_and_recordings_tell_conversations_with_one_instruction_apart() {
        let hash = |user: &str, sound: &str| {
            let parts = json!([{"type": "text", "text": "Write this down"}, {"input_audio": {"data": sound}}]);
            of("/v1/chat/completions", json!({"user": user, "messages": [{"role": "user", "content": parts}]}))
        };
        assert_ne!(hash("a", "x"), hash("b", "x"));
        assert_ne!(hash("a", "x"), hash("a", "y"));
    }
}
