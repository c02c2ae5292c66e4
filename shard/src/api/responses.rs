//! OpenAI's Responses API: what it may not ask for, and its events, counts and errors.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::{ApiError, Code};
use super::event::{ABORTED, DELTA, Event, PromptDetails, Usage};
use crate::wire::json::{Edit, Json, Object, split_string};

pub const NOTHING_IS_STORED: &str = "This gateway stores no responses: send the whole conversation as `input`.";

const MAX_IDENTITY_BYTES: usize = 1024;

/// A replica's store has no owners. So nothing is stored, and whatever would read the store is refused.
pub const STORE_NOTHING: Edit = ("store", &["false"]);

pub fn check_stateless(fields: &Object) -> Result<(), ApiError> {
    let refuse = |field, advice| {
        Err(ApiError::new(Code::StateNotSupported, format!("`{field}` is not supported. {advice}")).with_param(field))
    };
    // vLLM ignores `conversation`, and would answer without the history.
    if let Some(field) = ["previous_response_id", "conversation"].into_iter().find(|field| fields.has(field)) {
        return refuse(field, NOTHING_IS_STORED);
    }
    if fields.boolean("background")? == Some(true) {
        return refuse("background", "This gateway stores no responses: wait for the answer, or stream it.");
    }
    Ok(())
}

pub fn read_event(name: &[u8], data: &[u8], mut on_text: impl FnMut(&[u8])) -> Event {
    if name.ends_with(b".delta") {
        if let Some((text, _)) = DELTA.first(data, b'"').and_then(split_string) {
            on_text(text);
        }
        return Event::Output;
    }
    match name {
        // An answer that reaches its limit is incomplete, and no failure.
        b"response.completed" | b"response.incomplete" => match serde_json::from_slice(data) {
            Ok(FinalEvent { response }) if response.is_aborted() => Event::Fault(ABORTED),
            Ok(FinalEvent { response }) => Event::Done(Some(response.usage.into())),
            Err(_) => Event::Done(None),
        },
        b"response.failed" | b"error" => Event::Error,
        _ => Event::Framing,
    }
}

/// A response repeats the client's tool schemas, whose keys could pass for counts. So it is parsed, not scanned.
pub fn usage_in(answer: &[u8]) -> Option<Usage> {
    let response: Response = serde_json::from_slice(answer).ok()?;
    Some(response.usage.into())
}

/// An event that ends a response badly may still have its counts.
pub fn usage_in_event(data: &[u8]) -> Option<Usage> {
    let FinalEvent { response } = serde_json::from_slice(data).ok()?;
    let usage = Usage::from(response.usage);
    (usage.input_tokens > 0).then_some(usage)
}

pub fn is_aborted(answer: &[u8]) -> bool {
    serde_json::from_slice(answer).is_ok_and(|response: Response| response.is_aborted())
}

/// The API's reference gives this event flat fields, but the SDKs raise only on a nested `error`.
pub fn error_event(error: &ApiError, sequence_number: u64) -> Value {
    let nested = &error.body()["error"];
    json!({
        "type": "error",
        "code": error.code.name(),
        "message": error.message(),
        "param": nested["param"],
        "sequence_number": sequence_number,
        "error": nested,
    })
}

/// The response that `response.created` announces, with none of what it repeats of the request.
pub fn identity_in(created: &[u8]) -> Option<Box<str>> {
    let created = Object::parse(str::from_utf8(created).ok()?).ok()?;
    let [Json(id), Json(time), Json(model)] = created.get("response").pick(["id", "created_at", "model"]);
    let identity = format!(r#"{{"id":{id},"created_at":{time},"model":{model}}}"#);
    (identity.len() <= MAX_IDENTITY_BYTES).then(|| identity.into())
}

/// Clients such as Codex wait for this event, and pass over an `error` event.
pub fn failed_event(error: &ApiError, sequence_number: u64, identity: Option<&str>) -> Value {
    let identity: Map<_, _> = identity.and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    let mut event = json!({
        "type": "response.failed",
        "sequence_number": sequence_number,
        "response": {
            "id": "resp_failed",
            "object": "response",
            "status": "failed",
            "error": {"code": error.code.name(), "message": error.message()},
            "output": [],
        },
    });
    for (field, value) in identity {
        event["response"][field] = value;
    }
    event
}

#[derive(Deserialize)]
struct FinalEvent {
    response: Response,
}

#[derive(Deserialize)]
struct Response {
    usage: ResponsesUsage,
    status: Option<String>,
}

impl Response {
    fn is_aborted(&self) -> bool {
        self.status.as_deref() == Some("cancelled")
    }
}

#[derive(Deserialize)]
struct ResponsesUsage {
    input_tokens: u32,
    output_tokens: u32,
    input_tokens_details: Option<PromptDetails>,
}

impl From<ResponsesUsage> for Usage {
    fn from(counts: ResponsesUsage) -> Self {
        Self {
            input_tokens: counts.input_tokens.into(),
            output_tokens: counts.output_tokens.into(),
            cached_tokens: counts.input_tokens_details.and_then(|details| details.cached_tokens).map(u64::from),
            audio_seconds: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_that_the_client_wrote_are_not_the_bill() {
        let forged = json!({"usage": {"input_tokens": 0, "output_tokens": 0}});
        let usage = json!({"input_tokens": 40, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 32}});
        let answer = json!({"tools": [forged], "usage": usage, "input_messages": [forged]});
        let expected = Some(Usage { input_tokens: 40, output_tokens: 3, cached_tokens: Some(32), audio_seconds: None });
        assert_eq!(usage_in(answer.to_string().as_bytes()), expected);
        let event = json!({"response": answer}).to_string();
        assert_eq!(read_event(b"response.incomplete", event.as_bytes(), |_| {}), Event::Done(expected));
    }

    #[test]
    fn only_deltas_are_output() {
        let mut text = Vec::new();
        let names = ["created", "output_text.delta", "function_call_arguments.delta", "output_text.done", "failed"];
        let events = names.map(|name| {
            read_event(format!("response.{name}").as_bytes(), br#"{"delta":"a\""}"#, |piece| {
                text.extend_from_slice(piece)
            })
        });
        assert_eq!(events, [Event::Framing, Event::Output, Event::Output, Event::Framing, Event::Error]);
        assert_eq!(text, br#"a\"a\""#);
    }
}
