//! The allocator: mimalloc, which in a debug build also counts the bytes in use.
//!
//! Resident memory hides a leak, since it includes what the allocator keeps for reuse. A release build counts
//! nothing, because all shards would write to the one counter.

use std::alloc::{GlobalAlloc, Layout};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mimalloc::MiMalloc;

const IS_COUNTING: bool = cfg!(debug_assertions);

static ALLOCATED_BYTES: AtomicUsize = AtomicUsize::new(0);

/// What Rust's code has allocated and not freed. Only a debug build knows.
pub fn allocated_bytes() -> Option<usize> {
    if IS_COUNTING { Some(ALLOCATED_BYTES.load(Relaxed)) } else { None }
}

pub struct Allocator;

// SAFETY: each call goes to mimalloc with its arguments as they came, and counting allocates nothing.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller keeps the same contract.
        let block = unsafe { MiMalloc.alloc(layout) };
        if IS_COUNTING && !block.is_null() {
            ALLOCATED_BYTES.fetch_add(layout.size(), Relaxed);
        }
        block
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: our caller keeps the same contract.
        let block = unsafe { MiMalloc.alloc_zeroed(layout) };
        if IS_COUNTING && !block.is_null() {
            ALLOCATED_BYTES.fetch_add(layout.size(), Relaxed);
        }
        block
    }

    #[inline]
    unsafe fn realloc(&self, old: *mut u8, layout: Layout, new_size: usize) -> *mut u8 {
        // SAFETY: our caller keeps the same contract.
        let block = unsafe { MiMalloc.realloc(old, layout, new_size) };
        if IS_COUNTING && !block.is_null() {
            ALLOCATED_BYTES.fetch_add(new_size, Relaxed);
            ALLOCATED_BYTES.fetch_sub(layout.size(), Relaxed);
        }
        block
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: our caller keeps the same contract.
        unsafe { MiMalloc.dealloc(block, layout) };
        if IS_COUNTING {
            ALLOCATED_BYTES.fetch_sub(layout.size(), Relaxed);
        }
    }
}
