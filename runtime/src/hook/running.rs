//! Deep mode's table of running frames, which gives a caller's own callers in one look.
//!
//! It is found by the frame's address, so it follows the interpreter's own idea of who called whom
//! across threads, generators and greenlets. The hook writes an entry as a frame starts or resumes, and
//! the trampoline clears it when the frame returns or yields. Frames may evict each other: an entry can
//! be missing, but never wrong.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};

use crate::cpython::Frame;
use crate::memory::Node;

pub const RUNNING_ENTRIES: usize = 1 << 12;
/// Frames are larger than this many bits of address.
pub const RUNNING_SHIFT: u32 = 4;

#[repr(C, align(32))]
pub struct Running {
    /// Zero if the entry is empty. It comes first, where the trampoline clears it.
    pub frame: AtomicUsize,
    pub code: AtomicUsize,
    pub callers: AtomicUsize,
    /// The code's [`Note::identity`](crate::cpython::Note).
    pub identity: AtomicU64,
}

pub static RUNNING: [Running; RUNNING_ENTRIES] = [const {
    Running {
        frame: AtomicUsize::new(0),
        code: AtomicUsize::new(0),
        callers: AtomicUsize::new(0),
        identity: AtomicU64::new(0),
    }
}; RUNNING_ENTRIES];

/// Whether there may be entries that no trampoline will clear.
static ADOPTED: AtomicBool = AtomicBool::new(false);

#[expect(clippy::indexing_slicing, reason = "the index is reduced to the table's size")]
fn entry(frame: Frame) -> &'static Running {
    &RUNNING[(frame.address() >> RUNNING_SHIFT) % RUNNING_ENTRIES]
}

pub fn callers_of(frame: Frame) -> Option<Node> {
    let entry = entry(frame);
    let is_ours = entry.frame.load(Relaxed) == frame.address()
        && entry.code.load(Relaxed) == frame.code()?.address();
    is_ours.then(|| Node(entry.callers.load(Relaxed)))
}

/// Records a frame that is about to go through its trampoline, and returns what that must clear. Code
/// without an identity gets no entry, so its calls take the slow path.
pub fn enter(frame: Frame, identity: Option<u64>, callers: Node) -> &'static Running {
    let entry = entry(frame);
    entry.frame.store(identity.map_or(0, |_| frame.address()), Relaxed);
    entry.code.store(frame.code().map_or(0, |code| code.address()), Relaxed);
    entry.callers.store(callers.0, Relaxed);
    entry.identity.store(identity.unwrap_or(0), Relaxed);
    entry
}

/// Records a frame that is running already: it was evicted, or started before activation. In the second
/// case the entry outlives the frame. That is harmless, since the next frame at that address overwrites
/// it as it starts, unless that frame can start without the hook.
pub fn adopt(frame: Frame, identity: Option<u64>, callers: Node) {
    if identity.is_some() && !frame.may_start_unhooked() {
        enter(frame, identity, callers);
        ADOPTED.store(true, Relaxed);
    }
}

/// For when frames have started while the hook was out.
pub fn forget_adopted() {
    if ADOPTED.load(Relaxed) {
        forget_all();
    }
}

pub fn forget_all() {
    RUNNING.iter().for_each(|entry| entry.frame.store(0, Relaxed));
    ADOPTED.store(false, Relaxed);
}
