//! A lock-free copy of an engine's adapter slots, which vLLM does not report.
//!
//! As in the engine, an adapter keeps its slot while requests use it, and afterwards until it is
//! the least recently used and another needs the room.

use std::num::NonZeroU32;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::AdapterId;

/// Slots beyond these go unused. An engine that does not tell is taken to have this many.
const MAX_SLOTS: usize = 128;
const USERS: u64 = u32::MAX as u64;

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Residency {
    Resident,
    /// A slot is empty.
    Vacancy,
    /// An idle adapter would lose its slot.
    Eviction,
    /// Running requests hold every slot.
    Full,
}

pub(crate) struct Slots {
    /// The adapter in the high half, or zero, and the requests that use it in the low.
    entries: Box<[AtomicU64]>,
    last_used: Box<[AtomicU64]>,
    /// Counts uses, to order them.
    clock: AtomicU64,
}

/// The use of a slot by some requests.
pub(crate) struct Slot {
    index: usize,
    pub users: u32,
}

impl Default for Slots {
    fn default() -> Self {
        let zeros = || (0..MAX_SLOTS).map(|_| AtomicU64::new(0)).collect();
        Self { entries: zeros(), last_used: zeros(), clock: AtomicU64::new(1) }
    }
}

impl Slots {
    pub fn residency(&self, adapter: AdapterId, slots: Option<u32>) -> Residency {
        self.place(adapter, slots).map_or(Residency::Full, |(_, residency)| residency)
    }

    /// The running requests for the adapter.
    pub fn users(&self, adapter: AdapterId, slots: Option<u32>) -> u32 {
        self.place(adapter, slots).map_or(0, |(index, _)| self.entries[index].load(Relaxed) as u32)
    }

    /// Fails if every slot is in use, or if another shard has just taken the one that was free.
    pub fn acquire(&self, adapter: AdapterId, users: u32, slots: Option<u32>) -> Option<Slot> {
        let (index, _) = self.place(adapter, slots)?;
        let key = u64::from(adapter.bits());
        let claim = |entry: u64| {
            if entry >> 32 == key {
                Some(entry + u64::from(users))
            } else if entry & USERS == 0 {
                Some(key << 32 | u64::from(users))
            } else {
                None
            }
        };
        self.entries[index].try_update(Relaxed, Relaxed, claim).ok()?;
        Some(Slot { index, users })
    }

    pub fn release(&self, Slot { index, users }: Slot) {
        let tick = self.clock.fetch_add(1, Relaxed);
        self.last_used[index].store(tick, Relaxed);
        self.entries[index].fetch_sub(users.into(), Relaxed);
    }

    /// A scrape shows the adapter at work, perhaps for another gateway.
    pub fn note_running(&self, adapter: AdapterId, slots: Option<u32>) {
        if let Some(slot) = self.acquire(adapter, 1, slots) {
            self.release(slot);
        }
    }

    /// Each adapter that has running requests, with their number.
    pub fn in_use(&self, slots: Option<u32>) -> impl Iterator<Item = (AdapterId, u32)> {
        let entries = self.entries[..count(slots)].iter().map(|entry| entry.load(Relaxed));
        let used = entries.filter(|entry| entry & USERS != 0);
        used.filter_map(|entry| Some((AdapterId(NonZeroU32::new((entry >> 32) as u32)?), entry as u32)))
    }

    pub fn forget_idle(&self) {
        for entry in &self.entries {
            entry.update(Relaxed, Relaxed, |entry| if entry & USERS == 0 { 0 } else { entry });
        }
    }

    /// The adapter's slot, or else the one that it would take.
    fn place(&self, adapter: AdapterId, slots: Option<u32>) -> Option<(usize, Residency)> {
        let entries = || self.entries[..count(slots)].iter().map(|entry| entry.load(Relaxed));
        if let Some(index) = entries().position(|entry| entry >> 32 == u64::from(adapter.bits())) {
            return Some((index, Residency::Resident));
        }
        if let Some(index) = entries().position(|entry| entry == 0) {
            return Some((index, Residency::Vacancy));
        }
        let idle = entries().enumerate().filter(|(_, entry)| entry & USERS == 0).map(|(index, _)| index);
        let least_recent = idle.min_by_key(|&index| self.last_used[index].load(Relaxed))?;
        Some((least_recent, Residency::Eviction))
    }
}

fn count(slots: Option<u32>) -> usize {
    slots.map_or(MAX_SLOTS, |slots| (slots as usize).clamp(1, MAX_SLOTS))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_used_idle_adapter_loses_its_slot() {
        let slots = Slots::default();
        let two = Some(2);
        let [a, b, c] = ["a", "b", "c"].map(|name| AdapterId::new(name, "/"));
        assert_eq!(slots.residency(a, two), Residency::Vacancy);
        let first = slots.acquire(a, 1, two).unwrap();
        let second = slots.acquire(b, 1, two).unwrap();
        assert_eq!(slots.residency(c, two), Residency::Full);
        assert!(slots.acquire(c, 1, two).is_none());
        slots.release(second);
        slots.release(first);
        slots.note_running(c, two);
        let residencies = [a, b, c].map(|adapter| slots.residency(adapter, two));
        assert_eq!(residencies, [Residency::Resident, Residency::Eviction, Residency::Resident]);
    }
}
