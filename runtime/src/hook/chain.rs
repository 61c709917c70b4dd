//! Our place among the interpreter's evaluators.
//!
//! There is one hook, so tools chain: each calls the evaluator that it found. We can leave only while we
//! are first. If a later tool stands before us, we stay, pass frames straight on, and leave when it has
//! put us back. All state here changes under the GIL.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use super::per_thread::PerThread;
use super::{GATE, running};
use crate::arch;
use crate::cpython::{Evaluator, Python};
use crate::problem::Problem;
use crate::registry::Tag;

/// Zero while we are off.
static TAG: AtomicU32 = AtomicU32::new(0);
/// The evaluator that we found, and put back when we leave.
static FOUND: AtomicUsize = AtomicUsize::new(0);
/// If `FOUND` had itself replaced us, what we had found before that; see [`through_replacer`].
static FOUND_EARLIER: AtomicUsize = AtomicUsize::new(0);
/// Whether some tool may hold a pointer to our hook.
static JOINED: AtomicBool = AtomicBool::new(false);
/// Whether we have taken the hook out for the length of one call; see [`without_stack`].
static ASIDE: AtomicBool = AtomicBool::new(false);
/// Set by [`is_reachable`], and cleared when the hook is reached.
static PROBING: AtomicBool = AtomicBool::new(false);

pub fn tag() -> Option<Tag> {
    Some(TAG.load(Relaxed)).filter(|&tag| tag != 0).map(Tag)
}

/// The evaluator that frames go on to.
pub fn next() -> usize {
    match FOUND_EARLIER.load(Relaxed) {
        0 => FOUND.load(Relaxed),
        _ => through_replacer as Evaluator as usize,
    }
}

fn load(evaluator: &AtomicUsize) -> Option<Evaluator> {
    // SAFETY: these statics hold an evaluator or zero.
    unsafe { std::mem::transmute::<usize, Option<Evaluator>>(evaluator.load(Relaxed)) }
}

fn hook_is(py: Python, evaluator: Option<Evaluator>) -> bool {
    evaluator.is_some() && py.hook().map(|it| it as usize) == evaluator.map(|it| it as usize)
}

pub fn is_first(py: Python) -> bool {
    hook_is(py, arch::entry(py.layout()))
}

/// Whether frames come through our hook. Behind another tool, only trying one tells.
pub fn is_reachable(py: Python) -> bool {
    if hook_is(py, Some(py.default_evaluator())) {
        return ASIDE.load(Relaxed);
    } else if is_first(py) || !JOINED.load(Relaxed) {
        return is_first(py);
    }
    PROBING.store(true, Relaxed);
    GATE.close();
    py.run_empty_frame();
    !PROBING.swap(false, Relaxed)
}

/// Called for each frame on the slow path. `None` if it is to be passed straight on.
pub fn reached(py: Python) -> Option<Tag> {
    if PROBING.load(Relaxed) {
        PROBING.store(false, Relaxed);
        return None;
    }
    tag().or_else(|| {
        switch_off(py);
        None
    })
}

pub fn switch_on(py: Python, tag: Tag) -> Result<(), Problem> {
    let missing = || Problem::unsupported("this interpreter has no frame evaluation hook");
    let ours = arch::entry(py.layout()).ok_or_else(missing)?;
    ASIDE.store(false, Relaxed);
    if !is_reachable(py) {
        let found = py.hook().ok_or_else(missing)? as usize;
        let replaced_us = JOINED.swap(true, Relaxed) && found != py.default_evaluator() as usize;
        let earlier = FOUND.swap(found, Relaxed);
        if !replaced_us || earlier != found {
            FOUND_EARLIER.store(if replaced_us { earlier } else { 0 }, Relaxed);
        }
        py.set_hook(ours);
    }
    set_tag(tag);
    Ok(())
}

pub fn set_tag(tag: Tag) {
    TAG.store(tag.0, Relaxed);
    GATE.close();
}

pub fn switch_off(py: Python) {
    if TAG.swap(0, Relaxed) != 0 {
        py.hook_subscripts(false);
    }
    GATE.close();
    ASIDE.store(false, Relaxed);
    if let Some(found) = load(&FOUND).filter(|_| is_first(py)) {
        py.set_hook(found);
        // A tool that replaced us still points to our place behind it.
        let earlier = FOUND_EARLIER.swap(0, Relaxed);
        JOINED.store(earlier != 0, Relaxed);
        if earlier != 0 {
            FOUND.store(earlier, Relaxed);
        }
    }
}

/// Calls a tool that replaced us and that we have replaced in turn. It did not pass our trial frame on,
/// but it may pass others to the hook that it found, which is us: those must not go round for ever.
unsafe extern "C" fn through_replacer(first: usize, second: usize, third: usize) -> usize {
    static HANDED_OVER: PerThread = PerThread::new(None);
    // SAFETY: an evaluator is called with the GIL held.
    let takes_thread = unsafe { Python::loaded() }.is_some_and(|py| py.layout().hook_takes_thread);
    let (frame, outer) = (if takes_thread { second } else { first }, HANDED_OVER.get());
    let goes_round = outer == frame || !HANDED_OVER.set(frame);
    let evaluator = load(&FOUND_EARLIER).filter(|_| goes_round).or(load(&FOUND));
    // SAFETY: the arguments are the interpreter's own.
    let result = evaluator.map_or(0, |evaluator| unsafe { evaluator(first, second, third) });
    HANDED_OVER.set(outer);
    result
}

/// What to run a frame with when the stack is low; `None` for the plain evaluator.
///
/// 3.11 runs Python calls without any C stack, but only while no hook is set. So we take ours out until
/// this frame returns. The hook is shared, and other threads' new calls go unnamed meanwhile.
pub fn without_stack(py: Python) -> Option<usize> {
    let alone = is_first(py) && next() == py.default_evaluator() as usize;
    (py.layout().inlining.is_some() && alone).then_some(run_aside as Evaluator as usize)
}

unsafe extern "C" fn run_aside(thread: usize, frame: usize, throw: usize) -> usize {
    // SAFETY: an evaluator is called with the GIL held, and returns with it.
    let Some(py) = (unsafe { Python::loaded() }) else { return 0 };
    ASIDE.store(true, Relaxed);
    py.set_hook(py.default_evaluator());
    py.hook_subscripts(false);
    // SAFETY: the arguments are the interpreter's own.
    let result = unsafe { py.default_evaluator()(thread, frame, throw) };
    come_back(py);
    result
}

fn come_back(py: Python) {
    if ASIDE.swap(false, Relaxed)
        && hook_is(py, Some(py.default_evaluator()))
        && let Some(ours) = arch::entry(py.layout())
    {
        py.set_hook(ours);
        py.hook_subscripts(true);
        running::forget_adopted();
    }
}

/// The thread that took the hook out may not exist in the child. If it does, it will do so again.
pub fn in_forked_child() {
    // SAFETY: a new child has one thread, which is as good as holding the GIL.
    if let Some(py) = unsafe { Python::loaded() } {
        come_back(py);
    }
}
