//! A sequence, and how it takes, fills and gives back KV blocks.

use std::time::Duration;

use super::blocks::{BlockId, BlockPool};
use super::host::HostTier;
use super::{AdapterId, BlockHash, Config, Leg, Request, RequestId, Token};

/// A change to the prefix cache. A hit is none, and one hash can be stored twice.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KvEvent {
    /// Consecutive blocks of `request`, from its block number `first_block` on, were cached.
    Stored {
        request: RequestId,
        first_block: usize,
        parent: Option<BlockHash>,
        hashes: Vec<BlockHash>,
    },
    Removed(BlockHash),
    /// These two are of host memory.
    Offloaded(Vec<BlockHash>),
    Dropped(Vec<BlockHash>),
}

pub(super) struct Sequence {
    pub id: RequestId,
    pub adapter: Option<AdapterId>,
    pub leg: Leg,
    pub prompt_tokens: usize,
    /// The prompt and the output so far.
    pub tokens: usize,
    /// The length at which the sequence ends.
    pub final_tokens: usize,
    /// Tokens whose KV exists, or will when the step in flight ends.
    pub computed_tokens: usize,
    /// Prompt tokens found in the cache when the sequence first ran.
    pub cached_tokens: Option<usize>,
    /// Until then, blocks are on their way from host memory.
    pub loaded_at: Duration,
    pub blocks: Vec<BlockId>,
    /// How many of `blocks` are in the cache.
    full_blocks: usize,
    /// Of every block that the sequence will fill.
    hashes: Vec<BlockHash>,
}

impl Sequence {
    /// Appends the next output token.
    pub fn sample(&mut self) -> Token {
        let index = self.tokens - self.prompt_tokens;
        self.tokens += 1;
        let last = self.tokens == self.final_tokens;
        Token { request: self.id, index, last, cached_tokens: self.cached_tokens.unwrap_or(0) }
    }
}

pub(super) struct Memory {
    pub pool: BlockPool,
    pub events: Option<Vec<KvEvent>>,
    host: Option<HostTier>,
    block_size: usize,
}

impl Memory {
    pub fn new(config: &Config) -> Self {
        let block_size = config.block_size;
        let host_blocks = config.host_kv_tokens / block_size;
        Self {
            pool: BlockPool::new(config.kv_tokens / block_size),
            events: config.kv_events.then(Vec::new),
            host: (host_blocks > 0).then(|| HostTier::new(host_blocks)),
            block_size,
        }
    }

    pub fn capacity_tokens(&self) -> usize {
        self.pool.capacity() * self.block_size
    }

    pub fn sequence(&self, request: &Request) -> Sequence {
        let final_tokens = request.prompt_tokens + request.output_tokens;
        Sequence {
            id: request.id,
            adapter: request.adapter,
            leg: request.leg,
            prompt_tokens: request.prompt_tokens,
            tokens: request.prompt_tokens,
            final_tokens,
            computed_tokens: 0,
            cached_tokens: None,
            loaded_at: Duration::ZERO,
            blocks: Vec::with_capacity(final_tokens.div_ceil(self.block_size)),
            full_blocks: 0,
            hashes: request.block_hashes(final_tokens / self.block_size),
        }
    }

    pub fn cached_tokens(&self, request: &Request) -> usize {
        let hashes = request.block_hashes(request.prompt_tokens / self.block_size);
        hashes.into_iter().map_while(|hash| self.pool.find(hash)).count() * self.block_size
    }

    /// Gives a waiting sequence its cached prefix, if the rest of its tokens would fit too.
    pub fn admit(&mut self, sequence: &mut Sequence) -> bool {
        // The last token is always computed, since its logits are needed.
        let reusable = &sequence.hashes[..(sequence.tokens - 1) / self.block_size];
        sequence.blocks.extend(reusable.iter().map_while(|&hash| self.pool.find(hash)));
        let shared = sequence.blocks.iter().filter(|&&id| !self.pool.is_free(id)).count();
        if sequence.tokens.div_ceil(self.block_size) - shared > self.pool.free() {
            sequence.blocks.clear();
            return false;
        }
        for &id in &sequence.blocks {
            self.pool.hold(id);
        }
        sequence.full_blocks = sequence.blocks.len();
        sequence.computed_tokens = sequence.full_blocks * self.block_size;
        true
    }

    /// Gives a sequence that has just been admitted what host memory has beyond that, and says how many tokens.
    pub fn load(&mut self, sequence: &mut Sequence) -> usize {
        let Some(host) = &self.host else { return 0 };
        let missing = &sequence.hashes[sequence.full_blocks..(sequence.tokens - 1) / self.block_size];
        let tokens = host.count(missing) * self.block_size;
        assert!(self.extend(sequence, tokens), "admission checks for room");
        tokens
    }

    /// Makes room for the KV of `tokens` more tokens, or changes nothing and returns false.
    #[inline]
    pub fn extend(&mut self, sequence: &mut Sequence, tokens: usize) -> bool {
        let end = sequence.computed_tokens + tokens;
        if end > sequence.blocks.len() * self.block_size && !self.allocate(sequence, end) {
            return false;
        }
        // vLLM caches a block when its tokens are scheduled, not when they have been computed.
        if end >= (sequence.full_blocks + 1) * self.block_size {
            self.cache(sequence, end / self.block_size);
        }
        sequence.computed_tokens = end;
        true
    }

    /// The tail goes first, so that it is evicted first and the prefix stays usable.
    pub fn release(&mut self, sequence: &mut Sequence) {
        if let Some(host) = &mut self.host {
            let (stored, dropped) = host.store(&sequence.hashes[..sequence.full_blocks]);
            if let Some(events) = &mut self.events {
                events.push(KvEvent::Offloaded(stored));
                if !dropped.is_empty() {
                    events.push(KvEvent::Dropped(dropped));
                }
            }
        }
        for id in sequence.blocks.drain(..).rev() {
            self.pool.release(id);
        }
    }

    fn allocate(&mut self, sequence: &mut Sequence, tokens: usize) -> bool {
        let missing = tokens.div_ceil(self.block_size) - sequence.blocks.len();
        if missing > self.pool.free() {
            return false;
        }
        for _ in 0..missing {
            let (id, evicted) = self.pool.allocate();
            sequence.blocks.push(id);
            if let Some(events) = &mut self.events {
                events.extend(evicted.map(KvEvent::Removed));
            }
        }
        true
    }

    fn cache(&mut self, sequence: &mut Sequence, full_blocks: usize) {
        let first_block = std::mem::replace(&mut sequence.full_blocks, full_blocks);
        let hashes = &sequence.hashes[first_block..full_blocks];
        for (&id, &hash) in sequence.blocks[first_block..].iter().zip(hashes) {
            self.pool.cache(id, hash);
        }
        if let Some(events) = &mut self.events {
            let parent = sequence.hashes[..first_block].last().copied();
            events.push(KvEvent::Stored { request: sequence.id, first_block, parent, hashes: hashes.to_vec() });
        }
    }
}
