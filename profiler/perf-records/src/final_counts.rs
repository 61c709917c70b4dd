//! How much CPU time each thread has used when it ends, so that the part which no sample covers is known.
//!
//! The kernel writes the final counts of all a thread's events from the CPU on which the thread ends. But a ring can be
//! written safely from only one CPU at a time, and after a collision it may never show another record. So these counts
//! have events and rings of their own, and the rings of the samples are written only by their own CPUs.

use std::os::fd::{AsRawFd, RawFd};

use anyhow::Result;
use common::system::page_size;
use linux_perf_data::linux_perf_event_reader::{Endianness, RecordParseInfo};
use perf_event::{Builder, Clock, Counter, SampleFlag};

use crate::event::SoftwareEvent;
use crate::opening::{Start, open_counters, open_small_buffers};
use crate::perf_data::Attributes;
use crate::ring::{Entry, Ring, TimedEntry};

/// There is room for about 400 counts.
const RING_BYTES: u64 = 16 << 10;

#[derive(Default)]
pub struct FinalCounts {
    counters: Vec<Counter>,
    rings: Vec<Ring>,
}

impl FinalCounts {
    pub fn cover(&mut self, clock: SoftwareEvent, cpus: &[usize], start: Start) -> Result<()> {
        let bytes = RING_BYTES.max(page_size());
        let buffers = open_small_buffers(cpus, bytes as usize, bytes as usize / 4)?;

        let mut builder = Builder::new(clock.0);
        builder.inherit(true).inherit_stat(true).clockid(Clock::MONOTONIC);
        builder.sample_id_all(true).sample(SampleFlag::TIME);
        let attributes = Attributes::from(builder.attrs()).parse()?;
        let parse_info = RecordParseInfo::new(&attributes, Endianness::NATIVE);
        self.counters.extend(open_counters(&mut builder, start, cpus, &buffers, None)?);

        for (&cpu, buffer) in cpus.iter().zip(buffers) {
            self.rings.push(Ring::new(cpu, buffer, bytes, parse_info, 0));
        }
        Ok(())
    }

    /// These become readable when their rings are filling up.
    pub fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.rings.iter().map(AsRawFd::as_raw_fd)
    }

    pub fn take(&mut self) -> Vec<TimedEntry> {
        let mut counts = Vec::new();
        for ring in &mut self.rings {
            ring.drain(|timed| {
                // A count that has been lost is not a lost sample.
                if matches!(timed.entry, Entry::FinalCount { .. }) {
                    counts.push(timed);
                }
            });
        }
        counts
    }
}
