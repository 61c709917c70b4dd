//! Polling suspended asyncio tasks and greenlets.
//!
//! Each moment of a request counts once. So a task that waits for other tasks, or for a job in a thread, gets no time
//! of its own, and is shown as their caller. The work that is running has its thread's samples, for which this poll
//! reports who awaits it.

use std::iter::successors;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use hashbrown::{HashMap, HashSet};
use indexmap::IndexMap;
use profile::{Frame, FrameId, Frames, Kind, Sample, State, Thread, Waiting};
use remote_python::{LiveFrame, Snapshot, Task, TaskKind, Work};

use super::collected::{Collected, Summary};
use super::diagnostics::{PollDiagnostic, Subject};
use super::idle::{Call, Role, role_of_suspended};
use super::processes::{Poll, Polled, Tick};
use crate::callers::{Entry, Sighting};

/// Names that differ for each request would make each request's stacks distinct.
const MAX_NAMES: usize = 1000;
/// A name that is one of these and a number is not shown.
const DEFAULT_NAMES: [&str; 2] = ["Task-", "Greenlet-"];

/// In nanoseconds. If no task has been seen to run for this long, those that are ready are not waiting for their turn.
/// Their loop has been stopped, or has not been woken.
const LONGEST_STANDSTILL: u64 = 250_000_000;
/// Tasks further out than this are not shown.
const MAX_NESTING: usize = 256;
/// For how long one poll may search a process's memory for greenlets.
const FIRST_SEARCH_TIME: Duration = Duration::from_millis(200);
const SEARCH_TIME: Duration = Duration::from_millis(10);
/// A sleep that seems to have been over for longer is timed by another clock, as in a test or a time namespace.
const LONGEST_OVERSLEEPING: Duration = Duration::from_secs(60);

/// What the last poll has found in each process. Its clones share that.
#[derive(Clone, Default)]
pub struct TaskCounts(Arc<Mutex<HashMap<u32, TaskCount>>>);

/// How many tasks and greenlets a process has.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum TaskCount {
    #[default]
    NotPolledYet,
    /// It has not imported their modules, or they cannot be read.
    Unknown,
    Known(usize),
}

pub struct TaskPoll {
    counts: TaskCounts,
    names: HashSet<String>,
    has_seen_tasks: bool,
}

/// For each function with which a task has begun, the awaiters that were last reported.
type Reported = HashMap<Entry<FrameId>, Vec<FrameId>>;

#[derive(Default)]
pub struct ProcessTasks {
    reported: Reported,
    /// The last poll's samples, each with its number of tasks. They stand for half the time to the poll before, which
    /// is their weight so far, and for half the time to the next.
    pending: Vec<(Sample, u64)>,
    /// Whether the last poll has found no task. Before the first, that is not known.
    had_no_tasks: bool,
    /// When a task was last seen to run.
    last_progress: Option<u64>,
    /// In a container, our id for each thread by the process's own.
    tids: HashMap<u32, u32>,
}

/// The tasks of one snapshot, as a profile shows them.
struct Tree<'a> {
    snapshot: &'a Snapshot,
    /// Each distinct stack of a task by itself, outermost first.
    stacks: IndexMap<Vec<FrameId>, Role>,
    /// For each task, an index into `stacks`.
    stack_of_task: Vec<usize>,
    names_of_running: Vec<Option<FrameId>>,
}

impl TaskCounts {
    fn lock(&self) -> MutexGuard<'_, HashMap<u32, TaskCount>> {
        self.0.lock().expect("no holder panics")
    }

    pub fn of(&self, pid: u32) -> TaskCount {
        self.lock().get(&pid).copied().unwrap_or_default()
    }

    fn set(&self, pid: u32, count: TaskCount) {
        self.lock().insert(pid, count);
    }
}

impl Poll for TaskPoll {
    type Process = ProcessTasks;
    const SUBJECT: Subject = Subject::Tasks;
    const MAX_CPU_PERCENT: u32 = 25;

    fn poll(&mut self, tick: Tick, process: Polled<ProcessTasks>, collected: &mut Collected) {
        let Polled { pid, interpreter, state } = process;
        state.add_pending(tick, collected);
        let search_time = if tick.number == 0 { FIRST_SEARCH_TIME } else { SEARCH_TIME };
        let snapshot = interpreter.get().and_then(|python| python.tasks(search_time));

        let has_no_tasks = snapshot.as_ref().is_none_or(Snapshot::has_no_tasks);
        if std::mem::replace(&mut state.had_no_tasks, has_no_tasks) && has_no_tasks {
            collected.new.without_tasks.push((pid, tick.time - tick.since_last..tick.time));
        }
        let Some(mut snapshot) = snapshot else {
            self.counts.set(pid, TaskCount::Unknown);
            return;
        };
        state.translate_thread_ids(pid, &mut snapshot);
        self.has_seen_tasks = true;
        let count = snapshot.tasks.len() + snapshot.running.len();
        collected.summary.task_reads += count as u64 + snapshot.raced;
        collected.summary.raced_task_reads += snapshot.raced;
        self.counts.set(pid, TaskCount::Known(if has_no_tasks { 0 } else { count }));

        if snapshot.running.iter().any(|running| !running.is_job()) {
            state.last_progress = Some(tick.time);
        }
        let has_progress =
            state.last_progress.is_some_and(|time| tick.time < time + LONGEST_STANDSTILL);

        let tree = self.tree(&snapshot, &mut collected.frames);
        tree.report_awaiters(pid, tick.time, &mut state.reported, collected);
        state.pending = tree.samples(pid, tick, has_progress);
    }

    fn end(&mut self, tick: Tick, process: Polled<ProcessTasks>, collected: &mut Collected) {
        process.state.add_pending(tick, collected);
        self.counts.lock().remove(&process.pid);
    }

    fn summarise(&self, summary: &mut Summary) {
        let &mut Summary {
            ref mut diagnostics,
            task_reads: reads,
            raced_task_reads: discarded,
            ..
        } = summary;
        if !self.has_seen_tasks {
            diagnostics.push(PollDiagnostic::NoTasks);
        } else if discarded > 0 {
            diagnostics.push(PollDiagnostic::TasksChanged { discarded, reads });
        }

        if self.names.len() >= MAX_NAMES {
            diagnostics.push(PollDiagnostic::TooManyTaskNames { shown: MAX_NAMES });
        }
    }
}

impl ProcessTasks {
    /// In a container, a process knows its threads by other ids than their samples have.
    fn translate_thread_ids(&mut self, pid: u32, snapshot: &mut Snapshot) {
        for running in &mut snapshot.running {
            let Work::Job { tid, .. } = &mut running.work else { continue };
            if !self.tids.contains_key(tid) {
                let with_own_id = |ours| (remote_process::id_in_own_namespace(ours), ours);
                self.tids = remote_process::threads(pid).map(with_own_id).collect();
            }
            *tid = *self.tids.entry(*tid).or_insert(*tid);
        }
    }

    fn add_pending(&mut self, tick: Tick, collected: &mut Collected) {
        for (mut sample, count) in self.pending.drain(..) {
            sample.weight += count * tick.since_last / 2;
            if sample.weight > 0 {
                collected.new.samples.push(sample);
            }
        }
    }
}

impl TaskPoll {
    pub fn new(counts: TaskCounts) -> Self {
        Self { counts, names: HashSet::new(), has_seen_tasks: false }
    }

    fn tree<'a>(&mut self, snapshot: &'a Snapshot, frames: &mut Frames) -> Tree<'a> {
        let names = snapshot.running.iter().map(|running| running.name.as_deref());
        let names_of_running = names.map(|name| self.name_frame(name, frames)).collect();
        let mut tree =
            Tree { snapshot, stacks: IndexMap::new(), stack_of_task: Vec::new(), names_of_running };

        let mut ids = HashMap::new();
        for task in &snapshot.tasks {
            let mut stack = Vec::from_iter(self.name_frame(task.name.as_deref(), frames));
            for frame in &task.frames {
                let place = (Rc::as_ptr(&frame.code), frame.line);
                stack.push(*ids.entry(place).or_insert_with(|| frames.intern(frame.to_frame())));
            }

            let entry = tree.stacks.entry(stack);
            tree.stack_of_task.push(entry.index());
            entry.or_insert_with(|| {
                role_of_suspended(&task.frames.iter().rev().map(Call::from).collect::<Vec<_>>())
            });
        }
        tree
    }

    /// `None` for a default name such as `Task-7`.
    fn name_frame(&mut self, name: Option<&str>, frames: &mut Frames) -> Option<FrameId> {
        let name = name?;
        let number = DEFAULT_NAMES.iter().find_map(|prefix| name.strip_prefix(prefix));
        if number.is_some_and(|number| number.parse::<u64>().is_ok()) {
            return None;
        }
        if !self.names.contains(name) {
            if self.names.len() >= MAX_NAMES {
                return None;
            }
            self.names.insert(name.to_owned());
        }
        Some(frames.intern(Frame::new(Kind::Task, name, "")))
    }
}

fn has_overslept(task: &Task, tick: Tick) -> bool {
    let delay = task.end_of_sleep.and_then(|end| Duration::from_nanos(tick.time).checked_sub(end));
    delay.is_some_and(|delay| delay < LONGEST_OVERSLEEPING)
}

impl Tree<'_> {
    fn own_stack(&self, task: usize) -> &[FrameId] {
        self.stacks.get_index(self.stack_of_task[task]).map_or(&[], |(stack, _)| stack)
    }

    fn role(&self, task: usize) -> Role {
        self.stacks[self.stack_of_task[task]]
    }

    /// The frames of `innermost` and of the tasks that await it, outermost first.
    fn whole_stack(&self, innermost: Option<usize>) -> Vec<FrameId> {
        let nested: Vec<usize> =
            successors(innermost, |&task| self.snapshot.tasks[task].awaited_by)
                .take(MAX_NESTING)
                .collect();
        nested.into_iter().rev().flat_map(|task| self.own_stack(task)).copied().collect()
    }

    /// For each task, whether its time is that of others.
    fn delegating_tasks(&self) -> Vec<bool> {
        let Snapshot { tasks, running, .. } = self.snapshot;
        let mut delegates = vec![false; tasks.len()];
        let of_running = running.iter().filter_map(|running| running.awaited_by);
        for awaiter in tasks.iter().filter_map(|task| task.awaited_by).chain(of_running) {
            delegates[awaiter] = true;
        }
        delegates
    }

    /// A consumer may only seem to be idle. So where a task awaits nothing else, the first of its consumers is shown,
    /// and stands for that task's wait.
    fn awaited_consumers(&self) -> HashSet<usize> {
        let Snapshot { tasks, running, .. } = self.snapshot;
        let mut first_by_awaiter = HashMap::new();
        let mut with_other_work: HashSet<usize> =
            running.iter().filter_map(|running| running.awaited_by).collect();
        for (index, task) in tasks.iter().enumerate() {
            let Some(awaiter) = task.awaited_by else { continue };
            if self.role(index) == Role::Consumer {
                first_by_awaiter.entry(awaiter).or_insert(index);
            } else {
                with_other_work.insert(awaiter);
            }
        }
        first_by_awaiter.retain(|awaiter, _| !with_other_work.contains(awaiter));
        first_by_awaiter.into_values().collect()
    }

    /// See [`ProcessTasks::pending`].
    fn samples(&self, pid: u32, tick: Tick, has_progress: bool) -> Vec<(Sample, u64)> {
        let Snapshot { tasks, running, .. } = self.snapshot;
        let has_only_consumers =
            running.is_empty() && self.stacks.values().all(|&role| role == Role::Consumer);
        let delegates = self.delegating_tasks();
        let awaited_consumers = self.awaited_consumers();

        let mut counts = IndexMap::<_, u64>::new();
        for (index, task) in tasks.iter().enumerate() {
            let reason = match self.role(index) {
                _ if delegates[index] => continue,
                // It is a greenlet, which has switched to another.
                Role::EventLoop { .. } => continue,
                Role::Idle => Waiting::Idle,
                _ if has_progress && (task.is_ready || has_overslept(task, tick)) => Waiting::Loop,
                Role::Consumer if !has_only_consumers && !awaited_consumers.contains(&index) => {
                    Waiting::Idle
                }
                Role::Consumer | Role::Working => Waiting::Task,
            };
            *counts.entry((task.kind, reason, self.whole_stack(Some(index)))).or_default() += 1;
        }

        let mut samples = Vec::new();
        for ((kind, reason, frames), count) in counts {
            let thread = match kind {
                TaskKind::Asyncio => Thread::for_tasks(pid),
                TaskKind::Greenlet => Thread::for_greenlets(pid),
            };
            let state = State::Waiting(reason);
            let weight = count * tick.since_last / 2;
            samples.push((Sample { time: tick.time, thread, state, frames, weight }, count));
        }
        samples
    }

    /// The frames that come before the outermost function of a suspended task.
    fn awaiters_of(&self, index: usize) -> Vec<FrameId> {
        let mut stack = self.whole_stack(Some(index));
        stack.truncate(stack.len() - self.snapshot.tasks[index].frames.len());
        stack
    }

    /// Of the tasks that have begun with the same function, the one that is running is reported. Otherwise it is the
    /// same as the last time for as long as there is such a task.
    fn report_awaiters(
        &self,
        pid: u32,
        time: u64,
        reported: &mut Reported,
        collected: &mut Collected,
    ) {
        let frames = &mut collected.frames;
        let mut function = |frame: &LiveFrame| frames.intern(frame.to_frame().without_line());

        let mut chosen = Reported::new();
        let mut seen = HashSet::new();
        for (index, task) in self.snapshot.tasks.iter().enumerate() {
            let Task { kind, frames, awaited_by, .. } = task;
            if !seen.insert((self.stack_of_task[index], *awaited_by)) {
                continue;
            }
            let Some(outermost) = frames.first() else { continue };
            let entry = match kind {
                TaskKind::Asyncio => Entry::Coroutine(function(outermost)),
                TaskKind::Greenlet => Entry::Greenlet(function(outermost)),
            };
            let awaiters = self.awaiters_of(index);
            if !chosen.contains_key(&entry) || reported.get(&entry) == Some(&awaiters) {
                chosen.insert(entry, awaiters);
            }
        }

        let sightings = &mut collected.new.sightings;
        for (running, name) in self.snapshot.running.iter().zip(&self.names_of_running) {
            let mut awaiters = self.whole_stack(running.awaited_by);
            awaiters.extend(name);
            match &running.work {
                Work::Coroutine(outermost) => {
                    chosen.insert(Entry::Coroutine(function(outermost)), awaiters);
                }
                Work::Job { tid, runner, function: callee } => {
                    let entry = Entry::Job(runner, callee.as_ref()).map(&mut function);
                    let awaiters = running.awaited_by.map(|_| awaiters);
                    sightings.push(Sighting { time, pid, tid: Some(*tid), entry, awaiters });
                }
                Work::Unknown => {}
            }
        }

        for (&entry, awaiters) in &chosen {
            let awaiters = Some(awaiters.clone());
            sightings.push(Sighting { time, pid, tid: None, entry, awaiters });
        }
        *reported = chosen;
    }
}
