//! The tokens that a request is billed for, however it ended.

use super::story::{Prefill, Story, WorkDone};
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
        let Some(work) = &self.work else { return Bill::default() };
        let mut bill = match work.counted {
            Some(usage) if !work.is_resumed() => self.counted_bill(usage),
            _ => self.pieced_bill(work),
        };
        if let Prefill::Remote { cached_tokens } = self.prefill {
            bill.usage.cached_tokens = cached_tokens;
        }
        match self.recording_seconds {
            Some(seconds) if bill.usage.audio_seconds.is_none() => {
                by_the_second(work, seconds, bill.usage.output_tokens)
            }
            _ => bill,
        }
    }

    /// One replica gave the whole answer, and its counts.
    fn counted_bill(&self, usage: Usage) -> Bill {
        let input_tokens = usage.input_tokens * u64::from(self.prefills);
        Bill { usage: Usage { input_tokens, ..usage }, is_estimated: false }
    }

    /// The answer ended without its counts, or came from several replicas.
    fn pieced_bill(&self, work: &WorkDone) -> Bill {
        let input_tokens = self.input_tokens(work);
        let last_output = work.counted.map_or(work.seen_tokens, |usage| usage.output_tokens);
        let output_tokens = work.earlier_tokens + last_output;
        let mut cached_tokens = work.cached_tokens;
        let mut is_counted = work.input_tokens.is_some() && work.is_seen_counted && !work.is_resumed();
        if cached_tokens.is_none()
            && let Some(share) = work.cached_share
        {
            // An engine always computes the last token.
            let most = input_tokens.saturating_sub(1);
            cached_tokens = Some(most.min((input_tokens as f64 * share) as u64));
            is_counted = false;
        }
        let usage = Usage { input_tokens, output_tokens, cached_tokens, audio_seconds: None };
        Bill { usage, is_estimated: !is_counted }
    }

    fn input_tokens(&self, work: &WorkDone) -> u64 {
        if let Some(tokens) = work.input_tokens {
            return tokens;
        }
        if self.fallback.is_some()
            && let Some(usage) = work.counted
        {
            // The last replica got the earlier output as part of its prompt.
            return usage.input_tokens.saturating_sub(work.earlier_tokens);
        }
        // An estimate may be above what the engine could have taken.
        let context = self.model.as_ref().and_then(|model| model.pool.max_model_len()).unwrap_or(u32::MAX);
        self.prompt_tokens.min(self.sequences.saturating_mul(context.into()))
    }
}

/// A recording costs the same whether or not its answer gives its length. A file may hide some of that length
/// from us, but not from the engine, whose tokens therefore set a least one.
fn by_the_second(work: &WorkDone, measured_seconds: u32, output_tokens: u64) -> Bill {
    let heard_tokens = work.counted.map(|usage| usage.input_tokens).or(work.input_tokens).unwrap_or(0);
    let heard_seconds = heard_tokens / TOKENS_PER_AUDIO_SECOND;
    let spoken_seconds = output_tokens / MAX_SPOKEN_TOKENS_PER_SECOND;
    let least_seconds = heard_seconds.max(spoken_seconds).try_into().unwrap_or(u32::MAX);
    let usage = Usage { audio_seconds: Some(measured_seconds.max(least_seconds)), ..Usage::default() };
    Bill { usage, is_estimated: true }
}
