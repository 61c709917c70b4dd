//! What can be told about a CPython interpreter by reading its memory, from inside its process or from
//! outside. Offsets are in bytes, and do not change within a minor version.

#![forbid(unsafe_code)]
#![deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)]

use loaded_elf::{Memory, Object};

/// A program or library that exports this symbol holds an interpreter.
pub const INTERPRETER_SYMBOL: &str = "Py_GetVersion";

/// The offset of `tp_flags` in a type object, and the flag `Py_TPFLAGS_READY`.
const TYPE_FLAGS: u64 = 168;
const TYPE_IS_READY: u32 = 1 << 12;
/// Every version makes these types ready as it starts. There are several, because a program that refers
/// to one gets a copy of it, and the library's own then stays unused.
const BUILT_IN_TYPES: [&str; 3] =
    ["PyWrapperDescr_Type", "PyGetSetDescr_Type", "PyMemberDescr_Type"];

/// Where the pointer to the lock of the queue of pending calls is.
#[derive(Clone, Copy)]
pub enum PendingCallLock {
    /// `Py_AddPendingCall` never waits for the lock, so it is not needed.
    NeverAwaited,
    /// In `_PyRuntime`. Once the `int` at `is_finishing` is set, `Py_AddPendingCall` prints an error.
    InRuntime {
        /// The offset of the pointer.
        lock: u64,
        /// The offset of the flag.
        is_finishing: u64,
    },
    /// In each interpreter state. The first word of such a state points to the next.
    InEachInterpreter {
        /// The offset in `_PyRuntime` of the pointer to the first interpreter state.
        first_interpreter: u64,
        /// The offset of the pointer in an interpreter state.
        lock: u64,
    },
}

/// The global state of one minor version.
#[derive(Clone, Copy)]
pub struct RuntimeLayout {
    /// A symbol that this version exports and earlier ones do not.
    introduced_symbol: &'static str,
    /// The offset of the `int` behind `Py_IsInitialized` in `_PyRuntime`, which 3.6 does not have.
    pub is_initialized: Option<u64>,
    /// See [`PendingCallLock`].
    pub pending_call_lock: PendingCallLock,
}

/// The versions from 3.11 down to 3.6.
const RUNTIME_LAYOUTS: [RuntimeLayout; 5] = [
    RuntimeLayout {
        introduced_symbol: "Py_Version",
        is_initialized: Some(16),
        pending_call_lock: PendingCallLock::InEachInterpreter { first_interpreter: 40, lock: 112 },
    },
    // 3.9 and 3.10.
    RuntimeLayout {
        introduced_symbol: "PyInterpreterState_Get",
        is_initialized: Some(12),
        pending_call_lock: PendingCallLock::InEachInterpreter { first_interpreter: 32, lock: 80 },
    },
    RuntimeLayout {
        introduced_symbol: "PyConfig_Clear",
        is_initialized: Some(12),
        pending_call_lock: PendingCallLock::InRuntime { lock: 608, is_finishing: 600 },
    },
    RuntimeLayout {
        introduced_symbol: "_PyRuntime",
        is_initialized: Some(0),
        pending_call_lock: PendingCallLock::NeverAwaited,
    },
    RuntimeLayout {
        introduced_symbol: "_PyEval_EvalFrameDefault",
        is_initialized: None,
        pending_call_lock: PendingCallLock::NeverAwaited,
    },
];

/// Why an interpreter has no [`RuntimeLayout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unsupported {
    /// It is older than 3.6.
    TooOld,
    /// It is 3.12 or later.
    TooNew,
}

impl RuntimeLayout {
    /// The layout of the interpreter in `object`.
    pub fn of(object: &Object<impl Memory>) -> Result<Self, Unsupported> {
        if object.export("PyUnstable_WritePerfMapEntry").is_some() {
            return Err(Unsupported::TooNew);
        }
        let is_exported = |layout: &Self| object.export(layout.introduced_symbol).is_some();
        RUNTIME_LAYOUTS.into_iter().find(is_exported).ok_or(Unsupported::TooOld)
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
        let is_ready = |symbol| read(symbol, TYPE_FLAGS).is_some_and(|it| it & TYPE_IS_READY != 0);
        if !BUILT_IN_TYPES.into_iter().any(is_ready) {
            return Some(Self::Unused);
        }
        let is_running = match RuntimeLayout::of(object).map(|layout| layout.is_initialized) {
            Ok(Some(offset)) => read("_PyRuntime", offset).is_some_and(|flag| flag != 0),
            Ok(None) => read("_Py_Finalizing", 0) == Some(0),
            Err(_) => false,
        };
        Some(if is_running { Self::Running } else { Self::Started })
    }
}
