//! A thread's extra stack, on which the calls run that are too deep for its own.
//!
//! ```text
//!     | guard | room, as large as the thread's own stack | named calls ... kept in memory |
//!     low addresses                                                                     top
//! ```
//!
//! So native code below any named call has at least the room that it would have had. A thread has at
//! most one extra stack, so a runaway recursion still ends soon.
//!
//! It lies below the thread's own stack, since others take a lower address to mean a deeper call: gdb,
//! a fortified `longjmp`, and greenlet if that is first imported while the extra stack is in use.

use std::ffi::c_void;
use std::ops::Range;

use super::Placement;
use crate::arch::MACHINE;
use crate::hook::GATE;
use crate::hook::unnamed::Cause;

const PAGE: usize = MACHINE.page_size() as usize;
/// The gap that Linux keeps below a main thread's stack.
const GUARD_BYTES: usize = 1 << 20;
/// The part for named calls is this many times the thread's own stack, up to a limit.
const NAMED_PER_ROOM: usize = 8;
const MOST_NAMED_BYTES: usize = 32 << 20;
/// The pages of this part stay in memory between uses, so that calls at the boundary are cheap.
const KEPT_BYTES: usize = 512 << 10;
/// Unwinders in perf do not read the last word that can be copied from a stack.
const UNUSED_TOP_BYTES: usize = 16;
/// How many places are tried, each twice as far below the thread's stack as the last.
const MOST_TRIES: u32 = 20;

pub struct ExtraStack {
    /// With the guard.
    mapping: Range<usize>,
    room: usize,
    is_in_use: bool,
    /// Whether calls have gone below the part that is kept in memory.
    has_grown: bool,
}

impl ExtraStack {
    /// Maps a stack that lies wholly below the address `limit`.
    pub fn map(room: usize, limit: usize) -> Option<Self> {
        let room = room.next_multiple_of(PAGE);
        let length = GUARD_BYTES + room + (room * NAMED_PER_ROOM).min(MOST_NAMED_BYTES);
        // The kernel's own choice nearly always serves.
        let lower = (1..MOST_TRIES).map_while(|power| limit.checked_sub(length << power));
        for hint in std::iter::once(0).chain(lower) {
            let flags =
                libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | libc::MAP_STACK;
            // SAFETY: without MAP_FIXED this replaces nothing.
            let start =
                unsafe { libc::mmap(hint as *mut c_void, length, libc::PROT_NONE, flags, -1, 0) };
            if start == libc::MAP_FAILED {
                return None;
            }
            let mapping = start as usize..start as usize + length;
            let stack = Self { mapping, room, is_in_use: false, has_grown: false };
            if stack.mapping.end <= limit {
                return stack.make_writable().then_some(stack);
            }
        }
        None
    }

    fn make_writable(&self) -> bool {
        let (start, length) = (self.usable().start as *mut c_void, self.usable().len());
        // SAFETY: `self` owns the pages, and nothing uses them yet.
        unsafe {
            // A huge page would make the first call cost 2 MB.
            libc::madvise(start, length, libc::MADV_NOHUGEPAGE);
            let is_writable =
                libc::mprotect(start, length, libc::PROT_READ | libc::PROT_WRITE) == 0;
            if is_writable {
                (self.mapping.end as *mut u64).sub(1).write(protocol::attach::EXTRA_STACK_MARK);
            }
            is_writable
        }
    }

    fn usable(&self) -> Range<usize> {
        self.mapping.start + GUARD_BYTES..self.mapping.end
    }

    fn named(&self) -> Range<usize> {
        self.usable().start + self.room..self.mapping.end
    }

    fn kept(&self) -> Range<usize> {
        (self.mapping.end - KEPT_BYTES).max(self.named().start)..self.mapping.end
    }

    pub fn room(&self) -> usize {
        self.room
    }

    pub fn is_in_use(&self) -> bool {
        self.is_in_use
    }

    /// `None` if `pointer` is not in this stack.
    pub fn place_call(&mut self, pointer: usize) -> Option<Placement> {
        if !self.mapping.contains(&pointer) {
            return None;
        }
        // The first call below the kept part comes by the slow path, and so by here.
        self.has_grown |= !self.kept().contains(&pointer);
        let named = if self.has_grown { self.named() } else { self.kept() };
        let is_named = named.contains(&pointer);
        Some(if is_named { Placement::Named(named) } else { Placement::Unnamed(Cause::TooDeep) })
    }

    /// Returns the stack pointer to start with.
    pub fn enter(&mut self) -> usize {
        self.is_in_use = true;
        self.mapping.end - UNUSED_TOP_BYTES
    }

    /// Call this back on the thread's own stack. It leaves `errno` as it is.
    pub fn leave(&mut self) {
        self.is_in_use = false;
        if std::mem::take(&mut self.has_grown) {
            GATE.close();
            let unused = self.usable().start..self.kept().start;
            // SAFETY: every call on this stack has returned. A greenlet that was started here has been
            // switched out, and greenlet then keeps its frames on the heap. `errno` is this thread's.
            unsafe {
                let errno = libc::__errno_location().read();
                libc::madvise(unused.start as *mut c_void, unused.len(), libc::MADV_DONTNEED);
                libc::__errno_location().write(errno);
            }
        }
    }
}

impl Drop for ExtraStack {
    fn drop(&mut self) {
        // The gate may be open for these addresses, which the next mapping may take.
        GATE.close();
        // SAFETY: its owner drops a stack only when it is not in use, or the thread is ending.
        unsafe { libc::munmap(self.mapping.start as *mut c_void, self.mapping.len()) };
    }
}
