//! Putting the work of a task, or of a pool's job, under the suspended tasks that await it.
//!
//! ```text
//!     the thread's stack   <module>; run; _run_once; Handle._run; fetch; parse
//!     the poll's sighting  serve; handle; gather -> fetch
//!     the result           serve; handle; gather; fetch; parse
//! ```
//!
//! A sample does not say which task it is of, only which function that task began with. It gets the awaiters that
//! the nearest poll has found for that function. Where different callers start the same function, that is exact for
//! work which outlasts the time between two polls. Shorter work is divided among them in proportion to its time.

use std::collections::VecDeque;
use std::ops::Range;

use hashbrown::HashMap;
use profile::{FrameId, Frames, Sample};

use super::REMEMBERED_TIME;

/// In nanoseconds. Between fewer polls that have found no task, there may have been tasks too short to be seen.
const SHORTEST_TIME_WITHOUT_TASKS: u64 = 100_000_000;

/// Where a task or a job begins in a thread's stack. `F` stands for a function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Entry<F> {
    Coroutine(F),
    /// Nothing is outside it.
    Greenlet(F),
    /// A pool's function, and the one that it has called unless that is native.
    Job(F, Option<F>),
}

/// What one poll has found out about one entry.
pub struct Sighting {
    pub time: u64,
    pub pid: u32,
    /// It is known for a job.
    pub tid: Option<u32>,
    pub entry: Entry<FrameId>,
    /// Outermost first. `None` for a job that no task awaits, whose stack stays as it is.
    pub awaiters: Option<Vec<FrameId>>,
}

/// A function, whatever its line, and however much of its qualified name the frame's source knows.
type FunctionId = usize;

#[derive(Default)]
pub struct Awaiters {
    /// For each process and entry, in time order.
    sightings: HashMap<u32, HashMap<Entry<FunctionId>, VecDeque<Sighting>>>,
    /// For each process, in order. Polls may not look for jobs in those times, when nothing can await one.
    times_without_tasks: HashMap<u32, Vec<Range<u64>>>,
    functions: HashMap<(String, String, Option<u32>), FunctionId>,
    function_of_frame: HashMap<FrameId, FunctionId>,
}

impl<F> Entry<F> {
    pub fn map<T>(self, mut convert: impl FnMut(F) -> T) -> Entry<T> {
        match self {
            Self::Coroutine(function) => Entry::Coroutine(convert(function)),
            Self::Greenlet(function) => Entry::Greenlet(convert(function)),
            Self::Job(runner, function) => Entry::Job(convert(runner), function.map(convert)),
        }
    }
}

impl Awaiters {
    pub fn add(&mut self, sighting: Sighting, frames: &Frames) {
        let entry = sighting.entry.map(|frame| self.function(frame, frames));
        let all = self.sightings.entry(sighting.pid).or_default().entry(entry).or_default();
        while all.front().is_some_and(|oldest| oldest.time + REMEMBERED_TIME < sighting.time) {
            all.pop_front();
        }
        all.push_back(sighting);
    }

    pub fn add_time_without_tasks(&mut self, pid: u32, time: Range<u64>) {
        let times = self.times_without_tasks.entry(pid).or_default();
        match times.last_mut() {
            Some(last) if last.end == time.start => last.end = time.end,
            _ => times.push(time),
        }
    }

    /// Forgets what has not been seen lately.
    pub fn forget_old(&mut self, now: u64) {
        self.times_without_tasks.retain(|_, times| {
            times.retain(|time| time.end + REMEMBERED_TIME > now);
            !times.is_empty()
        });
        self.sightings.retain(|_, entries| {
            entries
                .retain(|_, all| all.back().is_some_and(|last| last.time + REMEMBERED_TIME > now));
            !entries.is_empty()
        });
    }

    /// If the sample is of a task or of an awaited job, this replaces the frames of the event loop or the pool.
    pub fn apply(&mut self, sample: &mut Sample, frames: &Frames) {
        if !self.sightings.contains_key(&sample.thread.pid) {
            return;
        }
        let mut python = Vec::new();
        for (position, &frame) in sample.frames.iter().enumerate() {
            if frames[frame].is_python() {
                python.push((position, self.function(frame, frames)));
            }
        }

        // Each entry comes with the position of its first frame.
        let mut entries = Vec::new();
        let may_be_awaited = self.may_have_tasks(sample.thread.pid, middle_of(sample));
        for (index, &(position, function)) in python.iter().enumerate() {
            if may_be_awaited {
                let callee = python.get(index + 1);
                let start_of_job = callee.map_or(position + 1, |&(position, _)| position);
                entries.push((
                    Entry::Job(function, callee.map(|&(_, function)| function)),
                    start_of_job,
                ));
            }
            entries.push((Entry::Coroutine(function), position));
        }
        // An event loop can run in a greenlet, so this comes last.
        entries.extend(
            python.first().map(|&(position, function)| (Entry::Greenlet(function), position)),
        );

        let sightings = &self.sightings[&sample.thread.pid];
        for (entry, start) in entries {
            let seen = sightings.get(&entry).and_then(|all| nearest(all, sample));
            if let Some(awaiters) = seen.and_then(|seen| seen.awaiters.as_ref()) {
                sample.frames.splice(..start, awaiters.iter().copied());
                return;
            }
        }
    }

    fn may_have_tasks(&self, pid: u32, time: u64) -> bool {
        let Some(without_tasks) = self.times_without_tasks.get(&pid) else { return true };
        let is_long = |range: &Range<u64>| range.end - range.start >= SHORTEST_TIME_WITHOUT_TASKS;
        !without_tasks.iter().any(|range| range.contains(&time) && is_long(range))
    }

    fn function(&mut self, id: FrameId, frames: &Frames) -> FunctionId {
        *self.function_of_frame.entry(id).or_insert_with(|| {
            let frame = &frames[id];
            let bare_name = frame.name.rsplit('.').next().unwrap_or_default();
            let key = (frame.file.clone(), bare_name.to_owned(), frame.first_line);
            let next = self.functions.len();
            *self.functions.entry(key).or_insert(next)
        })
    }
}

/// A wait's sample has the time of its start.
fn middle_of(sample: &Sample) -> u64 {
    sample.time + sample.weight / 2
}

/// Of those of the polls just before and after the sample, one of the sample's own thread is best.
fn nearest<'a>(all: &'a VecDeque<Sighting>, sample: &Sample) -> Option<&'a Sighting> {
    let time = middle_of(sample);
    let split = all.partition_point(|seen| seen.time < time);
    let before = all.range(..split).rev().take_while(|seen| seen.time == all[split - 1].time);
    let after = all.range(split..).take_while(|seen| seen.time == all[split].time);
    before
        .chain(after)
        .filter(|seen| seen.time.abs_diff(time) <= REMEMBERED_TIME)
        .min_by_key(|seen| (seen.tid != Some(sample.thread.tid), seen.time.abs_diff(time)))
}

#[cfg(test)]
mod tests {
    use profile::{Frame, Kind, Thread};

    use super::*;

    #[derive(Default)]
    struct Example {
        frames: Frames,
        awaiters: Awaiters,
    }

    impl Example {
        fn frame(&mut self, name: &str) -> FrameId {
            let kind = if name.starts_with("c:") { Kind::Native } else { Kind::Python };
            self.frames.intern(Frame::new(kind, name, "a.py"))
        }

        fn stack(&mut self, names: &str) -> Vec<FrameId> {
            names.split_whitespace().map(|name| self.frame(name)).collect()
        }

        fn see(&mut self, time: u64, tid: Option<u32>, entry: Entry<&str>, awaiters: Option<&str>) {
            let entry = entry.map(|name| self.frame(name));
            let awaiters = awaiters.map(|names| self.stack(names));
            self.awaiters.add(Sighting { time, pid: 1, tid, entry, awaiters }, &self.frames);
        }

        fn shown(&mut self, time: u64, tid: u32, names: &str) -> String {
            let thread = Thread { pid: 1, tid, name: String::new() };
            let mut sample =
                Sample { time, thread, frames: self.stack(names), ..Sample::default() };
            self.awaiters.apply(&mut sample, &self.frames);
            let names: Vec<_> = sample.frames.iter().map(|&id| &*self.frames[id].name).collect();
            names.join(" ")
        }
    }

    #[test]
    fn a_running_task_gets_the_awaiters_of_the_nearest_poll() {
        let mut example = Example::default();
        example.see(10, None, Entry::Coroutine("Client.fetch"), Some("list gather"));
        example.see(20, None, Entry::Coroutine("Client.fetch"), Some("search gather"));

        assert_eq!(example.shown(14, 1, "run c:step fetch c:loads"), "list gather fetch c:loads");
        assert_eq!(example.shown(16, 1, "run c:step fetch"), "search gather fetch");
        assert_eq!(example.shown(16, 1, "run callback"), "run callback");
        assert_eq!(example.shown(2 * REMEMBERED_TIME, 1, "run handler fetch"), "run handler fetch");
    }

    #[test]
    fn a_job_gets_the_awaiters_of_its_own_thread() {
        let mut example = Example::default();
        example.see(10, Some(2), Entry::Job("run", Some("resize")), Some("upload"));
        example.see(10, Some(3), Entry::Job("run", Some("resize")), Some("preview"));
        example.see(10, Some(4), Entry::Job("run", Some("resize")), None);
        example.see(10, Some(5), Entry::Job("run", None), Some("nap"));

        assert_eq!(example.shown(11, 2, "worker run c:call resize"), "upload resize");
        assert_eq!(example.shown(11, 3, "worker run resize"), "preview resize");
        assert_eq!(example.shown(11, 4, "worker run resize"), "worker run resize");
        assert_eq!(example.shown(11, 5, "worker run c:sleep"), "nap c:sleep");
        assert_eq!(example.shown(11, 1, "main resize"), "main resize");
    }

    #[test]
    fn a_job_has_no_awaiters_while_there_are_no_tasks() {
        let mut example = Example::default();
        let unit = SHORTEST_TIME_WITHOUT_TASKS / 4;
        for (start, end) in [(0, 4), (5, 6), (8, 10), (10, 12)] {
            example.awaiters.add_time_without_tasks(1, start * unit..end * unit);
        }
        example.see(7 * unit, Some(2), Entry::Job("run", Some("resize")), Some("upload"));

        assert_eq!(example.shown(unit, 2, "worker run resize"), "worker run resize");
        assert_eq!(example.shown(5 * unit, 2, "worker run resize"), "upload resize");
        assert_eq!(example.shown(11 * unit, 2, "worker run resize"), "worker run resize");
    }

    #[test]
    fn a_greenlets_function_is_an_ordinary_one_where_it_has_a_caller() {
        let mut example = Example::default();
        example.see(10, None, Entry::Greenlet("fetch"), Some("main"));

        assert_eq!(example.shown(11, 1, "c:bootstrap fetch"), "main fetch");
        assert_eq!(example.shown(11, 1, "view fetch"), "view fetch");
    }
}
