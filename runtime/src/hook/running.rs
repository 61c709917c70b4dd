//! Deep mode's table of running frames, which gives a caller's own callers in one look.
//!
//! It is found by the frame's address, so it follows the interpreter's own idea of who called whom
//! across threads, generators and greenlets. The hook writes an entry as a frame starts or resumes, and
//! the trampoline clears it when the frame returns or yields. Frames may evict each other, and the
//! slow path then looks further up. An entry must not outlive its frame: a later frame at that address
//! may start without the hook, and would inherit the wrong callers.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use crate::cpython::{Frame, Python};
use crate::memory::Node;
use crate::registry::Tag;

pub const RUNNING_ENTRIES: usize = 1 << 14;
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

/// For code that has none. No call site has it, so that code's calls take the slow path.
const NO_IDENTITY: u64 = u64::MAX << 32;
/// For a frame that has thrown into a chain of generators, so that its next call takes the slow path.
const HAS_THROWN: u64 = (u64::MAX - 1) << 32;
/// For a frame that has a marker's trampoline instead of its own. These are entered in every mode.
const BELOW_MARKER: u64 = (u64::MAX - 2) << 32;

/// The frames that were running at activation, with their code, by address and sorted. They have no
/// trampoline to clear an entry, but get one all the same, since a program's main loop is often among
/// them. It could mislead only if that very code later ran at that very address without the hook,
/// which takes another tool's hook that is set afterwards and keeps some frames from ours.
static EARLIER: Mutex<Vec<(usize, usize)>> = Mutex::new(Vec::new());

#[expect(clippy::indexing_slicing, reason = "the index is reduced to the table's size")]
fn entry(frame: usize) -> &'static Running {
    &RUNNING[(frame >> RUNNING_SHIFT) % RUNNING_ENTRIES]
}

fn entry_of(frame: Frame) -> Option<&'static Running> {
    let entry = entry(frame.address());
    let is_ours = entry.frame.load(Relaxed) == frame.address()
        && entry.code.load(Relaxed) == frame.code()?.address();
    is_ours.then_some(entry)
}

pub fn callers_of(frame: Frame) -> Option<Node> {
    entry_of(frame).map(|entry| Node(entry.callers.load(Relaxed)))
}

/// The address of the frame in the entry at `address`, if there is such an entry and it has `callers`.
pub fn frame_in(address: usize, callers: Node) -> Option<usize> {
    let offset = address.checked_sub(RUNNING.as_ptr().addr())?;
    let entry = RUNNING.get(offset / size_of::<Running>())?;
    let matches = offset % size_of::<Running>() == 0 && entry.callers.load(Relaxed) == callers.0;
    Some(entry.frame.load(Relaxed)).filter(|&frame| matches && frame != 0)
}

/// Sends the next call from `thrower` to the slow path, where [`take_throw_mark`] tells of this.
pub fn set_throw_mark(thrower: Frame) {
    if let Some(entry) = entry_of(thrower) {
        entry.identity.store(HAS_THROWN, Relaxed);
    }
}

/// Removes the mark of [`set_throw_mark`], and says whether `frame` had it.
pub fn take_throw_mark(frame: Frame, tag: Tag) -> bool {
    let marked = entry_of(frame).filter(|entry| entry.identity.load(Relaxed) == HAS_THROWN);
    let identity = || frame.code().and_then(|code| code.identity(tag)).unwrap_or(NO_IDENTITY);
    marked.inspect(|entry| entry.identity.store(identity(), Relaxed)).is_some()
}

/// Records a frame that is about to go through its trampoline, and returns what that must clear.
pub fn enter(frame: Frame, identity: Option<u64>, callers: Node) -> &'static Running {
    let entry = entry(frame.address());
    entry.frame.store(frame.address(), Relaxed);
    entry.code.store(frame.code().map_or(0, |code| code.address()), Relaxed);
    entry.callers.store(callers.0, Relaxed);
    entry.identity.store(identity.unwrap_or(NO_IDENTITY), Relaxed);
    entry
}

/// As [`enter`], for a frame that is about to go through the trampoline of a marker.
pub fn enter_below_marker(frame: Frame, callers: Node) -> &'static Running {
    enter(frame, Some(BELOW_MARKER), callers)
}

pub fn is_below_marker(frame: Frame) -> bool {
    entry_of(frame).is_some_and(|entry| entry.identity.load(Relaxed) == BELOW_MARKER)
}

/// Clears the entry for the frame that was at `address`.
pub fn leave(address: usize) {
    entry(address).frame.store(0, Relaxed);
}

fn key(frame: Frame) -> Option<(usize, usize)> {
    Some((frame.address(), frame.code()?.address()))
}

/// Records a frame that has no entry, if it is one of the earlier ones.
pub fn adopt(frame: Frame, identity: Option<u64>, callers: Node) {
    let earlier = key(frame).zip(EARLIER.try_lock());
    if earlier.is_some_and(|(key, earlier)| earlier.binary_search(&key).is_ok()) {
        enter(frame, identity, callers);
    }
}

/// For when frames have started while the hook was out.
pub fn forget_adopted() {
    if let Some(mut earlier) = EARLIER.try_lock() {
        earlier.drain(..).for_each(|(frame, _)| leave(frame));
    }
}

/// Call this before the gate opens for deep mode.
pub fn start(py: Python) {
    // Reading first leaves unused pages unallocated.
    let used = RUNNING.iter().filter(|entry| entry.frame.load(Relaxed) != 0);
    used.for_each(|entry| entry.frame.store(0, Relaxed));
    if let Some(mut earlier) = EARLIER.try_lock() {
        earlier.clear();
        for frame in py.running_frames().filter(|frame| !frame.may_start_unhooked()) {
            if earlier.try_reserve(1).is_ok() {
                earlier.extend(key(frame));
            }
        }
        earlier.sort_unstable();
    }
}
