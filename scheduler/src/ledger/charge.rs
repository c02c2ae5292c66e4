//! One request's share of a replica's ledger, and what its progress teaches.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Load;
use crate::Time;
use crate::adapters::Slot;
use crate::pool::{OutputClass, Pool};
use crate::replica::Replica;

/// A shorter answer says more about the network than about the engine's steps.
const TELLING_OUTPUT_TOKENS: u64 = 8;

/// The engine's counts for a request that ran to its end.
#[derive(Clone, Copy, Debug, Default)]
pub struct Usage {
    /// Summed over the request's sequences.
    pub output_tokens: u64,
    pub cached_tokens: Option<u64>,
}

/// What the router expected at dispatch.
#[derive(Clone, Copy)]
pub(crate) struct Outlook {
    /// Prefill tokens before the first token, or `None` if it waits for something else too.
    pub prefill_tokens: Option<f64>,
    pub foreign_weight: f64,
    pub output_class: OutputClass,
}

/// Dropping it releases whatever is left, and wakes the pool's queue if anyone waits.
pub struct Charge {
    pool: Arc<Pool>,
    replica: Arc<Replica>,
    held: Load,
    slot: Option<Slot>,
    outlook: Outlook,
    dispatched: Time,
    decoding: Option<Mark>,
}

/// The replica's state at one end of a request's decoding.
#[derive(Clone, Copy)]
struct Mark {
    at: Time,
    weight: f64,
    done_prefill_tokens: u64,
}

impl Charge {
    /// Also returns the load that the ledger held just before, for the caller to check again.
    pub(crate) fn new(
        pool: &Arc<Pool>,
        replica: &Arc<Replica>,
        held: Load,
        slot: Option<Slot>,
        outlook: Outlook,
        now: Time,
    ) -> (Self, Load) {
        let before = replica.ledger.add(held, now);
        let (pool, replica) = (Arc::clone(pool), Arc::clone(replica));
        (Self { pool, replica, held, slot, outlook, dispatched: now, decoding: None }, before)
    }

    /// The check has passed, and the request will be sent.
    pub(crate) fn confirm(&self) {
        self.replica.ledger.note_sent(self.held.prefill_tokens, self.dispatched);
    }

    pub fn replica(&self) -> &Arc<Replica> {
        &self.replica
    }

    /// A stream's first output has arrived. Later calls do nothing.
    pub fn handle_first_token(&mut self, now: Time) {
        if let (None, Some(tokens)) = (self.decoding, self.outlook.prefill_tokens) {
            let elapsed = now.saturating_sub(self.dispatched).as_secs_f64();
            self.replica.learner.handle_prefill(tokens, self.mark(now).weight, elapsed);
        }
        self.finish_prefill(now);
    }

    /// The prompt no longer delays others. An unstreamed request shows no first token, so call this
    /// once its grant's `expected_prefill` has passed. Later calls do nothing.
    pub fn finish_prefill(&mut self, now: Time) {
        if self.decoding.is_none() {
            self.replica.ledger.finish_prefill(std::mem::take(&mut self.held.prefill_tokens), now);
            self.decoding = Some(self.mark(now));
            self.pool.wake_queue();
        }
    }

    /// The answer is complete. A request that failed or was cancelled teaches nothing: just drop it.
    pub fn finish(self, usage: Usage, now: Time) {
        let output_tokens = usage.output_tokens / self.held.sequences.max(1);
        self.pool.note_output(self.outlook.output_class, output_tokens);
        if let Some(actual) = usage.cached_tokens {
            self.pool.note_cached_tokens(self.held.cached_tokens, actual);
        }
        if output_tokens < TELLING_OUTPUT_TOKENS {
            return;
        }
        let end = self.mark(now);
        // An unstreamed answer may be whole before we expected its first token.
        let start = self.decoding.unwrap_or(Mark { at: self.dispatched, ..end });
        let elapsed = now.saturating_sub(start.at).as_secs_f64();
        let prefill_tokens = end.done_prefill_tokens.wrapping_sub(start.done_prefill_tokens);
        let stalled = prefill_tokens as f64 * self.replica.speed().prefill_per_token;
        let step = (elapsed - stalled).max(elapsed / 4.0) / (output_tokens - 1) as f64;
        self.replica.learner.handle_decode(start.weight.midpoint(end.weight), step);
    }

    fn mark(&self, at: Time) -> Mark {
        let ledger = &self.replica.ledger;
        let weight = ledger.load().weight() + self.outlook.foreign_weight;
        Mark { at, weight, done_prefill_tokens: ledger.done_prefill_tokens.load(Relaxed) }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.replica.ledger.subtract(self.held);
        if let Some(slot) = self.slot.take() {
            self.replica.slots.release(slot);
        }
        self.pool.wake_queue();
    }
}
