//! The main interpreter's frame evaluation hook.

use std::ffi::c_void;

use super::{Python, UnsupportedInterpreter, layout};

/// A PEP 523 evaluator. Its arguments differ between versions, and we only pass them on: up to three
/// words in, and an object out.
pub type Evaluator = unsafe extern "C" fn(usize, usize, usize) -> usize;

impl Python {
    /// The interpreter that was made first, and so is last in the list.
    pub(super) fn main_interpreter(self) -> *mut c_void {
        let api = self.api();
        // SAFETY: CPython's own functions end an interpreter only with the GIL held. We assume that the
        // program does not call `PyInterpreterState_Delete` without the GIL during this walk.
        let interpreters = unsafe {
            std::iter::successors(Some((api.PyInterpreterState_Head)()), |&interpreter| {
                (!interpreter.is_null()).then(|| (api.PyInterpreterState_Next)(interpreter))
            })
        };
        interpreters.filter(|interpreter| !interpreter.is_null()).last().unwrap_or_default()
    }

    pub fn in_main_interpreter(self) -> bool {
        // SAFETY: a thread that holds the GIL has a state, which points to its interpreter.
        let current: *mut c_void = unsafe {
            (self.api().PyThreadState_Get)()
                .byte_add(layout::THREAD_INTERPRETER)
                .cast::<*mut c_void>()
                .read()
        };
        current == self.main_interpreter()
    }

    pub fn default_evaluator(self) -> Evaluator {
        self.api()._PyEval_EvalFrameDefault
    }

    /// Checks, as far as that is possible, that the hook is where the layout says.
    pub fn check_hook_offset(self) -> Result<(), UnsupportedInterpreter> {
        let api = self.api();
        let is_plausible = match self.layout().interpreter_hook {
            None => api
                ._PyInterpreterState_GetEvalFrameFunc
                .and(api._PyInterpreterState_SetEvalFrameFunc)
                .is_some(),
            // With no hook set, the word holds the default evaluator. With one, it is a pointer and no
            // earlier word holds the default.
            Some(offset) => {
                let words = self.main_interpreter().cast::<usize>();
                // SAFETY: the layout puts the hook inside the state, and we read no further.
                let word = |index| unsafe { words.add(index).read() };
                let hook_index = offset / size_of::<usize>();
                word(hook_index) != 0
                    && (0..hook_index).all(|index| word(index) != self.default_evaluator() as usize)
            }
        };
        is_plausible.then_some(()).ok_or_else(|| {
            UnsupportedInterpreter("this interpreter's state has an unknown layout".into())
        })
    }

    /// The evaluator that the main interpreter calls; `None` once it is gone.
    pub fn hook(self) -> Option<Evaluator> {
        let interpreter = Some(self.main_interpreter()).filter(|it| !it.is_null())?;
        // SAFETY: the interpreter is alive, and the layout says where its hook is.
        unsafe {
            match self.layout().interpreter_hook {
                Some(offset) => interpreter.byte_add(offset).cast::<Option<Evaluator>>().read(),
                None => Some(self.api()._PyInterpreterState_GetEvalFrameFunc?(interpreter)),
            }
        }
    }

    /// This is a plain store, and so is safe just after a fork.
    pub fn set_hook(self, evaluator: Evaluator) {
        let interpreter = self.main_interpreter();
        // SAFETY: as in `hook`.
        unsafe {
            match (self.layout().interpreter_hook, self.api()._PyInterpreterState_SetEvalFrameFunc)
            {
                _ if interpreter.is_null() => {}
                (Some(offset), _) => {
                    interpreter.byte_add(offset).cast::<Evaluator>().write(evaluator)
                }
                (None, Some(set)) => set(interpreter, evaluator),
                (None, None) => {}
            }
        }
    }
}
