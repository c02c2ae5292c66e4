//! Least-recently-used eviction, without a list.
//!
//! Each entry of a map carries the *epoch* of its last use, and each epoch counts its blocks. The
//! oldest epochs lapse once the counts exceed the cache's capacity.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::Relaxed};

/// An epoch ends once it holds this part of the capacity, which is the precision of eviction.
const EPOCHS_PER_CAPACITY: u32 = 64;
/// Hits drain old epochs without ending them, so more can be alive than would fill the capacity.
const MAX_EPOCHS: u32 = 1024;

/// The oldest epoch and the current one, and then the count of each epoch.
pub(super) type SavedEpochs = ([u32; 2], Vec<i32>);

pub(super) struct Epochs {
    pub capacity_blocks: u32,
    oldest: AtomicU32,
    current: AtomicU32,
    /// By epoch, modulo [`MAX_EPOCHS`].
    counts: Box<[AtomicI32]>,
}

impl Epochs {
    pub fn new(capacity_blocks: u32) -> Self {
        let counts = (0..MAX_EPOCHS).map(|_| AtomicI32::new(0)).collect();
        Self { capacity_blocks, oldest: AtomicU32::new(0), current: AtomicU32::new(0), counts }
    }

    pub fn current(&self) -> u32 {
        self.current.load(Relaxed)
    }

    pub fn is_alive(&self, epoch: u32) -> bool {
        epoch.wrapping_sub(self.oldest.load(Relaxed)).cast_signed() >= 0
    }

    /// Blocks of `epoch` are used again.
    pub fn leave(&self, epoch: u32, blocks: u32) {
        if self.is_alive(epoch) {
            self.count(epoch).fetch_sub(blocks.cast_signed(), Relaxed);
        }
    }

    /// Counts blocks into the current epoch, and as many more as they fill.
    pub fn enter(&self, blocks: u32) {
        let full = self.capacity_blocks.div_ceil(EPOCHS_PER_CAPACITY);
        let mut left = blocks.min(self.capacity_blocks);
        while left > 0 {
            let epoch = self.current();
            let run = left.min(full).cast_signed();
            let before = self.count(epoch).fetch_add(run, Relaxed);
            if before.wrapping_add(run) >= full.cast_signed() {
                self.end(epoch);
            }
            left -= run.cast_unsigned();
        }
    }

    /// Each epoch that is alive with its blocks, the oldest first.
    pub fn alive(&self) -> impl Iterator<Item = (u32, u32)> {
        let current = self.current();
        let older = current.wrapping_sub(self.oldest.load(Relaxed)).min(MAX_EPOCHS - 2);
        let epochs = (0..=older).rev().map(move |age| current.wrapping_sub(age));
        epochs.map(|epoch| (epoch, self.count(epoch).load(Relaxed).max(0).cast_unsigned()))
    }

    /// Whether less than a quarter of the capacity has ever been counted.
    pub fn are_few(&self) -> bool {
        self.current() < EPOCHS_PER_CAPACITY / 4
    }

    pub fn clear(&self) {
        for count in &self.counts {
            count.store(0, Relaxed);
        }
    }

    pub fn save(&self) -> SavedEpochs {
        let bounds = [self.oldest.load(Relaxed), self.current()];
        let counts = self.counts.iter().map(|count| count.load(Relaxed)).collect();
        (bounds, counts)
    }

    pub fn restore(&self, ([oldest, current], counts): SavedEpochs) {
        self.oldest.store(oldest, Relaxed);
        self.current.store(current, Relaxed);
        for (own, count) in self.counts.iter().zip(counts) {
            own.store(count, Relaxed);
        }
    }

    /// Starts the next epoch, and lets those lapse that no longer fit.
    fn end(&self, ended: u32) {
        let next = ended.wrapping_add(1);
        if self.current.compare_exchange(ended, next, Relaxed, Relaxed).is_err() {
            return;
        }
        self.count(next.wrapping_add(1)).store(0, Relaxed);
        let alive = next.wrapping_sub(self.oldest.load(Relaxed)).min(MAX_EPOCHS - 2);
        let mut room = i64::from(self.capacity_blocks);
        let mut kept = 0;
        while kept < alive {
            let blocks = self.count(ended.wrapping_sub(kept)).load(Relaxed);
            room -= i64::from(blocks.max(0));
            if room < 0 {
                break;
            }
            kept += 1;
        }
        self.oldest.store(next.wrapping_sub(kept), Relaxed);
    }

    fn count(&self, epoch: u32) -> &AtomicI32 {
        &self.counts[(epoch % MAX_EPOCHS) as usize]
    }
}
