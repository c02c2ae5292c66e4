//! One request of a session, as shards and other gateways report it.

use serde::{Deserialize, Serialize};

use crate::blocks::{BLOCK_TOKENS, BlockHash};
use crate::demand::Prompt;
use crate::engine::EngineKey;
use crate::request::{Request, TenantId};

/// A prompt ends with the opening of its answer, which the next turn may write in another way.
const UNSETTLED_BLOCKS: usize = 4;
/// Enough for two million tokens.
const MAX_MARKS: usize = 512;

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(crate) struct Turn {
    pub tenant: TenantId,
    /// As in [`Request::session`].
    pub name: Option<u64>,
    pub priority: i32,
    pub tokens: u32,
    /// The prompt's hash at the end of each unit.
    pub marks: Vec<BlockHash>,
    pub stage: Stage,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) enum Stage {
    Held,
    /// It is held no longer.
    Left,
    Sent {
        engine: EngineKey,
        uncached_tokens: u32,
        prefill_seconds: f32,
        /// What its prefill would take with nothing cached.
        cold_seconds: f32,
    },
    Ended(Outcome),
}

/// What a turn has shown of its engine.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Outcome {
    /// By the engine's own count.
    pub cached_tokens: Option<u32>,
    /// What each token took to load, if many came from beyond the GPU.
    pub load_seconds: Option<f32>,
}

impl Turn {
    pub(super) fn new(request: &Request, prompt: &Prompt, unit_tokens: u64, stage: Stage) -> Self {
        let unit_blocks = unit_tokens as usize / BLOCK_TOKENS;
        let count = count_marks(prompt, unit_tokens) as usize;
        Self {
            tenant: request.tenant,
            name: request.session,
            priority: request.tier.priority,
            tokens: prompt.tokens,
            marks: (1..=count).map(|unit| prompt.hashes[unit * unit_blocks - 1]).collect(),
            stage,
        }
    }

    /// One from another gateway may not be.
    pub(super) fn is_sound(&self) -> bool {
        (1..=MAX_MARKS).contains(&self.marks.len())
    }
}

pub(super) fn count_marks(prompt: &Prompt, unit_tokens: u64) -> u64 {
    let settled_tokens = prompt.hashes.len().saturating_sub(UNSETTLED_BLOCKS) * BLOCK_TOKENS;
    (settled_tokens >> unit_tokens.trailing_zeros()).min(MAX_MARKS) as u64
}

/// A turn that an engine has, and what its end will tell of that engine's memory.
pub(crate) struct OpenTurn {
    pub turn: Turn,
    /// Zero unless they are enough to time.
    pub loaded_tokens: u64,
    /// What its first token should take apart from the loading.
    pub other_seconds: f64,
    pub first_token_seconds: Option<f64>,
    pub cached_tokens: Option<u64>,
}

impl OpenTurn {
    pub fn end(self) -> Turn {
        let has_loaded = self.loaded_tokens > 0 && self.cached_tokens.is_none_or(|cached| cached >= self.loaded_tokens);
        let load_seconds = match self.first_token_seconds {
            Some(seconds) if has_loaded => Some((seconds - self.other_seconds).max(0.0) / self.loaded_tokens as f64),
            _ => None,
        };
        let outcome = Outcome {
            cached_tokens: self.cached_tokens.map(|tokens| tokens.try_into().unwrap_or(u32::MAX)),
            load_seconds: load_seconds.map(|seconds| seconds as f32),
        };
        Turn { stage: Stage::Ended(outcome), ..self.turn }
    }
}
