//! Samples of one running thread. They give its registers and the top of its stack without stopping it.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use linux_perf_data::linux_perf_event_reader::{Endianness, RecordParseInfo};
use perf_event::events::Software;

use crate::event::SoftwareEvent;
use crate::kernel::Access;
use crate::opening::open_counter;
use crate::own_events::{EventSettings, Frequency, builder};
use crate::record::{RawSample, Record};
use crate::ring::{Entry, Ring};

const PERIOD_NANOSECONDS: u64 = 500_000;
const STACK_COPY: u64 = 30 << 10;
/// This holds two samples. The kernel drops further ones until those have been taken.
const BUFFER_KILOBYTES: u64 = 64;

pub struct ThreadSampler {
    ring: Ring,
}

impl ThreadSampler {
    /// Without the permission to sample the kernel, a thread gives no sample for as long as it runs there.
    pub fn start(tid: u32) -> io::Result<Self> {
        Self::start_with(tid, Access::UserAndKernel)
            .or_else(|_| Self::start_with(tid, Access::UserOnly))
    }

    fn start_with(tid: u32, access: Access) -> io::Result<Self> {
        let settings = EventSettings {
            name: "task-clock".into(),
            event: SoftwareEvent(Software::TASK_CLOCK),
            frequency: Frequency::Every(PERIOD_NANOSECONDS),
            stack_copy: Some(STACK_COPY),
            access,
            buffer_kilobytes: BUFFER_KILOBYTES,
            may_shrink_buffers: false,
        };
        let attributes = settings.attributes().parse().map_err(io::Error::other)?;
        let parse_info = RecordParseInfo::new(&attributes, Endianness::NATIVE);

        let mut builder = builder(&settings);
        builder.observe_pid(tid as i32).any_cpu().inherit(false).wakeup_events(1);
        let size = BUFFER_KILOBYTES << 10;
        let mut buffer = open_counter(&mut builder)?.sampled(size as usize)?;
        buffer.enable()?;
        Ok(Self { ring: Ring::new(0, buffer, size, parse_info, PERIOD_NANOSECONDS, true) })
    }

    /// The latest sample since the last call.
    pub fn take(&mut self) -> Option<Box<RawSample>> {
        let mut latest = None;
        self.ring.drain(|timed| {
            if let Entry::Record(Record::Sample(sample)) = timed.entry {
                latest = Some(sample);
            }
        });
        latest.filter(|sample| sample.registers.is_some())
    }
}

impl AsRawFd for ThreadSampler {
    fn as_raw_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }
}
