//! The tokens that a request is billed for, however it ended.

use super::story::{Story, Work};
use crate::api::event::Usage;
use crate::vllm::TOKENS_PER_AUDIO_SECOND;

/// English speech has three or four.
const MAX_SPOKEN_TOKENS_PER_SECOND: u64 = 10;

#[derive(Clone, Copy, Default)]
pub struct Bill {
    pub usage: Usage,
    /// The counts are ours, not the engine's.
    pub is_estimated: bool,
}

impl Story {
    /// The prompt counts once, and the output of every replica.
    pub fn bill(&self) -> Bill {
        let mut bill = self.answered();
        if let Some(cached_tokens) = self.prefill_cached.filter(|_| self.work.is_some()) {
            bill.usage.cached_tokens = cached_tokens;
        }
        match self.recording_seconds {
            Some(seconds) if self.work.is_some() && bill.usage.audio_seconds.is_none() => {
                self.by_the_second(seconds, bill.usage.output_tokens)
            }
            _ => bill,
        }
    }

    /// A recording costs the same whether or not its answer gives its length. A file may hide some of that length
    /// from us, but not from the engine, whose tokens therefore set a least one.
    pub(super) fn by_the_second(&self, measured_seconds: u32, output_tokens: u64) -> Bill {
        let work = self.work.unwrap_or_default();
        let heard_tokens = work.counted.map(|usage| usage.input_tokens).or(work.input_tokens).unwrap_or(0);
        let least_seconds =
            u64::max(heard_tokens / TOKENS_PER_AUDIO_SECOND, output_tokens / MAX_SPOKEN_TOKENS_PER_SECOND);
        let seconds = measured_seconds.max(least_seconds.try_into().unwrap_or(u32::MAX));
        Bill { usage: Usage { audio_seconds: Some(seconds), ..Usage::default() }, is_estimated: true }
    }

    pub(super) fn answered(&self) -> Bill {
        let Some(work @ Work { counted, earlier_tokens, .. }) = self.work else { return Bill::default() };
        if let (Some(usage), 0) = (counted, earlier_tokens) {
            let input_tokens = usage.input_tokens * u64::from(self.prefills);
            return Bill { usage: Usage { input_tokens, ..usage }, is_estimated: false };
        }
        // An estimate may be above what the engine could have taken.
        let context = self.model.as_ref().and_then(|model| model.pool.max_model_len()).unwrap_or(u32::MAX);
        let input_tokens = work.input_tokens.unwrap_or(match counted {
            Some(usage) if !self.is_prompt_exact => usage.input_tokens.saturating_sub(earlier_tokens),
            _ => self.prompt_tokens.min(self.sequences.saturating_mul(context.into())),
        });
        let output_tokens = earlier_tokens + counted.map_or(work.seen_tokens, |usage| usage.output_tokens);
        // An engine always computes the last token.
        let cached = |share| ((input_tokens as f64 * share) as u64).min(input_tokens.saturating_sub(1));
        let guessed = work.cached_share.filter(|_| work.cached_tokens.is_none()).map(cached);
        let cached_tokens = work.cached_tokens.or(guessed);
        let is_counted = work.input_tokens.is_some() && work.is_seen_counted && earlier_tokens == 0;
        let usage = Usage { input_tokens, output_tokens, cached_tokens, audio_seconds: None };
        Bill { usage, is_estimated: !is_counted || guessed.is_some() }
    }
}
