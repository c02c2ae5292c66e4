//! The text that replicas read and write: prompts into token ids, and the words of every answer.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::Tokenize;

/// With its leading space, each is a single token in common vocabularies.
const ANSWER: [&str; 24] = [
    " the", " river", " runs", " past", " an", " old", " town", " and", " people", " walk", " by", " water", " while",
    " light", " falls", " on", " green", " trees", " near", " a", " small", " stone", " house", " where",
];

/// The word splitter starts a new token after this many letters, so that no text is free.
const LONGEST_WORD: usize = 16;

/// The word splitter's ids lie in this range, and the two below it frame chat messages.
const WORD_IDS: std::ops::Range<u32> = 2..32_000;
const MESSAGE_START: u32 = 0;
const MESSAGE_END: u32 = 1;

/// Word number `index` of choice number `choice`, in any answer.
pub(super) fn answer_word(choice: usize, index: usize) -> &'static str {
    ANSWER[(choice + index) % ANSWER.len()]
}

/// The length of every tool call, with the token that ends it.
pub(super) const CALL_TOKENS: usize = 8;

/// Piece number `index` of a call's arguments, which are the answer's first words in an object.
pub(super) fn argument_piece(choice: usize, index: usize) -> &'static str {
    match index {
        0 => r#"{"text":""#,
        _ if index == CALL_TOKENS - 2 => r#""}"#,
        _ => answer_word(choice, index - 1),
    }
}

/// The model's tokenizer where there is one, and a word splitter elsewhere.
#[derive(Clone)]
pub(super) struct Vocabulary {
    tokenizer: Option<Arc<dyn Tokenize>>,
    answer_ids: [u32; ANSWER.len()],
}

#[derive(Deserialize)]
struct Message {
    role: String,
    #[serde(default)]
    content: Value,
}

impl Vocabulary {
    pub fn new(tokenizer: Option<Arc<dyn Tokenize>>) -> Self {
        let mut vocabulary = Self { tokenizer, answer_ids: [0; ANSWER.len()] };
        // The last id, because a tokenizer may put a start-of-text token first.
        vocabulary.answer_ids = ANSWER.map(|word| vocabulary.text(word).last().copied().unwrap_or_default());
        vocabulary
    }

    /// The id of [`answer_word`].
    pub fn answer_id(&self, choice: usize, index: usize) -> u32 {
        self.answer_ids[(choice + index) % ANSWER.len()]
    }

    pub fn text(&self, text: &str) -> Vec<u32> {
        self.tokenizer.as_ref().map_or_else(|| split(text).collect(), |tokenizer| tokenizer.text(text))
    }

    /// `messages` is the JSON of that field of `body`.
    pub fn chat(&self, body: &str, messages: &str) -> serde_json::Result<Vec<u32>> {
        if let Some(ids) = self.tokenizer.as_ref().and_then(|tokenizer| tokenizer.chat(body)) {
            return Ok(ids);
        }
        let mut ids = Vec::new();
        for Message { role, content } in serde_json::from_str::<Vec<Message>>(messages)? {
            let parts = content.as_array().into_iter().flatten().filter_map(|part| part["text"].as_str());
            ids.push(MESSAGE_START);
            ids.extend([role.as_str()].into_iter().chain(content.as_str()).chain(parts).flat_map(split));
            ids.push(MESSAGE_END);
        }
        ids.push(MESSAGE_START);
        ids.extend(split("assistant"));
        Ok(ids)
    }
}

/// One token for each run of ASCII letters and digits, and for each other visible character.
fn split(text: &str) -> impl Iterator<Item = u32> {
    let mut rest = text;
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let letters = rest.bytes().take(LONGEST_WORD).take_while(u8::is_ascii_alphanumeric).count();
        let (word, tail) = rest.split_at(letters.max(rest.chars().next()?.len_utf8()));
        rest = tail;
        Some(WORD_IDS.start + (fingerprint(word) % WORD_IDS.len() as u64) as u32)
    })
}

/// FNV-1a, which is the same in every process.
pub(super) fn fingerprint(text: &str) -> u64 {
    text.bytes().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_marks_and_other_scripts_are_tokens() {
        for (text, tokens) in [("", 0), (" \n", 0), ("Name three colours.", 4), ("né 河流", 4), (&"x".repeat(33), 3)]
        {
            assert_eq!(split(text).count(), tokens, "{text}");
        }
    }

    #[test]
    fn text_parts_read_like_plain_content() {
        let chat = |messages| Vocabulary::new(None).chat("", messages).unwrap();
        let parts = r#"[{"role":"user","content":[{"type":"text","text":"red"},{"type":"text","text":"fish"}]}]"#;
        assert_eq!(chat(parts), chat(r#"[{"role":"user","content":"red fish"}]"#));
    }
}
