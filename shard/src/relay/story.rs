//! What became of a request, and the two things that follow from it: its bill, and the verdict on each replica.

use std::sync::Arc;
use std::time::Duration;

use scheduler::Time;
use scheduler::patience::ClientId;

use super::stop::Ending;
use crate::api::error::Code;
use crate::api::event::Usage;
use crate::reporting::record::{AttemptRecord, Outcome};
use crate::table::pool::Model;

/// A request may find every replica of a large pool closed.
const MAX_LEGS: usize = 16;

#[derive(Default)]
pub struct Story {
    pub model: Option<Arc<Model>>,
    /// Our own count.
    pub prompt_tokens: u64,
    pub is_prompt_exact: bool,
    pub sequences: u64,
    /// As in [`Order`](super::Order).
    pub prefills: u32,
    pub recording_seconds: Option<u32>,
    /// When it had been counted and had its quota.
    pub prepared: Option<Time>,
    /// Its waits for a replica that are over, and the start of the present one.
    pub queued: Duration,
    pub queued_at: Option<Time>,
    pub attempts: u32,
    pub attempt_log: Vec<AttemptRecord>,
    pub moves: Vec<(Arc<str>, &'static str)>,
    /// What the prefill replica said of its cache, while the request is split. The other's count includes what it fetched.
    pub prefill_cached: Option<Option<u64>>,
    /// By [`Latency`](crate::reporting::punctuality::Latency): whether it has been counted against that target.
    pub is_judged: [bool; 2],
    /// The most tokens that an unstreamed answer may have, which the client has to wait for.
    pub unseen_output: u32,
    pub is_replica_silent: bool,
    /// How long its last replica had sent nothing, when that attempt ended.
    pub last_silence: Duration,
    /// Its last attempt took far longer than its replica's work explains.
    pub was_slow: bool,
    /// Whether its lateness has been put down to a slow replica.
    pub has_blamed: bool,
    /// Whether it has been counted as unserved.
    pub is_let_down: bool,
    /// The time for which the client has held its stream up.
    pub client_delay: Duration,
    pub client: ClientId,
    /// Whether the client has been given a stream's status line, and when its first output.
    pub has_begun: bool,
    pub committed: Option<Time>,
    /// Absent until a replica has done something for the request.
    pub work: Option<Work>,
    pub ending: Option<Ending>,
}

/// What is known of the tokens that were generated.
#[derive(Clone, Copy, Default)]
pub struct Work {
    /// The last replica's final counts.
    pub counted: Option<Usage>,
    /// The first replica's count of the prompt, if it gave one along the way.
    pub input_tokens: Option<u64>,
    /// What it had cached, if it said so in its first event, and otherwise the share that it probably had.
    pub cached_tokens: Option<u64>,
    pub cached_share: Option<f64>,
    /// The last replica's output, and whether the count is its own.
    pub seen_tokens: u64,
    pub is_seen_counted: bool,
    /// What the stream had before it was resumed there.
    pub earlier_tokens: u64,
}

impl Story {
    /// The latest replaces the one before it once there are many.
    pub fn add_leg(&mut self, leg: AttemptRecord) {
        self.attempt_log.truncate(MAX_LEGS - 1);
        self.attempt_log.reserve_exact(1);
        self.attempt_log.push(leg);
    }

    /// How it is recorded: its outcome, the status that the client was sent, and its error.
    pub fn outcome(&self) -> (Outcome, Option<u16>, Option<Code>) {
        let sent = self.has_begun.then_some(200);
        match self.ending {
            Some(Ending::Answered(status)) => (Outcome::Completed, Some(status), None),
            Some(Ending::Left) => (Outcome::Cancelled, sent, None),
            Some(Ending::Failed(code, status, _)) if self.attempts == 0 => {
                (Outcome::Rejected, sent.or(Some(status)), Some(code))
            }
            Some(Ending::Failed(code, status, _)) => (Outcome::Failed, sent.or(Some(status)), Some(code)),
            // Only a panic leaves no ending.
            None => (Outcome::Failed, sent, Some(Code::Internal)),
        }
    }
}
