//! Keeps a prefix map in step with the KV events that its engine publishes.
//!
//! The engine names blocks by hashes that we cannot compute, but a stored block comes with its token
//! ids, from which we compute ours. A table no larger than the engine's cache remembers the pairs.
//! Whatever events never mention ages out of the map as usual.

use std::collections::hash_map::Entry;

use ahash::{AHashMap, AHashSet};

use crate::blocks::{self, BLOCK_TOKENS, BlockHash};
use crate::prefix::{Place, PrefixMap};

/// 16 million tokens in the smallest blocks, in about 20 MB. A larger tier is taken to be this large.
const MAX_OFFLOADED_BLOCKS: usize = 1 << 20;
const MAX_TIERS: usize = 4;

/// The last eight bytes of the engine's digest.
pub type EngineHash = u64;

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Stored {
        hashes: Vec<EngineHash>,
        parent: Parent,
        /// Those of all the blocks, in order.
        token_ids: Vec<u32>,
    },
    Removed(Vec<EngineHash>),
    /// These two are of a tier beyond the GPU. Its events have no tokens, so they show only how much it holds.
    Offloaded {
        medium: String,
        hashes: Vec<EngineHash>,
        /// Zero if the engine does not say.
        block_size: usize,
    },
    Dropped {
        medium: String,
        hashes: Vec<EngineHash>,
    },
    Cleared,
}

/// What comes before a run of stored blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Parent {
    /// Nothing. This is the [`blocks::root`] of their model or adapter, and salt.
    Root(BlockHash),
    Block(EngineHash),
}

/// Batches were missed. Have them replayed, or else call [`Mirror::handle_loss`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gap {
    pub replay_from: u64,
}

/// One for each engine. Start a new one when the engine restarts or its map is replaced.
#[derive(Default)]
pub struct Mirror {
    blocks: AHashMap<EngineHash, Block>,
    /// By medium.
    tiers: AHashMap<String, Tier>,
    /// `None` until the first batch, which may have any number.
    next_sequence: Option<u64>,
}

#[derive(Default)]
struct Tier {
    hashes: AHashSet<EngineHash>,
    block_tokens: usize,
    has_dropped: bool,
}

impl Tier {
    /// A tier that has dropped nothing has room for more, and only a guess that goes too far can fill it.
    fn tokens(&self) -> u64 {
        let factor = if self.has_dropped { 1 } else { 2 };
        (factor * self.hashes.len()).saturating_mul(self.block_tokens) as u64
    }
}

struct Block {
    place: Place,
    /// The engine may store one hash twice, and then removes it twice.
    copies: u32,
}

impl Mirror {
    /// Applies the next batch. One that was already applied is ignored, and one that follows a gap
    /// is refused: offer it again after the replay.
    pub fn handle_batch(&mut self, sequence: u64, events: &[Event], map: &PrefixMap) -> Result<(), Gap> {
        let expected = self.next_sequence.unwrap_or(sequence);
        if sequence > expected {
            return Err(Gap { replay_from: expected });
        }
        if sequence < expected {
            return Ok(());
        }
        self.next_sequence = Some(sequence.saturating_add(1));
        for event in events {
            match event {
                Event::Stored { hashes, parent, token_ids } => self.store(hashes, *parent, token_ids, map),
                Event::Removed(hashes) => {
                    for &hash in hashes {
                        self.remove(hash, map);
                    }
                }
                Event::Offloaded { medium, hashes, block_size } => self.offload(medium, hashes, *block_size, map),
                Event::Dropped { medium, hashes } => {
                    let Some(tier) = self.tiers.get_mut(medium) else { continue };
                    tier.has_dropped = true;
                    for hash in hashes {
                        tier.hashes.remove(hash);
                    }
                }
                Event::Cleared => {
                    self.blocks.clear();
                    map.clear();
                }
            }
        }
        map.set_offloaded_tokens(self.tiers.values().map(Tier::tokens).max().unwrap_or(0));
        Ok(())
    }

    /// Events are lost for good, or the subscription has ended. What they confirmed ages out again.
    pub fn handle_loss(&mut self, map: &PrefixMap) {
        *self = Self::default();
        map.doubt_all();
    }

    fn store(&mut self, hashes: &[EngineHash], parent: Parent, token_ids: &[u32], map: &PrefixMap) {
        // Blocks of another size than the map's tell us nothing, and nor do those under a parent that we never saw.
        if token_ids.len() != hashes.len() * map.block_tokens() {
            return;
        }
        let (parent, mut previous) = match parent {
            Parent::Root(root) => (root, None),
            Parent::Block(hash) => {
                let Some(block) = self.blocks.get(&hash) else { return };
                (block.place.hash, Some(block.place))
            }
        };
        // Only unreported removals can leave us with so many more blocks than the engine has.
        if self.blocks.len() + hashes.len() > 2 * map.capacity_blocks() {
            self.blocks.clear();
            map.doubt_all();
            return;
        }
        let stride = map.block_tokens() / BLOCK_TOKENS;
        let ours = blocks::hash_tokens(parent, token_ids).skip(stride - 1).step_by(stride);
        for (&theirs, hash) in hashes.iter().zip(ours) {
            let place = Place::after(previous, hash);
            previous = Some(place);
            let block = self.blocks.entry(theirs).or_insert(Block { place, copies: 0 });
            block.copies = block.copies.saturating_add(1);
            map.confirm(place);
        }
    }

    fn offload(&mut self, medium: &str, hashes: &[EngineHash], block_size: usize, map: &PrefixMap) {
        if !self.tiers.contains_key(medium) && self.tiers.len() < MAX_TIERS {
            self.tiers.insert(medium.to_owned(), Tier::default());
        }
        let Some(tier) = self.tiers.get_mut(medium) else { return };
        tier.block_tokens = block_size.max(map.block_tokens());
        let room = MAX_OFFLOADED_BLOCKS.saturating_sub(tier.hashes.len());
        tier.hashes.extend(hashes.iter().take(room));
    }

    fn remove(&mut self, hash: EngineHash, map: &PrefixMap) {
        if let Entry::Occupied(mut block) = self.blocks.entry(hash) {
            block.get_mut().copies -= 1;
            if block.get().copies == 0 {
                map.remove(block.remove().place);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;
    use crate::engine::Capacity;
    use crate::testing::prompt;

    fn map() -> PrefixMap {
        PrefixMap::new(Capacity { kv_tokens: 3_200, block_size: 32 })
    }

    fn stored(hashes: Range<u64>, parent: Parent, tokens: Range<u32>) -> Event {
        Event::Stored { hashes: hashes.collect(), parent, token_ids: tokens.collect() }
    }

    fn flush(map: &PrefixMap) {
        for round in 1..20 {
            map.insert(&prompt(round * 1000..round * 1000 + 320));
        }
    }

    #[test]
    fn events_add_and_remove_blocks_that_another_gateway_sent() {
        let map = map();
        let mut mirror = Mirror::default();
        let events = [stored(1..3, Parent::Root(0), 0..64), stored(3..4, Parent::Block(2), 64..96)];
        mirror.handle_batch(0, &events, &map).unwrap();
        assert_eq!(map.cached_tokens(&prompt(0..200)), 96);
        mirror.handle_batch(1, &[Event::Removed(vec![3, 99])], &map).unwrap();
        assert_eq!(map.cached_tokens(&prompt(0..200)), 64);
        mirror.handle_batch(2, &[Event::Cleared], &map).unwrap();
        assert_eq!(map.cached_tokens(&prompt(0..200)), 0);
    }

    #[test]
    fn a_long_run_is_confirmed_and_evicted_block_by_block() {
        let map = map();
        let mut mirror = Mirror::default();
        mirror.handle_batch(0, &[stored(0..20, Parent::Root(0), 0..640)], &map).unwrap();
        for left in (0..20).rev() {
            mirror.handle_batch(20 - left, &[Event::Removed(vec![left])], &map).unwrap();
            assert_eq!(map.cached_tokens(&prompt(0..700)), 32 * left as u32);
        }
    }

    #[test]
    fn a_block_stored_twice_stays_until_removed_twice() {
        let map = map();
        let mut mirror = Mirror::default();
        let store = stored(1..2, Parent::Root(0), 0..32);
        let remove = Event::Removed(vec![1]);
        mirror.handle_batch(0, &[store.clone(), store, remove.clone()], &map).unwrap();
        assert_eq!(map.cached_tokens(&prompt(0..40)), 32);
        mirror.handle_batch(1, &[remove], &map).unwrap();
        assert_eq!(map.cached_tokens(&prompt(0..40)), 0);
    }

    #[test]
    fn a_confirmed_block_ages_only_once_events_are_lost() {
        let map = map();
        let mut mirror = Mirror::default();
        mirror.handle_batch(0, &[stored(1..2, Parent::Root(0), 0..32)], &map).unwrap();
        flush(&map);
        assert_eq!(map.cached_tokens(&prompt(0..40)), 32);
        mirror.handle_loss(&map);
        flush(&map);
        assert_eq!(map.cached_tokens(&prompt(0..40)), 0);
    }

    #[test]
    fn affinity_survives_an_engine_that_tokenizes_differently() {
        let map = map();
        let mut mirror = Mirror::default();
        map.insert(&prompt(0..70));
        mirror.handle_batch(0, &[stored(1..3, Parent::Root(0), 500..564)], &map).unwrap();
        assert_eq!(map.cached_tokens(&prompt(0..70)), 64);
    }

    #[test]
    fn a_gap_asks_for_a_replay_and_a_repeat_is_ignored() {
        let map = map();
        let mut mirror = Mirror::default();
        mirror.handle_batch(5, &[stored(1..2, Parent::Root(0), 0..32)], &map).unwrap();
        assert_eq!(mirror.handle_batch(8, &[Event::Cleared], &map), Err(Gap { replay_from: 6 }));
        assert_eq!(mirror.handle_batch(5, &[Event::Cleared], &map), Ok(()));
        assert_eq!(map.cached_tokens(&prompt(0..40)), 32);
    }

    #[test]
    fn the_table_stays_bounded_when_nothing_is_ever_removed() {
        let map = map();
        let mut mirror = Mirror::default();
        for n in 0..5_000 {
            mirror.handle_batch(n, &[stored(n..n + 1, Parent::Root(n), 0..32)], &map).unwrap();
            assert!(mirror.blocks.len() <= 200);
        }
    }
}
