//! The only place that knows machine code. Each architecture provides the hook's entry, the
//! trampolines, each beside its unwind rules, and the plan for copying an evaluator.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("perftramp supports only Linux on x86-64");

mod x86_64;

use elf_image::UnwindRules;
pub use x86_64::{
    LINK_OFFSET, MACHINE, Module, Plan, TRAP, deep_trampoline, entry, plain_trampoline,
    saved_by_deep_trampoline, sets_up_frame_pointer, wrapped_evaluator,
};

use crate::cpython::Python;

/// The code that is repeated once for each name. It is position-independent, and the same in each slot.
pub struct Trampoline {
    /// The instructions, padded with traps to a power of two. Slots are aligned to this length.
    pub slot: Vec<u8>,
    /// The length without the padding.
    pub length: usize,
    /// The true rules for any run of slots, right at every instruction.
    pub rules: UnwindRules,
    /// The rules that an image gives perf. In deep mode they lead into the tree.
    pub image_rules: UnwindRules,
}

/// The work of a [`wrapped_evaluator`].
pub trait Wrapper {
    fn before(py: Python) -> Callee;

    /// Gets the address of the frame that has run. It must leave `errno` as it is.
    fn after(py: Python, frame: usize);
}

/// The evaluator that a [`Wrapper`] runs.
#[repr(C)]
pub struct Callee {
    pub evaluator: usize,
    /// The end of an unused stack to run it on, a multiple of 16; zero for the current stack.
    pub stack_top: usize,
}
