//! All that the hook's fast path reads, on one page, and the one way in which we notice a fork.
//!
//! The gate is open for one range of stack addresses, and so for one thread. An all-zero gate is
//! closed, and sends the next call to the slow path. The kernel zeroes the page in a forked child,
//! however the child was made; kernels before 4.14 cannot, so a fork handler does it too. Nothing else
//! happens at the fork, so a child that goes on to `exec` makes no files.

use std::ops::Range;
use std::sync::Once;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use crate::registry::Tag;

#[repr(C, align(4096))]
pub struct Gate {
    pub stack_low: AtomicUsize,
    pub stack_high: AtomicUsize,
    pub evaluator: AtomicUsize,
    /// The current tag is in one of these two, and the other is zero.
    pub mixed_tag: AtomicU32,
    pub deep_tag: AtomicU32,
    pub position_mask: AtomicU32,
    /// True from first use until a fork.
    same_process: AtomicBool,
}

/// All zeros, so that it lies in anonymous memory, which alone can be wiped.
pub static GATE: Gate = Gate {
    stack_low: AtomicUsize::new(0),
    stack_high: AtomicUsize::new(0),
    evaluator: AtomicUsize::new(0),
    mixed_tag: AtomicU32::new(0),
    deep_tag: AtomicU32::new(0),
    position_mask: AtomicU32::new(0),
    same_process: AtomicBool::new(false),
};

impl Gate {
    pub fn open(&self, stack: &Range<usize>, tag: Tag, evaluator: usize) {
        self.evaluator.store(evaluator, Relaxed);
        self.mixed_tag.store(if tag.is_deep() { 0 } else { tag.0 }, Relaxed);
        self.deep_tag.store(if tag.is_deep() { tag.0 } else { 0 }, Relaxed);
        self.position_mask.store(tag.position_mask(), Relaxed);
        self.stack_low.store(stack.start, Relaxed);
        self.stack_high.store(stack.end, Relaxed);
    }

    /// Safe from any thread, with or without the GIL.
    pub fn close(&self) {
        self.stack_high.store(0, Relaxed);
    }

    /// True once in each process: at first use, and after each fork.
    pub fn take_fork(&'static self) -> bool {
        if self.same_process.load(Relaxed) {
            return false;
        }
        static WATCH: Once = Once::new();
        // SAFETY: the gate is exactly one page, for which all zeros is a valid value. The handler only
        // stores to memory.
        WATCH.call_once(|| unsafe {
            libc::madvise(
                std::ptr::from_ref(self).cast_mut().cast(),
                size_of::<Self>(),
                libc::MADV_WIPEONFORK,
            );
            libc::pthread_atfork(None, None, Some(in_child));
        });
        self.same_process.store(true, Relaxed);
        true
    }
}

extern "C" fn in_child() {
    GATE.close();
    GATE.same_process.store(false, Relaxed);
    super::chain::in_forked_child();
}
