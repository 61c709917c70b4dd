//! Opening an event for all the threads of a program, and the ring buffers that it writes to.
//!
//! An event that children inherit can be mapped only if it is tied to one CPU. So each thread that exists at
//! the start gets an event for each CPU, and those of one CPU write to one ring buffer.

use std::io;
use std::os::fd::RawFd;

use anyhow::{Result, anyhow};
use common::system::page_size;
use hashbrown::HashSet;
use log::debug;
use perf_event::events::Software;
use perf_event::{Builder, Clock, Counter, ReadFormat, Sampler};

use crate::buffers::{self, Unlockable};
use crate::sys;

/// Threads are listed again until none is new, since one may have started before its parent had its events.
const MAX_LISTINGS: usize = 8;

/// What is sampled, together with the threads and processes that it starts.
#[derive(Clone, Copy)]
pub enum Start {
    /// This process, from its next exec on.
    AtExec(u32),
    /// This running process and its descendants.
    Now(u32),
}

impl Start {
    pub fn pid(self) -> u32 {
        match self {
            Self::AtExec(pid) | Self::Now(pid) => pid,
        }
    }
}

pub fn threads_of(start: Start) -> Vec<u32> {
    match start {
        Start::AtExec(pid) => vec![pid],
        Start::Now(pid) => remote_process::readable_family(pid)
            .into_iter()
            .flat_map(remote_process::threads)
            .collect(),
    }
}

/// One for each CPU, and their size in kilobytes.
pub fn open_buffers(
    cpus: &[usize],
    mut kilobytes: u64,
    may_shrink: bool,
) -> Result<(Vec<Sampler>, u64)> {
    loop {
        let bytes = (kilobytes << 10) as usize;
        match cpus.iter().map(|&cpu| open_buffer(cpu, bytes, bytes / 4)).collect() {
            Ok(buffers) => return Ok((buffers, kilobytes)),
            Err(error) if is_out_of_locked_memory(&error) => {
                debug!("cannot map ring buffers of {kilobytes} KB: {error}");
                match buffers::next_smaller(kilobytes) {
                    Some(smaller) if may_shrink => kilobytes = smaller,
                    _ => return Err(Unlockable.into()),
                }
            }
            Err(error) => return Err(cannot_open(error)),
        }
    }
}

/// Each record in it wakes those who wait for it.
pub fn open_alarm_buffer(cpu: usize) -> Result<Sampler> {
    open_buffer(cpu, page_size() as usize, 1).map_err(|error| {
        if is_out_of_locked_memory(&error) { Unlockable.into() } else { cannot_open(error) }
    })
}

fn is_out_of_locked_memory(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOMEM))
}

/// The buffer belongs to an event of ours that counts nothing, so it outlives any one thread of the program.
fn open_buffer(cpu: usize, bytes: usize, wakeup_bytes: usize) -> io::Result<Sampler> {
    let mut owner = Builder::new(Software::DUMMY);
    owner.one_cpu(cpu).clockid(Clock::MONOTONIC).wakeup_watermark(wakeup_bytes);
    owner.build()?.sampled(bytes)
}

/// Opens the event for each thread on each of the `cpus`. `buffers` has that of each CPU.
pub fn open_counters(
    builder: &mut Builder,
    start: Start,
    cpus: &[usize],
    buffers: &[Sampler],
    program: Option<RawFd>,
) -> Result<Vec<Counter>> {
    builder.enable_on_exec(matches!(start, Start::AtExec(_)));
    let mut counters = Vec::new();
    let mut listed = HashSet::new();
    for _ in 0..MAX_LISTINGS {
        let new: Vec<_> =
            threads_of(start).into_iter().filter(|&thread| listed.insert(thread)).collect();
        if new.is_empty() {
            break;
        }
        for thread in new {
            for (&cpu, buffer) in cpus.iter().zip(buffers) {
                let mut counter =
                    match open_counter(builder.observe_pid(thread as i32).one_cpu(cpu)) {
                        Err(error) if error.raw_os_error() == Some(libc::ESRCH) => continue,
                        // A descendant may have become another user's meanwhile.
                        Err(error)
                            if error.raw_os_error() == Some(libc::EACCES)
                                && thread != start.pid() =>
                        {
                            debug!("thread {thread} is not sampled on CPU {cpu}: {error}");
                            continue;
                        }
                        opened => opened.map_err(cannot_open)?,
                    };

                sys::redirect_samples(&counter, buffer).map_err(cannot_open)?;
                if let Some(program) = program {
                    counter.set_bpf(program).map_err(cannot_open)?;
                }
                if matches!(start, Start::Now(_)) {
                    counter.enable().map_err(cannot_open)?;
                }
                counters.push(counter);
            }
        }
    }
    Ok(counters)
}

pub fn open_counter(builder: &mut Builder) -> io::Result<Counter> {
    builder.build().or_else(|error| match error.raw_os_error() {
        // Linux counts lost samples only from 6.0 on.
        Some(libc::EINVAL) => builder.read_format(ReadFormat::empty()).build(),
        _ => Err(error),
    })
}

fn cannot_open(error: io::Error) -> anyhow::Error {
    let remedy = match error.raw_os_error() {
        Some(libc::EMFILE) => "each thread takes two files on each CPU, so raise `ulimit -Hn`",
        _ => "`perftramp doctor` checks this machine",
    };
    anyhow!("cannot open a perf event: {error}; {remedy}")
}
