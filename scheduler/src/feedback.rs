//! What attempts find out about engines. Shards send this feedback to the pool's [review](crate::review).

use crate::Time;
use crate::engine::EngineId;
use crate::request::{Class, TenantId};
use crate::speed::Speed;

pub(crate) struct Feedback {
    pub tag: AttemptTag,
    pub finding: Finding,
}

/// The attempt that a finding comes from.
#[derive(Clone, Copy)]
pub(crate) struct AttemptTag {
    pub engine: EngineId,
    /// Unique within the pool.
    pub number: u64,
    pub tenant: TenantId,
    /// The same for a tenant's equal prompts, and so for every attempt of one request.
    pub prompt: u64,
    pub sent: Time,
}

#[derive(Clone, Copy)]
pub(crate) enum Finding {
    /// The prefill has ended, though with no output yet.
    Prefilled(FirstToken),
    /// The first output has come, with its time if that tells of the engine's speed.
    Started(Option<FirstToken>),
    /// The first event came after so many seconds, for a prompt that was prefilled elsewhere.
    Fetched {
        fetch: Fetch,
        seconds: f64,
    },
    /// A stretch of a stream.
    Decoded {
        steps: Steps,
        tpot_target: Option<TpotTarget>,
    },
    /// The answer is whole. `had_paused` if it was overdue on the way.
    Completed {
        steps: Option<Steps>,
        tpot_target: Option<TpotTarget>,
        had_paused: bool,
    },
    Failed {
        stage: Stage,
        is_silence: bool,
    },
    /// The attempt was reported as silent, and now has output after all.
    Resumed,
}

/// A tier's TPOT in seconds, where the pool can reach it.
#[derive(Clone, Copy)]
pub(crate) struct TpotTarget {
    pub seconds: f64,
    pub class: Class,
}

/// An engine may fail at one stage and not the other, so success at one does not make up for the other.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Stage {
    BeforeOutput,
    AfterOutput,
}

/// The token came after `seconds`, behind `prefill_tokens` that include its own, in a batch of `streams` and `weight`.
#[derive(Clone, Copy)]
pub(crate) struct FirstToken {
    pub seconds: f64,
    /// Whether the token came within its target, if admission had counted on that in overload.
    pub is_as_promised: Option<bool>,
    pub prefill_tokens: f64,
    pub own: OwnPrefill,
    pub streams: f64,
    pub weight: f64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct OwnPrefill {
    pub tokens: f64,
    pub mean_position: f64,
    /// As the ledger counted them.
    pub weighed_tokens: f64,
}

impl FirstToken {
    /// What the same first token takes an engine of this speed.
    pub fn seconds_at(&self, speed: Speed) -> f64 {
        speed.delay(self.streams) + self.prefill_tokens * speed.prefill_per_token + speed.step(self.weight)
    }
}

/// `count` decode steps at about `weight` took `seconds`, in which the engine also did `prefill_tokens`.
#[derive(Clone, Copy)]
pub(crate) struct Steps {
    pub seconds: f64,
    pub count: f64,
    pub weight: f64,
    pub prefill_tokens: f64,
    /// Prefill that was under way at either end, of which an unknown part fell within.
    pub unsure_tokens: f64,
    /// Background work may have slowed them.
    pub was_filled: bool,
}

impl Steps {
    /// The longest that these steps and the prefill among them take an engine of this speed.
    pub fn seconds_at(&self, speed: Speed) -> f64 {
        let prefill = (self.prefill_tokens + self.unsure_tokens) * speed.prefill_per_token;
        prefill + self.count * speed.step(self.weight)
    }
}

/// `tokens` come from another engine, and all else before the first token should take `other_seconds`.
#[derive(Clone, Copy)]
pub(crate) struct Fetch {
    pub tokens: f64,
    pub other_seconds: f64,
}
