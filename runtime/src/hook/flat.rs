//! Flat mode's slow path: the calls of a function until it is settled where they run; see `crate::flat`.

use super::{chain, or_give_up, trampoline_for};
use crate::cpython::{Frame, Python};
use crate::memory::Address;
use crate::problem::{Kind, Problem, Topic};
use crate::registry::{self, Tag};

/// The tag that the fast path looks for on code. Copies are of the interpreter's own evaluator, so they
/// are not used while another tool's hook comes after ours.
pub fn fast_tag(py: Python, tag: Tag) -> Tag {
    let is_last = || chain::next(py) == py.default_evaluator() as usize;
    if tag.is_flat() && is_last() { tag.settled() } else { tag }
}

pub fn note_if_displaced(py: Python, tag: Tag) {
    if tag.is_flat() && fast_tag(py, tag) == tag {
        let text = "flat mode uses no copies while another tool's frame evaluation hook is set; \
                    record a call graph, or remove that hook and call perftramp.activate() again";
        Problem::new(Kind::Interpreter, text).about(Topic::Unannounced).note();
    }
}

/// The copy or the trampoline for `frame`, as [`trampoline_for`] finds the latter.
pub fn code_for(py: Python, tag: Tag, frame: Frame) -> Option<Address> {
    let code = frame.code()?;
    if let Some(address) = code.trampoline(tag.settled()) {
        return Some(address);
    }
    let is_new = code.trampoline(tag).is_none();
    let trampoline = trampoline_for(py, code)?;
    // Naming may have changed anything. Such a class body needs a trampoline to call its evaluator.
    let now = chain::tag().map(|tag| fast_tag(py, tag));
    if now != Some(tag.settled()) || (is_new && code.may_define_subscript()) {
        return Some(trampoline);
    }
    let settled = registry::lock().and_then(|mut it| it.settle(trampoline, frame, is_new));
    let settled =
        or_give_up(py, settled)?.inspect(|&address| code.remember(tag.settled(), address));
    Some(settled.unwrap_or(trampoline))
}
