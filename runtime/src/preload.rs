//! The entry point for `LD_PRELOAD`: names for every interpreter that the process starts.
//!
//! It acts only if `PYTHONPERFSUPPORT` or `PYTHON_PERF_JIT_SUPPORT` is on when the library is loaded.
//! No function of libc or of Python is interposed. To hear of a libpython that is loaded later, we
//! define `__gmon_start__`, which the start-up code of every shared object calls if it exists. In a
//! process without Python, all that happens is a look at the loader's tables.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::cpython::host::{self, ModuleInitialiser};
use crate::cpython::{Python, RawObject};
use crate::settings::{self, Backend, Request};
use crate::{activation, loaded, problem};

/// What the environment asked for. The host may clear it later.
static WANTED: OnceLock<Option<Backend>> = OnceLock::new();
/// The value of [`loaded::count`] at the last look.
static SEEN: AtomicU64 = AtomicU64::new(0);
/// The [`ModuleInitialiser`] whose place we have taken.
static DISPLACED: AtomicUsize = AtomicUsize::new(0);

#[used]
#[unsafe(link_section = ".init_array")]
static WHEN_LOADED: extern "C" fn() = when_loaded;

/// The loader calls this, and so one thread at a time, with every new object relocated.
#[unsafe(no_mangle)]
pub extern "C" fn __gmon_start__() {
    // Objects that come before us at start-up may also come before libc has set up the environment.
    if WANTED.get().is_some_and(Option::is_some) {
        look_for_python();
    }
}

extern "C" fn when_loaded() {
    let wanted = WANTED.get_or_init(|| {
        Backend::asked_for(settings::from_environment).filter(|_| loaded::is_first_copy())
    });
    if wanted.is_some() {
        look_for_python();
    }
}

fn look_for_python() {
    let count = loaded::count();
    if SEEN.swap(count, Relaxed) != count
        // SAFETY: the loader is running initialisers, so a new interpreter has not been used yet. One
        // that is running already changes the table only before its next start.
        && let Some(displaced) = unsafe { host::intercept_start(when_python_starts) }
    {
        DISPLACED.store(displaced, Relaxed);
    }
}

unsafe extern "C" fn when_python_starts() -> RawObject {
    if let Some(&Some(backend)) = WANTED.get() {
        // SAFETY: an import holds the GIL, with no exception pending.
        match unsafe { Python::load() } {
            // A program may import the module again.
            Ok(py) if py.in_main_interpreter() && !py.is_moved_in() => {
                activation::move_in(py);
                activation::start(py, Request::of(backend));
            }
            Ok(_) => {}
            // SAFETY: as above.
            Err(_) if unsafe { host::start_own_support(backend == Backend::Map) } => {}
            Err(problem) => {
                problem.so("Running on without Python names.").note();
                problem::announce();
            }
        }
    }
    // SAFETY: the static holds the function that the interpreter meant to call.
    unsafe {
        std::mem::transmute::<usize, Option<ModuleInitialiser>>(DISPLACED.load(Relaxed))
            .map_or(std::ptr::null_mut(), |displaced| displaced())
    }
}
