//! How much CPU time each thread has used when it ends, so that the part which no sample covers is known.
//!
//! The kernel writes the final counts of all a thread's events from the CPU on which the thread ends. But a ring can be
//! written safely from only one CPU at a time, and after a collision it may never show another record. So these counts
//! have events and rings of their own, and the rings of the samples are written only by their own CPUs. Two threads that
//! end at the same instant can still stall a ring of counts, which is then replaced.

use std::os::fd::{AsRawFd, RawFd};
use std::slice;

use anyhow::Result;
use linux_perf_data::linux_perf_event_reader::{Endianness, RecordParseInfo};
use log::debug;
use perf_event::{Builder, Clock, Counter, SampleFlag, Sampler};

use crate::event::SoftwareEvent;
use crate::opening::{Start, open_counters, open_small_buffer};
use crate::perf_data::Attributes;
use crate::record::Record;
use crate::ring::{Entry, Ring, TimedEntry};
use crate::sampling::now;
use crate::sys;

/// A ring has stalled if it has no count for so many threads in a row. A few are expected, since a thread that is older
/// than the recording has none.
const MAX_ENDS_WITHOUT_COUNT: usize = 8;

pub struct FinalCounts {
    builder: Builder<'static>,
    parse_info: RecordParseInfo,
    ring_bytes: u64,
    cpus: Vec<CpuCounts>,
}

struct CpuCounts {
    counters: Vec<Counter>,
    ring: Ring,
    /// The time of the ring's last record, or of its opening, and the number of threads that have ended since.
    last_sign_of_life: u64,
    ends_without_count: usize,
}

impl CpuCounts {
    fn take(&mut self, end_times: &[u64], counts: &mut Vec<TimedEntry>) {
        self.ring.drain(|timed| {
            self.last_sign_of_life = self.last_sign_of_life.max(timed.time);
            self.ends_without_count = 0;
            match timed.entry {
                Entry::FinalCount { .. } => counts.push(timed),
                Entry::Record(Record::Lost(lost)) => {
                    debug!("CPU {} has lost {lost} final counts", timed.cpu);
                }
                _ => {}
            }
        });
        let later_ends = end_times.iter().filter(|&&time| time > self.last_sign_of_life);
        self.ends_without_count += later_ends.count();
    }
}

impl FinalCounts {
    /// It has no events until it is told to [`cover`](Self::cover) some CPUs.
    pub fn new(clock: SoftwareEvent, ring_bytes: u64) -> Result<Self> {
        let mut builder = Builder::new(clock.0);
        builder.inherit(true).inherit_stat(true).clockid(Clock::MONOTONIC);
        builder.sample_id_all(true).sample(SampleFlag::TIME);
        let attributes = Attributes::from(builder.attrs()).parse()?;
        let parse_info = RecordParseInfo::new(&attributes, Endianness::NATIVE);
        Ok(Self { builder, parse_info, ring_bytes, cpus: Vec::new() })
    }

    pub fn cover(&mut self, cpus: &[usize], start: Start) -> Result<()> {
        for &cpu in cpus {
            let buffer = self.open_buffer(cpu)?;
            let counters =
                open_counters(&mut self.builder, start, &[cpu], slice::from_ref(&buffer), None)?;
            self.add(cpu, counters, buffer);
        }
        Ok(())
    }

    fn open_buffer(&self, cpu: usize) -> Result<Sampler> {
        open_small_buffer(cpu, self.ring_bytes, self.ring_bytes / 4)
    }

    fn add(&mut self, cpu: usize, counters: Vec<Counter>, buffer: Sampler) {
        let ring = Ring::new(cpu, buffer, self.ring_bytes, self.parse_info, 0);
        self.cpus.push(CpuCounts {
            counters,
            ring,
            last_sign_of_life: now(),
            ends_without_count: 0,
        });
    }

    /// These become readable when their rings are filling up.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.cpus.iter().map(|cpu| cpu.ring.as_raw_fd())
    }

    /// `end_times` are those of the threads that have ended since the last call, by the records among the samples.
    pub fn take(&mut self, end_times: &[u64]) -> Vec<TimedEntry> {
        let mut counts = Vec::new();
        for cpu in &mut self.cpus {
            cpu.take(end_times, &mut counts);
        }
        self.replace_stalled_rings();
        counts
    }

    fn replace_stalled_rings(&mut self) {
        // The kernel makes an event wait for some milliseconds between two rings. So all old rings are closed first.
        let stalled: Vec<_> = self
            .cpus
            .extract_if(.., |cpu| cpu.ends_without_count >= MAX_ENDS_WITHOUT_COUNT)
            .map(|cpu| (cpu.ring.cpu, cpu.counters))
            .collect();

        for (cpu, counters) in stalled {
            match self.add_with_new_ring(cpu, counters) {
                Ok(()) => debug!("CPU {cpu} has got a new ring for final counts"),
                Err(error) => debug!("CPU {cpu} gives no more final counts: {error:#}"),
            }
        }
    }

    fn add_with_new_ring(&mut self, cpu: usize, counters: Vec<Counter>) -> Result<()> {
        let buffer = self.open_buffer(cpu)?;
        for counter in &counters {
            sys::redirect_samples(counter, &buffer)?;
        }
        self.add(cpu, counters, buffer);
        Ok(())
    }
}
