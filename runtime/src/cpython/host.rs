//! What an entry point needs that is not called from Python: catching the interpreter's start, checking
//! for the GIL, and doing what the `perftramp` package does when it loads the library.
//!
//! Calls inside a static interpreter cannot be interposed, and audit hooks came only with 3.8. But every
//! start, however isolated, imports the built-in module `_codecs` before any of the user's code, and
//! finds its initialiser in a writable table. So we put a function of ours there. The table outlives
//! `Py_Finalize`, and a host that extends it copies our entry along.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use super::api::{self, find};
use super::object::Owned;
use super::{Method, Object, Python, RawObject};
use crate::loaded;
use crate::problem::{Kind, Problem};

/// An attribute of `sys`.
const MOVED_IN: &CStr = c"_perftramp";

/// In 2.7 it returns nothing, and the result is never read.
pub type ModuleInitialiser = unsafe extern "C" fn() -> RawObject;

/// `struct _inittab`.
#[repr(C)]
struct BuiltIn {
    name: *const c_char,
    initialiser: usize,
}

/// Has the interpreter call `ours` early in each start, in place of the function that is returned.
/// `None` if the process holds no CPython, or this has been done. It does not call the loader.
///
/// # Safety
/// The interpreter's object is relocated, and no other thread is changing its table of modules.
pub unsafe fn intercept_start(ours: ModuleInitialiser) -> Option<usize> {
    let table = loaded::beside(cpython_layout::INTERPRETER_SYMBOL, "PyImport_Inittab")?
        as *const *mut BuiltIn;
    // SAFETY: the variable points to a writable array, which ends with a null name.
    unsafe {
        let mut module = table.read();
        while CStr::from_ptr(module.as_ref()?.name.as_ref()?) != c"_codecs" {
            module = module.add(1);
        }
        let earlier = std::mem::replace(&mut (*module).initialiser, ours as usize);
        (earlier != ours as usize).then_some(earlier)
    }
}

/// For 3.12 and later: switches the interpreter's own map on if it would ignore `PYTHONPERFSUPPORT`.
/// Returns whether it has such support.
///
/// # Safety
/// The thread holds the GIL, with no exception pending.
pub unsafe fn start_own_support(with_map: bool) -> bool {
    // SAFETY: the types are those of CPython's headers.
    let start = || unsafe {
        type Interpreter = unsafe extern "C" fn() -> *mut c_void;
        type Call = unsafe extern "C" fn(RawObject, *const c_char, ...) -> RawObject;
        let is_main = find::<Interpreter>(c"PyInterpreterState_Get")?()
            == find::<Interpreter>(c"PyInterpreterState_Main")?();
        let ignores = find::<*const c_int>(c"Py_IgnoreEnvironmentFlag")?.read() != 0;
        let from_sys =
            find::<unsafe extern "C" fn(*const c_char) -> RawObject>(c"PySys_GetObject")?;
        let activate = from_sys(c"activate_stack_trampoline".as_ptr());
        if is_main && ignores && with_map && !activate.is_null() {
            let call = find::<Call>(c"PyObject_CallFunction")?;
            // The result is `None`, which is immortal there.
            call(activate, c"s".as_ptr(), c"perf".as_ptr());
            find::<unsafe extern "C" fn()>(c"PyErr_Clear")?();
        }
        Some(())
    };
    let has_support = api::exports(c"PyUnstable_WritePerfMapEntry");
    if has_support {
        start();
    }
    has_support
}

impl Python {
    /// [`Python::load`] for a caller that may have made a mistake.
    pub fn of_this_thread() -> Result<Self, Problem> {
        // SAFETY: both functions take nothing, and may be called at any time.
        let holds = |name| unsafe {
            find::<unsafe extern "C" fn() -> c_int>(name).is_none_or(|test| test() != 0)
        };
        let refuse = |text| Err(Problem::new(Kind::Interpreter, text));
        if !holds(c"Py_IsInitialized") {
            refuse("Python is not initialised; call this after Py_Initialize")
        } else if !holds(c"PyGILState_Check") {
            refuse("this thread does not hold the GIL; call PyGILState_Ensure first")
        } else {
            // SAFETY: just checked.
            unsafe { Self::load() }
        }
    }

    /// Whether the library has been at work in this life of the interpreter. The package reads and sets
    /// the same mark.
    pub fn is_moved_in(self) -> bool {
        // SAFETY: the type is that of CPython's headers, and the function never raises.
        unsafe {
            find::<unsafe extern "C" fn(*const c_char) -> RawObject>(c"PySys_GetObject")
                .is_some_and(|get| !get(MOVED_IN.as_ptr()).is_null())
        }
    }

    /// A function of a module that is imported already, unless the program has replaced it by its own.
    fn builtin_function(self, module: &CStr, name: &CStr) -> Option<Object> {
        let api = self.api();
        // SAFETY: each function returns a borrowed reference or null, and runs no Python code.
        unsafe {
            let item = |dict, key: &CStr, class| {
                Object::borrow(self, (api.PyDict_GetItemString)(dict, key.as_ptr()))
                    .filter(|object| object.is_a(class))
            };
            let module = item((api.PyImport_GetModuleDict)(), module, api.PyModule_Type)?;
            item((api.PyModule_GetDict)(module.raw()), name, api.PyCFunction_Type)
        }
    }

    /// Sets that mark, and has `in_child` called after `os.fork()`, from 3.7 on.
    pub fn move_in(self, in_child: unsafe extern "C" fn(RawObject, RawObject) -> RawObject) {
        type New = unsafe extern "C" fn(*const Method, RawObject, RawObject) -> RawObject;
        type Call = unsafe extern "C" fn(RawObject, RawObject, RawObject) -> RawObject;
        let api = self.api();
        // SAFETY: the types are those of CPython's headers, and each `own` takes a new reference or null.
        // CPython keeps a pointer to the method, so it is leaked.
        self.without_side_effects(|| unsafe {
            let own = |raw| Owned::new(self, raw);
            let set = find::<unsafe extern "C" fn(*const c_char, RawObject) -> c_int>(
                c"PySys_SetObject",
            )?;
            set(MOVED_IN.as_ptr(), api._Py_NoneStruct as RawObject);

            let register = self.builtin_function(c"posix", c"register_at_fork")?;
            let method = Box::into_raw(Box::new(Method::new(c"perftramp_after_fork", in_child)));
            let callback = own(find::<New>(c"PyCFunction_NewEx")?(method, null_mut(), null_mut()))?;
            let none = own(find::<unsafe extern "C" fn(isize) -> RawObject>(c"PyTuple_New")?(0))?;
            let keywords = own((api.PyDict_New)())?;
            let keyword = c"after_in_child".as_ptr();
            ((api.PyDict_SetItemString)(keywords.0.raw(), keyword, callback.0.raw()) == 0)
                .then_some(())?;
            own(find::<Call>(c"PyObject_Call")?(register.raw(), none.0.raw(), keywords.0.raw()))
                .map(drop)
        });
    }
}
