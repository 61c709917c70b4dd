//! Deep mode's slow path: working out a frame's callers from the interpreter's own chain of frames,
//! where the tables in `running` and `sites` do not have the answer.

use super::awaiters::{self, Thrower};
use super::{Call, chain, named, or_give_up, running, sites, trampoline_for};
use crate::cpython::{Frame, Python};
use crate::memory::Node;
use crate::registry::{self, Tag};
use protocol::names::Name;

/// The callers of the frame that `call` starts. `None` if they cannot be told, or the settings have
/// changed meanwhile.
pub fn of(py: Python, tag: Tag, call: Call) -> Option<Node> {
    let Some(throw) = awaiters::find(py, tag, call) else {
        return of_call_from(py, tag, call.frame.starter());
    };
    let mut node = match throw.thrower {
        Thrower::Known(thrower) => {
            let node = of_call_from(py, tag, thrower)?;
            thrower.into_iter().for_each(running::set_throw_mark);
            node
        }
        Thrower::Unknown => unknown_callers(py, tag)?,
    };
    for awaiter in throw.awaiters.into_iter().rev() {
        node = through(py, tag, awaiter, node)?;
    }
    Some(node)
}

/// A chain of one marker, which stands for callers that the interpreter has hidden.
fn unknown_callers(py: Python, tag: Tag) -> Option<Node> {
    let marker = named(py, tag, Name::of_marker(protocol::names::Marker::UnknownCallers)?)?;
    let added = registry::lock().and_then(|mut registry| registry.node(marker, Node::NO_CALLERS));
    or_give_up(py, added).map(|(node, _)| node)
}

/// The callers of a frame that `caller` starts, by the interpreter's own chain of frames.
pub fn of_call_from(py: Python, tag: Tag, caller: Option<Frame>) -> Option<Node> {
    let (mut unknown, mut node) = (Vec::new(), Node::NO_CALLERS);
    for frame in std::iter::successors(caller, |frame| frame.back()) {
        if let Some(callers) = running::callers_of(frame) {
            node = through(py, tag, frame, callers)?;
            break;
        }
        unknown.try_reserve(1).ok()?;
        unknown.push(frame);
        if frame.hides_its_callers() {
            node = unknown_callers(py, tag)?;
        }
    }
    for frame in unknown.into_iter().rev() {
        let callers = node;
        node = through(py, tag, frame, callers)?;
        // A tool whose hook stands before ours may run any frame without us.
        if chain::is_first(py) {
            running::adopt(frame, frame.code()?.identity(tag), callers);
        }
    }
    Some(node)
}

/// The chain of `frame`, where it now stands, and then `callers`.
fn through(py: Python, tag: Tag, frame: Frame, callers: Node) -> Option<Node> {
    let code = frame.code()?;
    let position = frame.position() & tag.position_mask();
    let place = || code.identity(tag).map(|identity| identity ^ u64::from(position));
    if let Some(node) = place().and_then(|place| sites::find(place, callers)) {
        return Some(node);
    }
    let mut address = trampoline_for(py, code)?;
    if tag.has_lines() {
        address = named(py, tag, code.name()?.at_line(frame.line()?))?;
    }
    if chain::tag() != Some(tag) {
        return None;
    }
    let (node, nodes) =
        or_give_up(py, registry::lock().and_then(|mut registry| registry.node(address, callers)))?;
    if let Some(place) = place() {
        sites::insert(place, callers, node, nodes);
    }
    Some(node)
}
