//! A map's entries in a form that another process can take over.

use std::sync::atomic::Ordering::Relaxed;

use super::epochs::SavedEpochs;
use super::{CONFIRMED, Entry, PrefixMap, WAYS};

/// The order within each array and tuple is a format between releases.
#[derive(serde::Deserialize, serde::Serialize)]
pub(crate) struct Contents {
    /// The stride, the blocks and the buckets, which must all be the same in the new map.
    shape: [usize; 3],
    epochs: SavedEpochs,
    /// The position of each entry without the map's shift, its head and its bytes.
    entries: Vec<(usize, u64, u64)>,
}

impl PrefixMap {
    pub(crate) fn contents(&self) -> Contents {
        let mut entries = Vec::new();
        for position in 0..self.buckets.len() * WAYS {
            let entry = self.entry_at(position);
            let head = entry.head.load(Relaxed);
            if head != 0 {
                entries.push((position, head, entry.bytes.load(Relaxed)));
            }
        }
        Contents { shape: self.shape(), epochs: self.epochs.save(), entries }
    }

    /// Only an empty map is filled, since one that KV events have reached knows better. Nothing stays confirmed.
    pub(crate) fn fill(&self, Contents { shape, epochs, entries }: Contents) {
        if shape != self.shape() || self.heads().any(|head| head.load(Relaxed) != 0) {
            return;
        }
        self.epochs.restore(epochs);
        for (position, head, bytes) in entries {
            let entry = self.entry_at(position);
            entry.head.store(head & !CONFIRMED, Relaxed);
            entry.bytes.store(bytes, Relaxed);
        }
    }

    fn entry_at(&self, position: usize) -> Entry<'_> {
        self.bucket((position / WAYS) as u64).entry(position % WAYS)
    }

    fn shape(&self) -> [usize; 3] {
        [self.stride, self.capacity_blocks(), self.buckets.len()]
    }
}
