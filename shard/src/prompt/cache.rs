//! Remembers the token ids of texts, so that a repeated system prompt or turn is tokenized once.
//!
//! Entries are appended to a ring of bytes and live until it comes round again; a hit in the older
//! half is appended afresh, so what is in use stays. Nothing is allocated or freed per entry, and
//! eviction never pauses a shard. A hash only finds a candidate: a hit compares the whole text, so
//! no collision can give one text another's ids.

use xxhash_rust::xxh3::xxh3_64_with_seed;

/// Entries that may share an index position before the oldest of them is lost.
const WAYS: usize = 4;
/// The index has one entry for each so many bytes of the ring.
const BYTES_PER_ENTRY: usize = 512;
/// No entry takes more than this part of the ring.
const MAX_SHARE: usize = 8;

pub struct Cache {
    ring: Box<[u8]>,
    /// The bytes appended since the start. Positions count like this, and never wrap.
    head: usize,
    index: Box<[[Entry; WAYS]]>,
    /// Keeps clients from choosing texts that push a given other text out of the index.
    seed: u64,
}

/// A text in the ring, followed by its ids.
#[derive(Clone, Copy, Default)]
struct Entry {
    hash: u64,
    encoder: u64,
    position: usize,
    text_bytes: u32,
    id_bytes: u32,
}

impl Cache {
    pub fn new(bytes: usize) -> Self {
        let index = vec![[Entry::default(); WAYS]; bytes.div_ceil(BYTES_PER_ENTRY * WAYS)].into();
        // Starting two laps in makes the empty entries, at position 0, count as overwritten.
        Self { ring: vec![0; bytes].into(), head: 2 * bytes, index, seed: fastrand::u64(..) }
    }

    /// Appends the ids that `encoder` gives `text`: from memory, or else by calling `encode`.
    pub fn append_ids(
        &mut self,
        encoder: u64,
        text: &str,
        ids: &mut Vec<u32>,
        encode: impl FnOnce(&mut Vec<u32>) -> Option<()>,
    ) -> Option<()> {
        let (hash, start) = (xxh3_64_with_seed(text.as_bytes(), self.seed ^ encoder), ids.len());
        match self.find(hash, encoder, text) {
            Some((stored, age)) => {
                ids.extend(stored.as_chunks().0.iter().map(|&id| u32::from_ne_bytes(id)));
                if age <= self.ring.len() / 2 {
                    return Some(());
                }
            }
            None => encode(ids)?,
        }
        self.insert(hash, encoder, text, &ids[start..]);
        Some(())
    }

    /// The stored ids of a text, and the bytes appended since.
    fn find(&self, hash: u64, encoder: u64, text: &str) -> Option<(&[u8], usize)> {
        let entry = self.index[self.set_of(hash)].iter().find(|entry| entry.hash == hash)?;
        let age = self.head - entry.position;
        let (stored_text, rest) = self.ring[entry.position % self.ring.len()..].split_at(entry.text_bytes as usize);
        let is_hit = age <= self.ring.len() && entry.encoder == encoder && stored_text == text.as_bytes();
        is_hit.then(|| (&rest[..entry.id_bytes as usize], age))
    }

    fn insert(&mut self, hash: u64, encoder: u64, text: &str, ids: &[u32]) {
        let (capacity, size) = (self.ring.len(), text.len() + size_of_val(ids));
        if size > capacity / MAX_SHARE {
            return;
        }
        if self.head % capacity + size > capacity {
            self.head = self.head.next_multiple_of(capacity);
        }
        let (text_place, id_place) = self.ring[self.head % capacity..][..size].split_at_mut(text.len());
        text_place.copy_from_slice(text.as_bytes());
        for (place, id) in id_place.as_chunks_mut().0.iter_mut().zip(ids) {
            *place = id.to_ne_bytes();
        }
        let (text_bytes, id_bytes) = (text.len() as u32, id_place.len() as u32);
        let set = &mut self.index[self.set_of(hash)];
        // This hash's own entry if it has one, or else the oldest.
        if let Some(entry) = set.iter_mut().min_by_key(|entry| (entry.hash != hash, entry.position)) {
            *entry = Entry { hash, encoder, position: self.head, text_bytes, id_bytes };
        }
        self.head += size;
    }

    fn set_of(&self, hash: u64) -> usize {
        hash as usize % self.index.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Checks the ids that the cache gives for a text, and tells whether it had them.
    fn is_hit(cache: &mut Cache, encoder: u64, text: &str) -> bool {
        let expected: Vec<u32> = text.bytes().step_by(3).map(|byte| u32::from(byte) << encoder).collect();
        let (mut ids, mut hit) = (vec![9], true);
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
        let mut cache = Cache::new(8192);
        let hits = (0..10_000).filter(|_| is_hit(&mut cache, random.u64(..2), &texts[random.usize(..40)])).count();
        assert!((500..5000).contains(&hits), "{hits}");
    }

    #[test]
    fn a_text_in_use_outlives_a_stream_of_others() {
        let mut cache = Cache { seed: 1, ..Cache::new(1 << 20) };
        let (busy, idle) = ("busy ".repeat(100), "idle ".repeat(100));
        assert!(!is_hit(&mut cache, 0, &busy) && !is_hit(&mut cache, 0, &idle));
        for number in 0..200 {
            assert!(!is_hit(&mut cache, 0, &format!("{number:8000}")));
            assert!(is_hit(&mut cache, 0, &busy));
        }
        assert!(!is_hit(&mut cache, 0, &idle));
    }

    #[test]
    fn an_equal_hash_is_not_a_hit() {
        let mut cache = Cache::new(8192);
        cache.insert(42, 1, "mine", &[1, 2]);
        assert!(cache.find(42, 1, "mine").is_some());
        assert!(cache.find(42, 1, "your").is_none());
        assert!(cache.find(42, 2, "mine").is_none());
    }
}
