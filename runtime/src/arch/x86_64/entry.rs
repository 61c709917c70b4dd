//! The hook itself: what every Python call runs.
//!
//! It is written in assembly because it must end in a jump, which Rust cannot promise. A call would
//! leave a frame of ours between every two Python frames. It takes no lock, allocates nothing and makes
//! no system call; whatever it cannot settle goes to [`resolve`].
//!
//! The interpreter calls it through a pointer, so it starts with a landing pad. It leaves by `notrack`
//! jumps, so trampolines need none.

use std::arch::naked_asm;
use std::mem::offset_of;

use crate::cpython::{Evaluator, LAYOUTS, Layout, Note};
use crate::hook::gate::{GATE, Gate};
use crate::hook::running::{RUNNING, RUNNING_ENTRIES, RUNNING_SHIFT, Running};
use crate::hook::sites::{SITE_MULTIPLIER, SITES, Site, Sites};
use crate::hook::{Dispatch, resolve};

/// The hook for interpreters of `layout`.
pub fn entry(layout: &Layout) -> Option<Evaluator> {
    let entries: [Evaluator; LAYOUTS.len()] =
        [hook::<0>, hook::<1>, hook::<2>, hook::<3>, hook::<4>, hook::<5>];
    LAYOUTS
        .iter()
        .zip(entries)
        .find(|(row, _)| row.version == layout.version)
        .map(|(_, entry)| entry)
}

#[expect(clippy::indexing_slicing, reason = "evaluated at compile time")]
const fn row<const ROW: usize>() -> &'static Layout {
    &LAYOUTS[ROW]
}

/// On 3.11, where a new frame is not yet linked to its caller: the offsets from the thread state to the
/// frame that is running.
const fn to_running_frame<const ROW: usize>() -> (usize, usize) {
    match row::<ROW>().inlining {
        Some(inlining) => (inlining.thread_cframe, inlining.cframe_frame),
        None => (0, 0),
    }
}

// The code below scales by these.
const _: () =
    assert!(size_of::<Running>() == 2 << RUNNING_SHIFT && offset_of!(Running, frame) == 0);
const _: () = assert!(size_of::<Dispatch>() == 32);

#[unsafe(naked)]
unsafe extern "C" fn hook<const ROW: usize>(_: usize, _: usize, _: usize) -> usize {
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        // Are we on, in the same process and thread as last time, with stack to spare?
        "cmp rsp, [rip + {gate} + {stack_low}]",
        "jb 9f",
        "cmp rsp, [rip + {gate} + {stack_high}]",
        "ja 9f",
        // Has the frame's code a note of ours, made under the current settings?
        ".if {frame_is_second}",
        "mov r10, [rsi + {frame_code}]",
        ".else",
        "mov r10, [rdi + {frame_code}]",
        ".endif",
        "mov rcx, [r10 + {code_extra}]",
        "jrcxz 8f",
        "cmp qword ptr [rcx + {note_size}], 0",
        "jne 9f",
        "mov eax, [rcx + {note_identity}]",
        "cmp eax, [rip + {gate} + {mixed_tag}]",
        "jne 2f",
        "mov rax, [rip + {gate} + {evaluator}]",
        "notrack jmp [rcx + {note_trampoline}]",
        // jrcxz tests and jumps in one instruction, but cannot reach the slow path.
        "8:",
        "jmp 9f",

        // Deep mode. Find the caller in r8; if there is none, that is the answer.
        "2:",
        // Adding the throw flag spoils the tag, so that a throw takes the slow path.
        ".if {frame_is_second}",
        "add eax, edx",
        ".else",
        "add eax, esi",
        ".endif",
        "cmp eax, [rip + {gate} + {deep_tag}]",
        "jne 9f",
        "lea r11, [rip + {running}]",
        ".if {thread_cframe}",
        "mov r8, [rdi + {thread_cframe}]",
        "mov r8, [r8 + {cframe_frame}]",
        ".elseif {frame_is_second}",
        "mov r8, [rsi + {frame_back}]",
        ".else",
        "mov r8, [rdi + {frame_back}]",
        ".endif",
        "test r8, r8",
        "jz 5f",
        // Is the caller among the running frames?
        "mov r9d, r8d",
        "and r9d, {running_mask}",
        "cmp r8, [r11 + 2*r9]",
        "jne 9f",
        "mov rax, [r8 + {frame_code}]",
        "cmp rax, [r11 + 2*r9 + {running_code}]",
        "jne 9f",
        // Look up its place (rax) and its own callers (r9) among the call sites.
        "mov eax, [r8 + {frame_position}]",
        "and eax, [rip + {gate} + {position_mask}]",
        "xor rax, [r11 + 2*r9 + {running_identity}]",
        "mov r9, [r11 + 2*r9 + {running_callers}]",
        "lea r8, [rax + 4*r9]",
        "imul r8, [rip + {multiplier}]",
        "shr r8, 32",
        "3:",
        "and r8, [rip + {sites} + {sites_mask}]",
        "add r8, [rip + {sites} + {sites_start}]",
        "cmp rax, [r8 + {site_place}]",
        "jne 6f",
        "cmp r9, [r8 + {site_callers}]",
        "jne 6f",
        "mov r8, [r8 + {site_node}]",
        // Enter this frame among the running ones, with its callers from r8.
        "5:",
        ".if {frame_is_second}",
        "mov r9d, esi",
        ".else",
        "mov r9d, edi",
        ".endif",
        "and r9d, {running_mask}",
        "lea r9, [r11 + 2*r9]",
        ".if {frame_is_second}",
        "mov [r9], rsi",
        ".else",
        "mov [r9], rdi",
        ".endif",
        "mov [r9 + {running_code}], r10",
        "mov [r9 + {running_callers}], r8",
        "mov rax, [rcx + {note_identity}]",
        "mov [r9 + {running_identity}], rax",
        "mov rax, [rip + {gate} + {evaluator}]",
        "notrack jmp [rcx + {note_trampoline}]",
        // Another site's entry: try the next, unless this one is empty.
        "6:",
        "cmp qword ptr [r8 + {site_place}], 0",
        "je 9f",
        "sub r8, [rip + {sites} + {sites_start}]",
        "add r8, {site_size}",
        "jmp 3b",

        // The slow path. It fills in a `Dispatch`, which says where to jump and with what.
        "9:",
        "push rbp",
        ".cfi_adjust_cfa_offset 8",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "push rdi",
        "push rsi",
        "push rdx",
        // These are pushed only so that all of the caller's values can be found on the stack.
        "push rbx",
        "push r12",
        "push r13",
        "push r14",
        "push r15",
        "mov rcx, rsp",
        "sub rsp, 32",
        ".if {frame_is_second}",
        "mov rdi, rsi",
        "mov esi, edx",
        ".endif",
        "mov rdx, rsp",
        "call {resolve}",
        "mov rcx, [rsp + {dispatch_target}]",
        "mov rax, [rsp + {dispatch_evaluator}]",
        "mov r8, [rsp + {dispatch_callers}]",
        "mov r9, [rsp + {dispatch_running}]",
        "mov rdi, [rbp - 8]",
        "mov rsi, [rbp - 16]",
        "mov rdx, [rbp - 24]",
        "leave",
        ".cfi_def_cfa rsp, 8",
        ".cfi_restore rbp",
        "notrack jmp rcx",
        ".cfi_endproc",

        frame_is_second = const row::<ROW>().hook_takes_thread as u8,
        thread_cframe = const to_running_frame::<ROW>().0,
        cframe_frame = const to_running_frame::<ROW>().1,
        frame_code = const row::<ROW>().frame_code,
        frame_back = const row::<ROW>().frame_back,
        frame_position = const row::<ROW>().frame_position,
        code_extra = const row::<ROW>().code_extra,
        note_size = const offset_of!(Note, size),
        note_identity = const offset_of!(Note, identity),
        note_trampoline = const offset_of!(Note, trampoline),
        gate = sym GATE,
        stack_low = const offset_of!(Gate, stack_low),
        stack_high = const offset_of!(Gate, stack_high),
        mixed_tag = const offset_of!(Gate, mixed_tag),
        deep_tag = const offset_of!(Gate, deep_tag),
        position_mask = const offset_of!(Gate, position_mask),
        evaluator = const offset_of!(Gate, evaluator),
        running = sym RUNNING,
        running_mask = const (RUNNING_ENTRIES - 1) << RUNNING_SHIFT,
        running_code = const offset_of!(Running, code),
        running_callers = const offset_of!(Running, callers),
        running_identity = const offset_of!(Running, identity),
        sites = sym SITES,
        sites_start = const offset_of!(Sites, start),
        sites_mask = const offset_of!(Sites, mask),
        multiplier = sym SITE_MULTIPLIER,
        site_size = const size_of::<Site>(),
        site_place = const offset_of!(Site, place),
        site_callers = const offset_of!(Site, callers),
        site_node = const offset_of!(Site, node),
        resolve = sym resolve,
        dispatch_target = const offset_of!(Dispatch, target),
        dispatch_evaluator = const offset_of!(Dispatch, evaluator),
        dispatch_callers = const offset_of!(Dispatch, callers),
        dispatch_running = const offset_of!(Dispatch, running),
    )
}
