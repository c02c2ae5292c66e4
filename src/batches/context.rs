//! What all batches on one gateway share.

use std::io;
use std::sync::Arc;

use shard::{Gateway, Phase};
use tokio::sync::{Notify, Semaphore};

use super::board::Board;
use super::store::Store;
use crate::config::BatchesConfig;

/// A longer line takes several places, so that the places bound memory too.
const PLACE_BYTES: usize = 16 << 10;
/// Answers that have been read from the shards and not yet stored. A larger one is read alone.
pub const MAX_UNSAVED_BYTES: usize = 16 << 20;
/// Lines may take one in so many of the shards' connections. Each needs a descriptor more than a client does.
const CONNECTIONS_PER_LINE: usize = 6;

pub struct Context {
    pub gateway: Arc<Gateway>,
    pub store: Store,
    pub config: BatchesConfig,
    pub board: Board,
    /// For lines in flight.
    pub places: Semaphore,
    pub max_places: usize,
    pub unsaved_bytes: Arc<Semaphore>,
    /// One file is checked at a time, since that holds its longest line in memory.
    pub checking: Semaphore,
    /// A batch has been made or cancelled here, or has ended.
    pub changed: Notify,
}

impl Context {
    pub fn new(gateway: Arc<Gateway>, store: Store, config: BatchesConfig) -> Self {
        let connections: usize = gateway.shards.iter().map(|shard| shard.settings.max_connections).sum();
        let max_places = (connections / CONNECTIONS_PER_LINE).clamp(1, config.max_in_flight.get() as usize);
        Self {
            gateway,
            store,
            config,
            board: Board::default(),
            places: Semaphore::new(max_places),
            max_places,
            unsaved_bytes: Arc::new(Semaphore::new(MAX_UNSAVED_BYTES)),
            checking: Semaphore::new(1),
            changed: Notify::new(),
        }
    }

    pub fn places_for(&self, line_bytes: usize) -> usize {
        line_bytes.div_ceil(PLACE_BYTES).clamp(1, self.max_places)
    }

    pub fn max_per_tenant(&self) -> u64 {
        self.config.max_per_tenant.0 as u64
    }

    pub fn is_leaving(&self) -> bool {
        self.gateway.phase() != Phase::Serving
    }
}

/// Runs `work` where it may wait for the disk.
pub async fn on_disk<T, E>(work: impl FnOnce() -> Result<T, E> + Send + 'static) -> Result<T, E>
where
    T: Send + 'static,
    E: From<io::Error> + Send + 'static,
{
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}
