//! OpenAI's `service_tier`, by which a request asks to be background work, and its answer says that it was.

use memchr::memmem;

use super::call::{Call, Change};
use super::route::Form;

/// The name of the lowest tier, here as at OpenAI.
pub const FLEX: &str = "flex";
const FIELD: &str = "service_tier";
/// vLLM writes this in every whole answer to a chat or a completion.
const UNSET: &[u8] = br#""service_tier":null"#;
const SET: &[u8] = br#""service_tier":"flex""#;

/// Any other value leaves the request in its key's tier.
pub fn asks_for_flex(call: &Call) -> bool {
    call.fields().get(FIELD).is(FLEX)
}

/// The Responses API repeats what it was asked for, so it must be asked for what the request gets.
pub fn correction(call: &Call, is_flex: bool) -> Option<Change> {
    if call.route.form != Some(Form::Responses) {
        return None;
    }
    let asked = call.fields().get(FIELD);
    if is_flex {
        return Some(Change::set(FIELD, r#""flex""#));
    }
    let asks_for_more = asked.is("priority") || asked.is("scale");
    asks_for_more.then(|| Change::set(FIELD, r#""default""#))
}

/// Whether the engine leaves it to us to name the tier in an answer.
pub fn needs_mark(call: &Call) -> bool {
    matches!(call.route.form, Some(Form::Chat | Form::Completion))
}

/// Names `flex` in a whole answer, or in the first of a stream's events.
pub fn mark(answer: &[u8]) -> Vec<u8> {
    if let Some(start) = memmem::find(answer, UNSET) {
        return [&answer[..start], SET, &answer[start + UNSET.len()..]].concat();
    }
    match memmem::find(answer, b"{\"") {
        Some(brace) => [&answer[..=brace], SET, b",", &answer[brace + 1..]].concat(),
        None => answer.to_vec(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn marked(answer: &str) -> String {
        String::from_utf8(mark(answer.as_bytes())).unwrap()
    }

    #[test]
    fn an_answer_names_the_tier_once_and_keeps_its_text() {
        let whole = r#"{"text":"\"service_tier\":null","service_tier":null}"#;
        assert_eq!(marked(whole), r#"{"text":"\"service_tier\":null","service_tier":"flex"}"#);
        let events = "data: {\"id\":1}\n\ndata: {\"id\":1}\n\n";
        assert_eq!(marked(events), "data: {\"service_tier\":\"flex\",\"id\":1}\n\ndata: {\"id\":1}\n\n");
        assert_eq!(marked("{}"), "{}");
    }
}
