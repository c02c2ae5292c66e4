//! What shards know of a pool's queue, and how they wake it.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64};

/// Below every priority.
const NOBODY: i64 = i64::MIN;

pub(crate) struct Waiters {
    highest_priority: AtomicI64,
    highest_elsewhere: AtomicI64,
    work: AtomicU64,
    is_woken: AtomicBool,
    wake: Box<dyn Fn() + Send + Sync>,
}

impl Waiters {
    pub fn new(wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            highest_priority: AtomicI64::new(NOBODY),
            highest_elsewhere: AtomicI64::new(NOBODY),
            work: AtomicU64::new(0),
            is_woken: AtomicBool::new(false),
            wake: Box::new(wake),
        }
    }

    /// Whether a request of this priority or a higher one waits, on any gateway.
    pub fn any_from(&self, priority: i32) -> bool {
        self.highest_priority.load(Relaxed).max(self.highest_elsewhere.load(Relaxed)) >= priority.into()
    }

    /// The [work](super::Scheduler::work_of) in the queue.
    pub fn work(&self) -> u64 {
        self.work.load(Relaxed)
    }

    pub fn set(&self, highest_priority: Option<i32>, work: u64) {
        self.work.store(work, Relaxed);
        self.highest_priority.store(highest_priority.map_or(NOBODY, i64::from), SeqCst);
    }

    pub fn set_elsewhere(&self, highest_priority: Option<i32>) {
        let highest = highest_priority.map_or(NOBODY, i64::from);
        if self.highest_elsewhere.load(Relaxed) != highest {
            self.highest_elsewhere.store(highest, Relaxed);
        }
    }

    /// While nobody waits, this is one read of a quiet cache line.
    pub fn wake(&self) {
        if self.highest_priority.load(SeqCst) == NOBODY {
            return;
        }
        let was_woken = self.is_woken.swap(true, SeqCst);
        if !was_woken {
            (self.wake)();
        }
    }

    pub fn rearm_wake(&self) {
        self.is_woken.store(false, SeqCst);
    }
}
