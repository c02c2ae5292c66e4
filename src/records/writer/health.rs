//! Whether records are reaching the disk, and the alarm when they are not.
//!
//! A thread that hangs in the kernel cannot say so, so a watchdog that touches no file counts its
//! own ticks since each thread last came round. Ticks, unlike a clock, stand still while the whole
//! process is paused, so a pause raises no alarm.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use shard::reporting::journal::Journal;

pub const TICK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Duty {
    Write,
    Sync,
}

impl Duty {
    /// A busy disk can take seconds over a sync and still be sound.
    fn ticks_to_stall(self) -> u32 {
        match self {
            Self::Write => 5,
            Self::Sync => 30,
        }
    }
}

pub struct Watchdog {
    journal: Arc<Journal>,
    state: Mutex<WatchdogState>,
}

#[derive(Default)]
struct WatchdogState {
    write: DutyState,
    sync: DutyState,
    drops_logged: u64,
}

#[derive(Default)]
struct DutyState {
    silent_ticks: u32,
    problem: Option<String>,
}

impl WatchdogState {
    fn problem(&self) -> Option<&str> {
        self.write.problem.as_deref().or(self.sync.problem.as_deref())
    }

    fn of(&mut self, duty: Duty) -> &mut DutyState {
        match duty {
            Duty::Write => &mut self.write,
            Duty::Sync => &mut self.sync,
        }
    }
}

impl Watchdog {
    pub fn new(journal: Arc<Journal>) -> Self {
        Self { journal, state: Mutex::default() }
    }

    pub fn problem(&self) -> Option<String> {
        self.state().problem().map(str::to_owned)
    }

    /// A duty has come round, with or without a problem.
    pub fn report(&self, duty: Duty, problem: Option<String>) {
        self.change(|state| *state.of(duty) = DutyState { silent_ticks: 0, problem });
    }

    pub fn handle_tick(&self) {
        self.change(|state| {
            for (duty, call) in [(Duty::Write, "write"), (Duty::Sync, "sync")] {
                let state = state.of(duty);
                state.silent_ticks = state.silent_ticks.saturating_add(1);
                if state.silent_ticks > duty.ticks_to_stall() {
                    state.problem = Some(format!("a {call} of the usage journal has stalled"));
                }
            }
        });
        self.log_drops();
    }

    pub fn log_drops(&self) {
        let mut state = self.state();
        let total = self.journal.dropped();
        let records = total - state.drops_logged;
        state.drops_logged = total;
        if records > 0 {
            tracing::error!(records, total, "usage records were dropped, and cannot be billed");
        }
    }

    fn change(&self, change: impl FnOnce(&mut WatchdogState)) {
        let mut state = self.state();
        let was_healthy = state.problem().is_none();
        change(&mut state);
        self.journal.set_writable(state.problem().is_none());
        match state.problem() {
            Some(problem) if was_healthy => tracing::error!(problem, "usage cannot be recorded"),
            None if !was_healthy => tracing::info!("usage is being recorded again"),
            _ => {}
        }
    }

    fn state(&self) -> MutexGuard<'_, WatchdogState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
