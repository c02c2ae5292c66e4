//! One engine's way out of rotation and back.

use std::time::Duration;

use crate::Time;
use crate::engine::Rotation;
use crate::feedback::Stage;

/// A trial that fails before output costs its client nothing, so the next may come soon.
const FIRST_EJECTION_BEFORE_OUTPUT: Duration = Duration::from_secs(2);
/// A trial that fails later breaks an answer.
const FIRST_EJECTION_AFTER_OUTPUT: Duration = Duration::from_secs(20);
/// Each ejection soon after another lasts twice as long, up to this.
const LONGEST_EJECTION: Duration = Duration::from_secs(40);
/// Whole answers that end a trial.
const PASSES: u32 = 3;

/// An engine's last ejection, and the trial after it.
#[derive(Default)]
pub(super) struct Ejection {
    length: Duration,
    /// When the ejection ended, or will.
    until: Time,
    passes: u32,
}

impl Ejection {
    pub fn begin(&mut self, stage: Stage, was: Rotation, now: Time) {
        let shortest = match stage {
            Stage::BeforeOutput => FIRST_EJECTION_BEFORE_OUTPUT,
            Stage::AfterOutput => FIRST_EJECTION_AFTER_OUTPUT,
        };
        let is_relapse = was == Rotation::Trial || now < self.until + 2 * LONGEST_EJECTION;
        self.length = if is_relapse { (2 * self.length).clamp(shortest, LONGEST_EJECTION) } else { shortest };
        self.until = now + self.length;
        self.passes = 0;
    }

    pub fn begin_trial(&mut self, now: Time) {
        self.until = now;
        self.passes = 0;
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
