//! One engine's way out of rotation and back.

use std::time::Duration;

use crate::Time;
use crate::engine::Rotation;
use crate::feedback::Stage;

/// A trial that fails before output costs its client nothing, so the next may come soon. One that
/// fails later breaks an answer.
const FIRST_EJECTION: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(20)];
/// Each ejection soon after another lasts twice as long, up to this.
const LONGEST_EJECTION: Duration = Duration::from_secs(40);
/// Whole answers that end a trial.
const PASSES: u32 = 3;

#[derive(Default)]
pub(super) struct Ejection {
    /// How long the last ejection was, and when it ended or will.
    length: Duration,
    until: Time,
    passes: u32,
}

impl Ejection {
    pub fn eject(&mut self, stage: Stage, was: Rotation, now: Time) -> Rotation {
        let is_relapse = was == Rotation::Trial || now < self.until + 2 * LONGEST_EJECTION;
        let doubled = if is_relapse { 2 * self.length } else { Duration::ZERO };
        self.length = doubled.clamp(FIRST_EJECTION[stage as usize], LONGEST_EJECTION);
        (self.until, self.passes) = (now + self.length, 0);
        Rotation::Ejected
    }

    pub fn begin_trial(&mut self, now: Time) -> Rotation {
        self.until = now;
        Rotation::Trial
    }

    pub fn is_over(&self, now: Time) -> bool {
        now >= self.until
    }

    /// Whether a request that was sent at this time went to the engine on trial.
    pub fn is_trial(&self, sent: Time) -> bool {
        sent >= self.until
    }

    pub fn note_pass(&mut self) {
        self.passes += 1;
    }

    pub fn has_passed(&self) -> bool {
        self.passes >= PASSES
    }
}
