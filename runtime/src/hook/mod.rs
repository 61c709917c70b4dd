//! The hook's slow path: a function's first call, the first call after a change of thread or a fork,
//! and any call when the stack runs low. It leaves `errno` and a pending exception as it found them.

mod chain;
mod gate;
mod stack;

use std::ffi::c_void;

use parking_lot::Mutex;

pub use self::gate::{GATE, Gate};
use crate::cpython::{Code, Evaluator, Frame, Python};
use crate::memory::Address;
use crate::problem::{self, Problem};
use crate::registry::{self, Tag};

/// Why we switched ourselves off, if we did.
static GAVE_UP: Mutex<Option<String>> = Mutex::new(None);

/// Where the hook jumps, with the evaluator's arguments in place, and what a trampoline there calls.
#[repr(C)]
pub struct Dispatch {
    target: usize,
    evaluator: usize,
}

impl Dispatch {
    fn to(target: usize) -> Self {
        Self { target, evaluator: chain::next() }
    }
}

/// # Safety
/// Only the hook calls this, with the GIL held and the frame that it was given.
pub unsafe extern "C" fn resolve(frame: *const c_void) -> Dispatch {
    // SAFETY: by the caller's promise. `errno` is this thread's own.
    let chosen = unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        let chosen = Python::loaded().and_then(|py| choose(py, Frame::borrow(py, frame)));
        *errno = before;
        chosen
    };
    chosen.unwrap_or_else(|| Dispatch::to(chain::next()))
}

/// `None` to go straight to the evaluator.
fn choose(py: Python, frame: Frame) -> Option<Dispatch> {
    notice_fork(py);
    let tag = chain::reached(py)?;
    let allowance = stack::allowance();
    GATE.open(&allowance, tag, chain::next());
    if !allowance.contains(&stack::pointer()) {
        return chain::without_stack(py).map(Dispatch::to);
    }
    let code = frame.code()?;
    let mut dispatch = Dispatch::to(trampoline_for(py, code)?.0);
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
        let result = std::mem::transmute::<usize, Evaluator>(chain::next())(thread, frame, throw);
        if let Some(py) = Python::loaded().filter(|_| chain::tag().is_some()) {
            Frame::borrow(py, frame as *const c_void).hook_new_subscript();
        }
        result
    }
}

/// Finds or makes the trampoline for `code`; `None` if we are off, or have just given up.
pub fn trampoline_for(py: Python, code: Code) -> Option<Address> {
    if let Some(address) = code.trampoline(chain::tag()?) {
        return Some(address);
    }
    // Python code may run here, and change anything.
    let name = code.name()?;
    notice_fork(py);
    let tag = chain::tag()?;
    let address =
        or_give_up(py, registry::lock().and_then(|mut registry| registry.trampoline_for(&name)))?;
    // Such a class body must come by the slow path each time.
    if !code.may_define_subscript() {
        code.remember(tag, address);
    }
    Some(address)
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
    let value = result.map_err(|problem| {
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

pub fn switch_on(py: Python, tag: Tag) -> Result<(), Problem> {
    set_reason(None);
    chain::switch_on(py, tag)?;
    py.find_subscripts();
    Ok(())
}

pub fn switch_off(py: Python) {
    set_reason(None);
    chain::switch_off(py);
}

/// Why calls get no names; `None` if they do.
pub fn why_off(py: Python) -> Option<String> {
    if chain::tag().is_none() {
        Some(GAVE_UP.try_lock().and_then(|reason| reason.clone()).unwrap_or("not activated".into()))
    } else if !chain::is_reachable(py) {
        Some(
            "another tool has replaced the frame evaluation hook; call perftramp.activate() again"
                .into(),
        )
    } else {
        None
    }
}
