//! Keeps a session's turn on the engine that has its history, while caches are full of [sessions](crate::sessions).

use super::choice::{Choice, Obstacle};
use super::forecast::Question;

/// The best of the engines that have nearly all of a turn.
pub(super) struct Home {
    cost: f64,
    /// An engine that would have to prefill more is not the turn's own.
    most_uncached_tokens: u64,
}

impl Home {
    pub fn find(choices: &[Choice], question: &Question) -> Option<Self> {
        let cold_tokens = question.pool.sessions.cold_tokens();
        let is_home = |Choice { candidate, forecast, .. }: &&Choice| {
            question.uncached_tokens(forecast) <= cold_tokens && candidate.is_sound(question.now)
        };
        let best = choices.iter().filter(is_home).min_by(Choice::by_cost)?;
        Some(Self { cost: best.cost, most_uncached_tokens: question.uncached_tokens(&best.forecast) + cold_tokens })
    }

    /// A move is worth it only to an engine that has room for the history, and costs less than waiting has.
    pub fn close_others(&self, choices: &mut [Choice], question: &Question) {
        let waited = question.now.saturating_sub(question.request.since).as_secs_f64();
        for choice in choices {
            let is_move = question.uncached_tokens(&choice.forecast) > self.most_uncached_tokens;
            if is_move && (choice.candidate.is_crowded || choice.cost > self.cost + waited) {
                choice.obstacle = Some(Obstacle::Detour);
            }
        }
    }
}
