//! The pool as a whole, against which each replica is judged.

use super::Choice;
use crate::Time;
use crate::replica::Candidate;
use crate::scrape::Foreign;

/// One swamped replica counts for no more than this many times its step.
const MAX_SLOWDOWN: f64 = 2.5;

pub(super) struct Survey {
    /// The mean batch.
    pub sequences: f64,
    /// The part of it that other gateways sent.
    pub foreign_share: f64,
    /// The mean over running sequences, in seconds.
    pub tpot: f64,
}

impl Survey {
    pub fn of(choices: &[Choice]) -> Self {
        let (mut sequences, mut foreign, mut tpots) = (0.0, 0.0, 0.0);
        for Choice { forecast, .. } in choices {
            sequences += forecast.sequences();
            foreign += forecast.foreign.sequences as f64;
            tpots += forecast.sequences() * forecast.tpot.min(MAX_SLOWDOWN * forecast.step);
        }
        Self {
            sequences: sequences / choices.len().max(1) as f64,
            foreign_share: foreign / sequences.max(1.0),
            tpot: tpots / sequences.max(1.0),
        }
    }
}

/// Stands in where a replica's metrics cannot be read: it is as busy as its neighbours, not idle.
pub(super) fn usual_foreign(candidates: &[Candidate], now: Time) -> Foreign {
    let (mut scraped, mut sequences, mut kv_tokens) = (0, 0, 0u64);
    for observed in candidates.iter().filter(|candidate| candidate.healthy).filter_map(|c| c.observed_at(now)) {
        scraped += 1;
        sequences += observed.foreign.sequences;
        kv_tokens = kv_tokens.saturating_add(observed.foreign.kv_tokens);
    }
    Foreign { sequences: sequences / scraped.max(1), kv_tokens: kv_tokens / scraped.max(1), prefill_tokens: 0 }
}
