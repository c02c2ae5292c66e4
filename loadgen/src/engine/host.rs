//! KV in host memory, after vLLM's `--kv-offloading-size`: a copy of each full block, of which the least recently used go.

use super::blocks::BlockPool;
use super::request::BlockHash;

pub(super) struct HostTier(BlockPool);

impl HostTier {
    pub fn new(blocks: usize) -> Self {
        Self(BlockPool::new(blocks))
    }

    /// How many of these blocks it has, from the first on.
    pub fn count(&self, hashes: &[BlockHash]) -> usize {
        hashes.iter().map_while(|&hash| self.0.find(hash)).count()
    }

    /// The last goes in first, so that it is evicted first and the prefix stays usable. Gives the blocks that were
    /// new, and those that made room for them.
    pub fn store(&mut self, hashes: &[BlockHash]) -> (Vec<BlockHash>, Vec<BlockHash>) {
        let mut stored = Vec::new();
        let mut dropped = Vec::new();
        for &hash in hashes.iter().rev() {
            let id = if let Some(id) = self.0.find(hash) {
                self.0.hold(id);
                id
            } else {
                let (id, evicted) = self.0.allocate();
                self.0.cache(id, hash);
                stored.push(hash);
                dropped.extend(evicted);
                id
            };
            self.0.release(id);
        }
        dropped.retain(|&hash| self.0.find(hash).is_none());
        (stored, dropped)
    }
}
