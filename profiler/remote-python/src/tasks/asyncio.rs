//! asyncio's tasks: each one's chain of awaits.
//!
//! The program runs on while we read. So each batch of tasks is read twice, and a task counts only if both
//! reads agree.

use std::time::{Duration, Instant};

use cpython_layout::layout::*;
use hashbrown::{HashMap, HashSet};

use super::callbacks::{Callbacks, Signal, awaited_signals, is_done};
use super::jobs::JobReader;
use super::snapshot::{Member, Snapshot, Task, TaskKind, Work};
use super::timers::Timers;
use crate::code::CodeObjects;
use crate::heap::Heap;
use crate::threads::{LiveFrame, Threads};

/// A small batch is read in less time than all but the shortest awaits take.
const BATCH_SIZE: usize = 16;
const MAX_AWAITS: usize = 4096;
const MAX_TASK_CLASSES: usize = 4096;
/// The tasks that have not been read by then are left out, and counted with those that changed.
const LONGEST_READ: Duration = Duration::from_secs(5);
/// For this long after a task has awaited a job, jobs are read even if nothing can await them. Otherwise they would
/// be taken for more of that kind.
const JOB_MEMORY: Duration = Duration::from_secs(3);
/// The types that have a frame, and those that only pass an await on to the object that they wrap.
const WITH_FRAME: [&str; 3] = ["coroutine", "generator", "async_generator"];
const WRAPPERS: [&str; 4] =
    ["async_generator_asend", "async_generator_athrow", "coroutine_wrapper", "anext_awaitable"];

#[derive(Default)]
pub struct AsyncioReader {
    jobs: JobReader,
    job_awaited_at: Option<Instant>,
    /// For each class of task, where its fields are.
    classes: HashMap<u64, TaskLayout>,
}

#[derive(Clone, Copy)]
enum TaskLayout {
    /// The offset of the coroutine. The future that the task waits for comes just before it, and its name after.
    InObject(usize),
    /// The class is written in Python.
    InAttributes,
}

/// The addresses that one read of a task has found.
#[derive(PartialEq)]
enum Chain {
    Running {
        outermost_frame: Option<u64>,
        name: Option<u64>,
    },
    Finished,
    Suspended {
        /// Each frame's address and position, outermost first.
        frames: Vec<(u64, u32)>,
        future: Option<u64>,
        name: Option<u64>,
    },
}

impl AsyncioReader {
    /// Adds the tasks at those `addresses`, and the jobs that they may be waiting for.
    pub fn read(
        &mut self,
        addresses: &[u64],
        threads: &Threads,
        code: &mut CodeObjects,
        snapshot: &mut Snapshot,
    ) {
        let heap = &*threads.heap;
        let mut callbacks = Callbacks::new(heap, addresses);
        let mut timers = Timers::default();
        // A task that several others await is shown under the first.
        let mut awaiters = HashMap::new();
        let mut members = Vec::new();
        // The groups of the tasks that are running or ready.
        let mut with_ready_host = HashSet::new();

        let deadline = (threads.clock)() + LONGEST_READ;
        for batch in addresses.chunks(BATCH_SIZE) {
            if (threads.clock)() > deadline {
                snapshot.raced += batch.len() as u64;
                continue;
            }
            let first = heap.with_page_cache(|| {
                batch.iter().map(|&task| self.chain(heap, task)).collect::<Vec<_>>()
            });
            heap.with_page_cache(|| {
                for (&address, first) in batch.iter().zip(first) {
                    let second = self.chain(heap, address);
                    let chain = if second == first { second } else { None };
                    let Some(member) = add(chain.as_ref(), threads, code, &mut timers, snapshot)
                    else {
                        continue;
                    };
                    members.push((member, callbacks.signals_of(address)));
                    if snapshot.is_ready_or_running(member) {
                        with_ready_host.insert(Signal::GroupOf(address));
                    }

                    if let Member::Suspended(index) = member
                        && let Some(Chain::Suspended { future, .. }) = chain
                    {
                        for signal in
                            awaited_signals(heap, address, future, &snapshot.tasks[index].frames)
                        {
                            awaiters.entry(signal).or_insert(index);
                        }
                    }
                }
            });
        }

        let now = (threads.clock)();
        let has_awaited_jobs = self.job_awaited_at.is_some_and(|time| now < time + JOB_MEMORY);
        if !awaiters.is_empty() || has_awaited_jobs {
            let jobs = self.jobs.read(threads, code);
            heap.with_page_cache(|| {
                for (work, future) in jobs {
                    members.push((snapshot.add_running(None, work), callbacks.signals_of(future)));
                }
            });
        }

        for (member, signals) in members {
            // A group's member that hands something to its host waits only for that host's turn.
            if let Member::Suspended(index) = member
                && signals.iter().any(|signal| with_ready_host.contains(signal))
            {
                let task = &mut snapshot.tasks[index];
                task.is_ready |= task.frames.last().is_some_and(is_waiting_for_event);
            }
            if let Some(&awaiter) = signals.iter().find_map(|signal| awaiters.get(signal)) {
                snapshot.link(awaiter, member);
            }
        }

        if snapshot.running.iter().any(|running| running.is_job() && running.awaited_by.is_some()) {
            self.job_awaited_at = Some(now);
        }
    }

    fn layout_of(&mut self, heap: &Heap, task: u64) -> Option<TaskLayout> {
        let class = heap.field(task, OBJECT_TYPE)?;
        if !self.classes.contains_key(&class) && self.classes.len() < MAX_TASK_CLASSES {
            // No header declares the structure. Take the last field that points to a coroutine.
            let words = heap.object_words(task);
            let in_object =
                words.iter().rposition(|&word| WITH_FRAME.iter().any(|name| heap.is_a(word, name)));
            let in_attributes = || heap.attribute(task, "_coro").map(|_| TaskLayout::InAttributes);
            self.classes.insert(
                class,
                in_object.map(|index| TaskLayout::InObject(8 * index)).or_else(in_attributes)?,
            );
        }
        self.classes.get(&class).copied()
    }

    fn chain(&mut self, heap: &Heap, task: u64) -> Option<Chain> {
        let (mut object, future, name) = match self.layout_of(heap, task) {
            Some(TaskLayout::InObject(at)) => {
                let name = if heap.layout.lists.tasks_have_names {
                    heap.pointer(task, at + 8)
                } else {
                    None
                };
                (heap.pointer(task, at)?, heap.pointer(task, at.checked_sub(8)?), name)
            }
            Some(TaskLayout::InAttributes) => (
                heap.attribute(task, "_coro")?,
                heap.attribute(task, "_fut_waiter")
                    .filter(|&future| !heap.is_a(future, "NoneType")),
                heap.attribute(task, "_name"),
            ),
            None => return Some(Chain::Finished),
        };
        if is_running(heap, object) == Some(true) {
            return Some(Chain::Running { outermost_frame: frame_of(heap, object), name });
        }
        let mut frames = Vec::new();
        for _ in 0..MAX_AWAITS {
            let kind = heap.type_name(object).unwrap_or_default();
            if WRAPPERS.contains(&&*kind) {
                object = heap.field(object, WRAPPED_GENERATOR)?;
            } else if WITH_FRAME.contains(&&*kind)
                && let Some((frame, awaited)) = suspended_frame(heap, object)
            {
                frames.push((frame, heap.word(frame, heap.layout.frame_position)? as u32));
                object = awaited;
            } else {
                return Some(if frames.is_empty() {
                    Chain::Finished
                } else {
                    Chain::Suspended { frames, future, name }
                });
            }
        }
        None
    }
}

/// Adds a task to the snapshot, unless it has finished. It has no `chain` if its reads have disagreed.
fn add(
    chain: Option<&Chain>,
    threads: &Threads,
    code: &mut CodeObjects,
    timers: &mut Timers,
    snapshot: &mut Snapshot,
) -> Option<Member> {
    let heap = &threads.heap;
    match chain {
        Some(Chain::Finished) => return None,
        Some(&Chain::Running { outermost_frame, name }) => {
            let outermost = outermost_frame.and_then(|frame| threads.frame_at(frame, code).ok());
            let work = outermost.map_or(Work::Unknown, Work::Coroutine);
            return Some(snapshot.add_running(name_at(heap, name), work));
        }
        Some(Chain::Suspended { frames: addresses, future, name }) => {
            let frames = addresses.iter().map(|&(address, _)| threads.frame_at(address, code));
            if let Ok(frames) = frames.collect::<Result<Vec<_>, _>>() {
                let name = name_at(heap, *name);
                let is_ready = future.is_none_or(|future| is_done(heap, future));
                let end_of_sleep = timers.end_of_sleep(heap, frames.last()?);
                let task = Task {
                    kind: TaskKind::Asyncio,
                    name,
                    frames,
                    is_ready,
                    end_of_sleep,
                    awaited_by: None,
                };
                return Some(snapshot.add_suspended(task));
            }
        }
        None => {}
    }
    snapshot.raced += 1;
    Some(snapshot.add_running(None, Work::Unknown))
}

fn is_waiting_for_event(frame: &LiveFrame) -> bool {
    let text = &frame.code.text;
    text.bare_name() == "wait" && text.file.ends_with("/asyncio/locks.py")
}

fn name_at(heap: &Heap, name: Option<u64>) -> Option<String> {
    let name = name?;
    // From 3.12 on, a default name is only a number until it is first used.
    match &*heap.type_name(name)? {
        "int" => Some(format!("Task-{}", heap.word(name, heap.offset(INT_DIGITS))? as u32)),
        _ => heap.string(name),
    }
}

fn frame_of(heap: &Heap, generator: u64) -> Option<u64> {
    match heap.layout.generators {
        Generators::WithoutDelegation => None,
        Generators::RunningFlag { .. } | Generators::StateInFrame { .. } => {
            heap.pointer(generator, GENERATOR_FRAME)
        }
        Generators::FrameInside { frame, .. }
        | Generators::FrameInsideWithPointer { frame, .. } => generator.checked_add(frame as u64),
    }
}

fn is_running(heap: &Heap, generator: u64) -> Option<bool> {
    let is_executing = |address, state| {
        Some(heap.word(address, state)? as i8 == heap.layout.executing_state as i8)
    };
    match heap.layout.generators {
        Generators::WithoutDelegation => None,
        Generators::RunningFlag { is_running, .. } => {
            Some(heap.word(generator, is_running)? as u8 != 0)
        }
        Generators::StateInFrame { frame_state, .. } => {
            is_executing(heap.pointer(generator, GENERATOR_FRAME)?, frame_state)
        }
        Generators::FrameInside { state, .. }
        | Generators::FrameInsideWithPointer { state, .. } => is_executing(generator, state),
    }
}

/// The frame of a generator or a coroutine that is neither running nor finished, and the object that it awaits.
fn suspended_frame(heap: &Heap, generator: u64) -> Option<(u64, u64)> {
    let layout = heap.layout;
    let is_suspended = |address, state| {
        heap.word(address, state).is_some_and(|state| (state as i8) < layout.executing_state as i8)
    };
    let size = |frame, count| Some(8 * u64::try_from(heap.word(frame, count)? as i32).ok()?);
    let (frame, values_end) = match layout.generators {
        Generators::WithoutDelegation => return None,
        Generators::RunningFlag { is_running, frame_values_end, .. } => {
            let frame = heap.pointer(generator, GENERATOR_FRAME)?;
            if heap.word(generator, is_running)? as u8 != 0 {
                return None;
            }
            (frame, heap.pointer(frame, frame_values_end)?)
        }
        Generators::StateInFrame { frame_state, frame_values, frame_value_count, .. } => {
            let frame = heap.pointer(generator, GENERATOR_FRAME)?;
            if !is_suspended(frame, frame_state) {
                return None;
            }
            (frame, heap.word(frame, frame_values)?.checked_add(size(frame, frame_value_count)?)?)
        }
        Generators::FrameInside { state, frame, frame_values, frame_value_count } => {
            if !is_suspended(generator, state) {
                return None;
            }
            let frame = generator + frame as u64;
            (frame, frame + frame_values as u64 + size(frame, frame_value_count)?)
        }
        Generators::FrameInsideWithPointer { state, frame, frame_values_end, .. } => {
            if !is_suspended(generator, state) {
                return None;
            }
            let frame = generator + frame as u64;
            (frame, heap.word(frame, frame_values_end)?)
        }
    };
    let awaited =
        heap.word(values_end.checked_sub(8 * (1 + layout.values_above_awaited as u64))?, 0)?;
    Some((frame, heap.referent(awaited)))
}
