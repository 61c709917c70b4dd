//! Calls that there is no stack to name. They run below a marker, so that a profile does not charge
//! their time to the last function that has a name. The command knows each marker, and warns of it.

use std::ffi::c_void;
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::{Dispatch, callers, chain, named, running};
use crate::arch::{Callee, Wrapper, wrapped_evaluator};
use crate::cpython::{Evaluator, Frame, Python};
use crate::limits::check_file_size;
use crate::memory::Node;
use crate::problem::{Kind, Problem, Topic};
use crate::registry::Tag;
use protocol::names::{Marker, Name};

/// While the hook stays in, one of so many nested calls has a marker. That is often enough for perf's
/// usual copy of the stack to hold one, and takes about 1% of the stack.
const CALLS_PER_MARKER: usize = 12;

#[derive(Clone, Copy)]
pub enum Cause {
    /// The extra stack is used up, or the thread's own is too large to have one.
    TooDeep,
    /// A library is loaded that cannot run on an extra stack.
    Library,
    NoMemory,
    /// Native code has switched to a stack of its own.
    ForeignStack,
}

impl Cause {
    fn marker(self) -> Marker {
        match self {
            Self::TooDeep => Marker::PastExtraStack,
            Self::Library => Marker::NoExtraStack,
            Self::NoMemory => Marker::NoMemoryForStack,
            Self::ForeignStack => Marker::ForeignStack,
        }
    }

    fn note_once(self) {
        static NOTED: [AtomicBool; 4] = [const { AtomicBool::new(false) }; 4];
        if NOTED.get(self as usize).is_some_and(|noted| noted.swap(true, Relaxed)) {
            return;
        }
        let text = match self {
            Self::TooDeep | Self::Library => {
                "some calls were too deep to be named; raise threading.stack_size() or ulimit -s"
            }
            Self::NoMemory => {
                "some deep calls were not named, because there was no memory for an extra stack; \
                 raise the process's memory limit"
            }
            Self::ForeignStack => "some calls were not named, because native code switched stacks",
        };
        Problem::new(Kind::System, text).about(Topic::Unannounced).note();
    }
}

/// `None` to go straight to the evaluator.
pub fn dispatch(py: Python, tag: Tag, frame: Frame, cause: Cause) -> Option<Dispatch> {
    cause.note_once();
    if chain::without_stack(py).is_none() && has_marker_nearby(frame) {
        return None;
    }
    let marked = below_marker(py, tag, frame, cause);
    // If naming has failed, the hook may have gone.
    let without_hook = chain::without_stack(py).inspect(|_| tell_perf_that_the_hook_was_removed());
    let Some(mut dispatch) = marked else {
        return without_hook.map(|target| Dispatch::to(py, target));
    };
    if let Some(evaluator) = without_hook {
        dispatch.evaluator = evaluator;
    } else if dispatch.running.is_none() {
        running::enter_below_marker(frame, Node::NO_CALLERS);
        dispatch.evaluator = wrapped_evaluator::<LeaveAfterwards> as Evaluator as usize;
    }
    Some(dispatch)
}

fn has_marker_nearby(frame: Frame) -> bool {
    let callers = std::iter::successors(frame.starter(), |caller| caller.back());
    callers.take(CALLS_PER_MARKER - 1).any(running::is_below_marker)
}

fn below_marker(py: Python, tag: Tag, frame: Frame, cause: Cause) -> Option<Dispatch> {
    let mut dispatch = Dispatch::to(py, named(py, tag, Name::of_marker(cause.marker())?)?.0);
    if tag.is_deep() {
        dispatch.callers = callers::of_call_from(py, tag, frame.starter())?;
        dispatch.running = Some(running::enter_below_marker(frame, dispatch.callers));
    }
    Some(dispatch)
}

/// Takes the frame out of the running ones when it ends, as only deep mode's trampolines do.
struct LeaveAfterwards;

impl Wrapper for LeaveAfterwards {
    fn before(py: Python) -> Callee {
        Callee { evaluator: chain::next(py), stack_top: 0 }
    }

    fn after(_: Python, frame: usize) {
        running::leave(frame);
    }
}

/// While the hook is out, other threads' calls pass no code of ours, so no marker can show them. perf
/// records each mapping with its file's name, however, and the command looks for this one.
fn tell_perf_that_the_hook_was_removed() {
    const BYTES: usize = 4096;
    static TOLD: AtomicBool = AtomicBool::new(false);
    if TOLD.swap(true, Relaxed) || check_file_size(BYTES as u64).is_err() {
        return;
    }
    let name = c"perftramp-hook-removed";
    // SAFETY: the name is a C string, and on success the descriptor is ours. Without MAP_FIXED the
    // mapping replaces nothing. It is never used.
    unsafe {
        let descriptor = libc::syscall(libc::SYS_memfd_create, name.as_ptr(), libc::MFD_CLOEXEC);
        let Ok(descriptor @ 0..) = descriptor.try_into() else { return };
        let file = File::from_raw_fd(descriptor);
        let map = |protection| {
            let anywhere = std::ptr::null_mut::<c_void>();
            libc::mmap(anywhere, BYTES, protection, libc::MAP_PRIVATE, file.as_raw_fd(), 0)
        };
        // perf sees a mapping that is not executable only with `--call-graph dwarf`.
        if file.set_len(BYTES as u64).is_ok()
            && map(libc::PROT_READ | libc::PROT_EXEC) == libc::MAP_FAILED
        {
            map(libc::PROT_READ);
        }
    }
}
