//! Choosing where the Python names of a recording come from.

use std::env;

use protocol::settings::Mode;

use super::interpreter::Interpreter;
use crate::library::JIT_SWITCH;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    /// Our image, with the tree of callers.
    Deep,
    /// Our image.
    Mixed,
    /// Our image, with a copy of the evaluator for each hot function. It needs no call graph.
    Flat,
    /// A jitdump, ours or the interpreter's.
    JitDump,
    /// A map, with frame pointers.
    FramePointers,
    /// A map, at whose first frame perf's unwinder stops.
    InnermostOnly,
}

impl Plan {
    /// For a command that we start. Where its interpreter is not known, it is taken to be one of ours.
    pub fn for_command(interpreter: Option<&Interpreter>, mode: Option<Mode>) -> Self {
        let setting = |name| env::var(name).unwrap_or_default().trim().to_lowercase();
        match (interpreter, mode) {
            (Some(own), _) if own.version >= [3, 12] && own.frame_pointers => Self::FramePointers,
            (Some(own), _) if own.version >= [3, 13] => Self::JitDump,
            (Some(own), _) if own.version >= [3, 12] => Self::InnermostOnly,
            (_, Some(Mode::Deep)) => Self::Deep,
            (_, Some(Mode::Flat)) => Self::Flat,
            _ if setting(JIT_SWITCH).parse().is_ok_and(|on: i32| on != 0) => Self::JitDump,
            (_, Some(Mode::Mixed)) => Self::Mixed,
            (_, None) => match &*setting("PERFTRAMP_MODE") {
                "" | "auto" | "deep" => Self::Deep,
                "flat" => Self::Flat,
                _ => Self::Mixed,
            },
        }
    }

    /// What an interpreter with its own support offers under this plan.
    pub fn offer(self) -> &'static str {
        match self {
            Self::FramePointers => "whole stacks by frame pointers, to the kernel's limit on depth",
            Self::InnermostOnly => "without frame pointers, only the innermost Python function",
            _ => "a jitdump, with stacks as far as perf's copy of 64 KB reaches",
        }
    }

    pub fn remedy_for_cut_stacks(self) -> Option<&'static str> {
        (self == Self::InnermostOnly).then_some(
            "a perf map alone gives callers only with frame pointers, so use an interpreter built \
             with -fno-omit-frame-pointer, or a version other than 3.12",
        )
    }
}
