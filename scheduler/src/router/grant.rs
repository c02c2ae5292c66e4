//! Charges the engines that have been chosen.

use std::time::Duration;

use super::choice::{Choice, Considered};
use super::forecast::{Forecast, Question};
use super::gate::Gate;
use super::grounds::{Grounds, Reason};
use super::split::Prefiller;
use crate::adapters::Residency;
use crate::attempt::{Attempt, Booking, Charge, Outlook};
use crate::candidate::Candidate;
use crate::feedback::{AttemptTag, Fetch, TpotTarget};
use crate::mix;
use crate::scheduler::OutputClass;
use crate::sessions::{OpenTurn, Stage};
use crate::speed::Transfer;

/// More than nearly any one answer.
const MAX_FORECAST_OUTPUT_TOKENS: u64 = 4096;
/// Later requests may overtake one whose adapter is being read, or waits for a slot, for this long.
const ADAPTER_WAIT: Duration = Duration::from_secs(30);

pub struct Grant {
    pub attempt: Attempt,
    pub grounds: Grounds,
    /// If the request is split, `attempt` only prefills it, and this is its room on the engine that answers.
    pub second_leg: Option<Box<(Booking, Grounds)>>,
    /// The engine must register the adapter first: see [`Loader`](crate::loader::Loader).
    pub must_load_adapter: bool,
    /// Every eligible candidate's figures, if the request asked for them.
    pub explanation: Option<Vec<Considered>>,
}

/// Checks for room and charges in one step. `None` if another shard took the room.
pub(super) fn grant(
    question: &Question,
    gate: &Gate,
    best: &Choice,
    reason: Reason,
    prefiller: Option<&Prefiller>,
) -> Option<Grant> {
    let Choice { candidate, forecast, .. } = best;
    let Question { pool, request, now, .. } = *question;
    let slot = match request.adapter {
        Some(adapter) => Some(candidate.engine.slots.acquire(adapter, 1, candidate.adapter_slots)?),
        None => None,
    };
    let (mut charge, before) = Charge::new(pool, &candidate.engine, forecast.added, slot, now);
    let whole = || question.forecast(candidate, before, forecast.added.cached_tokens);
    let has_raced = before != forecast.load;
    if has_raced {
        let anew = match prefiller {
            Some(prefiller) => prefiller.forecast(question, whole()),
            None => whole(),
        };
        if gate.obstacle(&anew).is_some() {
            return None;
        }
    }
    pool.note_grant(request);
    if request.is_background() {
        charge.count_as_background(request.has_used_its_stops(), now);
    }
    charge.turn = open_turn(question, candidate, forecast);

    let must_load_adapter = forecast.must_load_adapter;
    let Some(prefiller) = prefiller else {
        let outlook = outlook(question, gate, candidate, forecast);
        let attempt = book(question, candidate, charge, outlook).begin(now);
        let grounds = Grounds::new(forecast, reason).with_history(request.recall);
        return Some(Grant { attempt, grounds, second_leg: None, must_load_adapter, explanation: None });
    };

    let whole = whole();
    let first = &prefiller.choice.forecast;
    let rest = Forecast { backlog: whole.backlog, ttft: forecast.ttft - first.ttft, ..*forecast };
    let fetch = Fetch {
        tokens: question.uncached_tokens(&whole) as f64,
        other_seconds: whole.ttft - whole.prefill - whole.overdue,
    };
    let answering = Outlook {
        fetch: Some(fetch),
        prefill_tokens: None,
        promised_ttft: None,
        preparation: request.preparation + Transfer::HANDSHAKE,
        ..outlook(question, gate, candidate, &rest)
    };
    let booking = book(question, candidate, charge, answering);
    let attempt = begin_prefill(question, gate, &prefiller.choice);
    Some(Grant {
        attempt,
        grounds: Grounds::new(first, if prefiller.is_tested { Reason::Test } else { Reason::Split }),
        second_leg: Some(Box::new((booking, Grounds::new(&rest, reason)))),
        must_load_adapter,
        explanation: None,
    })
}

fn open_turn(question: &Question, candidate: &Candidate, forecast: &Forecast) -> Option<Box<OpenTurn>> {
    let Question { pool, request, .. } = *question;
    // A split request's own forecast has no prefill, but its KV evicts as much.
    let uncached_tokens = question.uncached_tokens(forecast);
    let speed = forecast.speed;
    let seconds = |tokens, cached| (speed.weigh_prefill(tokens, cached) as f64 * speed.prefill_per_token) as f32;
    let stage = Stage::Sent {
        engine: candidate.key,
        uncached_tokens: uncached_tokens.try_into().unwrap_or(u32::MAX),
        prefill_seconds: seconds(uncached_tokens, forecast.added.cached_tokens),
        cold_seconds: seconds(question.prompt_tokens, 0),
    };
    let turn = pool.sessions.turn(request, stage)?;
    pool.report_turn(turn.clone());
    let loaded_tokens = question.recall_on(candidate).map_or(0, |recall| recall.loaded_tokens);
    Some(Box::new(OpenTurn {
        turn,
        loaded_tokens: if loaded_tokens > pool.sessions.cold_tokens() { loaded_tokens } else { 0 },
        other_seconds: forecast.ttft - forecast.loading,
        first_token_seconds: None,
        cached_tokens: None,
    }))
}

/// The first leg of a split request.
fn begin_prefill(question: &Question, gate: &Gate, Choice { candidate, forecast, .. }: &Choice) -> Attempt {
    let (charge, _) = Charge::new(question.pool, &candidate.engine, forecast.added, None, question.now);
    // The prefill is sent unstreamed, but its one token is all of its answer.
    let outlook = Outlook { output_limit: 0, is_streamed: true, ..outlook(question, gate, candidate, forecast) };
    book(question, candidate, charge, outlook).begin(question.now)
}

fn book(question: &Question, candidate: &Candidate, charge: Charge, outlook: Outlook) -> Booking {
    let Question { pool, request, prompt_tokens, now, .. } = *question;
    let number = pool.traffic.note_attempt(charge.held, prompt_tokens);
    for prompt in &request.demand.prompts {
        candidate.prefixes.insert(prompt);
    }
    // The engine may yet refuse the request for free, so no one request may age the map by much.
    let output_tokens = (charge.held.kv_tokens - prompt_tokens).min(MAX_FORECAST_OUTPUT_TOKENS);
    candidate.prefixes.note_unknown_tokens(output_tokens);
    pool.others.note_placement(candidate.key, &request.demand, output_tokens);
    let last_block = request.demand.prompts.first().and_then(|prompt| prompt.hashes.last()).copied().unwrap_or(0);
    let prompt = mix(mix(request.tenant.0, last_block), prompt_tokens);
    let tag = AttemptTag { engine: candidate.engine.id, number, tenant: request.tenant, prompt, sent: now };
    Booking { charge, tag, outlook }
}

fn outlook(question: &Question, gate: &Gate, candidate: &Candidate, forecast: &Forecast) -> Outlook {
    let Question { request, prompt_tokens, .. } = *question;
    let has_slot = forecast.adapter.is_none_or(|residency| residency == Residency::Resident);
    let is_ready = has_slot && !forecast.must_load_adapter;
    let prefill_tokens = (forecast.backlog - forecast.overdue + forecast.prefill) / forecast.speed.prefill_per_token;
    // A gateway that we do not hear from may have put the prompt in that cache, which would pass for quick prefill.
    let is_much_foreign = forecast.foreign.sequences > forecast.load.sequences / 2;
    let has_little_cached = (forecast.added.cached_tokens as f64) < question.usual_hit() / 2.0;
    let may_be_cached = is_much_foreign && has_little_cached && !forecast.is_long();
    Outlook {
        speed: forecast.speed,
        ttft: forecast.ttft - forecast.overdue,
        tpot: forecast.tpot,
        promised_ttft: if request.patience.is_none() { gate.promised_ttft(forecast) } else { None },
        prefill_tokens: (is_ready && !may_be_cached && forecast.loading == 0.0).then_some(prefill_tokens),
        fetch: None,
        awaits_adapter: !is_ready,
        streams: forecast.sequences(),
        foreign_weight: forecast.foreign.weight(),
        is_shared: forecast.foreign.weight() > 0.0 || candidate.engine.ledger.others_load().sequences > 0,
        prompt_tokens,
        output_limit: request.demand.output_limit.unwrap_or(u32::MAX).min(candidate.context.unwrap_or(u32::MAX)),
        output_class: OutputClass::of(request),
        tpot_target: gate.reachable_tpot().map(|seconds| TpotTarget { seconds, class: request.class() }),
        is_streamed: request.is_streamed,
        hides_start: request.hides_start,
        may_give_way: request.is_background() && !request.has_used_its_stops(),
        preparation: if is_ready { request.preparation } else { request.preparation + ADAPTER_WAIT },
        expected_output: question.output_tokens,
    }
}
