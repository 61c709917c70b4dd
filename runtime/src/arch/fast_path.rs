//! The data that the hook's machine code reads and writes. It is in statics so that the hook can find it.
//! The hook takes no lock, so all of it changes only with the GIL held, except where noted.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};

/// Identifies the trampolines that are in use. A code object caches its target with a tag, and the fast
/// path uses that target only while the tag is the current one. A tag is odd, so it is never zero, and
/// the hook can send a throw to the slow path by adding the throw flag to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tag(pub u32);

impl Tag {
    pub fn unique() -> Self {
        static NEXT: AtomicU32 = AtomicU32::new(1);
        Self(NEXT.fetch_add(2, Relaxed))
    }
}

/// What the fast path does with code that has the tag.
#[derive(Clone, Copy)]
pub enum FastPath {
    /// It jumps to the code's target.
    Jump(Tag),
    /// It first finds the call tree's node for the callers. `position_mask` has the bits of a frame's
    /// position that tell one call site from another.
    JumpWithCallers { tag: Tag, position_mask: u32 },
}

/// The fast path is enabled for one range of stack addresses, and so for one thread. All zeros disable
/// it. This fills a page, so that the kernel can zero it in a forked child.
#[repr(C, align(4096))]
pub struct FastPathState {
    pub(super) stack_low: AtomicUsize,
    pub(super) stack_high: AtomicUsize,
    pub(super) evaluator: AtomicUsize,
    /// The current tag is in one of these two, and the other is zero.
    pub(super) jump_tag: AtomicU32,
    pub(super) callers_tag: AtomicU32,
    pub(super) position_mask: AtomicU32,
}

// SAFETY: zero is a valid value for each atomic.
pub static FAST_PATH: FastPathState = unsafe { std::mem::zeroed() };

impl FastPathState {
    /// `evaluator` is what the trampolines call.
    pub fn enable(&self, stack: &Range<usize>, kind: FastPath, evaluator: usize) {
        let (jump_tag, callers_tag, position_mask) = match kind {
            FastPath::Jump(tag) => (tag.0, 0, 0),
            FastPath::JumpWithCallers { tag, position_mask } => (0, tag.0, position_mask),
        };
        self.evaluator.store(evaluator, Relaxed);
        self.jump_tag.store(jump_tag, Relaxed);
        self.callers_tag.store(callers_tag, Relaxed);
        self.position_mask.store(position_mask, Relaxed);
        self.stack_low.store(stack.start, Relaxed);
        self.stack_high.store(stack.end, Relaxed);
    }

    /// Sends the next call to the slow path. Any thread may call this, with or without the GIL.
    pub fn disable(&self) {
        self.stack_high.store(0, Relaxed);
    }
}

/// The slow path's answer: where the hook jumps, and the evaluator for a trampoline there to call.
#[repr(C)]
pub struct Dispatch {
    pub target: Target,
    pub evaluator: usize,
}

#[repr(C)]
pub struct Target {
    /// A trampoline, an evaluator copy or an evaluator.
    pub address: usize,
    /// For deep mode's trampoline: the node for the callers, and the entry to clear when the call ends.
    pub callers: usize,
    pub running: Option<&'static RunningFrame>,
}

impl Target {
    pub fn at(address: usize) -> Self {
        Self { address, callers: 0, running: None }
    }
}

pub(super) const RUNNING_FRAME_COUNT: usize = 1 << 14;
/// The low bits of a frame's address that do not select its entry. Frames are larger than this.
pub(super) const RUNNING_FRAME_SHIFT: u32 = 4;

/// An entry in deep mode's table of running frames.
#[repr(C, align(32))]
pub struct RunningFrame {
    /// Zero if the entry is empty. It comes first, where the trampoline clears it.
    pub frame: AtomicUsize,
    pub code: AtomicUsize,
    pub callers: AtomicUsize,
    /// A copy of the identity in the code's `CodeExtra`.
    pub identity: AtomicU64,
}

// SAFETY: zero is a valid value for each atomic.
pub static RUNNING_FRAMES: [RunningFrame; RUNNING_FRAME_COUNT] = unsafe { std::mem::zeroed() };

impl RunningFrame {
    /// The entry that the hook uses for the frame at `address`. Several frames share each entry.
    #[expect(clippy::indexing_slicing, reason = "the index is reduced to the table's size")]
    pub fn for_frame(address: usize) -> &'static Self {
        &RUNNING_FRAMES[(address >> RUNNING_FRAME_SHIFT) % RUNNING_FRAME_COUNT]
    }
}

/// An entry in deep mode's cache of call sites.
#[derive(Clone, Copy, Default)]
#[repr(C, align(32))]
pub struct CallSite {
    /// The calling code's identity, exclusive-or its position. Zero if the entry is empty.
    pub location: u64,
    pub callers: usize,
    pub node: usize,
}

/// Where the hook finds that cache, and the mask that reduces a byte offset to that of an entry.
pub(super) static CALL_SITES_START: AtomicUsize = AtomicUsize::new(0);
pub(super) static CALL_SITES_MASK: AtomicUsize = AtomicUsize::new(0);
/// Odd, with well-mixed bits: 2^64 divided by the golden ratio.
pub(super) static HASH_MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

impl CallSite {
    /// The entry at which the hook starts to search, before it is reduced to the size of the table.
    pub fn first_index(location: u64, callers: usize) -> usize {
        let hash = location.wrapping_add(callers as u64 * 4).wrapping_mul(HASH_MULTIPLIER) >> 32;
        hash as usize / size_of::<Self>()
    }

    /// Has the hook search `table` from now on.
    ///
    /// # Safety
    /// The table is empty, or has a power of two of entries, of which one is unused. The caller
    /// publishes another before the hook can next run after this one is freed.
    pub unsafe fn publish(table: &[Self]) {
        static UNUSED: CallSite = CallSite { location: 0, callers: 0, node: 0 };
        let start = std::ptr::from_ref(table.first().unwrap_or(&UNUSED));
        CALL_SITES_START.store(start.expose_provenance(), Relaxed);
        CALL_SITES_MASK.store(table.len().saturating_sub(1) * size_of::<Self>(), Relaxed);
    }
}
