//! A replica: the part that lasts, and the part that each poll replaces.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use xxhash_rust::xxh3::xxh3_64;

use crate::ledger::Ledger;
use crate::prefix::PrefixMap;

/// Unique within the process, and never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReplicaId(u64);

/// Outlives snapshots, so that a charge is always released where it was made.
pub struct Replica {
    pub id: ReplicaId,
    pub name: String,
    pub ledger: Ledger,
    /// The same on every gateway, so that they break ties alike.
    pub(crate) name_hash: u64,
}

impl Replica {
    pub fn new(name: String) -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = ReplicaId(NEXT_ID.fetch_add(1, Ordering::Relaxed));
        Arc::new(Self { id, name_hash: xxh3_64(name.as_bytes()), name, ledger: Ledger::default() })
    }
}

/// The size of a replica's KV cache.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct Capacity {
    pub kv_tokens: u64,
    pub block_size: u32,
}

/// One row of the replica table, as old as the last poll.
#[derive(Clone)]
pub struct Candidate {
    pub replica: Arc<Replica>,
    /// Replaced by an empty one when the replica restarts.
    pub prefixes: Arc<PrefixMap>,
    pub healthy: bool,
    /// Sequences that others sent to the replica. `None` when its metrics cannot be read.
    pub foreign_sequences: Option<u64>,
}
