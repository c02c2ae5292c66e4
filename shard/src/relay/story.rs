//! What became of a request, and the two things that follow from it: its bill, and the verdict on each replica.

use std::sync::Arc;
use std::time::Duration;

use scheduler::Time;
use scheduler::attempt::{self, Attempt};
use scheduler::patience::ClientId;
use scheduler::retry::Fault;

use crate::api::error::{ApiError, Code};
use crate::api::event::Usage;
use crate::reporting::record::Lack;
use crate::reporting::record::{AttemptRecord, Outcome};
use crate::table::pool::Model;
use crate::vllm::TOKENS_PER_AUDIO_SECOND;

/// A request may find every replica of a large pool closed.
const MAX_LEGS: usize = 16;
/// English speech has three or four.
const MAX_SPOKEN_TOKENS_PER_SECOND: u64 = 10;

/// The client hung up, or stopped reading for too long.
#[derive(Debug)]
pub struct Left;

/// Why a request or an attempt ends early.
#[derive(Debug)]
pub enum Stop {
    Left,
    Error(ApiError),
}

impl From<std::io::Error> for Left {
    fn from(_: std::io::Error) -> Self {
        Self
    }
}

impl From<Left> for Stop {
    fn from(Left: Left) -> Self {
        Self::Left
    }
}

impl From<ApiError> for Stop {
    fn from(error: ApiError) -> Self {
        Self::Error(error)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Answered(u16),
    Left,
    /// With its status, and the check that refused it.
    Failed(Code, u16, Option<&'static str>),
}

impl Ending {
    pub fn of(stop: &Stop) -> Self {
        if let Stop::Error(error) = stop { Self::Failed(error.code, error.status, error.check) } else { Self::Left }
    }
}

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

#[derive(Clone, Copy, Default)]
pub struct Bill {
    pub usage: Usage,
    /// The counts are ours, not the engine's.
    pub is_estimated: bool,
}

impl Story {
    /// The prompt counts once, and the output of every replica.
    pub fn bill(&self) -> Bill {
        let mut bill = self.answered();
        if let Some(cached_tokens) = self.prefill_cached.filter(|_| self.work.is_some()) {
            bill.usage.cached_tokens = cached_tokens;
        }
        match self.recording_seconds {
            Some(seconds) if self.work.is_some() && bill.usage.audio_seconds.is_none() => {
                self.by_the_second(seconds, bill.usage.output_tokens)
            }
            _ => bill,
        }
    }

    /// A recording costs the same whether or not its answer gives its length. A file may hide some of that length
    /// from us, but not from the engine, whose tokens therefore set a least one.
    fn by_the_second(&self, measured_seconds: u32, output_tokens: u64) -> Bill {
        let work = self.work.unwrap_or_default();
        let heard_tokens = work.counted.map(|usage| usage.input_tokens).or(work.input_tokens).unwrap_or(0);
        let least_seconds =
            u64::max(heard_tokens / TOKENS_PER_AUDIO_SECOND, output_tokens / MAX_SPOKEN_TOKENS_PER_SECOND);
        let seconds = measured_seconds.max(least_seconds.try_into().unwrap_or(u32::MAX));
        Bill { usage: Usage { audio_seconds: Some(seconds), ..Usage::default() }, is_estimated: true }
    }

    /// The latest replaces the one before it once there are many.
    pub fn add_leg(&mut self, leg: AttemptRecord) {
        self.attempt_log.truncate(MAX_LEGS - 1);
        self.attempt_log.reserve_exact(1);
        self.attempt_log.push(leg);
    }

    fn answered(&self) -> Bill {
        let Some(work @ Work { counted, earlier_tokens, .. }) = self.work else { return Bill::default() };
        if let (Some(usage), 0) = (counted, earlier_tokens) {
            let input_tokens = usage.input_tokens * u64::from(self.prefills);
            return Bill { usage: Usage { input_tokens, ..usage }, is_estimated: false };
        }
        // An estimate may be above what the engine could have taken.
        let context = self.model.as_ref().and_then(|model| model.pool.max_model_len()).unwrap_or(u32::MAX);
        let input_tokens = work.input_tokens.unwrap_or(match counted {
            Some(usage) if !self.is_prompt_exact => usage.input_tokens.saturating_sub(earlier_tokens),
            _ => self.prompt_tokens.min(self.sequences.saturating_mul(context.into())),
        });
        let output_tokens = earlier_tokens + counted.map_or(work.seen_tokens, |usage| usage.output_tokens);
        // An engine always computes the last token.
        let cached = |share| ((input_tokens as f64 * share) as u64).min(input_tokens.saturating_sub(1));
        let guessed = work.cached_share.filter(|_| work.cached_tokens.is_none()).map(cached);
        let cached_tokens = work.cached_tokens.or(guessed);
        let is_counted = work.input_tokens.is_some() && work.is_seen_counted && earlier_tokens == 0;
        let usage = Usage { input_tokens, output_tokens, cached_tokens, audio_seconds: None };
        Bill { usage, is_estimated: !is_counted || guessed.is_some() }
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

/// What an attempt's end says of its replica.
#[derive(Debug, PartialEq)]
pub enum Verdict {
    Completed(Option<Usage>),
    Failed(Fault),
    /// The replica had been sent the request and had shown no output, when its client left or its answer proved too large.
    Abandoned,
    Nothing,
}

impl Verdict {
    /// `is_owed` is for an attempt that was sent and has had no output.
    pub fn on(end: &Result<Option<Usage>, Stop>, uses_engine: bool, is_owed: bool) -> Self {
        match end {
            Ok(usage) if uses_engine => Self::Completed(*usage),
            Err(Stop::Error(error)) if fault_of(error) != Fault::Request => Self::Failed(fault_of(error)),
            Err(Stop::Left) if is_owed => Self::Abandoned,
            Err(Stop::Error(error)) if is_owed && error.code == Code::AnswerTooLarge => Self::Abandoned,
            _ => Self::Nothing,
        }
    }

    /// Releases the replica. For an abandoned attempt, gives the tokens that each sequence has probably had.
    pub fn pass(self, attempt: Attempt, now: Time) -> Option<u32> {
        let counts = |Usage { output_tokens, cached_tokens, .. }| attempt::Usage { output_tokens, cached_tokens };
        match self {
            Self::Completed(usage) => attempt.complete(usage.map(counts), now),
            Self::Failed(fault) => attempt.fail(fault, now),
            Self::Abandoned => return attempt.abandon(now),
            Self::Nothing => {}
        }
        None
    }
}

pub fn silent_for(time: Duration) -> ApiError {
    ApiError::new(Code::ReplicaTimeout, format!("The replica was silent for {time:.1?}."))
}

/// What the pool lacked, if another might serve the request.
pub fn lack_of(error: &ApiError) -> Option<Lack> {
    let is_too_long = || {
        ["maximum context length", "max_model_len", "maximum model length"]
            .iter()
            .any(|words| error.message().contains(words))
    };
    match (error.code, error.status) {
        (Code::Overloaded, _) | (Code::EngineError, 429 | 503) => Some(Lack::Full),
        (Code::PromptTooLarge, _) => Some(Lack::Context),
        (Code::EngineError, 400) if is_too_long() => Some(Lack::Context),
        (code, _) => (code == Code::NoHealthyReplica || fault_of(error) != Fault::Request).then_some(Lack::Down),
    }
}

pub fn fault_of(error: &ApiError) -> Fault {
    match (error.code, error.status) {
        (Code::ReplicaUnreachable, _) => Fault::Unreachable,
        (Code::AdapterUnavailable, _) | (Code::EngineError, 429 | 503) => Fault::Declined,
        (Code::ReplicaFailed | Code::ReplicaTimeout, _) | (Code::EngineError, 500 | 502 | 504..) => Fault::Broke,
        _ => Fault::Request,
    }
}
