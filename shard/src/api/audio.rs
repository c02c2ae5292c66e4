//! Transcription and translation: their multipart requests, and their counts.

use bytes::Bytes;
use serde_json::{Map, Value};

use super::error::{ApiError, Code};
use super::event::Usage;
use crate::wire::http::multipart::{self, FormPart};
use crate::wire::json::{Json, Object};

/// All the fields but the recording, together.
const MAX_TEXT_BYTES: usize = 64 << 10;

/// The parts of a body, and its text fields as a JSON object, which is read like any other request.
pub fn read(content_type: &[u8], body: &Bytes) -> Result<(Vec<FormPart>, Bytes), ApiError> {
    let invalid = |cause: &dyn std::fmt::Display| {
        ApiError::new(Code::InvalidField, format!("The body is not a valid multipart form: {cause}."))
    };
    let parts = multipart::parse(content_type, body).map_err(|cause| invalid(&cause))?;
    // The engine takes an empty field for an absent one.
    let texts = || parts.iter().filter(|part| part.file_name.is_none() && !part.value.is_empty());
    if texts().map(|part| part.value.len()).sum::<usize>() > MAX_TEXT_BYTES {
        return Err(invalid(&"its fields other than files are over 64 KiB long"));
    }
    let mut fields = Map::new();
    for part in texts() {
        fields.insert(part.name.clone(), String::from_utf8_lossy(&part.value).into());
    }
    Ok((parts, Value::Object(fields).to_string().into()))
}

/// A transcription reports whole seconds, a `verbose_json` answer its duration, and a plain translation nothing.
pub fn usage_in(answer: &[u8]) -> Option<Usage> {
    let answer = Object::parse(str::from_utf8(answer).ok()?).ok()?;
    let Json(seconds) = answer.get("usage").at("seconds").or(answer.get("duration"));
    let seconds: f64 = seconds.trim_matches('"').parse().ok()?;
    Some(Usage { audio_seconds: Some(seconds.ceil() as u32), ..Usage::default() })
}
