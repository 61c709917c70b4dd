//! The table of running frames, which gives a caller's own callers in one lookup.
//!
//! Its key is the frame's address, so it follows the interpreter's chain of frames across threads,
//! generators and greenlets. The hook writes an entry when a frame starts or resumes, and the trampoline
//! clears it when the frame returns or yields. Frames may evict each other, and the slow path then looks
//! further up. An entry must not outlive its frame: a later frame at that address may start without the
//! hook, and would inherit the wrong callers.
//!
//! Frames that run under a marker's trampoline have an entry in every mode.

use std::sync::atomic::Ordering::Relaxed;

use super::call_tree::Node;
use crate::arch::fast_path::{RUNNING_FRAMES, RunningFrame, Tag};
use crate::cpython::{Code, Frame};

// No call site has one of these identities, so a call from such a frame takes the slow path.
/// The frame's code has cached no target.
const NO_IDENTITY: u64 = u64::MAX << 32;
/// The frame has thrown into a chain of generators.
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

fn entry_of(frame: Frame) -> Option<&'static RunningFrame> {
    let entry = RunningFrame::for_frame(frame.address());
    let matches = entry.frame.load(Relaxed) == frame.address()
        && entry.code.load(Relaxed) == frame.code()?.address();
    matches.then_some(entry)
}

pub(super) fn callers_of(frame: Frame) -> Option<Node> {
    entry_of(frame).map(|entry| Node(entry.callers.load(Relaxed)))
}

/// The address of the frame in the entry at `address`, if there is such an entry and it has `callers`.
pub(super) fn frame_in_entry(address: usize, callers: Node) -> Option<usize> {
    let offset = address.checked_sub(RUNNING_FRAMES.as_ptr().addr())?;
    let entry = RUNNING_FRAMES.get(offset / size_of::<RunningFrame>())?;
    let matches =
        offset % size_of::<RunningFrame>() == 0 && entry.callers.load(Relaxed) == callers.0;
    Some(entry.frame.load(Relaxed)).filter(|&frame| matches && frame != 0)
}

/// Sends the next call from `thrower` to the slow path, which can then call [`take_has_thrown`].
pub(super) fn set_has_thrown(thrower: Frame) {
    entry_of(thrower).inspect(|entry| entry.identity.store(HAS_THROWN, Relaxed));
}

/// Clears the flag of [`set_has_thrown`], and says whether `frame` had it.
pub(super) fn take_has_thrown(frame: Frame, tag: Tag) -> bool {
    let entry = entry_of(frame).filter(|entry| entry.identity.load(Relaxed) == HAS_THROWN);
    entry.inspect(|entry| entry.identity.store(identity_to_store(frame, tag), Relaxed)).is_some()
}

/// Returns the entry, which the frame's trampoline must clear.
pub(super) fn insert(frame: Frame, tag: Tag, callers: Node) -> &'static RunningFrame {
    store(frame, identity_to_store(frame, tag), callers.0)
}

pub fn insert_with_marker(frame: Frame, callers: usize) -> &'static RunningFrame {
    store(frame, HAS_MARKER, callers)
}

fn store(frame: Frame, identity: u64, callers: usize) -> &'static RunningFrame {
    let entry = RunningFrame::for_frame(frame.address());
    entry.frame.store(frame.address(), Relaxed);
    entry.code.store(frame.code().map_or(0, |code| code.address()), Relaxed);
    entry.callers.store(callers, Relaxed);
    entry.identity.store(identity, Relaxed);
    entry
}

pub fn has_marker(frame: Frame) -> bool {
    entry_of(frame).is_some_and(|entry| entry.identity.load(Relaxed) == HAS_MARKER)
}

pub fn remove(frame_address: usize) {
    RunningFrame::for_frame(frame_address).frame.store(0, Relaxed);
}

pub(super) fn clear() {
    // Writing only to used entries leaves the unused pages unallocated.
    let used = RUNNING_FRAMES.iter().filter(|entry| entry.frame.load(Relaxed) != 0);
    used.for_each(|entry| entry.frame.store(0, Relaxed));
}
