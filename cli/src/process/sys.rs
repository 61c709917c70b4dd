//! Safe functions for the few system calls that nix does not wrap, or wraps only for named signals. A
//! traced thread can also receive real-time signals, and they must be passed on.

#![allow(unsafe_code)]

use libc::{PTRACE_GET_RSEQ_CONFIGURATION, c_int};
use nix::errno::Errno;

const KCMP_VM: c_int = 1;

/// What a traced thread is doing.
pub enum TraceeState {
    Running,
    /// It has stopped because its tracer asked it to.
    Interrupted,
    /// It is about to handle this signal.
    ReceivingSignal(c_int),
    /// Its process is stopped, as by `SIGSTOP`.
    GroupStopped,
    Ended,
}

/// This does not consume the report of a stop, so the thread still gets its signal if the tracer ends.
pub fn tracee_state(thread: u32) -> TraceeState {
    let flags = libc::WSTOPPED | libc::WEXITED | libc::WNOHANG | libc::WNOWAIT | libc::__WALL;
    // SAFETY: all zeros is a valid `siginfo_t`, and the kernel writes only to this local one. The fields
    // that are read are integers, which `waitid` either sets or leaves zero.
    let (result, reporter, code, status) = unsafe {
        let mut report: libc::siginfo_t = std::mem::zeroed();
        let result = libc::waitid(libc::P_PID, thread, &mut report, flags);
        (result, report.si_pid(), report.si_code, report.si_status())
    };
    match (status >> 8, status & 0xff) {
        _ if result == 0 && reporter == 0 => TraceeState::Running,
        _ if result != 0 || code != libc::CLD_TRAPPED => TraceeState::Ended,
        (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => TraceeState::Interrupted,
        (libc::PTRACE_EVENT_STOP, _) => TraceeState::GroupStopped,
        (_, signal) => TraceeState::ReceivingSignal(signal),
    }
}

/// Resumes a stopped thread, which then handles `signal`.
pub fn resume_with_signal(thread: u32, signal: c_int) {
    // SAFETY: the kernel takes no argument of this request as a pointer.
    unsafe { libc::ptrace(libc::PTRACE_CONT, thread, 0_usize, signal as usize) };
}

pub fn signal_mask(thread: u32) -> Option<u64> {
    let mut mask = 0_u64;
    // SAFETY: this function passes a local variable and its size, and the kernel writes no more.
    let result =
        unsafe { libc::ptrace(libc::PTRACE_GETSIGMASK, thread, size_of_val(&mask), &raw mut mask) };
    (result == 0).then_some(mask)
}

pub fn set_signal_mask(thread: u32, mask: u64) {
    // SAFETY: this function passes a local variable and its size, and the kernel only reads it.
    unsafe { libc::ptrace(libc::PTRACE_SETSIGMASK, thread, size_of_val(&mask), &raw const mask) };
}

/// The address of a stopped thread's `struct rseq`. `None` if it has none, and before Linux 5.13.
pub fn rseq_address(thread: u32) -> Option<u64> {
    let mut configuration = [0_u64; 3];
    let size = size_of_val(&configuration);
    // SAFETY: this function passes a local array and its size, and the kernel writes no more.
    unsafe { libc::ptrace(PTRACE_GET_RSEQ_CONFIGURATION, thread, size, &raw mut configuration) };
    Some(configuration[0]).filter(|&address| address != 0)
}

/// Whether two processes use the same memory. It fails if the kernel was built without `kcmp`.
pub fn share_memory(one: u32, other: u32) -> nix::Result<bool> {
    // SAFETY: the kernel takes no argument of this comparison as a pointer.
    let order = unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) };
    Errno::result(order).map(|order| order == 0)
}
