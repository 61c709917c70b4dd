//! The C expression for each number in a layout. The tests compile them against each interpreter's own
//! headers, and compare the results.

use crate::layout::*;

impl Layout {
    /// Each number in this layout, beside the C expression that it stands for.
    pub fn fields(&self) -> Vec<(&'static str, usize)> {
        let mut fields = vec![
            ("offsetof(PyObject, ob_refcnt)", OBJECT_REFERENCES),
            ("offsetof(PyObject, ob_type)", OBJECT_TYPE),
            ("offsetof(PyTypeObject, tp_flags)", TYPE_FLAGS),
            ("Py_TPFLAGS_READY", TYPE_IS_READY as usize),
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
        fields.extend(
            self.is_initialized.map(|at| ("offsetof(_PyRuntimeState, initialized)", at as usize)),
        );
        fields.extend(
            self.pending_call_lock.fields().into_iter().map(|(field, at)| (field, at as usize)),
        );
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

impl PendingCallLock {
    fn fields(self) -> Vec<(&'static str, u64)> {
        match self {
            Self::NeverAwaited => Vec::new(),
            Self::InRuntime { lock, is_finishing } => vec![
                ("offsetof(_PyRuntimeState, ceval.pending.lock)", lock),
                ("offsetof(_PyRuntimeState, ceval.pending.finishing)", is_finishing),
            ],
            Self::InEachInterpreter { first_interpreter, lock } => vec![
                ("offsetof(_PyRuntimeState, interpreters.head)", first_interpreter),
                ("offsetof(PyInterpreterState, ceval.pending.lock)", lock),
            ],
        }
    }
}
