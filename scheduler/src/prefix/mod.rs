//! Which prefixes an engine probably has cached.
//!
//! A fixed table, shared by every shard without locks, that evicts as the engine does. What a KV
//! event confirmed stays until another removes it.
//!
//! Lookups wait for memory, so one entry stands for a *group* of eight consecutive blocks. An entry
//! is found by the hash of the first, and keeps one byte of each block's hash. Where prompts part within
//! a group, the entry remembers the latest; their later groups have entries of their own. That, racing
//! writers and full buckets lose blocks, so a match is an estimate.

mod ages;
mod contents;
mod epochs;
mod history;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

pub(crate) use contents::Contents;
use epochs::Epochs;
pub(crate) use history::Batch;

use crate::blocks::{BLOCK_TOKENS, BlockHash};
use crate::demand::Prompt;
use crate::engine::Capacity;

/// 8 MB of table, for 16 million tokens in the smallest blocks.
const MAX_BLOCKS: u64 = 1 << 20;
const GROUP_BLOCKS: usize = 8;
const WAYS: usize = 8;
const CONFIRMED: u64 = 1 << 32;

pub struct PrefixMap {
    buckets: Box<[Bucket]>,
    /// How many of a prompt's hashes make one of this engine's blocks.
    stride: usize,
    epochs: Epochs,
    /// Without a shift, one prompt's buckets in a pool's maps would all compete for one set of the CPU's cache.
    shift: usize,
    /// What KV events show the engine to keep beyond its GPU. The map itself is only of the GPU.
    offloaded_tokens: AtomicU64,
}

#[derive(Default)]
#[repr(align(128))]
struct Bucket {
    /// A fingerprint in the top 31 bits, then [`CONFIRMED`], then the epoch. Zero is empty.
    heads: [AtomicU64; WAYS],
    /// A byte for each block, the first in the lowest. Zero is a block that is not there.
    bytes: [AtomicU64; WAYS],
}

#[derive(Clone, Copy)]
struct Entry<'a> {
    head: &'a AtomicU64,
    bytes: &'a AtomicU64,
}

/// Up to [`GROUP_BLOCKS`] blocks of a prompt, as much of them as a map keeps.
#[derive(Clone, Copy, Debug, PartialEq, serde::Deserialize, serde::Serialize)]
pub(crate) struct Group {
    first: BlockHash,
    /// As in [`Bucket::bytes`].
    bytes: u64,
}

/// Where a block belongs in the map.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub hash: BlockHash,
    group: BlockHash,
    offset: u8,
}

impl Place {
    pub fn after(parent: Option<Self>, hash: BlockHash) -> Self {
        match parent {
            Some(parent) if usize::from(parent.offset) + 1 < GROUP_BLOCKS => {
                Self { hash, group: parent.group, offset: parent.offset + 1 }
            }
            _ => Self { hash, group: hash, offset: 0 },
        }
    }

    fn is_in(self, bytes: u64) -> bool {
        bytes.to_le_bytes()[usize::from(self.offset)] == byte(self.hash)
    }

    fn without_it_and_later(self, bytes: u64) -> u64 {
        bytes & !(u64::MAX << (8 * self.offset))
    }
}

impl PrefixMap {
    pub fn new(capacity: Capacity) -> Self {
        static MAPS: AtomicUsize = AtomicUsize::new(0);
        let stride = (capacity.block_size as usize).div_ceil(BLOCK_TOKENS).max(1);
        let blocks = (capacity.kv_tokens / (stride * BLOCK_TOKENS) as u64).clamp(1, MAX_BLOCKS);
        // At most a quarter full of whole groups, so that a bucket seldom overflows.
        let buckets = (4 * blocks).div_ceil((GROUP_BLOCKS * WAYS) as u64).next_power_of_two();
        let buckets = (0..buckets).map(|_| Bucket::default()).collect();
        let shift = MAPS.fetch_add(1, Relaxed);
        Self { buckets, stride, epochs: Epochs::new(blocks as u32), shift, offloaded_tokens: AtomicU64::new(0) }
    }

    /// The prompt's leading tokens that the engine would not have to compute.
    pub fn cached_tokens(&self, prompt: &Prompt) -> u32 {
        self.cached_tokens_near(prompt, 0)
    }

    /// The same, but quicker if `guess` is about right, as another engine's answer often is.
    pub(crate) fn cached_tokens_near(&self, prompt: &Prompt, guess: u32) -> u32 {
        let group_hashes = GROUP_BLOCKS * self.stride;
        let cached = |group: usize| {
            let first_block = prompt.hashes.get(group * group_hashes + self.stride - 1)?;
            let entry = self.find(*first_block)?;
            let head = entry.head.load(Relaxed);
            let is_cached = head & CONFIRMED != 0 || self.epochs.is_alive(head as u32);
            is_cached.then_some(entry)
        };
        // Most engines have none of a prompt, which one probe shows.
        let Some(mut entry) = cached(0) else { return 0 };

        // A binary search for the last group that is cached, which first tries either side of the guess.
        let mut last = 0;
        let mut beyond = prompt.hashes.len().div_ceil(group_hashes);
        let guessed = guess.saturating_sub(1) as usize / (group_hashes * BLOCK_TOKENS);
        while beyond - last > 1 {
            let unknown = last + 1..beyond;
            let probe = if guess > 0 && unknown.contains(&guessed) {
                guessed
            } else if guess > 0 && unknown.contains(&(guessed + 1)) {
                guessed + 1
            } else {
                last.midpoint(beyond)
            };
            match cached(probe) {
                Some(found) => {
                    last = probe;
                    entry = found;
                }
                None => beyond = probe,
            }
        }

        let wanted = self.bytes_of(&prompt.hashes[last * group_hashes..]);
        let blocks = last * GROUP_BLOCKS + common_blocks(wanted, entry.bytes.load(Relaxed)) as usize;
        // The engine always recomputes the last token.
        let most_blocks = prompt.tokens.saturating_sub(1) as usize / self.block_tokens();
        (blocks.min(most_blocks) * self.block_tokens()) as u32
    }

    /// Notes that the prompt was sent to the engine.
    pub fn insert(&self, prompt: &Prompt) {
        self.insert_groups(self.groups(prompt));
    }

    /// Last group first: like the engine, we then forget a prompt's tail before its head.
    pub(crate) fn groups(&self, prompt: &Prompt) -> impl Iterator<Item = Group> + Clone {
        let blocks = (prompt.hashes.len() / self.stride).min(self.capacity_blocks());
        let chunks = prompt.hashes[..blocks * self.stride].chunks(GROUP_BLOCKS * self.stride);
        chunks.rev().map(|hashes| Group { first: hashes[self.stride - 1], bytes: self.bytes_of(hashes) })
    }

    fn insert_groups(&self, groups: impl Iterator<Item = Group> + Clone) {
        for group in groups.clone() {
            self.prefetch(group.first);
        }
        for Group { first, bytes } in groups {
            let blocks = count_blocks(bytes);
            let (entry, last_used) = self.touch(first, 0);
            let common = common_blocks(bytes, entry.bytes.load(Relaxed));
            if common < blocks {
                entry.bytes.store(bytes, Relaxed);
            }
            if let Some(epoch) = last_used {
                self.epochs.leave(epoch, common);
            }
            self.epochs.enter(blocks);
        }
    }

    /// Notes tokens that take room in the cache but match nothing: answers, and others' prompts.
    pub fn note_unknown_tokens(&self, tokens: u64) {
        self.epochs.enter(tokens.div_ceil(self.block_tokens() as u64).min(MAX_BLOCKS) as u32);
    }

    pub fn clear(&self) {
        for head in self.heads() {
            head.store(0, Relaxed);
        }
        self.epochs.clear();
    }

    /// Starts fetching the entry that follows the prompt's first `tokens`, so that many maps' waits overlap.
    #[inline]
    pub(crate) fn prepare(&self, prompt: &Prompt, tokens: u32) {
        let group_hashes = GROUP_BLOCKS * self.stride;
        // Most calls are for a prompt's start, and the `if` spares them a division.
        let start =
            if tokens == 0 { 0 } else { (tokens as usize).div_ceil(BLOCK_TOKENS).next_multiple_of(group_hashes) };
        if let Some(&group) = prompt.hashes.get(start + self.stride - 1) {
            self.prefetch(group);
        }
    }

    pub(crate) fn confirm(&self, place: Place) {
        let (entry, _) = self.touch(place.group, CONFIRMED);
        let bytes = entry.bytes.load(Relaxed);
        if !place.is_in(bytes) {
            let own = u64::from(byte(place.hash)) << (8 * place.offset);
            entry.bytes.store(place.without_it_and_later(bytes) | own, Relaxed);
        }
    }

    pub(crate) fn remove(&self, place: Place) {
        let Some(entry) = self.find(place.group) else { return };
        let bytes = entry.bytes.load(Relaxed);
        if place.offset == 0 {
            entry.head.store(0, Relaxed);
        } else if place.is_in(bytes) {
            entry.bytes.store(place.without_it_and_later(bytes), Relaxed);
        }
    }

    /// Lets confirmed entries age like the rest.
    pub(crate) fn doubt_all(&self) {
        for head in self.heads() {
            head.fetch_and(!CONFIRMED, Relaxed);
        }
    }

    /// The engine's block size, rounded up to a whole number of ours.
    pub fn block_tokens(&self) -> usize {
        self.stride * BLOCK_TOKENS
    }

    pub(crate) fn offloaded_tokens(&self) -> u64 {
        self.offloaded_tokens.load(Relaxed)
    }

    pub(crate) fn set_offloaded_tokens(&self, tokens: u64) {
        self.offloaded_tokens.store(tokens, Relaxed);
    }

    pub(crate) fn capacity_blocks(&self) -> usize {
        self.epochs.capacity_blocks as usize
    }

    /// Stamps the group's entry, making one if need be. Also returns the epoch that it had.
    fn touch(&self, group: BlockHash, flag: u64) -> (Entry<'_>, Option<u32>) {
        let stamped = fingerprint(group) << 33 | flag | u64::from(self.epochs.current());
        // Each write is made only over the head that was read, so a racing one is never undone.
        loop {
            let bucket = self.bucket(group);
            let heads: [u64; WAYS] = std::array::from_fn(|way| bucket.heads[way].load(Relaxed));
            if let Some(way) = heads.iter().position(|head| head >> 33 == fingerprint(group)) {
                let entry = bucket.entry(way);
                let head = heads[way];
                // An entry's blocks are counted in its epoch, so an event leaves it there.
                let renewed = if flag == CONFIRMED { head | CONFIRMED } else { stamped | (head & CONFIRMED) };
                if entry.replace_head(head, renewed) {
                    return (entry, Some(head as u32));
                }
            } else {
                let way = (0..WAYS).min_by_key(|&way| worth(heads[way])).unwrap_or(0);
                let entry = bucket.entry(way);
                if entry.replace_head(heads[way], stamped) {
                    entry.bytes.store(0, Relaxed);
                    return (entry, None);
                }
            }
        }
    }

    #[inline(always)]
    fn find(&self, group: BlockHash) -> Option<Entry<'_>> {
        let bucket = self.bucket(group);
        let way = bucket.heads.iter().position(|head| head.load(Relaxed) >> 33 == fingerprint(group))?;
        Some(bucket.entry(way))
    }

    /// A load that nothing waits for.
    fn prefetch(&self, group: BlockHash) {
        std::hint::black_box(self.bucket(group).heads[0].load(Relaxed));
    }

    /// The [`Bucket::bytes`] of the group with which `hashes` begin.
    fn bytes_of(&self, hashes: &[BlockHash]) -> u64 {
        if self.stride == 1
            && let Some(group) = hashes.first_chunk::<GROUP_BLOCKS>()
        {
            return u64::from_le_bytes(group.map(byte));
        }
        let block = |offset: usize| hashes.get((offset + 1) * self.stride - 1).map_or(0, |&hash| byte(hash));
        u64::from_le_bytes(std::array::from_fn(block))
    }

    fn bucket(&self, group: BlockHash) -> &Bucket {
        &self.buckets[(group as usize).wrapping_add(self.shift) & (self.buckets.len() - 1)]
    }

    fn heads(&self) -> impl Iterator<Item = &AtomicU64> {
        self.buckets.iter().flat_map(|bucket| &bucket.heads)
    }
}

impl Bucket {
    fn entry(&self, way: usize) -> Entry<'_> {
        Entry { head: &self.heads[way], bytes: &self.bytes[way] }
    }
}

impl Entry<'_> {
    /// Fails if another shard has changed the head. One that would stay the same is not written.
    fn replace_head(self, old: u64, new: u64) -> bool {
        new == old || self.head.compare_exchange(old, new, Relaxed, Relaxed).is_ok()
    }
}

/// The entry that is worth least makes room: an empty one first, then the oldest, and a confirmed one last.
fn worth(head: u64) -> u64 {
    (head & (CONFIRMED | u64::from(u32::MAX))) + u64::from(head != 0)
}

fn fingerprint(group: BlockHash) -> u64 {
    group >> 33 | 1
}

fn byte(hash: BlockHash) -> u8 {
    ((hash >> 24) as u8).max(1)
}

/// How many of the `wanted` blocks, from the first on, are `stored`.
fn common_blocks(wanted: u64, stored: u64) -> u32 {
    let equal_blocks = (wanted ^ stored).trailing_zeros() / 8;
    equal_blocks.min(count_blocks(wanted))
}

fn count_blocks(bytes: u64) -> u32 {
    8 - bytes.leading_zeros() / 8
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
    fn prompts_that_part_within_a_group_both_stay() {
        let map = PrefixMap::new(Capacity { kv_tokens: 100_000, block_size: 16 });
        let continued = |from| prompt((0..1_500).chain(from..from + 500));
        map.insert(&continued(10_000));
        map.insert(&continued(20_000));
        assert_eq!([10_000, 20_000, 30_000].map(|from| map.cached_tokens(&continued(from))), [1_984, 1_984, 1_488]);
    }

    #[test]
    fn unique_prompts_of_ten_times_the_capacity_leave_only_the_last() {
        let map = PrefixMap::new(Capacity { kv_tokens: 32_000, block_size: 16 });
        let prompts: Vec<_> = (0..200).map(|n| prompt(n * 2_000..n * 2_000 + 1_601)).collect();
        for prompt in &prompts {
            map.insert(prompt);
        }
        let cached: u32 = prompts.iter().map(|prompt| map.cached_tokens(prompt)).sum();
        assert!((30_000..34_000).contains(&cached), "{cached}");
    }

    #[test]
    fn old_prompts_are_evicted_and_used_ones_stay() {
        let map = PrefixMap::new(Capacity { kv_tokens: 16_000, block_size: 16 });
        let cold = prompt(0..161);
        let hot = prompt(1000..1161);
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
        assert!((384..=512).contains(&map.cached_tokens(&prompt(0..801))));
    }

    #[test]
    fn hits_on_older_prompts_push_out_a_newer_one() {
        let map = PrefixMap::new(Capacity { kv_tokens: 16_000, block_size: 16 });
        let older = prompt(0..12_000);
        let newer = prompt(20_000..21_601);
        for sent in [&older, &newer, &older, &prompt(30_000..34_800)] {
            map.insert(sent);
        }
        assert_eq!(map.cached_tokens(&newer), 0);
    }
}
