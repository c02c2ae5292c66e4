//! Which engines a request could go to at all, whatever their load.

use std::time::Duration;

use super::Refusal;
use crate::Time;
use crate::candidate::Candidate;
use crate::engine::{EngineId, Role, Rotation};
use crate::request::Request;

/// An engine with failures loses its traffic, and one on trial has none. Each gets a test this often, if
/// the others have had their turns meanwhile. A trial is slower, so that its last test has shown its result.
const TEST_INTERVAL: Duration = Duration::from_secs(1);
const TRIAL_INTERVAL: Duration = Duration::from_secs(2);

pub(super) struct Eligibility<'a> {
    request: &'a Request,
    longest_prompt: u32,
    /// The least context that an engine must have.
    context: u32,
    /// The one engine that is allowed, if the request [returns to it](Request::returns_to).
    only: Option<EngineId>,
}

impl<'a> Eligibility<'a> {
    pub fn new(candidates: &[Candidate], request: &'a Request, expected_output: u32) -> Self {
        let longest_prompt = request.demand.prompts.iter().map(|prompt| prompt.tokens).max().unwrap_or(0);
        let mut eligibility = Self { request, longest_prompt, context: 0, only: None };
        let with_answer = longest_prompt.saturating_add(request.demand.output_limit.unwrap_or(expected_output));
        eligibility.context = eligibility.least_context(candidates, with_answer);
        if let Some(id) = request.returns_to
            && candidates.iter().any(|it| it.engine.id == id && eligibility.allows(it))
        {
            eligibility.only = Some(id);
        }
        eligibility
    }

    /// What fits nowhere goes to the longest context, where the engine clamps it or says why not.
    fn least_context(&self, candidates: &[Candidate], with_answer: u32) -> u32 {
        let context = |candidate: &Candidate| candidate.context.unwrap_or(u32::MAX);
        if candidates.iter().all(|candidate| context(candidate) >= with_answer) {
            return 0;
        }
        let longest = candidates.iter().map(context).max().unwrap_or(0);
        let longest_usable = candidates.iter().filter(|it| self.allows(it)).map(context).max().unwrap_or(0);
        let for_answer = with_answer.min(longest_usable);
        let for_prompt = self.longest_prompt.saturating_add(1).min(longest);
        for_answer.max(for_prompt)
    }

    pub fn allows(&self, candidate: &Candidate) -> bool {
        self.allows_as(Role::Decode, candidate) && self.only.is_none_or(|id| id == candidate.engine.id)
    }

    pub fn allows_as(&self, role: Role, candidate: &Candidate) -> bool {
        candidate.is_serving()
            && candidate.role == role
            && candidate.context.is_none_or(|context| context >= self.context)
            && !self.request.tried.contains(&candidate.engine.id)
            && self.could_hold(candidate)
    }

    /// Why no candidate is allowed.
    pub fn refusal(&self, candidates: &[Candidate]) -> Refusal {
        if candidates.iter().any(|candidate| self.could_hold(candidate)) {
            return Refusal::NoHealthyReplica;
        }
        let largest = candidates.iter().filter_map(|it| it.capacity).map(|capacity| capacity.kv_tokens).max();
        match largest {
            Some(kv_tokens) => Refusal::NeverFits { prompt_tokens: self.longest_prompt.into(), kv_tokens },
            None => Refusal::NoHealthyReplica,
        }
    }

    /// The engine clamps the output to what fits, so only the prompt can be too large.
    fn could_hold(&self, candidate: &Candidate) -> bool {
        self.request.is_estimated || candidate.capacity.is_none_or(|it| u64::from(self.longest_prompt) < it.kv_tokens)
    }
}

/// If the engine is in doubt and has had nothing for a while: the pool's attempts since its last.
pub(super) fn untested_for(candidate: &Candidate, request: &Request, attempts: u64, now: Time) -> Option<u64> {
    // An unstreamed test shows nothing until its end, so one at a time is all that is put at risk.
    if candidate.rotation == Rotation::Trial && !request.is_streamed && candidate.engine.ledger.open_attempts() > 0 {
        return None;
    }
    let interval = if candidate.rotation == Rotation::Trial {
        TRIAL_INTERVAL
    } else if candidate.failures > 0 {
        TEST_INTERVAL
    } else {
        return None;
    };
    let ledger = &candidate.engine.ledger;
    if now < ledger.last_sent() + interval {
        return None;
    }
    Some(attempts.saturating_sub(ledger.last_attempt()))
}
