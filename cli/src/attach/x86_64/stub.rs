//! The code that runs in the other process. It is position-independent, and refers to nothing but a
//! detour's frame and the mailbox.

use std::arch::global_asm;
use std::mem::offset_of;

use crate::attach::mailbox::{ADDRESS, Layout, TEXT};

/// The bytes below the stack pointer that a function may be using.
pub const RED_ZONE: u64 = 128;
pub const SYSCALL_LENGTH: u64 = 2;
/// What `xsave` stores of the x87, SSE, AVX and AVX-512 registers, and where its header is.
pub const VECTOR_BYTES: u32 = 2688;
const VECTOR_PARTS: u32 = 0xe7;
const VECTOR_HEADER: u32 = 512;

/// The words of a detour's frame, on the thread's stack. The registers to go back to follow them.
mod word {
    pub const FUNCTION: usize = 0;
    pub const ERRNO_LOCATION: usize = 1;
    pub const RETURNED: usize = 2;
    pub const SIGNAL_MASK: usize = 3;
    /// The signals that end the system call which the thread is to repeat, if there is one.
    pub const WAKING: usize = 4;
    pub const ARGUMENTS: usize = 5;
    pub const RAX: usize = 11;
    pub const RIP: usize = RAX + 16;
}

global_asm!(
    ".pushsection .rodata",
    ".globl perftramp_stub, perftramp_stub_abandon, perftramp_stub_queue, perftramp_stub_direct",
    ".globl perftramp_stub_end",
    // The detour. rbx and rsp point to its frame.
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
    // From here on only rbx is relied on.
    "22:",
    "lea rax, [rbx - {vector_bytes}]",
    "and rax, -64",
    "lea rsp, [rax - 16]",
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
    // A handled signal that came meanwhile would have ended the thread's sleep, and so it must.
    "mov rdi, rsp",
    "mov esi, 8",
    "mov eax, {sigpending}",
    "syscall",
    "mov rax, [rbx + 8*{waking}]",
    "and rax, [rsp]",
    "jz 3f",
    "add qword ptr [rbx + 8*{saved_rip}], {syscall_length}",
    "mov qword ptr [rbx + 8*{saved_rax}], -{eintr}",
    "3:",
    "mov edi, {set_mask}",
    "lea rsi, [rbx + 8*{signal_mask}]",
    "xor edx, edx",
    "mov r10d, 8",
    "mov eax, {sigprocmask}",
    "syscall",
    "lea rsp, [rbx + 8*{saved_rax}]",
    ".irp register, rax, rbx, rcx, rdx, rsi, rdi, rbp, r8, r9, r10, r11, r12, r13, r14, r15",
    "pop \\register",
    ".endr",
    "popfq",
    "ret {red_zone}",

    // Where a call that `queue` has made returns to if it is abandoned.
    "perftramp_stub_abandon:",
    "movabs rbx, {frame_place}",
    "mov rbx, [rbx]",
    "jmp 22b",

    // The three functions below take the mailbox. This one may interrupt any instruction.
    "perftramp_stub_queue:",
    "mov [rdi + {frame}], rbx",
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

    // For a Python thread that is asleep.
    "perftramp_stub_direct:",
    "push rbx",
    "mov rbx, rdi",
    "call [rbx + {is_initialized}]",
    "test eax, eax",
    "jz 5f",
    "call [rbx + {this_thread_state}]",
    "test rax, rax",
    "jz 5f",
    "cmp byte ptr [rbx + {has_threads}], 0",
    "je 24f",
    "call [rbx + {has_gil}]",
    "test eax, eax",
    "jz 24f",
    "push rax",
    "push rax",
    "mov rdi, rsp",
    "xor esi, esi",
    "lea rdx, [rip + 23f]",
    "mov rcx, rbx",
    "call [rbx + {create_thread}]",
    "pop rdi",
    "pop rcx",
    "test eax, eax",
    "jnz 24f",
    "call [rbx + {detach_thread}]",
    "mov byte ptr [rbx + {has_helper}], 1",
    "jmp 5f",

    // The helper thread, which inherits the detour's signal mask.
    "23:",
    "push rbx",
    "mov rbx, rdi",
    "24:",
    "call [rbx + {take_gil}]",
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
    "ret",

    // The pending call. It and the rest run with the GIL held.
    "6:",
    "mov byte ptr [rdi + {queued}], 0",
    "7:",
    "push rbx",
    "mov rbx, rdi",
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
    "9:",
    "mov rax, [rbx + {started}]",
    "mov [rbx + {finished}], rax",
    "jmp 5b",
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
    saved_rax = const word::RAX,
    saved_rip = const word::RIP,
    sigpending = const libc::SYS_rt_sigpending,
    sigprocmask = const libc::SYS_rt_sigprocmask,
    set_mask = const libc::SIG_SETMASK,
    eintr = const libc::EINTR,
    now = const libc::RTLD_NOW,
    text = const TEXT,
    frame = const offset_of!(Layout, frame),
    frame_place = const ADDRESS + offset_of!(Layout, frame) as u64,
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
    has_helper = const offset_of!(Layout, has_helper),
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
    static perftramp_stub_abandon: u8;
    static perftramp_stub_queue: u8;
    static perftramp_stub_direct: u8;
    static perftramp_stub_end: u8;
}

/// The places at which the stub is entered, beside its start.
#[derive(Clone, Copy)]
pub enum Entry {
    /// The function that has the interpreter serve the mailbox in a pending call.
    Queue,
    /// The function that takes the GIL and serves the mailbox, or starts a helper thread to do so.
    Direct,
    /// The return address that ends the detour of a thread that is inside `Queue`.
    Abandon,
}

impl Entry {
    pub(super) fn offset(self) -> usize {
        offset(match self {
            Self::Queue => &raw const perftramp_stub_queue,
            Self::Direct => &raw const perftramp_stub_direct,
            Self::Abandon => &raw const perftramp_stub_abandon,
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
