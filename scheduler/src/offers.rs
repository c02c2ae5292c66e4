//! What requests with latency targets have asked of a pool since its review last looked, admitted or not.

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
    lowest_priority: AtomicI32,
}

#[derive(Clone, Copy)]
pub(crate) struct Offered {
    pub requests: u64,
    pub prefill_tokens: f64,
    /// Each request's [weight](Load::weight), times the steps that it will take part in.
    pub step_weight: f64,
    pub lowest_priority: i32,
}

impl Default for Offers {
    fn default() -> Self {
        Self {
            requests: 0.into(),
            prompt_tokens: 0.into(),
            prefill_ratio: Estimate::new(0.5),
            step_weight: 0.into(),
            lowest_priority: i32::MAX.into(),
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

    pub fn take(&self) -> Offered {
        Offered {
            requests: self.requests.swap(0, Relaxed),
            prefill_tokens: self.prompt_tokens.swap(0, Relaxed) as f64 * self.prefill_ratio.get(),
            step_weight: self.step_weight.swap(0, Relaxed) as f64,
            lowest_priority: self.lowest_priority.swap(i32::MAX, Relaxed),
        }
    }
}
