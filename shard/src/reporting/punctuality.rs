//! How requests did against their targets, and what held up those that missed one.

use std::time::Duration;

use scheduler::request::Tier;

/// The reference fleet's targets, for requests with no tier. They serve reports alone: admission never sees them.
pub const REFERENCE: Tier = Tier {
    priority: 0,
    ttft: Some(Duration::from_millis(400)),
    tpot: Some(Duration::from_millis(50)),
    max_queue: None,
    yields_to: None,
};
pub const REFERENCE_MEDIAN_TTFT: Duration = Duration::from_millis(180);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Latency {
    Ttft,
    Tpot,
}

impl Latency {
    pub const ALL: [Self; 2] = [Self::Ttft, Self::Tpot];

    pub fn name(self) -> &'static str {
        match self {
            Self::Ttft => "ttft",
            Self::Tpot => "tpot",
        }
    }

    /// A tier that leaves a target out, such as one for batches, has none.
    pub fn target(self, tier: Option<Tier>) -> Option<Duration> {
        let tier = tier.unwrap_or(REFERENCE);
        match self {
            Self::Ttft => tier.ttft,
            Self::Tpot => tier.tpot,
        }
    }
}

/// Where most of a late request's time went, as far as the request itself can tell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Holdup {
    Upload,
    Gateway,
    /// Behind other requests, in our queue or on its replica.
    Others,
    /// On a replica that failed it or fell silent.
    Failure,
    /// On a replica whose steps were far slower than they should be.
    SlowReplica,
    OwnPrefill,
    /// On its replica, beyond what the work there explains.
    Unexplained,
}

impl Holdup {
    pub const ALL: [Self; 7] = [
        Self::Upload,
        Self::Gateway,
        Self::Others,
        Self::Failure,
        Self::SlowReplica,
        Self::OwnPrefill,
        Self::Unexplained,
    ];
}

/// Each request counts once, as soon as its result is sure.
#[derive(Clone, Copy, Default)]
pub struct TargetTally {
    pub met: u64,
    pub missed: u64,
    /// Of those that met the reference TTFT, the ones that were above its median.
    pub above_median: u64,
    /// By [`Holdup`], for both kinds of miss.
    pub holdups: [u64; Holdup::ALL.len()],
}

impl TargetTally {
    pub fn combine(self, other: Self, count: fn(u64, u64) -> u64) -> Self {
        Self {
            met: count(self.met, other.met),
            missed: count(self.missed, other.missed),
            above_median: count(self.above_median, other.above_median),
            holdups: std::array::from_fn(|index| count(self.holdups[index], other.holdups[index])),
        }
    }
}
