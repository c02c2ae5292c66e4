//! Remembers the token ids of texts, so that a repeated system prompt or turn is tokenized once.
//!
//! Ids are appended to a ring and live until it comes round again; a hit in the older half is
//! appended afresh, so what is in use stays. Nothing is allocated or freed per entry, and eviction
//! never pauses a shard. A text is known by a 128-bit hash under a random secret, so a client can
//! neither give its text another's ids nor aim at another's place in the index.

use ring::rand::{SecureRandom, SystemRandom};
use xxhash_rust::xxh3::xxh3_128_with_secret;

/// Entries that may share an index position before the oldest of them is lost.
const WAYS: usize = 4;
/// The index has one entry for each so many ids in the ring.
const IDS_PER_ENTRY: usize = 32;
/// No entry takes more than this part of the ring.
const MAX_SHARE: usize = 8;

pub struct TokenCache {
    ring: Box<[u32]>,
    /// The ids appended since the start. Positions count like this, and never wrap.
    head: usize,
    index: Box<[[IndexEntry; WAYS]]>,
    secret: [u8; 192],
}

#[derive(Clone, Copy, Default)]
struct IndexEntry {
    key: u128,
    position: usize,
    length: usize,
}

impl TokenCache {
    pub fn new(ids: usize) -> Self {
        let index = vec![[IndexEntry::default(); WAYS]; ids.div_ceil(IDS_PER_ENTRY * WAYS)].into();
        let mut secret = [0; _];
        SystemRandom::new().fill(&mut secret).expect("the kernel gives random bytes");
        // Starting two laps in makes the empty entries, at position 0, count as overwritten.
        Self { ring: vec![0; ids].into(), head: 2 * ids, index, secret }
    }

    /// Appends the ids of `text` within `scope`: from memory, or else by calling `encode`.
    pub fn append_ids(
        &mut self,
        scope: u64,
        text: &str,
        ids: &mut Vec<u32>,
        encode: impl FnOnce(&mut Vec<u32>) -> Option<()>,
    ) -> Option<()> {
        let key = self.key_of(scope, text);
        if let Some(stored) = self.get(key) {
            ids.extend_from_slice(stored);
            return Some(());
        }
        let start = ids.len();
        encode(ids)?;
        self.insert(key, &ids[start..]);
        Some(())
    }

    fn key_of(&self, scope: u64, text: &str) -> u128 {
        xxh3_128_with_secret(text.as_bytes(), &self.secret) ^ u128::from(scope)
    }

    fn get(&mut self, key: u128) -> Option<&[u32]> {
        let entry = self.find(key)?;
        if self.age_of(entry) <= self.ring.len() / 2 {
            return Some(self.ids_of(entry));
        }
        let ids = self.ids_of(entry).to_vec();
        self.insert(key, &ids);
        let renewed = self.find(key)?;
        Some(self.ids_of(renewed))
    }

    /// The key's entry, unless the ring has come round to its ids.
    fn find(&self, key: u128) -> Option<IndexEntry> {
        let entry = *self.index[self.set_of(key)].iter().find(|entry| entry.key == key)?;
        if self.age_of(entry) > self.ring.len() {
            return None;
        }
        Some(entry)
    }

    /// How many ids have been appended since the entry's first.
    fn age_of(&self, entry: IndexEntry) -> usize {
        self.head - entry.position
    }

    fn ids_of(&self, entry: IndexEntry) -> &[u32] {
        let start = entry.position % self.ring.len();
        &self.ring[start..start + entry.length]
    }

    fn insert(&mut self, key: u128, ids: &[u32]) {
        let capacity = self.ring.len();
        let length = ids.len();
        if length > capacity / MAX_SHARE {
            return;
        }
        if self.head % capacity + length > capacity {
            self.head = self.head.next_multiple_of(capacity);
        }
        self.ring[self.head % capacity..][..length].copy_from_slice(ids);
        let set = &mut self.index[self.set_of(key)];
        // This key's own entry if it has one, or else the oldest.
        if let Some(entry) = set.iter_mut().min_by_key(|entry| (entry.key != key, entry.position)) {
            *entry = IndexEntry { key, position: self.head, length };
        }
        self.head += length;
    }

    fn set_of(&self, key: u128) -> usize {
        key as usize % self.index.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the ids that the cache gives for a text, and tells whether it had them.
    fn is_hit(cache: &mut TokenCache, encoder: u64, text: &str) -> bool {
        let expected: Vec<u32> = text.bytes().step_by(3).map(|byte| u32::from(byte) << encoder).collect();
        let mut ids = vec![9];
        let mut hit = true;
        cache.append_ids(encoder, text, &mut ids, |ids| {
            hit = false;
            ids.extend(&expected);
            Some(())
        });
        assert_eq!(ids[1..], expected);
        hit
    }

    #[test]
    fn ids_stay_right_as_the_ring_goes_round() {
        let mut random = fastrand::Rng::with_seed(1);
        let texts: Vec<String> =
            (0..40).map(|_| (0..random.usize(..600)).map(|_| random.char('a'..='b')).collect()).collect();
        let mut cache = TokenCache::new(2048);
        let hits = (0..10_000).filter(|_| is_hit(&mut cache, random.u64(..2), &texts[random.usize(..40)])).count();
        assert!((500..5000).contains(&hits), "{hits}");
    }

    #[test]
    fn a_text_in_use_outlives_a_stream_of_others() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut cache = TokenCache { secret: std::array::from_fn(|_| random.u8(..)), ..TokenCache::new(1 << 18) };
        let busy = "busy ".repeat(100);
        let idle = "idle ".repeat(100);
        assert!(!is_hit(&mut cache, 0, &busy) && !is_hit(&mut cache, 0, &idle));
        for number in 0..200 {
            assert!(!is_hit(&mut cache, 0, &format!("{number:8000}")));
            assert!(is_hit(&mut cache, 0, &busy));
        }
        assert!(!is_hit(&mut cache, 0, &idle));
    }

    #[test]
    fn every_cache_has_its_own_secret() {
        assert_ne!(TokenCache::new(8192).key_of(1, "text"), TokenCache::new(8192).key_of(1, "text"));
    }
}
