//! The only code that knows machine instructions. Each architecture provides the hook, the trampolines
//! with their unwind rules, and the plan for copying the evaluator.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux")))]
compile_error!("perftramp supports only Linux on x86-64");

pub mod fast_path;
#[cfg(not(target_arch = "x86_64"))]
mod no_entry_patch;
mod x86_64;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::sync::OnceLock;

use elf_image::UnwindRules;
use loaded_elf::this_process::PinnedObject;
#[cfg(not(target_arch = "x86_64"))]
pub use no_entry_patch::{EntryPatch, announce_changed_code};
#[cfg(target_arch = "x86_64")]
pub use x86_64::entry_patch::{EntryPatch, announce_changed_code};
pub use x86_64::{
    CopyPlan, HEAP_ADDRESSES, MACHINE, TRAP, deep_trampoline, hook_for, plain_trampoline,
    saved_by_deep_trampoline, sets_up_frame_pointer, thread_pointer, wrapped_evaluator,
};

/// The code that is repeated once for each name. It is position-independent, and the same in each slot.
pub struct Trampoline {
    /// The instructions, padded with traps to a power of two. Slots are aligned to this length.
    pub slot: Vec<u8>,
    /// The length without the padding.
    pub length: usize,
    /// The unwind rules for any run of slots. They are correct at every instruction.
    pub rules: UnwindRules,
    /// The rules that an image gives perf. In deep mode they lead into the call tree instead.
    pub image_rules: UnwindRules,
}

/// What the hook calls when its fast path cannot tell where to jump.
pub trait SlowPath {
    /// # Safety
    /// Only the hook calls this, with the GIL held. It passes the frame and the flag that it was given,
    /// and the lowest of the stack words in which it has saved its caller's registers.
    unsafe extern "C" fn choose_target(
        frame: *const c_void,
        throw_flag: c_int,
        result: &mut MaybeUninit<fast_path::Dispatch>,
        saved_registers: &usize,
    );
}

/// What a [`wrapped_evaluator`] does before and after the evaluator that it runs.
pub trait Wrapper {
    /// What it stores in `saved` is given to `after`.
    ///
    /// # Safety
    /// Only `wrapped_evaluator` calls this, with the GIL held.
    unsafe fn before(saved: &mut usize) -> Callee;

    /// Gets the evaluator's first two arguments. It must leave `errno` as it is.
    ///
    /// # Safety
    /// Only `wrapped_evaluator` calls this, with the GIL held, back on the stack that it started on.
    unsafe fn after(first: usize, second: usize, saved: usize);
}

/// The evaluator that a [`Wrapper`] runs.
#[repr(C)]
pub struct Callee {
    pub evaluator: usize,
    /// The top of an unused stack to run it on, a multiple of 16, or zero for the current stack.
    pub stack_top: usize,
}

/// A function that takes an evaluator's arguments.
pub type Function = unsafe extern "C" fn(usize, usize, usize) -> usize;

/// Why there is no [`EntryPatch`] for a function.
#[derive(Debug, PartialEq, Eq)]
#[expect(dead_code, reason = "no architecture gives all of these")]
pub enum UnknownEntry {
    Architecture,
    Breakpoint,
    /// The bytes with which it starts.
    Instructions(Vec<u8>),
}

/// The address of the function whose entry may be patched, and its code without the patch.
static UNPATCHED: OnceLock<(u64, Vec<u8>)> = OnceLock::new();

/// From now on, [`Module::read`] gives `code` for the function at `entry`. `None` if there is no memory.
pub fn remember_unpatched(entry: u64, code: &[u8]) -> Option<()> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(code.len()).ok()?;
    copy.extend_from_slice(code);
    UNPATCHED.set((entry, copy)).ok()
}

/// The loaded program or library that holds the evaluator.
pub trait Module {
    /// From the start of its first segment to the end of its last.
    fn span(&self) -> Range<u64>;
    /// The address of its `.eh_frame_hdr`.
    fn unwind_index(&self) -> Option<u64>;
    /// The bytes from `address` on: `max_length` of them, or fewer where a segment ends.
    fn read(&self, address: u64, max_length: usize) -> Option<&[u8]>;
    fn is_code(&self, address: u64) -> bool;
}

impl Module for PinnedObject {
    fn span(&self) -> Range<u64> {
        let segments = self.segments(libc::PT_LOAD, 0);
        segments.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    fn unwind_index(&self) -> Option<u64> {
        self.segments(libc::PT_GNU_EH_FRAME, 0).next().map(|segment| segment.start)
    }

    fn read(&self, address: u64, max_length: usize) -> Option<&[u8]> {
        if let Some((_, code)) = UNPATCHED.get().filter(|(entry, _)| *entry == address) {
            return code.get(..max_length.min(code.len()));
        }
        // SAFETY: `CopyPlan` and the test for frame pointers keep only code and unwind tables. Of other
        // data, `CopyPlan` copies one word at a time, to see whether it is part of a jump table.
        unsafe { self.bytes(address, max_length) }
    }

    fn is_code(&self, address: u64) -> bool {
        self.is_code(address)
    }
}
