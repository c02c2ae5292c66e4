//! What requests with latency targets have asked of a pool, admitted or not.

use std::sync::atomic::{AtomicI32, AtomicU64, Ordering::Relaxed};

use crate::estimate::Estimate;
use crate::ledger::{LONG_PREFILL_TOKENS, Load};
use crate::request::Request;

const RATIO_GAIN: f64 = 1.0 / 128.0;

pub(crate) struct Offers {
    requests: AtomicU64,
    /// Of each prompt, up to [`LONG_PREFILL_TOKENS`]. One long prompt is a passing stall, however long it is.
    prompt_tokens: AtomicU64,
    /// The tokens that have lately been prefilled for each one that is counted so.
    prefill_ratio: Estimate,
    step_weight: AtomicU64,
    /// In the present period, and in the last one. `i32::MAX` stands for none.
    lowest_priority: AtomicI32,
    last_lowest_priority: AtomicI32,
}

/// Running totals, which may wrap.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
pub(crate) struct Offered {
    pub requests: u64,
    /// As in [`Offers::prompt_tokens`].
    pub prompt_tokens: u64,
    /// Each request's [weight](Load::weight), times the steps that it will take part in.
    pub step_weight: u64,
}

impl Offered {
    pub fn since(self, earlier: Self) -> Self {
        Self {
            requests: self.requests.wrapping_sub(earlier.requests),
            prompt_tokens: self.prompt_tokens.wrapping_sub(earlier.prompt_tokens),
            step_weight: self.step_weight.wrapping_sub(earlier.step_weight),
        }
    }

    pub fn plus(self, more: Self) -> Self {
        Self {
            requests: self.requests.wrapping_add(more.requests),
            prompt_tokens: self.prompt_tokens.wrapping_add(more.prompt_tokens),
            step_weight: self.step_weight.wrapping_add(more.step_weight),
        }
    }
}

impl Default for Offers {
    fn default() -> Self {
        Self {
            requests: 0.into(),
            prompt_tokens: 0.into(),
            prefill_ratio: Estimate::new(0.5),
            step_weight: 0.into(),
            lowest_priority: i32::MAX.into(),
            last_lowest_priority: i32::MAX.into(),
        }
    }
}

impl Offers {
    pub fn note(&self, request: &Request, output_tokens: u32) {
        let prompt_tokens = request.demand.prompt_tokens();
        let sequences = request.demand.sequences();
        let kv_tokens = prompt_tokens.saturating_add(sequences.saturating_mul(output_tokens.into()));
        let weight = Load { sequences, kv_tokens, ..Load::default() }.weight();
        let step_weight = (weight * f64::from(output_tokens)).min(u32::MAX.into());
        self.requests.fetch_add(1, Relaxed);
        self.prompt_tokens.fetch_add(prompt_tokens.min(LONG_PREFILL_TOKENS), Relaxed);
        self.step_weight.fetch_add(step_weight as u64, Relaxed);
        self.lowest_priority.fetch_min(request.tier.priority, Relaxed);
    }

    pub fn note_prefill(&self, prefill_tokens: u64, prompt_tokens: u64) {
        let counted = prompt_tokens.clamp(1, LONG_PREFILL_TOKENS);
        self.prefill_ratio.approach(prefill_tokens as f64 / counted as f64, RATIO_GAIN);
    }

    pub fn totals(&self) -> Offered {
        Offered {
            requests: self.requests.load(Relaxed),
            prompt_tokens: self.prompt_tokens.load(Relaxed),
            step_weight: self.step_weight.load(Relaxed),
        }
    }

    pub fn prefill_tokens(&self, offered: Offered) -> f64 {
        offered.prompt_tokens as f64 * self.prefill_ratio.get()
    }

    pub fn end_period(&self) {
        self.last_lowest_priority.store(self.lowest_priority.swap(i32::MAX, Relaxed), Relaxed);
    }

    /// Among this gateway's requests in the last period.
    pub fn lowest_priority(&self) -> Option<i32> {
        let lowest = self.last_lowest_priority.load(Relaxed);
        (lowest != i32::MAX).then_some(lowest)
    }
}
