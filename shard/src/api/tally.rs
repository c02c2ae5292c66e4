//! Our own count of a stream's output, for when it ends before the engine gives its count.

use crate::wire::json::Json;

/// What an estimate takes a token to be.
pub const BYTES_PER_TOKEN: usize = 4;
/// Only so much of the text is kept, and the rest is taken to be like it. That bounds both a stream's
/// memory and the time for which counting stalls its shard.
const SAMPLE_BYTES: usize = 2048;

#[derive(Default)]
pub struct OutputTally {
    /// The start of the text, still escaped as JSON.
    sample: Vec<u8>,
    text_bytes: usize,
    /// The events that held output.
    pub events: u64,
}

impl OutputTally {
    pub fn add_text(&mut self, escaped: &[u8]) {
        self.text_bytes += escaped.len();
        if self.sample.len() + escaped.len() <= SAMPLE_BYTES {
            self.sample.extend_from_slice(escaped);
        }
    }

    /// An event holds at least one token, and may hold several. `count` tokenizes a text, if it can.
    pub fn tokens(&self, count: impl FnOnce(&str) -> Option<usize>) -> u64 {
        let quoted = format!("\"{}\"", String::from_utf8_lossy(&self.sample));
        let sample_tokens = Json(&quoted).string().and_then(|text| count(&text));
        let text_tokens = match sample_tokens {
            Some(tokens) if !self.sample.is_empty() => tokens * self.text_bytes / self.sample.len(),
            _ => self.text_bytes.div_ceil(BYTES_PER_TOKEN),
        };
        self.events.max(text_tokens as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_long_answer_is_counted_from_its_start() {
        let mut tally = OutputTally { events: 1_000, ..OutputTally::default() };
        for _ in 0..1_000 {
            tally.add_text(br"one\ntwo three ");
        }
        assert_eq!(tally.tokens(|text| Some(text.split_whitespace().count())), 3_000);
        assert_eq!((tally.tokens(|_| None), tally.tokens(|_| Some(1))), (3_750, 1_000));
    }
}
