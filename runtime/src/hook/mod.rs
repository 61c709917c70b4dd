//! The hook's slow path: a function's first call, the first call after a change of thread or a fork,
//! and any call when the stack runs low. It leaves `errno` and a pending exception as it found them.

mod awaiters;
mod callers;
mod chain;
mod flat;
pub mod gate;
mod per_thread;
pub mod running;
pub mod sites;
mod stack;
mod unnamed;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use parking_lot::Mutex;

use self::awaiters::CallerStack;
pub use self::chain::{Trial, is_reachable};
use self::gate::GATE;
use self::running::Running;
use self::stack::{OnExtraStack, Placement};
use crate::allocator;
use crate::arch::wrapped_evaluator;
use crate::cpython::{Code, Evaluator, Frame, Python};
use crate::memory::{Address, Node};
use crate::problem::{self, Problem};
use crate::registry::{self, Tag};
use protocol::names::Name;

/// Why we switched ourselves off, if we did.
static GAVE_UP: Mutex<Option<String>> = Mutex::new(None);

/// Where the hook jumps, with the evaluator's arguments in place, and what a trampoline there needs.
#[repr(C)]
pub struct Dispatch {
    pub target: usize,
    pub evaluator: usize,
    /// These two are for deep mode.
    pub callers: Node,
    pub running: Option<&'static Running>,
}

impl Dispatch {
    fn to(py: Python, target: usize) -> Self {
        Self { target, evaluator: chain::next(py), callers: Node::NO_CALLERS, running: None }
    }
}

/// What the interpreter has asked the hook to run.
#[derive(Clone, Copy)]
struct Call {
    frame: Frame,
    is_thrown_into: bool,
    stack: CallerStack,
}

/// # Safety
/// Only the hook calls this, with the GIL held, the frame and the flag that it was given, and the
/// address on the stack from which its caller's registers lie.
pub unsafe extern "C" fn resolve(
    frame: *const c_void,
    throw_flag: c_int,
    out: &mut MaybeUninit<Dispatch>,
    registers: *const c_void,
) {
    // SAFETY: by the caller's promise. `errno` is this thread's own.
    let chosen = unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        // Only an interpreter that has been loaded gets our hook.
        let py = Python::loaded().unwrap_unchecked();
        let chosen = choose(py, Frame::borrow(py, frame), throw_flag != 0, registers);
        *errno = before;
        chosen.unwrap_or_else(|| Dispatch::to(py, chain::next(py)))
    };
    out.write(chosen);
}

/// `None` to go straight to the evaluator.
fn choose(
    py: Python,
    frame: Frame,
    is_thrown_into: bool,
    registers: *const c_void,
) -> Option<Dispatch> {
    notice_fork(py);
    let tag = chain::reached(py)?;
    let allowance = match stack::place_call() {
        Placement::Named(addresses) => addresses,
        Placement::OnExtraStack => {
            return Some(Dispatch::to(py, wrapped_evaluator::<OnExtraStack> as Evaluator as usize));
        }
        Placement::Unnamed(cause) => return unnamed::dispatch(py, tag, frame, cause),
    };
    let fast_tag = flat::fast_tag(py, tag);
    GATE.open(&allowance, fast_tag, chain::next(py));
    let code = frame.code()?;
    let address =
        if fast_tag == tag { trampoline_for(py, code) } else { flat::code_for(py, tag, frame) }?;
    // Naming may have changed the mode, and the trampoline is for the new one.
    let tag = chain::tag()?;
    let mut dispatch = Dispatch::to(py, address.0);
    if tag.is_deep() {
        // SAFETY: the hook's registers lie above the stack pointer, which is within the allowance.
        let stack = unsafe { CallerStack::new(registers, allowance.end) };
        dispatch.callers = callers::of(py, tag, Call { frame, is_thrown_into, stack })?;
        dispatch.running = Some(running::enter(frame, code.identity(tag), dispatch.callers));
    }
    if code.may_define_subscript() {
        dispatch.evaluator = run_class_body as Evaluator as usize;
    }
    Some(dispatch)
}

/// Only for versions whose evaluator takes the thread state first.
unsafe extern "C" fn run_class_body(thread: usize, frame: usize, throw: usize) -> usize {
    // SAFETY: the arguments are the interpreter's own, and an evaluator is called with the GIL held and
    // returns with it.
    unsafe {
        let Some(py) = Python::loaded() else { return 0 };
        let result = std::mem::transmute::<usize, Evaluator>(chain::next(py))(thread, frame, throw);
        if chain::tag().is_some() {
            Frame::borrow(py, frame as *const c_void).hook_new_subscript();
        }
        result
    }
}

/// Finds or makes the trampoline for `code`, under the settings in force when this returns. `None` if
/// we are off, or have just given up.
pub fn trampoline_for(py: Python, code: Code) -> Option<Address> {
    if let Some(address) = code.trampoline(chain::tag()?) {
        return Some(address);
    }
    let name = code.name()?;
    notice_fork(py);
    let (tag, line) = (chain::tag()?, name.line);
    let Some(address) = named(py, tag, if tag.has_lines() { name.at_line(line) } else { name })
    else {
        // We have given up, or have dropped to mixed mode, which happens only once.
        return trampoline_for(py, code);
    };
    // Such a class body must come by the slow path each time.
    if !code.may_define_subscript() {
        code.remember(tag, address);
    }
    Some(address)
}

/// The trampoline for `name`. `None` if `tag` is not, or is now no longer, in force.
fn named(py: Python, tag: Tag, name: Name) -> Option<Address> {
    if chain::tag() != Some(tag) {
        return None;
    }
    let found = registry::lock().and_then(|mut registry| match registry.trampoline_for(&name) {
        Err(problem) if tag.is_deep() => {
            registry.drop_to_mixed(problem).map(chain::set_tag).map(|()| None)
        }
        found => found.map(Some),
    });
    or_give_up(py, found)?
}

/// Call this before anything that uses the registry.
pub fn notice_fork(py: Python) {
    if GATE.take_fork() {
        or_give_up(
            py,
            registry::lock().and_then(|mut registry| registry.after_fork(chain::tag().is_some())),
        );
    }
}

/// The one way in which we give up: the interpreter gets its evaluator back, and the user one line.
pub fn or_give_up<T>(py: Python, result: Result<T, Problem>) -> Option<T> {
    let ran_out = allocator::ran_out() && chain::tag().is_some();
    let value = if ran_out { Err(Problem::out_of_memory()) } else { result }.map_err(|problem| {
        chain::switch_off(py);
        set_reason(Some(problem.to_string()));
        problem.so("Running on without Python names.").note();
    });
    problem::announce();
    value.ok()
}

fn set_reason(reason: Option<String>) {
    if let Some(mut stored) = GAVE_UP.try_lock() {
        *stored = reason;
    }
}

pub fn switch_on(py: Python, tag: Tag, was_reachable: bool) -> Result<(), Problem> {
    set_reason(None);
    chain::switch_on(py, tag, was_reachable)?;
    if tag.is_deep() {
        running::start(py);
        sites::forget_all();
    }
    flat::note_if_displaced(py, tag);
    py.find_subscripts();
    Ok(())
}

pub fn switch_off(py: Python) {
    set_reason(None);
    chain::switch_off(py);
}

/// Why calls get no names; `None` if they do.
pub fn why_off(py: Python, trial: Trial) -> Option<String> {
    if chain::tag().is_none() {
        Some(GAVE_UP.try_lock().and_then(|reason| reason.clone()).unwrap_or("not activated".into()))
    } else if !is_reachable(py, trial) {
        Some(
            "another tool has replaced the frame evaluation hook; call perftramp.activate() again"
                .into(),
        )
    } else {
        None
    }
}
