//! What would happen to a request on one engine. Times are in seconds.

use std::cell::OnceCell;
use std::sync::Arc;

use crate::Time;
use crate::adapters::Residency;
use crate::candidate::Candidate;
use crate::engine::Role;
use crate::ledger::{LONG_PREFILL_TOKENS, Load};
use crate::request::{Recall, Request};
use crate::scheduler::Scheduler;
use crate::scrape::Foreign;
use crate::speed::Speed;

/// Keeps the TPOT of an engine that is swamped by prefill finite.
pub(crate) const MAX_PREFILL_SHARE: f64 = 0.9;
/// A prefix that this many engines hold is probably on the rest too.
const POPULAR: u32 = 3;
/// Keeps the ledger's sums from overflowing, whatever `n` a client asks for.
const MAX_SEQUENCES: u64 = 1 << 20;
/// Background work is admitted up to this share of the sequences that an engine can run.
const BACKGROUND_SEQUENCES: f64 = 0.85;
/// Requests that have used up their stops get this share of a KV cache, so that most room can always be taken back.
const FIXED_SHARE: f64 = 0.2;

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Forecast {
    /// The requests that gateways have on the engine.
    pub load: Load,
    pub foreign: Foreign,
    /// What the request would add.
    pub added: Load,
    pub speed: Speed,
    /// The time that earlier prompts still need.
    pub backlog: f64,
    /// The part of that which is only there because the first of them is late.
    pub overdue: f64,
    /// What first tokens have lately taken beyond the engine's work, with this many streams.
    pub delay: f64,
    /// The time that the request's own uncached tokens need.
    pub prefill: f64,
    /// The time to fetch them from another engine instead, if the request is split.
    pub transfer: f64,
    /// The time to load cached tokens from beyond the GPU.
    pub loading: f64,
    pub ttft: f64,
    /// One decode step, with the request in the batch.
    pub step: f64,
    /// That step, stretched by the share of the last seconds that went to prefill.
    pub tpot: f64,
    /// The share of the last half minute that went to long prefills.
    pub stall_share: f64,
    /// The share of the KV cache in use with the request in it, if the capacity is known.
    pub kv_usage: Option<f64>,
    pub adapter: Option<Residency>,
    pub must_load_adapter: bool,
    /// The engine has a queue of its own that is long enough.
    #[serde(skip)]
    pub(super) has_queue: bool,
    #[serde(skip)]
    pub(super) has_background: bool,
    /// The request is background work, and would take what is kept for higher tiers.
    #[serde(skip)]
    pub(super) would_encroach: bool,
    /// Sessions of a higher tier have the engine's cache nearly full.
    #[serde(skip)]
    pub(super) would_evict_sessions: bool,
}

/// The request that is being placed, and all else of a forecast that is the same on every engine.
pub(super) struct Question<'a> {
    pub pool: &'a Arc<Scheduler>,
    pub request: &'a Request,
    pub prompt_tokens: u64,
    pub sequences: u64,
    /// Expected, for each sequence.
    pub output_tokens: u32,
    pub candidates: &'a [Candidate],
    usual_foreign: OnceCell<Foreign>,
    pub now: Time,
}

impl<'a> Question<'a> {
    pub fn new(pool: &'a Arc<Scheduler>, candidates: &'a [Candidate], request: &'a Request, now: Time) -> Self {
        Self {
            pool,
            request,
            prompt_tokens: request.demand.prompt_tokens(),
            sequences: request.demand.sequences().clamp(1, MAX_SEQUENCES),
            output_tokens: pool.expected_output(request),
            candidates,
            usual_foreign: OnceCell::new(),
            now,
        }
    }

    /// How much of a prompt like this is usually found in a cache.
    pub fn usual_hit(&self) -> f64 {
        self.pool.traffic.hit_share.get() * self.prompt_tokens as f64
    }

    /// For each candidate. A loop that does nothing else lets their waits for memory overlap.
    pub fn cached_tokens(&self) -> Vec<u64> {
        let mut totals = vec![0; self.candidates.len()];
        for prompt in &self.request.demand.prompts {
            for candidate in self.candidates {
                candidate.prefixes.prepare(prompt, 0);
            }
            let mut guess = 0;
            let mut holders = 0;
            for (index, candidate) in self.candidates.iter().enumerate() {
                let tokens = candidate.prefixes.cached_tokens_near(prompt, guess);
                if tokens == 0 {
                    continue;
                }
                totals[index] += u64::from(tokens);
                guess = tokens;
                holders += 1;
                if holders == POPULAR {
                    for later in &self.candidates[index..] {
                        later.prefixes.prepare(prompt, guess);
                    }
                }
            }
        }
        if let Some(recall) = self.request.recall
            && let Some(index) = self.candidates.iter().position(|candidate| Some(candidate.key) == recall.home)
        {
            totals[index] = recall.cached_tokens(totals[index]);
        }
        if let Some((engine, tokens)) = self.request.cached_before
            && let Some(index) = self.candidates.iter().position(|candidate| candidate.engine.id == engine)
        {
            totals[index] = totals[index].min(tokens);
        }
        totals
    }

    pub fn uncached_tokens(&self, forecast: &Forecast) -> u64 {
        self.prompt_tokens - forecast.added.cached_tokens
    }

    /// `None` unless the engine is the home of the request's session.
    pub fn recall_on(&self, candidate: &Candidate) -> Option<&Recall> {
        self.request.recall.as_ref().filter(|recall| recall.home == Some(candidate.key))
    }

    #[inline(always)]
    pub fn forecast(&self, candidate: &Candidate, load: Load, cached_tokens: u64) -> Forecast {
        let engine = &candidate.engine;
        let now = self.now;
        let speed = candidate.speed;
        let observed = candidate.observed_at(now);
        let foreign = match observed {
            Some(observed) => observed.foreign,
            None => *self.usual_foreign.get_or_init(|| usual_foreign(self.candidates, now)),
        };
        let added = Load {
            prefill_tokens: speed.weigh_prefill(self.prompt_tokens - cached_tokens, cached_tokens),
            sequences: self.sequences,
            kv_tokens: self.prompt_tokens + self.sequences * u64::from(self.output_tokens),
            cached_tokens,
        };
        let weight = load.weight() + foreign.weight();
        let delay = speed.delay((load.sequences + foreign.sequences) as f64);
        let own_step = speed.step(weight);

        let pending = engine.ledger.pending_prefill(now);
        let under_way = pending.age.min(pending.first_tokens * speed.prefill_per_token);
        let own_pending = pending.tokens * speed.prefill_per_token - under_way;
        // A prefill that is overdue waits for something that we cannot see, and so would ours.
        let overdue = engine.ledger.lateness(now);
        let foreign_pending = match observed {
            Some(observed) if foreign.prefill_tokens > 0 => {
                let age = now.saturating_sub(observed.prefill_began).as_secs_f64();
                (foreign.prefill_tokens as f64 * speed.prefill_per_token - age).max(0.0)
            }
            _ => 0.0,
        };
        let backlog = own_pending + overdue + foreign_pending;

        let prefill = added.prefill_tokens as f64 * speed.prefill_per_token;
        let background_weight = engine.ledger.background_weight();
        let prefill_rate = if background_weight == 0 || self.request.is_background() {
            engine.ledger.prefill_rate(now)
        } else {
            engine.ledger.foreground_prefill_rate(now)
        };
        let prefill_share = (prefill_rate * speed.prefill_per_token).min(MAX_PREFILL_SHARE);
        // What a request left in the cache when it gave way is its own, and needs its room again.
        let shareable = load.cached_tokens + if self.request.stops == 0 { cached_tokens } else { 0 };
        let shared = observed.map_or(0.0, |observed| observed.sharing) * shareable as f64;
        let kv_tokens = load.kv_tokens as f64 + foreign.kv_tokens as f64 + added.kv_tokens as f64 - shared;
        let step = speed.step(weight + added.weight());
        let adapter = self.request.adapter;
        let loading = self.recall_on(candidate).map_or(0.0, |recall| recall.loaded_tokens as f64 * recall.load_seconds);
        let max_attempts = observed.and_then(|observed| observed.census.max_attempts);
        Forecast {
            load,
            foreign,
            added,
            speed,
            backlog,
            overdue,
            delay,
            prefill,
            transfer: 0.0,
            loading,
            ttft: backlog + loading + prefill + own_step + delay,
            step,
            tpot: step / (1.0 - prefill_share),
            stall_share: engine.ledger.long_prefill_rate(now) * speed.prefill_per_token,
            kv_usage: candidate.capacity.map(|capacity| kv_tokens / capacity.kv_tokens.max(1) as f64),
            adapter: adapter.map(|id| engine.slots.residency(id, candidate.adapter_slots)),
            must_load_adapter: adapter.is_some_and(|id| !candidate.adapters.contains(&id)),
            has_queue: max_attempts.is_some_and(|most| engine.ledger.open_attempts() >= most),
            has_background: background_weight > 0,
            would_encroach: self.request.is_background() && self.encroaches(candidate, load, added),
            would_evict_sessions: candidate.filled_by > Some(self.request.tier.priority),
        }
    }

    #[cold]
    fn encroaches(&self, candidate: &Candidate, load: Load, added: Load) -> bool {
        let engine = &candidate.engine;
        if engine.weight_limits.is_awaited() {
            return true;
        }
        if let Some(observed) = candidate.observed_at(self.now)
            && let Some(most) = observed.census.max_running
        {
            let sequences = load.sequences + observed.foreign.sequences + added.sequences;
            if sequences as f64 > BACKGROUND_SEQUENCES * most as f64 {
                return true;
            }
        }
        let fixed = engine.ledger.fixed_weight() as f64;
        let room = candidate.capacity.map_or(f64::INFINITY, |capacity| FIXED_SHARE * capacity.kv_tokens as f64);
        self.request.has_used_its_stops() && fixed > 0.0 && fixed + added.weight() > room
    }
}

impl Forecast {
    /// The part of the TTFT that is down to other requests.
    pub(super) fn wait(&self) -> f64 {
        self.backlog + self.delay - self.speed.delay_base
    }

    pub(super) fn is_long(&self) -> bool {
        self.added.prefill_tokens > LONG_PREFILL_TOKENS
    }

    pub(super) fn weight(&self) -> f64 {
        self.load.weight() + self.foreign.weight()
    }

    pub(super) fn sequences(&self) -> f64 {
        self.load.sequences as f64 + self.foreign.sequences as f64
    }
}

/// Stands in where an engine's metrics cannot be read: the engine is as busy as its neighbours, not idle.
fn usual_foreign(candidates: &[Candidate], now: Time) -> Foreign {
    let mut scraped = 0;
    let mut sequences = 0;
    let mut kv_tokens = 0u64;
    for candidate in candidates.iter().filter(|it| it.healthy && it.role == Role::Decode) {
        if let Some(observed) = candidate.observed_at(now) {
            scraped += 1;
            sequences += observed.foreign.sequences;
            kv_tokens = kv_tokens.saturating_add(observed.foreign.kv_tokens);
        }
    }
    Foreign { sequences: sequences / scraped.max(1), kv_tokens: kv_tokens / scraped.max(1), prefill_tokens: 0 }
}
