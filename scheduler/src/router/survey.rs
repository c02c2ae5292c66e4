//! The pool as a whole, with which each engine is compared.

use super::choice::Choice;
use crate::ledger::LONG_PREFILL_TOKENS;
use crate::median;

pub(super) struct Survey {
    /// The mean batch, in sequences and in [weight](crate::ledger::Load::weight).
    pub sequences: f64,
    pub weight: f64,
    /// The part of that batch which others sent.
    pub foreign_share: f64,
    /// The least seconds on any engine for the request's prefill.
    pub least_prefill: f64,
    /// The median seconds for an empty step. With the least, one engine that is misjudged would speak for all.
    pub usual_step: f64,
    /// Of the engines, those that have a long prefill's worth pending.
    pub stalled_share: f64,
}

impl Survey {
    pub fn of(choices: &[Choice]) -> Self {
        let mut sequences = 0.0;
        let mut weight = 0.0;
        let mut foreign = 0.0;
        let mut least_prefill = f64::INFINITY;
        let mut stalled = 0.0;
        let mut steps = Vec::with_capacity(choices.len());
        for Choice { forecast, .. } in choices {
            sequences += forecast.sequences();
            weight += forecast.weight();
            foreign += forecast.foreign.sequences as f64;
            least_prefill = least_prefill.min(forecast.prefill);
            stalled += f64::from(forecast.load.prefill_tokens > LONG_PREFILL_TOKENS);
            steps.push(forecast.speed.step_base);
        }
        let count = choices.len().max(1) as f64;
        Self {
            sequences: sequences / count,
            weight: weight / count,
            foreign_share: foreign / sequences.max(1.0),
            least_prefill,
            usual_step: median(&mut steps).unwrap_or(0.0),
            stalled_share: stalled / count,
        }
    }
}
