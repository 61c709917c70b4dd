//! Getting a request served at a safe point of the interpreter, within a time limit.
//!
//! There are two routes. A main thread that runs Python is made to call `Py_AddPendingCall`, which
//! allocates nothing, and serves the request between two bytecodes. But only the main thread runs
//! pending calls, and it may sleep for hours. So a Python thread that is asleep is made to take the GIL
//! and serve the request there, much as Python runs a signal handler, and then sleeps on.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::MOMENT;
use super::mailbox::{self, Layout, Mailbox};
use super::process::{Process, SystemCall};
use super::target::Target;
use super::thread::while_stopped;
use super::x86_64::{self, Call, Stub};

/// A thread that is seen in the same system call twice, this far apart, counts as asleep.
const ROUND: Duration = Duration::from_millis(5);
/// How many rounds the main thread has before others are tried.
const MAIN_ROUNDS: u32 = 20;
/// How long a request that has started may take beyond the time limit.
const GRACE: Duration = Duration::from_secs(2);

pub struct Courier<'a> {
    process: &'a Process,
    target: &'a Target,
    stub: Stub,
    deadline: Instant,
}

impl<'a> Courier<'a> {
    pub fn new(process: &'a Process, target: &'a Target, deadline: Instant) -> Result<Self> {
        let usable = Stub::code().filter(|_| !x86_64::has_shadow_stack(|it| process.status(it)));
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
        if !wait(self.deadline, || Ok(!mailbox.is_busy()?))? {
            return Ok(None);
        }
        let before = mailbox.served()?;
        let is_served = || Ok(mailbox.served()? != before);
        mailbox.post(self.target, library, request)?;
        let sent = self.send(&mailbox, is_served);
        mailbox.withdraw()?;
        sent?;
        if !wait(Instant::now() + GRACE, || Ok(!mailbox.is_busy()?))? {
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
            if found.is_some() || Instant::now() >= self.deadline {
                return Ok(found);
            }
            is_asked = is_asked || self.divert(self.process.pid, &call, |_| true)?.is_some();
            sleep(MOMENT);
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
            if wait(Instant::now() + pause, is_started)? || Instant::now() >= self.deadline {
                break;
            }
        }
        wait(self.deadline, is_served).map(drop)
    }

    /// Returns whether the thread was still asleep, and so has been sent.
    fn serve_on(&self, mailbox: &Mailbox, thread: u32) -> Result<bool> {
        mailbox.expect_return()?;
        let is_safe = |call: Option<_>| call.is_some_and(|call| self.target.is_safe_sleep(call));
        let is_sent = self.divert(thread, &with_mailbox(self.stub.direct()), is_safe)?.is_some();
        // Stopping it while it waits for the GIL would make the kernel forget its sleep's time limit.
        Ok(is_sent && wait(self.deadline, || mailbox.has_returned()).map(|_| true)?)
    }

    fn queue(&self, mailbox: &Mailbox) -> Result<()> {
        let main = self.process.pid;
        mailbox.expect_return()?;
        let Some(frame) = self.divert(main, &with_mailbox(self.stub.queue()), |_| true)? else {
            return Ok(());
        };
        // The function takes the queue's lock, which the thread itself may have held when we stopped it.
        // That is its only way to sleep, and it has changed nothing by then.
        let is_stuck =
            |call: Option<SystemCall>| call.is_some_and(|it| it.number == libc::SYS_futex);
        let limit = self.deadline + GRACE;
        while !wait(Instant::now() + ROUND, || mailbox.has_returned())? && Instant::now() < limit {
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
        accept: impl FnOnce(Option<SystemCall>) -> bool + Send,
    ) -> Result<Option<u64>> {
        while_stopped(self.process, thread, self.deadline, |stopped| {
            let accepted = accept(stopped.asleep_in());
            Ok(accepted.then(|| stopped.divert(self.process, self.stub, call)).flatten())
        })
    }
}

fn with_mailbox(function: u64) -> Call {
    Call { function, arguments: [mailbox::ADDRESS, 0, 0, 0, 0, 0], returned: mailbox::RETURNED }
}

/// Returns whether `condition` came true by `deadline`.
pub fn wait(deadline: Instant, condition: impl Fn() -> Result<bool>) -> Result<bool> {
    while !condition()? {
        if Instant::now() >= deadline {
            return Ok(false);
        }
        sleep(MOMENT);
    }
    Ok(true)
}
