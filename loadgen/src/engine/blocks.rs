//! Paged KV memory and its prefix cache, after vLLM's `v1/core/block_pool.py`.
//!
//! A block that nobody holds is free, but keeps its hash, and so can still be hit, until it is
//! handed out again. Both the free list and the hash table are threaded through the blocks, so
//! nothing is allocated after start-up, and two blocks may carry one hash, as they may in vLLM.

use super::BlockHash;

pub(super) type BlockId = u32;

/// Block 0 is never handed out: it closes the ring of free blocks and ends each hash bucket.
const NULL: BlockId = 0;

#[derive(Clone, Copy)]
struct Block {
    hash: Option<BlockHash>,
    holders: u32,
    next_in_bucket: BlockId,
    previous_free: BlockId,
    next_free: BlockId,
}

pub(super) struct BlockPool {
    blocks: Vec<Block>,
    /// The length is a power of two.
    buckets: Vec<BlockId>,
    free: usize,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        let ring = BlockId::try_from(capacity + 1).expect("block ids fit in 32 bits");
        let block = |id| Block {
            hash: None,
            holders: 0,
            next_in_bucket: NULL,
            previous_free: if id == NULL { ring - 1 } else { id - 1 },
            next_free: (id + 1) % ring,
        };
        let buckets = vec![NULL; (2 * capacity).next_power_of_two()];
        Self { blocks: (0..ring).map(block).collect(), buckets, free: capacity }
    }

    pub fn capacity(&self) -> usize {
        self.blocks.len() - 1
    }

    pub fn free(&self) -> usize {
        self.free
    }

    pub fn is_free(&self, id: BlockId) -> bool {
        self.block(id).holders == 0
    }

    pub fn find(&self, hash: BlockHash) -> Option<BlockId> {
        let mut id = self.buckets[self.bucket(hash)];
        while id != NULL && self.block(id).hash != Some(hash) {
            id = self.block(id).next_in_bucket;
        }
        (id != NULL).then_some(id)
    }

    /// Takes the block that has been free for longest, and returns the hash that this evicts.
    pub fn allocate(&mut self) -> (BlockId, Option<BlockHash>) {
        let id = self.block(NULL).next_free;
        assert_ne!(id, NULL, "the caller checks for room");
        self.hold(id);
        let evicted = self.block_mut(id).hash.take();
        if let Some(hash) = evicted {
            self.remove_from_bucket(id, hash);
        }
        (id, evicted)
    }

    pub fn hold(&mut self, id: BlockId) {
        let Block { holders, previous_free, next_free, .. } = *self.block(id);
        if holders == 0 {
            self.link(previous_free, next_free);
            self.free -= 1;
        }
        self.block_mut(id).holders += 1;
    }

    pub fn release(&mut self, id: BlockId) {
        let block = self.block_mut(id);
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        // A block that cannot be hit is reused before any that can.
        let (previous, next) = match block.hash {
            Some(_) => (self.block(NULL).previous_free, NULL),
            None => (NULL, self.block(NULL).next_free),
        };
        self.link(previous, id);
        self.link(id, next);
        self.free += 1;
    }

    /// Makes a held block, now full, findable.
    pub fn cache(&mut self, id: BlockId, hash: BlockHash) {
        let bucket = self.bucket(hash);
        let next = std::mem::replace(&mut self.buckets[bucket], id);
        let block = self.block_mut(id);
        block.hash = Some(hash);
        block.next_in_bucket = next;
    }

    fn remove_from_bucket(&mut self, id: BlockId, hash: BlockHash) {
        let bucket = self.bucket(hash);
        let next = self.block(id).next_in_bucket;
        let mut previous = self.buckets[bucket];
        if previous == id {
            self.buckets[bucket] = next;
            return;
        }
        while self.block(previous).next_in_bucket != id {
            previous = self.block(previous).next_in_bucket;
        }
        self.block_mut(previous).next_in_bucket = next;
    }

    fn link(&mut self, previous: BlockId, next: BlockId) {
        self.block_mut(previous).next_free = next;
        self.block_mut(next).previous_free = previous;
    }

    fn bucket(&self, hash: BlockHash) -> usize {
        hash.get() as usize & (self.buckets.len() - 1)
    }

    fn block(&self, id: BlockId) -> &Block {
        &self.blocks[id as usize]
    }

    fn block_mut(&mut self, id: BlockId) -> &mut Block {
        &mut self.blocks[id as usize]
    }

    /// Checks the pool against the blocks that sequences hold, and returns every cached hash.
    #[cfg(test)]
    pub fn audit(&self, held: impl Iterator<Item = BlockId>) -> Vec<BlockHash> {
        let mut holders = vec![0; self.blocks.len()];
        for id in held {
            holders[id as usize] += 1;
        }
        assert_eq!(holders, self.blocks.iter().map(|block| block.holders).collect::<Vec<_>>());

        let ring = std::iter::successors(Some(NULL), |&id| Some(self.block(id).next_free));
        let mut free: Vec<_> = ring.skip(1).take_while(|&id| id != NULL).collect();
        free.sort_unstable();
        assert_eq!(free, (1..self.blocks.len() as BlockId).filter(|&id| self.is_free(id)).collect::<Vec<_>>());
        assert_eq!(free.len(), self.free);

        let hashes: Vec<_> = self.blocks.iter().filter_map(|block| block.hash).collect();
        assert!(hashes.iter().all(|&hash| self.find(hash).is_some()));
        hashes
    }
}
