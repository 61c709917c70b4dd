//! One CPU's ring buffer, to which an event writes for all threads.

use std::os::fd::{AsRawFd, RawFd};

use common::fields::u32_at;
use linux_perf_data::linux_perf_event_reader::constants::{
    PERF_RECORD_MISC_SWITCH_OUT, PERF_RECORD_MISC_SWITCH_OUT_PREEMPT,
};
use linux_perf_data::linux_perf_event_reader::{
    RawData, RawEventRecord, RecordParseInfo, RecordType,
};
use perf_event::Sampler;

use crate::record::Record;

pub struct Ring {
    pub cpu: usize,
    buffer: Sampler,
    size: u64,
    parse_info: RecordParseInfo,
    period: u64,
    is_clock: bool,
    time_of_last_entry: u64,
}

#[derive(Debug)]
pub struct TimedEntry {
    pub time: u64,
    pub cpu: usize,
    /// The id of the event that was opened, which the events that inherit from it share.
    pub event: Option<u64>,
    pub entry: Entry,
}

#[derive(Debug)]
pub enum Entry {
    Record(Record),
    Switch {
        tid: u32,
        switch: Switch,
    },
    /// So many of the records that the kernel has dropped cannot have been samples.
    LostSwitches(u64),
}

/// A thread gets or leaves a CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switch {
    In,
    Preempted,
    Blocked,
}

impl Ring {
    pub(crate) fn new(
        cpu: usize,
        buffer: Sampler,
        size: u64,
        parse_info: RecordParseInfo,
        period: u64,
        is_clock: bool,
    ) -> Self {
        Self { cpu, buffer, size, parse_info, period, is_clock, time_of_last_entry: 0 }
    }

    /// Gives the entries that are there to `consume`, oldest first.
    pub fn drain(&mut self, mut consume: impl FnMut(TimedEntry)) {
        // A program can fill a ring as fast as it is read.
        let mut left = self.size;
        while left > 0
            && let Some(record) = self.buffer.next_record()
        {
            left = left.saturating_sub(record.len() as u64);
            let data = match *record.data() {
                [first, second] => RawData::Split(first, second),
                ref whole => RawData::Single(whole.first().copied().unwrap_or_default()),
            };
            let raw =
                RawEventRecord::new(RecordType(record.ty()), record.misc(), data, self.parse_info);
            if let Some(mut entry) = parse(&raw, self.period) {
                let time = raw.timestamp().unwrap_or(0);
                // The kernel counts lost switches too, but a CPU takes only one sample in each interval.
                if self.is_clock
                    && let Entry::Record(Record::Lost(count)) = &mut entry
                {
                    let gap = time.saturating_sub(self.time_of_last_entry);
                    let switches = count.saturating_sub(gap.div_ceil(self.period));
                    *count -= switches;
                    let entry = Entry::LostSwitches(switches);
                    consume(TimedEntry { time, cpu: self.cpu, event: raw.id(), entry });
                }
                self.time_of_last_entry = time;
                consume(TimedEntry { time, cpu: self.cpu, event: raw.id(), entry });
            }
        }
    }
}

impl AsRawFd for Ring {
    fn as_raw_fd(&self) -> RawFd {
        self.buffer.as_raw_fd()
    }
}

fn parse(raw: &RawEventRecord, period: u64) -> Option<Entry> {
    match raw.record_type {
        RecordType::SWITCH => {
            let switch = if raw.misc & PERF_RECORD_MISC_SWITCH_OUT == 0 {
                Switch::In
            } else if raw.misc & PERF_RECORD_MISC_SWITCH_OUT_PREEMPT != 0 {
                Switch::Preempted
            } else {
                Switch::Blocked
            };
            // The record has nothing but the ids of its process and its thread, and then its time.
            Some(Entry::Switch { tid: u32_at(&raw.data.as_slice(), 4)?, switch })
        }
        _ => Record::parse(raw, period).unwrap_or(None).map(Entry::Record),
    }
}
