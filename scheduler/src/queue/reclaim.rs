//! Has [background work](crate::background) give way to the tickets that it blocks, one attempt at a time.
//!
//! The limit is just under an engine's weight. Each attempt that stops wakes the queue, which then either grants the
//! ticket or lowers the limit again.

use std::sync::Arc;

use crate::Time;
use crate::background::{Limit, Shortage};
use crate::engine::Engine;

#[derive(Default)]
pub(super) struct Reclaims {
    /// The engines that have our limit, each with whether this poll has asked for it.
    engines: Vec<(Arc<Engine>, bool)>,
}

impl Reclaims {
    /// Only a poll's first ticket for an engine counts.
    pub fn ask(&mut self, engine: &Arc<Engine>, shortage: Shortage, now: Time) {
        match self.engines.iter_mut().find(|(known, _)| known.id == engine.id) {
            Some((_, true)) => return,
            Some((_, is_asked)) => *is_asked = true,
            None => self.engines.push((Arc::clone(engine), true)),
        }
        let weight = (engine.ledger.total_load().weight() as u64).saturating_sub(1);
        engine.weight_limits.by_queue.set(Limit { weight, shortage }, now);
    }

    /// Lifts the limits that nobody has asked for since the last call.
    pub fn lift_unasked(&mut self) {
        self.engines.retain_mut(|(engine, is_asked)| {
            if !*is_asked {
                engine.weight_limits.by_queue.lift();
            }
            std::mem::take(is_asked)
        });
    }

    pub fn lift_all(&mut self) {
        for (engine, _) in self.engines.drain(..) {
            engine.weight_limits.by_queue.lift();
        }
    }
}

impl Drop for Reclaims {
    fn drop(&mut self) {
        self.lift_all();
    }
}
