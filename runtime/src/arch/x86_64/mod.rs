//! x86-64, with the System V calling convention.

mod copy;
mod deep;
mod entry;
mod frame;
mod frame_pointer;
mod trampoline;
mod wrapper;

pub use copy::{Module, Plan};
pub use deep::{LINK_OFFSET, deep_trampoline, saved_by_deep_trampoline};
pub use entry::entry;
pub use frame::TRAP;
pub use frame_pointer::sets_up_frame_pointer;
pub use trampoline::plain_trampoline;
pub use wrapper::wrapped_evaluator;

pub const MACHINE: elf_image::Machine = elf_image::Machine::X86_64;
