//! The hook itself: what every Python call runs.
//!
//! It is written in assembly because it must end in a jump, which Rust cannot promise. A call would
//! leave a frame of ours between every two Python frames. It takes no lock, allocates nothing and makes
//! no system call; whatever it cannot settle goes to [`resolve`].

use std::arch::naked_asm;
use std::mem::offset_of;

use crate::cpython::{Evaluator, LAYOUTS, Layout, Note};
use crate::hook::{GATE, Gate, resolve};

/// The hook for interpreters of `layout`.
pub fn entry(layout: &Layout) -> Option<Evaluator> {
    let entries: [Evaluator; LAYOUTS.len()] =
        [hook::<0>, hook::<1>, hook::<2>, hook::<3>, hook::<4>, hook::<5>];
    LAYOUTS.iter().zip(entries).find(|(row, _)| row.minor == layout.minor).map(|(_, entry)| entry)
}

#[expect(clippy::indexing_slicing, reason = "evaluated at compile time")]
const fn row<const ROW: usize>() -> &'static Layout {
    &LAYOUTS[ROW]
}

#[unsafe(naked)]
unsafe extern "C" fn hook<const ROW: usize>(_: usize, _: usize, _: usize) -> usize {
    naked_asm!(
        ".cfi_startproc",
        // Are we on, in the same process and thread as last time, with stack to spare?
        "cmp rsp, [rip + {gate} + {stack_low}]",
        "jb 2f",
        "cmp rsp, [rip + {gate} + {stack_high}]",
        "ja 2f",
        // Has the frame's code a note of ours, made under the current settings?
        ".if {frame_is_second}",
        "mov rax, [rsi + {frame_code}]",
        ".else",
        "mov rax, [rdi + {frame_code}]",
        ".endif",
        "mov rax, [rax + {code_extra}]",
        "test rax, rax",
        "jz 2f",
        "cmp qword ptr [rax + {note_size}], 0",
        "jne 2f",
        "mov ecx, [rax + {note_tag}]",
        "cmp ecx, [rip + {gate} + {tag}]",
        "jne 2f",
        "mov rcx, [rip + {gate} + {evaluator}]",
        "jmp [rax + {note_trampoline}]",

        "2:",
        "push rbp",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "push rdi",
        "push rsi",
        "push rdx",
        "push rdx",
        ".if {frame_is_second}",
        "mov rdi, rsi",
        ".endif",
        "call {resolve}",
        "mov rcx, rdx",
        "mov rdi, [rbp - 8]",
        "mov rsi, [rbp - 16]",
        "mov rdx, [rbp - 24]",
        "leave",
        ".cfi_def_cfa rsp, 8",
        ".cfi_restore rbp",
        "jmp rax",
        ".cfi_endproc",
        gate = sym GATE,
        stack_low = const offset_of!(Gate, stack_low),
        stack_high = const offset_of!(Gate, stack_high),
        tag = const offset_of!(Gate, tag),
        evaluator = const offset_of!(Gate, evaluator),
        frame_is_second = const row::<ROW>().hook_takes_thread as u8,
        frame_code = const row::<ROW>().frame_code,
        code_extra = const row::<ROW>().code_extra,
        note_size = const offset_of!(Note, size),
        note_tag = const offset_of!(Note, tag),
        note_trampoline = const offset_of!(Note, trampoline),
        resolve = sym resolve,
    )
}
