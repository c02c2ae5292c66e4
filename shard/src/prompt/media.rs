//! Finds the images, sounds, videos and embeddings in the JSON text of a chat's messages.
//!
//! The search runs over bodies of many megabytes, so it is one pass that allocates nothing per
//! message and skips strings at the speed of `memchr`. The text is known to be valid JSON.

use std::ops::Range;

use crate::wire::json::{Json, marks};

/// The brackets around the fields of a message, `[{`, and of one of its parts, `[{"content":[{`.
const MESSAGE_DEPTH: usize = 2;
const PART_DEPTH: usize = 4;

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum MediaKind {
    /// A file or its address, whose size says little about its tokens.
    File,
    /// A tensor with one row for each token.
    Embeddings,
}

impl MediaKind {
    /// What a content part holds under this key.
    pub fn of_key(key: &str) -> Option<Self> {
        match key {
            // `source` is where the Messages API keeps an image.
            "image_url" | "audio_url" | "video_url" | "input_audio" | "image_pil" | "source" => Some(Self::File),
            // `data` is where a part of type `prompt_embeds` keeps its tensor.
            "image_embeds" | "audio_embeds" | "video_embeds" | "data" => Some(Self::Embeddings),
            _ => None,
        }
    }
}

/// Calls `found` with the place of each media value. Only the value is reported, never its whole
/// part, so text cannot hide from a quota beside an image.
pub fn find(messages: &str, mut found: impl FnMut(MediaKind, Range<usize>)) {
    let mut depth = 0;
    let mut after_mark = 0;
    let mut in_content = false;
    // The kind and the start of a media value whose end has not come yet.
    let mut open_value = None;
    for (position, mark) in marks(messages.as_bytes()) {
        let before = Json(messages[after_mark..position].trim_ascii());
        after_mark = position + 1;
        let ends_field_of_part = depth == PART_DEPTH && matches!(mark, b',' | b'}');
        if ends_field_of_part
            && let Some((kind, start)) = open_value.take()
            && !before.is_null()
        {
            found(kind, start..position);
        }
        match mark {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth -= 1,
            b':' if depth == MESSAGE_DEPTH => in_content = before.is("content"),
            b':' if depth == PART_DEPTH && in_content => {
                let kind = before.word().and_then(|key| MediaKind::of_key(&key));
                open_value = kind.map(|kind| (kind, after_mark));
            }
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn values(messages: &str) -> Vec<&str> {
        let mut values = Vec::new();
        find(messages, |_, place| values.push(messages[place].trim()));
        values
    }

    #[test]
    fn media_values_are_found_whatever_their_shape() {
        let messages = r#"[{"content": [{"image_url": {"url": "a,}\"", "detail": "low"} , "text": "b\\"},
            "plain", {"type": "prompt_embeds", "d\u0061ta": "c"}], "role": "user"}]"#;
        assert_eq!(values(messages), [r#"{"url": "a,}\"", "detail": "low"}"#, r#""c""#]);
    }

    #[test]
    fn only_content_parts_hold_media() {
        for messages in [
            r#"[{"content": "[{\"image_url\": 1}]", "image_url": "a"}]"#,
            r#"[{"content": [], "tool_calls": [{"image_url": "a"}]}]"#,
            r#"[{"content": [{"text": "image_url", "extra": {"image_url": "a"}}]}]"#,
            r#"[{"content": [{"text": "a", "image_url": null }]}]"#,
            r#""image_url""#,
        ] {
            assert_eq!(values(messages), [""; 0], "{messages}");
        }
    }
}
