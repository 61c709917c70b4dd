//! Choosing where a recording's Python names come from, and therefore how perf must record stacks.

use std::env;

use cpython_layout::{Support, supported_versions};
use protocol::settings::{self, Backend, Mode};

use super::Options;
use super::interpreter::Interpreter;
use crate::library::is_mode_automatic;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    /// Deep mode: the names are in an image, and the callers are in the call tree.
    Deep,
    /// Mixed mode: the names are in an image, and perf unwinds the whole stack.
    Mixed,
    /// Flat mode: each hot function runs in a named evaluator copy, so no call graph is needed.
    Flat,
    /// The names are in a jitdump, written by the runtime or by the interpreter itself.
    JitDump,
    /// The names are in a perf map, and perf follows frame pointers.
    FramePointers,
    /// The names are in a perf map, and without frame pointers perf stops at the first Python frame.
    InnermostOnly,
}

impl Plan {
    /// The plan for a command that we start. An unknown interpreter is assumed to use the runtime.
    pub fn for_command(interpreter: Option<&Interpreter>, mode: Option<Mode>) -> Self {
        let wants_jitdump = Backend::from_variables(|it| env::var_os(it)) == Some(Backend::JitDump);
        match (interpreter.map(|it| (it.support(), it.frame_pointers)), mode) {
            (Some((Support::Builtin { .. }, true)), _) => Self::FramePointers,
            (Some((Support::Builtin { has_jitdump: true }, _)), _) => Self::JitDump,
            (Some((Support::Builtin { .. }, _)), _) => Self::InnermostOnly,
            (_, None | Some(Mode::Mixed)) if wants_jitdump => Self::JitDump,
            (_, Some(mode)) => mode.into(),
            _ if is_mode_automatic() => Self::Deep,
            // The runtime will report a word that is not a mode.
            _ => (env::var(settings::MODE).ok().and_then(|word| Mode::from_word(&word)))
                .map_or(Self::Mixed, Self::from),
        }
    }

    pub fn mode(self) -> Option<Mode> {
        Mode::ALL.into_iter().find(|&mode| self == mode.into())
    }

    /// The environment variables that enable Python function names in a command and its descendants.
    pub fn variables(self, options: &Options) -> Vec<(&'static str, &'static str)> {
        let backend = if self == Self::JitDump { Backend::JitDump } else { Backend::Map };
        let mut variables = vec![(backend.variable(), "1")];
        if backend == Backend::Map && env::var_os(settings::PERF_JIT_SUPPORT).is_some() {
            variables.push((settings::PERF_JIT_SUPPORT, "0"));
        }
        let mode = (self.mode().filter(|&mode| mode != Mode::Mixed))
            .or(options.mode.filter(|&mode| mode == Mode::Mixed));
        variables.extend(mode.map(|mode| (settings::MODE, mode.word())));
        variables.extend((self == Self::Deep && options.lines).then_some((settings::LINES, "1")));
        variables
    }

    /// What the user gets under this plan from an interpreter's built-in perf support.
    pub fn describe_builtin_support(self) -> &'static str {
        match self {
            Self::FramePointers => {
                "frame pointers give whole stacks, up to the kernel's depth limit"
            }
            Self::InnermostOnly => {
                "without frame pointers, perf sees only the innermost Python function"
            }
            _ => "a jitdump gives the frames in the innermost 64 KB of each stack",
        }
    }

    pub fn remedy_for_cut_stacks(self) -> Option<String> {
        (self == Self::InnermostOnly).then(|| {
            format!(
                "a perf map alone gives callers only with frame pointers, so start the program without \
                 {} and on {}, or use an interpreter built with -fno-omit-frame-pointer",
                settings::BUILTIN,
                supported_versions()
            )
        })
    }
}

impl From<Mode> for Plan {
    fn from(mode: Mode) -> Self {
        match mode {
            Mode::Deep => Self::Deep,
            Mode::Mixed => Self::Mixed,
            Mode::Flat => Self::Flat,
        }
    }
}
