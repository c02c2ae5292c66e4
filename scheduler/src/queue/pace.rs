//! What the queue measures of itself: how fast it drains.

use std::time::Duration;

use crate::{Time, seconds};

/// Fewer grants than this say nothing about the pace.
const TELLING_GRANTS: u32 = 16;
/// Beyond this, the older half of the measurement is forgotten.
const PACE_MEMORY: Duration = Duration::from_secs(120);

/// The pace of grants since the queue was last empty.
#[derive(Default)]
pub(super) struct GrantPace {
    since: Time,
    tokens: u64,
    grants: u32,
}

impl GrantPace {
    pub fn starting(now: Time) -> Self {
        Self { since: now, ..Self::default() }
    }

    pub fn note_grant(&mut self, tokens: u64, now: Time) {
        let elapsed = now.saturating_sub(self.since);
        if elapsed > PACE_MEMORY {
            self.since = now - elapsed / 2;
            self.tokens /= 2;
        }
        self.tokens += tokens;
        self.grants = self.grants.saturating_add(1);
    }

    pub fn time_for(&self, tokens: u64, now: Time) -> Option<Duration> {
        if self.grants < TELLING_GRANTS {
            return None;
        }
        let per_token = now.saturating_sub(self.since).as_secs_f64() / self.tokens.max(1) as f64;
        Some(seconds(tokens as f64 * per_token))
    }
}
