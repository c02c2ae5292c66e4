//! Compares an engine's gauges with the attempts that we have there.
//!
//! Fewer than we sent means that the engine has lost some. A queue of its own means that it needs no more.

use std::time::Duration;

use crate::Time;
use crate::ledger::{LONG_PREFILL_TOKENS, Ledger};

/// A gauge lags by a step, and a busy API process holds requests up, so only a shortfall that stays the same is telling.
/// A large one is more likely a jam, so it must be seen again once for each attempt, up to this, and once more.
const MAX_DOUBT: u64 = 10;
/// An engine's own queue may hold this many, and twice what it finishes between two scrapes, so that it never idles.
const LEAST_QUEUE: u64 = 16;
/// An engine that keeps others waiting while it runs the same number for this many scrapes can run no more.
const FULL_SCRAPES: u32 = 2;
/// That number is then forgotten after this long, in case it was wrong.
const MAX_RUNNING_HOLDS_FOR: Duration = Duration::from_secs(600);
const FULL_KV_USAGE: f64 = 0.9;
pub(crate) const RISES: usize = 4;

#[derive(Clone, Copy)]
pub(crate) struct Gauges {
    pub running: u64,
    pub waiting: u64,
    pub has_counters: bool,
    /// The share of the KV cache that is in use.
    pub kv_usage: f64,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Span {
    pub start: Time,
    pub end: Time,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Census {
    /// The attempts that the engine lacks, as seen while none was on its way there.
    shortfall: u64,
    /// How often that shortfall has been seen again.
    confirmations: u32,
    /// When the shortfall was last seen to be no larger.
    steady_at: Time,
    /// The latest spans in which the shortfall grew, newest first. What the engine lacks was probably sent in them.
    pub rises: [Span; RISES],
    /// When the gauges last covered all our attempts.
    pub covered_at: Time,
    /// When the gauges last showed the gateways' attempts and no others.
    pub matched_at: Time,
    ended_attempts: u64,
    /// The open attempts beyond which more would only wait in the engine.
    pub max_attempts: Option<u64>,
    /// The engine's `max_num_seqs`, which it does not report.
    pub max_running: Option<u64>,
    /// How many it ran when it last kept others waiting, and for how many scrapes on end.
    running_when_full: u64,
    full_scrapes: u32,
    full_at: Time,
}

impl Census {
    pub fn after(mut self, gauges: Gauges, ledger: &Ledger, now: Time) -> Self {
        let present = gauges.running.saturating_add(gauges.waiting);
        let open = ledger.open_attempts();
        // Whatever lacks vLLM's counters may have made its gauges up.
        let shortfall = if gauges.has_counters { open.saturating_sub(present) } else { 0 };
        self.note_shortfall(shortfall, ledger.have_all_arrived(now), now);
        if present == ledger.total_load().sequences {
            self.matched_at = now;
        }
        self.limit_attempts(open, gauges.waiting, ledger.ended_attempts());
        self.find_max_running(gauges, ledger, now);
        self
    }

    fn note_shortfall(&mut self, shortfall: u64, have_all_arrived: bool, now: Time) {
        if shortfall > self.shortfall {
            if !have_all_arrived {
                return;
            }
            self.rises.rotate_right(1);
            self.rises[0] = Span { start: self.steady_at, end: now };
        }
        if shortfall != self.shortfall {
            self.confirmations = 0;
        } else if have_all_arrived {
            self.confirmations = self.confirmations.saturating_add(1);
        }
        self.shortfall = shortfall;
        self.steady_at = now;
        if shortfall == 0 {
            self.covered_at = now;
            self.rises = Default::default();
        }
    }

    fn limit_attempts(&mut self, open: u64, waiting: u64, ended_attempts: u64) {
        let newly_ended = ended_attempts - self.ended_attempts;
        self.ended_attempts = ended_attempts;
        self.max_attempts = if waiting > 0 {
            let queue = LEAST_QUEUE + 2 * newly_ended;
            Some(open.saturating_sub(waiting) + queue)
        } else {
            self.max_attempts.filter(|most| *most <= 2 * open).map(|most| 2 * most)
        };
    }

    fn find_max_running(&mut self, gauges: Gauges, ledger: &Ledger, now: Time) {
        // A long prefill and a lack of memory keep requests waiting too.
        let has_other_cause =
            ledger.total_load().prefill_tokens > LONG_PREFILL_TOKENS || gauges.kv_usage > FULL_KV_USAGE;
        if gauges.waiting == 0 || gauges.running == 0 || has_other_cause {
            self.full_scrapes = 0;
        } else if gauges.running == self.running_when_full {
            self.full_scrapes = self.full_scrapes.saturating_add(1);
        } else {
            self.running_when_full = gauges.running;
            self.full_scrapes = 1;
        }
        if self.full_scrapes >= FULL_SCRAPES {
            self.max_running = Some(gauges.running);
            self.full_at = now;
        }
        self.max_running =
            self.max_running.filter(|most| gauges.running <= *most && now < self.full_at + MAX_RUNNING_HOLDS_FOR);
    }

    /// How many of our attempts the engine surely lacks.
    pub fn missing(&self) -> u64 {
        let is_confirmed = u64::from(self.confirmations) > self.shortfall.min(MAX_DOUBT);
        if is_confirmed { self.shortfall } else { 0 }
    }
}
