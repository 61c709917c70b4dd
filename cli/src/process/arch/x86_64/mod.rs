//! The only machine code and registers in this program.
//!
//! A stopped thread is sent on a detour, which calls one function and then puts the thread back by
//! itself, as a signal handler would. The detour starts with one write of the registers, and needs no
//! tracer after that. So whenever this program dies, the thread is either untouched or on its way back.

mod stub;
mod system_calls;

use libc::user_regs_struct as Registers;

pub use self::stub::{Entry, code};
use self::stub::{RED_ZONE, SYSCALL_LENGTH};
pub use self::system_calls::{Remainder, can_be_interrupted};
use crate::process::handle::{Process, SystemCall};

pub const PAGE: u64 = 4096;
const DIRECTION_FLAG: u64 = 1 << 10;
/// The kernel's results for a system call that it is going to start again. They differ in what a signal
/// handler does to that: it ends the call unless it has `SA_RESTART`, never ends it, or always does.
const ERESTARTSYS: i64 = -512;
const ERESTARTNOINTR: i64 = -513;
const ERESTARTNOHAND: i64 = -514;
/// The same as the last, for a sleep that goes on with the time that it has left.
const ERESTART_RESTARTBLOCK: i64 = -516;
const EINTR: i64 = -(libc::EINTR as i64);
/// `mov rax, SYS_rt_sigreturn; syscall`, to which a signal handler returns.
const SIGNAL_RETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];
/// In a signal's frame, how many words after the return address the segment registers are.
const SIGNAL_FRAME_SEGMENTS: usize = 24;
const USER_CODE_SEGMENT: u16 = 0x33;

/// The stub, at its address in the process.
#[derive(Clone, Copy)]
pub struct Stub {
    pub address: u64,
    pub code: &'static [u8],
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

/// The signals of a thread, as masks.
#[derive(Clone, Copy)]
pub struct Signals {
    pub blocked: u64,
    /// Those for which the process has a handler.
    pub caught: u64,
}

impl Stub {
    pub fn entry(self, entry: Entry) -> u64 {
        self.address + entry.offset() as u64
    }

    /// For a thread that has stopped with the registers `now`.
    pub fn detour(
        self,
        now: &Registers,
        signals: Signals,
        call: &Call,
        remainder: Option<&Remainder>,
    ) -> Detour {
        // The kernel would restart an interrupted system call as the thread goes on; now we must.
        let result = current_call(now).map(|(_, result)| result);
        let (rewind, rax) = match result {
            Some(ERESTART_RESTARTBLOCK) => (SYSCALL_LENGTH, libc::SYS_restart_syscall as u64),
            Some(ERESTARTSYS | ERESTARTNOINTR | ERESTARTNOHAND) => (SYSCALL_LENGTH, now.orig_rax),
            _ => (0, now.rax),
        };
        let can_wake = remainder.is_some() || (rewind != 0 && result != Some(ERESTARTNOINTR));
        let waking = if can_wake { signals.caught & !signals.blocked } else { 0 };
        let restarting_flag = if result == Some(ERESTARTSYS) { libc::SA_RESTART as u64 } else { 0 };
        let no_call = SystemCall { number: -1, arguments: [0; 6] };
        let words_at = |address: u64| {
            let data_at = address + 8 * stub::word::DATA as u64;
            let (rest, data) = remainder.map_or((no_call, Vec::new()), |it| it.placed_at(data_at));
            let words = [
                &[call.function, self.errno_location, call.returned, signals.blocked, waking][..],
                &[restarting_flag, rest.number as u64],
                &rest.arguments,
                &call.arguments,
                &[0],
                &data,
            ];
            words.concat()
        };
        let saved = [
            [rax, now.rbx, now.rcx, now.rdx, now.rsi, now.rdi, now.rbp, now.r8, now.r9].as_slice(),
            &[now.r10, now.r11, now.r12, now.r13, now.r14, now.r15, now.eflags, now.rip - rewind],
        ]
        .concat();
        let saved_at = now.rsp - RED_ZONE - size_of_val(&*saved) as u64;
        let address = saved_at - size_of_val(&*words_at(0)) as u64;
        let mut words = words_at(address);
        words[stub::word::SAVED_REGISTERS] = saved_at;
        let registers = Registers {
            rip: self.address,
            rsp: address,
            rbx: address,
            orig_rax: u64::MAX,
            eflags: now.eflags & !DIRECTION_FLAG,
            ..*now
        };
        let frame = words.into_iter().chain(saved).flat_map(u64::to_ne_bytes).collect();
        Detour { address, frame, registers }
    }
}

pub fn stack_and_thread_pointers(now: &Registers) -> (u64, u64) {
    (now.rsp, now.fs_base)
}

pub fn instruction_pointer(now: &Registers) -> u64 {
    now.rip
}

/// The system call that a stopped thread is returning from, and its result.
fn current_call(now: &Registers) -> Option<(SystemCall, i64)> {
    let (number, arguments) =
        (now.orig_rax as i64, [now.rdi, now.rsi, now.rdx, now.r10, now.r8, now.r9]);
    (number >= 0).then_some((SystemCall { number, arguments }, now.rax as i64))
}

/// The system call in which a thread was asleep until it was stopped.
pub fn interrupted_call(now: &Registers) -> Option<SystemCall> {
    let interruptions = [ERESTARTSYS, ERESTARTNOINTR, ERESTARTNOHAND, ERESTART_RESTARTBLOCK, EINTR];
    current_call(now).filter(|(_, result)| interruptions.contains(result)).map(|(call, _)| call)
}

/// What is left of a transfer that the stop has cut short.
pub fn remainder(process: &Process, now: &Registers) -> Option<Remainder> {
    let (call, done) = current_call(now).filter(|&(_, result)| result > 0)?;
    Remainder::of(process, call, done as u64)
}

/// If the stop has ended a call with `EINTR`, the registers with which it is repeated instead.
pub fn with_call_repeated(now: &Registers) -> Option<Registers> {
    let (call, result) = current_call(now)?;
    (result == EINTR && system_calls::should_be_repeated(call))
        .then_some(Registers { rax: ERESTARTNOHAND as u64, ..*now })
}

/// The registers with which a thread's sleep ends as if by a signal.
pub fn woken(now: &Registers) -> Registers {
    Registers { rax: EINTR as u64, orig_rax: u64::MAX, ..*now }
}

/// Whether `stack` holds the frame that the kernel makes to run a signal handler.
pub fn has_signal_frame(process: &Process, stack: &[u64]) -> bool {
    stack.windows(SIGNAL_FRAME_SEGMENTS + 1).any(|frame| {
        let mut code = [0; SIGNAL_RETURN.len()];
        frame[SIGNAL_FRAME_SEGMENTS] as u16 == USER_CODE_SEGMENT
            && process.read(frame[0], &mut code).is_ok()
            && code == SIGNAL_RETURN
    })
}

/// Whether a thread runs with a shadow stack, which the end of a detour would offend.
pub fn has_shadow_stack(status: impl Fn(&str) -> Option<String>) -> bool {
    status("x86_Thread_features").is_some_and(|features| features.contains("shstk"))
}
