//! What became of a request. Its bill and its record follow from this.

use std::sync::Arc;
use std::time::Duration;

use scheduler::Time;
use scheduler::patience::ClientId;

use super::stop::Ending;
use crate::api::error::Code;
use crate::api::event::Usage;
use crate::prompt::Fallback;
use crate::reporting::record::{AttemptRecord, Outcome};
use crate::table::pool::Model;

/// A request may find every replica of a large pool closed.
const MAX_LOGGED_ATTEMPTS: usize = 16;

#[derive(Default)]
pub struct Story {
    pub model: Option<Arc<Model>>,
    /// Our own count.
    pub prompt_tokens: u64,
    /// Why that count is only an estimate.
    pub fallback: Option<Fallback>,
    pub sequences: u64,
    /// As in [`Order`](super::Order).
    pub prefills: u32,
    pub recording_seconds: Option<u32>,
    /// When the request had been counted and had its quota.
    pub prepared: Option<Time>,
    /// The sum of the waits for a replica that are over.
    pub queued: Duration,
    /// The start of the present wait.
    pub queued_at: Option<Time>,
    pub attempts: u32,
    pub attempt_log: Vec<AttemptRecord>,
    /// Each pool that the request left, and why.
    pub moves: Vec<(Arc<str>, &'static str)>,
    pub prefill: Prefill,
    pub client: ClientId,
    /// Whether the client has been given a stream's status line.
    pub has_begun: bool,
    /// When the client was given a stream's first output.
    pub committed: Option<Time>,
    /// Absent until a replica has done something for the request.
    pub work: Option<WorkDone>,
    pub ending: Option<Ending>,
}

/// Where the prompt was prefilled, which decides whose count of cached tokens holds.
#[derive(Clone, Copy, Default)]
pub enum Prefill {
    /// On the replica that answers.
    #[default]
    Local,
    /// On a split's prefill replica, which gave this count. The other replica's includes what it fetched.
    Remote { cached_tokens: Option<u64> },
}

/// What is known of the tokens that were generated.
#[derive(Clone, Copy, Default)]
pub struct WorkDone {
    /// The last replica's final counts.
    pub counted: Option<Usage>,
    /// The first replica's count of the prompt, if it gave one along the way.
    pub input_tokens: Option<u64>,
    /// What the first replica had cached, if its first event said so.
    pub cached_tokens: Option<u64>,
    /// Otherwise, the share of the prompt that it probably had cached.
    pub cached_share: Option<f64>,
    /// The last replica's output.
    pub seen_tokens: u64,
    /// Whether `seen_tokens` is that replica's own count.
    pub is_seen_counted: bool,
    /// The output that the stream had before it was resumed on the last replica.
    pub earlier_tokens: u64,
}

impl WorkDone {
    pub fn is_resumed(&self) -> bool {
        self.earlier_tokens > 0
    }

    /// Keeps what is known of the prompt, and starts the next replica's output from nothing.
    pub fn resumed_after(self, earlier_tokens: u64) -> Self {
        Self { counted: None, seen_tokens: 0, is_seen_counted: false, earlier_tokens, ..self }
    }
}

impl Story {
    pub fn end_wait(&mut self, now: Time) {
        if let Some(since) = self.queued_at.take() {
            self.queued += now - since;
        }
    }

    /// Once the log is full, the latest attempt replaces the one before it.
    pub fn log_attempt(&mut self, attempt: AttemptRecord) {
        self.attempt_log.truncate(MAX_LOGGED_ATTEMPTS - 1);
        self.attempt_log.reserve_exact(1);
        self.attempt_log.push(attempt);
    }

    pub fn per_sequence(&self, tokens: u64) -> u64 {
        tokens / self.sequences.max(1)
    }

    pub fn outcome(&self) -> Outcome {
        match self.ending {
            Some(Ending::Answered(_)) => Outcome::Completed,
            Some(Ending::Left) => Outcome::Cancelled,
            Some(Ending::Failed { .. }) if self.attempts == 0 => Outcome::Rejected,
            Some(Ending::Failed { .. }) | None => Outcome::Failed,
        }
    }

    /// The status that the client was sent.
    pub fn status(&self) -> Option<u16> {
        match self.ending {
            Some(Ending::Answered(status)) => Some(status),
            _ if self.has_begun => Some(200),
            Some(Ending::Failed { status, .. }) => Some(status),
            Some(Ending::Left) | None => None,
        }
    }

    pub fn error(&self) -> Option<Code> {
        match self.ending {
            Some(Ending::Answered(_) | Ending::Left) => None,
            Some(Ending::Failed { code, .. }) => Some(code),
            // Only a panic leaves no ending.
            None => Some(Code::Internal),
        }
    }

    /// The check that refused the request. A rejection that names none goes by its error's code.
    pub fn refused_by(&self) -> Option<&'static str> {
        match self.ending {
            Some(Ending::Failed { check: Some(check), .. }) => Some(check),
            Some(Ending::Failed { code, .. }) if self.outcome() == Outcome::Rejected => Some(code.name()),
            _ => None,
        }
    }
}
