//! The two tables in which deep mode's fast path finds a call's node. `modes::deep` says what they mean.

use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize, fence};

use memmap2::{MmapOptions, MmapRaw, UncheckedAdvice};

/// An array in pages of its own, which use memory only once they are written. `T` is one of the two kinds
/// of entry below. Both consist of atomics, and are empty if they are all zeros.
pub struct Table<T>(MmapRaw, PhantomData<T>);

impl<T> Table<T> {
    fn new(length: usize) -> Option<Self> {
        let pages = MmapOptions::new().len(length.checked_mul(size_of::<T>())?).map_anon().ok()?;
        Some(Self(pages.into(), PhantomData))
    }

    /// Empties every entry, and gives the memory back if it can.
    pub fn clear(&self) {
        // SAFETY: to other threads this is like storing zero to each atomic.
        if unsafe { self.0.unchecked_advise(UncheckedAdvice::DontNeed) }.is_err() {
            // The program has locked its memory.
            // SAFETY: `new` has mapped these words, and they are only ever used as atomics.
            let words = unsafe {
                std::slice::from_raw_parts(self.0.as_ptr().cast::<AtomicU64>(), self.0.len() / 8)
            };
            for word in words {
                word.store(0, Relaxed);
            }
        }
        // A hook that sees a part of a later entry must also see that the earlier one has gone.
        fence(Release);
    }
}

impl<T> Deref for Table<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: `new` has mapped this many entries, and zero is a valid value for each.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / size_of::<T>()) }
    }
}

pub const RUNNING_FRAME_COUNT: usize = 1 << 14;
/// The low bits of a frame's address that do not select its entry. Frames are larger than this.
pub const RUNNING_FRAME_SHIFT: u32 = 5;

/// An entry in deep mode's table of running frames.
#[repr(C, align(64))]
pub struct RunningFrame {
    /// Zero if the entry is empty. It comes first, where the trampoline clears it.
    pub frame: AtomicUsize,
    pub code: AtomicUsize,
    pub callers: AtomicUsize,
    /// A copy of the identity in the code's `CodeExtra`.
    pub identity: AtomicU64,
    /// perf may unwind a callee by the stack if the callee's stack pointer is above this address.
    pub stack_floor: AtomicUsize,
    /// The latest frame here whose `callers` were replaced while it ran, and the ones that it had before. The fast
    /// path leaves these two alone, so they count only while `frame` has that address.
    pub replaced_frame: AtomicUsize,
    pub replaced_callers: AtomicUsize,
}

/// The table of all threads, in versions that run only one at a time.
// SAFETY: zero is a valid value for each atomic.
pub static RUNNING_FRAMES: [RunningFrame; RUNNING_FRAME_COUNT] = unsafe { std::mem::zeroed() };

impl RunningFrame {
    /// A table for one thread.
    pub fn new_table() -> Option<Table<Self>> {
        Table::new(RUNNING_FRAME_COUNT)
    }

    /// The entry that the hook uses for the frame at `address`. Several frames share each entry.
    pub fn for_frame(table: &[Self], address: usize) -> Option<&Self> {
        table.get((address >> RUNNING_FRAME_SHIFT) % RUNNING_FRAME_COUNT)
    }
}

/// An entry in deep mode's cache of call sites.
#[repr(C, align(32))]
pub struct CallSite {
    /// The calling code's identity, exclusive-or its position. Zero if the entry is empty. It is written last.
    pub location: AtomicU64,
    pub callers: AtomicUsize,
    pub node: AtomicUsize,
}

static NO_CALL_SITE: CallSite = CallSite {
    location: AtomicU64::new(0),
    callers: AtomicUsize::new(0),
    node: AtomicUsize::new(0),
};
/// Where the hook finds that cache, and the mask that reduces a byte offset to that of an entry.
pub(in crate::arch) static CALL_SITES_START: AtomicPtr<CallSite> =
    AtomicPtr::new((&raw const NO_CALL_SITE).cast_mut());
pub(in crate::arch) static CALL_SITES_MASK: AtomicUsize = AtomicUsize::new(0);
static CALL_SITES: AtomicPtr<Table<CallSite>> = AtomicPtr::new(std::ptr::null_mut());
/// Odd, with well-mixed bits: 2^64 divided by the golden ratio.
pub(in crate::arch) static HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

impl CallSite {
    /// The entry at which the hook starts to search, before it is reduced to the size of the table.
    pub fn first_index(location: u64, callers: usize) -> usize {
        let hash = location.wrapping_add(callers as u64 * 4).wrapping_mul(HASH_MULTIPLIER) >> 32;
        hash as usize / size_of::<Self>()
    }

    /// The table that the hook searches. It must always have an empty entry.
    pub fn table() -> Option<&'static Table<Self>> {
        // SAFETY: only `grow_table` stores here, and it never frees a table.
        unsafe { CALL_SITES.load(Acquire).as_ref() }
    }

    /// Has the hook search a new, empty table of `length` entries, which is a power of two and more than before.
    /// Only one thread at a time may call this.
    ///
    /// Another thread may still be searching the old table, so that is never unmapped. The hook reads the
    /// mask before the start, so it never uses the new mask with the old table. Returns whether it has grown.
    pub fn grow_table(length: usize) -> bool {
        let old_length = Self::table().map_or(0, |table| table.len());
        if !length.is_power_of_two() || length <= old_length {
            return false;
        }
        let Some(table) = Table::<Self>::new(length) else { return false };

        let table = Box::leak(Box::new(table));
        CALL_SITES_START.store(table.as_ptr().cast_mut(), Relaxed);
        CALL_SITES_MASK.store((length - 1) * size_of::<Self>(), Release);
        CALL_SITES.store(table, Release);
        true
    }
}
