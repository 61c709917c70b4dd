//! Memory for our own use. Rust ends the process when an allocation fails, and a host at its memory
//! limit may well have carried on. So small allocations fall back on a reserve, which lasts for long
//! enough to give up in good order. Large ones are all made with `try_reserve`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};

/// Untouched, it costs no memory.
const RESERVE_BYTES: usize = 1 << 20;
/// The writers' buffers grow to this.
const LARGEST_FALLBACK: usize = 96 << 10;
const ALIGN: usize = 64;

#[repr(C, align(64))]
struct WithReserve {
    reserve: UnsafeCell<[u8; RESERVE_BYTES]>,
    used: AtomicUsize,
    ran_out: AtomicBool,
}

// SAFETY: `used` hands each part of the reserve to one owner at a time.
unsafe impl Sync for WithReserve {}

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve {
    reserve: UnsafeCell::new([0; RESERVE_BYTES]),
    used: AtomicUsize::new(0),
    ran_out: AtomicBool::new(false),
};

/// Whether the reserve has been needed since [`forget_shortage`].
pub fn ran_out() -> bool {
    ALLOCATOR.ran_out.load(Relaxed)
}

pub fn forget_shortage() {
    ALLOCATOR.ran_out.store(false, Relaxed);
}

// SAFETY: a block is the system's, or an aligned part of the reserve that nobody else has.
unsafe impl GlobalAlloc for WithReserve {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promises are passed on.
        let block = unsafe { System.alloc(layout) };
        if !block.is_null() || layout.size() > LARGEST_FALLBACK || layout.align() > ALIGN {
            return block;
        }
        self.ran_out.store(true, Relaxed);
        let take = |used| {
            Some(used + layout.size().next_multiple_of(ALIGN)).filter(|&end| end <= RESERVE_BYTES)
        };
        let start = self.used.fetch_update(AcqRel, Acquire, take);
        start.map_or(block, |start| self.reserve.get().cast::<u8>().wrapping_add(start))
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        let start = block.addr().wrapping_sub(self.reserve.get().addr());
        if start < RESERVE_BYTES {
            // Only the latest block can be taken back.
            let end = start + layout.size().next_multiple_of(ALIGN);
            let _ = self.used.compare_exchange(end, start, AcqRel, Acquire);
        } else {
            // SAFETY: the block is the system's.
            unsafe { System.dealloc(block, layout) }
        }
    }
}
