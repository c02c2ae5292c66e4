//! How many tokens an engine remembers, which is more than its GPU holds if it offloads KV.

use serde::{Deserialize, Serialize};

/// 26 GB/s at the 128 KiB of an 8B model's token, until a turn has shown otherwise.
const USUAL_LOAD_SECONDS: f64 = 5e-6;

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Reach {
    pub gpu_tokens: u64,
    /// What replies have shown.
    learned_tokens: u64,
    /// Whether a reply has shown where the memory ends.
    has_found_end: bool,
    /// What KV events have shown.
    pub offloaded_tokens: u64,
    /// For each token that is not on the GPU.
    pub load_seconds: f64,
}

/// Where a session's history lies in a cache that evicts what was used longest ago.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct Position {
    /// The tokens that have been used since.
    pub depth: u64,
    /// The end of the history, which none of those have.
    pub own_tokens: u64,
}

impl Position {
    /// What a cache of this size no longer has.
    pub fn lost_by(self, cache_tokens: u64) -> u64 {
        (self.depth + self.own_tokens).saturating_sub(cache_tokens).min(self.own_tokens)
    }
}

impl Default for Reach {
    fn default() -> Self {
        Self {
            gpu_tokens: 0,
            learned_tokens: 0,
            has_found_end: false,
            offloaded_tokens: 0,
            load_seconds: USUAL_LOAD_SECONDS,
        }
    }
}

impl Reach {
    /// A lower tier gets a copy of each block, so the sizes do not add up.
    pub fn tokens(&self) -> u64 {
        self.gpu_tokens.max(self.learned_tokens).max(self.offloaded_tokens)
    }

    /// A history came back from this position, and the engine lacked `lost_tokens` of it.
    pub fn note_return(&mut self, position: Position, lost_tokens: u64) {
        let end = position.depth + position.own_tokens;
        let is_mostly_lost = 2 * lost_tokens > position.own_tokens;
        if is_mostly_lost {
            if self.learned_tokens > end {
                self.learned_tokens = end.saturating_sub(lost_tokens);
                self.has_found_end = true;
            }
        } else if position.depth > self.gpu_tokens {
            // Only a guess that goes too far can find the end.
            let factor = if self.has_found_end { 1 } else { 2 };
            self.learned_tokens = self.learned_tokens.max(factor * (end - lost_tokens));
        }
    }
}
