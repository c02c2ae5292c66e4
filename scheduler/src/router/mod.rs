//! Admits a request to the replica where it costs least, or says why not.
//!
//! Any shard may call [`admit`], which takes no lock. Each candidate gets a [`Forecast`]; the gate
//! looks in it for an [`Obstacle`]; and the cheapest open replica is charged. If another shard got
//! there first, the check is made again with its load, and the charge undone if it fails.

mod cost;
mod forecast;
mod gate;
mod survey;
#[cfg(test)]
mod tests;

use std::cmp::Ordering;
use std::sync::Arc;
use std::time::Duration;

pub use forecast::Forecast;
use forecast::Question;
use gate::Gate;
pub use gate::Obstacle;
use survey::Survey;

use crate::adapters::Residency;
use crate::ledger::{Charge, Outlook};
use crate::pool::{OutputClass, Pool};
use crate::replica::{Candidate, ReplicaId};
use crate::request::{Request, TTFT_PROMPT_TOKENS, Tier};
use crate::{Time, seconds};

/// More than nearly any one answer.
const MAX_FORECAST_OUTPUT_TOKENS: u64 = 4096;
/// Lost races after which a request takes a ticket.
const MAX_RACES: usize = 4;
/// In a hot pool, a replica that costs this many seconds more than the best is not worth going to.
const MAX_DETOUR: f64 = 0.4;

pub enum Admission {
    Granted(Grant),
    /// Take a ticket in the pool's [`Queue`](crate::queue::Queue).
    Wait,
    Refused(Refusal),
}

pub struct Grant {
    pub charge: Charge,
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
    match place(pool, candidates, request, &QueuePlace::default(), now) {
        Placement::Granted(grant) => Admission::Granted(grant),
        Placement::Blocked { .. } | Placement::TooLate => Admission::Wait,
        Placement::Refused(refusal) => Admission::Refused(refusal),
    }
}

/// Whether every healthy replica would miss one of the tier's targets even with nothing else to do.
pub fn is_out_of_reach(candidates: &[Candidate], tier: &Tier) -> bool {
    let reaches = |candidate: &Candidate| {
        let speed = candidate.replica.speed();
        let ttft = speed.step_base + speed.prefill_per_token * TTFT_PROMPT_TOKENS as f64;
        tier.tpot.is_none_or(|target| gate::reaches_tpot(speed, target.as_secs_f64()))
            && tier.ttft.is_none_or(|target| ttft <= target.as_secs_f64())
    };
    let mut healthy = candidates.iter().filter(|candidate| candidate.healthy).peekable();
    healthy.peek().is_some() && !healthy.any(reaches)
}

/// What the queue knows of a request.
#[derive(Default)]
pub(crate) struct QueuePlace<'a> {
    /// Replicas that are kept for requests ahead of it.
    pub reserved: &'a [ReplicaId],
    /// Its tenant asks for far less than the one that fills the queue.
    pub is_light: bool,
}

pub(crate) enum Placement {
    Granted(Grant),
    /// With the replica to keep for it, if it waits for room that others could take.
    Blocked {
        reserve: Option<ReplicaId>,
    },
    /// Every replica's backlog outlasts its TTFT target, and waiting uses that up just as fast.
    TooLate,
    Refused(Refusal),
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
    queue_place: &QueuePlace,
    now: Time,
) -> Placement {
    let question = Question::new(pool, candidates, request, now);
    let cached_tokens = question.cached_tokens();
    for _ in 0..MAX_RACES {
        let mut choices = Vec::with_capacity(candidates.len());
        let eligible = candidates.iter().zip(&cached_tokens).filter(|(candidate, _)| is_eligible(candidate, request));
        for (candidate, &cached_tokens) in eligible {
            let forecast = question.forecast(candidate, candidate.replica.ledger.load(), cached_tokens);
            choices.push(Choice { candidate, forecast, obstacle: None, cost: 0.0 });
        }
        if choices.is_empty() {
            return Placement::Refused(refusal(candidates, request));
        }
        let survey = Survey::of(&choices);
        let gate = Gate::new(&question, &survey, queue_place.is_light);
        cost::price(&mut choices, &question, &survey);
        // Usually the cheapest is open, and the gate need not look at the rest.
        let is_open = |choice: &Choice| gate.obstacle(&choice.forecast).is_none();
        if request.explain || !queue_place.reserved.is_empty() || !choices.iter().min_by(by_cost).is_some_and(is_open) {
            find_obstacles(&mut choices, &gate);
        }

        let unreserved =
            || choices.iter().filter(|choice| !queue_place.reserved.contains(&choice.candidate.replica.id));
        let Some(best) = unreserved().filter(|choice| choice.obstacle.is_none()).min_by(by_cost) else {
            let is_too_late = choices.iter().all(|choice| choice.obstacle == Some(Obstacle::Ttft));
            return if is_too_late {
                Placement::TooLate
            } else {
                Placement::Blocked { reserve: to_reserve(unreserved()) }
            };
        };
        if let Some(mut grant) = charge(&question, &gate, best) {
            grant.explanation = request.explain.then(|| choices.iter().map(|choice| explain(choice, best)).collect());
            return Placement::Granted(grant);
        }
    }
    Placement::Blocked { reserve: None }
}

fn by_cost(a: &&Choice, b: &&Choice) -> Ordering {
    a.cost.total_cmp(&b.cost)
}

fn find_obstacles(choices: &mut [Choice], gate: &Gate) {
    choices.iter_mut().for_each(|choice| choice.obstacle = gate.obstacle(&choice.forecast));
    let worth_a_wait = choices
        .iter()
        .filter(|choice| matches!(choice.obstacle, Some(Obstacle::Tpot | Obstacle::KvRoom)))
        .min_by(by_cost);
    let Some(limit) = worth_a_wait.filter(|best| gate.is_hot(&best.forecast)).map(|best| best.cost + MAX_DETOUR) else {
        return;
    };
    for choice in choices.iter_mut().filter(|choice| choice.cost > limit && choice.forecast.sequences() > 0.0) {
        choice.obstacle.get_or_insert(Obstacle::Detour);
    }
}

/// Of the replicas that lack only room or a slot, the one that will have it first.
fn to_reserve<'a>(choices: impl Iterator<Item = &'a Choice<'a>>) -> Option<ReplicaId> {
    let lacks_room = |choice: &Choice| matches!(choice.obstacle, Some(Obstacle::KvRoom | Obstacle::AdapterSlot));
    let fullness = |choice: &Choice| choice.forecast.kv_usage.unwrap_or(0.0);
    let emptiest = choices.min_by(|a, b| fullness(a).total_cmp(&fullness(b)))?;
    lacks_room(emptiest).then_some(emptiest.candidate.replica.id)
}

/// Checks for room and charges in one step. `None` if another shard took the room.
fn charge(question: &Question, gate: &Gate, Choice { candidate, forecast, .. }: &Choice) -> Option<Grant> {
    let Question { pool, request, now, .. } = *question;
    let (replica, added) = (&candidate.replica, forecast.added);
    let slot = match request.adapter {
        Some(adapter) => Some(replica.slots.acquire(adapter, candidate.adapter_slots)?),
        None => None,
    };
    let is_ready = !forecast.must_load_adapter && forecast.adapter.is_none_or(|is| is == Residency::Resident);
    let prefill_tokens = (forecast.backlog + forecast.prefill) / forecast.speed.prefill_per_token;
    let outlook = Outlook {
        prefill_tokens: is_ready.then_some(prefill_tokens),
        foreign_weight: forecast.foreign.weight(),
        output_class: OutputClass::of(request),
    };
    let (charge, before) = Charge::new(pool, replica, added, slot, outlook, now);
    if before != forecast.load && gate.obstacle(&question.forecast(candidate, before, added.cached_tokens)).is_some() {
        return None;
    }
    charge.confirm();
    pool.note_grant(added.cached_tokens as f64 / question.prompt_tokens.max(1) as f64, now);
    request.demand.prompts.iter().for_each(|prompt| candidate.prefixes.insert(prompt));
    // The engine may yet refuse the request for free, so no one request may age the map by much.
    candidate.prefixes.note_unknown_tokens((added.kv_tokens - question.prompt_tokens).min(MAX_FORECAST_OUTPUT_TOKENS));
    Some(Grant {
        charge,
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
        && request.tried.iter().all(|&tried| tried != candidate.replica.id)
        && could_hold(candidate, request)
}

/// The engine clamps the output to what fits, so only the prompt can be too large.
fn could_hold(candidate: &Candidate, request: &Request) -> bool {
    let fits = |kv_tokens| request.demand.prompts.iter().all(|prompt| u64::from(prompt.tokens) < kv_tokens);
    request.is_estimated || candidate.capacity.is_none_or(|capacity| fits(capacity.kv_tokens))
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
