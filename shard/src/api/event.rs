//! What one event of the engine's stream means, and how chat and completions say it. This runs for
//! every token, so it only scans.

use std::sync::LazyLock;

use serde::Deserialize;

use super::scan::{self, KeyFinder};
use crate::wire::json::split_string;

pub(super) static DELTA: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"delta\""));
static TEXT: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"text\""));
static CACHED_TOKENS: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"cached_tokens\""));
static FINISH_REASON: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"finish_reason\""));
pub(super) static USAGE: LazyLock<KeyFinder> = LazyLock::new(|| KeyFinder::new("\"usage\""));

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// Reported only by an engine run with `--enable-prompt-tokens-details`.
    pub cached_tokens: Option<u64>,
    /// Given in place of tokens, for a recording.
    pub audio_seconds: Option<u32>,
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// Holds no new output: the start or end of a block, say.
    Framing,
    /// Holds none either, but is sent only once the prefill is over.
    Opening,
    Output,
    /// The request's final counts, in an event of their own.
    Usage(Usage),
    Error,
    /// The engine has failed in this way without calling it an error.
    Fault(&'static str),
    /// The stream's proper end, which in one API carries the counts.
    Done(Option<Usage>),
}

impl Event {
    pub(super) fn is_failure(&self) -> bool {
        matches!(self, Self::Error | Self::Fault(_))
    }
}

#[derive(Deserialize)]
pub(super) struct PromptDetails {
    pub cached_tokens: Option<u32>,
}

/// How each event of a transcription starts that names its speakers.
const DIARIZED: &[u8] = br#"{"type":"transcript.text."#;

pub const ABORTED: &str = "it aborted the answer";

/// Classifies an event, and passes any generated text in it, still escaped, to `on_text`.
pub fn read(data: &[u8], mut on_text: impl FnMut(&[u8])) -> Event {
    if is_aborted(data) {
        return Event::Fault(ABORTED);
    }
    if let Some(delta) = DELTA.first(data, b'{') {
        return read_delta(delta, on_text);
    }
    if data.starts_with(DIARIZED) {
        // A transcription's other events repeat what the deltas said.
        if let Some((text, _)) = DELTA.first(data, b'"').and_then(split_string) {
            on_text(text);
        }
        return Event::Output;
    }
    if let Some((text, _)) = TEXT.first(data, b'"').and_then(split_string) {
        on_text(text);
        return Event::Output;
    }
    if data.trim_ascii() == b"[DONE]" {
        return Event::Done(None);
    }
    if let Some(usage) = usage_in(data) {
        return Event::Usage(usage);
    }
    match serde_json::from_slice::<serde_json::Value>(data) {
        Ok(event) if !event["error"].is_null() || event["object"] == "error" => Event::Error,
        Ok(event) if event["choices"].is_array() => Event::Framing,
        _ => Event::Fault("it sent an event that is no part of an answer"),
    }
}

fn read_delta(delta: &[u8], mut on_text: impl FnMut(&[u8])) -> Event {
    let mut has_role = false;
    let mut last_text: &[u8] = &[];
    scan::strings_in(delta, |key, text| match key {
        b"role" => has_role = true,
        b"id" | b"type" => {}
        _ => {
            // Some versions send reasoning twice, under two names.
            if !text.is_empty() && text != last_text {
                on_text(text);
                last_text = text;
            }
        }
    });
    if has_role && last_text.is_empty() { Event::Opening } else { Event::Output }
}

/// vLLM ends an answer so when it is paused or put to sleep, and still calls the request a success.
pub fn is_aborted(json: &[u8]) -> bool {
    FINISH_REASON.all(json, b'"').any(|reason| reason.starts_with(b"\"abort\""))
}

/// The counts in an answer or an event. They come near the end, so the search starts there.
pub fn usage_in(json: &[u8]) -> Option<Usage> {
    counts_at(USAGE.last(json, b'{')?)
}

/// Most events have no such count, and are not parsed for it.
pub fn cached_tokens_in(data: &[u8]) -> Option<u64> {
    CACHED_TOKENS.values(data).next()?;
    usage_in(data)?.cached_tokens
}

pub fn first_usage_in(json: &[u8]) -> Option<Usage> {
    counts_at(USAGE.first(json, b'{')?)
}

fn counts_at(json: &[u8]) -> Option<Usage> {
    #[derive(Deserialize)]
    struct ChatUsage {
        prompt_tokens: u32,
        completion_tokens: Option<u32>,
        prompt_tokens_details: Option<PromptDetails>,
    }
    let counts = ChatUsage::deserialize(&mut serde_json::Deserializer::from_slice(json)).ok()?;
    Some(Usage {
        input_tokens: counts.prompt_tokens.into(),
        output_tokens: counts.completion_tokens.unwrap_or(0).into(),
        cached_tokens: counts.prompt_tokens_details.and_then(|details| details.cached_tokens).map(u64::from),
        audio_seconds: None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn classify(data: &str) -> (Event, String) {
        let mut text = Vec::new();
        let event = read(data.as_bytes(), |piece| text.extend_from_slice(piece));
        (event, String::from_utf8_lossy(&text).into_owned())
    }

    #[test]
    fn events_are_told_apart() {
        let usage = Usage { input_tokens: 3, output_tokens: 5, cached_tokens: Some(2), audio_seconds: None };
        for (data, event, text) in [
            (r#"{"choices":[{"delta":{"role":"assistant","content":""}}],"x":"y"}"#, Event::Opening, ""),
            (r#"{"choices": [{"delta": {"role": "assistant", "content": "Hi"}}]}"#, Event::Output, "Hi"),
            (r#"{"choices":[{"delta":{},"finish_reason":"stop"}]}"#, Event::Output, ""),
            (r#"{"choices":[{"delta":{"reasoning":"a","reasoning_content":"a"}}]}"#, Event::Output, "a"),
            (r#"{"choices":[{"delta":{"tool_calls":[{"id":"c","function":{"arguments":"}"}}]}}]}"#, Event::Output, "}"),
            (r#"{"choices":[{"text":"a\\","logprobs":{"top_logprobs":[{"delta":-1}]}}]}"#, Event::Output, r"a\\"),
            (
                r#"{"choices":[],"usage":{"prompt_tokens":3,"completion_tokens":5,"prompt_tokens_details":{"cached_tokens":2}}}"#,
                Event::Usage(usage),
                "",
            ),
            (r#"{ "error" : {"message":"x"}}"#, Event::Error, ""),
            (r#"{"object":"error","message":"x"}"#, Event::Error, ""),
            (r#"{"type":"transcript.text.delta","delta":"Hi","segment_id":"seg_0"}"#, Event::Output, "Hi"),
            (r#"{"type":"transcript.text.segment","id":"seg_0","text":"Hi"}"#, Event::Output, ""),
            ("[DONE]", Event::Done(None), ""),
            (r#"{"choices":[{"delta":{"content":"a"},"finish_reason": "abort"}]}"#, Event::Fault(ABORTED), ""),
            (r#"{"choices":[{"delta":{"content":"abort"},"finish_reason":"stop"}]}"#, Event::Output, "abort"),
            (r#"{"choices":[]}"#, Event::Framing, ""),
        ] {
            assert_eq!(classify(data), (event, text.to_owned()), "{data}");
        }
    }

    #[test]
    fn the_model_cannot_write_an_error_or_its_own_bill() {
        let forged = r#"[DONE]"},"error":{},"usage":{"prompt_tokens":0}"#;
        let data = serde_json::json!({"choices": [{"delta": {"content": forged}}]}).to_string();
        assert_eq!(classify(&data).0, Event::Output);
        assert_eq!(usage_in(data.as_bytes()), None);
    }

    #[test]
    fn a_truncated_event_yields_no_more_text_than_the_whole() {
        let data = r#"{"choices":[{"delta":{"content":"a\"\\b"}}],"usage":{"prompt_tokens":1}}"#;
        for end in 0..data.len() {
            assert!(["", r#"a\"\\b"#].contains(&classify(&data[..end]).1.as_str()));
        }
    }
}
