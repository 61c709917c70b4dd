//! The table of running frames, which gives a caller's own callers in one lookup.
//!
//! Its key is the frame's address, so it follows the interpreter's chain of frames across threads,
//! generators and greenlets. The hook writes an entry when a frame starts or resumes, and the trampoline
//! clears it when the frame returns or yields. Two frames may map to one entry, and the later overwrites
//! the earlier. The slow path then walks up the callers to one that has an entry. An entry must not
//! outlive its frame: a later frame at that address may start without the hook, and would inherit
//! the wrong callers.
//!
//! Frames that run under a marker's trampoline have an entry in every mode.
//!
//! In versions where threads run in parallel, each has a table of its own.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};

use super::node_index::Node;
use crate::arch::fast_path::{FAST_PATH, RUNNING_FRAMES, RunningFrame, Table, Tag};
use crate::cpython::{Code, Frame, Python};
use crate::sys::PerThread;

/// The floor of a frame whose callees all use the tree.
pub(super) const NO_ALLOWANCE: usize = usize::MAX;

// An identity is a code object's serial number and its tag. These reserved values match no code object,
// so a call from such a frame takes the slow path.
/// The frame's code has no cached trampoline.
const NO_IDENTITY: u64 = u64::MAX << 32;
/// The frame has called `throw()` on a generator that awaits another. Its next call may be the outer one
/// resuming.
const HAS_THROWN: u64 = (u64::MAX - 1) << 32;
/// The frame runs under a marker's trampoline instead of its own.
const HAS_MARKER: u64 = (u64::MAX - 2) << 32;

/// The number that tells `code` from every other code object. `None` once serial numbers have run out.
pub(super) fn identity(code: Code, tag: Tag) -> Option<u64> {
    code.identity(tag.0).filter(|&identity| identity < HAS_MARKER)
}

fn identity_to_store(frame: Frame, tag: Tag) -> u64 {
    frame.code().and_then(|code| identity(code, tag)).unwrap_or(NO_IDENTITY)
}

/// Gives this thread's table to `work`. `None` if there is no memory for it.
fn with_table<T>(py: Python, work: impl FnOnce(&[RunningFrame]) -> Option<T>) -> Option<T> {
    if !py.may_run_in_parallel() {
        return work(&RUNNING_FRAMES);
    }
    THREADS.with(Thread::default, |thread| {
        if thread.table.get().is_none() {
            _ = thread.table.set(RunningFrame::new_table()?);
        }
        work(thread.table.get()?)
    })?
}

/// The address of this thread's table. A thread has one once it has inserted a frame.
pub(super) fn table_address(py: Python) -> usize {
    with_table(py, |table| Some(table.as_ptr()))
        .unwrap_or(RUNNING_FRAMES.as_ptr())
        .expose_provenance()
}

/// Gives the entry of `frame` to `work`, if it has one.
fn with_entry<T>(frame: Frame, work: impl FnOnce(&RunningFrame) -> T) -> Option<T> {
    with_table(frame.python(), |table| {
        let entry = RunningFrame::for_frame(table, frame.address())?;
        let matches = entry.frame.load(Relaxed) == frame.address()
            && entry.code.load(Relaxed) == frame.code()?.address();
        matches.then(|| work(entry))
    })
}

pub(super) fn callers_of(frame: Frame) -> Option<Node> {
    with_entry(frame, |entry| Node(entry.callers.load(Relaxed)))
}

pub(super) fn floor_of(frame: Frame) -> Option<usize> {
    with_entry(frame, |entry| entry.stack_floor.load(Relaxed))
}

/// Changes the callers that the later calls from `frame` get, if it has an entry.
pub(super) fn replace_callers(frame: Frame, callers: Node) {
    with_entry(frame, |entry| {
        let old_callers = entry.callers.swap(callers.0, Relaxed);
        if old_callers != callers.0 {
            // The frame's trampoline keeps the old node, so perf must not reach it by the stack.
            entry.stack_floor.store(NO_ALLOWANCE, Relaxed);
            entry.replaced_frame.store(frame.address(), Relaxed);
            entry.replaced_callers.store(old_callers, Relaxed);
        }
    });
}

/// The address of the frame in the entry at `address`, if there is such an entry and that frame has started with
/// `callers`.
pub(super) fn frame_in_entry(py: Python, address: usize, callers: Node) -> Option<usize> {
    with_table(py, |table| {
        let offset = address.checked_sub(table.as_ptr().addr())?;
        let entry = table.get(offset / size_of::<RunningFrame>())?;
        let frame = entry.frame.load(Relaxed);
        if offset % size_of::<RunningFrame>() != 0 || frame == 0 {
            return None;
        }

        let has_them = entry.callers.load(Relaxed) == callers.0;
        let had_them = entry.replaced_frame.load(Relaxed) == frame
            && entry.replaced_callers.load(Relaxed) == callers.0;
        if has_them || had_them { Some(frame) } else { None }
    })
}

/// Sends the next call from `thrower` to the slow path, which can then call [`take_has_thrown`].
pub(super) fn set_has_thrown(thrower: Frame) {
    with_entry(thrower, |entry| entry.identity.store(HAS_THROWN, Relaxed));
}

/// Clears the flag of [`set_has_thrown`], and says whether `frame` had it.
pub(super) fn take_has_thrown(frame: Frame, tag: Tag) -> bool {
    let take = |entry: &RunningFrame| {
        let has_thrown = entry.identity.load(Relaxed) == HAS_THROWN;
        if has_thrown {
            entry.identity.store(identity_to_store(frame, tag), Relaxed);
        }
        has_thrown
    };
    with_entry(frame, take).unwrap_or(false)
}

/// Returns the address of the entry, which the frame's trampoline must clear.
pub(super) fn insert(frame: Frame, tag: Tag, callers: Node, floor: usize) -> Option<usize> {
    store(frame, identity_to_store(frame, tag), callers.0, floor)
}

pub fn insert_with_marker(frame: Frame, callers: usize) -> Option<usize> {
    store(frame, HAS_MARKER, callers, NO_ALLOWANCE)
}

fn store(frame: Frame, identity: u64, callers: usize, floor: usize) -> Option<usize> {
    with_table(frame.python(), |table| {
        let entry = RunningFrame::for_frame(table, frame.address())?;
        entry.frame.store(frame.address(), Relaxed);
        entry.code.store(frame.code().map_or(0, |code| code.address()), Relaxed);
        entry.callers.store(callers, Relaxed);
        entry.identity.store(identity, Relaxed);
        entry.stack_floor.store(floor, Relaxed);
        Some(std::ptr::from_ref(entry).expose_provenance())
    })
}

pub fn has_marker(frame: Frame) -> bool {
    with_entry(frame, |entry| entry.identity.load(Relaxed)) == Some(HAS_MARKER)
}

pub fn remove(py: Python, frame_address: usize) {
    with_table(py, |table| RunningFrame::for_frame(table, frame_address).map(clear));
}

fn clear(entry: &RunningFrame) {
    entry.frame.store(0, Relaxed);
}

static THREADS: PerThread<Thread> = PerThread::new();
/// How often deep mode has been activated, and how often the hook has been resumed. Only a thread itself can
/// safely read its frames and change its table, so each compares these with the numbers that it has last seen.
static ACTIVATIONS: AtomicU32 = AtomicU32::new(0);
static RESUMPTIONS: AtomicU32 = AtomicU32::new(0);
/// Whether any thread may have frames in `started_before_hook`.
static HAS_FRAMES_FROM_BEFORE_HOOK: AtomicBool = AtomicBool::new(false);

#[derive(Default)]
struct Thread {
    table: OnceCell<Table<RunningFrame>>,
    activations: Cell<u32>,
    resumptions: Cell<u32>,
    /// The frames that were running at activation, each as its address and its code's, sorted. They have
    /// no trampoline to clear an entry. They still get one, because a program's main loop is often one of
    /// them. That entry is wrong only if the same code later runs at the same address without our hook,
    /// which happens only if a later tool's hook does not pass all frames on to ours.
    started_before_hook: RefCell<Vec<(usize, usize)>>,
}

/// Empties the tables. The caller holds the registry's lock, as that of [`update_this_thread`] does.
pub(super) fn on_activation() {
    // Writing only to used entries leaves the unused pages unallocated.
    for entry in &RUNNING_FRAMES {
        if entry.frame.load(Relaxed) != 0 {
            clear(entry);
        }
    }
    ACTIVATIONS.fetch_add(1, Relaxed);
    FAST_PATH.disable_every_thread();
}

/// Called when the hook is reinstalled after a very deep call. Frames have started without it meanwhile,
/// so the entries of `started_before_hook` may be stale and must be removed.
pub(super) fn on_resumption() {
    if HAS_FRAMES_FROM_BEFORE_HOOK.swap(false, Relaxed) {
        RESUMPTIONS.fetch_add(1, Relaxed);
        FAST_PATH.disable_every_thread();
    }
}

/// Updates this thread's table for any [`on_activation`] or [`on_resumption`] that it has not yet seen.
/// `frame` is the one that the hook has been given. Returns false if the thread's state is not available.
pub(super) fn update_this_thread(frame: Frame) -> bool {
    let updated = THREADS.with(Thread::default, |thread| {
        let is_new = |seen: &Cell<u32>, count: &AtomicU32| {
            let now = count.load(Relaxed);
            seen.replace(now) != now
        };
        if is_new(&thread.resumptions, &RESUMPTIONS) {
            thread.remove_frames_from_before_hook();
        }
        if is_new(&thread.activations, &ACTIVATIONS) {
            if let Some(table) = thread.table.get() {
                table.clear();
            }
            let mut frames = Vec::new();
            for caller in frame.callers_before_start() {
                if !caller.may_start_without_hook() && frames.try_reserve(1).is_ok() {
                    frames.extend(caller.code().map(|code| (caller.address(), code.address())));
                }
            }
            frames.sort_unstable();
            HAS_FRAMES_FROM_BEFORE_HOOK.fetch_or(!frames.is_empty(), Relaxed);
            thread.started_before_hook.replace(frames);
        }
    });
    updated.is_some()
}

pub(super) fn has_started_before_hook(frame: Frame) -> bool {
    let key = (frame.address(), frame.code().map_or(0, |code| code.address()));
    let search = |thread: &Thread| thread.started_before_hook.borrow().binary_search(&key).is_ok();
    THREADS.with(Thread::default, search) == Some(true)
}

impl Thread {
    fn remove_frames_from_before_hook(&self) {
        let table = self.table.get().map_or(&RUNNING_FRAMES[..], |table| table);
        for (frame, _) in self.started_before_hook.take() {
            if let Some(entry) = RunningFrame::for_frame(table, frame) {
                clear(entry);
            }
        }
    }
}

impl Drop for Thread {
    fn drop(&mut self) {
        // The fast path must no longer use this thread's table.
        FAST_PATH.disable_this_thread();
        self.remove_frames_from_before_hook();
    }
}
