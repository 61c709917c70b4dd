//! Polling all the threads of a process: finding and naming them, and relating their waits to each other.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use hashbrown::{HashMap, HashSet};
use profile::{Thread, Waiting, short_label};
use remote_python::Interpreter;

use super::collected::{Collected, Summary};
use super::diagnostics::{PollDiagnostic, Subject};
use super::polled_thread::{PolledThread, Surroundings};
use super::processes::{Poll, Polled, Tick};
use super::short_threads::NewThreads;
use super::tasks::TaskCounts;
use super::wait_reader::WaitReader;

/// In nanoseconds.
const NAME_INTERVAL: u64 = 500_000_000;
const MAX_GIL_HOLDERS: usize = 5000;
/// A coroutine that blocks its thread for a smaller part of the recording is not mentioned.
const MIN_BLOCKING_PERCENT: u64 = 2;
/// Of the threads that have not run since the poll before, each poll asks about this many whether they have woken.
const THREADS_ASKED_AT_ONCE: usize = 16;

/// By the ids that the threads have in their own namespace.
type PythonNames = HashMap<u32, String>;

pub struct ThreadPoll {
    reader: WaitReader,
    tasks: TaskCounts,
}

#[derive(Default)]
pub struct ProcessThreads {
    threads: BTreeMap<u32, PolledThread>,
    /// Those that the last poll has found ended. A main thread that has ended stays listed as long as its process.
    ended: HashSet<u32>,
    new_at_last_poll: NewThreads,
    next_naming: u64,
    /// When the newest thread was first seen.
    last_start: u64,
}

impl ThreadPoll {
    pub fn new(tasks: TaskCounts) -> Self {
        Self { reader: WaitReader::default(), tasks }
    }
}

impl Poll for ThreadPoll {
    type Process = ProcessThreads;
    const SUBJECT: Subject = Subject::Threads;
    const MAX_CPU_PERCENT: u32 = 12;

    fn poll(&mut self, tick: Tick, process: Polled<ProcessThreads>, collected: &mut Collected) {
        let Polled { pid, interpreter, state } = process;
        let mut interpreter = interpreter.get();
        // A set has them in random order, so those that are read first are a fair sample.
        let unopened: HashSet<u32> =
            remote_process::threads(pid).filter(|tid| !state.threads.contains_key(tid)).collect();
        let new = &unopened - &std::mem::take(&mut state.ended);
        if !new.is_empty() {
            state.next_naming = 0;
            state.last_start = tick.time;
        }
        let mut names = state.names_if_due(tick, interpreter.as_deref_mut());

        let ids: Vec<u32> = unopened.iter().chain(state.threads.keys()).copied().collect();
        let turns = ids.len().div_ceil(THREADS_ASKED_AT_ONCE).max(1) as u32;
        let mut surroundings = Surroundings {
            tick,
            tasks: self.tasks.of(pid),
            is_deadlocked: new.is_empty()
                && !state.threads.values().any(PolledThread::can_bring_work),
            asks_whether_woken: false,
        };
        let mut gil_wait = 0;
        for tid in ids {
            let Some(thread) = state.get_or_open(pid, tid, tick) else {
                state.ended.insert(tid);
                continue;
            };
            if let Some(names) = &mut names {
                thread.rename(python_name(&thread.shown, names, interpreter.as_deref_mut()));
            }

            surroundings.asks_whether_woken = tid % turns == tick.number % turns;
            let polled =
                thread.poll(surroundings, &mut self.reader, interpreter.as_deref_mut(), collected);
            let Some(blocked) = polled else {
                state.ended.insert(tid);
                continue;
            };
            if thread.last_reason() == Some(Waiting::Gil) {
                gil_wait += blocked;
            } else if let Some(label) = thread.blocking_coroutine()
                && blocked > 0
            {
                *collected.summary.blocking_calls.entry_ref(label).or_default() += blocked;
            }
        }
        state.finish_ended_threads(tick, collected);
        state.note_new_threads(new, tick);

        if gil_wait > 0
            && let Some(interpreter) = interpreter
        {
            state.blame_gil_holder(interpreter, gil_wait, collected);
        }
    }

    fn end(&mut self, tick: Tick, process: Polled<ProcessThreads>, collected: &mut Collected) {
        let state = process.state;
        state.ended.extend(state.threads.keys());
        state.finish_ended_threads(tick, collected);
        self.reader.forget(process.pid);
    }

    fn summarise(&self, summary: &mut Summary) {
        let longest = summary.blocking_calls.iter().max_by_key(|&(_, time)| time);
        if let Some((label, &nanoseconds)) = longest
            && 100 * nanoseconds >= MIN_BLOCKING_PERCENT * summary.length
        {
            summary
                .diagnostics
                .push(PollDiagnostic::BlockedEventLoop { coroutine: label.clone(), nanoseconds });
        }
    }
}

fn python_name(
    thread: &Thread,
    names: &mut PythonNames,
    interpreter: Option<&mut Interpreter>,
) -> Option<String> {
    // The main thread keeps the system's name, which is that of the program.
    if thread.tid == thread.pid {
        return None;
    }
    names.remove(&interpreter?.threads.tid_in_namespace(thread.tid))
}

impl ProcessThreads {
    /// `None` if the thread is new and has ended already.
    fn get_or_open(&mut self, pid: u32, tid: u32, tick: Tick) -> Option<&mut PolledThread> {
        match self.threads.entry(tid) {
            Entry::Occupied(known) => Some(known.into_mut()),
            Entry::Vacant(place) => Some(place.insert(PolledThread::new(pid, tid, tick)?)),
        }
    }

    fn finish_ended_threads(&mut self, tick: Tick, collected: &mut Collected) {
        let new = &self.new_at_last_poll;
        let (short, others): (Vec<_>, Vec<_>) =
            self.ended.iter().filter_map(|tid| self.threads.remove(tid)).partition(|thread| {
                new.ids.contains(&thread.shown.tid) && !tick.is_end_of_recording
            });

        let sample: Vec<_> = short.iter().map(PolledThread::as_short_thread).collect();
        let time_of_each = new.time_of_each(&sample, tick.since_last);
        for mut thread in short {
            let unseen = time_of_each.saturating_sub(thread.as_short_thread().counted);
            thread.end(tick, unseen, collected);
        }
        for mut thread in others {
            // On average, it has ended halfway between two polls.
            thread.end(tick, tick.since_last / 2, collected);
        }
    }

    fn note_new_threads(&mut self, ids: HashSet<u32>, tick: Tick) {
        // The first poll finds every thread new, however old it is.
        if !tick.is_first() {
            let missed = ids.intersection(&self.ended).count();
            self.new_at_last_poll = NewThreads { ids, since_poll_before: tick.since_last, missed };
        }
    }

    fn names_if_due(
        &mut self,
        tick: Tick,
        interpreter: Option<&mut Interpreter>,
    ) -> Option<PythonNames> {
        if tick.time < self.next_naming {
            return None;
        }
        // A thread that has just started has the name of the one that started it.
        self.next_naming = tick.time + NAME_INTERVAL.min((tick.time - self.last_start) / 2);
        Some(interpreter.map(|python| python.threads.names()).unwrap_or_default())
    }

    fn blame_gil_holder(
        &self,
        interpreter: &mut Interpreter,
        weight: u64,
        collected: &mut Collected,
    ) {
        let holders = interpreter.threads.gil_holders();
        let holds =
            |(tid, _): &(&u32, _)| holders.contains(&interpreter.threads.tid_in_namespace(**tid));
        let Some((&tid, holder)) = self.threads.iter().find(holds) else { return };
        let function = interpreter
            .stack(tid)
            .ok()
            .and_then(|stack| Some(stack.first()?.to_frame().without_line()));
        let function =
            function.map_or("native code".into(), |frame| short_label(&frame, &collected.folder));
        // A server can start a thread with a default name for each request.
        let has_own_name = !holder.shown.name.starts_with("Thread-");
        let key =
            if has_own_name { format!("{function} in {}", holder.shown.name) } else { function };
        let holders = &mut collected.summary.gil_holders;
        let has_room = holders.len() < MAX_GIL_HOLDERS || holders.contains_key(&key);
        *holders.entry(if has_room { key } else { "other functions".into() }).or_default() +=
            weight;
    }
}
