//! What has gone into a map, in a form that another gateway can repeat on its own.

use std::sync::atomic::Ordering::Relaxed;

use ahash::AHashMap;
use serde::{Deserialize, Serialize};

use super::{CONFIRMED, Group, PrefixMap, WAYS, count_blocks};

/// What entered an engine's cache at about one time.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Batch {
    pub groups: Vec<Group>,
    /// As for [`PrefixMap::note_unknown_tokens`].
    pub unknown_tokens: u64,
}

impl PrefixMap {
    pub(crate) fn insert_batch(&self, batch: &Batch) {
        self.insert_groups(batch.groups.iter().copied());
        self.note_unknown_tokens(batch.unknown_tokens);
    }

    /// Whether the map has seen so little that another's [history](Self::history) would displace nothing of worth.
    pub(crate) fn is_new(&self) -> bool {
        self.epochs.are_few()
    }

    /// The batches that make an empty map of the same capacity like this one, the oldest first.
    pub(crate) fn history(&self) -> Vec<Batch> {
        let mut by_epoch = self.groups_by_epoch();
        let mut batches = Vec::new();
        for (epoch, blocks) in self.epochs.alive() {
            let groups = by_epoch.remove(&epoch).unwrap_or_default();
            let known_blocks = groups.iter().map(|group| count_blocks(group.bytes)).sum();
            let unknown_tokens = u64::from(blocks.saturating_sub(known_blocks)) * self.block_tokens() as u64;
            batches.push(Batch { groups, unknown_tokens });
        }
        batches
    }

    /// A group that a KV event has confirmed counts as the newest.
    fn groups_by_epoch(&self) -> AHashMap<u32, Vec<Group>> {
        let mut by_epoch = AHashMap::<u32, Vec<Group>>::new();
        for (index, bucket) in self.buckets.iter().enumerate() {
            for way in 0..WAYS {
                let entry = bucket.entry(way);
                let head = entry.head.load(Relaxed);
                if head == 0 {
                    continue;
                }
                // The map never had the bits of the hash between the fingerprint and the bucket's number.
                let low_bits = index.wrapping_sub(self.shift) & (self.buckets.len() - 1);
                let first = head >> 33 << 33 | low_bits as u64;
                let epoch = if head & CONFIRMED == 0 { head as u32 } else { self.epochs.current() };
                by_epoch.entry(epoch).or_default().push(Group { first, bytes: entry.bytes.load(Relaxed) });
            }
        }
        by_epoch
    }
}
