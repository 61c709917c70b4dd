//! Getting a request served at a safe point of the interpreter, with the GIL held, within a time limit.
//!
//! | Route | Thread | What it does |
//! |---|---|---|
//! | pending call | the main thread, at any instruction | It calls `Py_AddPendingCall`, and serves the request between two bytecodes. |
//! | direct | the only thread, while it sleeps | It takes the GIL, serves the request and sleeps on. |
//! | helper | any thread that holds no lock of the C library | It starts a thread, which waits for the GIL and serves the request. |
//!
//! No thread of the program ever waits for anything on our behalf, so none can deadlock, whatever it holds
//! and whenever this program is killed.
//!
//! A sleeping main thread is the last choice where there are others. While it is stopped, they take the
//! signals that are meant to wake it.

use std::collections::{HashMap, HashSet};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use super::arch::{self, Call, Entry, Stub};
use super::deadline::{Deadline, POLL_INTERVAL, wait};
use super::handle::{Activity, Process};
use super::info;
use super::mailbox::{self, Helper, Layout, Mailbox, Request};
use super::target::Target;
use super::thread::{Action, Stopped, interrupt};

/// A thread that is seen in the same system call twice, this far apart, counts as asleep.
const ROUND: Duration = Duration::from_millis(5);
/// How many rounds a pending call has before a helper is started too.
const ROUNDS_FOR_PENDING_CALL: usize = 20;
/// How many rounds other threads have before a sleeping main thread is used. At that point we also stop
/// counting on a pending call or a helper from an earlier run, and start to look less often.
const ROUNDS_FOR_OTHER_THREADS: usize = 100;
/// How long a request that has started may take beyond the time limit.
const GRACE: Duration = Duration::from_secs(2);
/// The stack that a thread must have left to make one small call, and to load and start the library.
const STACK_TO_CALL: u64 = 16 << 10;
const STACK_TO_SERVE: u64 = 64 << 10;

pub struct RequestSender<'a> {
    process: &'a Process,
    target: &'a Target,
    stub: Stub,
    deadline: Deadline,
}

/// What the threads are doing in one round.
struct Threads {
    all: Vec<(u32, Activity)>,
    /// Those that are in the same safe sleep as in the round before.
    sleeping: Vec<u32>,
}

impl<'a> RequestSender<'a> {
    pub fn new(process: &'a Process, target: &'a Target, deadline: Deadline) -> Result<Self> {
        let usable = arch::code().filter(|_| !arch::has_shadow_stack(|it| process.status(it)));
        let code = usable.context(
            "attaching needs a processor with XSAVE and a process without a shadow stack; start it \
             with `perftramp run`",
        )?;
        let address = target.place_for_stub(code.len()).with_context(|| {
            format!(
                "process {} has no spare room for code; start it with `perftramp run`",
                process.pid
            )
        })?;
        let stub = Stub { address, code, errno_location: target.errno_location };
        Ok(Self { process, target, stub, deadline })
    }

    /// The mailbox, if an earlier attach has made one.
    pub fn existing_mailbox(&self) -> Result<Option<Mailbox<'a>>> {
        Mailbox::find(self.process, self.stub.code)
    }

    /// Returns the library's result and text. If time runs out, the request is withdrawn.
    pub fn send(&self, request: &Request) -> Result<(i32, String)> {
        let Some(mailbox) = self.mailbox()? else { bail!(self.timeout_message(Helper::Absent)) };
        // An earlier run may have been killed, and have left its request.
        mailbox.withdraw()?;
        if !self.deadline.wait(|| Ok(!mailbox.is_busy()?))? {
            bail!(self.timeout_message(Helper::Absent));
        }
        let before = mailbox.served()?;
        let is_served = || Ok(mailbox.served()? != before);
        mailbox.post(request)?;
        let sent = self.try_each_route(&mailbox, is_served);
        mailbox.withdraw()?;
        sent?;
        if !wait(GRACE, || Ok(!mailbox.is_busy()?))? {
            bail!(
                "process {} has started on the request but not finished; run this again to see how \
                 it stands",
                self.process.pid
            );
        }
        if is_served()? { mailbox.answer() } else { bail!(self.timeout_message(mailbox.helper()?)) }
    }

    fn timeout_message(&self, helper: Helper) -> String {
        let pid = self.process.pid;
        if self.deadline.is_interrupted() {
            return format!("interrupted; process {pid} runs on as it was");
        }
        let is_transfer = |(_, activity): &(u32, Activity)| matches!(*activity, Activity::Blocked(call) if !arch::can_be_interrupted(call));
        let cause = match helper {
            Helper::Waiting => "a thread holds the GIL in a long native call",
            Helper::CannotStart => {
                "it cannot start the thread that would wait for the GIL, so check its limits on \
                 processes and memory"
            }
            _ if self.process.threads().iter().any(is_transfer) => {
                "it is blocked in a system call, such as a write, that would lose data if it were \
                 interrupted"
            }
            _ => "it is in a long native call, or is not running Python",
        };
        format!(
            "process {pid} reached no safe point in time, and runs on as it was: {cause}; try again, or \
             raise --timeout"
        )
    }

    /// Finds the mailbox, or has a thread map it. `None` if time runs out.
    fn mailbox(&self) -> Result<Option<Mailbox<'a>>> {
        let (rights, size) = (libc::PROT_READ | libc::PROT_WRITE, size_of::<Layout>() as u64);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED_NOREPLACE;
        let arguments = [mailbox::ADDRESS, size, rights as u64, flags as u64, u64::MAX, 0];
        let map = |_: &Stopped| {
            Ok(Action::Call(Call { function: self.target.mmap, arguments, returned: 0 }, 0))
        };
        let (mut is_asked, mut round) = (false, 0);
        loop {
            let found = self.existing_mailbox()?;
            if found.is_some() || self.deadline.has_passed() {
                return Ok(found);
            } else if !is_asked {
                // Any thread can make this call.
                let all = self.process.threads();
                let may_use_main = all.len() == 1 || round >= ROUNDS_FOR_OTHER_THREADS;
                let is_usable = |&&(thread, activity): &&(u32, Activity)| match activity {
                    Activity::Running => true,
                    Activity::Blocked(call) => {
                        arch::can_be_interrupted(call)
                            && (thread != self.process.pid || may_use_main)
                    }
                };
                let mut usable: Vec<_> = all.iter().filter(is_usable).collect();
                usable.sort_by_key(|(_, activity)| *activity == Activity::Running);
                if let Some(&&(thread, _)) = usable.iter().cycle().nth(round) {
                    is_asked =
                        self.interrupt(thread, map, || Ok(self.existing_mailbox()?.is_some()))?;
                }
            }
            sleep(if is_asked { POLL_INTERVAL } else { pause_after(round) });
            round += 1;
        }
    }

    fn try_each_route(
        &self,
        mailbox: &Mailbox,
        is_served: impl Fn() -> Result<bool>,
    ) -> Result<()> {
        let (mut earlier, mut used) = (HashMap::new(), HashSet::new());
        for round in 0.. {
            if round == ROUNDS_FOR_OTHER_THREADS {
                mailbox.forget_queued()?;
                if mailbox.helper()? == Helper::Waiting && !self.has_thread_waiting_for_gil() {
                    mailbox.forget_helper()?;
                }
            }
            let all = self.process.threads();
            let sleeping = all.iter().filter(|&&(thread, activity)| {
                matches!(activity, Activity::Blocked(call) if self.target.is_safe_sleep(call))
                    && earlier.get(&thread) == Some(&activity)
                    && !used.contains(&thread)
            });
            let threads = Threads { sleeping: sleeping.map(|&(thread, _)| thread).collect(), all };
            if let Some((thread, route)) = self.choose_route(mailbox, &threads, round)?
                && self.take_route(mailbox, thread, route)?
                && route == Entry::Direct
            {
                // If it has declined, it would do so again.
                used.insert(thread);
            }
            earlier = threads.all.into_iter().collect();
            let is_started = || Ok(mailbox.is_busy()? || is_served()?);
            if wait(pause_after(round), is_started)? || self.deadline.has_passed() {
                break;
            }
        }
        self.deadline.wait(is_served).map(drop)
    }

    fn has_thread_waiting_for_gil(&self) -> bool {
        self.process.threads().iter().any(|&(_, activity)| {
            matches!(activity, Activity::Blocked(call) if call.number == libc::SYS_futex && !self.target.is_safe_sleep(call))
        })
    }

    fn choose_route(
        &self,
        mailbox: &Mailbox,
        threads: &Threads,
        round: usize,
    ) -> Result<Option<(u32, Entry)>> {
        let (main, helper, is_alone) =
            (self.process.pid, mailbox.helper()?, threads.all.len() == 1);
        if helper == Helper::Waiting || round == 0 {
            return Ok(None);
        } else if is_alone && let [thread] = threads.sleeping[..] {
            return Ok(Some((thread, Entry::Direct)));
        } else if helper == Helper::NotAllowed && threads.sleeping.contains(&main) {
            return Ok(Some((main, Entry::Direct)));
        }
        let main_activity = threads.all.iter().find(|(thread, _)| *thread == main).map(|it| it.1);
        let main_is_working = match main_activity {
            Some(Activity::Blocked(call)) => {
                arch::can_be_interrupted(call) && (is_alone || !self.target.is_safe_sleep(call))
            }
            activity => activity.is_some(),
        };
        if main_is_working && !mailbox.is_queued()? {
            return Ok(Some((main, Entry::Queue)));
        }
        let must_wait = main_is_working && (is_alone || round < ROUNDS_FOR_PENDING_CALL);
        if must_wait || helper != Helper::Absent || (is_alone && main_activity.is_some()) {
            return Ok(None);
        }
        let may_use = |&thread: &u32| thread != main || round >= ROUNDS_FOR_OTHER_THREADS;
        let mut usable: Vec<_> = threads.sleeping.iter().copied().filter(may_use).collect();
        if usable.is_empty() || round >= ROUNDS_FOR_PENDING_CALL {
            let running = threads.all.iter().filter(|(_, activity)| *activity == Activity::Running);
            usable.extend(running.map(|&(thread, _)| thread).filter(|&thread| thread != main));
        }
        Ok(usable.into_iter().cycle().nth(round).map(|thread| (thread, Entry::StartHelper)))
    }

    /// Returns whether `thread` was at a point where it could take `route`, and has.
    fn take_route(&self, mailbox: &Mailbox, thread: u32, route: Entry) -> Result<bool> {
        let decide = |stopped: &Stopped| {
            let instruction = stopped.instruction_pointer();
            let is_asleep = stopped.asleep_in().is_some_and(|call| self.target.is_safe_sleep(call))
                && !self.target.is_in_loader(instruction);
            let is_safe = match route {
                Entry::Queue => self.target.can_add_pending_call(self.process),
                Entry::StartHelper if self.target.is_outside_c_library(instruction) => true,
                _ => is_asleep,
            };
            if !is_safe || (route != Entry::Queue && stopped.is_in_signal_handler()) {
                return Ok(Action::Resume);
            }
            mailbox.prepare_call(self.process.threads().len() > 1)?;
            let (function, returned) = (self.stub.entry(route), mailbox::RETURNED);
            let call = Call { function, arguments: [mailbox::ADDRESS, 0, 0, 0, 0, 0], returned };
            Ok(Action::Call(
                call,
                if route == Entry::Direct { STACK_TO_SERVE } else { STACK_TO_CALL },
            ))
        };
        self.interrupt(thread, decide, || mailbox.has_returned())
    }

    /// Stops `thread` for `decide`. If it makes a call, this waits until that `has_returned`: stopping it
    /// again meanwhile could make the kernel forget the time limit of its sleep.
    fn interrupt(
        &self,
        thread: u32,
        decide: impl FnOnce(&Stopped) -> Result<Action> + Send,
        has_returned: impl Fn() -> Result<bool>,
    ) -> Result<bool> {
        let is_main_asleep = || {
            thread == self.process.pid
                && matches!(self.process.activity(thread), Some(Activity::Blocked(call)) if self.target.is_safe_sleep(call))
        };
        let others = is_main_asleep().then(|| self.other_threads_progress());
        let has_called = interrupt(self.process, thread, self.stub, self.deadline.time, decide)?;
        if has_called {
            self.deadline.wait(|| Ok(has_returned()? || info::has_ended(thread)))?;
        }
        if let Some(before) = others.filter(|before| !before.is_empty()) {
            // One of the others may have taken a signal. Python runs the handler only once the main thread
            // wakes, and goes back to sleep if there is none to run.
            wait(ROUND, || Ok(is_main_asleep()))?;
            let after = self.other_threads_progress();
            if before.iter().any(|it| it.1.is_none() || !after.contains(it)) && is_main_asleep() {
                interrupt(self.process, thread, self.stub, self.deadline.time + GRACE, |_| {
                    Ok(Action::Wake)
                })?;
            }
        }
        Ok(has_called)
    }

    /// For each thread but the main one, how often it has gone to sleep; `None` if it is running.
    fn other_threads_progress(&self) -> Vec<(u32, Option<String>)> {
        let others =
            self.process.threads().into_iter().filter(|&(thread, _)| thread != self.process.pid);
        others
            .map(|(thread, activity)| {
                let switches = info::status(thread, "voluntary_ctxt_switches");
                (thread, switches.filter(|_| activity != Activity::Running))
            })
            .collect()
    }
}

fn pause_after(round: usize) -> Duration {
    if round <= ROUNDS_FOR_OTHER_THREADS { ROUND } else { 10 * ROUND }
}
