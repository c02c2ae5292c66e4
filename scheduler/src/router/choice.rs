//! One engine as an option for one request.

use std::cmp::Ordering;

use super::forecast::Forecast;
use crate::candidate::Candidate;

pub(super) struct Choice<'a> {
    pub candidate: &'a Candidate,
    pub forecast: Forecast,
    pub obstacle: Option<Obstacle>,
    pub cost: f64,
    /// The part of the cost that only keeps gateways from choosing the same engine.
    pub collision_cost: f64,
    /// The prefill runs on another engine, and the forecast covers both.
    pub is_split: bool,
}

/// Why an engine cannot take a request now.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    KvRoom,
    AdapterSlot,
    Ttft,
    Tpot,
    /// The request costs much less on an engine that is only full for the moment.
    Detour,
    /// The request would push out sessions that are about to return.
    Sessions,
    /// More requests would get no more done there.
    Saturated,
    /// Requests of a higher tier are being refused.
    HigherTier,
    /// Background work would leave too little room for higher tiers.
    Leeway,
    /// The engine is on trial, and has had its test.
    Trial,
    /// There is no engine in rotation at all.
    NoEngine,
}

impl Obstacle {
    pub fn name(self) -> &'static str {
        match self {
            Self::KvRoom => "kv_room",
            Self::AdapterSlot => "adapter_slot",
            Self::Ttft => "ttft",
            Self::Tpot => "tpot",
            Self::Detour => "detour",
            Self::Sessions => "sessions",
            Self::Saturated => "saturated",
            Self::HigherTier => "higher_tier",
            Self::Leeway => "leeway",
            Self::Trial => "trial",
            Self::NoEngine => "no_replica",
        }
    }
}

/// One candidate's part in a decision. Times are in seconds.
#[derive(Clone, Debug, serde::Serialize)]
pub struct Considered {
    #[serde(rename = "replica")]
    pub engine: String,
    pub chosen: bool,
    pub is_split: bool,
    pub cost: f64,
    pub obstacle: Option<Obstacle>,
    #[serde(flatten)]
    pub forecast: Forecast,
}

impl<'a> Choice<'a> {
    pub fn new(candidate: &'a Candidate, forecast: Forecast) -> Self {
        Self { candidate, forecast, obstacle: None, cost: 0.0, collision_cost: 0.0, is_split: false }
    }

    /// What the engine would cost with no other gateway choosing.
    pub fn own_cost(&self) -> f64 {
        self.cost - self.collision_cost
    }

    pub fn by_cost(a: &&Self, b: &&Self) -> Ordering {
        a.cost.total_cmp(&b.cost)
    }

    pub fn explain(&self, best: &Self) -> Considered {
        let &Self { candidate, forecast, obstacle, cost, is_split, .. } = self;
        Considered {
            engine: candidate.engine.name.clone(),
            chosen: std::ptr::eq(self, best),
            is_split,
            cost,
            obstacle,
            forecast,
        }
    }
}
