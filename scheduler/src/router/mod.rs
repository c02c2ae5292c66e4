//! Admits a request to the replica where it costs least, or says why not.
//!
//! Any shard may call [`admit`], which takes no lock. Each candidate gets a [`Forecast`]; the policy
//! finds an [`Obstacle`] or a cost; and the cheapest open replica is charged. If another shard got
//! there first, the check is made again with its load, and the charge undone if it fails.

mod forecast;
mod policy;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

pub use forecast::Forecast;
use forecast::Question;
pub use policy::Obstacle;
use policy::Policy;

use crate::adapters::Residency;
use crate::ledger::{Charge, Outlook};
use crate::pool::{OutputClass, Pool};
use crate::replica::{Candidate, ReplicaId};
use crate::request::{Request, TTFT_PROMPT_TOKENS, Tier};
use crate::scrape::Foreign;
use crate::{Time, mix, seconds};

/// Lost races after which a request takes a ticket.
const MAX_RACES: usize = 4;
/// Keeps the ledger's sums from overflowing, whatever `n` a client asks for.
const MAX_SEQUENCES: u64 = 1 << 20;
/// A prompt's home follows from this many blocks: more than a chat template's own preamble.
const HOME_BLOCKS: usize = 16;

pub enum Admission {
    Granted(Grant),
    /// Take a ticket in the pool's [`Queue`](crate::queue::Queue).
    Wait,
    Refused(Refusal),
}

pub struct Grant {
    pub charge: Charge,
    /// The prompt tokens that we expect the replica to have cached.
    pub cached_tokens: u64,
    /// An unstreamed answer shows no first token, so its prefill is taken to end after this long.
    pub expected_prefill: Duration,
    /// The replica must register the adapter first: see [`Loader`](crate::adapters::Loader).
    pub must_load_adapter: bool,
    /// Every eligible candidate's figures, if the request asked for them.
    pub explanation: Option<Vec<Considered>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// A 429: the request cannot start by its deadline, or the queue is full.
    Overloaded { retry_after: Duration },
    /// A 503: no healthy replica is left that could serve it.
    NoHealthyReplica,
    /// For good: a prompt is larger than the KV cache of every replica.
    NeverFits { prompt_tokens: u64, kv_tokens: u64 },
}

/// One candidate's part in a decision. Times are in seconds.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Considered {
    pub replica: String,
    pub chosen: bool,
    pub cost: f64,
    pub obstacle: Option<Obstacle>,
    #[serde(flatten)]
    pub forecast: Forecast,
}

/// Decides on a request that has just arrived, or whose last attempt has just failed.
pub fn admit(pool: &Arc<Pool>, candidates: &[Candidate], request: &Request, now: Time) -> Admission {
    if pool.has_waiters_from(request.tier.priority) {
        let is_servable = candidates.iter().any(|candidate| is_eligible(candidate, request));
        return if is_servable { Admission::Wait } else { Admission::Refused(refusal(candidates, request)) };
    }
    match place(pool, candidates, request, &Standing::default(), now) {
        Placement::Granted(grant) => Admission::Granted(grant),
        Placement::Blocked(_) => Admission::Wait,
        Placement::Refused(refusal) => Admission::Refused(refusal),
    }
}

/// Whether every healthy replica would miss one of the tier's targets even with nothing else to do.
pub fn is_out_of_reach(candidates: &[Candidate], tier: &Tier) -> bool {
    let reaches = |candidate: &Candidate| {
        let speed = candidate.replica.speed();
        let ttft = speed.step_base + speed.prefill_per_token * TTFT_PROMPT_TOKENS as f64;
        tier.tpot.is_none_or(|target| policy::reaches_tpot(speed, target.as_secs_f64()))
            && tier.ttft.is_none_or(|target| ttft <= target.as_secs_f64())
    };
    let mut healthy = candidates.iter().filter(|candidate| candidate.healthy).peekable();
    healthy.peek().is_some() && !healthy.any(reaches)
}

/// What the queue adds to a request.
#[derive(Default)]
pub(crate) struct Standing<'a> {
    /// Replicas that are kept for requests ahead of it.
    pub reserved: &'a [ReplicaId],
}

pub(crate) enum Placement {
    Granted(Grant),
    /// With the replica that it had best wait for, unless others have reserved them all.
    Blocked(Option<Blocked>),
    Refused(Refusal),
}

pub(crate) struct Blocked {
    pub replica: ReplicaId,
    pub obstacle: Obstacle,
    pub forecast: Forecast,
}

struct Choice<'a> {
    candidate: &'a Candidate,
    forecast: Forecast,
    obstacle: Option<Obstacle>,
    cost: f64,
}

pub(crate) fn place(
    pool: &Arc<Pool>,
    candidates: &[Candidate],
    request: &Request,
    standing: &Standing,
    now: Time,
) -> Placement {
    let policy = policy(pool, candidates, request, now);
    let home_key = home_key(request);
    for _ in 0..MAX_RACES {
        let mut choices = Vec::with_capacity(candidates.len());
        choices.extend(candidates.iter().filter(|candidate| is_eligible(candidate, request)).map(|candidate| {
            let cached_tokens = policy.question.cached_tokens(candidate);
            let forecast = policy.question.forecast(candidate, candidate.replica.ledger.load(), cached_tokens);
            let (obstacle, cost) = (policy.obstacle(candidate, &forecast), policy.cost(candidate, &forecast));
            Choice { candidate, forecast, obstacle, cost }
        }));
        // A rendezvous hash breaks near ties, so that separate gateways agree.
        let home = choices.iter_mut().max_by_key(|choice| mix(home_key, choice.candidate.replica.name_hash));
        let Some(home) = home else { return Placement::Refused(refusal(candidates, request)) };
        home.cost *= 0.97;

        let free = choices.iter().filter(|choice| !standing.reserved.contains(&choice.candidate.replica.id));
        let best =
            free.min_by(|a, b| (a.obstacle.is_some().cmp(&b.obstacle.is_some())).then(a.cost.total_cmp(&b.cost)));
        let Some(best) = best else { break };
        if let Some(obstacle) = best.obstacle {
            let (replica, forecast) = (best.candidate.replica.id, best.forecast);
            return Placement::Blocked(Some(Blocked { replica, obstacle, forecast }));
        }
        if let Some(mut grant) = charge(pool, &policy, best) {
            grant.explanation = request.explain.then(|| choices.iter().map(|choice| explain(choice, best)).collect());
            return Placement::Granted(grant);
        }
    }
    Placement::Blocked(None)
}

fn policy<'a>(pool: &Pool, candidates: &[Candidate], request: &'a Request, now: Time) -> Policy<'a> {
    let (mut healthy, mut scraped, mut own_sequences, mut foreign) = (0u64, 0, 0, Foreign::default());
    for candidate in candidates.iter().filter(|candidate| candidate.healthy) {
        healthy += 1;
        own_sequences += candidate.replica.ledger.load().sequences;
        if let Some(observed) = candidate.observed_at(now) {
            scraped += 1;
            foreign.sequences += observed.foreign.sequences;
            foreign.kv_tokens = foreign.kv_tokens.saturating_add(observed.foreign.kv_tokens);
        }
    }
    let mean = |sum: u64| sum / scraped.max(1);
    let usual_foreign = Foreign { sequences: mean(foreign.sequences), kv_tokens: mean(foreign.kv_tokens), ..foreign };
    let (pool_ttft, pool_tpot) = pool.strictest_targets(&request.tier, now);
    Policy {
        question: Question {
            request,
            prompt_tokens: request.demand.prompt_tokens(),
            sequences: request.demand.sequences().clamp(1, MAX_SEQUENCES),
            output_tokens: pool.expected_output(request),
            usual_foreign,
            now,
        },
        headroom: pool.headroom(),
        pool_ttft,
        pool_tpot,
        mean_sequences: own_sequences as f64 / healthy.max(1) as f64 + usual_foreign.sequences as f64,
    }
}

/// Checks for room and charges in one step. `None` if another shard took the room.
fn charge(pool: &Arc<Pool>, policy: &Policy, Choice { candidate, forecast, .. }: &Choice) -> Option<Grant> {
    let Question { request, now, .. } = policy.question;
    let (replica, added) = (&candidate.replica, forecast.added);
    let slot = match request.adapter {
        Some(adapter) => Some(replica.slots.acquire(adapter.id, candidate.adapter_slots)?),
        None => None,
    };
    let is_ready = !forecast.must_load_adapter && forecast.adapter.is_none_or(|is| is == Residency::Resident);
    let prefill_tokens = (forecast.backlog + forecast.prefill) / replica.speed().prefill_per_token;
    let outlook = Outlook {
        prefill_tokens: is_ready.then_some(prefill_tokens),
        foreign_weight: forecast.foreign.weight(),
        output_class: OutputClass::of(request),
    };
    let (charge, before) = Charge::new(pool, replica, added, slot, outlook, now);
    if before != forecast.load {
        let again = policy.question.forecast(candidate, before, added.cached_tokens);
        if policy.obstacle(candidate, &again).is_some() {
            return None;
        }
    }
    charge.confirm();
    request.demand.prompts.iter().for_each(|prompt| candidate.prefixes.insert(prompt));
    candidate.prefixes.note_unknown_tokens(added.kv_tokens - policy.question.prompt_tokens);
    Some(Grant {
        charge,
        cached_tokens: added.cached_tokens,
        expected_prefill: seconds(forecast.ttft),
        must_load_adapter: forecast.must_load_adapter,
        explanation: None,
    })
}

fn explain(choice: &Choice, best: &Choice) -> Considered {
    let &Choice { candidate, forecast, obstacle, cost } = choice;
    Considered { replica: candidate.replica.name.clone(), chosen: std::ptr::eq(choice, best), cost, obstacle, forecast }
}

fn is_eligible(candidate: &Candidate, request: &Request) -> bool {
    candidate.healthy
        && !request.tried.contains(&candidate.replica.id)
        && request.adapter.is_none_or(|adapter| adapter.is_loadable || candidate.adapters.contains(&adapter.id))
        && could_hold(candidate, request)
}

/// The engine clamps the output to what fits, so only the prompt can be too large.
fn could_hold(candidate: &Candidate, request: &Request) -> bool {
    request.is_estimated || candidate.capacity.is_none_or(|capacity| longest_prompt(request) < capacity.kv_tokens)
}

fn longest_prompt(request: &Request) -> u64 {
    request.demand.prompts.iter().map(|prompt| prompt.tokens.into()).max().unwrap_or(0)
}

/// Why no candidate is eligible.
fn refusal(candidates: &[Candidate], request: &Request) -> Refusal {
    let largest = candidates.iter().filter_map(|candidate| candidate.capacity).map(|capacity| capacity.kv_tokens).max();
    match largest.filter(|_| !candidates.iter().any(|candidate| could_hold(candidate, request))) {
        Some(kv_tokens) => Refusal::NeverFits { prompt_tokens: longest_prompt(request), kv_tokens },
        None => Refusal::NoHealthyReplica,
    }
}

/// What the requests that belong together have in common: their adapter, or how they begin.
fn home_key(request: &Request) -> u64 {
    let start = || request.demand.prompts.first()?.hashes.iter().take(HOME_BLOCKS).next_back().copied();
    request.adapter.map(|adapter| adapter.id.bits().into()).or_else(start).unwrap_or(0)
}
