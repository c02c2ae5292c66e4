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
        Some(adapter) => Some(candidate.engine.slots.acquire(adapter, candidate.adapter_slots)?),
        None => None,
    };
    let (charge, before) = Charge::new(pool, &candidate.engine, forecast.added, slot, now);
    let whole = |load| question.forecast(candidate, load, forecast.added.cached_tokens);
    let now_forecast = || prefiller.map_or(whole(before), |prefiller| prefiller.forecast(question, whole(before)));
    if before != forecast.load && gate.obstacle(&now_forecast()).is_some() {
        return None;
    }
    pool.note_grant(request);
    let must_load_adapter = forecast.must_load_adapter;
    let Some(Prefiller { choice: first, is_tested }) = prefiller else {
        let attempt = book(question, candidate, charge, outlook(question, gate, candidate, forecast)).begin(now);
        return Some(Grant {
            attempt,
            grounds: Grounds::new(best, reason),
            second_leg: None,
            must_load_adapter,
            explanation: None,
        });
    };

    let whole = whole(before);
    let (tokens, other_seconds) = (whole.added.prefill_tokens as f64, whole.ttft - whole.prefill - whole.overdue);
    let rest = Forecast { backlog: whole.backlog, ttft: forecast.ttft - first.forecast.ttft, ..*forecast };
    let answering = Outlook {
        fetch: Some(Fetch { tokens, other_seconds }),
        prefill_tokens: None,
        promised_ttft: None,
        preparation: request.preparation + Transfer::HANDSHAKE,
        ..outlook(question, gate, candidate, &rest)
    };
    let second_leg =
        (book(question, candidate, charge, answering), Grounds::new(&Choice::new(candidate, rest), reason));
    let (charge, _) = Charge::new(pool, &first.candidate.engine, first.forecast.added, None, now);
    // It is sent unstreamed, but its one token is all of its answer.
    let prefilling =
        Outlook { output_limit: 0, is_streamed: true, ..outlook(question, gate, first.candidate, &first.forecast) };
    let attempt = book(question, first.candidate, charge, prefilling).begin(now);
    let grounds = Grounds::new(first, if *is_tested { Reason::Test } else { Reason::Split });
    Some(Grant { attempt, grounds, second_leg: Some(Box::new(second_leg)), must_load_adapter, explanation: None })
}

fn book(question: &Question, candidate: &Candidate, charge: Charge, outlook: Outlook) -> Booking {
    let Question { pool, request, prompt_tokens, now, .. } = *question;
    let attempt = pool.traffic.note_attempt(charge.held, prompt_tokens);
    request.demand.prompts.iter().for_each(|prompt| candidate.prefixes.insert(prompt));
    // The engine may yet refuse the request for free, so no one request may age the map by much.
    candidate.prefixes.note_unknown_tokens((charge.held.kv_tokens - prompt_tokens).min(MAX_FORECAST_OUTPUT_TOKENS));
    let end = request.demand.prompts.first().and_then(|prompt| prompt.hashes.last()).copied().unwrap_or(0);
    let prompt = mix(mix(request.tenant.0, end), prompt_tokens);
    let tag = AttemptTag { engine: candidate.engine.id, number: attempt, tenant: request.tenant, prompt, sent: now };
    Booking { charge, tag, outlook }
}

fn outlook(question: &Question, gate: &Gate, candidate: &Candidate, forecast: &Forecast) -> Outlook {
    let Question { request, prompt_tokens, .. } = *question;
    let is_ready = !forecast.must_load_adapter && forecast.adapter.is_none_or(|is| is == Residency::Resident);
    let prefill_tokens = (forecast.backlog - forecast.overdue + forecast.prefill) / forecast.speed.prefill_per_token;
    // Another gateway may have put the prompt in that cache, which would pass for quick prefill.
    let may_be_cached = forecast.foreign.sequences > forecast.load.sequences / 2
        && (forecast.added.cached_tokens as f64) < question.usual_hit() / 2.0
        && !forecast.is_long();
    Outlook {
        speed: forecast.speed,
        ttft: forecast.ttft - forecast.overdue,
        tpot: forecast.tpot,
        promised_ttft: gate.promised_ttft(forecast).filter(|_| request.patience.is_none()),
        prefill_tokens: (is_ready && !may_be_cached).then_some(prefill_tokens),
        fetch: None,
        awaits_adapter: !is_ready,
        streams: forecast.sequences(),
        foreign_weight: forecast.foreign.weight(),
        prompt_tokens,
        output_limit: request.demand.output_limit.unwrap_or(u32::MAX).min(candidate.context.unwrap_or(u32::MAX)),
        output_class: OutputClass::of(request),
        tpot_target: gate.reachable_tpot().map(|seconds| TpotTarget { seconds, class: request.class() }),
        is_streamed: request.is_streamed,
        hides_start: request.hides_start,
        preparation: if is_ready { request.preparation } else { request.preparation + ADAPTER_WAIT },
        expected_output: question.output_tokens,
    }
}
