//! A thread's extra stack, on which the calls run that are too deep for its own.
//!
//! ```text
//!     | guard | headroom, as large as the thread's own stack | named calls ... stays resident |
//!     low addresses                                                                         top
//! ```
//!
//! So native code below any named call has at least as much stack as it would have had. A thread has at
//! most one extra stack, so a runaway recursion still ends soon.
//!
//! It lies below the thread's own stack, because other code takes a lower address to mean a deeper call:
//! gdb, a fortified `longjmp`, and greenlet if that is first imported while the extra stack is in use.

use std::ffi::c_void;
use std::ops::Range;

use super::space::Reservation;
use super::stack::Stack;

/// The gap that Linux keeps below a main thread's stack.
const GUARD_BYTES: usize = 1 << 20;
/// The part for named calls is this many times the thread's own stack, up to a limit.
const NAMED_SIZE_FACTOR: usize = 8;
const MAX_NAMED_BYTES: usize = 32 << 20;
/// This much stays in memory between uses, so that calls at the boundary are cheap.
const RESIDENT_BYTES: usize = 512 << 10;
/// perf's unwinders do not read the last word of a stack copy. We put `EXTRA_STACK_MARK` there, by
/// which the `perftramp` command recognises an extra stack.
const UNUSED_TOP_BYTES: usize = 16;
/// How many addresses are tried, each twice as far below the thread's stack as the last.
const MAX_ATTEMPTS: u32 = 20;

pub struct ExtraStack {
    /// It includes the guard.
    mapping: Reservation,
    headroom: usize,
    is_in_use: bool,
    /// Whether calls have gone below the part that stays resident.
    has_grown: bool,
}

impl ExtraStack {
    /// Maps a stack that lies wholly below the address `limit`.
    pub fn map(headroom: usize, limit: usize) -> Option<Self> {
        let headroom = headroom.next_multiple_of(super::page_size());
        let length = GUARD_BYTES + headroom + (headroom * NAMED_SIZE_FACTOR).min(MAX_NAMED_BYTES);
        // The address that the kernel chooses is nearly always low enough.
        let lower = (1..MAX_ATTEMPTS).map_while(|power| limit.checked_sub(length << power));
        let mapping = (std::iter::once(0).chain(lower))
            .map_while(|hint| Reservation::near(hint, length, libc::MAP_STACK).ok())
            .find(|mapping| mapping.addresses().end <= limit)?;
        let stack = Self { mapping, headroom, is_in_use: false, has_grown: false };
        let (start, length) = (stack.usable().start as *mut c_void, stack.usable().len());
        // SAFETY: `stack` owns the pages, and nothing uses them yet.
        unsafe {
            // A huge page would make the first call cost 2 MB.
            libc::madvise(start, length, libc::MADV_NOHUGEPAGE);
            (libc::mprotect(start, length, libc::PROT_READ | libc::PROT_WRITE) == 0)
                .then_some(())?;
            (stack.usable().end as *mut u64).sub(1).write(protocol::attach::EXTRA_STACK_MARK);
        }
        Some(stack)
    }

    fn usable(&self) -> Range<usize> {
        self.mapping.addresses().start + GUARD_BYTES..self.mapping.addresses().end
    }

    fn named(&self) -> Range<usize> {
        self.usable().start + self.headroom..self.usable().end
    }

    fn resident(&self) -> Range<usize> {
        (self.named().end - RESIDENT_BYTES).max(self.named().start)..self.named().end
    }

    pub fn as_stack(&self) -> Stack {
        Stack(self.usable())
    }

    pub fn headroom(&self) -> usize {
        self.headroom
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// The stack pointers at which calls can be named by the fast path. The range ends at the
    /// resident part until a call has gone below that. `None` if `pointer` is not in this stack.
    pub fn range_for_names(&mut self, pointer: usize) -> Option<Range<usize>> {
        self.mapping.addresses().contains(&pointer).then_some(())?;
        self.has_grown |= !self.resident().contains(&pointer);
        Some(if self.has_grown { self.named() } else { self.resident() })
    }

    /// Returns the stack pointer to start with.
    pub fn enter(&mut self) -> usize {
        self.is_in_use = true;
        self.usable().end - UNUSED_TOP_BYTES
    }

    /// Frees the memory below the resident part, and says whether there was any.
    ///
    /// # Safety
    /// The caller is back on the thread's own stack, and every call on this one has returned.
    pub unsafe fn leave(&mut self) -> bool {
        self.is_in_use = false;
        let unused = self.usable().start..self.resident().start;
        // SAFETY: our caller promises that no frame is left here. A greenlet that was started here has
        // been switched out, and greenlet then keeps its frames on the heap.
        let discard = || unsafe {
            libc::madvise(unused.start as *mut c_void, unused.len(), libc::MADV_DONTNEED)
        };
        std::mem::take(&mut self.has_grown).then(|| super::preserving_errno(discard)).is_some()
    }
}
