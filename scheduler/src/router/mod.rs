//! Admits a request to the engine where it costs least, or says why not.
//!
//! Any shard may call [`admit`], which takes no lock. Each candidate gets a [`Forecast`]; the gate
//! looks in it for an [`Obstacle`]; and the cheapest open engine is charged. If another shard got
//! there first, the check is made again with its load, and the charge undone if it fails.

mod choice;
mod cost;
mod eligible;
mod forecast;
mod gate;
mod grant;
mod grounds;
mod home;
mod leeway;
mod split;
mod survey;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use choice::Choice;
pub use choice::{Considered, Obstacle};
use eligible::{Eligibility, untested_for};
pub use forecast::Forecast;
pub(crate) use forecast::MAX_PREFILL_SHARE;
use forecast::Question;
use gate::Gate;
pub(crate) use gate::{Strictness, reaches_tpot};
pub use grant::Grant;
pub use grounds::{Grounds, Reason};
use home::Home;
use split::Prefiller;
use survey::Survey;

use crate::Time;
use crate::background::Shortage;
use crate::candidate::Candidate;
use crate::engine::{EngineId, Role, Rotation};
use crate::request::{Request, TTFT_PROMPT_TOKENS, Tier};
use crate::scheduler::Scheduler;

/// Lost races after which a request takes a ticket.
const MAX_RACES: usize = 4;

#[expect(clippy::large_enum_variant, reason = "a grant is the usual case, and is not worth an allocation")]
pub enum Admission {
    Granted(Grant),
    /// Take a ticket in the pool's [`Queue`](crate::queue::Queue).
    Wait,
    Refused(Refusal),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Refusal {
    /// A 429: the request cannot start by its deadline, or the queue is full. With no `obstacle`, its turn never came.
    Overloaded { retry_after: Duration, obstacle: Option<Obstacle> },
    /// A 503: no healthy engine is left that could serve it.
    NoHealthyReplica,
    /// For good: a prompt is larger than the KV cache of every engine.
    NeverFits { prompt_tokens: u64, kv_tokens: u64 },
}

/// Decides on a request that has just arrived, or whose last attempt has just failed.
pub fn admit(pool: &Arc<Scheduler>, candidates: &[Candidate], request: &Request, now: Time) -> Admission {
    pool.note_offer(request);
    if pool.waiters.any_from(request.tier.priority) {
        let eligibility = Eligibility::new(candidates, request, pool.expected_output(request));
        if candidates.iter().any(|candidate| eligibility.allows(candidate)) {
            return Admission::Wait;
        }
        return without_engine(&eligibility, candidates, request).into();
    }
    let is_overloaded = pool.refuses(request.class(), now);
    let strictness = if is_overloaded { Strictness::Overload } else { Strictness::Calm };
    place(pool, candidates, request, &[], strictness, now).into()
}

/// Whether an engine other than `own` could take the request, and shows signs of life.
pub fn has_other_engine(
    pool: &Scheduler,
    candidates: &[Candidate],
    request: &Request,
    own: EngineId,
    now: Time,
) -> bool {
    let eligibility = Eligibility::new(candidates, request, pool.expected_output(request));
    let mut others = candidates.iter().filter(|candidate| candidate.engine.id != own);
    others.any(|candidate| candidate.is_live(now) && eligibility.allows_as(Role::Decode, candidate))
}

/// Whether an engine could take the request that has not just failed another.
pub fn has_sound_engine(pool: &Scheduler, candidates: &[Candidate], request: &Request, now: Time) -> bool {
    let eligibility = Eligibility::new(candidates, request, pool.expected_output(request));
    let mut allowed = candidates.iter().filter(|candidate| eligibility.allows(candidate));
    allowed.any(|candidate| candidate.is_live(now) && !candidate.engine.vitals.has_just_failed())
}

/// Whether most healthy engines would miss one of the tier's targets even with nothing else to do.
pub fn is_out_of_reach(candidates: &[Candidate], tier: &Tier) -> bool {
    let reaches = |candidate: &Candidate| {
        let speed = candidate.speed;
        let ttft = speed.step_base + speed.prefill_per_token * TTFT_PROMPT_TOKENS as f64;
        let reaches_tpot = tier.tpot.is_none_or(|target| reaches_tpot(speed.step_base, target.as_secs_f64()));
        let reaches_ttft = tier.ttft.is_none_or(|target| ttft <= target.as_secs_f64());
        reaches_tpot && reaches_ttft
    };
    let healthy = || candidates.iter().filter(|candidate| candidate.can_answer());
    2 * healthy().filter(|candidate| reaches(candidate)).count() < healthy().count()
}

#[expect(clippy::large_enum_variant, reason = "a grant is the usual case, and is not worth an allocation")]
pub(crate) enum Placement {
    Granted(Grant),
    /// With the engine to keep for the request, if it waits for room that others could take.
    Blocked {
        reserve: Option<EngineId>,
        obstacle: Option<Obstacle>,
        /// Where background work is in the request's way.
        reclaim: Option<(EngineId, Shortage)>,
    },
    /// Sessions fill the caches, and the request may be one's turn. Only the queue can look that up.
    Turn,
    Refused(Refusal),
}

impl From<Placement> for Admission {
    fn from(placement: Placement) -> Self {
        match placement {
            Placement::Granted(grant) => Self::Granted(grant),
            Placement::Blocked { .. } | Placement::Turn => Self::Wait,
            Placement::Refused(refusal) => Self::Refused(refusal),
        }
    }
}

/// `reserved` engines are kept for requests ahead of this one.
pub(crate) fn place(
    pool: &Arc<Scheduler>,
    candidates: &[Candidate],
    request: &Request,
    reserved: &[EngineId],
    strictness: Strictness,
    now: Time,
) -> Placement {
    let may_hold = pool.sessions.may_hold(request);
    if may_hold && request.recall.is_none() {
        return Placement::Turn;
    }
    let question = Question::new(pool, candidates, request, now);
    let eligibility = Eligibility::new(candidates, request, question.output_tokens);
    let cached_tokens = question.cached_tokens();
    for _ in 0..MAX_RACES {
        let mut choices = eligible_choices(&question, &eligibility, &cached_tokens);
        let engines = choices.len();
        if engines == 0 {
            return without_engine(&eligibility, candidates, request);
        }
        let survey = Survey::of(&choices);
        let gate = Gate::new(&question, &survey, strictness);
        cost::price(&mut choices, &question, &survey);
        let home =
            if may_hold && strictness != Strictness::LastChance { Home::find(&choices, &question) } else { None };
        let prefiller = Prefiller::find(&question, &eligibility, &gate, &cached_tokens);
        if let Some(prefiller) = &prefiller {
            prefiller.add_choices(&mut choices, &question, &survey);
        }
        // Usually the cheapest is open, and the gate need not look at the rest.
        if request.explain || home.is_some() || !reserved.is_empty() || !is_cheapest_open(&choices, &gate) {
            gate.find_obstacles(&mut choices, &question);
        }
        if let Some(home) = &home {
            home.close_others(&mut choices, &question);
        }

        let unreserved = || choices.iter().filter(|choice| !reserved.contains(&choice.candidate.engine.id));
        let cheapest = unreserved().filter(|choice| choice.obstacle.is_none()).min_by(Choice::by_cost);
        let turns = if cheapest.is_some() { engines as u64 - 1 } else { 0 };
        let tested = unreserved().find(|choice| is_due_a_test(choice, &question, &gate, turns));
        let Some(best) = tested.or(cheapest) else {
            let obstacle = unreserved().min_by(Choice::by_cost).and_then(|choice| choice.obstacle);
            let worth_keeping = unreserved().filter(|it| it.obstacle != Some(Obstacle::Detour));
            let reclaim = if request.is_background() { None } else { to_reclaim(unreserved()) };
            return Placement::Blocked { reserve: to_reserve(worth_keeping), obstacle, reclaim };
        };

        let reason = if tested.is_some() { Reason::Test } else { grounds::reason(best, &choices) };
        let prefiller = if best.is_split { prefiller.as_ref() } else { None };
        let Some(mut grant) = grant::grant(&question, &gate, best, reason, prefiller) else { continue };
        if request.explain {
            grant.explanation = Some(choices.iter().map(|choice| choice.explain(best)).collect());
        }
        return Placement::Granted(grant);
    }
    Placement::Blocked { reserve: None, obstacle: None, reclaim: None }
}

/// Whether [`place`] would grant the request now, or refuse it for good.
pub(crate) fn is_placeable(
    pool: &Arc<Scheduler>,
    candidates: &[Candidate],
    request: &Request,
    strictness: Strictness,
    now: Time,
) -> bool {
    let question = Question::new(pool, candidates, request, now);
    let eligibility = Eligibility::new(candidates, request, question.output_tokens);
    let choices = eligible_choices(&question, &eligibility, &question.cached_tokens());
    let gate = Gate::new(&question, &Survey::of(&choices), strictness);
    choices.is_empty() || choices.iter().any(|choice| gate.obstacle(&choice.forecast).is_none())
}

/// `cached_tokens` has a count for each candidate.
fn eligible_choices<'a>(question: &Question<'a>, eligibility: &Eligibility, cached_tokens: &[u64]) -> Vec<Choice<'a>> {
    let mut choices = Vec::with_capacity(question.candidates.len());
    for (candidate, &cached_tokens) in question.candidates.iter().zip(cached_tokens) {
        if eligibility.allows(candidate) {
            let forecast = question.forecast(candidate, candidate.engine.ledger.total_load(), cached_tokens);
            choices.push(Choice::new(candidate, forecast));
        }
    }
    choices
}

fn is_cheapest_open(choices: &[Choice], gate: &Gate) -> bool {
    let Some(cheapest) = choices.iter().min_by(Choice::by_cost) else { return false };
    cheapest.candidate.rotation == Rotation::In && gate.obstacle(&cheapest.forecast).is_none()
}

/// Whether the engine is in doubt, and the others have had their `turns` since its last request.
fn is_due_a_test(choice: &Choice, question: &Question, gate: &Gate, turns: u64) -> bool {
    let Question { pool, request, now, .. } = *question;
    // A request that has failed once is not put at risk again.
    if request.is_retry {
        return false;
    }
    let Some(attempts) = untested_for(choice.candidate, request, pool.attempts(), now) else { return false };
    attempts >= turns && gate.has_room(&choice.forecast)
}

fn without_engine(eligibility: &Eligibility, candidates: &[Candidate], request: &Request) -> Placement {
    match eligibility.refusal(candidates) {
        Refusal::NoHealthyReplica if request.awaits_engine => {
            Placement::Blocked { reserve: None, obstacle: Some(Obstacle::NoEngine), reclaim: None }
        }
        refusal => Placement::Refused(refusal),
    }
}

/// Of the engines that lack only room or a slot, the one that will have it first.
fn to_reserve<'a>(choices: impl Iterator<Item = &'a Choice<'a>>) -> Option<EngineId> {
    let lacks_room = |choice: &Choice| matches!(choice.obstacle, Some(Obstacle::KvRoom | Obstacle::AdapterSlot));
    let fullness = |choice: &Choice| choice.forecast.kv_usage.unwrap_or(0.0);
    let emptiest = choices.min_by(|a, b| fullness(a).total_cmp(&fullness(b)))?;
    lacks_room(emptiest).then_some(emptiest.candidate.engine.id)
}

/// The cheapest engine that less background work would open, and what it lacks.
fn to_reclaim<'a>(choices: impl Iterator<Item = &'a Choice<'a>>) -> Option<(EngineId, Shortage)> {
    let with_shortage = choices.filter_map(|choice| Some((choice, shortage_of(choice)?)));
    let (cheapest, shortage) = with_shortage.min_by(|(a, _), (b, _)| Choice::by_cost(a, b))?;
    Some((cheapest.candidate.engine.id, shortage))
}

fn shortage_of(choice: &Choice) -> Option<Shortage> {
    let ledger = &choice.candidate.engine.ledger;
    if ledger.background_weight() <= ledger.fixed_weight() {
        return None;
    }
    match choice.obstacle? {
        Obstacle::KvRoom => Some(Shortage::Memory),
        Obstacle::AdapterSlot => Some(Shortage::AdapterSlot),
        Obstacle::Saturated if choice.forecast.has_queue => Some(Shortage::Sequences),
        Obstacle::Saturated | Obstacle::Tpot => Some(Shortage::Steps),
        _ => None,
    }
}
