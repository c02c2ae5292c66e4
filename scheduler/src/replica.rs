//! A replica: the part that lasts, and the part that each poll replaces.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64;

use crate::adapters::{AdapterId, Slots};
use crate::blocks::BLOCK_TOKENS;
use crate::ledger::Ledger;
use crate::prefix::PrefixMap;
use crate::scrape::Observed;
use crate::speed::{Learner, Speed};

/// What the prefix map assumes of a replica that does not tell: an 8B model on one A100.
const USUAL_CAPACITY: Capacity = Capacity { kv_tokens: 440_000, block_size: 16 };

/// Unique within the process, and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReplicaId(u64);

/// One engine: a data-parallel server has several. It outlives snapshots, so that a charge is
/// always released where it was made.
pub struct Replica {
    pub id: ReplicaId,
    pub name: String,
    pub ledger: Ledger,
    /// The same on every gateway, so that they break ties alike.
    pub(crate) name_hash: u64,
    pub(crate) learner: Learner,
    pub(crate) slots: Slots,
}

impl Replica {
    pub fn new(name: String) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Arc::new(Self {
            id: ReplicaId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            name_hash: xxh3_64(name.as_bytes()),
            name,
            ledger: Ledger::default(),
            learner: Learner::default(),
            slots: Slots::default(),
        })
    }

    /// As learned so far.
    pub fn speed(&self) -> Speed {
        self.learner.speed()
    }
}

/// The size of a replica's KV cache.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Capacity {
    pub kv_tokens: u64,
    pub block_size: u32,
}

/// A replica as the router sees it, as old as the last poll. The poller keeps one for each replica,
/// and publishes clones.
#[derive(Clone)]
pub struct Candidate {
    pub replica: Arc<Replica>,
    pub prefixes: Arc<PrefixMap>,
    pub healthy: bool,
    /// In (0, 1]: the part of a full share that a new or readmitted replica should get.
    pub ramp: f64,
    /// In the gateway's own zone, which decides only between close scores.
    pub is_local: bool,
    /// Change it with [`Self::set_capacity`]. While it is unknown, KV room holds nothing back.
    pub capacity: Option<Capacity>,
    /// Set by [`Self::handle_scrape`].
    pub observed: Option<Observed>,
    /// vLLM's `--max-loras`, if known.
    pub adapter_slots: Option<u32>,
    /// The adapters that the replica would accept a request for.
    pub adapters: Vec<AdapterId>,
}

impl Candidate {
    /// Healthy, at its full share, and with an empty cache.
    pub fn new(replica: Arc<Replica>, capacity: Option<Capacity>) -> Self {
        Self {
            replica,
            prefixes: Arc::new(PrefixMap::new(capacity.unwrap_or(USUAL_CAPACITY))),
            healthy: true,
            ramp: 1.0,
            is_local: false,
            capacity,
            observed: None,
            adapter_slots: None,
            adapters: Vec::new(),
        }
    }

    /// Either may be known without the other. A change starts a new prefix map.
    pub fn set_capacity(&mut self, kv_tokens: Option<u64>, block_size: Option<u32>) {
        let block_size = block_size.unwrap_or(USUAL_CAPACITY.block_size);
        let capacity = kv_tokens.map(|kv_tokens| Capacity { kv_tokens, block_size });
        if std::mem::replace(&mut self.capacity, capacity) != capacity
            || self.prefixes.block_tokens() != (block_size as usize).max(1).next_multiple_of(BLOCK_TOKENS)
        {
            self.prefixes = Arc::new(PrefixMap::new(capacity.unwrap_or(Capacity { block_size, ..USUAL_CAPACITY })));
        }
    }

    /// The engine has lost its cache and its adapters.
    pub fn handle_restart(&mut self) {
        self.prefixes.clear();
        self.replica.slots.forget_idle();
        self.adapters.clear();
        self.observed = None;
    }
}
