//! The work that this gateway has sent to each replica and that is not finished.
//!
//! Scrapes lag and cannot show pending prefill, so the router steers by this ledger. Every shard
//! writes it, at dispatch, first token and end; never per token.

mod charge;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

pub(crate) use charge::Outlook;
pub use charge::{Charge, Usage};

use crate::Time;
use crate::estimate::Rate;

/// What a sequence adds to a step besides its context, in tokens of context: 300 to 1,000 on A100s.
const SEQUENCE_WEIGHT: f64 = 700.0;
/// A longer prefill stalls its replica for more than a usual TTFT target, and more than a scrape interval.
pub(crate) const LONG_PREFILL_TOKENS: u64 = 7_000;

/// The figures change together, so they share their cache lines with nothing else.
#[derive(Default)]
#[repr(align(128))]
pub struct Ledger {
    prefill_tokens: AtomicU64,
    sequences: AtomicU64,
    kv_tokens: AtomicU64,
    cached_tokens: AtomicU64,
    /// In microseconds: when the engine turned to the prefill that is now pending.
    prefill_since: AtomicU64,
    /// Every prefill token that this gateway has sent.
    sent_prefill_tokens: AtomicU64,
    /// Every prefill token known to be done, whoever sent it.
    done_prefill_tokens: AtomicU64,
    recent_prefill: Rate<4_000>,
    recent_long_prefill: Rate<30_000>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Load {
    /// Uncached prompt tokens that await a first token.
    pub prefill_tokens: u64,
    pub sequences: u64,
    /// KV tokens held or promised, as if sequences shared none.
    pub kv_tokens: u64,
    /// The part of `kv_tokens` that was found in the cache, and so may be shared.
    pub cached_tokens: u64,
}

impl Load {
    /// What a decode step has to read, in tokens. Attention reads a shared prefix once per sequence.
    pub fn weight(&self) -> f64 {
        self.kv_tokens as f64 + SEQUENCE_WEIGHT * self.sequences as f64
    }
}

impl Ledger {
    pub fn load(&self) -> Load {
        Load {
            prefill_tokens: self.prefill_tokens.load(Relaxed),
            sequences: self.sequences.load(Relaxed),
            kv_tokens: self.kv_tokens.load(Relaxed),
            cached_tokens: self.cached_tokens.load(Relaxed),
        }
    }

    /// Seconds for which the engine has been at the pending prefill.
    pub(crate) fn prefill_age(&self, now: Time) -> f64 {
        micros(now).saturating_sub(self.prefill_since.load(Relaxed)) as f64 / 1e6
    }

    /// Prefill tokens a second, lately, whoever sent them.
    pub(crate) fn prefill_rate(&self, now: Time) -> f64 {
        self.recent_prefill.per_second(now)
    }

    pub(crate) fn long_prefill_rate(&self, now: Time) -> f64 {
        self.recent_long_prefill.per_second(now)
    }

    pub(crate) fn sent_prefill_tokens(&self) -> u64 {
        self.sent_prefill_tokens.load(Relaxed)
    }

    pub(crate) fn note_foreign_prefill(&self, tokens: u64, now: Time) {
        self.done_prefill_tokens.fetch_add(tokens, Relaxed);
        self.note_begun(tokens, now);
    }

    /// Returns the load that was there before.
    fn add(&self, load: Load, now: Time) -> Load {
        let before = Load {
            prefill_tokens: self.prefill_tokens.fetch_add(load.prefill_tokens, Relaxed),
            sequences: self.sequences.fetch_add(load.sequences, Relaxed),
            kv_tokens: self.kv_tokens.fetch_add(load.kv_tokens, Relaxed),
            cached_tokens: self.cached_tokens.fetch_add(load.cached_tokens, Relaxed),
        };
        if before.prefill_tokens == 0 {
            self.prefill_since.store(micros(now), Relaxed);
        }
        before
    }

    fn subtract(&self, load: Load) {
        self.prefill_tokens.fetch_sub(load.prefill_tokens, Relaxed);
        self.sequences.fetch_sub(load.sequences, Relaxed);
        self.kv_tokens.fetch_sub(load.kv_tokens, Relaxed);
        self.cached_tokens.fetch_sub(load.cached_tokens, Relaxed);
    }

    fn note_sent(&self, prefill_tokens: u64, now: Time) {
        self.sent_prefill_tokens.fetch_add(prefill_tokens, Relaxed);
        self.note_begun(prefill_tokens, now);
    }

    fn note_begun(&self, prefill_tokens: u64, now: Time) {
        self.recent_prefill.add(prefill_tokens as f64, now);
        if prefill_tokens > LONG_PREFILL_TOKENS {
            self.recent_long_prefill.add(prefill_tokens as f64, now);
        }
    }

    fn finish_prefill(&self, tokens: u64, now: Time) {
        self.prefill_tokens.fetch_sub(tokens, Relaxed);
        self.done_prefill_tokens.fetch_add(tokens, Relaxed);
        self.prefill_since.store(micros(now), Relaxed);
    }
}

fn micros(time: Time) -> u64 {
    time.as_micros() as u64
}
