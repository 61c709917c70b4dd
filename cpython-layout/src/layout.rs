//! What a row of the table says about a version: where it keeps the fields that we read, and how it
//! behaves. A number is an offset in bytes unless its name says otherwise, and its name is that of the
//! structure and the field. Offsets do not change within a minor version.

use crate::Version;

pub const OBJECT_REFERENCES: usize = 0;
pub const OBJECT_TYPE: usize = 8;
pub const OBJECT_SIZE: usize = 16;
pub const TYPE_FLAGS: usize = 168;
pub const TYPE_IS_READY: u32 = 1 << 12;
pub const TUPLE_ITEMS: usize = 24;
pub const BYTES_DATA: usize = 32;
pub const STR_LENGTH: usize = 16;
pub const STR_STATE: usize = 32;
/// The `compact` and `ascii` bits of a string's state. With both, its text is at `STR_ASCII_DATA`.
pub const STR_COMPACT_ASCII: u8 = 0x60;
pub const STR_ASCII_DATA: usize = 48;
pub const THREAD_INTERPRETER: usize = 16;
/// In versions without [`Inlining`].
pub const THREAD_FRAME: usize = 24;
/// In versions whose generators point to their frame.
pub const GENERATOR_FRAME: usize = 16;
/// In the objects that `__await__()`, `asend()` and `athrow()` return, which no header declares.
pub const WRAPPED_GENERATOR: usize = 16;
pub const FRAME_EXECUTING: u8 = 0;
pub const FRAME_OWNED_BY_GENERATOR: u8 = 1;

/// How a generator says that it is running, and where its frame's stack of values ends.
#[derive(Clone, Copy)]
pub enum Generators {
    /// The generator has a flag, and the frame a pointer past its last value.
    RunningFlag { is_running: usize, frame_generator: usize, frame_values_end: usize },
    /// The frame has a state, a pointer to its values, and their number.
    StateInFrame {
        frame_state: usize,
        frame_generator: usize,
        frame_values: usize,
        frame_value_count: usize,
    },
    /// The generator has a state and holds its frame, which holds its values and their number.
    FrameInside { state: usize, frame: usize, frame_values: usize, frame_value_count: usize },
}

/// Where a function's qualified name is to be found.
#[derive(Clone, Copy)]
pub enum Qualname {
    /// In a field of its code.
    Field(usize),
    /// In the bytecode of the code that defines it, and in its function objects.
    Derived { function_code: usize, function_qualname: usize },
}

/// Where a code object keeps its instructions, and so how a frame says which one it is at.
#[derive(Clone, Copy)]
pub enum Bytecode {
    /// In a bytes object. A frame has an `int` that counts units of `position_bytes`.
    InObject { field: usize, position_bytes: u32 },
    /// In itself, from this offset on. A frame has a pointer.
    Inline { start: usize },
}

/// The instructions that can close a loop.
#[derive(Clone, Copy)]
pub enum Jumps {
    /// Their argument is the target, in units of so many bytes.
    Absolute { opcodes: &'static [u8], bytes: usize },
    /// These opcodes always jump backwards.
    Backward(&'static [u8]),
}

/// For versions in which, with no hook, a call from Python to Python uses no C stack.
#[derive(Clone, Copy)]
pub struct Inlining {
    pub thread_cframe: usize,
    pub cframe_frame: usize,
    pub frame_locals: usize,
    pub frame_is_entry: usize,
    pub frame_owner: usize,
    pub code_argument_count: usize,
    pub code_names: usize,
    pub function_version: usize,
    pub type_dict: usize,
}

/// Where the pointer to the lock of the queue of pending calls is.
#[derive(Clone, Copy)]
pub enum PendingCallLock {
    /// `Py_AddPendingCall` never waits for the lock, so its place is not needed.
    NeverAwaited,
    /// In `_PyRuntime`. Once the `int` at `is_finishing` is set, `Py_AddPendingCall` prints an error.
    InRuntime { lock: u64, is_finishing: u64 },
    /// In each interpreter state. `_PyRuntime` points to the first, and the first word of each to the next.
    InEachInterpreter { first_interpreter: u64, lock: u64 },
}

/// The garbage collector's lists.
#[derive(Clone, Copy)]
pub struct Collector {
    /// The possible sizes of `PyGC_Head`, smallest first. It grew in 3.7.4, which some builds of 3.6 follow.
    pub entry_sizes: &'static [usize],
    /// Whether it has a list for the objects that `gc.freeze()` has frozen.
    pub has_frozen_list: bool,
}

/// The block that a code object's `co_extra` points to, when perftramp has made it.
#[repr(C)]
pub struct CodeExtra {
    /// CPython's `ce_size`, the number of slots. Zero marks the block as ours.
    pub slot_count: isize,
    /// On 3.6, CPython's pointer to the slots, which it will free or resize. It is null.
    pub slots: usize,
    /// The address to which the hook jumps.
    pub trampoline: usize,
    /// The low half is the tag of the settings that the trampoline was made for. The high half is a
    /// serial number, which tells this code object from earlier ones that had the same address.
    pub identity: u64,
}

/// One row of the table.
#[derive(Clone, Copy)]
pub struct Layout {
    /// The first release of this minor version.
    pub version: Version,
    /// A symbol that this version exports and earlier ones do not.
    pub first_export: &'static str,
    /// The `int` behind `Py_IsInitialized`, in versions that keep it in `_PyRuntime`.
    pub is_initialized: Option<u64>,
    pub pending_call_lock: PendingCallLock,
    pub collector: Collector,
    /// Before this patch release, a hot `object[key]` runs `__getitem__` without calling the hook.
    pub subscript_bypass_fixed_in: Option<Version>,
    /// Whether the hook's first argument is the thread state, and the frame its second.
    pub hook_takes_thread: bool,
    pub inlining: Option<Inlining>,
    /// The hook's place in the interpreter state, in versions that have no function to set it.
    pub interpreter_hook: Option<usize>,
    pub frame_code: usize,
    pub frame_back: usize,
    pub frame_position: usize,
    pub bytecode: Bytecode,
    pub code_flags: usize,
    pub code_first_line: usize,
    pub code_constants: usize,
    pub code_filename: usize,
    pub code_name: usize,
    pub code_extra: usize,
    pub qualname: Qualname,
    pub jumps: Jumps,
    pub generators: Generators,
}
