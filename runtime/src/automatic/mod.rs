//! Automatic mode: choosing the mode that suits the `perf record` that started this process.
//!
//! A trampoline shows only among a sample's callers. So what perf can see depends on its call graph:
//!
//! ```text
//!     perf records                                     mode
//!     no callers, or cannot find them                  flat: the running code itself has the name
//!     callers by frame pointers, or much of the stack  mixed: Python and native frames together
//!     a little of the stack                            deep: the callers come from the call tree
//! ```
//!
//! `recorder` finds perf, `command_line` reads its options, and `advice` tells the user of a better
//! command. All of this only reads `/proc`, perf's configuration and the interpreter's machine code: it
//! imports no module and runs no Python code. Whatever cannot be found out leads to mixed mode.

mod advice;
mod call_graph;
mod command_line;
mod frame_pointers;
mod process;
mod recorder;

use protocol::settings::{Backend, Mode};

pub use self::advice::{advise_at_activation, advise_on_slowness};
use self::call_graph::{CallGraph, DEFAULT_STACK_BYTES, Method};
use self::recorder::PerfRecordProcess;
use crate::cpython::Python;
use crate::settings::{ModeReason, NamingOptions};
use crate::sys;

/// The mode that goes with the other settings in `options`.
pub fn choose_mode(py: Python, options: NamingOptions) -> (Mode, ModeReason) {
    // Whoever starts a setuid program also decides what its ancestors look like.
    let recorder = sys::environment_is_trusted().then(PerfRecordProcess::of_this_process).flatten();
    match recorder.map(|recorder| recorder.recording) {
        None => (Mode::Mixed, ModeReason::NoPerf),
        Some(None) => (Mode::Mixed, ModeReason::UnknownOptions),
        Some(Some(recording)) => mode_for(recording.call_graph, options, || {
            frame_pointers::interpreter_has_frame_pointers(py)
        }),
    }
}

/// Never gives a mode that the other settings in `options` rule out.
fn mode_for(
    call_graph: CallGraph,
    options: NamingOptions,
    has_frame_pointers: impl FnOnce() -> bool,
) -> (Mode, ModeReason) {
    let best = match call_graph {
        CallGraph::Off => (Mode::Flat, ModeReason::NoCallGraph),
        CallGraph::On(Method::FramePointers) => match has_frame_pointers() {
            true => (Mode::Mixed, ModeReason::FramePointers),
            false => (Mode::Flat, ModeReason::NoFramePointers),
        },
        CallGraph::On(Method::BranchRecords) => (Mode::Mixed, ModeReason::BranchRecords),
        CallGraph::On(Method::Dwarf { stack_bytes }) if stack_bytes < DEFAULT_STACK_BYTES => {
            (Mode::Deep, ModeReason::SmallStackCopy)
        }
        CallGraph::On(Method::Dwarf { .. }) if options.lines => (Mode::Deep, ModeReason::Lines),
        CallGraph::On(Method::Dwarf { .. }) => (Mode::Mixed, ModeReason::LargeStackCopy),
    };
    match (best.0, options.backend) {
        (Mode::Flat, Backend::JitDump) => (Mode::Mixed, ModeReason::JitDumpWithoutCallers),
        (Mode::Deep, Backend::JitDump) => (Mode::Mixed, ModeReason::JitDump),
        (Mode::Deep, Backend::Map) if !options.image => (Mode::Mixed, ModeReason::NoImage),
        _ => best,
    }
}
