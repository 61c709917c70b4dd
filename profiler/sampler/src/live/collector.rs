//! The thread that empties the rings, puts their entries in time order, and completes each sample.

use std::collections::VecDeque;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::mpsc::{SendError, SyncSender};
use std::time::{Duration, Instant};

use common::title::ThreadNames;
use log::debug;
use perf_records::{Entry, Events, Record, Ring, TimedEntry, Totals, wait_until_readable};
use remote_python::capture::{CodeCopy, Outcome};

use super::coverage::Coverage;
use super::ebpf::EbpfCapture;
use super::holds::Holds;
use super::interpreters::Interpreters;
use super::preempting::{PreemptingReaders, ProcessReaders};
use super::{Observation, PythonStack, Taken};
use crate::scheduling;

/// How often the rings are emptied. A thread's name and a mapped file are looked up only then, and may be gone if
/// that is late.
const SHORT_ROUND: Duration = Duration::from_millis(4);
/// At a low rate, waking costs more than the samples do. So the rounds are longer from this interval on.
const LOW_RATE_INTERVAL: Duration = Duration::from_millis(10);
const LONG_ROUND: Duration = Duration::from_millis(100);
const CPU_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// Where entries and Python frames come from.
pub enum Source {
    WithoutFrames(Vec<Ring>),
    Ebpf { rings: Vec<Ring>, capture: Box<EbpfCapture>, interpreters: Interpreters },
    Preempting(PreemptingReaders),
}

pub struct Collector {
    events: Events,
    source: Source,
    /// For the samples that this thread finds in a ring before that ring's reader does.
    own_readers: ProcessReaders,
    /// The entries that earlier ones may still have to precede, in time order.
    waiting: VecDeque<Taken>,
    thread_names: ThreadNames,
    coverage: Coverage,
    holds: Holds,
    captures: CaptureCounts,
    lost_switches: u64,
}

/// How many samples have had each result, for the debug log.
#[derive(Debug, Default)]
struct CaptureCounts {
    exact: u64,
    inferred: u64,
    outside_python_code: u64,
    torn: u64,
    thread_had_left_python_when_read: u64,
    /// The process had no known interpreter, or the eBPF program's ring buffer was full.
    not_captured: u64,
}

impl CaptureCounts {
    fn add(&mut self, python: Option<&PythonStack>) {
        let count = match python {
            None => &mut self.not_captured,
            Some(stack) if stack.raw.outcome == Outcome::Torn => &mut self.torn,
            Some(stack) if stack.raw.frames.is_empty() && stack.is_inferred => {
                &mut self.thread_had_left_python_when_read
            }
            Some(stack) if stack.raw.frames.is_empty() => &mut self.outside_python_code,
            Some(stack) if stack.is_inferred => &mut self.inferred,
            Some(_) => &mut self.exact,
        };
        *count += 1;
    }
}

type Sent = Result<(), SendError<Observation>>;

impl Collector {
    pub fn new(events: Events, source: Source) -> Self {
        Self {
            coverage: Coverage::new(events.event.is_clock.then_some(events.event.period)),
            events,
            source,
            own_readers: ProcessReaders::default(),
            waiting: VecDeque::new(),
            thread_names: ThreadNames::default(),
            holds: Holds::default(),
            captures: CaptureCounts::default(),
            lost_switches: 0,
        }
    }

    pub fn run(mut self, output: &SyncSender<Observation>, should_stop: &AtomicBool) -> Totals {
        // On a busy machine, a new interpreter would otherwise run for a while before the eBPF program knows it.
        if matches!(self.source, Source::Ebpf { .. })
            && let Err(error) = scheduling::ask_for_short_slice()
        {
            debug!("the collector keeps the default time slice: {error}");
        }

        let mut next_cpu_check = Instant::now() + CPU_CHECK_INTERVAL;
        while !should_stop.load(Relaxed) {
            // Whatever is older than an entry of the last round is in a ring by now.
            let settled = self.waiting.back().map_or(0, |newest| newest.timed.time);
            if self.round(settled, output).is_err() {
                break;
            }
            if Instant::now() >= next_cpu_check {
                self.cover_new_cpus();
                next_cpu_check = Instant::now() + CPU_CHECK_INTERVAL;
            }
            self.wait();
        }

        let (counted, lost_records) = self.events.stop();
        _ = self.round(u64::MAX, output);
        debug!("the samples' Python frames: {:?}", self.captures);
        let covered = self.coverage.total();
        let mut lost = lost_records.saturating_sub(self.lost_switches);
        if self.events.event.is_clock {
            // A loss at the very end has no record, so its switches are still included.
            lost = lost.min(counted.saturating_sub(covered) / self.events.event.period);
        }
        debug!(
            "the events have counted {counted}, the profile has {covered}, and {lost} samples were lost"
        );
        let unsampled = counted.saturating_sub(covered + lost * self.events.event.period);
        Totals { lost, unsampled: Some(unsampled), events: Vec::new() }
    }

    /// Empties the rings, and passes on the entries up to the time `settled`.
    fn round(&mut self, settled: u64, output: &SyncSender<Observation>) -> Sent {
        let mut copies = Vec::new();
        let taken = self.take(&mut copies);
        self.waiting.extend(taken);
        self.waiting.make_contiguous().sort_by_key(|taken| taken.timed.time);
        for copy in copies {
            output.send(Observation::Code(copy))?;
        }

        while let Some(oldest) = self.waiting.front()
            && oldest.timed.time <= settled
        {
            if let Entry::LostSwitches(count) = oldest.timed.entry {
                self.lost_switches += count;
            }
            for unsampled in self.coverage.follow(&oldest.timed) {
                output.send(unsampled)?;
            }
            if let Some(observation) = self.complete_oldest() {
                output.send(observation)?;
            }
        }
        Ok(())
    }

    fn take(&mut self, copies: &mut Vec<CodeCopy>) -> Vec<Taken> {
        match &mut self.source {
            Source::WithoutFrames(rings) => drain(rings),
            Source::Ebpf { rings, capture, interpreters } => {
                let taken = drain(rings);
                for Taken { timed, .. } in &taken {
                    if let Entry::Record(record) = &timed.entry {
                        interpreters.follow(record, timed.time);
                    }
                }
                interpreters.search_where_due();
                capture.publish(interpreters);
                capture.receive(copies);
                taken
            }
            Source::Preempting(readers) => readers.take(&mut self.own_readers, copies),
        }
    }

    fn complete_oldest(&mut self) -> Option<Observation> {
        let Taken { timed, reading } = self.waiting.pop_front()?;
        let TimedEntry { time, cpu, event, entry } = timed;
        let Entry::Record(mut record) = entry else { return None };
        record.hide_arguments(&mut self.thread_names);
        let Record::Sample(sample) = &record else {
            self.holds.follow(&record);
            return Some(record.into());
        };

        let python = match (&mut self.source, reading) {
            (Source::Ebpf { capture, .. }, _) => capture
                .stack_at(cpu, time, &self.events.event)
                .map(|raw| PythonStack { raw, is_inferred: false }),
            (_, Some(reading)) => {
                let later = self.waiting.iter().map(|taken| &taken.timed);
                Some(self.holds.stack_of(sample, reading, later))
            }
            (_, None) => None,
        };
        if !self.coverage.add_sample(sample.tid, cpu, event, sample.weight) {
            return None;
        }
        self.captures.add(python.as_ref());
        Some(Observation::Record(record, python))
    }

    fn cover_new_cpus(&mut self) {
        match (self.events.cover_new_cpus(), &mut self.source) {
            (Ok(new), Source::WithoutFrames(rings) | Source::Ebpf { rings, .. }) => {
                rings.extend(new)
            }
            (Ok(new), Source::Preempting(readers)) => readers.add(new),
            (Err(error), _) => debug!("a CPU that has come online is not sampled: {error:#}"),
        }
    }

    fn wait(&mut self) {
        let event = &self.events.event;
        let is_low_rate = event.is_clock && Duration::from_nanos(event.period) >= LOW_RATE_INTERVAL;
        let mut timeout = if is_low_rate { LONG_ROUND } else { SHORT_ROUND };

        let mut descriptors = self.events.alarms();
        if let Source::WithoutFrames(rings) | Source::Ebpf { rings, .. } = &self.source {
            descriptors.extend(rings.iter().map(AsRawFd::as_raw_fd));
        }
        if let Source::Ebpf { interpreters, .. }
        | Source::Preempting(PreemptingReaders { interpreters, .. }) = &self.source
            && let Some(left) = interpreters.time_until_next_search()
        {
            timeout = timeout.min(left);
        }
        wait_until_readable(&descriptors, timeout);
    }
}

/// The entries of all the rings, in time order.
fn drain(rings: &mut [Ring]) -> Vec<Taken> {
    let mut taken = Vec::new();
    for ring in rings {
        ring.drain(|timed| taken.push(Taken { timed, reading: None }));
    }
    taken.sort_by_key(|taken| taken.timed.time);
    taken
}
