//! Recognising an interpreter by reading its memory, from inside its process or from outside.

use loaded_elf::{Memory, Object};

use crate::layout::{Layout, TYPE_FLAGS, TYPE_IS_READY};
use crate::{BUILTIN_SUPPORT_SYMBOL, LAYOUTS};

/// A program or library that exports this symbol holds an interpreter.
pub const INTERPRETER_SYMBOL: &str = "Py_GetVersion";

/// Every version makes these types ready as it starts. There are several, because a program that refers
/// to one gets a copy of it, and the library's own then stays unused.
const BUILT_IN_TYPES: [&str; 3] =
    ["PyWrapperDescr_Type", "PyGetSetDescr_Type", "PyMemberDescr_Type"];

/// Whether a program or library is named like an interpreter, such as `python` or `libpython3.9.so.1.0`.
pub fn is_interpreter_name(name: &str) -> bool {
    let version =
        name.trim_start_matches("lib").trim_start_matches("platform-").strip_prefix("python");
    version.is_some_and(|it| it.chars().next().is_none_or(|first| first.is_ascii_digit()))
}

/// Why an interpreter has no [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    /// It is older than any in the table.
    TooOld,
    /// It is newer than any in the table, and has perf support of its own.
    TooNew,
}

impl Layout {
    /// The layout of the interpreter in `object`.
    pub fn of(object: &Object<impl Memory>) -> Result<&'static Self, Unsupported> {
        if object.export(BUILTIN_SUPPORT_SYMBOL).is_some() {
            return Err(Unsupported::TooNew);
        }
        let is_exported = |layout: &&Self| object.export(layout.first_export).is_some();
        LAYOUTS.iter().rfind(is_exported).ok_or(Unsupported::TooOld)
    }
}

/// How far an interpreter is in use. Of several in one process, the greatest is the one that matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Usage {
    /// It is loaded, and has never been started.
    Unused,
    /// It has been started, but is not known to be running now.
    Started,
    /// It is between the end of `Py_Initialize` and `Py_Finalize`.
    Running,
}

impl Usage {
    /// The usage of the interpreter in `object`, or `None` if it holds none.
    ///
    /// Calling `Py_IsInitialized` would not do: the loader binds the references of a second libpython
    /// to the variables of the first.
    pub fn of(object: &Object<impl Memory>) -> Option<Self> {
        object.export(INTERPRETER_SYMBOL)?;
        let read = |symbol, offset| object.read::<u32>(object.export(symbol)?.start + offset);
        let is_ready =
            |symbol| read(symbol, TYPE_FLAGS as u64).is_some_and(|it| it & TYPE_IS_READY != 0);
        if !BUILT_IN_TYPES.into_iter().any(is_ready) {
            return Some(Self::Unused);
        }
        let is_running = match Layout::of(object).map(|layout| layout.is_initialized) {
            Ok(Some(offset)) => read("_PyRuntime", offset).is_some_and(|flag| flag != 0),
            Ok(None) => read("_Py_Finalizing", 0) == Some(0),
            Err(_) => false,
        };
        Some(if is_running { Self::Running } else { Self::Started })
    }
}
