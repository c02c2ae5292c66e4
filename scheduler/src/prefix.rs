//! Which prefixes a replica probably has cached.
//!
//! A fixed table of block fingerprints, shared by every shard without locks. It evicts as the engine
//! does, least recently used first: each entry carries the *epoch* of its last use, each epoch counts
//! its blocks, and the oldest epochs lapse once the counts exceed the replica's capacity. An entry
//! that a KV event confirmed stays until another removes it.
//!
//! Racing writers and full buckets lose entries, so a match is an estimate.

use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::Relaxed};

use crossbeam::utils::CachePadded;

use crate::blocks::{BLOCK_TOKENS, BlockHash};
use crate::demand::Prompt;
use crate::replica::Capacity;

/// 16 MB of table, for 16 million tokens in the smallest blocks.
const MAX_BLOCKS: u64 = 1 << 20;
/// An epoch ends once it holds this part of the capacity, which is the precision of eviction.
const EPOCHS_PER_CAPACITY: u32 = 64;
/// Hits drain old epochs without ending them, so more can be alive than would fill the capacity.
const MAX_EPOCHS: u32 = 1024;
const CONFIRMED: u64 = 1 << 32;

pub struct PrefixMap {
    buckets: Box<[Bucket]>,
    /// How many of a prompt's hashes make one of this replica's blocks.
    stride: usize,
    capacity_blocks: u32,
    /// Entries of earlier epochs have been evicted.
    oldest: AtomicU32,
    current: AtomicU32,
    /// Blocks by the epoch of their last use, modulo [`MAX_EPOCHS`].
    counts: CachePadded<Box<[AtomicI32]>>,
}

/// One cache line of entries: a fingerprint in the top 31 bits, then [`CONFIRMED`], then the epoch.
#[derive(Default)]
#[repr(align(64))]
struct Bucket([AtomicU64; 8]);

impl PrefixMap {
    pub fn new(capacity: Capacity) -> Self {
        let stride = (capacity.block_size as usize).div_ceil(BLOCK_TOKENS).max(1);
        let blocks = (capacity.kv_tokens / (stride * BLOCK_TOKENS) as u64).clamp(1, MAX_BLOCKS);
        Self {
            // At most half full, so that a bucket seldom overflows.
            buckets: (0..blocks.div_ceil(4).next_power_of_two()).map(|_| Bucket::default()).collect(),
            stride,
            capacity_blocks: blocks as u32,
            oldest: AtomicU32::new(0),
            current: AtomicU32::new(0),
            counts: CachePadded::new((0..MAX_EPOCHS).map(|_| AtomicI32::new(0)).collect()),
        }
    }

    /// The prompt's leading tokens that the replica would not have to compute.
    pub fn cached_tokens(&self, prompt: &Prompt) -> u32 {
        let oldest = self.oldest.load(Relaxed);
        let is_cached = |block: usize| {
            let hash = prompt.hashes.get((block + 1) * self.stride - 1);
            hash.and_then(|&hash| self.find(hash)).is_some_and(|slot| is_alive(slot.load(Relaxed), oldest))
        };
        // Most replicas have none of a prompt, which one probe shows.
        if !is_cached(0) {
            return 0;
        }
        // The engine always recomputes the last token.
        let (mut cached, mut at_most) = (0, prompt.tokens.saturating_sub(1) as usize / self.block_tokens());
        while cached < at_most {
            let middle = (cached + at_most).div_ceil(2);
            if is_cached(middle - 1) { cached = middle } else { at_most = middle - 1 }
        }
        (cached * self.block_tokens()) as u32
    }

    /// Notes that the prompt was sent to the replica.
    pub fn insert(&self, prompt: &Prompt) {
        let blocks = (prompt.hashes.len() / self.stride).min(self.capacity_blocks());
        // Last block first: like the engine, we then forget a prompt's tail before its head.
        for run in prompt.hashes[..blocks * self.stride].rchunks(self.epoch_blocks() as usize * self.stride) {
            let (oldest, current) = (self.oldest.load(Relaxed), self.current.load(Relaxed));
            // Neighbouring blocks were mostly last used together, so their epoch is debited once.
            let (mut left_epoch, mut leaving) = (current, 0);
            for &hash in run.iter().skip(self.stride - 1).step_by(self.stride) {
                let Some(epoch) = self.touch(hash, 0, oldest, current) else { continue };
                if epoch != left_epoch {
                    self.count(left_epoch).fetch_sub(leaving, Relaxed);
                    (left_epoch, leaving) = (epoch, 0);
                }
                leaving += 1;
            }
            self.count(left_epoch).fetch_sub(leaving, Relaxed);
            self.fill((run.len() / self.stride) as u32);
        }
    }

    /// Notes tokens that take room in the cache but match nothing: answers, and others' prompts.
    pub fn note_unknown_tokens(&self, tokens: u64) {
        let mut blocks = tokens.div_ceil(self.block_tokens() as u64).min(self.capacity_blocks.into()) as u32;
        while blocks > 0 {
            let run = blocks.min(self.epoch_blocks());
            self.fill(run);
            blocks -= run;
        }
    }

    pub fn clear(&self) {
        self.slots().for_each(|slot| slot.store(0, Relaxed));
        self.counts.iter().for_each(|count| count.store(0, Relaxed));
    }

    pub(crate) fn confirm(&self, hash: BlockHash) {
        self.touch(hash, CONFIRMED, self.oldest.load(Relaxed), self.current.load(Relaxed));
    }

    pub(crate) fn remove(&self, hash: BlockHash) {
        if let Some(slot) = self.find(hash) {
            slot.store(0, Relaxed);
        }
    }

    /// Lets confirmed entries age like the rest.
    pub(crate) fn doubt_all(&self) {
        for slot in self.slots() {
            slot.fetch_and(!CONFIRMED, Relaxed);
        }
    }

    pub(crate) fn block_tokens(&self) -> usize {
        self.stride * BLOCK_TOKENS
    }

    pub(crate) fn capacity_blocks(&self) -> usize {
        self.capacity_blocks as usize
    }

    /// Stamps the block's entry, making one if need be. Returns the epoch that counted it until now.
    fn touch(&self, hash: BlockHash, flag: u64, oldest: u32, current: u32) -> Option<u32> {
        let stamped = fingerprint(hash) << 33 | flag | u64::from(current);
        if let Some(slot) = self.find(hash) {
            let entry = slot.load(Relaxed);
            slot.store(stamped | entry & CONFIRMED, Relaxed);
            return is_alive(entry & !CONFIRMED, oldest).then_some(entry as u32);
        }
        // Empty slots go first, then the oldest, and confirmed ones last.
        let worth = |slot: &&AtomicU64| slot.load(Relaxed) & (CONFIRMED | u64::from(u32::MAX));
        let empty = self.bucket(hash).iter().find(|slot| slot.load(Relaxed) == 0);
        empty.or_else(|| self.bucket(hash).iter().min_by_key(worth))?.store(stamped, Relaxed);
        None
    }

    /// Counts blocks into the current epoch. If that ends it, evicts what no longer fits.
    fn fill(&self, blocks: u32) {
        let ended = self.current.load(Relaxed);
        let count = self.count(ended).fetch_add(blocks.cast_signed(), Relaxed).wrapping_add(blocks.cast_signed());
        let next = ended.wrapping_add(1);
        if count < self.epoch_blocks().cast_signed()
            || self.current.compare_exchange(ended, next, Relaxed, Relaxed).is_err()
        {
            return;
        }
        self.count(next.wrapping_add(1)).store(0, Relaxed);
        let alive = next.wrapping_sub(self.oldest.load(Relaxed)).min(MAX_EPOCHS - 2);
        let mut room = i64::from(self.capacity_blocks);
        let fits = |age: &u32| {
            room -= i64::from(self.count(ended.wrapping_sub(*age)).load(Relaxed).max(0));
            room >= 0
        };
        self.oldest.store(next.wrapping_sub((0..alive).take_while(fits).count() as u32), Relaxed);
    }

    fn epoch_blocks(&self) -> u32 {
        self.capacity_blocks.div_ceil(EPOCHS_PER_CAPACITY)
    }

    fn count(&self, epoch: u32) -> &AtomicI32 {
        &self.counts[(epoch % MAX_EPOCHS) as usize]
    }

    fn find(&self, hash: BlockHash) -> Option<&AtomicU64> {
        self.bucket(hash).iter().find(|slot| slot.load(Relaxed) >> 33 == fingerprint(hash))
    }

    fn bucket(&self, hash: BlockHash) -> &[AtomicU64; 8] {
        &self.buckets[hash as usize & (self.buckets.len() - 1)].0
    }

    fn slots(&self) -> impl Iterator<Item = &AtomicU64> {
        self.buckets.iter().flat_map(|bucket| &bucket.0)
    }
}

/// Never zero, which marks an empty slot.
fn fingerprint(hash: BlockHash) -> u64 {
    hash >> 33 | 1
}

fn is_alive(entry: u64, oldest: u32) -> bool {
    entry & CONFIRMED != 0 || (entry as u32).wrapping_sub(oldest).cast_signed() >= 0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::prompt;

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
        assert!((368..=432).contains(&map.cached_tokens(&prompt(0..801))));
    }

    #[test]
    fn hits_on_older_prompts_push_out_a_newer_one() {
        let map = PrefixMap::new(Capacity { kv_tokens: 16_000, block_size: 16 });
        let (older, newer) = (prompt(0..12_000), prompt(20_000..21_601));
        for sent in [&older, &newer, &older, &prompt(30_000..34_800)] {
            map.insert(sent);
        }
        assert_eq!(map.cached_tokens(&newer), 0);
    }
}
