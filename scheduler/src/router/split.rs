//! A request's prefill on one engine and its answer on another, as further choices in the same cost.

use std::cmp::Ordering;

use super::choice::Choice;
use super::cost::{self, PREFILL_WEIGHT};
use super::eligible::{Eligibility, untested_for};
use super::forecast::{Forecast, Question};
use super::gate::Gate;
use super::survey::Survey;
use crate::candidate::Candidate;
use crate::engine::{Role, Rotation};
use crate::ledger::Load;
use crate::request::Splitting;

/// A split request waits for a step on two engines, and either may take on a long prefill meanwhile. No forecast
/// shows that, so it has a price in seconds.
/// Simulated capacity on Azure, with two prefill replicas: 36.1 requests/s, and 10.9 without this.
const SECOND_WAIT: f64 = 1.0;

/// The engine that would prefill the request, if it were split.
pub(super) struct Prefiller<'a> {
    pub choice: Choice<'a>,
    /// The engine is in doubt, and gets the request to show that it is well.
    pub is_tested: bool,
}

impl<'a> Prefiller<'a> {
    pub fn find(
        question: &Question<'a>,
        eligibility: &Eligibility,
        gate: &Gate,
        cached_tokens: &[u64],
    ) -> Option<Self> {
        if question.request.splitting == Splitting::Never {
            return None;
        }
        let candidates = question.candidates.iter().zip(cached_tokens);
        candidates
            .filter(|(candidate, _)| eligibility.allows_as(Role::Prefill, candidate))
            .filter_map(|(candidate, &cached_tokens)| Self::if_open(candidate, cached_tokens, question, gate))
            .min_by(Self::tested_then_cheapest)
    }

    fn if_open(candidate: &'a Candidate, cached_tokens: u64, question: &Question, gate: &Gate) -> Option<Self> {
        let Question { pool, request, now, .. } = *question;
        let mut forecast = question.forecast(candidate, candidate.engine.ledger.total_load(), cached_tokens);
        forecast.added.kv_tokens = question.prompt_tokens;
        let is_tested = untested_for(candidate, request, pool.attempts(), now).is_some();
        let is_open = gate.has_room(&forecast) && (is_tested || candidate.rotation == Rotation::In);
        if !is_open {
            return None;
        }
        // The request's prefill also holds up whoever comes next.
        let cost = forecast.ttft + forecast.prefill + f64::from(candidate.failures);
        Some(Self { choice: Choice { cost, ..Choice::new(candidate, forecast) }, is_tested })
    }

    fn tested_then_cheapest(a: &Self, b: &Self) -> Ordering {
        b.is_tested.cmp(&a.is_tested).then(a.choice.cost.total_cmp(&b.choice.cost))
    }

    /// What `whole` becomes when its engine is spared the prefill.
    pub fn forecast(&self, question: &Question, whole: Forecast) -> Forecast {
        let own = &self.choice.forecast;
        let transfer = question.pool.transfer().time(question.uncached_tokens(&whole) as f64);
        Forecast {
            added: Load { prefill_tokens: 0, ..whole.added },
            backlog: whole.backlog + own.backlog,
            prefill: 0.0,
            transfer,
            ttft: whole.ttft - whole.prefill + own.ttft + transfer,
            ..whole
        }
    }

    /// Gives each of the priced `choices` a twin that is split.
    pub fn add_choices(&self, choices: &mut Vec<Choice<'a>>, question: &Question, survey: &Survey) {
        let twin = |whole: &Choice<'a>| Choice {
            is_split: true,
            ..Choice::new(whole.candidate, self.forecast(question, whole.forecast))
        };
        let mut twins = Vec::from_iter(choices.iter().map(twin));
        cost::price(&mut twins, question, survey);
        for (twin, whole) in twins.iter_mut().zip(&*choices) {
            // The cost of a short prefill left out the part that no unsplit choice would spare.
            let spared = if whole.forecast.is_long() { 0.0 } else { PREFILL_WEIGHT * survey.least_prefill };
            twin.cost +=
                self.choice.cost - self.choice.forecast.backlog + twin.forecast.transfer + SECOND_WAIT - spared;
        }
        if self.is_tested || question.request.splitting == Splitting::Always {
            choices.clear();
        }
        choices.append(&mut twins);
    }
}
