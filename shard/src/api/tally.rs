//! Our own count of a stream's output, for when it ends before the engine gives its count.

use std::sync::Arc;

use crate::json::Reader;
use crate::prompt::{BYTES_PER_TOKEN, Tokenizer};

/// Text is counted and dropped in batches of this size, which bounds a stream's memory.
const BATCH_BYTES: usize = 2048;
/// A single piece larger than this would take too long to tokenize on a shard.
const MAX_TOKENIZED_BYTES: usize = 16 * 1024;

#[derive(Default)]
pub struct Tally {
    tokenizer: Option<Arc<Tokenizer>>,
    /// Uncounted text, still escaped as JSON.
    text: Vec<u8>,
    text_tokens: u64,
    events: u64,
}

impl Tally {
    pub fn new(tokenizer: Option<Arc<Tokenizer>>) -> Self {
        Self { tokenizer, ..Self::default() }
    }

    pub fn add_text(&mut self, escaped: &[u8]) {
        if self.text.len() + escaped.len() > BATCH_BYTES {
            self.text_tokens += self.count(&self.text);
            self.text.clear();
        }
        match escaped.len() {
            ..=BATCH_BYTES => self.text.extend_from_slice(escaped),
            _ => self.text_tokens += self.count(escaped),
        }
    }

    pub fn add_event(&mut self) {
        self.events += 1;
    }

    pub fn events(&self) -> u64 {
        self.events
    }

    /// An event holds at least one token, and may hold several.
    pub fn tokens(&self) -> u64 {
        self.events.max(self.text_tokens + self.count(&self.text))
    }

    fn count(&self, escaped: &[u8]) -> u64 {
        let exact = self.tokenizer.as_ref().filter(|_| escaped.len() <= MAX_TOKENIZED_BYTES).and_then(|tokenizer| {
            let quoted = ["\"", str::from_utf8(escaped).ok()?, "\""].concat();
            Reader::whole(&quoted, Reader::string).map(|text| tokenizer.encode(&text).len())
        });
        exact.unwrap_or(escaped.len().div_ceil(BYTES_PER_TOKEN)) as u64
    }
}
