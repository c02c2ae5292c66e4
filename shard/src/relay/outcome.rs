//! What an attempt's end says of its replica.

use scheduler::Time;
use scheduler::attempt::{self, Attempt};
use scheduler::retry::Fault;

use super::stop::{Stop, fault_of};
use crate::api::error::Code;
use crate::api::event::Usage;

#[derive(Debug, PartialEq)]
pub enum AttemptOutcome {
    Completed(Option<Usage>),
    Failed(Fault),
    /// The replica had been sent the request and had shown no output, when its client left or its answer proved too large.
    Abandoned,
    /// The end says nothing of the replica.
    Inconclusive,
}

impl AttemptOutcome {
    /// `awaits_output` is for an attempt that was sent and has had no output.
    pub fn of(end: Result<Option<Usage>, &Stop>, uses_engine: bool, awaits_output: bool) -> Self {
        match end {
            Ok(usage) if uses_engine => Self::Completed(usage),
            Err(Stop::Error(error)) if fault_of(error) != Fault::Request => Self::Failed(fault_of(error)),
            Err(Stop::Left) if awaits_output => Self::Abandoned,
            Err(Stop::Error(error)) if awaits_output && error.code == Code::AnswerTooLarge => Self::Abandoned,
            _ => Self::Inconclusive,
        }
    }

    /// Releases the replica. For an abandoned attempt, gives the tokens that each sequence has probably had.
    pub fn report(self, attempt: Attempt, now: Time) -> Option<u32> {
        let counts = |Usage { output_tokens, cached_tokens, .. }| attempt::Usage { output_tokens, cached_tokens };
        match self {
            Self::Completed(usage) => attempt.complete(usage.map(counts), now),
            Self::Failed(fault) => attempt.fail(fault, now),
            Self::Abandoned => return attempt.abandon(now),
            Self::Inconclusive => {}
        }
        None
    }
}
