//! Which prefixes a replica probably has cached.
//!
//! A fixed table of block fingerprints, shared by every shard without locks. Time is counted in
//! blocks inserted: an entry older than the replica's capacity has been evicted, and a hit makes it
//! young again. Racing writers and full buckets lose entries, so a match is an estimate.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use crate::blocks::{BLOCK_TOKENS, BlockHash};
use crate::demand::Prompt;
use crate::replica::Capacity;

/// 16 MB of table, for 16 million tokens in the smallest blocks.
const MAX_BLOCKS: u64 = 1 << 20;

pub struct PrefixMap {
    buckets: Box<[Bucket]>,
    /// Blocks inserted so far.
    clock: AtomicU32,
    capacity_blocks: u32,
    /// How many of a prompt's hashes make one of this replica's blocks.
    stride: usize,
}

/// One cache line of entries: a fingerprint in the high half, the clock at its last use in the low.
#[derive(Default)]
#[repr(align(64))]
struct Bucket([AtomicU64; 8]);

impl PrefixMap {
    pub fn new(capacity: Capacity) -> Self {
        let stride = (capacity.block_size as usize).div_ceil(BLOCK_TOKENS).max(1);
        let blocks = (capacity.kv_tokens / (stride * BLOCK_TOKENS) as u64).clamp(1, MAX_BLOCKS);
        // At most half full, so that a bucket seldom overflows.
        let buckets = (0..blocks.div_ceil(4).next_power_of_two()).map(|_| Bucket::default()).collect();
        Self { buckets, clock: AtomicU32::new(0), capacity_blocks: blocks as u32, stride }
    }

    /// The prompt's leading tokens that the replica would not have to compute.
    pub fn cached_tokens(&self, prompt: &Prompt) -> u32 {
        let block_tokens = self.stride * BLOCK_TOKENS;
        // The engine always recomputes the last token.
        let usable = (prompt.tokens.saturating_sub(1) as usize / block_tokens).min(prompt.hashes.len() / self.stride);
        let now = self.clock.load(Relaxed);
        let is_cached = |block: usize| self.contains(prompt.hashes[(block + 1) * self.stride - 1], now);
        // Most replicas have none of a prompt, which one probe shows.
        if usable == 0 || !is_cached(0) {
            return 0;
        }
        let (mut cached, mut at_most) = (1, usable);
        while cached < at_most {
            let middle = (cached + at_most).div_ceil(2);
            if is_cached(middle - 1) { cached = middle } else { at_most = middle - 1 }
        }
        (cached * block_tokens) as u32
    }

    /// Notes that the prompt was sent to the replica.
    pub fn insert(&self, prompt: &Prompt) {
        let start = self.clock.load(Relaxed);
        let mut now = start;
        let blocks = prompt.hashes.chunks_exact(self.stride).take(self.capacity_blocks as usize);
        // Last block first: like the engine, we then forget a prompt's tail before its head.
        for hash in blocks.rev().map(|block| block[self.stride - 1]) {
            let slots = &self.bucket(hash).0;
            let own = slots.iter().find(|slot| slot.load(Relaxed) >> 32 == fingerprint(hash));
            if own.is_none_or(|slot| age(slot.load(Relaxed), now) >= self.capacity_blocks) {
                now = now.wrapping_add(1);
            }
            if let Some(slot) = own.or_else(|| slots.iter().max_by_key(|slot| age(slot.load(Relaxed), now))) {
                slot.store(fingerprint(hash) << 32 | u64::from(now), Relaxed);
            }
        }
        self.clock.fetch_add(now.wrapping_sub(start), Relaxed);
    }

    fn contains(&self, hash: BlockHash, now: u32) -> bool {
        let mut entries = self.bucket(hash).0.iter().map(|slot| slot.load(Relaxed));
        entries.any(|entry| entry >> 32 == fingerprint(hash) && age(entry, now) < self.capacity_blocks)
    }

    fn bucket(&self, hash: BlockHash) -> &Bucket {
        &self.buckets[hash as usize & (self.buckets.len() - 1)]
    }
}

/// Never zero, which marks an empty slot.
fn fingerprint(hash: BlockHash) -> u64 {
    hash >> 32 | 1
}

fn age(entry: u64, now: u32) -> u32 {
    // Another shard may have stamped the entry ahead of our reading of the clock.
    if entry == 0 { u32::MAX } else { now.wrapping_sub(entry as u32).cast_signed().max(0).cast_unsigned() }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::blocks::hash_tokens;

    pub fn prompt(tokens: impl IntoIterator<Item = u32>) -> Prompt {
        let tokens: Vec<u32> = tokens.into_iter().collect();
        Prompt { tokens: tokens.len() as u32, hashes: hash_tokens(0, &tokens).collect() }
    }

    #[test]
    fn hits_are_whole_blocks_and_leave_the_last_token() {
        let map = PrefixMap::new(Capacity { kv_tokens: 10_000, block_size: 32 });
        map.insert(&prompt(0..70));
        assert_eq!(map.cached_tokens(&prompt(0..70)), 64);
        assert_eq!(map.cached_tokens(&prompt(0..64)), 32);
        assert_eq!(map.cached_tokens(&prompt((0..50).chain(900..990))), 32);
        assert_eq!(map.cached_tokens(&prompt(1..71)), 0);
    }

    #[test]
    fn old_prompts_are_evicted_and_used_ones_stay() {
        let map = PrefixMap::new(Capacity { kv_tokens: 16_000, block_size: 16 });
        let (cold, hot) = (prompt(0..161), prompt(1000..1161));
        map.insert(&cold);
        for round in 2..100 {
            map.insert(&hot);
            map.insert(&prompt(round * 1000..round * 1000 + 800));
        }
        assert_eq!((map.cached_tokens(&cold), map.cached_tokens(&hot)), (0, 160));
    }

    #[test]
    fn a_prompt_loses_its_tail_first() {
        let map = PrefixMap::new(Capacity { kv_tokens: 1600, block_size: 16 });
        map.insert(&prompt(0..801));
        map.insert(&prompt(1000..2200));
        assert_eq!(map.cached_tokens(&prompt(0..801)), 400);
    }
}
