//! What one request holds and what became of it.
//!
//! This is a guard: however the request ends, a panic included, dropping it settles the quota,
//! writes the usage record and counts the request, once.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant, SystemTime};

use scheduler::replica::Replica;
use scheduler::request::TTFT_PROMPT_TOKENS;

use crate::api::call::Call;
use crate::api::dialect::Dialect;
use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::api::route::Route;
use crate::event_loop::Shard;
use crate::quota::Reservation;
use crate::stats::{Outcome, Stats};
use crate::table::Model;
use crate::tenant::Caller;
use crate::usage::{Journal, Record, Slot};

pub struct Account<'a> {
    shard: &'a Shard,
    pub id: u128,
    /// The client's own, or else `id`.
    pub request_id: String,
    /// When the request's first byte came, and its last.
    pub started: Instant,
    pub received: Instant,
    caller: Option<Caller>,
    slot: Option<Slot>,
    pub reservation: Option<Reservation>,
    pub route: Option<&'static Route>,
    model: Option<Arc<Model>>,
    /// Our own count.
    prompt_tokens: u64,
    is_prompt_exact: bool,
    sequences: u64,
    pub queued: Duration,
    replica: Option<Arc<Replica>>,
    attempts: u32,
    first_output: Option<Instant>,
    /// As sent to the client.
    pub status: Option<u16>,
    /// Nothing is billed until this is set.
    usage: Option<Usage>,
    is_estimated: bool,
    ending: Option<(Outcome, Option<Code>)>,
}

impl<'a> Account<'a> {
    pub fn open(shard: &'a Shard) -> Self {
        let started = Instant::now();
        Self {
            shard,
            id: shard.new_id(),
            request_id: String::new(),
            started,
            received: started,
            caller: None,
            slot: None,
            reservation: None,
            route: None,
            model: None,
            prompt_tokens: 0,
            is_prompt_exact: false,
            sequences: 0,
            queued: Duration::ZERO,
            replica: None,
            attempts: 0,
            first_output: None,
            status: None,
            usage: None,
            is_estimated: false,
            ending: None,
        }
    }

    /// A request goes on only if there is room for its record.
    pub fn assign(&mut self, caller: &Caller, journal: Option<&Arc<Journal>>) -> Result<(), ApiError> {
        self.caller = Some(caller.clone());
        self.slot = journal.map(Journal::reserve).transpose().map_err(|_| {
            let error = ApiError::new(Code::JournalUnavailable, "Usage cannot be recorded right now.");
            error.with_retry_after(Duration::from_secs(5))
        })?;
        Ok(())
    }

    pub fn dialect(&self) -> Dialect {
        self.route.map(|route| route.dialect).unwrap_or_default()
    }

    pub fn note_call(&mut self, call: &Call) {
        self.model = Some(Arc::clone(&call.model));
        self.prompt_tokens = call.demand.prompt_tokens();
        self.is_prompt_exact = call.fallback.is_none();
        self.sequences = call.demand.sequences();
        if let Some(fallback) = call.fallback {
            *self.shard.stats.borrow_mut().tokenizer_fallbacks.entry(fallback.name()).or_default() += 1;
        }
    }

    pub fn note_attempt(&mut self, replica: &Arc<Replica>) {
        if self.attempts == 0 {
            self.shard.stats.borrow_mut().overhead.record(self.received.elapsed().saturating_sub(self.queued));
        }
        self.attempts += 1;
        self.replica = Some(Arc::clone(replica));
    }

    pub fn note_first_output(&mut self) {
        (self.first_output, self.status) = (Some(Instant::now()), Some(200));
    }

    /// Bills the engine's counts.
    pub fn bill(&mut self, usage: Usage) {
        (self.usage, self.is_estimated) = (Some(usage), false);
    }

    /// Bills our own counts, for an answer that was cut or came without the engine's.
    pub fn bill_estimate(&mut self, output_tokens: u64) {
        // An estimate may be above what the engine could have taken.
        let context = self.model.as_ref().and_then(|model| model.pool.max_model_len()).unwrap_or(u32::MAX);
        let input_tokens = self.prompt_tokens.min(self.sequences.saturating_mul(context.into()));
        self.usage = Some(Usage { input_tokens, output_tokens, cached_tokens: None });
        self.is_estimated = true;
    }

    pub fn mark_estimated(&mut self) {
        self.is_estimated = true;
    }

    /// The first ending counts: a client that leaves after the answer is complete changes nothing.
    pub fn complete(&mut self, status: u16) {
        self.ending.get_or_insert((Outcome::Completed, None));
        self.status.get_or_insert(status);
    }

    pub fn fail(&mut self, error: &ApiError) {
        let outcome = if self.attempts == 0 { Outcome::Rejected } else { Outcome::Failed };
        self.ending.get_or_insert((outcome, Some(error.code)));
        self.status.get_or_insert(error.status);
    }

    pub fn cancel(&mut self) {
        self.ending.get_or_insert((Outcome::Cancelled, None));
    }

    /// Returns what the quota did not need. Done before the last write, the client's next request finds it there.
    pub fn settle(&mut self) {
        if let (Some(reservation), Some(model)) = (self.reservation.take(), &self.model) {
            let tokens = self.usage.map_or(0, |usage| usage.input_tokens + usage.output_tokens);
            reservation.settle(model.pool.pricing.weigh(tokens));
        }
    }

    fn count(&self, stats: &mut Stats, outcome: Outcome, error: Option<Code>, usage: Usage) {
        if let Some(Caller { tenant, .. }) = &self.caller {
            tenant.state.requests[outcome as usize].fetch_add(1, Relaxed);
            tenant.state.input_tokens.fetch_add(usage.input_tokens, Relaxed);
            tenant.state.output_tokens.fetch_add(usage.output_tokens, Relaxed);
        }
        let Some(model) = &self.model else { return };
        let pool = stats.pool(&model.pool.name);
        *pool.requests.entry(outcome).or_default() += 1;
        pool.input_tokens += usage.input_tokens;
        pool.output_tokens += usage.output_tokens;
        if self.usage.is_some() && self.is_prompt_exact {
            pool.drift_tokens += usage.input_tokens.abs_diff(self.prompt_tokens);
        }
        if self.attempts > 0 {
            pool.queue_time.record(self.queued);
        }
        if let Some(code) = error.filter(|code| code.is_unserved(self.status)) {
            *pool.unserved.entry(code).or_default() += 1;
        }
        if let (Some(first_output), Some(caller)) = (self.first_output, &self.caller) {
            let (ttft, tier) = (first_output - self.started, pool.tiers.entry(caller.tenant.tier).or_default());
            pool.ttft.record(ttft);
            tier.ttft.record(ttft.div_f64((self.prompt_tokens as f64 / TTFT_PROMPT_TOKENS as f64).max(1.0)));
            if let gaps @ 1.. = (usage.output_tokens / self.sequences.max(1)).saturating_sub(1) {
                let tpot = first_output.elapsed().div_f64(gaps as f64);
                pool.tpot.record(tpot);
                tier.tpot.record(tpot);
            }
        }
    }
}

impl Drop for Account<'_> {
    fn drop(&mut self) {
        self.settle();
        // Only a panic leaves no ending.
        let (outcome, error) = self.ending.unwrap_or((Outcome::Failed, Some(Code::Internal)));
        let usage = self.usage.unwrap_or_default();
        let mut stats = self.shard.stats.borrow_mut();
        if let Some(code) = error {
            *stats.errors.entry(code).or_default() += 1;
        }
        self.count(&mut stats, outcome, error, usage);

        let (Some(slot), Some(caller)) = (self.slot.take(), self.caller.take()) else { return };
        let model = self.model.as_deref();
        slot.write(Record {
            id: self.id,
            request_id: std::mem::take(&mut self.request_id),
            time: SystemTime::now(),
            tenant: Arc::clone(&caller.tenant.name),
            key_id: caller.key_id,
            route: self.route.map(|route| route.path),
            pool: model.map(|model| Arc::clone(&model.pool.name)),
            model: model.map(|model| Arc::clone(&model.name)),
            adapter: model.filter(|model| model.adapter.is_some()).map(|model| Arc::clone(&model.name)),
            replica: self.replica.take(),
            outcome,
            status: self.status,
            error_code: error.map(Code::name),
            input_tokens: usage.input_tokens,
            output_tokens: usage.output_tokens,
            cached_tokens: usage.cached_tokens,
            estimated: self.is_estimated,
            attempts: self.attempts,
            queue: self.queued,
            ttft: self.first_output.map(|time| time - self.started),
            duration: self.started.elapsed(),
        });
    }
}
