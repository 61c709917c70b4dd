//! The library that perftramp loads into CPython 3.6-3.11.
//!
//! Every Python function runs in the same C function, so a native profiler cannot tell them apart.
//! We set the interpreter's frame evaluation hook (PEP 523), and send each call through a few bytes of
//! machine code that belong to that function alone and do nothing but call the evaluator:
//!
//! ```text
//!     without                          with
//!     _PyEval_EvalFrameDefault         _PyEval_EvalFrameDefault
//!     _PyFunction_Vectorcall           py::Cart.total:/srv/app.py      <- a trampoline
//!     _PyEval_EvalFrameDefault         _PyFunction_Vectorcall
//!     PyEval_EvalCode                  _PyEval_EvalFrameDefault
//!                                      py::<module>:/srv/app.py        <- another
//!                                      PyEval_EvalCode
//! ```
//!
//! To follow one call, read `arch/x86_64/entry.rs` (every call), `hook/mod.rs` (a function's first
//! call), `registry/mod.rs`, and then `memory/mod.rs` and `files/outputs.rs`.
//!
//! Deep mode starts at `registry/tree.rs`, and flat mode at `flat/mod.rs`. `automatic/mod.rs` chooses
//! among the modes. For calls that are too deep for their thread's stack, read `hook/stack/mod.rs`.
//!
//! This code runs in other people's processes. It never panics, starts no thread, handles no signal,
//! and holds no lock and no value with a destructor while Python code runs.

#![cfg_attr(
    not(test),
    deny(clippy::unwrap_used, clippy::expect_used, clippy::panic, clippy::indexing_slicing)
)]

mod activation;
mod allocator;
mod arch;
mod automatic;
mod c_api;
mod cpython;
mod files;
mod flat;
mod hook;
mod limits;
mod loaded;
mod loaded_module;
mod memory;
mod preload;
mod problem;
mod python_module;
mod registry;
mod settings;
mod stderr;
#[cfg(panic = "abort")]
mod unwinder_stubs;
