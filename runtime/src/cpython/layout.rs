//! Where each version keeps the fields that we read, in bytes. Offsets do not change within a minor
//! version. The tests compile [`Layout::fields`] against each interpreter's own headers.

pub const OBJECT_REFERENCES: usize = 0;
pub const OBJECT_TYPE: usize = 8;
pub const OBJECT_SIZE: usize = 16;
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
    /// They always do.
    Backward(&'static [u8]),
}

/// `JUMP_ABSOLUTE`, `POP_JUMP_IF_FALSE`, `POP_JUMP_IF_TRUE` and, where it exists, `CONTINUE_LOOP`.
const JUMPS_WITH_CONTINUE: &[u8] = &[113, 114, 115, 119];
const JUMPS: &[u8] = &[113, 114, 115];
/// `JUMP_BACKWARD`, `JUMP_BACKWARD_QUICK` and the four `POP_JUMP_BACKWARD_IF_*`.
const BACKWARD_JUMPS: &[u8] = &[140, 38, 173, 174, 175, 176];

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

#[derive(Clone, Copy)]
pub struct Layout {
    pub minor: u8,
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

const PY36: Layout = Layout {
    minor: 6,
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
    minor: 7,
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
    minor: 8,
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
const PY39: Layout = Layout { minor: 9, hook_takes_thread: true, interpreter_hook: None, ..PY38 };
const PY310: Layout = Layout {
    minor: 10,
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
    minor: 11,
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

pub const LAYOUTS: [Layout; 6] = [PY36, PY37, PY38, PY39, PY310, PY311];

impl Layout {
    /// Every number that we rely on, beside the C expression that it stands for.
    pub fn fields(&self) -> Vec<(&'static str, usize)> {
        let mut fields = vec![
            ("offsetof(PyObject, ob_refcnt)", OBJECT_REFERENCES),
            ("offsetof(PyObject, ob_type)", OBJECT_TYPE),
            ("offsetof(PyVarObject, ob_size)", OBJECT_SIZE),
            ("offsetof(PyTupleObject, ob_item)", TUPLE_ITEMS),
            ("offsetof(PyBytesObject, ob_sval)", BYTES_DATA),
            ("offsetof(PyASCIIObject, length)", STR_LENGTH),
            ("offsetof(PyASCIIObject, state)", STR_STATE),
            ("STR_COMPACT_ASCII", STR_COMPACT_ASCII.into()),
            ("sizeof(PyASCIIObject)", STR_ASCII_DATA),
            ("offsetof(PyThreadState, interp)", THREAD_INTERPRETER),
            ("offsetof(Frame, f_code)", self.frame_code),
            ("offsetof(PyCodeObject, co_flags)", self.code_flags),
            ("offsetof(PyCodeObject, co_firstlineno)", self.code_first_line),
            ("offsetof(PyCodeObject, co_consts)", self.code_constants),
            ("offsetof(PyCodeObject, co_filename)", self.code_filename),
            ("offsetof(PyCodeObject, co_name)", self.code_name),
            ("offsetof(PyCodeObject, co_extra)", self.code_extra),
        ];
        fields.extend(
            self.interpreter_hook.map(|at| ("offsetof(PyInterpreterState, eval_frame)", at)),
        );
        if let Some(inlining) = self.inlining {
            fields.extend([
                ("offsetof(PyThreadState, cframe)", inlining.thread_cframe),
                ("offsetof(_PyCFrame, current_frame)", inlining.cframe_frame),
                ("offsetof(Frame, is_entry)", inlining.frame_is_entry),
                ("offsetof(Frame, owner)", inlining.frame_owner),
                ("FRAME_OWNED_BY_GENERATOR", FRAME_OWNED_BY_GENERATOR.into()),
                ("offsetof(PyCodeObject, co_argcount)", inlining.code_argument_count),
                ("offsetof(Frame, f_locals)", inlining.frame_locals),
                ("offsetof(PyCodeObject, co_names)", inlining.code_names),
                ("offsetof(PyFunctionObject, func_version)", inlining.function_version),
                ("offsetof(PyTypeObject, tp_dict)", inlining.type_dict),
            ]);
        } else {
            fields.push(("offsetof(PyThreadState, frame)", THREAD_FRAME));
        }
        match self.bytecode {
            Bytecode::InObject { field, .. } => fields.extend([
                ("offsetof(PyCodeObject, co_code)", field),
                ("offsetof(Frame, f_back)", self.frame_back),
                ("offsetof(Frame, f_lasti)", self.frame_position),
            ]),
            Bytecode::Inline { start } => fields.extend([
                ("offsetof(Frame, previous)", self.frame_back),
                ("offsetof(Frame, prev_instr)", self.frame_position),
                ("offsetof(PyCodeObject, co_code_adaptive)", start),
            ]),
        }
        match self.qualname {
            Qualname::Field(at) => fields.push(("offsetof(PyCodeObject, co_qualname)", at)),
            Qualname::Derived { function_code, function_qualname } => fields.extend([
                ("offsetof(PyFunctionObject, func_code)", function_code),
                ("offsetof(PyFunctionObject, func_qualname)", function_qualname),
            ]),
        }
        fields.extend(self.generators.fields());
        fields
    }
}

impl Generators {
    fn fields(self) -> Vec<(&'static str, usize)> {
        match self {
            Self::RunningFlag { is_running, frame_generator, frame_values_end } => vec![
                ("offsetof(PyGenObject, gi_frame)", GENERATOR_FRAME),
                ("offsetof(PyGenObject, gi_running)", is_running),
                ("offsetof(Frame, f_gen)", frame_generator),
                ("offsetof(Frame, f_stacktop)", frame_values_end),
            ],
            Self::StateInFrame {
                frame_state,
                frame_generator,
                frame_values,
                frame_value_count,
            } => vec![
                ("offsetof(PyGenObject, gi_frame)", GENERATOR_FRAME),
                ("FRAME_EXECUTING", FRAME_EXECUTING.into()),
                ("offsetof(Frame, f_state)", frame_state),
                ("offsetof(Frame, f_gen)", frame_generator),
                ("offsetof(Frame, f_valuestack)", frame_values),
                ("offsetof(Frame, f_stackdepth)", frame_value_count),
            ],
            Self::FrameInside { state, frame, frame_values, frame_value_count } => vec![
                ("FRAME_EXECUTING", FRAME_EXECUTING.into()),
                ("offsetof(PyGenObject, gi_frame_state)", state),
                ("offsetof(PyGenObject, gi_iframe)", frame),
                ("offsetof(Frame, localsplus)", frame_values),
                ("offsetof(Frame, stacktop)", frame_value_count),
            ],
        }
    }
}
