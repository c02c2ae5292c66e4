//! Anthropic's Messages API: its events, counts and errors.

use serde::Deserialize;
use serde_json::{Value, json};

use super::error::{ApiError, error_type_of};
use super::event::{ABORTED, DELTA, Event, Usage};
use super::scan;
use crate::wire::json::{Json, Object};

pub fn read_event(name: &[u8], data: &[u8], mut on_text: impl FnMut(&[u8])) -> Event {
    match name {
        b"content_block_delta" => {
            let delta = DELTA.first(data, b'{').unwrap_or_default();
            scan::strings_in(delta, |key, text| {
                if matches!(key, b"text" | b"thinking" | b"partial_json") {
                    on_text(text);
                }
            });
            Event::Output
        }
        b"message_delta" => {
            let lacks_stop_reason = object_in(data).is_some_and(|event| event.get("delta").at("stop_reason").is_null());
            if lacks_stop_reason {
                return Event::Fault(ABORTED);
            }
            usage_in(data).map_or(Event::Framing, Event::Usage)
        }
        b"message_start" => Event::Opening,
        b"message_stop" => Event::Done(None),
        b"error" => Event::Error,
        _ => Event::Framing,
    }
}

/// vLLM gives an abort no name on this API: the answer only lacks a reason for its end.
pub fn is_aborted(answer: &[u8]) -> bool {
    object_in(answer).is_some_and(|answer| !answer.has("stop_reason"))
}

fn object_in(json: &[u8]) -> Option<Object<'_>> {
    Object::parse(str::from_utf8(json).ok()?).ok()
}

/// The prompt's counts, which a stream's first event gives.
pub fn usage_at_start(start: &[u8]) -> Option<Usage> {
    let Json(message) = object_in(start)?.get("message");
    usage_in(message.as_bytes()).filter(|usage| usage.input_tokens > 0)
}

/// This API's `input_tokens` leaves out what was read from the cache or written to it. Ours is the whole prompt.
pub fn usage_in(json: &[u8]) -> Option<Usage> {
    #[derive(Deserialize)]
    struct WithUsage {
        usage: MessagesUsage,
    }
    #[derive(Deserialize)]
    struct MessagesUsage {
        input_tokens: u32,
        output_tokens: u32,
        cache_read_input_tokens: Option<u32>,
        cache_creation_input_tokens: Option<u32>,
    }
    let WithUsage { usage } = serde_json::from_slice(json).ok()?;
    let read_from_cache = u64::from(usage.cache_read_input_tokens.unwrap_or(0));
    let written_to_cache = u64::from(usage.cache_creation_input_tokens.unwrap_or(0));
    Some(Usage {
        input_tokens: u64::from(usage.input_tokens) + read_from_cache + written_to_cache,
        output_tokens: usage.output_tokens.into(),
        cached_tokens: usage.cache_read_input_tokens.map(u64::from),
        audio_seconds: None,
    })
}

/// Serves for a reply and for an event. `code` is our addition.
pub fn error_body(error: &ApiError) -> Value {
    let general_status = error.status / 100 * 100;
    let kind = error_type_of(error.status).or(error_type_of(general_status));
    json!({"type": "error", "error": {"type": kind, "message": error.message(), "code": error.code.name()}})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::error::{Code, status_of};

    #[test]
    fn the_prompt_is_the_sum_of_its_three_parts() {
        let cached = br#"{"usage":{"input_tokens":28,"output_tokens":3,"cache_creation_input_tokens":64,"cache_read_input_tokens":32}}"#;
        assert_eq!(
            usage_in(cached),
            Some(Usage { input_tokens: 124, output_tokens: 3, cached_tokens: Some(32), audio_seconds: None })
        );
        let plain = br#"{"usage":{"input_tokens":28,"output_tokens":3}}"#;
        assert_eq!(usage_in(plain), Some(Usage { input_tokens: 28, output_tokens: 3, ..Usage::default() }));
    }

    #[test]
    fn a_signature_is_not_generated_text() {
        let mut text = Vec::new();
        for field in ["thinking", "signature", "text", "partial_json"] {
            let data = json!({"delta": {"type": "some_delta", field: field}}).to_string();
            assert_eq!(
                read_event(b"content_block_delta", data.as_bytes(), |piece| text.extend_from_slice(piece)),
                Event::Output
            );
        }
        assert_eq!(text, b"thinkingtextpartial_json");
    }

    #[test]
    fn every_error_has_one_of_the_apis_types() {
        for &code in Code::ALL {
            let error = ApiError::new(code, "why");
            let status = error_body(&error)["error"]["type"].as_str().and_then(status_of);
            assert_eq!(status.map(|status| status / 100), Some(error.status / 100), "{code:?}");
        }
    }
}
