//! The counts of a pool to which every request adds.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::estimate::Estimate;
use crate::ledger::Load;
use crate::offers::Offers;

const HIT_SHARE_GAIN: f64 = 1.0 / 256.0;

#[derive(Default)]
pub(crate) struct Traffic {
    attempts: AtomicU64,
    offered_work: AtomicU64,
    pub offers: Offers,
    granted_work: AtomicU64,
    /// The share of a prompt that is usually found in a cache.
    pub hit_share: Estimate,
    predicted_tokens: AtomicU64,
    actual_tokens: AtomicU64,
    mispredicted_tokens: AtomicU64,
    hides_cache_hits: AtomicBool,
}

/// Totals over the requests for which the engine reported `cached_tokens`.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct CacheAccuracy {
    pub predicted_tokens: u64,
    pub actual_tokens: u64,
    /// The sum of each request's difference, in either direction.
    pub mispredicted_tokens: u64,
}

impl Traffic {
    pub fn offered_work(&self) -> u64 {
        self.offered_work.load(Relaxed)
    }

    pub fn note_offered(&self, work: u64) {
        self.offered_work.fetch_add(work, Relaxed);
    }

    pub fn granted_work(&self) -> u64 {
        self.granted_work.load(Relaxed)
    }

    pub fn note_granted(&self, work: u64) {
        self.granted_work.fetch_add(work, Relaxed);
    }

    pub fn attempts(&self) -> u64 {
        self.attempts.load(Relaxed)
    }

    /// Gives the attempt its number.
    pub fn note_attempt(&self, load: Load, prompt_tokens: u64) -> u64 {
        let hit_share = load.cached_tokens as f64 / prompt_tokens.max(1) as f64;
        self.offers.note_prefill(load.prefill_tokens, prompt_tokens);
        self.hit_share.approach(hit_share, HIT_SHARE_GAIN);
        self.attempts.fetch_add(1, Relaxed) + 1
    }

    pub fn cache_accuracy(&self) -> CacheAccuracy {
        CacheAccuracy {
            predicted_tokens: self.predicted_tokens.load(Relaxed),
            actual_tokens: self.actual_tokens.load(Relaxed),
            mispredicted_tokens: self.mispredicted_tokens.load(Relaxed),
        }
    }

    /// Whether the last answer came without `cached_tokens`, so that finishing earns no discount either.
    pub fn hides_cache_hits(&self) -> bool {
        self.hides_cache_hits.load(Relaxed)
    }

    pub fn note_cached_tokens(&self, predicted: u64, actual: Option<u64>) {
        self.hides_cache_hits.store(actual.is_none(), Relaxed);
        if let Some(actual) = actual {
            self.predicted_tokens.fetch_add(predicted, Relaxed);
            self.actual_tokens.fetch_add(actual, Relaxed);
            self.mispredicted_tokens.fetch_add(predicted.abs_diff(actual), Relaxed);
        }
    }
}
