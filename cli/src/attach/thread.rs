//! Stopping one thread with ptrace, for the few system calls that it takes to send it on a detour.
//!
//! Other threads run on, no signal is sent, and a signal that arrives is passed on. If we die, the
//! kernel lets the thread go.

use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, bail};
use libc::{c_int, c_uint, user_regs_struct as Registers};

use super::deadline::MOMENT;
use super::process::{Mapping, Process, SystemCall, refusal};
use super::x86_64::{self, Call, Entry, Stub};

/// The signals of faults, and the two with which glibc cancels threads and changes user ids. A detour
/// holds back all others.
const NEVER_HELD: [c_int; 8] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS, 32, 33];

const GET_RSEQ_CONFIGURATION: c_uint = 0x420f;

/// More than the few frames that wait for a lock take.
const MOST_STACK: u64 = 1 << 14;

/// A thread that is stopped until this is dropped.
pub struct Stopped {
    thread: u32,
    registers: Registers,
}

/// Runs `work` on the stopped thread. `None` if the thread has ended, or has not stopped by `deadline`.
pub fn while_stopped<T: Send>(
    process: &Process,
    thread: u32,
    deadline: Instant,
    work: impl FnOnce(&Stopped) -> Result<Option<T>> + Send,
) -> Result<Option<T>> {
    // A thread that does not stop cannot be let go, except by the end of the thread that traces it.
    let trace = || stop(process.pid, thread, deadline)?.map_or(Ok(None), |stopped| work(&stopped));
    std::thread::scope(|scope| scope.spawn(trace).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn stop(pid: u32, thread: u32, deadline: Instant) -> Result<Option<Stopped>> {
    match request(libc::PTRACE_SEIZE, thread, 0, 0) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Ok(None),
        seized => seized.map_err(|error| refusal(pid, thread, &error))?,
    }
    _ = request(libc::PTRACE_INTERRUPT, thread, 0, 0);
    loop {
        let mut status = 0;
        // SAFETY: `status` is a valid place for the result.
        let found =
            unsafe { libc::waitpid(thread as i32, &mut status, libc::__WALL | libc::WNOHANG) };
        let signal = libc::WSTOPSIG(status);
        match found {
            0 if Instant::now() < deadline => std::thread::sleep(MOMENT / 20),
            ..=0 => return Ok(None),
            _ if !libc::WIFSTOPPED(status) => return Ok(None),
            _ if status >> 16 != libc::PTRACE_EVENT_STOP => {
                // Any stop uses up the request for one.
                _ = request(libc::PTRACE_INTERRUPT, thread, 0, 0);
                _ = request(libc::PTRACE_CONT, thread, 0, signal as usize);
            }
            _ if signal != libc::SIGTRAP => {
                _ = request(libc::PTRACE_DETACH, thread, 0, 0);
                bail!("process {pid} is stopped; let it go on with `kill -CONT {pid}`");
            }
            _ => {
                let mut registers = MaybeUninit::<Registers>::uninit();
                let place = registers.as_mut_ptr() as usize;
                if request(libc::PTRACE_GETREGS, thread, 0, place).is_err() {
                    return Ok(None);
                }
                // SAFETY: the kernel has filled them in.
                let registers = unsafe { registers.assume_init() };
                return Ok(Some(Stopped { thread, registers }));
            }
        }
    }
}

impl Stopped {
    pub fn asleep_in(&self) -> Option<SystemCall> {
        x86_64::interrupted_call(&self.registers)
    }

    /// Whether the thread is on its own stack, with `bytes` to spare. A coroutine's stack, or a signal
    /// handler's, may end anywhere, with other data right below it.
    pub fn has_stack(&self, bytes: u64, mappings: &[Mapping]) -> bool {
        let (top, thread_block) = x86_64::stack_and_thread_pointers(&self.registers);
        mappings.iter().find(|it| it.addresses.contains(&top)).is_some_and(|mapping| {
            // glibc puts a thread's own data at the upper end of its stack.
            let is_own = (top..mapping.addresses.end).contains(&thread_block);
            mapping.is_first_stack || (is_own && top - mapping.addresses.start >= bytes)
        })
    }

    /// Whether the thread is inside a restartable sequence, as per-CPU allocators use. The kernel would
    /// not see it come back from a detour, and so would not restart it. Before Linux 5.13 we cannot tell.
    fn is_in_restartable_sequence(&self, process: &Process) -> Option<bool> {
        let word = |address: u64| {
            let mut bytes = [0; 8];
            process.read(address, &mut bytes).ok().map(|()| u64::from_ne_bytes(bytes))
        };
        // Its first word is the address of the thread's `struct rseq`, or zero.
        let mut configuration = [0_u64; 3];
        let (size, place) = (size_of_val(&configuration), configuration.as_mut_ptr() as usize);
        request(GET_RSEQ_CONFIGURATION, self.thread, size, place).ok()?;
        // That points to the current `struct rseq_cs`, which has the start and the length.
        let sequence = word(configuration[0].wrapping_add(8))?;
        let (start, length) = (word(sequence.wrapping_add(8))?, word(sequence.wrapping_add(16))?);
        Some(x86_64::instruction_pointer(&self.registers).wrapping_sub(start) < length)
    }

    /// Has the thread make `call` when it goes on. Returns the address of the detour's frame, or `None`
    /// if nothing has changed, because this is a bad moment or the thread has been killed.
    pub fn divert(&self, process: &Process, stub: Stub, call: &Call, caught: u64) -> Option<u64> {
        if self.is_in_restartable_sequence(process) == Some(true) {
            return None;
        }
        let mut mask = 0_u64;
        request(libc::PTRACE_GETSIGMASK, self.thread, 8, &raw mut mask as usize).ok()?;
        let detour = stub.detour(&self.registers, mask, caught, call);
        process.write(detour.address, &detour.frame).ok()?;
        self.set(&detour.registers)?;
        let held =
            mask | NEVER_HELD.iter().fold(u64::MAX, |all, signal| all & !(1 << (signal - 1)));
        _ = request(libc::PTRACE_SETSIGMASK, self.thread, 8, &raw const held as usize);
        Some(detour.address)
    }

    /// Abandons the call of the detour whose frame is at `frame`, which is asleep in libc. libc has to
    /// tidy up after a sleep, so it is woken and returns, but not to any address in `callers`.
    pub fn turn_back(
        &self,
        process: &Process,
        stub: Stub,
        frame: u64,
        callers: &[Range<u64>],
    ) -> Result<()> {
        let stack = x86_64::stack_of_call(&self.registers, frame);
        let mut bytes = vec![0; stack.end.saturating_sub(stack.start).min(MOST_STACK) as usize];
        process.read(stack.start, &mut bytes)?;
        for word in bytes.as_chunks_mut().0 {
            if callers.iter().any(|code| code.contains(&u64::from_ne_bytes(*word))) {
                *word = stub.entry(Entry::Abandon).to_ne_bytes();
            }
        }
        self.set(&x86_64::woken(&self.registers));
        process.write(stack.start, &bytes)
    }

    fn set(&self, registers: &Registers) -> Option<()> {
        request(libc::PTRACE_SETREGS, self.thread, 0, std::ptr::from_ref(registers) as usize).ok()
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        _ = request(libc::PTRACE_DETACH, self.thread, 0, 0);
    }
}

fn request(request: c_uint, thread: u32, address: usize, data: usize) -> io::Result<()> {
    // SAFETY: each caller in this file passes what its request takes; a pointer is to a live value.
    match unsafe { libc::ptrace(request, thread, address, data) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
