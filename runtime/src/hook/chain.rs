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
/// Each time that we install the hook in front of a tool that had replaced it, we get one more place in
/// the chain. Each place has its own entry point, so that we can tell which one a tool has restored.
const MOST_PLACES: usize = 7;
/// For each place, the evaluator that we found there, and put back when we leave.
static FOUND: [AtomicUsize; MOST_PLACES] = [const { AtomicUsize::new(0) }; MOST_PLACES];
/// The number of places to which some tool may hold a pointer.
static PLACES: AtomicUsize = AtomicUsize::new(0);
/// Whether we have taken the hook out for the length of one call; see [`without_stack`].
static ASIDE: AtomicBool = AtomicBool::new(false);
/// Set by [`is_reachable`], and cleared when the hook is reached.
static PROBING: AtomicBool = AtomicBool::new(false);

pub fn tag() -> Option<Tag> {
    Some(TAG.load(Relaxed)).filter(|&tag| tag != 0).map(Tag)
}

/// The evaluator that frames go on to.
pub fn next(py: Python) -> usize {
    match found(last_place()).map(|found| found as usize) {
        Some(found) if found != py.default_evaluator() as usize => {
            through_other_tool as Evaluator as usize
        }
        _ => py.default_evaluator() as usize,
    }
}

fn last_place() -> usize {
    PLACES.load(Relaxed).saturating_sub(1)
}

fn found(place: usize) -> Option<Evaluator> {
    // SAFETY: only `switch_on` stores to these statics, and it stores evaluators.
    unsafe { std::mem::transmute::<usize, Option<Evaluator>>(FOUND.get(place)?.load(Relaxed)) }
}

/// The entry point of each place. All but the first only call the first.
fn entry_points(py: Python) -> impl Iterator<Item = Evaluator> {
    unsafe extern "C" fn later<const PLACE: usize>(a: usize, b: usize, c: usize) -> usize {
        // This keeps the compiler from giving all places one address.
        std::hint::black_box(PLACE);
        // SAFETY: the interpreter calls an evaluator with the GIL held, and the arguments are its own.
        unsafe {
            Python::loaded().and_then(|py| arch::entry(py.layout())).map_or(0, |it| it(a, b, c))
        }
    }
    let later: [Evaluator; MOST_PLACES - 1] =
        [later::<1>, later::<2>, later::<3>, later::<4>, later::<5>, later::<6>];
    arch::entry(py.layout()).into_iter().chain(later)
}

fn hook_is(py: Python, evaluator: Option<Evaluator>) -> bool {
    evaluator.is_some() && py.hook().map(|it| it as usize) == evaluator.map(|it| it as usize)
}

pub fn is_first(py: Python) -> bool {
    let hook = py.hook().map(|hook| hook as usize);
    let place = entry_points(py).position(|entry| Some(entry as usize) == hook);
    // If this is an earlier place, the tools in front of it have gone.
    place.inspect(|place| PLACES.store(place + 1, Relaxed)).is_some()
}

/// How to tell whether another tool's hook, which comes before ours, passes frames on to us.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Trial {
    /// Evaluate an empty frame. Any Python code can run meanwhile, so the program must have called us.
    RunEmptyFrame,
    /// Assume that it does.
    Skip,
}

/// Whether frames come through our hook.
pub fn is_reachable(py: Python, trial: Trial) -> bool {
    if hook_is(py, Some(py.default_evaluator())) {
        return ASIDE.load(Relaxed);
    } else if is_first(py) || PLACES.load(Relaxed) == 0 {
        return is_first(py);
    } else if trial == Trial::Skip {
        return true;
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

/// `was_reachable` is what [`is_reachable`] said before the registry changed its mode. This runs no Python
/// code, since a frame must not meet a hook and a registry that are in different modes.
pub fn switch_on(py: Python, tag: Tag, was_reachable: bool) -> Result<(), Problem> {
    let missing = || Problem::unsupported("this interpreter has no frame evaluation hook");
    ASIDE.store(false, Relaxed);
    if !(is_first(py) || (was_reachable && is_reachable(py, Trial::Skip))) {
        let found = py.hook().ok_or_else(missing)? as usize;
        let is_alone = found == py.default_evaluator() as usize;
        let place = if is_alone { 0 } else { PLACES.load(Relaxed).min(MOST_PLACES - 1) };
        let (ours, stored) = entry_points(py).zip(&FOUND).nth(place).ok_or_else(missing)?;
        stored.store(found, Relaxed);
        PLACES.store(place + 1, Relaxed);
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
    if is_first(py)
        && let Some(found) = found(last_place())
    {
        py.set_hook(found);
        // A tool that replaced us still points to our place behind it.
        PLACES.store(last_place(), Relaxed);
    }
}

/// Passes a frame to the other tool that we found. That tool may pass it to the hook that it found, which
/// can be ours: if it had replaced us, or was installed again later. Such a frame must not go round for
/// ever, so it goes next to what we had found earlier, and then to the interpreter's own evaluator.
unsafe extern "C" fn through_other_tool(first: usize, second: usize, third: usize) -> usize {
    /// The frame that this thread has passed on last. Its low bits count the rounds that it has made.
    static PASSED_ON: PerThread = PerThread::new(None);
    const ROUNDS: usize = 0b111;
    // SAFETY: the interpreter calls an evaluator with the GIL held.
    let Some(py) = (unsafe { Python::loaded() }) else { return 0 };
    let frame = if py.layout().hook_takes_thread { second } else { first };
    let outer = PASSED_ON.get();
    let round = if outer & !ROUNDS == frame { (outer & ROUNDS) + 1 } else { 0 };
    // This also notices a tool that has gone.
    is_first(py);
    let tool = match last_place().checked_sub(round) {
        Some(place) => found(place),
        // After a greenlet has ended, a new frame can be mistaken for one that had its address. So a tool
        // that is not known to lead back to us is given up only after several rounds.
        None if last_place() == 0 && round < ROUNDS => found(0),
        None => None,
    };
    let evaluator = tool.filter(|_| PASSED_ON.set(frame | round)).unwrap_or(py.default_evaluator());
    // SAFETY: the arguments are the interpreter's own.
    let result = unsafe { evaluator(first, second, third) };
    PASSED_ON.set(outer);
    result
}

/// What to run a frame with when there is no stack left to name it on; `None` for the plain evaluator.
///
/// 3.11 runs Python calls without any C stack, but only while no hook is set. So we take ours out until
/// this frame returns. The hook is shared, and other threads' new calls go unnamed meanwhile.
pub fn without_stack(py: Python) -> Option<usize> {
    let alone = is_first(py) && next(py) == py.default_evaluator() as usize;
    (py.layout().inlining.is_some() && alone)
        .then_some(arch::wrapped_evaluator::<WithoutHook> as Evaluator as usize)
}

struct WithoutHook;

impl arch::Wrapper for WithoutHook {
    fn before(py: Python) -> arch::Callee {
        ASIDE.store(true, Relaxed);
        py.set_hook(py.default_evaluator());
        py.hook_subscripts(false);
        arch::Callee { evaluator: py.default_evaluator() as usize, stack_top: 0 }
    }

    fn after(py: Python, _frame: usize) {
        come_back(py);
    }
}

fn come_back(py: Python) {
    if ASIDE.swap(false, Relaxed)
        && hook_is(py, Some(py.default_evaluator()))
        && let Some(ours) = entry_points(py).nth(last_place())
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
