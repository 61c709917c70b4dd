//! Sampling with `perf_event_open`, and no perf program.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use anyhow::Result;
use common::system::allow_most_open_files;
use linux_perf_data::linux_perf_event_reader::{Endianness, RecordParseInfo};
use log::debug;
use native_stacks::arch;
use perf_event::events::Software;
use perf_event::{Builder, Clock, Counter, ReadFormat, SampleFlag, Sampler};

use crate::cpus;
use crate::event::{Event, SoftwareEvent};
use crate::kernel::Access;
use crate::opening::{Start, open_alarm_buffer, open_buffers, open_counters, threads_of};
use crate::perf_data::Attributes;
use crate::ring::Ring;

#[derive(Clone)]
pub struct EventSettings {
    pub name: String,
    pub event: SoftwareEvent,
    pub frequency: Frequency,
    /// The bytes of stack in each sample. Without them, a sample has no callers.
    pub stack_copy: Option<u64>,
    pub access: Access,
    /// The size of each CPU's ring buffer, and whether a smaller one will do.
    pub buffer_kilobytes: u64,
    pub may_shrink_buffers: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Frequency {
    PerSecond(u64),
    /// One sample for so many events, or nanoseconds.
    Every(u64),
}

/// When a thread that waits for records is woken, besides when a ring is filling up.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wakeup {
    Never,
    /// Each sample wakes those who wait for its [`Ring`]. The alarms work as well.
    AtEachSample,
    /// An exec or a new library wakes those who wait for the [`alarms`](Events::alarms).
    AtNewCode,
}

/// The open events of a recording.
pub struct Events {
    pub event: Event,
    settings: EventSettings,
    root: u32,
    wakeup: Wakeup,
    /// An eBPF program that runs at each sample.
    program: Option<OwnedFd>,
    parse_info: RecordParseInfo,
    cpus: Vec<usize>,
    counters: Vec<Counter>,
    /// The alarms: events that have no samples, and a small ring of theirs for each CPU.
    alarm_events: Vec<Counter>,
    alarm_rings: Vec<Sampler>,
    /// See [`prevent_swapping`].
    _swap_guards: Vec<Counter>,
}

impl Events {
    /// How many descriptors the events of a running process and its descendants would take.
    pub fn descriptors_for(pid: u32) -> u64 {
        // On each CPU there is a ring for samples and one for alarms. Each thread has an event for each
        // ring, and a guard against swapping.
        let rings = 2 * cpus::usable(Some(pid)).len();
        let threads = threads_of(Start::Now(pid)).len();
        (rings + threads * (rings + 1)) as u64
    }

    /// Also returns a ring for each CPU.
    pub fn open(
        settings: &EventSettings,
        start: Start,
        wakeup: Wakeup,
        program: Option<OwnedFd>,
    ) -> Result<(Self, Vec<Ring>)> {
        allow_most_open_files();
        let attributes = settings.attributes().parse()?;
        let mut events = Self {
            event: Event::new(&attributes, Some(settings.name.as_bytes())),
            settings: settings.clone(),
            root: start.pid(),
            wakeup,
            program,
            parse_info: RecordParseInfo::new(&attributes, Endianness::NATIVE),
            cpus: Vec::new(),
            counters: Vec::new(),
            alarm_events: Vec::new(),
            alarm_rings: Vec::new(),
            _swap_guards: threads_of(start).into_iter().filter_map(prevent_swapping).collect(),
        };
        let rings = events.cover(cpus::usable(Some(start.pid())), start)?;
        Ok((events, rings))
    }

    /// Opens events on the CPUs that have become usable since the start, and returns their rings.
    pub fn cover_new_cpus(&mut self) -> Result<Vec<Ring>> {
        let mut new = cpus::usable(Some(self.root));
        new.retain(|cpu| !self.cpus.contains(cpu));
        if new.is_empty() { Ok(Vec::new()) } else { self.cover(new, Start::Now(self.root)) }
    }

    fn cover(&mut self, cpus: Vec<usize>, start: Start) -> Result<Vec<Ring>> {
        self.cpus.extend(&cpus);
        // These come first, because the others take all the locked memory that they can get.
        if self.wakeup != Wakeup::Never {
            self.open_alarms(&cpus, start)?;
        }

        let EventSettings { buffer_kilobytes, may_shrink_buffers, .. } = self.settings;
        let (buffers, kilobytes) = open_buffers(&cpus, buffer_kilobytes, may_shrink_buffers)?;
        let mut builder = builder(&self.settings);
        let wakes_readers = self.wakeup == Wakeup::AtEachSample;
        if wakes_readers {
            builder.wakeup_events(1);
        }
        // The switches tell how long each thread has run, and whether it has run on since its sample.
        builder.context_switch(self.event.is_clock || wakes_readers);
        let program = self.program.as_ref().map(AsRawFd::as_raw_fd);
        let counters = open_counters(&mut builder, start, &cpus, &buffers, program)?;

        let EventSettings { name, frequency, access, stack_copy, .. } = &self.settings;
        let count = counters.len();
        let copy = stack_copy.unwrap_or(0);
        debug!(
            "opened {count} perf events for {name} on CPUs {cpus:?}: {frequency:?}, {access:?}, {copy} bytes of \
             stack, {kilobytes} KB buffers"
        );
        self.counters.extend(counters);

        let Event { period, is_clock, .. } = self.event;
        let ring = |(cpu, buffer)| {
            Ring::new(cpu, buffer, kilobytes << 10, self.parse_info, period, is_clock)
        };
        Ok(cpus.into_iter().zip(buffers).map(ring).collect())
    }

    fn open_alarms(&mut self, cpus: &[usize], start: Start) -> Result<()> {
        let rings = cpus.iter().map(|&cpu| open_alarm_buffer(cpu));
        let rings = rings.collect::<Result<Vec<_>>>()?;

        let mut builder = Builder::new(Software::DUMMY);
        builder.inherit(true).clockid(Clock::MONOTONIC).mmap(true);
        self.alarm_events.extend(open_counters(&mut builder, start, cpus, &rings, None)?);
        self.alarm_rings.extend(rings);
        Ok(())
    }

    /// The descriptors to wait for. Call this before each wait.
    pub fn alarms(&mut self) -> Vec<RawFd> {
        for ring in &mut self.alarm_rings {
            while ring.next_record().is_some() {}
        }
        self.alarm_rings.iter().map(AsRawFd::as_raw_fd).collect()
    }

    /// Stops the events. Returns their total count, and the number of records that were lost.
    pub fn stop(&mut self) -> (u64, u64) {
        for counter in &mut self.counters {
            _ = counter.disable();
        }

        let mut counted = 0;
        let mut lost = 0;
        for counter in &mut self.counters {
            match counter.read_full() {
                Ok(data) => {
                    counted += data.count();
                    lost += data.lost().unwrap_or(0);
                }
                Err(error) => debug!("cannot read the total of a perf event: {error}"),
            }
        }
        (counted, lost)
    }
}

impl EventSettings {
    /// How a perf.data file describes such an event.
    pub fn attributes(&self) -> Attributes {
        Attributes::from(builder(self).attrs())
    }
}

/// When the kernel switches between a thread and one that it has started, it saves time by letting them swap their
/// events. A short thread would then take its parent's progress towards the next sample to its end, and the parent
/// would get too few samples. The event that this returns counts nothing, and rules such swaps out.
fn prevent_swapping(thread: u32) -> Option<Counter> {
    let mut builder = Builder::new(Software::DUMMY);
    builder.observe_pid(thread as i32).any_cpu().clockid(Clock::MONOTONIC);
    builder.sample(SampleFlag::TID | SampleFlag::READ);

    // Before Linux 6.12 such an event cannot be inherited. It then protects only this thread itself.
    let guard = builder.inherit(true).build().or_else(|_| builder.inherit(false).build());
    guard
        .inspect_err(|error| debug!("thread {thread} may swap its events with others: {error}"))
        .ok()
}

pub(crate) fn builder(settings: &EventSettings) -> Builder<'static> {
    let is_user_only = settings.access == Access::UserOnly;
    let mut builder = Builder::new(settings.event.0);
    builder.inherit(true).exclude_kernel(is_user_only);
    builder.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true);
    builder.sample_id_all(true).clockid(Clock::MONOTONIC).read_format(ReadFormat::LOST);
    builder.sample(SampleFlag::IP | SampleFlag::TID | SampleFlag::TIME | SampleFlag::ID);
    match settings.frequency {
        Frequency::PerSecond(rate) => builder.sample_frequency(rate).sample(SampleFlag::PERIOD),
        // With `PERIOD`, the kernel would make a sample for every single page fault.
        Frequency::Every(period) => builder.sample_period(period),
    };
    if let Some(bytes) = settings.stack_copy {
        builder.sample(SampleFlag::CALLCHAIN | SampleFlag::REGS_USER | SampleFlag::STACK_USER);
        builder.exclude_callchain_user(true).exclude_callchain_kernel(is_user_only);
        builder.sample_regs_user(arch::PERF_REGISTERS.iter().map(|register| 1 << register).sum());
        // A hook's call tree is mapped as data.
        builder.sample_stack_user(bytes as u32).mmap_data(true);
    }
    builder
}
