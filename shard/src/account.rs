//! What became of one request. A guard, so that every exit, a panic too, settles it exactly once.

use std::sync::Arc;
use std::time::Instant;

use crate::api::call::Call;
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::event_loop::Shard;
use crate::stats::Outcome;
use crate::table::Model;

pub struct Account<'a> {
    shard: &'a Shard,
    /// When the request's first byte came.
    started: Instant,
    model: Option<Arc<Model>>,
    prompt_tokens: u64,
    sequences: u64,
    attempts: u32,
    first_output: Option<Instant>,
    usage: Usage,
    outcome: Outcome,
    error: Option<Code>,
}

impl<'a> Account<'a> {
    pub fn open(shard: &'a Shard, started: Instant) -> Self {
        Self {
            shard,
            started,
            model: None,
            prompt_tokens: 0,
            sequences: 0,
            attempts: 0,
            first_output: None,
            usage: Usage::default(),
            // What a panic leaves behind.
            outcome: Outcome::Failed,
            error: Some(Code::Internal),
        }
    }

    pub fn note_call(&mut self, call: &Call, received: Instant) {
        self.model = Some(Arc::clone(&call.model));
        self.prompt_tokens = call.demand.prompt_tokens();
        self.sequences = call.demand.sequences();
        let mut stats = self.shard.stats.borrow_mut();
        stats.overhead.record(received.elapsed());
        if let Some(fallback) = call.fallback {
            *stats.tokenizer_fallbacks.entry(fallback.name()).or_default() += 1;
        }
    }

    pub fn note_attempt(&mut self) {
        self.attempts += 1;
    }

    pub fn note_first_output(&mut self, now: Instant) {
        self.first_output = Some(now);
    }

    /// Takes the engine's counts, or ours where it gave none.
    pub fn note_usage(&mut self, usage: Option<Usage>, output_tokens: impl FnOnce() -> u64) {
        let own = || Usage { input_tokens: self.prompt_tokens, output_tokens: output_tokens(), cached_tokens: None };
        self.usage = usage.unwrap_or_else(own);
    }

    pub fn complete(&mut self) {
        (self.outcome, self.error) = (Outcome::Completed, None);
    }

    pub fn fail(&mut self, error: &ApiError) {
        self.outcome = if self.attempts == 0 { Outcome::Rejected } else { Outcome::Failed };
        self.error = Some(error.code);
    }

    /// A client that leaves after the request has ended changes nothing.
    pub fn cancel(&mut self) {
        if self.error == Some(Code::Internal) {
            (self.outcome, self.error) = (Outcome::Cancelled, None);
        }
    }
}

impl Drop for Account<'_> {
    fn drop(&mut self) {
        let mut stats = self.shard.stats.borrow_mut();
        if let Some(code) = self.error {
            *stats.errors.entry(code).or_default() += 1;
        }
        let Some(model) = &self.model else { return };
        let pool = stats.pool(&model.pool.name);
        *pool.requests.entry(self.outcome).or_default() += 1;
        pool.input_tokens += self.usage.input_tokens;
        pool.output_tokens += self.usage.output_tokens;
        if let Some(first_output) = self.first_output {
            pool.ttft.record(first_output - self.started);
            if let gaps @ 1.. = (self.usage.output_tokens / self.sequences.max(1)).saturating_sub(1) {
                pool.tpot.record(first_output.elapsed().div_f64(gaps as f64));
            }
        }
    }
}
