//! Whether the process has loaded native code that depends on the place or the size of a thread's stack.

use std::ffi::CStr;

use crate::arch::Module;
use crate::cpython::Python;
use crate::problem::{Kind, Problem, Topic};
use crate::sys::Lock;
use crate::sys::libraries::{Library, LibrarySearch};

/// A library that defines or uses one of these would break on an extra stack.
const STACK_SYMBOLS: &[&CStr] = &[
    // Code that scans or checks a stack must ask for its bounds: a JVM, V8, .NET, Julia, R, Boehm's
    // collector, the sanitizers.
    c"pthread_getattr_np",
    c"__libc_stack_end",
    // These take the stack's place from the stack pointer: greenlet, Go, QuickJS and PostgreSQL.
    c"PyInit__greenlet",
    c"PyInit_greenlet",
    c"init_greenlet",
    c"initgreenlet",
    c"crosscall2",
    c"JS_NewRuntime",
    c"stack_is_too_deep",
];
/// The symbols that count in an interpreter that checks the stack pointer. It uses the first one of
/// `STACK_SYMBOLS` for that itself.
const STACK_SYMBOLS_IN_INTERPRETER: &[&CStr] = STACK_SYMBOLS.split_at(1).1;
/// In such an interpreter, the symbols of other libraries that set its stack limits, or that make
/// sub-interpreters. One that is entered from an extra stack would have the limits of the thread's own.
const STACK_LIMIT_SYMBOLS: &[&CStr] = &[
    c"PyInit__interpreters",
    c"Py_NewInterpreter",
    c"Py_NewInterpreterFromConfig",
    c"PyUnstable_ThreadState_SetStackProtection",
];
/// Every copy of this library has both. It also calls `pthread_getattr_np`, but works on an extra stack.
const OUR_SYMBOLS: &[&CStr] = &[c"perftramp_activate", c"PyInit__native"];
/// File name prefixes of glibc's libraries, which define the first two symbols, and of the vDSO.
const SYSTEM_FILES: &[&str] = &["libc.so", "libc-", "libpthread", "ld-", "linux-vdso"];

/// This is also true if the libraries cannot be inspected.
pub fn some_library_needs_the_threads_own_stack(py: Python) -> bool {
    static SEARCH: Lock<LibrarySearch> = Lock::new(LibrarySearch::NEW);
    let consequence = "may depend on the location of a thread's stack, so deeply nested Python calls \
                       cannot move to an extra stack, and have no names";
    let matches = |library: &Library| {
        let count = |names| library.symbols_among(names).map(|found| found.len());
        let has_any = |names| count(names) != Some(0);
        let is_interpreter = py.loaded_object().is_some_and(|it| library.lies_in(it.span()));
        let uses_the_stack = match (py.checks_stack_pointer(), is_interpreter) {
            (true, true) => has_any(STACK_SYMBOLS_IN_INTERPRETER),
            (true, false) => has_any(STACK_SYMBOLS) || has_any(STACK_LIMIT_SYMBOLS),
            (false, _) => has_any(STACK_SYMBOLS),
        };
        !SYSTEM_FILES.iter().any(|start| library.file_name().starts_with(start))
            && ((uses_the_stack && count(OUR_SYMBOLS) != Some(OUR_SYMBOLS.len()))
                || library.needs_executable_stack() != Some(false))
    };
    search(&SEARCH, consequence, matches) != Some(false)
}

/// HotSpot puts guard pages into the main thread's stack, at the size that it gives its own threads.
pub fn some_library_may_shrink_the_main_stack() -> bool {
    static SEARCH: Lock<LibrarySearch> = Lock::new(LibrarySearch::NEW);
    let consequence = "may shrink the main thread's stack, so deeply nested Python calls in that thread \
                       have no names; run that code in another thread";
    search(&SEARCH, consequence, |library| library.file_name() == "libjvm.so") == Some(true)
}

/// Records a problem about the first library that matches.
fn search(
    search: &Lock<LibrarySearch>,
    consequence: &str,
    matches: impl Fn(&Library) -> bool,
) -> Option<bool> {
    let record = |Library { path, .. }: &Library| {
        let name = if path.is_empty() { "the program" } else { path };
        Problem::new(Kind::System, format_args!("{name} {consequence}"))
            .with_topic(Topic::StatusOnly)
            .record();
    };
    search.lock()?.any(|it| matches(it).then(|| record(it)).is_some())
}
