//! Following a process and its descendants, and deciding how often to poll them.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::BuildHasher;
use std::time::{Duration, Instant};

use hashbrown::DefaultHashBuilder;
use log::trace;
use perf_records::now;
use remote_process::Descendants;
use remote_python::LazyInterpreter;

use super::collected::{Collected, Settings, Summary};
use super::diagnostics::{PollDiagnostic, Subject};

const LISTING_INTERVAL: Duration = Duration::from_millis(25);
/// For how long a request for a process holds.
const REQUEST_LIFETIME: Duration = Duration::from_secs(2);
/// A poll counts as at most this many times as costly as those before it, or as [`SMALL_COST`].
const MAX_COST_GROWTH: u32 = 8;
const SMALL_COST: Duration = Duration::from_micros(500);
const MAX_WARNED_PROCESSES: usize = 3;

/// One kind of poll.
pub trait Poll {
    /// What it keeps for each process.
    type Process: Default;
    const SUBJECT: Subject;
    /// Polls become rarer until they take no more than this percentage of a CPU's time.
    const MAX_CPU_PERCENT: u32;
    /// Whether it polls only the processes that it has been asked for lately, and not all descendants.
    const IS_ON_REQUEST: bool = false;

    fn poll(&mut self, tick: Tick, process: Polled<Self::Process>, collected: &mut Collected);
    /// The process has ended, or the recording has.
    fn end(&mut self, tick: Tick, process: Polled<Self::Process>, collected: &mut Collected);
    fn summarise(&self, _summary: &mut Summary) {}
}

/// The time of a poll. All are nanoseconds.
#[derive(Clone, Copy)]
pub struct Tick {
    pub settings: Settings,
    pub time: u64,
    /// The time since the poll before, which is zero for the first, and since the first.
    pub since_last: u64,
    pub since_first: u64,
    /// How many polls there have been before this one.
    pub number: u32,
    pub is_end_of_recording: bool,
}

impl Tick {
    pub fn is_first(&self) -> bool {
        self.number == 0
    }
}

pub struct Polled<'a, T> {
    pub pid: u32,
    pub interpreter: &'a mut LazyInterpreter,
    pub state: &'a mut T,
}

pub struct Processes<P: Poll> {
    poll: P,
    /// `None` for a poll on request.
    descendants: Option<Descendants>,
    /// The processes that the recording has seen start, or has asked for, since the last poll.
    added: BTreeSet<u32>,
    members: BTreeMap<u32, Member<P>>,
    next_listing: Instant,
    last: Tick,
    polls: u32,
    /// A moving average of the CPU time that a poll takes.
    cost: Duration,
    problems: BTreeMap<u32, String>,
}

struct Member<P: Poll> {
    interpreter: LazyInterpreter,
    state: P::Process,
    added_at: Instant,
}

impl<P: Poll> Member<P> {
    fn is_wanted(&self) -> bool {
        !P::IS_ON_REQUEST || self.added_at.elapsed() < REQUEST_LIFETIME
    }

    fn polled(&mut self, pid: u32) -> Polled<'_, P::Process> {
        Polled { pid, interpreter: &mut self.interpreter, state: &mut self.state }
    }
}

impl<P: Poll> Processes<P> {
    /// `start` is the time at which the recording began.
    pub fn new(poll: P, settings: Settings, start: u64) -> Self {
        common::system::allow_most_open_files();
        Self {
            poll,
            descendants: if P::IS_ON_REQUEST { None } else { Some(Descendants::of(settings.root)) },
            added: BTreeSet::new(),
            members: BTreeMap::new(),
            next_listing: Instant::now(),
            last: Tick {
                settings,
                time: start,
                since_last: 0,
                since_first: 0,
                number: 0,
                is_end_of_recording: false,
            },
            polls: 0,
            cost: Duration::ZERO,
            problems: BTreeMap::new(),
        }
    }

    pub fn add(&mut self, pid: u32) {
        self.added.insert(pid);
    }

    pub fn has_work(&self) -> bool {
        !P::IS_ON_REQUEST || !self.added.is_empty() || self.members.values().any(Member::is_wanted)
    }

    fn next_tick(&mut self) -> Tick {
        let is_first = self.polls == 0;
        // The first poll stands for the start, however late a busy CPU lets it run, so that no wait before it is lost.
        let time = if is_first && !P::IS_ON_REQUEST { self.last.time } else { now() };
        let since_last = if is_first { 0 } else { time - self.last.time };
        let since_first = self.last.since_first + since_last;
        self.last = Tick { time, since_last, since_first, number: self.polls, ..self.last };
        self.last
    }

    /// Returns the time from the start of this poll to that of the next.
    pub fn poll(&mut self, collected: &mut Collected) -> Duration {
        let tick = self.next_tick();
        let started = cpu_time();
        if Instant::now() >= self.next_listing || !self.added.is_empty() {
            self.update_members(tick, collected);
        }
        for (&pid, member) in self.members.iter_mut().filter(|(_, member)| member.is_wanted()) {
            member.interpreter.follow_exec();
            self.poll.poll(tick, member.polled(pid), collected);
            match &member.interpreter.problem {
                Some(problem) if self.problems.len() < MAX_WARNED_PROCESSES => {
                    _ = self.problems.insert(pid, problem.clone())
                }
                Some(_) => {}
                None => _ = self.problems.remove(&pid),
            }
        }
        self.polls += 1;
        // A new part of the recording has nothing to say about processes that have ended.
        if collected.summary.length == 0 {
            self.problems.retain(|pid, _| self.members.contains_key(pid));
        }
        collected.summary.length += tick.since_last;
        // One poll can take far longer than the next will, as when it has read a library's symbols. A long pause after
        // it would only miss what the program does meanwhile.
        let used = cpu_time() - started;
        trace!(
            "{:?}: a poll came {} ns after the last, and took {used:?}",
            P::SUBJECT,
            tick.since_last
        );
        let cost = used.min(MAX_COST_GROWTH * self.cost.max(SMALL_COST));
        self.cost = (3 * self.cost + cost) / 4;
        self.summarise(tick, &mut collected.summary);
        // The interval varies by chance, so that it cannot stay in step with a timer of the program's.
        let chance = DefaultHashBuilder::default().hash_one(tick.time) % 1000;
        tick.settings
            .interval
            .max(self.cost * 100 / P::MAX_CPU_PERCENT)
            .mul_f64(0.5 + chance as f64 / 1000.0)
    }

    pub fn finish(mut self, collected: &mut Collected) {
        self.poll(collected);
        let tick = Tick { since_last: 0, is_end_of_recording: true, ..self.last };
        for (&pid, member) in &mut self.members {
            self.poll.end(tick, member.polled(pid), collected);
        }
        self.summarise(tick, &mut collected.summary);
    }

    fn update_members(&mut self, tick: Tick, collected: &mut Collected) {
        let mut added = std::mem::take(&mut self.added);
        added.retain(|&pid| remote_process::is_alive(pid));
        let living = match &mut self.descendants {
            Some(descendants) => {
                descendants.add(added.clone());
                descendants.update().clone()
            }
            None => {
                let known = self.members.keys().filter(|&&pid| remote_process::is_alive(pid));
                known.chain(&added).copied().collect()
            }
        };

        self.members.retain(|&pid, member| {
            let is_alive = living.contains(&pid);
            if !is_alive {
                self.poll.end(tick, member.polled(pid), collected);
            }
            is_alive
        });
        for pid in living {
            let member = self.members.entry(pid).or_insert_with(|| Member {
                interpreter: LazyInterpreter::new(pid),
                state: P::Process::default(),
                added_at: Instant::now(),
            });
            if added.contains(&pid) {
                member.added_at = Instant::now();
            }
        }
        self.next_listing = Instant::now() + LISTING_INTERVAL;
    }

    fn summarise(&self, tick: Tick, summary: &mut Summary) {
        summary.diagnostics.clear();
        for cause in self.problems.values() {
            summary.diagnostics.push(PollDiagnostic::UnreadableProcess {
                subject: P::SUBJECT,
                cause: cause.clone(),
            });
        }

        let interval = Duration::from_nanos(tick.since_first) / self.polls.max(1);
        let affordable = self.cost * 100 / P::MAX_CPU_PERCENT;
        if interval > 2 * tick.settings.interval && affordable > tick.settings.interval {
            summary.diagnostics.push(PollDiagnostic::RateLowered {
                subject: P::SUBJECT,
                interval,
                cost: (interval < 4 * affordable).then_some(self.cost),
            });
        }
        self.poll.summarise(summary);
    }
}

/// That of this thread.
fn cpu_time() -> Duration {
    use rustix::time::{ClockId, clock_gettime};
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::polling::RunningTime;

    struct NoPoll;

    impl Poll for NoPoll {
        type Process = ();
        const SUBJECT: Subject = Subject::Threads;
        const MAX_CPU_PERCENT: u32 = 100;

        fn poll(&mut self, _: Tick, _: Polled<()>, _: &mut Collected) {}
        fn end(&mut self, _: Tick, _: Polled<()>, _: &mut Collected) {}
    }

    #[test]
    fn the_time_before_a_late_first_poll_is_counted() {
        const DELAY: u64 = 1_000_000_000;
        let settings = Settings {
            root: std::process::id(),
            waits: true,
            native_pools: false,
            running: RunningTime::Sampled,
            interval: Duration::from_millis(5),
        };
        let mut collected = Collected::new("");
        let mut processes = Processes::new(NoPoll, settings, now() - DELAY);

        processes.poll(&mut collected);
        processes.finish(&mut collected);

        assert!(collected.summary.length >= DELAY);
    }
}
