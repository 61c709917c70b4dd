//! The code that runs in the other process. It is position-independent, and refers to nothing but a
//! detour's frame and the mailbox.

use std::arch::global_asm;
use std::mem::offset_of;

use crate::process::mailbox::{Helper, Layout, TEXT};

/// The bytes below the stack pointer that a function may be using.
pub const RED_ZONE: u64 = 128;
pub const SYSCALL_LENGTH: u64 = 2;
/// What `xsave` stores of the x87, SSE, AVX and AVX-512 registers, and where its header is.
const VECTOR_BYTES: u32 = 2688;
const VECTOR_PARTS: u32 = 0xe7;
const VECTOR_HEADER: u32 = 512;

/// The words of a detour's frame, on the thread's stack.
pub mod word {
    pub const FUNCTION: usize = 0;
    pub const ERRNO_LOCATION: usize = 1;
    pub const RETURNED: usize = 2;
    pub const SIGNAL_MASK: usize = 3;
    /// The signals that end the system call which the thread is to repeat or complete, if there is one.
    pub const WAKING: usize = 4;
    /// `SA_RESTART` if a handler with that flag does not end it, or else zero.
    pub const RESTARTING_FLAG: usize = 5;
    /// The number of the system call that completes a transfer, or -1, and its six arguments.
    pub const REMAINDER: usize = 6;
    pub const ARGUMENTS: usize = 13;
    /// The address of the registers to go back to, which end the frame: `rax` first, and `rip` last.
    pub const SAVED_REGISTERS: usize = 19;
    /// What the remainder's arguments point to.
    pub const DATA: usize = 20;
}
const SAVED_RIP: usize = 16;

global_asm!(
    ".pushsection .rodata",
    ".globl perftramp_stub, perftramp_stub_nothing, perftramp_stub_queue, perftramp_stub_direct",
    ".globl perftramp_stub_helper, perftramp_stub_end",
    // The detour. rbx and rsp point to its frame.
    ".balign 8",
    "perftramp_stub:",
    "sub rsp, {vector_bytes}",
    "and rsp, -64",
    "lea rdi, [rsp + {vector_header}]",
    "xor eax, eax",
    "mov ecx, 8",
    "rep stosq",
    "mov eax, {vector_parts}",
    "xor edx, edx",
    "xsave64 [rsp]",
    "call [rbx + 8*{errno_location}]",
    "push [rax]",
    "push rax",
    "mov rdi, [rbx + 8*{arguments}]",
    "mov rsi, [rbx + 8*{arguments} + 8]",
    "mov rdx, [rbx + 8*{arguments} + 16]",
    "mov rcx, [rbx + 8*{arguments} + 24]",
    "mov r8, [rbx + 8*{arguments} + 32]",
    "mov r9, [rbx + 8*{arguments} + 40]",
    "call [rbx + 8*{function}]",
    "pop rax",
    "pop rcx",
    "mov [rax], ecx",
    "mov eax, {vector_parts}",
    "xor edx, edx",
    "xrstor64 [rsp]",
    "mov rax, [rbx + 8*{returned}]",
    "test rax, rax",
    "jz 2f",
    "mov byte ptr [rax], 1",
    "2:",
    // A handled signal that came meanwhile would have ended the thread's system call, and so it must.
    // r12 points to the saved registers, r13 has the signals left to look at, and r14 says if one did.
    "mov r12, [rbx + 8*{saved_registers}]",
    "mov rdi, rsp",
    "mov esi, 8",
    "mov eax, {sigpending}",
    "syscall",
    "mov r13, [rbx + 8*{waking}]",
    "and r13, [rsp]",
    "xor r14d, r14d",
    "mov r10d, 8",
    "22:",
    "bsf rdi, r13",
    "jz 3f",
    "btr r13, rdi",
    "inc edi",
    "xor esi, esi",
    "mov rdx, rsp",
    "mov eax, {sigaction}",
    "syscall",
    "mov rax, [rsp + 8]",
    "test rax, [rbx + 8*{restarting_flag}]",
    "jnz 22b",
    "inc r14d",
    "3:",
    "mov edi, {set_mask}",
    "lea rsi, [rbx + 8*{signal_mask}]",
    "xor edx, edx",
    "mov eax, {sigprocmask}",
    "syscall",
    "mov rax, [rbx + 8*{remainder}]",
    "test r14d, r14d",
    "jz 26f",
    // A transfer that a signal ends keeps its short count, and any other call fails with EINTR.
    "test rax, rax",
    "jns 27f",
    "add qword ptr [r12 + 8*{saved_rip}], {syscall_length}",
    "mov qword ptr [r12], -{eintr}",
    "26:",
    "test rax, rax",
    "js 27f",
    "mov rdi, [rbx + 8*{remainder} + 8]",
    "mov rsi, [rbx + 8*{remainder} + 16]",
    "mov rdx, [rbx + 8*{remainder} + 24]",
    "mov r10, [rbx + 8*{remainder} + 32]",
    "mov r8, [rbx + 8*{remainder} + 40]",
    "mov r9, [rbx + 8*{remainder} + 48]",
    "syscall",
    "test rax, rax",
    "js 27f",
    "add [r12], rax",
    "27:",
    "mov rsp, r12",
    ".irp register, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15",
    "pop \\register",
    ".endr",
    "popfq",
    "ret {red_zone}",

    // The functions below take the mailbox. This one may interrupt any instruction.
    "perftramp_stub_queue:",
    "push rbx",
    "mov rbx, rdi",
    "call [rbx + {is_initialized}]",
    "test eax, eax",
    "jz 5f",
    "mov byte ptr [rbx + {queued}], 1",
    "lea rdi, [rip + 6f]",
    "mov rsi, rbx",
    "call [rbx + {add_pending_call}]",
    "test eax, eax",
    "jz 5f",
    "mov byte ptr [rbx + {queued}], 0",
    "jmp 5f",

    // For the only thread that can hold the GIL, while it is asleep. It must never have to wait.
    "perftramp_stub_direct:",
    "push rbx",
    "mov rbx, rdi",
    "cmp byte ptr [rbx + {has_threads}], 0",
    "je 28f",
    "call [rbx + {has_gil}]",
    "test eax, eax",
    "jnz 5f",
    "28:",
    "call [rbx + {this_thread_state}]",
    "test rax, rax",
    "jz 5f",
    "push rax",
    "push rax",
    "call [rbx + {gil_holder_state}]",
    "pop rcx",
    "pop rcx",
    "test rax, rax",
    "jz 24f",
    // A sub-interpreter holds the GIL, or a thread that a fork has left behind.
    "cmp rax, rcx",
    "jne 5f",
    "jmp 24f",

    // For any thread that holds no lock of the C library.
    "perftramp_stub_helper:",
    "push rbx",
    "mov rbx, rdi",
    "call [rbx + {is_initialized}]",
    "test eax, eax",
    "jz 5f",
    "call [rbx + {has_gil}]",
    "mov byte ptr [rbx + {helper}], {not_allowed}",
    "test eax, eax",
    "jz 5f",
    "mov byte ptr [rbx + {helper}], {waiting}",
    "push rax",
    "push rax",
    "mov rdi, rsp",
    "xor esi, esi",
    "lea rdx, [rip + 23f]",
    "mov rcx, rbx",
    "call [rbx + {create_thread}]",
    "pop rcx",
    "pop rcx",
    "test eax, eax",
    "jz 5f",
    "mov byte ptr [rbx + {helper}], {cannot_start}",
    "jmp 5f",

    // The helper thread, which inherits the detour's signal mask.
    "23:",
    "push rbx",
    "mov rbx, rdi",
    "call [rbx + {this_thread}]",
    "mov rdi, rax",
    "call [rbx + {detach_thread}]",
    "24:",
    "call [rbx + {is_initialized}]",
    "test eax, eax",
    "jz 5f",
    "call [rbx + {take_gil}]",
    "mov byte ptr [rbx + {helper}], {absent}",
    "push rax",
    "push rax",
    "mov rdi, rbx",
    "call 7f",
    "pop rdi",
    "pop rdi",
    "call [rbx + {release_gil}]",
    "5:",
    "xor eax, eax",
    "pop rbx",
    "perftramp_stub_nothing:",
    "ret",

    // The pending call. It and the rest run with the GIL held.
    "6:",
    "mov byte ptr [rdi + {queued}], 0",
    "7:",
    "push rbx",
    "mov rbx, rdi",
    "mov eax, {getpid}",
    "syscall",
    "cmp rax, [rbx + {owner}]",
    "jne 5b",
    "mov rax, [rbx + {wanted}]",
    "cmp rax, [rbx + {started}]",
    "jbe 5b",
    "mov [rbx + {started}], rax",
    "mov rax, [rbx + {serve}]",
    "test rax, rax",
    "jnz 8f",
    "lea rdi, [rbx + {library}]",
    "mov esi, {now}",
    "call [rbx + {dlopen}]",
    "test rax, rax",
    "jz 4f",
    "mov rdi, rax",
    "lea rsi, [rbx + {symbol}]",
    "call [rbx + {dlsym}]",
    "test rax, rax",
    "jnz 8f",
    "4:",
    "call [rbx + {dlerror}]",
    "mov byte ptr [rbx + {cannot_load}], 1",
    // The text goes when the thread does.
    "mov rsi, rax",
    "lea rdi, [rbx + {reply}]",
    "mov ecx, {text} - 1",
    "test rax, rax",
    "jz 9f",
    "25:",
    "lodsb",
    "stosb",
    "test al, al",
    "loopne 25b",
    "jmp 9f",
    "8:",
    "lea rdi, [rbx + {request}]",
    "lea rsi, [rbx + {reply}]",
    "mov edx, {text}",
    "call rax",
    "mov [rbx + {result}], rax",
    "test eax, eax",
    "jle 9f",
    "mov rax, [rbx + {wants_temporary}]",
    "mov [rbx + {is_temporary}], rax",
    "9:",
    "mov rax, [rbx + {started}]",
    "mov [rbx + {finished}], rax",
    "jmp 5b",
    ".balign 8",
    "perftramp_stub_end:",
    ".popsection",

    vector_bytes = const VECTOR_BYTES,
    vector_header = const VECTOR_HEADER,
    vector_parts = const VECTOR_PARTS,
    red_zone = const RED_ZONE,
    function = const word::FUNCTION,
    errno_location = const word::ERRNO_LOCATION,
    returned = const word::RETURNED,
    signal_mask = const word::SIGNAL_MASK,
    waking = const word::WAKING,
    syscall_length = const SYSCALL_LENGTH,
    arguments = const word::ARGUMENTS,
    restarting_flag = const word::RESTARTING_FLAG,
    remainder = const word::REMAINDER,
    saved_registers = const word::SAVED_REGISTERS,
    saved_rip = const SAVED_RIP,
    getpid = const libc::SYS_getpid,
    sigaction = const libc::SYS_rt_sigaction,
    sigpending = const libc::SYS_rt_sigpending,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    set_mask = const libc::SIG_SETMASK,
    eintr = const libc::EINTR,
    now = const libc::RTLD_NOW,
    text = const TEXT,
    absent = const Helper::Absent as u8,
    waiting = const Helper::Waiting as u8,
    cannot_start = const Helper::CannotStart as u8,
    not_allowed = const Helper::NotAllowed as u8,
    owner = const offset_of!(Layout, owner),
    is_temporary = const offset_of!(Layout, is_temporary),
    wants_temporary = const offset_of!(Layout, wants_temporary),
    gil_holder_state = const offset_of!(Layout, functions.gil_holder_state),
    this_thread = const offset_of!(Layout, functions.this_thread),
    wanted = const offset_of!(Layout, wanted),
    started = const offset_of!(Layout, started),
    finished = const offset_of!(Layout, finished),
    queued = const offset_of!(Layout, queued),
    result = const offset_of!(Layout, result),
    cannot_load = const offset_of!(Layout, cannot_load),
    serve = const offset_of!(Layout, serve),
    dlopen = const offset_of!(Layout, functions.dlopen),
    dlsym = const offset_of!(Layout, functions.dlsym),
    dlerror = const offset_of!(Layout, functions.dlerror),
    add_pending_call = const offset_of!(Layout, functions.add_pending_call),
    is_initialized = const offset_of!(Layout, functions.is_initialized),
    this_thread_state = const offset_of!(Layout, functions.this_thread_state),
    has_threads = const offset_of!(Layout, has_threads),
    helper = const offset_of!(Layout, helper),
    has_gil = const offset_of!(Layout, functions.has_gil),
    create_thread = const offset_of!(Layout, functions.create_thread),
    detach_thread = const offset_of!(Layout, functions.detach_thread),
    take_gil = const offset_of!(Layout, functions.take_gil),
    release_gil = const offset_of!(Layout, functions.release_gil),
    symbol = const offset_of!(Layout, symbol),
    library = const offset_of!(Layout, library),
    request = const offset_of!(Layout, request),
    reply = const offset_of!(Layout, reply),
);

unsafe extern "C" {
    static perftramp_stub: u8;
    static perftramp_stub_nothing: u8;
    static perftramp_stub_helper: u8;
    static perftramp_stub_queue: u8;
    static perftramp_stub_direct: u8;
    static perftramp_stub_end: u8;
}

/// The places at which the stub is entered, beside its start.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    /// The function that has the interpreter serve the mailbox in a pending call.
    Queue,
    /// The function that takes the GIL and serves the mailbox.
    Direct,
    /// The function that starts a helper thread, which waits for the GIL and serves the mailbox.
    StartHelper,
    /// A function that only returns.
    Nothing,
}

impl Entry {
    pub(super) fn offset(self) -> usize {
        offset(match self {
            Self::Queue => &raw const perftramp_stub_queue,
            Self::Direct => &raw const perftramp_stub_direct,
            Self::StartHelper => &raw const perftramp_stub_helper,
            Self::Nothing => &raw const perftramp_stub_nothing,
        })
    }
}

/// `None` if this processor cannot run it.
pub fn code() -> Option<&'static [u8]> {
    let length = offset(&raw const perftramp_stub_end);
    // SAFETY: the two labels enclose read-only data.
    let code = unsafe { std::slice::from_raw_parts(&raw const perftramp_stub, length) };
    is_x86_feature_detected!("xsave").then_some(code)
}

fn offset(label: *const u8) -> usize {
    label.addr() - (&raw const perftramp_stub).addr()
}
