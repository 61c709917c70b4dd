//! The library's entry points: the Python module, the C API, and preloading.
//!
//! A process can hold several copies of the library: one preloaded or attached, and one installed in its
//! interpreter. Only the copy that was loaded first does any work, and every entry point of the others
//! forwards to it. No copy is ever unloaded, so the first stays the first.

mod c_api;
mod preload;
mod python_module;
mod sys_functions;

use loaded_elf::this_process::{find_object, symbol_in_object_exporting};

use crate::cpython::{self, Python, RawObject, Value};
use crate::intercept;
use crate::problem::{Kind, Problem};

/// Every copy exports this, and nothing else does.
const IDENTIFYING_SYMBOL: &str = "perftramp_activate";

fn is_first_copy() -> bool {
    let our_code = is_first_copy as fn() -> bool as usize as u64;
    find_object(|_, it| it.export(IDENTIFYING_SYMBOL).map(|_| it.contains(our_code)))
        .unwrap_or(true)
}

/// The entry point `name` of the first copy, if that is another one.
///
/// # Safety
/// The caller gives that function's type as `T`.
unsafe fn in_first_copy<T>(name: &str) -> Option<T> {
    let address =
        (!is_first_copy()).then(|| symbol_in_object_exporting(IDENTIFYING_SYMBOL, name))??;
    const { assert!(size_of::<T>() == size_of::<usize>()) };
    // SAFETY: our caller promises the type.
    Some(unsafe { std::mem::transmute_copy(&address) })
}

/// Does, once, what happens when the `perftramp` package loads the library. It registers a fork handler: a
/// child makes its files at its first Python call, but may make none and only continue the frames that it inherits.
fn prepare_interpreter(py: Python) {
    unsafe extern "C" fn in_child(_: RawObject, _: RawObject) -> RawObject {
        // SAFETY: CPython calls a method with the GIL held.
        unsafe { Python::if_found() }.map_or(std::ptr::null_mut(), |py| {
            intercept::handle_fork(py);
            Value::None.into_raw(py)
        })
    }
    if !py.has_fork_handler() {
        py.register_fork_handler(in_child);
        sys_functions::replace(py);
    }
}

/// Sets the exception for `problem`, and returns what a method must then return.
///
/// # Safety
/// The caller holds the GIL.
unsafe fn raise(problem: &Problem) -> RawObject {
    let class = match problem.kind {
        Kind::Setting => c"PyExc_ValueError",
        Kind::System => c"PyExc_OSError",
        Kind::Interpreter => c"PyExc_RuntimeError",
    };
    // SAFETY: our caller holds the GIL, and each name is that of an exception class.
    unsafe { cpython::raise(class, problem.to_string()) };
    std::ptr::null_mut()
}
