//! Counting the samples whose stacks are incomplete or lack names. The report's warnings come from these.

use protocol::names::Marker;

use super::frame::{EVALUATOR, Frame, Kind};

/// Functions that only ever appear at the root of a thread's stack.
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

/// A stripped C library or loader has no symbol for the root of a thread's stack.
const ROOT_BINARIES: &[&str] = &["libc.so", "libc-", "libpthread", "ld-"];

/// Each field is the number of samples for which its description holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StackQuality {
    /// The stack has a Python frame.
    pub with_python: u64,
    /// The stack has a frame with a line number.
    pub with_line: u64,
    /// The innermost frame is the interpreter's own evaluator.
    pub in_evaluator: u64,
    /// The outermost frame is native, and is not the root of a thread.
    cut_in_native: u64,
    /// The outermost frame is a Python function. Only in deep mode can such a stack be complete.
    ends_in_python: u64,
    /// Two Python frames are adjacent, which happens only in deep mode.
    with_adjacent_python: u64,
    /// For each of [`Marker::ALL`], the stack contains that marker.
    pub with_marker: [u64; Marker::ALL.len()],
    /// The stack has a trampoline whose name perf could not read.
    pub with_unreadable_name: u64,
}

impl StackQuality {
    /// Adds `samples` with this stack, whose outermost frame is first.
    pub fn add(&mut self, stack: &[&Frame], samples: u64) {
        let count = |holds: bool| if holds { samples } else { 0 };
        let any = |test: &dyn Fn(&Frame) -> bool| count(stack.iter().any(|frame| test(frame)));
        self.with_python += any(&Frame::is_python);
        self.with_line += any(&|frame| frame.line.is_some());
        self.in_evaluator += count(stack.last().is_some_and(|it| it.is_evaluator()));
        for (samples, marker) in self.with_marker.iter_mut().zip(Marker::ALL) {
            *samples += any(&|frame| frame.is_marker(marker));
        }
        self.with_unreadable_name += any(&Frame::is_nameless_trampoline);
        self.with_adjacent_python +=
            count(stack.windows(2).any(|pair| pair.iter().all(|it| it.is_python())));
        match stack.first().map(|outermost| outermost.kind) {
            Some(Kind::Python) => self.ends_in_python += samples,
            Some(Kind::Native) => {
                self.cut_in_native +=
                    count(!has_root(stack) && !ran_before_names_were_enabled(stack))
            }
            _ => {}
        }
    }

    /// The number of samples that lack their outer frames. `saw_tree` says that a call tree was mapped.
    pub fn cut_short(&self, saw_tree: bool) -> u64 {
        self.cut_in_native + if self.is_deep(saw_tree) { 0 } else { self.ends_in_python }
    }

    pub fn is_deep(&self, saw_tree: bool) -> bool {
        saw_tree || self.with_adjacent_python > 0
    }
}

/// Whether this is Python code that ran before names were enabled, as happens at every start-up. Its missing
/// frames take no time away from any named function.
fn ran_before_names_were_enabled(stack: &[&Frame]) -> bool {
    // An evaluator in the outermost frame may have had a trampoline just beyond where the stack was cut.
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
