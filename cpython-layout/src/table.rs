//! The table of versions: one row for each, which says how it differs from the one before.

use crate::Version;
use crate::layout::{
    Bytecode, Collector, Generators, Inlining, Jumps, Layout, PendingCallLock, Qualname,
};

/// `JUMP_ABSOLUTE`, `POP_JUMP_IF_FALSE`, `POP_JUMP_IF_TRUE` and, where it exists, `CONTINUE_LOOP`.
const JUMPS_WITH_CONTINUE: &[u8] = &[113, 114, 115, 119];
const JUMPS: &[u8] = &[113, 114, 115];
/// `JUMP_BACKWARD`, `JUMP_BACKWARD_QUICK` and the four `POP_JUMP_BACKWARD_IF_*`.
const BACKWARD_JUMPS: &[u8] = &[140, 38, 173, 174, 175, 176];

const PY36: Layout = Layout {
    version: Version::new(3, 6, 0),
    first_export: "_PyEval_EvalFrameDefault",
    is_initialized: None,
    pending_call_lock: PendingCallLock::NeverAwaited,
    collector: Collector { entry_sizes: &[24, 32], has_frozen_list: false },
    subscript_bypass_fixed_in: None,
    hook_takes_thread: false,
    inlining: None,
    interpreter_hook: Some(112),
    frame_code: 32,
    frame_back: 24,
    frame_position: 120,
    bytecode: Bytecode::InObject { field: 40, position_bytes: 1 },
    code_flags: 32,
    code_first_line: 36,
    code_constants: 48,
    code_filename: 96,
    code_name: 104,
    code_extra: 136,
    qualname: Qualname::Derived { function_code: 16, function_qualname: 104 },
    jumps: Jumps::Absolute { opcodes: JUMPS_WITH_CONTINUE, bytes: 1 },
    generators: Generators::RunningFlag {
        is_running: 24,
        frame_generator: 112,
        frame_values_end: 72,
    },
};
const PY37: Layout = Layout {
    version: Version::new(3, 7, 0),
    first_export: "_PyRuntime",
    is_initialized: Some(0),
    collector: Collector { entry_sizes: &[24, 32], has_frozen_list: true },
    interpreter_hook: Some(464),
    frame_position: 104,
    generators: Generators::RunningFlag {
        is_running: 24,
        frame_generator: 96,
        frame_values_end: 72,
    },
    ..PY36
};
const PY38: Layout = Layout {
    version: Version::new(3, 8, 0),
    first_export: "PyConfig_Clear",
    is_initialized: Some(12),
    pending_call_lock: PendingCallLock::InRuntime { lock: 608, is_finishing: 600 },
    collector: Collector { entry_sizes: &[16], has_frozen_list: true },
    interpreter_hook: Some(568),
    code_flags: 36,
    code_first_line: 40,
    code_constants: 56,
    code_filename: 104,
    code_name: 112,
    code_extra: 144,
    bytecode: Bytecode::InObject { field: 48, position_bytes: 1 },
    jumps: Jumps::Absolute { opcodes: JUMPS, bytes: 1 },
    ..PY37
};
const PY39: Layout = Layout {
    version: Version::new(3, 9, 0),
    first_export: "PyInterpreterState_Get",
    pending_call_lock: PendingCallLock::InEachInterpreter { first_interpreter: 32, lock: 80 },
    hook_takes_thread: true,
    interpreter_hook: None,
    ..PY38
};
const PY310: Layout = Layout {
    version: Version::new(3, 10, 0),
    first_export: "Py_NewRef",
    frame_position: 96,
    bytecode: Bytecode::InObject { field: 48, position_bytes: 2 },
    qualname: Qualname::Derived { function_code: 48, function_qualname: 40 },
    jumps: Jumps::Absolute { opcodes: JUMPS, bytes: 2 },
    generators: Generators::StateInFrame {
        frame_state: 108,
        frame_generator: 88,
        frame_values: 64,
        frame_value_count: 80,
    },
    ..PY39
};
const PY311: Layout = Layout {
    version: Version::new(3, 11, 0),
    first_export: "Py_Version",
    is_initialized: Some(16),
    pending_call_lock: PendingCallLock::InEachInterpreter { first_interpreter: 40, lock: 112 },
    subscript_bypass_fixed_in: Some(Version::new(3, 11, 4)),
    frame_back: 48,
    frame_position: 56,
    bytecode: Bytecode::Inline { start: 184 },
    inlining: Some(Inlining {
        thread_cframe: 56,
        cframe_frame: 8,
        frame_locals: 24,
        frame_is_entry: 68,
        frame_owner: 69,
        code_argument_count: 56,
        code_names: 32,
        function_version: 128,
        type_dict: 264,
    }),
    code_flags: 48,
    code_first_line: 72,
    code_constants: 24,
    code_filename: 112,
    code_name: 120,
    code_extra: 176,
    qualname: Qualname::Field(128),
    jumps: Jumps::Backward(BACKWARD_JUMPS),
    generators: Generators::FrameInside {
        state: 75,
        frame: 80,
        frame_values: 72,
        frame_value_count: 64,
    },
    ..PY310
};

/// The versions that perftramp's own hook supports, oldest first.
pub const LAYOUTS: &[Layout] = &[PY36, PY37, PY38, PY39, PY310, PY311];

/// The first version with perf support of its own, and the first that can write a jitdump.
pub const FIRST_WITH_BUILTIN_MAP: Version = Version::new(3, 12, 0);
pub const FIRST_WITH_BUILTIN_JITDUMP: Version = Version::new(3, 13, 0);
/// A symbol that only versions with their own perf support export.
pub const BUILTIN_SUPPORT_SYMBOL: &str = "PyUnstable_WritePerfMapEntry";
