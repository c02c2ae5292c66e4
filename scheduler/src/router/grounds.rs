//! Why an engine was chosen, in a form that is small enough to keep for every attempt.

use super::choice::Choice;
use super::cost::{CLOSE, PREFILL_WEIGHT, TPOT_WEIGHT};
use super::forecast::Forecast;
use crate::adapters::Residency;
use crate::request::Recall;

/// Prompts share this many tokens through their chat template alone.
const TEMPLATE_TOKENS: u64 = 32;

/// What most set the engine apart from the next best.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Reason {
    OnlyOne,
    /// The engine is in doubt, and gets a request now and then.
    Test,
    /// A cheaper one could not take the request.
    OtherWasFull,
    FewerFailures,
    Adapter,
    Cache,
    LessPrefill,
    LighterBatch,
    Faster,
    /// Long prefills gather on a few engines.
    LongPrefill,
    Zone,
    /// Any would have done.
    Tie,
    /// Prefill cost less there than on the engine that answers.
    Split,
}

/// Times are in seconds.
#[derive(Clone, Copy, Debug)]
pub struct Grounds {
    pub reason: Reason,
    /// The forecast of the first token, and three of its parts: the request's own prefill, that of those ahead, and a step.
    pub ttft: f32,
    pub prefill: f32,
    pub backlog: f32,
    pub step: f32,
    pub cached_tokens: u32,
    /// Whether the request waited for sessions to make room.
    pub was_held: bool,
    /// Of a session's earlier turns: what the engine lacked, and how long they had lain idle.
    pub lost_tokens: u32,
    pub idle: f32,
}

impl Grounds {
    pub(super) fn new(forecast: &Forecast, reason: Reason) -> Self {
        Self {
            reason,
            ttft: forecast.ttft as f32,
            prefill: (forecast.prefill + forecast.transfer + forecast.loading) as f32,
            backlog: (forecast.backlog - forecast.overdue) as f32,
            step: forecast.step as f32,
            cached_tokens: forecast.added.cached_tokens.try_into().unwrap_or(u32::MAX),
            was_held: false,
            lost_tokens: 0,
            idle: 0.0,
        }
    }

    pub(super) fn with_history(self, recall: Option<Recall>) -> Self {
        let Some(recall) = recall else { return self };
        let lost_tokens = recall.history_tokens.saturating_sub(self.cached_tokens);
        Self { lost_tokens, idle: recall.idle.as_secs_f32(), ..self }
    }
}

pub(super) fn reason(best: &Choice, choices: &[Choice]) -> Reason {
    let is_rival = |choice: &&Choice| choice.is_split == best.is_split && !std::ptr::eq(*choice, best);
    let Some(rival) = choices.iter().filter(is_rival).min_by(Choice::by_cost) else { return Reason::OnlyOne };
    if rival.cost < best.cost {
        return Reason::OtherWasFull;
    }
    let own = &best.forecast;
    let other = &rival.forecast;
    let has_adapter = |choice: &Choice| f64::from(choice.forecast.adapter == Some(Residency::Resident));
    let has_more_cached = own.added.cached_tokens > other.added.cached_tokens + TEMPLATE_TOKENS;
    let spared = own.added.cached_tokens.saturating_sub(other.added.cached_tokens) as f64 * own.speed.prefill_per_token;
    let by_cache = if has_more_cached { PREFILL_WEIGHT * spared } else { 0.0 };
    let steps = if own.weight() < other.weight() { Reason::LighterBatch } else { Reason::Faster };
    let advantages = [
        (Reason::FewerFailures, f64::from(rival.candidate.failures) - f64::from(best.candidate.failures)),
        (Reason::Adapter, has_adapter(best) - has_adapter(rival)),
        (Reason::Cache, by_cache),
        (Reason::LessPrefill, other.backlog - own.backlog),
        (steps, TPOT_WEIGHT * (other.tpot - own.tpot) + other.delay - own.delay),
    ];
    let is_telling = |(_, advantage): &(Reason, f64)| *advantage > (CLOSE - 1.0) * best.cost.abs();
    let largest = advantages.into_iter().filter(is_telling).max_by(|(_, a), (_, b)| a.total_cmp(b));
    if let Some((reason, _)) = largest {
        reason
    } else if own.is_long() {
        Reason::LongPrefill
    } else if best.candidate.is_local && !rival.candidate.is_local {
        Reason::Zone
    } else if own.sequences() < other.sequences() {
        Reason::LighterBatch
    } else {
        Reason::Tie
    }
}
