//! What one reading of a process's tasks has found.

use std::iter::successors;
use std::time::Duration;

use crate::threads::LiveFrame;

/// The most tasks that are taken to be waiting for each other in a row.
const MAX_NESTING: usize = 256;

#[derive(Default)]
pub struct Snapshot {
    pub tasks: Vec<Task>,
    pub running: Vec<Running>,
    /// The reads that were discarded, because a task or a list changed meanwhile.
    pub raced: u64,
}

/// One that is suspended.
pub struct Task {
    pub kind: TaskKind,
    /// An asyncio task has one from 3.8 on.
    pub name: Option<String>,
    /// Outermost first.
    pub frames: Vec<LiveFrame>,
    /// Whether what it has waited for has happened, so that it only needs its turn. This is known of asyncio's tasks.
    pub is_ready: bool,
    /// If it is in `asyncio.sleep`, the time of `CLOCK_MONOTONIC` at which that is over.
    pub end_of_sleep: Option<Duration>,
    /// The index of a task that is waiting for this one. These links form no cycle.
    pub awaited_by: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum TaskKind {
    Asyncio,
    Greenlet,
}

/// A task or a job whose frames are on a thread's stack.
pub struct Running {
    pub name: Option<String>,
    pub work: Work,
    pub awaited_by: Option<usize>,
}

pub enum Work {
    /// With its outermost frame.
    Coroutine(LiveFrame),
    /// A pool's function has called this one, or a native one.
    Job { tid: u32, runner: LiveFrame, function: Option<LiveFrame> },
    /// It is a greenlet, or it has changed while it was being read.
    Unknown,
}

/// An index into one of a snapshot's lists.
#[derive(Clone, Copy)]
pub enum Member {
    Suspended(usize),
    Running(usize),
}

impl Running {
    pub fn is_job(&self) -> bool {
        matches!(self.work, Work::Job { .. })
    }
}

impl Snapshot {
    /// A pool's jobs do not count.
    pub fn has_no_tasks(&self) -> bool {
        self.tasks.is_empty() && self.running.iter().all(Running::is_job) && self.raced == 0
    }

    pub(super) fn add_suspended(&mut self, task: Task) -> Member {
        self.tasks.push(task);
        Member::Suspended(self.tasks.len() - 1)
    }

    pub(super) fn add_running(&mut self, name: Option<String>, work: Work) -> Member {
        self.running.push(Running { name, work, awaited_by: None });
        Member::Running(self.running.len() - 1)
    }

    pub(super) fn is_ready_or_running(&self, member: Member) -> bool {
        match member {
            Member::Suspended(index) => self.tasks[index].is_ready,
            Member::Running(_) => true,
        }
    }

    /// Notes that the task `awaiter` is waiting for `member`, unless that would close a cycle.
    pub(super) fn link(&mut self, awaiter: usize, member: Member) {
        match member {
            Member::Running(index) => self.running[index].awaited_by = Some(awaiter),
            Member::Suspended(index) => {
                let outer = successors(Some(awaiter), |&task| self.tasks[task].awaited_by);
                if outer.enumerate().all(|(depth, task)| task != index && depth < MAX_NESTING) {
                    self.tasks[index].awaited_by = Some(awaiter);
                }
            }
        }
    }
}
