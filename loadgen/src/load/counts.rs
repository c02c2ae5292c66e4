//! Counts of requests, which add up across workers.

use std::ops::AddAssign;

use serde::Serialize;

/// How a class of requests fared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Counts {
    pub offered: u64,
    pub completed: u64,
    /// Completed within the targets for TTFT and TPOT.
    pub in_time: u64,
}

impl Counts {
    pub fn in_time_percent(&self) -> f64 {
        self.in_time as f64 * 100.0 / self.offered.max(1) as f64
    }

    /// Rounded down to a tenth, so that 100% means all.
    pub fn shown_percent(&self) -> f64 {
        (self.in_time * 1_000 / self.offered.max(1)) as f64 / 10.0
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.offered += other.offered;
        self.completed += other.completed;
        self.in_time += other.in_time;
    }
}
