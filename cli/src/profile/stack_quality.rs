//! How far each stack reaches, and so how much of a profile can be trusted.

use super::call_helpers::EVALUATOR;
use super::frame::{Frame, Kind};
use super::marker::MARKERS;

/// Functions that only ever stand at the root of a thread.
const ROOTS: &[&str] = &[
    "_start",
    "_dl_start",
    "__libc_start_main",
    "__libc_start_call_main",
    "main",
    "Py_BytesMain",
    "Py_RunMain",
    "start_thread",
    "t_bootstrap",
    "thread_run",
    "clone",
    "clone3",
    "__clone",
    "__clone3",
];

/// A stripped C library or loader does not name the root of a thread.
const ROOT_BINARIES: &[&str] = &["libc.so", "libc-", "libpthread", "ld-"];

/// Counts of samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StackQuality {
    pub with_python: u64,
    /// The innermost frame is the interpreter's own evaluator.
    pub in_evaluator: u64,
    /// The stack ends in a native frame that is no root.
    cut_in_native: u64,
    /// The stack ends in a Python frame, which is right in deep mode and nowhere else.
    ends_in_python: u64,
    /// One Python frame stands directly on another, as only in deep mode.
    deep: u64,
    /// The stack has that one of [`MARKERS`].
    pub with_marker: [u64; MARKERS.len()],
    pub nameless: u64,
}

impl StackQuality {
    /// Adds `samples` with this stack, which runs from the outermost frame in.
    pub fn add(&mut self, stack: &[&Frame], samples: u64) {
        let count = |holds: bool| if holds { samples } else { 0 };
        let any = |test: &dyn Fn(&Frame) -> bool| count(stack.iter().any(|frame| test(frame)));
        self.with_python += any(&Frame::is_python);
        self.in_evaluator += count(stack.last().is_some_and(|it| it.name.starts_with(EVALUATOR)));
        for (samples, marker) in self.with_marker.iter_mut().zip(&MARKERS) {
            *samples += any(&|frame| frame.is_marker(marker.name));
        }
        self.nameless += any(&Frame::is_nameless_trampoline);
        self.deep += count(stack.windows(2).any(|pair| pair.iter().all(|it| it.is_python())));
        match stack.first().map(|outermost| outermost.kind) {
            Some(Kind::Python) => self.ends_in_python += samples,
            Some(Kind::Native) => {
                self.cut_in_native += count(!has_root(stack) && !is_before_names(stack))
            }
            _ => {}
        }
    }

    /// The samples that lack their outer frames. `saw_tree` says that deep mode was on.
    pub fn cut_short(&self, saw_tree: bool) -> u64 {
        self.cut_in_native + if self.is_deep(saw_tree) { 0 } else { self.ends_in_python }
    }

    pub fn is_deep(&self, saw_tree: bool) -> bool {
        saw_tree || self.deep > 0
    }
}

/// Whether this is Python code that ran before names were on, as at every start-up. No Python function
/// loses by its missing frames.
fn is_before_names(stack: &[&Frame]) -> bool {
    // The outermost frame may only have lost its trampoline.
    let has_evaluator = stack.iter().skip(1).any(|it| it.name == EVALUATOR);
    has_evaluator && !stack.iter().any(|frame| frame.is_python())
}

fn has_root(stack: &[&Frame]) -> bool {
    let mut native = stack.iter().take_while(|frame| !frame.is_python());
    let in_root_binary = |frame: &&Frame| {
        frame.name == super::frame::UNKNOWN
            && ROOT_BINARIES.iter().any(|name| frame.file_name().starts_with(name))
    };
    stack.first().is_some_and(in_root_binary) || native.any(|it| ROOTS.contains(&it.name.as_str()))
}
