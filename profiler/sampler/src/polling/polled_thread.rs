//! Polling one thread. Its frames are read once for each wait, and its clock says how much time they get.

use std::time::Duration;

use common::text::printable;
use profile::{FrameId, Sample, Thread, Waiting, short_label};
use remote_process::{Scheduling, State, Switches, ThreadStatus, WaitKind};
use remote_python::{Interpreter, LiveFrame};

use super::collected::{Collected, RunningTime};
use super::idle::Role;
use super::processes::Tick;
use super::short_threads::ShortThread;
use super::tasks::TaskCount;
use super::thread_clock::{Seen, ThreadClock};
use super::wait_reader::{Blocked, WaitReader, WaitStack, waiting_for};
use super::wakeups::{Place, Wakeups};

/// These are nanoseconds. A long wait becomes a sample of this length from time to time.
const LONGEST_SAMPLE: u64 = 50_000_000;
/// Shorter waits for a CPU are collected until they add up to this.
const SHORTEST_READY_SAMPLE: u64 = 1_000_000;
/// A reading of a thread's state that has taken longer is repeated.
const LONGEST_READING: u64 = 2_000_000;
const MAX_REPEATED_READINGS: usize = 2;

/// A thread that has run between each of this many reads counts as running.
const MAX_STATE_READS: usize = 3;

pub struct PolledThread {
    pub shown: Thread,
    has_python_name: bool,
    status: ThreadStatus,
    clock: ThreadClock,
    wait: Option<Wait>,
    last: LastPoll,
    /// The frames at which it was last seen runnable, outermost first.
    running_stack: Option<Vec<FrameId>>,
    /// The last of those stacks at which it had not just woken. Only this gets running time.
    working_stack: Vec<FrameId>,
    wakeups: Wakeups,
    /// Its outermost frame's code at the last read.
    root: u64,
}

/// What the last poll has found. Each has the scheduler's totals then.
#[derive(Clone, Copy)]
enum LastPoll {
    /// It is new, or its wait could not be read.
    Unknown,
    Blocked(Option<Scheduling>),
    /// With the number of times that it had blocked.
    Runnable(Option<Scheduling>, Option<u64>),
}

/// What the kernel says about a thread at one time.
struct Reading {
    time: u64,
    scheduling: Option<Scheduling>,
    /// `None` if it is still in the wait that the last poll has read.
    state: Option<State>,
    seen: Seen,
    poll: LastPoll,
}

/// The latest wait that a thread was seen in.
struct Wait {
    /// Whether the interpreter could be read then. Until it can, the same wait is looked at again.
    is_complete: bool,
    has_python_frames: bool,
    reason: Waiting,
    role: Role,
    /// The reason, or that it is idle.
    shown_as: Waiting,
    /// Outermost first, and without the reason.
    stack: Vec<FrameId>,
    /// The innermost coroutine in the stack.
    coroutine: Option<String>,
    /// Its time that is not in the profile yet, and when that began.
    weight: u64,
    since: u64,
}

/// What a thread's poll needs to know of the rest of its process.
#[derive(Clone, Copy)]
pub struct Surroundings {
    pub tick: Tick,
    pub tasks: TaskCount,
    /// Whether all its Python threads wait for locks and queues, so that none can wake another.
    pub is_deadlocked: bool,
    /// A thread that has woken but has had no CPU yet is told from a blocked one only by a costlier read.
    pub asks_whether_woken: bool,
}

impl Surroundings {
    fn is_idle(&self, role: Role) -> bool {
        match role {
            Role::Working => false,
            Role::Idle => true,
            Role::Consumer => !self.is_deadlocked,
            Role::EventLoop { is_awaited } => match self.tasks {
                // The first reading takes longest, and the next one will stand for this time.
                TaskCount::NotPolledYet => true,
                TaskCount::Unknown => false,
                TaskCount::Known(count) => count > 0 || !is_awaited,
            },
        }
    }
}

impl PolledThread {
    pub fn new(pid: u32, tid: u32, tick: Tick) -> Option<Self> {
        let status =
            ThreadStatus::open(pid, tid).filter(|status| status.state() != State::Ended)?;
        let clock = first_clock(&status, tick);
        Some(Self {
            shown: Thread { pid, tid, name: String::new() },
            has_python_name: false,
            status,
            clock,
            wait: None,
            last: LastPoll::Unknown,
            running_stack: None,
            working_stack: Vec::new(),
            wakeups: Wakeups::default(),
            root: 0,
        })
    }

    /// A thread keeps its Python name after `threading` has forgotten it.
    pub fn rename(&mut self, python_name: Option<String>) {
        if let Some(name) = python_name {
            self.has_python_name = true;
            self.shown.name = name;
        } else if !self.has_python_name
            && let Some(name) = remote_process::thread_name(self.shown.pid, self.shown.tid)
        {
            self.shown.name = printable(name);
        }
    }

    pub fn as_short_thread(&self) -> ShortThread {
        let was_read = !matches!(self.last, LastPoll::Unknown);
        ShortThread { was_read, counted: self.clock.elapsed() }
    }

    fn is_blocked(&self) -> bool {
        matches!(self.last, LastPoll::Blocked(_))
    }

    pub fn last_reason(&self) -> Option<Waiting> {
        self.wait.as_ref().map(|wait| wait.reason)
    }

    /// The label of the coroutine that was in its latest wait.
    pub fn blocking_coroutine(&self) -> Option<&str> {
        self.wait.as_ref()?.coroutine.as_deref()
    }

    /// Whether it may yet run Python code, even if no other thread wakes it.
    pub fn can_bring_work(&self) -> bool {
        match &self.wait {
            Some(wait) if self.is_blocked() => {
                wait.has_python_frames && wait.reason != Waiting::Lock
            }
            _ => true,
        }
    }

    /// Returns the time that has been added to its wait, or `None` if it has ended.
    pub fn poll(
        &mut self,
        surroundings: Surroundings,
        reader: &mut WaitReader,
        interpreter: Option<&mut Interpreter>,
        collected: &mut Collected,
    ) -> Option<u64> {
        let tick = surroundings.tick;
        let Reading { time, scheduling, state, seen, poll } =
            self.read_at_one_time(surroundings)?;
        self.clock.update(time, scheduling, seen);
        if let Some(wait) = &mut self.wait {
            wait.weight -= self.clock.take_back_blocked(wait.weight);
        }
        let has_stack = self.wait.is_some() || self.running_stack.is_some();
        if has_stack && self.clock.unattributed().ready >= SHORTEST_READY_SAMPLE {
            self.add_ready_time(tick, collected);
        }

        self.last = poll;
        match state {
            Some(State::Blocked(kind)) if tick.settings.waits => {
                self.read_wait(kind, scheduling, reader, interpreter, collected)
            }
            Some(State::Blocked(kind)) => self.note_place_of_wait(kind, scheduling, interpreter),
            Some(State::Runnable) => self.read_running(scheduling, tick, interpreter, collected),
            _ => {}
        }
        if tick.settings.running == RunningTime::SampledOutsideKernel && state.is_some() {
            collected.summary.running.add(&self.shown, self.clock.take(|times| &mut times.running));
        }

        if self.is_blocked() && tick.settings.waits {
            Some(self.extend_wait(time, surroundings, collected))
        } else {
            Some(0)
        }
    }

    /// On a busy CPU the polling thread is preempted too. The parts of a reading are then far apart, and a wait that
    /// has ended in between would lose that time.
    fn read_at_one_time(&self, surroundings: Surroundings) -> Option<Reading> {
        let mut reading = self.read(surroundings)?;
        for _ in 0..MAX_REPEATED_READINGS {
            if perf_records::now() - reading.time <= LONGEST_READING {
                break;
            }
            let Some(again) = self.read(surroundings) else { break };
            reading = again;
        }
        Some(reading)
    }

    /// `None` if the thread has ended.
    fn read(&self, surroundings: Surroundings) -> Option<Reading> {
        // The totals must not be older than the time, or the difference would count as stolen.
        let time = perf_records::now();
        let mut scheduling = self.status.scheduling();
        let state = if self.is_in_same_wait(scheduling, surroundings) {
            None
        } else {
            Some(self.state_with(&mut scheduling))
        };
        let (seen, poll) = match state {
            Some(State::Ended) => return None,
            Some(State::Runnable) => self.seen_runnable(scheduling, surroundings.tick),
            Some(State::Blocked(_)) | None => (Seen::Blocked, LastPoll::Blocked(scheduling)),
        };
        Some(Reading { time, scheduling, state, seen, poll })
    }

    /// If the thread is blocked, `scheduling` becomes the totals of that very wait.
    fn state_with(&self, scheduling: &mut Option<Scheduling>) -> State {
        for _ in 0..MAX_STATE_READS {
            let state = self.status.state();
            let is_blocked = matches!(state, State::Blocked(_));
            if !is_blocked || std::mem::replace(scheduling, self.status.scheduling()) == *scheduling
            {
                return state;
            }
        }
        State::Runnable
    }

    fn is_in_same_wait(&self, scheduling: Option<Scheduling>, surroundings: Surroundings) -> bool {
        let has_not_run =
            matches!(self.last, LastPoll::Blocked(then) if then.is_some() && then == scheduling);
        if !has_not_run || !surroundings.tick.settings.waits {
            return has_not_run;
        }
        let has_woken = surroundings.asks_whether_woken && self.status.letter() == Some(b'R');
        !has_woken && self.wait.as_ref().is_some_and(|wait| wait.is_complete)
    }

    fn seen_runnable(&self, scheduling: Option<Scheduling>, tick: Tick) -> (Seen, LastPoll) {
        let turns = |scheduling: Option<Scheduling>| scheduling.map(|totals| totals.turns);
        let waits_before = match self.last {
            LastPoll::Runnable(then, waits)
                if then.is_some() && turns(then) == turns(scheduling) =>
            {
                return (Seen::RunnableThroughout, LastPoll::Runnable(scheduling, waits));
            }
            LastPoll::Runnable(_, waits) => waits,
            LastPoll::Unknown | LastPoll::Blocked(_) => None,
        };

        let switches = if tick.settings.waits { Switches::of(self.shown.tid) } else { None };
        let waits = switches.map(|switches| switches.voluntary);
        let has_not_waited = waits.is_some() && waits == waits_before;
        let seen = if has_not_waited { Seen::RunnableThroughout } else { Seen::Runnable };
        (seen, LastPoll::Runnable(scheduling, waits))
    }

    /// For a recording that shows no waits.
    fn note_place_of_wait(
        &mut self,
        kind: WaitKind,
        scheduling: Option<Scheduling>,
        mut interpreter: Option<&mut Interpreter>,
    ) {
        let blocked = Blocked { status: &self.status, kind, scheduling };
        if let Some(frames) = blocked.python_frames(interpreter.as_deref_mut()) {
            self.note_wait(&frames, waiting_for(kind, interpreter.as_deref()));
        }
    }

    fn note_wait(&mut self, frames: &[LiveFrame], reason: Waiting) {
        // A thread is made to give up the GIL in the middle of its work.
        if reason != Waiting::Gil
            && let Some(place) = innermost_place(frames)
        {
            self.wakeups.note_wait(place);
        }
    }

    fn read_wait(
        &mut self,
        kind: WaitKind,
        scheduling: Option<Scheduling>,
        reader: &mut WaitReader,
        interpreter: Option<&mut Interpreter>,
        collected: &mut Collected,
    ) {
        let is_complete = interpreter.is_some();
        let blocked = Blocked { status: &self.status, kind, scheduling };
        let Some(WaitStack { python, frames: stack, reason, role }) =
            reader.read(&blocked, interpreter, &mut collected.frames)
        else {
            self.last = LastPoll::Unknown;
            return;
        };
        self.note_wait(&python, reason);

        if let Some(wait) = &mut self.wait
            && (wait.reason, &wait.stack) == (reason, &stack)
        {
            wait.is_complete = is_complete;
            return;
        }
        self.flush_wait(collected);
        let coroutine = python.iter().find(|frame| frame.code.is_coroutine);
        self.wait = Some(Wait {
            is_complete,
            has_python_frames: !python.is_empty(),
            reason,
            role,
            shown_as: reason,
            stack,
            coroutine: coroutine.map(|frame| short_label(&frame.to_frame(), &collected.folder)),
            weight: 0,
            since: 0,
        });
    }

    fn extend_wait(
        &mut self,
        time: u64,
        surroundings: Surroundings,
        collected: &mut Collected,
    ) -> u64 {
        let Some(wait) = &mut self.wait else { return 0 };
        let added = self.clock.take(|times| &mut times.blocked);
        wait.since = if wait.weight == 0 { time.saturating_sub(added) } else { wait.since };
        wait.weight += added;
        wait.shown_as = if surroundings.is_idle(wait.role) { Waiting::Idle } else { wait.reason };
        if wait.weight >= LONGEST_SAMPLE && self.status.letter() != Some(b'R') {
            self.flush_wait(collected);
        }
        added
    }

    fn flush_wait(&mut self, collected: &mut Collected) {
        if let Some(wait) = &mut self.wait {
            let weight = std::mem::take(&mut wait.weight);
            add(collected, &self.shown, wait.since, weight, &wait.stack, Some(wait.shown_as));
        }
    }

    fn read_running(
        &mut self,
        scheduling: Option<Scheduling>,
        tick: Tick,
        interpreter: Option<&mut Interpreter>,
        collected: &mut Collected,
    ) {
        self.flush_wait(collected);
        let is_sampled = tick.settings.running != RunningTime::NotSampled;
        if is_sampled && !tick.settings.waits {
            return;
        }

        let frames = interpreter.map_or(Ok(Vec::new()), |python| python.stack(self.shown.tid));
        let Ok(frames) = frames else { return };
        // A frame that returns while it is being read loses its callers. So a new root counts when it is seen again.
        let root = frames.last().map_or(0, |frame| frame.code.address);
        if std::mem::replace(&mut self.root, root) != root {
            return;
        }

        let stack = intern(&frames, collected);
        if !is_sampled && !self.may_have_just_woken(&frames, scheduling) {
            self.working_stack.clone_from(&stack);
            self.add_running_time(tick, collected);
        }
        self.running_stack = Some(stack);
    }

    /// `scheduling` is from before the `frames` were read.
    fn may_have_just_woken(
        &mut self,
        frames: &[LiveFrame],
        scheduling: Option<Scheduling>,
    ) -> bool {
        if !innermost_place(frames).is_some_and(|place| self.wakeups.has_waited_at(place)) {
            return false;
        }
        match (scheduling, Switches::of(self.shown.tid)) {
            (Some(scheduling), Some(switches)) => {
                !self.wakeups.was_at_work(scheduling.turns, switches)
            }
            _ => false,
        }
    }

    fn add_running_time(&mut self, tick: Tick, collected: &mut Collected) {
        if tick.settings.running == RunningTime::NotSampled {
            let weight = self.clock.take(|times| &mut times.running);
            add(collected, &self.shown, tick.time, weight, &self.working_stack, None);
        }
    }

    /// The scheduler counts a wait for a CPU when it ends. So it belongs to the stack of the poll before.
    fn add_ready_time(&mut self, tick: Tick, collected: &mut Collected) {
        let stack = match &self.wait {
            Some(wait) if self.is_blocked() || self.running_stack.is_none() => &wait.stack,
            _ => self.running_stack.as_deref().unwrap_or_default(),
        };
        if tick.settings.waits {
            let weight = self.clock.take(|times| &mut times.ready);
            add(collected, &self.shown, tick.time, weight, stack, Some(Waiting::Cpu));
        }
    }

    /// Gives the time that is left to the stacks at which the thread was last seen. If it was blocked then, that
    /// wait also gets the `unseen` time, which no poll has counted.
    pub fn end(&mut self, tick: Tick, unseen: u64, collected: &mut Collected) {
        self.clock.end();
        self.add_running_time(tick, collected);
        self.add_ready_time(tick, collected);
        let mut weight = self.clock.take(|times| &mut times.blocked);
        if self.is_blocked() {
            weight += unseen;
        }
        match &mut self.wait {
            _ if !tick.settings.waits => {}
            Some(wait) => wait.weight += weight,
            None => add(
                collected,
                &self.shown,
                tick.time,
                weight,
                self.running_stack.as_deref().unwrap_or_default(),
                Some(Waiting::Other),
            ),
        }
        self.flush_wait(collected);
    }
}

/// It counts from the thread's estimated start, or from this poll if the thread is older than the recording.
fn first_clock(status: &ThreadStatus, tick: Tick) -> ThreadClock {
    let totals = status.scheduling().unwrap_or_default();
    // The poll may have begun long ago, as when it had to find the interpreter first. A thread that has been
    // runnable meanwhile has that time in its totals already.
    let is_runnable = status.state() == State::Runnable;
    let time = if is_runnable { perf_records::now() } else { tick.time };

    let has_blocked =
        !is_runnable || Switches::of(status.tid()).is_none_or(|switches| switches.voluntary > 0);
    let least_age = if has_blocked { estimated_age(status.tid(), tick, time) } else { 0 };
    let age = (totals.running + totals.ready).max(least_age);
    if age >= tick.since_first {
        ThreadClock::new(time, totals)
    } else {
        ThreadClock::new(time - age, Scheduling::default())
    }
}

/// A new thread's age at `time`. On average it has started halfway between two polls, but if those are far apart, the
/// kernel's coarse time of its start says more.
fn estimated_age(tid: u32, tick: Tick, time: u64) -> u64 {
    // The first poll finds every thread new, and has none before it.
    if tick.is_first() {
        return 0;
    }

    let average = tick.since_last / 2;
    let Some(age_now) = remote_process::age(tid) else { return average };
    let since_time = perf_records::now() - time;
    let at_time = |age: &Duration| (age.as_nanos() as u64).saturating_sub(since_time);
    average.clamp(at_time(age_now.start()), at_time(age_now.end())).min(tick.since_last)
}

fn innermost_place(frames: &[LiveFrame]) -> Option<Place> {
    frames.first().map(|frame| (frame.code.address, frame.line))
}

/// `frames` are innermost first, and the result is outermost first.
fn intern(frames: &[LiveFrame], collected: &mut Collected) -> Vec<FrameId> {
    let all = &mut collected.frames;
    frames.iter().rev().map(|frame| all.intern(frame.to_frame())).collect()
}

fn add(
    collected: &mut Collected,
    thread: &Thread,
    time: u64,
    weight: u64,
    stack: &[FrameId],
    reason: Option<Waiting>,
) {
    if weight > 0 {
        let state = reason.map_or(profile::State::Running, profile::State::Waiting);
        collected.new.samples.push(Sample {
            time,
            thread: thread.clone(),
            state,
            frames: stack.to_vec(),
            weight,
        });
    }
}
