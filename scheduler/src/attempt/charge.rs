//! One request's share of an engine's ledger.

use std::sync::Arc;

use crate::Time;
use crate::adapters::Slot;
use crate::background::BackgroundWeight;
use crate::engine::Engine;
use crate::ledger::Load;
use crate::scheduler::Scheduler;
use crate::sessions::OpenTurn;

/// Dropping a charge releases whatever is left, and wakes the pool's queue if anyone waits.
pub(crate) struct Charge {
    pub pool: Arc<Scheduler>,
    pub engine: Arc<Engine>,
    pub held: Load,
    pub turn: Option<Box<OpenTurn>>,
    slot: Option<Slot>,
    /// When the request's first token is due, until that has come.
    due: Option<Time>,
    /// Whether the engine's gauges should count the request.
    is_open: bool,
    /// The part of `held` that was counted as background work.
    background: Option<BackgroundWeight>,
}

impl Charge {
    /// Also returns the load that the ledger held just before, for the caller to check again.
    pub fn new(pool: &Arc<Scheduler>, engine: &Arc<Engine>, held: Load, slot: Option<Slot>, now: Time) -> (Self, Load) {
        let before = engine.ledger.add(held, now);
        let charge = Self {
            pool: Arc::clone(pool),
            engine: Arc::clone(engine),
            held,
            turn: None,
            slot,
            due: None,
            is_open: false,
            background: None,
        };
        (charge, before)
    }

    pub fn count_as_background(&mut self, is_fixed: bool, now: Time) {
        let all = self.held.weight() as u64;
        let weight = BackgroundWeight { all, fixed: if is_fixed { all } else { 0 } };
        self.background = Some(weight);
        self.engine.ledger.add_background(weight, self.held.prefill_tokens, now);
    }

    pub fn has_adapter_slot(&self) -> bool {
        self.slot.is_some()
    }

    pub fn await_first_token(&mut self, due: Time) {
        self.due = Some(due);
        self.engine.ledger.note_awaited(due);
    }

    pub fn open(&mut self, arrives_by: Time) {
        self.engine.ledger.open_attempt(arrives_by);
        self.is_open = true;
    }

    /// The engine may be done with the request, although we are not. Later calls do nothing.
    pub fn close(&mut self) {
        if self.is_open {
            self.is_open = false;
            self.engine.ledger.end_attempt();
        }
    }

    /// The prompt no longer delays others. Later calls do nothing.
    pub fn finish_prefill(&mut self, now: Time) {
        if let Some(due) = self.due.take() {
            self.engine.ledger.end_awaited(due);
            self.engine.ledger.finish_prefill(self.held.prefill_tokens, now);
            self.held.prefill_tokens = 0;
            self.pool.waiters.wake();
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.close();
        if let Some(due) = self.due {
            self.engine.ledger.end_awaited(due);
        }
        self.engine.ledger.subtract(self.held);
        if let Some(weight) = self.background {
            self.engine.ledger.subtract_background(weight);
        }
        if let Some(slot) = self.slot.take() {
            self.engine.slots.release(slot);
        }
        if let Some(turn) = self.turn.take() {
            self.pool.report_turn(turn.end());
        }
        self.pool.waiters.wake();
    }
}
