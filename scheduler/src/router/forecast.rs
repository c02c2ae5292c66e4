//! What would happen to a request on one replica. Times are in seconds.

use crate::Time;
use crate::adapters::Residency;
use crate::ledger::Load;
use crate::replica::Candidate;
use crate::request::Request;
use crate::scrape::Foreign;

/// Keeps the TPOT of a replica that is swamped by prefill finite.
const MAX_PREFILL_SHARE: f64 = 0.9;

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Forecast {
    /// This gateway's requests on the replica.
    pub load: Load,
    pub foreign: Foreign,
    /// What the request would add.
    pub added: Load,
    /// The time that earlier prompts still need.
    pub backlog: f64,
    /// The time that the request's own uncached tokens need.
    pub prefill: f64,
    pub ttft: f64,
    /// With the request in the batch, but before its prefill.
    pub tpot: f64,
    /// The share of the KV cache in use with the request in it, if the capacity is known.
    pub kv_usage: Option<f64>,
    pub adapter: Option<Residency>,
    pub must_load_adapter: bool,
}

/// What is the same on every replica.
pub(super) struct Question<'a> {
    pub request: &'a Request,
    pub prompt_tokens: u64,
    pub sequences: u64,
    /// Expected, for each sequence.
    pub output_tokens: u32,
    /// Stands in where a replica's metrics cannot be read: it is as busy as its neighbours, not idle.
    pub usual_foreign: Foreign,
    pub now: Time,
}

impl Question<'_> {
    pub fn cached_tokens(&self, candidate: &Candidate) -> u64 {
        self.request.demand.prompts.iter().map(|prompt| u64::from(candidate.prefixes.cached_tokens(prompt))).sum()
    }

    pub fn forecast(&self, candidate: &Candidate, load: Load, cached_tokens: u64) -> Forecast {
        let (replica, now) = (&candidate.replica, self.now);
        let speed = replica.speed();
        let observed = candidate.observed_at(now);
        let foreign = observed.map_or(self.usual_foreign, |observed| observed.foreign);
        let added = Load {
            prefill_tokens: self.prompt_tokens - cached_tokens,
            sequences: self.sequences,
            kv_tokens: self.prompt_tokens + self.sequences * u64::from(self.output_tokens),
            cached_tokens,
        };
        let weight = load.weight() + foreign.weight();
        let overhead = speed.first_token_overhead(weight);

        let pending = load.prefill_tokens as f64 * speed.prefill_per_token;
        let age = if load.prefill_tokens == 0 { 0.0 } else { replica.ledger.prefill_age(now) };
        // A prefill that is long overdue waits for something that we cannot see, and so would ours.
        let overdue = age - 2.0 * (pending + overhead);
        let foreign_age = observed.map_or(0.0, |observed| now.saturating_sub(observed.at).as_secs_f64());
        let foreign_pending = foreign.prefill_tokens as f64 * speed.prefill_per_token - foreign_age - 0.25;
        let backlog = (pending - age).max(overdue).max(0.0) + foreign_pending.max(0.0);

        let prefill = added.prefill_tokens as f64 * speed.prefill_per_token;
        let prefill_share = (replica.ledger.prefill_rate(now) * speed.prefill_per_token).min(MAX_PREFILL_SHARE);
        let shared = observed.map_or(0.0, |observed| observed.sharing) * load.cached_tokens as f64;
        let kv_tokens = load.kv_tokens as f64 + foreign.kv_tokens as f64 + added.kv_tokens as f64 - shared;
        let adapter = self.request.adapter.map(|adapter| adapter.id);
        Forecast {
            load,
            foreign,
            added,
            backlog,
            prefill,
            ttft: backlog + prefill + overhead,
            tpot: speed.step(weight + added.weight()) / (1.0 - prefill_share),
            kv_usage: candidate.capacity.map(|capacity| kv_tokens / capacity.kv_tokens.max(1) as f64),
            adapter: adapter.map(|id| replica.slots.residency(id, candidate.adapter_slots)),
            must_load_adapter: adapter.is_some_and(|id| !candidate.adapters.contains(&id)),
        }
    }
}

impl Forecast {
    pub(super) fn sequences(&self) -> f64 {
        self.load.sequences as f64 + self.foreign.sequences as f64
    }
}
