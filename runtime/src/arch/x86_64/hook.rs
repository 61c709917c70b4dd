//! The hook itself: what every Python call runs.
//!
//! It is written in assembly because it must end in a jump, which Rust cannot promise. A call would
//! leave a frame of ours between every two Python frames. It takes no lock, allocates nothing and makes
//! no system call; any call that it cannot decide goes to the [`SlowPath`].
//!
//! The interpreter calls it through a pointer, so it starts with `endbr64`, for indirect branch
//! tracking. It leaves by `notrack` jumps, so trampolines need no `endbr64`.

use std::arch::naked_asm;
use std::mem::offset_of;

use cpython_layout::layout::CodeExtra;
use cpython_layout::{LAYOUTS, Layout};

use crate::arch::SlowPath;
use crate::arch::fast_path::{
    CALL_SITES_MASK, CALL_SITES_START, CallSite, Dispatch, FAST_PATH, FastPathState,
    HASH_MULTIPLIER, RUNNING_FRAME_COUNT, RUNNING_FRAME_SHIFT, RUNNING_FRAMES, RunningFrame,
};

type Hook = unsafe extern "C" fn(usize, usize, usize) -> usize;

/// The hook for interpreters of `layout`, which is a row of the table of versions.
pub fn hook_for<S: SlowPath>(layout: &Layout) -> Option<Hook> {
    // Each row has a hook of its own, with the offsets as constants.
    macro_rules! hook_of_row {
        ($($row:literal)*) => {{
            const { assert!(LAYOUTS.len() <= [$($row),*].len()) };
            $(if $row < LAYOUTS.len() && row::<$row>().version == layout.version {
                return Some(hook::<S, $row>);
            })*
            None
        }};
    }
    hook_of_row!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
}

#[expect(clippy::indexing_slicing, reason = "the index is reduced to the table's size")]
const fn row<const ROW: usize>() -> &'static Layout {
    &LAYOUTS[ROW % LAYOUTS.len()]
}

/// In versions where a new frame is not yet linked to its caller, the offsets that lead from the thread
/// state to the calling frame.
const fn to_running_frame<const ROW: usize>() -> (usize, usize) {
    match row::<ROW>().inlining {
        Some(inlining) => (inlining.thread_cframe, inlining.cframe_frame),
        None => (0, 0),
    }
}

// The code below relies on these sizes and offsets.
const _: () = assert!(
    size_of::<RunningFrame>() == 2 << RUNNING_FRAME_SHIFT && offset_of!(RunningFrame, frame) == 0
);
const _: () = assert!(size_of::<Dispatch>() == 32);

#[unsafe(naked)]
unsafe extern "C" fn hook<S: SlowPath, const ROW: usize>(_: usize, _: usize, _: usize) -> usize {
    naked_asm!(
        ".cfi_startproc",
        "endbr64",
        // Is the fast path enabled for this thread, at this depth of its stack?
        "cmp rsp, [rip + {state} + {stack_low}]",
        "jb 9f",
        "cmp rsp, [rip + {state} + {stack_high}]",
        "ja 9f",
        // Has the frame's code cached a target, with the current tag?
        ".if {frame_is_second}",
        "mov r10, [rsi + {frame_code}]",
        ".else",
        "mov r10, [rdi + {frame_code}]",
        ".endif",
        "mov rcx, [r10 + {code_extra}]",
        "jrcxz 8f",
        "cmp qword ptr [rcx + {extra_slot_count}], 0",
        "jne 9f",
        "mov eax, [rcx + {extra_identity}]",
        "cmp eax, [rip + {state} + {jump_tag}]",
        "jne 2f",
        "mov rax, [rip + {state} + {evaluator}]",
        "notrack jmp [rcx + {extra_trampoline}]",
        // jrcxz tests and jumps in one instruction, but cannot reach the slow path.
        "8:",
        "jmp 9f",

        // Deep mode. Put the calling frame in r8. If there is none, zero is also the node.
        "2:",
        // Adding the throw flag makes the tag differ, so that a throw takes the slow path.
        ".if {frame_is_second}",
        "add eax, edx",
        ".else",
        "add eax, esi",
        ".endif",
        "cmp eax, [rip + {state} + {callers_tag}]",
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
        // Look up its location (rax) and its own callers (r9) among the call sites.
        "mov eax, [r8 + {frame_position}]",
        "and eax, [rip + {state} + {position_mask}]",
        "xor rax, [r11 + 2*r9 + {running_identity}]",
        "mov r9, [r11 + 2*r9 + {running_callers}]",
        "lea r8, [rax + 4*r9]",
        "imul r8, [rip + {multiplier}]",
        "shr r8, 32",
        "3:",
        "and r8, [rip + {sites_mask}]",
        "add r8, [rip + {sites_start}]",
        "cmp rax, [r8 + {site_location}]",
        "jne 6f",
        "cmp r9, [r8 + {site_callers}]",
        "jne 6f",
        "mov r8, [r8 + {site_node}]",
        // Add this frame to the table of running frames, with its callers from r8.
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
        "mov rax, [rcx + {extra_identity}]",
        "mov [r9 + {running_identity}], rax",
        "mov rax, [rip + {state} + {evaluator}]",
        "notrack jmp [rcx + {extra_trampoline}]",
        // This entry is not the call site's. Try the next one, unless this one is empty.
        "6:",
        "cmp qword ptr [r8 + {site_location}], 0",
        "je 9f",
        "sub r8, [rip + {sites_start}]",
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
        "call {slow_path}",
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
        extra_slot_count = const offset_of!(CodeExtra, slot_count),
        extra_identity = const offset_of!(CodeExtra, identity),
        extra_trampoline = const offset_of!(CodeExtra, trampoline),
        state = sym FAST_PATH,
        stack_low = const offset_of!(FastPathState, stack_low),
        stack_high = const offset_of!(FastPathState, stack_high),
        jump_tag = const offset_of!(FastPathState, jump_tag),
        callers_tag = const offset_of!(FastPathState, callers_tag),
        position_mask = const offset_of!(FastPathState, position_mask),
        evaluator = const offset_of!(FastPathState, evaluator),
        running = sym RUNNING_FRAMES,
        running_mask = const (RUNNING_FRAME_COUNT - 1) << RUNNING_FRAME_SHIFT,
        running_code = const offset_of!(RunningFrame, code),
        running_callers = const offset_of!(RunningFrame, callers),
        running_identity = const offset_of!(RunningFrame, identity),
        sites_start = sym CALL_SITES_START,
        sites_mask = sym CALL_SITES_MASK,
        multiplier = sym HASH_MULTIPLIER,
        site_size = const size_of::<CallSite>(),
        site_location = const offset_of!(CallSite, location),
        site_callers = const offset_of!(CallSite, callers),
        site_node = const offset_of!(CallSite, node),
        slow_path = sym S::choose_target,
        dispatch_target = const offset_of!(Dispatch, target.address),
        dispatch_evaluator = const offset_of!(Dispatch, evaluator),
        dispatch_callers = const offset_of!(Dispatch, target.callers),
        dispatch_running = const offset_of!(Dispatch, target.running),
    )
}
