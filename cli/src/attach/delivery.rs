//! Getting a request served at a safe point of the interpreter, within a time limit.
//!
//! There are two routes. A main thread that runs Python is made to call `Py_AddPendingCall`, which
//! allocates nothing, and serves the request between two bytecodes. But only the main thread runs
//! pending calls, and it may sleep for hours. So a Python thread that is asleep is made to take the GIL
//! and serve the request there, much as Python runs a signal handler, and then sleeps on.
//!
//! Where there are other threads, the sleeper only starts a helper thread for that. The GIL may be long
//! in coming, and another thread would meanwhile take the signals that are meant to wake the sleeper.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::deadline::{Deadline, MOMENT, wait};
use super::mailbox::{self, Layout, Mailbox};
use super::process::{Process, SystemCall};
use super::target::Target;
use super::thread::while_stopped;
use super::x86_64::{self, Call, Entry, Stub};

/// A thread that is seen in the same system call twice, this far apart, counts as asleep.
const ROUND: Duration = Duration::from_millis(5);
/// How many rounds the main thread has before others are tried.
const MAIN_ROUNDS: u32 = 20;
/// How long a request that has started may take beyond the time limit.
const GRACE: Duration = Duration::from_secs(2);
/// The stack that a thread must have left to make one small call, and to load and start the library.
const STACK_TO_CALL: u64 = 16 << 10;
const STACK_TO_SERVE: u64 = 64 << 10;

pub struct Courier<'a> {
    process: &'a Process,
    target: &'a Target,
    stub: Stub,
    deadline: Deadline,
}

impl<'a> Courier<'a> {
    pub fn new(process: &'a Process, target: &'a Target, deadline: Deadline) -> Result<Self> {
        let usable = x86_64::code().filter(|_| !x86_64::has_shadow_stack(|it| process.status(it)));
        let code = usable.context(
            "attaching needs a processor with XSAVE and a process without a shadow stack; start it \
             with `perftramp run`",
        )?;
        let stub =
            Stub { address: target.install(process, code)?, errno_location: target.errno_location };
        Ok(Self { process, target, stub, deadline })
    }

    /// The library's result and text. `None` if time ran out, and the request has been taken back.
    pub fn deliver(&self, library: &Path, request: &[u8]) -> Result<Option<(i32, String)>> {
        let Some(mailbox) = self.mailbox()? else { return Ok(None) };
        // An earlier run may have been killed, and have left its request.
        mailbox.withdraw()?;
        if !self.deadline.wait(|| Ok(!mailbox.is_busy()?))? {
            return Ok(None);
        }
        let before = mailbox.served()?;
        let is_served = || Ok(mailbox.served()? != before);
        mailbox.post(self.target, library, request)?;
        let sent = self.send(&mailbox, is_served);
        mailbox.withdraw()?;
        sent?;
        if !wait(GRACE, || Ok(!mailbox.is_busy()?))? {
            bail!(
                "process {} has started on the request but not finished; run this again to see how \
                 it stands",
                self.process.pid
            );
        }
        is_served()?.then(|| mailbox.answer()).transpose()
    }

    fn mailbox(&self) -> Result<Option<Mailbox<'a>>> {
        let (rights, size) = (libc::PROT_READ | libc::PROT_WRITE, size_of::<Layout>() as u64);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let arguments = [mailbox::ADDRESS, size, rights as u64, flags as u64, u64::MAX, 0];
        let call = Call { function: self.target.mmap, arguments, returned: 0 };
        let mut is_asked = false;
        loop {
            let found = Mailbox::find(self.process)?;
            if found.is_some() || self.deadline.has_passed() {
                return Ok(found);
            }
            let main = self.process.pid;
            is_asked = is_asked || self.divert(main, &call, STACK_TO_CALL, |_| true)?.is_some();
            sleep(if is_asked { MOMENT } else { ROUND });
        }
    }

    fn send(&self, mailbox: &Mailbox, is_served: impl Fn() -> Result<bool>) -> Result<()> {
        let main = self.process.pid;
        let (mut earlier, mut tried) = (HashMap::new(), HashSet::new());
        for round in 0.. {
            let threads = if round < MAIN_ROUNDS { vec![main] } else { self.process.threads() };
            let sleeps: HashMap<_, _> = (threads.into_iter())
                .filter_map(|thread| Some((thread, self.process.blocked_in(thread)?)))
                .filter(|&(_, call)| self.target.is_safe_sleep(call))
                .collect();
            // A thread that Python does not know declines, and is left alone from then on.
            let sleeper = (sleeps.iter()).find(|&(thread, call)| {
                earlier.get(thread) == Some(call) && !tried.contains(thread)
            });
            if let Some((&thread, _)) = sleeper {
                tried.extend(self.serve_on(mailbox, thread)?.then_some(thread));
            } else if round == 2 * MAIN_ROUNDS || (round > 0 && !mailbox.is_queued()?) {
                // Once we do so regardless: a restart of the interpreter empties its queue.
                self.queue(mailbox)?;
            }
            earlier = sleeps;
            let pause = if round < 2 * MAIN_ROUNDS { ROUND } else { 10 * ROUND };
            let is_started = || Ok(mailbox.is_busy()? || is_served()?);
            if mailbox.has_helper()? || wait(pause, is_started)? || self.deadline.has_passed() {
                break;
            }
        }
        self.deadline.wait(is_served).map(drop)
    }

    /// Returns whether the thread was still asleep, and so has had its turn.
    fn serve_on(&self, mailbox: &Mailbox, thread: u32) -> Result<bool> {
        mailbox.expect_return()?;
        let mut was_asleep = false;
        let is_safe = |call: Option<_>| {
            was_asleep = call.is_some_and(|call| self.target.is_safe_sleep(call));
            was_asleep
        };
        let call = with_mailbox(self.stub.entry(Entry::Direct));
        if self.divert(thread, &call, STACK_TO_SERVE, is_safe)?.is_some() {
            // Stopping it while it waits for the GIL would make the kernel forget its sleep's time limit.
            self.deadline.wait(|| mailbox.has_returned())?;
        }
        Ok(was_asleep)
    }

    fn queue(&self, mailbox: &Mailbox) -> Result<()> {
        let main = self.process.pid;
        mailbox.expect_return()?;
        let call = with_mailbox(self.stub.entry(Entry::Queue));
        let Some(frame) = self.divert(main, &call, STACK_TO_CALL, |_| true)? else {
            return Ok(());
        };
        // The function takes the queue's lock, which the thread itself may have held when we stopped it.
        // That is its only way to sleep, and it has changed nothing by then. Only we can free it, so
        // Ctrl-C does not end this wait.
        let is_stuck =
            |call: Option<SystemCall>| call.is_some_and(|it| it.number == libc::SYS_futex);
        let limit = self.deadline.time + GRACE;
        while !wait(ROUND, || mailbox.has_returned())? && Instant::now() < limit {
            let turn_back = || {
                while_stopped(self.process, main, limit, |stopped| {
                    let is_stuck = is_stuck(stopped.asleep_in()) && !mailbox.has_returned()?;
                    let code = &self.target.python_code;
                    is_stuck
                        .then(|| stopped.turn_back(self.process, self.stub, frame, code))
                        .transpose()
                })
            };
            if is_stuck(self.process.blocked_in(main)) && turn_back()?.is_some() {
                mailbox.forget_queued()?;
            }
        }
        Ok(())
    }

    fn divert(
        &self,
        thread: u32,
        call: &Call,
        stack: u64,
        accept: impl FnOnce(Option<SystemCall>) -> bool + Send,
    ) -> Result<Option<u64>> {
        let (mappings, caught) = (self.process.mappings()?, self.process.caught_signals());
        while_stopped(self.process, thread, self.deadline.time, |stopped| {
            let accepted = accept(stopped.asleep_in()) && stopped.has_stack(stack, &mappings);
            Ok(accepted.then(|| stopped.divert(self.process, self.stub, call, caught)).flatten())
        })
    }
}

fn with_mailbox(function: u64) -> Call {
    Call { function, arguments: [mailbox::ADDRESS, 0, 0, 0, 0, 0], returned: mailbox::RETURNED }
}
