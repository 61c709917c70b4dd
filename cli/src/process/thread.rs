//! Stopping one thread with ptrace, for the few system calls that it takes to send it on a detour.
//!
//! Other threads run on, no signal is sent, and a signal that arrives is passed on. If we die, the
//! kernel lets the thread go.

use std::io;
use std::mem::MaybeUninit;
use std::time::Instant;

use anyhow::{Result, bail};
use libc::{c_int, c_uint, user_regs_struct as Registers};
use nix::sys::signal::{SigHandler, Signal, signal};

use super::arch::{self, Call, Entry, Remainder, Signals, Stub};
use super::deadline::POLL_INTERVAL;
use super::handle::{Activity, Mapping, Process, SystemCall, refusal};
use super::info;

/// The signals of faults, and the two with which glibc cancels threads and changes user ids. A detour
/// holds back all others.
const NEVER_HELD: [c_int; 8] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP, libc::SIGSYS, 32, 33];

const GET_RSEQ_CONFIGURATION: c_uint = 0x420f;

/// The stack that a detour needs for its frame and the vector registers.
const STACK_FOR_DETOUR: u64 = 4 << 10;
/// How much of a stack is searched for the frame of a signal handler.
const STACK_TO_SEARCH: u64 = 256 << 10;

/// A thread that is stopped until this is dropped.
pub struct Stopped<'a> {
    process: &'a Process,
    thread: u32,
    registers: Registers,
    signals: Signals,
    /// The mapping that holds its stack pointer.
    stack: Option<&'a Mapping>,
    stack_limit: u64,
}

/// What a stopped thread is to do when it goes on.
pub enum Action {
    Resume,
    /// Make this call first, if the thread has so many bytes of stack to spare.
    Call(Call, u64),
    /// End its sleep with `EINTR`.
    Wake,
}

/// Stops `thread`, and lets it go on with the action that `decide` chooses. Returns whether it does so:
/// the thread may have ended, may not stop by `deadline`, or may be unable to make a call just now.
pub fn interrupt(
    process: &Process,
    thread: u32,
    stub: Stub,
    deadline: Instant,
    decide: impl FnOnce(&Stopped) -> Result<Action> + Send,
) -> Result<bool> {
    // All that is slow to find out is read before the thread is stopped.
    let (mappings, caught, stack_limit) =
        (process.mappings()?, process.caught_signals(), process.stack_limit());
    let trace = || {
        let is_harmless = match process.activity(thread) {
            Some(Activity::Blocked(call)) => arch::can_be_interrupted(call),
            activity => activity.is_some(),
        };
        if !is_harmless {
            return Ok(false);
        }
        let Some(registers) = stop(process.pid, thread, deadline)? else { return Ok(false) };
        let top = arch::stack_and_thread_pointers(&registers).0;
        let stack = mappings.iter().find(|mapping| mapping.addresses.contains(&top));
        let signals = Signals { blocked: 0, caught };
        Stopped { process, thread, registers, signals, stack, stack_limit }.act(stub, decide)
    };
    // SAFETY: this program has no handler for the signal. If Ctrl-Z suspended us now, the thread would
    // stay stopped.
    let earlier = unsafe { signal(Signal::SIGTSTP, SigHandler::SigIgn) }?;
    // A thread that does not stop cannot be let go, except by the end of the thread that traces it.
    let result = std::thread::scope(|scope| scope.spawn(trace).join());
    // SAFETY: as above.
    unsafe { signal(Signal::SIGTSTP, earlier) }?;
    result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn stop(pid: u32, thread: u32, deadline: Instant) -> Result<Option<Registers>> {
    match request(libc::PTRACE_SEIZE, thread, 0, 0) {
        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => return Ok(None),
        // A thread that is ending cannot be traced.
        Err(_) if info::has_ended(thread) => return Ok(None),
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
            0 if Instant::now() < deadline => std::thread::sleep(POLL_INTERVAL / 20),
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
                return Ok(Some(unsafe { registers.assume_init() }));
            }
        }
    }
}

impl Stopped<'_> {
    pub fn asleep_in(&self) -> Option<SystemCall> {
        arch::interrupted_call(&self.registers)
    }

    pub fn instruction_pointer(&self) -> u64 {
        arch::instruction_pointer(&self.registers)
    }

    /// Whether the thread is in a C signal handler, which may have interrupted `malloc`. A frame on the
    /// stack may be left from an earlier signal, so the thread must also be blocking one, as a handler does.
    pub fn is_in_signal_handler(&self) -> bool {
        let top = arch::stack_and_thread_pointers(&self.registers).0 & !7;
        let Some(stack) = self.stack.filter(|_| self.signals.blocked & self.signals.caught != 0)
        else {
            return false;
        };
        let mut bytes = vec![0; (stack.addresses.end - top).min(STACK_TO_SEARCH) as usize];
        self.process.read(top, &mut bytes).is_ok() && {
            let words: Vec<_> =
                bytes.as_chunks().0.iter().map(|&it| u64::from_ne_bytes(it)).collect();
            arch::has_signal_frame(self.process, &words)
        }
    }

    fn act(mut self, stub: Stub, decide: impl FnOnce(&Self) -> Result<Action>) -> Result<bool> {
        let blocked = &raw mut self.signals.blocked as usize;
        if request(libc::PTRACE_GETSIGMASK, self.thread, 8, blocked).is_err() {
            return Ok(false);
        }
        if let Some(repeated) = arch::with_call_repeated(&self.registers) {
            self.set(&repeated);
            self.registers = repeated;
        }
        let remainder = arch::remainder(self.process, &self.registers);
        let action = decide(&self);
        let divert = |call, stack| self.divert(stub, call, stack, remainder.as_ref()).is_some();
        let is_done = match &action {
            Ok(Action::Call(call, stack)) => divert(call, *stack),
            Ok(Action::Wake) if self.asleep_in().is_some() => {
                self.set(&arch::woken(&self.registers)).is_some()
            }
            _ => false,
        };
        if !is_done && remainder.is_some() {
            let nothing =
                Call { function: stub.entry(Entry::Nothing), arguments: [0; 6], returned: 0 };
            self.divert(stub, &nothing, 0, remainder.as_ref());
        }
        action.map(|_| is_done)
    }

    /// Whether the thread is on its own stack, with `bytes` to spare. A coroutine's stack, or a signal
    /// handler's, may end anywhere, with other data right below it.
    fn has_stack(&self, bytes: u64) -> bool {
        let (top, thread_block) = arch::stack_and_thread_pointers(&self.registers);
        self.stack.is_some_and(|Mapping { addresses, is_first_stack, .. }| match is_first_stack {
            true => addresses.end - top + bytes <= self.stack_limit,
            // glibc puts a thread's own data at the upper end of its stack.
            false => (top..addresses.end).contains(&thread_block) && top - addresses.start >= bytes,
        })
    }

    /// Whether the thread is inside a restartable sequence, as per-CPU allocators use. The kernel would
    /// not see it come back from a detour, and so would not restart it. Before Linux 5.13 we cannot tell.
    fn is_in_restartable_sequence(&self) -> Option<bool> {
        let word = |address| self.process.read_word(address).ok();
        // Its first word is the address of the thread's `struct rseq`, or zero.
        let mut configuration = [0_u64; 3];
        let (size, place) = (size_of_val(&configuration), configuration.as_mut_ptr() as usize);
        request(GET_RSEQ_CONFIGURATION, self.thread, size, place).ok()?;
        // That points to the current `struct rseq_cs`, which has the start and the length.
        let sequence = word(configuration[0].wrapping_add(8))?;
        let (start, length) = (word(sequence.wrapping_add(8))?, word(sequence.wrapping_add(16))?);
        Some(self.instruction_pointer().wrapping_sub(start) < length)
    }

    /// Has the thread make `call` when it goes on. `None` if nothing has changed, because this is a bad
    /// moment or the thread has been killed.
    fn divert(
        &self,
        stub: Stub,
        call: &Call,
        stack: u64,
        remainder: Option<&Remainder>,
    ) -> Option<()> {
        let detour = stub.detour(&self.registers, self.signals, call, remainder);
        let needed = detour.frame.len() as u64 + STACK_FOR_DETOUR + stack;
        if !self.has_stack(needed) || self.is_in_restartable_sequence() == Some(true) {
            return None;
        }
        // This fails if the process has started another program, so it comes first.
        self.process.write(detour.address, &detour.frame).ok()?;
        self.write_stub(stub)?;
        self.set(&detour.registers)?;
        let others = NEVER_HELD.iter().fold(u64::MAX, |all, signal| all & !(1 << (signal - 1)));
        let held = self.signals.blocked | others;
        _ = request(libc::PTRACE_SETSIGMASK, self.thread, 8, &raw const held as usize);
        Some(())
    }

    /// Writes the words of the stub that are not there yet. Only a tracer may write to code.
    fn write_stub(&self, stub: Stub) -> Option<()> {
        let mut present = vec![0; stub.code.len()];
        self.process.read(stub.address, &mut present).ok()?;
        let pairs = stub.code.as_chunks().0.iter().zip(present.as_chunks::<8>().0);
        for ((word, _), address) in
            pairs.zip((stub.address..).step_by(8)).filter(|((new, old), _)| new != old)
        {
            request(
                libc::PTRACE_POKETEXT,
                self.thread,
                address as usize,
                usize::from_ne_bytes(*word),
            )
            .ok()?;
        }
        Some(())
    }

    fn set(&self, registers: &Registers) -> Option<()> {
        request(libc::PTRACE_SETREGS, self.thread, 0, std::ptr::from_ref(registers) as usize).ok()
    }
}

impl Drop for Stopped<'_> {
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
