//! The work that has been sent to each engine and that is not finished.
//!
//! Scrapes lag and cannot show pending prefill, so the router steers by this ledger. Every shard
//! writes it, at dispatch, first token and end; never per token. Other gateways' work is kept
//! apart from ours, and only the pool's [gossip](crate::gossip) writes that.

use std::ops::Add;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Time;
use crate::background::BackgroundWeight;
use crate::estimate::Rate;

/// What a sequence adds to a step besides its context, in tokens of context: 300 to 1,000 on A100s.
const SEQUENCE_WEIGHT: f64 = 700.0;
/// A longer prefill stalls its engine for more than a usual TTFT target, and more than a scrape interval.
pub(crate) const LONG_PREFILL_TOKENS: u64 = 7_000;

const COUNT_BITS: u32 = 20;

/// The figures change together, so they share their cache lines with nothing else.
#[derive(Default)]
#[repr(align(128))]
pub struct Ledger {
    own: AtomicLoad,
    others: AtomicLoad,
    /// In milliseconds: the most that another gateway finds its first tokens late.
    others_lateness: AtomicU64,
    /// In microseconds: when we last heard that another gateway had sent a request.
    others_last_sent: AtomicU64,
    /// In microseconds: when the engine turned to the prefill that is now pending.
    prefill_since: AtomicU64,
    /// What was pending then.
    first_prefill_tokens: AtomicU64,
    /// The attempts that await a first token in the low [`COUNT_BITS`], and above them the sum of the
    /// milliseconds at which each is due, which may wrap. One word, so that the two always agree.
    awaited: AtomicU64,
    /// The number of the last attempt that was sent.
    last_attempt: AtomicU64,
    /// In microseconds: when that was.
    last_sent: AtomicU64,
    sent_attempts: AtomicU64,
    /// Those of the sent attempts that the engine need no longer have.
    ended_attempts: AtomicU64,
    /// In microseconds: when all that has been sent should show in the engine's gauges.
    arrived_by: AtomicU64,
    /// The highest number of an attempt that has had output.
    last_started: AtomicU64,
    /// Every prefill token that this gateway has sent.
    sent_prefill_tokens: AtomicU64,
    others_sent_prefill_tokens: AtomicU64,
    /// Every prefill token known to be done, whoever sent it.
    done_prefill_tokens: AtomicU64,
    recent_prefill: Rate<4_000>,
    recent_long_prefill: Rate<30_000>,
    /// These four are the parts of the above that are background work.
    own_background: AtomicBackground,
    others_background: AtomicBackground,
    sent_background_tokens: AtomicU64,
    recent_background_prefill: Rate<4_000>,
}

#[derive(Default)]
struct AtomicBackground {
    all: AtomicU64,
    fixed: AtomicU64,
}

#[derive(Default)]
struct AtomicLoad {
    prefill_tokens: AtomicU64,
    sequences: AtomicU64,
    kv_tokens: AtomicU64,
    cached_tokens: AtomicU64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Serialize)]
pub struct Load {
    /// Uncached prompt tokens that await a first token, each [weighed](crate::speed::Speed::attention) by its position.
    pub prefill_tokens: u64,
    pub sequences: u64,
    /// KV tokens held or promised, as if sequences shared none.
    pub kv_tokens: u64,
    /// The part of `kv_tokens` that was found in the cache, and so may be shared.
    pub cached_tokens: u64,
}

/// The prompts that await a first token.
pub(crate) struct PendingPrefill {
    pub tokens: f64,
    /// Seconds since a prefill last ended, or since there was none to do.
    pub age: f64,
    /// The tokens that have been pending for all that time. The rest came later.
    pub first_tokens: f64,
}

impl Load {
    /// What a decode step has to read, in tokens. Attention reads a shared prefix once per sequence.
    pub fn weight(&self) -> f64 {
        self.kv_tokens as f64 + SEQUENCE_WEIGHT * self.sequences as f64
    }
}

impl Add for Load {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            prefill_tokens: self.prefill_tokens + other.prefill_tokens,
            sequences: self.sequences + other.sequences,
            kv_tokens: self.kv_tokens + other.kv_tokens,
            cached_tokens: self.cached_tokens + other.cached_tokens,
        }
    }
}

impl AtomicLoad {
    fn get(&self) -> Load {
        Load {
            prefill_tokens: self.prefill_tokens.load(Relaxed),
            sequences: self.sequences.load(Relaxed),
            kv_tokens: self.kv_tokens.load(Relaxed),
            cached_tokens: self.cached_tokens.load(Relaxed),
        }
    }

    fn set(&self, load: Load) {
        self.prefill_tokens.store(load.prefill_tokens, Relaxed);
        self.sequences.store(load.sequences, Relaxed);
        self.kv_tokens.store(load.kv_tokens, Relaxed);
        self.cached_tokens.store(load.cached_tokens, Relaxed);
    }
}

impl Ledger {
    /// This gateway's requests.
    pub fn load(&self) -> Load {
        self.own.get()
    }

    /// Those of the other gateways that we hear from.
    pub fn others_load(&self) -> Load {
        self.others.get()
    }

    pub fn total_load(&self) -> Load {
        self.load() + self.others_load()
    }

    pub(crate) fn set_others(&self, load: Load, lateness_ms: u64) {
        self.others.set(load);
        self.others_lateness.store(lateness_ms, Relaxed);
    }

    /// Another gateway has `sent` more prefill, and has seen some `done`. Call it after [`Self::set_others`].
    pub(crate) fn note_others_prefill(&self, sent: u64, done: u64, now: Time) {
        let pending = self.pending_prefill_tokens();
        if sent > 0 {
            self.others_last_sent.store(micros(now), Relaxed);
            self.others_sent_prefill_tokens.fetch_add(sent, Relaxed);
            self.note_begun(sent, now);
        }
        let was_idle = sent > 0 && pending <= sent;
        if done > 0 || was_idle {
            self.done_prefill_tokens.fetch_add(done, Relaxed);
            self.turn_to_prefill(pending, now);
        }
    }

    fn pending_prefill_tokens(&self) -> u64 {
        self.own.prefill_tokens.load(Relaxed) + self.others.prefill_tokens.load(Relaxed)
    }

    pub(crate) fn pending_prefill(&self, now: Time) -> PendingPrefill {
        let tokens = self.pending_prefill_tokens();
        let age_micros = micros(now).saturating_sub(self.prefill_since.load(Relaxed));
        PendingPrefill {
            tokens: tokens as f64,
            age: if tokens == 0 { 0.0 } else { age_micros as f64 / 1e6 },
            first_tokens: self.first_prefill_tokens.load(Relaxed).min(tokens) as f64,
        }
    }

    /// Seconds by which first tokens are late, on the gateway where they are latest. If the engine has since done
    /// somebody's prefill, another gateway's long wait is more likely the fault of its network.
    pub(crate) fn lateness(&self, now: Time) -> f64 {
        let since_progress = micros(now).saturating_sub(self.prefill_since.load(Relaxed)) as f64 / 1e6;
        let others_lateness = self.others_lateness.load(Relaxed) as f64 / 1e3;
        self.own_lateness(now).max(others_lateness.min(since_progress))
    }

    /// Seconds by which the first tokens that we await are late, on average.
    pub(crate) fn own_lateness(&self, now: Time) -> f64 {
        let awaited = self.awaited.load(Relaxed);
        let count = awaited & ((1 << COUNT_BITS) - 1);
        let if_due_now = awaited_at(now).wrapping_mul(count);
        let late_ms = if_due_now.wrapping_sub(awaited).cast_signed() >> COUNT_BITS;
        late_ms.max(0) as f64 / 1e3 / count.max(1) as f64
    }

    pub(crate) fn note_awaited(&self, due: Time) {
        self.awaited.fetch_add(awaited_at(due), Relaxed);
    }

    pub(crate) fn end_awaited(&self, due: Time) {
        self.awaited.fetch_sub(awaited_at(due), Relaxed);
    }

    /// The number of the last attempt that was sent.
    pub(crate) fn last_attempt(&self) -> u64 {
        self.last_attempt.load(Relaxed)
    }

    /// When the last attempt was sent.
    pub(crate) fn last_sent(&self) -> Time {
        Time::from_micros(self.last_sent.load(Relaxed))
    }

    /// Whether the engine's latest request came from another gateway, which still has work there.
    pub(crate) fn was_last_used_elsewhere(&self) -> bool {
        self.others.sequences.load(Relaxed) > 0 && self.others_last_sent.load(Relaxed) > self.last_sent.load(Relaxed)
    }

    /// The attempts that the engine should have, or soon will.
    pub(crate) fn open_attempts(&self) -> u64 {
        self.sent_attempts.load(Relaxed).saturating_sub(self.ended_attempts())
    }

    pub(crate) fn ended_attempts(&self) -> u64 {
        self.ended_attempts.load(Relaxed)
    }

    pub(crate) fn have_all_arrived(&self, now: Time) -> bool {
        self.arrived_by.load(Relaxed) <= micros(now)
    }

    pub(crate) fn open_attempt(&self, arrives_by: Time) {
        self.sent_attempts.fetch_add(1, Relaxed);
        self.arrived_by.fetch_max(micros(arrives_by), Relaxed);
    }

    pub(crate) fn end_attempt(&self) {
        self.ended_attempts.fetch_add(1, Relaxed);
    }

    pub(crate) fn has_started_after(&self, attempt: u64) -> bool {
        self.last_started.load(Relaxed) > attempt
    }

    pub(crate) fn note_started(&self, attempt: u64) {
        self.last_started.fetch_max(attempt, Relaxed);
    }

    pub(crate) fn done_prefill_tokens(&self) -> u64 {
        self.done_prefill_tokens.load(Relaxed)
    }

    /// Prefill tokens a second, lately, whoever sent them.
    pub(crate) fn prefill_rate(&self, now: Time) -> f64 {
        self.recent_prefill.per_second(now)
    }

    /// Background work stops being admitted when others need the time, so its prefill says nothing of their future.
    pub(crate) fn foreground_prefill_rate(&self, now: Time) -> f64 {
        (self.prefill_rate(now) - self.recent_background_prefill.per_second(now)).max(0.0)
    }

    /// On all gateways.
    pub(crate) fn background_weight(&self) -> u64 {
        self.own_background.all.load(Relaxed) + self.others_background.all.load(Relaxed)
    }

    /// On all gateways.
    pub(crate) fn fixed_weight(&self) -> u64 {
        self.own_background.fixed.load(Relaxed) + self.others_background.fixed.load(Relaxed)
    }

    pub(crate) fn own_background(&self) -> BackgroundWeight {
        BackgroundWeight { all: self.own_background.all.load(Relaxed), fixed: self.own_background.fixed.load(Relaxed) }
    }

    pub(crate) fn sent_background_tokens(&self) -> u64 {
        self.sent_background_tokens.load(Relaxed)
    }

    pub(crate) fn add_background(&self, weight: BackgroundWeight, prefill_tokens: u64, now: Time) {
        self.own_background.all.fetch_add(weight.all, Relaxed);
        self.own_background.fixed.fetch_add(weight.fixed, Relaxed);
        self.sent_background_tokens.fetch_add(prefill_tokens, Relaxed);
        self.note_background_prefill(prefill_tokens, now);
    }

    pub(crate) fn subtract_background(&self, weight: BackgroundWeight) {
        self.own_background.all.fetch_sub(weight.all, Relaxed);
        self.own_background.fixed.fetch_sub(weight.fixed, Relaxed);
    }

    pub(crate) fn set_others_background(&self, weight: BackgroundWeight) {
        self.others_background.all.store(weight.all, Relaxed);
        self.others_background.fixed.store(weight.fixed, Relaxed);
    }

    pub(crate) fn note_background_prefill(&self, tokens: u64, now: Time) {
        self.recent_background_prefill.add(tokens as f64, now);
    }

    pub(crate) fn long_prefill_rate(&self, now: Time) -> f64 {
        self.recent_long_prefill.per_second(now)
    }

    pub(crate) fn sent_prefill_tokens(&self) -> u64 {
        self.sent_prefill_tokens.load(Relaxed)
    }

    pub(crate) fn total_sent_prefill_tokens(&self) -> u64 {
        self.sent_prefill_tokens().wrapping_add(self.others_sent_prefill_tokens.load(Relaxed))
    }

    pub(crate) fn note_foreign_prefill(&self, tokens: u64, now: Time) {
        self.done_prefill_tokens.fetch_add(tokens, Relaxed);
        self.note_begun(tokens, now);
    }

    /// Returns the total load that was there before.
    pub(crate) fn add(&self, load: Load, now: Time) -> Load {
        let own_before = Load {
            prefill_tokens: self.own.prefill_tokens.fetch_add(load.prefill_tokens, Relaxed),
            sequences: self.own.sequences.fetch_add(load.sequences, Relaxed),
            kv_tokens: self.own.kv_tokens.fetch_add(load.kv_tokens, Relaxed),
            cached_tokens: self.own.cached_tokens.fetch_add(load.cached_tokens, Relaxed),
        };
        let before = own_before + self.others_load();
        if before.prefill_tokens == 0 {
            self.turn_to_prefill(load.prefill_tokens, now);
        }
        before
    }

    pub(crate) fn subtract(&self, load: Load) {
        self.own.prefill_tokens.fetch_sub(load.prefill_tokens, Relaxed);
        self.own.sequences.fetch_sub(load.sequences, Relaxed);
        self.own.kv_tokens.fetch_sub(load.kv_tokens, Relaxed);
        self.own.cached_tokens.fetch_sub(load.cached_tokens, Relaxed);
    }

    pub(crate) fn note_sent(&self, prefill_tokens: u64, attempt: u64, now: Time) {
        self.last_attempt.store(attempt, Relaxed);
        self.last_sent.store(micros(now), Relaxed);
        self.sent_prefill_tokens.fetch_add(prefill_tokens, Relaxed);
        self.note_begun(prefill_tokens, now);
    }

    fn note_begun(&self, prefill_tokens: u64, now: Time) {
        self.recent_prefill.add(prefill_tokens as f64, now);
        if prefill_tokens > LONG_PREFILL_TOKENS {
            self.recent_long_prefill.add(prefill_tokens as f64, now);
        }
    }

    pub(crate) fn finish_prefill(&self, tokens: u64, now: Time) {
        self.done_prefill_tokens.fetch_add(tokens, Relaxed);
        self.own.prefill_tokens.fetch_sub(tokens, Relaxed);
        self.turn_to_prefill(self.pending_prefill_tokens(), now);
    }

    fn turn_to_prefill(&self, tokens: u64, now: Time) {
        self.prefill_since.store(micros(now), Relaxed);
        self.first_prefill_tokens.store(tokens, Relaxed);
    }
}

/// One attempt, in the form of [`Ledger::awaited`].
fn awaited_at(due: Time) -> u64 {
    (micros(due) / 1_000) << COUNT_BITS | 1
}

fn micros(time: Time) -> u64 {
    time.as_micros() as u64
}
