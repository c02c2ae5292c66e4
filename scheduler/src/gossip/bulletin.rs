//! What one gateway tells the others about one pool.
//!
//! A bulletin has states and running totals, never changes, so that the next one makes up for one that is lost. Its
//! fields and their order, here and in the types that it holds, are a format between releases.

use serde::{Deserialize, Serialize};

use crate::adapters::AdapterId;
use crate::background::{BackgroundWeight, Limit};
use crate::engine::{EngineKey, Rotation};
use crate::ledger::Load;
use crate::others::{Claim, Pressure, Totals};
use crate::prefix::Batch;
use crate::sessions::Turn;
use crate::speed::Speed;

/// One pool of one process. Choose it at random.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct SenderId(pub u64);

#[derive(Clone, Debug, Deserialize, Serialize)]
pub struct Bulletin {
    pub(super) sender: SenderId,
    /// Rises with each bulletin.
    pub(super) number: u64,
    pub(super) uptime_ms: u64,
    /// Whether `engines` has all of the pool's, and not only those that have changed.
    pub(super) is_whole: bool,
    pub(super) engines: Vec<EngineReport>,
    /// The prompts that were sent since the last bulletin.
    pub(super) placements: Vec<(EngineKey, Batch)>,
    pub(super) turns: Vec<Turn>,
    pub(super) pressure: Pressure,
    pub(super) totals: Totals,
    pub(super) claims: Vec<Claim>,
    /// A gateway that has just started asks an older one what these engines have cached.
    pub(super) question: Option<(SenderId, Vec<EngineKey>)>,
    pub(super) answers: Vec<Answer>,
}

/// The sender's own requests on one engine.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub(super) struct EngineReport {
    pub key: EngineKey,
    pub load: ReportedLoad,
    /// A running total.
    pub sent_prefill_tokens: u64,
    /// These two are the parts of those that are background work.
    pub background: BackgroundWeight,
    pub sent_background_tokens: u64,
    /// While a request in the sender's queue waits for background work to give way.
    pub limit: Option<Limit>,
    pub lateness_ms: u32,
    pub rotation: Rotation,
    /// With the running requests of each.
    pub adapters: Vec<(AdapterId, u16)>,
    /// Only in a whole bulletin, and only while the sender's requests are measuring it.
    pub speed: Option<Speed>,
}

/// A [`Load`] in figures so small that no sum of them overflows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(super) struct ReportedLoad {
    prefill_tokens: u32,
    sequences: u32,
    kv_tokens: u32,
    cached_tokens: u32,
}

#[derive(Clone, Debug, Deserialize, Serialize)]
pub(super) struct Answer {
    pub to: SenderId,
    pub engine: EngineKey,
    pub history: Vec<Batch>,
}

impl Bulletin {
    pub fn sender(&self) -> SenderId {
        self.sender
    }
}

impl From<Load> for ReportedLoad {
    fn from(load: Load) -> Self {
        let narrow = |figure: u64| figure.try_into().unwrap_or(u32::MAX);
        Self {
            prefill_tokens: narrow(load.prefill_tokens),
            sequences: narrow(load.sequences),
            kv_tokens: narrow(load.kv_tokens),
            cached_tokens: narrow(load.cached_tokens),
        }
    }
}

impl From<ReportedLoad> for Load {
    fn from(load: ReportedLoad) -> Self {
        Self {
            prefill_tokens: load.prefill_tokens.into(),
            sequences: load.sequences.into(),
            kv_tokens: load.kv_tokens.into(),
            cached_tokens: load.cached_tokens.into(),
        }
    }
}
