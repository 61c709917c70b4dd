//! How much of a thread's stack we may spend.
//!
//! A trampoline adds 16 bytes to each Python call, and on 3.11 any hook makes each call use some 400
//! bytes of C stack that it would not have used at all. A program that fits its stack without us must
//! fit with us, so we name calls only within the first eighth of it.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::GATE;
use super::per_thread::PerThread;
use crate::limits::{MainStack, main_stack};
use crate::problem::{Kind, Problem, Topic};

const SHARE: usize = 8;
/// With no stack limit, the size that libc reports is only the gap to the next mapping.
const MOST_BYTES: usize = 64 << 20;

static LOW: PerThread = PerThread::new(None);
static HIGH: PerThread = PerThread::new(Some(at_thread_exit));

/// About where this thread's stack pointer is.
#[inline(always)]
pub fn pointer() -> usize {
    let local = 0u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

/// The stack addresses at which this thread's calls get trampolines.
pub fn allowance() -> Range<usize> {
    if HIGH.get() == 0 {
        let stack = bounds().unwrap_or_else(guess_bounds);
        // What the host used before it entered Python does not count against us.
        let start = Some(pointer()).filter(|here| stack.contains(here)).unwrap_or(stack.end);
        // If either cannot be stored, the range stays empty.
        let _ =
            LOW.set(start - ((start - stack.start) / SHARE).min(MOST_BYTES)) && HIGH.set(stack.end);
    }
    LOW.get()..HIGH.get()
}

pub fn note_shortage() {
    static NOTED: AtomicBool = AtomicBool::new(false);
    if !NOTED.swap(true, Relaxed) {
        let text = "calls deeper than an eighth of a thread's stack have gone unnamed; raise \
                    threading.stack_size() or ulimit -s";
        Problem::new(Kind::System, text).about(Topic::Unannounced).note();
    }
}

fn bounds() -> Option<Range<usize>> {
    let (mut low, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read only once initialised, and are then destroyed.
    unsafe {
        let mut attributes = std::mem::zeroed();
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(&attributes, &mut low, &mut size);
        libc::pthread_attr_destroy(&mut attributes);
    }
    Some(low.addr()..low.addr() + size)
}

/// libc cannot find the main thread's stack without `/proc` or a free descriptor.
fn guess_bounds() -> Range<usize> {
    // SAFETY: neither call has preconditions.
    let is_main = unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() };
    let MainStack { top, most_bytes } = main_stack();
    if is_main { top.saturating_sub(most_bytes)..top } else { 0..0 }
}

/// Another thread's smaller stack may later lie where this one's was, and must not pass for it.
extern "C" fn at_thread_exit(_: *mut c_void) {
    GATE.close();
}
