//! Agents' sessions, which need their KV while they wait for a tool.
//!
//! An engine reports such blocks as free, and evicts those that were used longest ago. Once sessions outgrow a cache,
//! each turn that misses evicts the history of another that is about to return. So a pool keeps a [table] of its
//! sessions, and its queue lets cold turns in only as fast as the engines can bear.
//!
//! Shards only report turns and read atomics. The table's lock is for the review, the queue and the admin port.

mod cache;
mod reach;
mod session;
mod stack;
mod table;
#[cfg(test)]
mod tests;
mod turn;

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Duration;

pub use cache::CacheReport;
use crossbeam::queue::ArrayQueue;
pub use table::SessionCounts;
pub(crate) use table::Table;
pub(crate) use turn::{OpenTurn, Stage, Turn};

use crate::Time;
use crate::candidate::Candidate;
use crate::demand::Prompt;
use crate::request::Request;

/// The longest that a turn is held. With its prefill, that is within the ten minutes that the SDKs wait.
pub const PATIENCE: Duration = Duration::from_secs(570);
/// Histories are compared in units of this many tokens, or of fewer where a cache holds under [`UNITS_PER_CACHE`].
const LARGEST_UNIT: u64 = 4_096;
const SMALLEST_UNIT: u64 = 64;
const UNITS_PER_CACHE: u64 = 32;
/// A shorter prompt is no session's.
const TURN_UNITS: u64 = 2;
/// A turn is cold if an engine lacks more than this of it.
const COLD_UNITS: u64 = 4;
/// Enough for 5,000 turns a second between two reviews. The table hears of no more.
const MAX_REPORTS: usize = 1_024;

pub struct Sessions {
    unit_tokens: AtomicU64,
    /// The highest among the sessions of crowded caches, or lower than any.
    shielded_priority: AtomicI64,
    /// A pool that has only short prompts never makes this.
    reports: OnceLock<ArrayQueue<Turn>>,
    table: Mutex<Table>,
}

impl Default for Sessions {
    fn default() -> Self {
        Self {
            unit_tokens: LARGEST_UNIT.into(),
            shielded_priority: i64::MIN.into(),
            reports: OnceLock::new(),
            table: Mutex::default(),
        }
    }
}

impl Sessions {
    /// Whether the request waits as a session's turn does, for up to [`PATIENCE`], if it must wait at all.
    pub fn may_hold(&self, request: &Request) -> bool {
        let is_outranked = self.shielded_priority.load(Relaxed) >= request.tier.priority.into();
        is_outranked && !request.is_retry && self.prompt_of_turn(request).is_some()
    }

    /// On all gateways.
    pub fn counts(&self) -> SessionCounts {
        self.lock().counts()
    }

    pub fn report_on(&self, candidate: &Candidate) -> Option<CacheReport> {
        Some(self.lock().cache(candidate)?.report())
    }

    pub(crate) fn cold_tokens(&self) -> u64 {
        COLD_UNITS * self.unit_tokens()
    }

    /// `None` unless the request is long enough to be a session's.
    pub(crate) fn turn(&self, request: &Request, stage: Stage) -> Option<Turn> {
        Some(Turn::new(request, self.prompt_of_turn(request)?, self.unit_tokens(), stage))
    }

    pub(crate) fn handle_turn(&self, turn: Turn) {
        let _ = self.reports.get_or_init(|| ArrayQueue::new(MAX_REPORTS)).push(turn);
    }

    /// With every turn that has been reported so far.
    pub(crate) fn table(&self) -> MutexGuard<'_, Table> {
        let mut table = self.lock();
        if let Some(reports) = self.reports.get() {
            for turn in std::iter::from_fn(|| reports.pop()).take(MAX_REPORTS) {
                table.handle_turn(turn, self.cold_tokens());
            }
        }
        table
    }

    pub(crate) fn handle_tick(&self, candidates: &mut [&mut Candidate], now: Time) {
        let smallest_cache = candidates.iter().filter_map(|it| it.capacity).map(|it| it.kv_tokens).min();
        let share = smallest_cache.map_or(LARGEST_UNIT, |tokens| tokens / UNITS_PER_CACHE);
        let unit_tokens = 1 << share.clamp(SMALLEST_UNIT, LARGEST_UNIT).ilog2();
        let mut table = self.table();
        if table.survey(candidates, unit_tokens, now) {
            self.unit_tokens.store(unit_tokens, Relaxed);
            self.shielded_priority.store(table.shielded_priority().map_or(i64::MIN, i64::from), Relaxed);
        }
    }

    fn prompt_of_turn<'r>(&self, request: &'r Request) -> Option<&'r Prompt> {
        let [prompt] = &request.demand.prompts[..] else { return None };
        (turn::count_marks(prompt, self.unit_tokens()) >= TURN_UNITS).then_some(prompt)
    }

    fn unit_tokens(&self) -> u64 {
        self.unit_tokens.load(Relaxed)
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
