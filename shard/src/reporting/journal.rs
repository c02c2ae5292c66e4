//! The channel that takes usage records from the shards to the journal's writer.
//!
//! A request reserves room when it starts and fills it when it ends, so a request that was let in
//! never finds the channel full. The room comes back once the record has reached the OS. The writer
//! looks at the channel on a timer: handing in a record wakes nobody.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};

use crossbeam::queue::SegQueue;
use crossbeam::utils::CachePadded;

use super::record::Record;

/// What becomes of new requests while records cannot be written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnFailure {
    #[default]
    Refuse,
    /// Records wait in memory while there is room, and are then dropped and counted.
    Serve,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("usage cannot be recorded")]
pub struct Unavailable;

pub struct Journal {
    records: SegQueue<Arc<Record>>,
    /// Rooms of open requests, and records that have not reached the OS.
    held: CachePadded<AtomicU64>,
    capacity: u64,
    on_failure: OnFailure,
    writable: AtomicBool,
    refused: AtomicU64,
    dropped: AtomicU64,
    /// How often the writer has emptied the channel and handed all of it to the OS.
    rounds: AtomicU64,
}

/// Stands for the records that had been handed in at one moment.
#[derive(Clone, Copy)]
pub struct Mark(u64);

impl Journal {
    /// `capacity` bounds open requests and unwritten records together. Memory is taken only as needed.
    pub fn new(capacity: u64, on_failure: OnFailure) -> Arc<Self> {
        Arc::new(Self {
            records: SegQueue::new(),
            held: CachePadded::default(),
            capacity,
            on_failure,
            writable: AtomicBool::new(true),
            refused: AtomicU64::new(0),
            dropped: AtomicU64::new(0),
            rounds: AtomicU64::new(0),
        })
    }

    pub fn reserve(self: &Arc<Self>) -> Result<Room, Unavailable> {
        let has_room = self.writable.load(Relaxed) && self.take_room();
        if !has_room && self.on_failure == OnFailure::Refuse {
            self.refused.fetch_add(1, Relaxed);
            return Err(Unavailable);
        }
        Ok(Room { journal: Arc::clone(self), has_room })
    }

    /// Whether new requests are turned away because records cannot be written.
    pub fn is_refusing(&self) -> bool {
        self.on_failure == OnFailure::Refuse && !self.writable.load(Relaxed)
    }

    pub fn is_writable(&self) -> bool {
        self.writable.load(Relaxed)
    }

    fn take_room(&self) -> bool {
        let fits = self.held.fetch_add(1, Relaxed) < self.capacity;
        if !fits {
            self.release(1);
        }
        fits
    }

    /// The oldest record, which keeps its room until [`Self::release`].
    pub fn pop(&self) -> Option<Arc<Record>> {
        self.records.pop()
    }

    pub fn release(&self, records: u64) {
        self.held.fetch_sub(records, Relaxed);
    }

    pub fn note_round(&self) {
        self.rounds.fetch_add(1, SeqCst);
    }

    pub fn mark(&self) -> Mark {
        // The round that is under way may have looked at the channel already.
        Mark(self.rounds.load(SeqCst) + 2)
    }

    /// Whether those records have reached the OS, or the operator has chosen to serve on without them.
    pub fn has_passed(&self, Mark(round): Mark) -> bool {
        let is_excused = self.on_failure == OnFailure::Serve && !self.writable.load(Relaxed);
        is_excused || self.rounds.load(SeqCst) >= round
    }

    pub fn set_writable(&self, writable: bool) {
        self.writable.store(writable, Relaxed);
    }

    /// Records that the writer has not taken yet.
    pub fn queued(&self) -> u64 {
        self.records.len() as u64
    }

    /// Rooms of open requests, and records that have not been released.
    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    pub fn refused(&self) -> u64 {
        self.refused.load(Relaxed)
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.load(Relaxed)
    }
}

/// The room for one request's record.
pub struct Room {
    journal: Arc<Journal>,
    /// False only under [`OnFailure::Serve`], where room is sought again as the record is written.
    has_room: bool,
}

impl Room {
    pub fn write(mut self, record: Arc<Record>) {
        let has_room = self.has_room || self.journal.take_room();
        // The room passes to the record, so dropping this must not release it.
        self.has_room = false;
        if has_room {
            self.journal.records.push(record);
        } else {
            self.journal.dropped.fetch_add(1, Relaxed);
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if self.has_room {
            self.journal.release(1);
        }
    }
}
