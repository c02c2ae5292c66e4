//! The part of an engine that outlasts snapshots.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use xxhash_rust::xxh3::xxh3_64;

use crate::Time;
use crate::adapters::Slots;
use crate::background::WeightLimits;
use crate::estimate::Estimate;
use crate::failings::Failings;
use crate::ledger::Ledger;
use crate::speed::Speed;
use crate::vitals::Vitals;

/// A stalled engine that has been sent nothing for this long is worth another try.
const STALL_RETRY: Duration = Duration::from_secs(10);

/// Unique within the process, and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EngineId(u64);

/// What gateways call an engine among themselves. Two that mean different engines must not have the same key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Deserialize, serde::Serialize)]
pub struct EngineKey(u64);

impl EngineKey {
    pub fn of(description: &str) -> Self {
        Self(xxh3_64(description.as_bytes()))
    }
}

/// One engine: a data-parallel server has several. An engine outlives snapshots, so that a charge is
/// always released where it was made.
pub struct Engine {
    pub id: EngineId,
    pub name: String,
    pub ledger: Ledger,
    pub vitals: Vitals,
    pub failings: Failings,
    /// The same on every gateway, so that they break ties alike.
    pub(crate) name_hash: u64,
    pub(crate) slots: Slots,
    pub(crate) hearsay: Hearsay,
    pub(crate) weight_limits: WeightLimits,
    /// The seconds of its latest step that background work did not slow, or 0.
    pub(crate) unfilled_step: Estimate,
}

impl Engine {
    pub fn new(name: String) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: EngineId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            name_hash: xxh3_64(name.as_bytes()),
            name,
            ledger: Ledger::default(),
            vitals: Vitals::default(),
            failings: Failings::default(),
            slots: Slots::default(),
            hearsay: Hearsay::default(),
            weight_limits: WeightLimits::default(),
            unfilled_step: Estimate::default(),
        })
    }

    /// Whether the engine has left a request waiting in vain or failed many, and has given none any output since.
    pub fn is_stalled(&self, now: Time) -> bool {
        let is_due_a_try = now >= self.ledger.last_sent() + STALL_RETRY;
        self.vitals.stalled_at() > self.vitals.last_output() && !is_due_a_try
    }
}

/// What other gateways have found out about an engine, for its [review](crate::review).
#[derive(Default)]
pub(crate) struct Hearsay {
    /// Set when one of them ejects the engine, and cleared by the review.
    pub was_ejected: AtomicBool,
    /// As learned by one that has requests there now.
    pub speed: ArcSwapOption<Speed>,
}

/// The size of an engine's KV cache.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Capacity {
    pub kv_tokens: u64,
    pub block_size: u32,
}

/// What the [review](crate::review) has made of an engine's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Rotation {
    #[default]
    In,
    /// The engine did clearly worse than its peers, and gets nothing.
    Ejected,
    /// The engine gets a request now and then, until a few have been answered.
    Trial,
}

/// What an engine is there for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// The engine answers requests, and prefills those that are not worth splitting.
    #[default]
    Decode,
    /// The engine only prefills, and another engine reads the result from it.
    Prefill,
}

impl Role {
    pub const ALL: [Self; 2] = [Self::Decode, Self::Prefill];

    pub fn name(self) -> &'static str {
        match self {
            Self::Decode => "decode",
            Self::Prefill => "prefill",
        }
    }
}
