//! Gives a shard the memory that it freed last, which is still in its CPU's cache.
//!
//! mimalloc hands out all the free blocks of a page before it returns to one that has just been
//! freed. A request's short-lived buffers would thus wander over megabytes, and each would begin
//! with a cache miss.

use std::alloc::{GlobalAlloc, Layout};
use std::cell::Cell;
use std::ptr;

use mimalloc::MiMalloc;

const ALIGN: usize = 16;
const MAX_BLOCK_BYTES: usize = 64 << 10;
/// For each size class, so that a shard keeps under 6 MB in all.
const MAX_KEPT_BYTES: u32 = 128 << 10;
const CLASSES: usize = Class::of_size(MAX_BLOCK_BYTES).index + 1;

thread_local! {
    static FREED: [Stack; CLASSES] = const { [const { Stack { top: Cell::new(ptr::null_mut()), room: Cell::new(0) } }; CLASSES] };
}

/// From now on, the calling thread keeps the blocks that it frees. They leak if it ends.
///
/// Each call first lets go of those kept so far, since a block left from a burst holds on to its whole page.
pub fn start_keeping_blocks() {
    FREED.with(|stacks| {
        for stack in stacks {
            while let Some(block) = stack.pop() {
                // SAFETY: mimalloc made the block, and needs no layout to free it.
                unsafe { MiMalloc.dealloc(block, Layout::new::<u128>()) };
            }
            stack.room.set(MAX_KEPT_BYTES);
        }
    });
}

/// mimalloc, with a stack of freed blocks in front of it for each shard and size.
pub struct Allocator;

/// Each block starts with a pointer to the one below it.
struct Stack {
    top: Cell<*mut u8>,
    room: Cell<u32>,
}

impl Stack {
    #[inline]
    fn pop(&self) -> Option<*mut u8> {
        let block = ptr::NonNull::new(self.top.get())?;
        // SAFETY: `dealloc` wrote this pointer, and the block has been ours since.
        self.top.set(unsafe { block.cast().read() });
        Some(block.as_ptr())
    }
}

/// Sizes go up in steps of 16 bytes and then of a quarter, as mimalloc's do, so rounding up wastes nothing more.
#[derive(Clone, Copy)]
struct Class {
    index: usize,
    bytes: usize,
}

impl Class {
    #[inline]
    fn of(layout: Layout) -> Option<Self> {
        (layout.size() <= MAX_BLOCK_BYTES && layout.align() <= ALIGN).then(|| Self::of_size(layout.size()))
    }

    #[inline]
    const fn of_size(size: usize) -> Self {
        let last = size.saturating_sub(1);
        let step = (last | 64).ilog2() as usize - 2;
        Self { index: 4 * (step - 4) + (last >> step), bytes: ((last >> step) + 1) << step }
    }
}

/// What mimalloc is asked for: one layout for all of a class, whose blocks can thus stand in for each other.
#[inline]
fn rounded(layout: Layout) -> Layout {
    Class::of(layout).and_then(|class| Layout::from_size_align(class.bytes, ALIGN).ok()).unwrap_or(layout)
}

// SAFETY: every block comes from mimalloc with the `rounded` layout, which is at least as large
// and as aligned as the caller's, and goes back with the same. In between it is in use or on one stack.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let reused = Class::of(layout).and_then(|class| {
            FREED.with(|stacks| {
                let stack = &stacks[class.index];
                stack.pop().inspect(|_| stack.room.update(|room| room + class.bytes as u32))
            })
        });
        // SAFETY: the size is not zero, by the caller's promise.
        reused.unwrap_or_else(|| unsafe { MiMalloc.alloc(rounded(layout)) })
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let kept = Class::of(layout).and_then(|class| {
            FREED.with(|stacks| {
                let stack = &stacks[class.index];
                stack.room.set(stack.room.get().checked_sub(class.bytes as u32)?);
                // SAFETY: the caller has given up the block, whose size and alignment are at least 16.
                unsafe { block.cast::<*mut u8>().write(stack.top.replace(block)) };
                Some(())
            })
        });
        if kept.is_none() {
            // SAFETY: mimalloc made the block with this layout.
            unsafe { MiMalloc.dealloc(block, rounded(layout)) };
        }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the size is not zero, by the caller's promise.
        unsafe { MiMalloc.alloc_zeroed(rounded(layout)) }
    }

    unsafe fn realloc(&self, block: *mut u8, old: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller promises that the new size suits the old alignment.
        let new = unsafe { Layout::from_size_align_unchecked(size, old.align()) };
        if rounded(old) == rounded(new) {
            return block;
        }
        // SAFETY: a block of no class is mimalloc's as it is. Any other is copied to a
        // new one, which cannot overlap it, by no more than either holds.
        unsafe {
            if Class::of(old).or(Class::of(new)).is_none() {
                return MiMalloc.realloc(block, old, size);
            }
            let moved = self.alloc(new);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(old.size()));
                self.dealloc(block, old);
            }
            moved
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_has_one_size_that_holds_all_of_it() {
        let mut sizes = [0; CLASSES];
        for size in 1..=MAX_BLOCK_BYTES {
            let Class { index, bytes } = Class::of_size(size);
            assert!((size..size + ALIGN.max(size / 4 + 1)).contains(&bytes), "{size}");
            assert!([0, bytes].contains(&std::mem::replace(&mut sizes[index], bytes)), "{size}");
        }
        assert!(sizes.is_sorted() && sizes[0] == ALIGN);
    }

    #[test]
    fn only_a_thread_that_asks_gets_its_last_block_again() {
        let (allocator, layout) = (Allocator, |size| Layout::from_size_align(size, 8).unwrap());
        let kept = || FREED.with(|stacks| stacks.iter().filter(|stack| !stack.top.get().is_null()).count());
        // SAFETY: each block is freed once, with its own layout.
        unsafe {
            allocator.dealloc(allocator.alloc(layout(1000)), layout(1000));
            assert_eq!(kept(), 0);
            start_keeping_blocks();
            let blocks = [(); 2].map(|()| allocator.alloc(layout(1000)));
            blocks.into_iter().for_each(|block| allocator.dealloc(block, layout(1000)));
            assert_eq!([allocator.alloc(layout(900)), allocator.alloc(layout(1024))], [blocks[1], blocks[0]]);
            assert_eq!(kept(), 0);
            allocator.dealloc(blocks[0], layout(1024));
            assert_eq!(kept(), 1);
            start_keeping_blocks();
            assert_eq!(kept(), 0);
        }
    }

    #[test]
    fn blocks_keep_their_bytes_through_any_order_of_calls() {
        start_keeping_blocks();
        let (allocator, mut random, mut live) = (Allocator, fastrand::Rng::with_seed(1), Vec::new());
        for mark in (1..=u8::MAX).cycle().take(5_000) {
            let most = 1 << random.u32(..=18);
            let mut layout = Layout::from_size_align(random.usize(1..=most), 1 << random.u32(..7)).unwrap();
            // SAFETY: each block is used within its layout, and given back with it, once.
            unsafe {
                let holds = |block, bytes, mark| std::slice::from_raw_parts(block, bytes) == vec![mark; bytes];
                let block = match (live.len() > 50).then(|| live.swap_remove(random.usize(..50))) {
                    Some((block, old, mark)) if random.bool() => {
                        layout = Layout::from_size_align(layout.size(), Layout::align(&old)).unwrap();
                        let block = allocator.realloc(block, old, layout.size());
                        assert!(holds(block, layout.size().min(old.size()), mark));
                        block
                    }
                    Some((block, old, mark)) => {
                        assert!(holds(block, old.size(), mark));
                        allocator.dealloc(block, old);
                        allocator.alloc(layout)
                    }
                    None => {
                        let block = allocator.alloc_zeroed(layout);
                        assert!(holds(block, layout.size(), 0));
                        block
                    }
                };
                assert_eq!(block.addr() % layout.align(), 0);
                block.write_bytes(mark, layout.size());
                live.push((block, layout, mark));
            }
        }
    }
}
