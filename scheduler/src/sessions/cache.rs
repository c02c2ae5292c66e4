//! One engine's cache, as far as sessions go.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::reach::{Position, Reach};
use super::turn::Outcome;

/// The most seconds of cold prefill that an engine is held to account for.
const MAX_DEBT: f64 = 20.0;
/// An engine that could prefill every turn in this share of its time needs no cache to keep up, so nobody waits for one.
/// Simulated, long chats at two thirds of that time: the p99 wait is 3 s, and 74 without this.
const AFFORDABLE_LOAD: f64 = 0.75;
const LOAD_MEMORY_SECONDS: f64 = 60.0;
/// What runs when a cache is this full still has its answer to write.
const FILLED_SHARE: f64 = 0.7;
const LOAD_GAIN: f64 = 1.0 / 8.0;
/// Room that the turn which is next has not taken in this time is anyone's. Its gateway may have died.
const COURTESY: Duration = Duration::from_secs(2);

#[derive(Clone, Default, Deserialize, Serialize)]
pub(crate) struct Cache {
    pub(super) reach: Reach,
    pub(super) working_set: WorkingSet,
    /// The share of the engine's time that its turns would take with nothing cached.
    cold_load: f64,
    /// The KV of all open requests, as of the last survey.
    pub(super) running_tokens: u64,
    /// The seconds of cold prefill that time has not yet made up for.
    debt: f64,
    /// For how long that has been zero.
    clear_for: Duration,
}

/// The sessions that are expected back on an engine.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub(super) struct WorkingSet {
    pub sessions: usize,
    /// A prefix that they share counts once.
    pub tokens: u64,
    pub highest_priority: Option<i32>,
    /// All that has been used since the oldest of them was. What a cache holds beyond this may go.
    pub depth: u64,
    /// The seconds for which the history has been idle that is being evicted now.
    pub survival: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct CacheReport {
    pub resident: usize,
    pub working_set_tokens: u64,
    pub remembered_tokens: u64,
    pub survival_seconds: Option<f64>,
    /// Only if the engine remembers more than its GPU holds.
    pub load_us_per_token: Option<f64>,
}

impl Cache {
    /// Whether sessions fill so much of the GPU that a cold prefill may push one out, and the engine depends on them.
    pub(super) fn is_crowded(&self) -> bool {
        let half = self.reach.gpu_tokens / 2;
        // Beside much other work, an engine falls behind at a lower load. Its open requests then pile up.
        let keeps_up = self.cold_load <= AFFORDABLE_LOAD && self.running_tokens <= half;
        self.working_set.tokens > half && !keeps_up
    }

    /// Whether the cache is crowded with sessions that a request of this priority must not push out.
    pub fn shields_from(&self, priority: i32) -> bool {
        self.shielded_priority() >= Some(priority)
    }

    pub(super) fn shielded_priority(&self) -> Option<i32> {
        if self.is_crowded() { self.working_set.highest_priority } else { None }
    }

    /// The sessions' highest priority, if the oldest of them is near to being evicted.
    pub(super) fn filled_by(&self) -> Option<i32> {
        let is_near = self.working_set.depth as f64 > FILLED_SHARE * self.reach.tokens() as f64;
        if is_near { self.working_set.highest_priority } else { None }
    }

    /// Whether a cold turn may prefill this much here now.
    pub fn admits(&self, tokens: u64, is_next: bool) -> bool {
        let fits = self.working_set.depth + tokens <= self.reach.tokens();
        self.clear_for >= COURTESY || (is_next && (fits || self.debt == 0.0))
    }

    pub(super) fn note_turn(&mut self, cold_seconds: f64) {
        // Another gateway's figure may be anything.
        if (0.0..3_600.0).contains(&cold_seconds) {
            self.cold_load += cold_seconds / LOAD_MEMORY_SECONDS;
        }
    }

    pub(super) fn note_cold_prefill(&mut self, tokens: u64, seconds: f64) {
        self.working_set.depth += tokens;
        self.debt = (self.debt + seconds.max(0.0)).min(MAX_DEBT);
        self.clear_for = Duration::ZERO;
    }

    /// `returned_from` has where the turn's history lay in this cache, and how long it was.
    pub(super) fn learn(&mut self, outcome: Outcome, returned_from: Option<(Position, u32)>) {
        if let Some((position, history_tokens)) = returned_from
            && let Some(cached_tokens) = outcome.cached_tokens
        {
            self.reach.note_return(position, history_tokens.saturating_sub(cached_tokens).into());
        }
        if let Some(seconds) = outcome.load_seconds.map(f64::from).filter(|seconds| (0.0..1.0).contains(seconds)) {
            self.reach.load_seconds += LOAD_GAIN * (seconds - self.reach.load_seconds);
        }
    }

    /// `share` of the time that has `elapsed` was for cold prefills.
    pub(super) fn handle_time(&mut self, share: f64, elapsed: Duration) {
        self.cold_load *= (-elapsed.as_secs_f64() / LOAD_MEMORY_SECONDS).exp();
        if self.debt == 0.0 {
            self.clear_for += elapsed;
        }
        self.debt = (self.debt - share * elapsed.as_secs_f64()).max(0.0);
    }

    pub(super) fn report(&self) -> CacheReport {
        let is_offloading = self.reach.tokens() > self.reach.gpu_tokens;
        CacheReport {
            resident: self.working_set.sessions,
            working_set_tokens: self.working_set.tokens,
            remembered_tokens: self.reach.tokens(),
            survival_seconds: self.working_set.survival,
            load_us_per_token: is_offloading.then_some(self.reach.load_seconds * 1e6),
        }
    }
}
