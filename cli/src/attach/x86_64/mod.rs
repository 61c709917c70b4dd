//! The only machine code and registers in this program.
//!
//! A stopped thread is sent on a detour, which calls one function and then puts the thread back by
//! itself, as a signal handler would. The detour starts with one write of the registers, and needs no
//! tracer after that. So whenever this program dies, the thread is either untouched or on its way back.

mod stub;

use std::ops::Range;

use libc::user_regs_struct as Registers;

pub use self::stub::{Entry, code};
use self::stub::{RED_ZONE, SYSCALL_LENGTH, VECTOR_BYTES};
use super::process::SystemCall;

pub const PAGE: u64 = 4096;
const DIRECTION_FLAG: u64 = 1 << 10;
/// The kernel's results for a system call that it is going to start again.
const RESTARTS: [i64; 3] = [-512, -513, -514];
const RESUMES: i64 = -516;
/// The one of them that no signal turns into `EINTR`.
const ALWAYS_RESTARTS: i64 = -513;

/// The stub, at its address in the process.
#[derive(Clone, Copy)]
pub struct Stub {
    pub address: u64,
    pub errno_location: u64,
}

/// A function to call on a detour.
pub struct Call {
    pub function: u64,
    pub arguments: [u64; 6],
    /// The address of a byte to set once it has returned, or zero.
    pub returned: u64,
}

/// What to write to a thread's stack, at `address`, and then to its registers.
pub struct Detour {
    pub address: u64,
    pub frame: Vec<u8>,
    pub registers: Registers,
}

impl Stub {
    pub fn entry(self, entry: Entry) -> u64 {
        self.address + entry.offset() as u64
    }

    /// For a thread that has stopped with `now` and `signal_mask`, and has handlers for `caught`.
    pub fn detour(self, now: &Registers, signal_mask: u64, caught: u64, call: &Call) -> Detour {
        // The kernel would restart an interrupted system call as the thread goes on; now we must.
        let (rewind, rax) = match now.rax as i64 {
            _ if (now.orig_rax as i64) < 0 => (0, now.rax),
            RESUMES => (SYSCALL_LENGTH, libc::SYS_restart_syscall as u64),
            result if RESTARTS.contains(&result) => (SYSCALL_LENGTH, now.orig_rax),
            _ => (0, now.rax),
        };
        let can_wake = rewind != 0 && now.rax as i64 != ALWAYS_RESTARTS;
        let waking = if can_wake { caught & !signal_mask } else { 0 };
        let words = [
            &[call.function, self.errno_location, call.returned, signal_mask, waking][..],
            &call.arguments,
            &[rax, now.rbx, now.rcx, now.rdx, now.rsi, now.rdi, now.rbp, now.r8, now.r9, now.r10],
            &[now.r11, now.r12, now.r13, now.r14, now.r15, now.eflags, now.rip - rewind],
        ];
        let frame: Vec<_> = words.concat().into_iter().flat_map(u64::to_ne_bytes).collect();
        let address = now.rsp - RED_ZONE - frame.len() as u64;
        let registers = Registers {
            rip: self.address,
            rsp: address,
            rbx: address,
            orig_rax: u64::MAX,
            eflags: now.eflags & !DIRECTION_FLAG,
            ..*now
        };
        Detour { address, frame, registers }
    }
}

/// The stack of the function that a thread is in, on the detour whose frame is at `frame`.
pub fn stack_of_call(now: &Registers, frame: u64) -> Range<u64> {
    now.rsp..((frame - u64::from(VECTOR_BYTES)) & !63) - 16
}

pub fn stack_and_thread_pointers(now: &Registers) -> (u64, u64) {
    (now.rsp, now.fs_base)
}

pub fn instruction_pointer(now: &Registers) -> u64 {
    now.rip
}

/// The registers with which a thread's sleep ends as if by a signal.
pub fn woken(now: &Registers) -> Registers {
    Registers { rax: -libc::EINTR as u64, orig_rax: u64::MAX, ..*now }
}

/// The system call in which a thread was asleep until it was stopped.
pub fn interrupted_call(now: &Registers) -> Option<SystemCall> {
    let (number, result) = (now.orig_rax as i64, now.rax as i64);
    let was_asleep =
        RESTARTS.contains(&result) || [RESUMES, -i64::from(libc::EINTR)].contains(&result);
    (number >= 0 && was_asleep)
        .then_some(SystemCall { number, arguments: [now.rdi, now.rsi, now.rdx] })
}

/// Whether a thread runs with a shadow stack, which the end of a detour would offend.
pub fn has_shadow_stack(status: impl Fn(&str) -> Option<String>) -> bool {
    status("x86_Thread_features").is_some_and(|features| features.contains("shstk"))
}
