//! What the starts of conversations came to in tokens, for every thread to use.
//!
//! A checkpoint holds the hashes of the blocks since the one before it, so a session takes 8 bytes for each block
//! however many turns it has had. Nobody waits here: a race costs at worst a checkpoint, which is made again.

use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use arc_swap::ArcSwapOption;
use scheduler::blocks::{self, BLOCK_TOKENS, BlockHash};

/// Room for some 2,400 sessions of 100,000 tokens that add 500 with each turn.
const MAX_BYTES: usize = 192 << 20;
/// The index has a slot of 16 bytes for each so many bytes of checkpoints, so it takes 8 MiB more.
const BYTES_PER_SLOT: usize = 384;
/// The slots among which a checkpoint may lie.
const WAYS: usize = 8;
/// Bounds the search for room. If it finds none, the new checkpoint is not kept.
const MAX_SWEPT_SLOTS: usize = 256;

pub static MEMORY: LazyLock<Memory> = LazyLock::new(|| Memory::new(MAX_BYTES));

/// The start of a prompt, in the form that its next tokens can be added to.
#[derive(Clone, Debug, PartialEq)]
pub struct Prefix {
    root: BlockHash,
    pub hashes: Vec<BlockHash>,
    /// The ids after the last full block.
    partial: Vec<u32>,
}

pub struct Checkpoint {
    key: u128,
    /// The hash of how the template began the [excerpt](super::excerpt) that ends here.
    pub opening: u64,
    earlier: Option<Arc<Checkpoint>>,
    /// Those that `earlier` lacks.
    hashes: Box<[BlockHash]>,
    blocks: usize,
    partial: Box<[u32]>,
    /// Since the sweep last came by.
    is_used: AtomicBool,
    total_bytes: Arc<AtomicUsize>,
}

#[derive(Default)]
struct Slot {
    /// A part of the checkpoint's key, which spares a search the look at the checkpoint. Zero if there is none.
    tag: AtomicU64,
    checkpoint: ArcSwapOption<Checkpoint>,
}

pub struct Memory {
    slots: Box<[Slot]>,
    max_bytes: usize,
    /// Of every checkpoint that is alive, in the index or not.
    bytes: Arc<AtomicUsize>,
    next_swept: AtomicUsize,
}

impl Prefix {
    pub fn empty(root: BlockHash) -> Self {
        Self { root, hashes: Vec::new(), partial: Vec::new() }
    }

    pub fn tokens(&self) -> usize {
        self.hashes.len() * BLOCK_TOKENS + self.partial.len()
    }

    pub fn extend(&mut self, ids: &[u32]) {
        let missing = BLOCK_TOKENS - self.partial.len();
        let (completing, rest) = ids.split_at(missing.min(ids.len()));
        self.partial.extend_from_slice(completing);
        if self.partial.len() < BLOCK_TOKENS {
            return;
        }
        for run in [&self.partial, rest] {
            let parent = self.hashes.last().copied().unwrap_or(self.root);
            self.hashes.extend(blocks::hash_tokens(parent, run));
        }
        let (_blocks, remainder) = rest.as_chunks::<BLOCK_TOKENS>();
        self.partial.clear();
        self.partial.extend_from_slice(remainder);
    }
}

impl Checkpoint {
    /// Also marks as used all the checkpoints that this one builds on.
    pub fn prefix(&self, root: BlockHash) -> Prefix {
        // With room for a usual turn.
        let mut hashes = Vec::with_capacity(self.blocks + 64);
        hashes.resize(self.blocks, 0);
        for checkpoint in std::iter::successors(Some(self), |checkpoint| checkpoint.earlier.as_deref()) {
            let start = checkpoint.blocks - checkpoint.hashes.len();
            hashes[start..checkpoint.blocks].copy_from_slice(&checkpoint.hashes);
            // All shards read a popular checkpoint, and a write would take its cache line from them.
            if !checkpoint.is_used.load(Relaxed) {
                checkpoint.is_used.store(true, Relaxed);
            }
        }
        let mut partial = Vec::with_capacity(BLOCK_TOKENS);
        partial.extend_from_slice(&self.partial);
        Prefix { root, hashes, partial }
    }

    fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&*self.hashes) + size_of_val(&*self.partial)
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        self.total_bytes.fetch_sub(self.bytes(), Relaxed);
        // In a loop, since a long chain would overflow the stack.
        let mut earlier = self.earlier.take();
        while let Some(mut unshared) = earlier.and_then(Arc::into_inner) {
            earlier = unshared.earlier.take();
        }
    }
}

impl Slot {
    fn is_used(&self) -> bool {
        self.checkpoint.load().as_ref().is_some_and(|checkpoint| checkpoint.is_used.load(Relaxed))
    }
}

impl Memory {
    fn new(max_bytes: usize) -> Self {
        let slots = (max_bytes / BYTES_PER_SLOT).next_multiple_of(WAYS);
        Self {
            slots: (0..slots).map(|_| Slot::default()).collect(),
            max_bytes,
            bytes: Arc::default(),
            next_swept: AtomicUsize::new(0),
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub fn find(&self, key: u128) -> Option<Arc<Checkpoint>> {
        let slot = self.set_of(key).iter().find(|slot| slot.tag.load(Relaxed) == tag_of(key))?;
        slot.checkpoint.load_full().filter(|checkpoint| checkpoint.key == key)
    }

    /// `prefix` must go on from `earlier`. Gives `None` if there is no room.
    pub fn add(
        &self,
        key: u128,
        opening: u64,
        earlier: Option<Arc<Checkpoint>>,
        prefix: &Prefix,
    ) -> Option<Arc<Checkpoint>> {
        if !self.make_room() {
            return None;
        }
        let earlier_blocks = earlier.as_ref().map_or(0, |earlier| earlier.blocks);
        let checkpoint = Arc::new(Checkpoint {
            key,
            opening,
            earlier,
            hashes: prefix.hashes[earlier_blocks..].into(),
            blocks: prefix.hashes.len(),
            partial: prefix.partial.as_slice().into(),
            is_used: AtomicBool::new(true),
            total_bytes: Arc::clone(&self.bytes),
        });
        self.bytes.fetch_add(checkpoint.bytes(), Relaxed);
        let slot = self.slot_for(key);
        slot.checkpoint.store(Some(Arc::clone(&checkpoint)));
        slot.tag.store(tag_of(key), Relaxed);
        Some(checkpoint)
    }

    /// The key's own slot, or else an empty one, or else one that is not in use, or else any.
    fn slot_for(&self, key: u128) -> &Slot {
        let set = self.set_of(key);
        let with_tag = |tag| set.iter().find(|slot| slot.tag.load(Relaxed) == tag);
        with_tag(tag_of(key))
            .or_else(|| with_tag(0))
            .or_else(|| set.iter().find(|slot| !slot.is_used()))
            .unwrap_or_else(|| &set[fastrand::usize(..WAYS)])
    }

    /// Goes round the index, and drops the checkpoints that have not been used since its last time round.
    fn make_room(&self) -> bool {
        for _ in 0..MAX_SWEPT_SLOTS {
            if self.bytes() < self.max_bytes {
                return true;
            }
            let slot = &self.slots[self.next_swept.fetch_add(1, Relaxed) % self.slots.len()];
            let is_stale = slot.checkpoint.load().as_ref().is_some_and(|it| !it.is_used.swap(false, Relaxed));
            if is_stale {
                slot.tag.store(0, Relaxed);
                slot.checkpoint.store(None);
            }
        }
        false
    }

    fn set_of(&self, key: u128) -> &[Slot] {
        let set = key as usize % (self.slots.len() / WAYS);
        &self.slots[set * WAYS..][..WAYS]
    }
}

fn tag_of(key: u128) -> u64 {
    (key >> 64) as u64 | 1
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A conversation, as far as it is remembered.
    struct Session {
        prefix: Prefix,
        last: Option<Arc<Checkpoint>>,
    }

    impl Session {
        fn new() -> Self {
            Self { prefix: Prefix::empty(7), last: None }
        }

        fn add_turn(&mut self, memory: &Memory, random: &mut fastrand::Rng, tokens: usize) -> u128 {
            let key = random.u128(..);
            self.prefix.extend(&Vec::from_iter((0..tokens).map(|_| random.u32(..))));
            self.last = memory.add(key, 0, self.last.clone(), &self.prefix).or(self.last.take());
            key
        }
    }

    #[test]
    fn ids_that_come_in_any_pieces_have_the_hashes_of_the_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        let memory = Memory::new(1 << 20);
        let mut ids = Vec::new();
        let mut last = None::<Arc<Checkpoint>>;
        for key in 0..300 {
            let mut prefix = last.as_ref().map_or(Prefix::empty(7), |last| last.prefix(7));
            let more = Vec::from_iter((0..random.usize(..40)).map(|_| random.u32(..)));
            prefix.extend(&more);
            ids.extend(more);
            assert_eq!(prefix.tokens(), ids.len());
            assert_eq!(prefix.hashes, Vec::from_iter(blocks::hash_tokens(7, &ids)));
            last = memory.add(key, 0, last, &prefix);
        }
    }

    #[test]
    fn a_hundredth_of_the_memory_holds_twenty_sessions_of_100_000_tokens() {
        let mut random = fastrand::Rng::with_seed(1);
        let memory = Memory::new(MAX_BYTES / 100);
        let mut last_turns = Vec::new();
        for _ in 0..20 {
            let mut session = Session::new();
            let keys = Vec::from_iter((0..200).map(|_| session.add_turn(&memory, &mut random, 500)));
            last_turns.push(keys[198..].to_vec());
        }
        for keys in last_turns {
            assert!(keys.iter().any(|&key| memory.find(key).is_some()));
        }
    }

    #[test]
    fn a_flood_stays_within_the_bound_and_spares_what_is_in_use() {
        let mut random = fastrand::Rng::with_seed(1);
        let memory = Memory::new(1 << 20);
        let kept = Session::new().add_turn(&memory, &mut random, 10_000);
        let mut last = 0;
        for _ in 0..3_000 {
            last = Session::new().add_turn(&memory, &mut random, 2_000);
            assert!(memory.bytes() < (1 << 20) + 2_000);
            assert_eq!(memory.find(kept).unwrap().prefix(7).tokens(), 10_000);
        }
        assert!(memory.find(last).is_some());
    }

    #[test]
    fn a_long_chain_is_freed_whole() {
        let mut random = fastrand::Rng::with_seed(1);
        let memory = Memory::new(16 << 20);
        let bytes = Arc::clone(&memory.bytes);
        let mut session = Session::new();
        for _ in 0..50_000 {
            session.add_turn(&memory, &mut random, 1);
        }
        drop(memory);
        drop(session);
        assert_eq!(bytes.load(Relaxed), 0);
    }
}
