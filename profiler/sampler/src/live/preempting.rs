//! Capturing Python frames without privileges, by taking the sampled thread's CPU away from it for a moment.
//!
//! Each CPU has a reader thread that is pinned to it and waits for its ring. A sample wakes that thread, so the
//! scheduler puts the sampled thread aside, and its frames stay as they were while they are read. The scheduler
//! is free to do otherwise, so `holds` checks each sample afterwards.

use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use hashbrown::HashMap;
use log::{debug, trace};
use perf_records::{Entry, RawSample, Record, Ring, now, wait_until_readable};
use remote_process::Process;
use remote_python::StackError;
use remote_python::capture::{CodeCopy, FrameReader, Guide, Outcome, RawStack, epoch};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::interpreters::Interpreters;
use super::{Reading, Taken};
use crate::scheduling;

/// While entries of so many bytes wait for the collector, no more are taken from their ring.
const MAX_TAKEN_BYTES: usize = 16 << 20;
/// How soon a reader notices that the recording has ended.
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// The most processes that one thread keeps a reader, and so a file, open for.
const MAX_PROCESSES: usize = 64;

/// The readers end after this has been dropped.
pub struct PreemptingReaders {
    rings: Vec<Arc<Mutex<ReadRing>>>,
    pub interpreters: Interpreters,
}

/// A ring, and what has been taken from it since the collector's last round.
struct ReadRing {
    ring: Ring,
    taken: Vec<Taken>,
    taken_bytes: usize,
    copies: Vec<CodeCopy>,
}

/// What one of our threads knows about the processes that it has read. No other can keep it waiting for that.
#[derive(Default)]
pub struct ProcessReaders {
    processes: HashMap<u32, ProcessReader>,
}

struct ProcessReader {
    frames: FrameReader<Process>,
    /// In a container, the process's own id for each thread, as far as it has been needed in this epoch.
    own_tids: Option<HashMap<u32, u32>>,
    last_used: u64,
}

impl PreemptingReaders {
    pub fn new(interpreters: Interpreters) -> Self {
        Self { rings: Vec::new(), interpreters }
    }

    pub fn add(&mut self, rings: Vec<Ring>) {
        for ring in rings {
            let name = format!("reader {}", ring.cpu);
            let shared = Arc::new(Mutex::new(ReadRing {
                ring,
                taken: Vec::new(),
                taken_bytes: 0,
                copies: Vec::new(),
            }));
            let ring = Arc::downgrade(&shared);
            let interpreters = self.interpreters.clone();
            let reader =
                thread::Builder::new().name(name).spawn(move || read_samples(&ring, &interpreters));
            if let Err(error) = reader {
                debug!("a CPU has no reader, so the frames of its samples are read late: {error}");
            }
            self.rings.push(shared);
        }
    }

    /// All the entries so far. Only a sample wakes a reader, so this empties the rings too.
    pub(super) fn take(
        &self,
        readers: &mut ProcessReaders,
        copies: &mut Vec<CodeCopy>,
    ) -> Vec<Taken> {
        let mut taken = Vec::new();
        for ring in &self.rings {
            let mut ring = ring.lock().expect("no holder panics");
            ring.drain(readers, &self.interpreters);
            taken.append(&mut ring.taken);
            ring.taken_bytes = 0;
            copies.append(&mut ring.copies);
        }

        // A search takes long, and is better done here than while a sampled thread waits.
        self.interpreters.search_where_due();
        taken
    }
}

/// The work of a reader thread.
fn read_samples(ring: &Weak<Mutex<ReadRing>>, interpreters: &Interpreters) {
    let mut readers = ProcessReaders::default();
    let mut is_pinned = false;
    while let Some(shared) = ring.upgrade() {
        let mut ring = shared.lock().expect("no holder panics");
        if ring.taken_bytes < MAX_TAKEN_BYTES {
            ring.drain(&mut readers, interpreters);
        }
        let cpu = ring.ring.cpu;
        let descriptor = ring.ring.as_raw_fd();
        drop(ring);

        if !is_pinned {
            take_over(cpu);
            is_pinned = true;
        }
        wait_until_readable(&[descriptor], LONGEST_WAIT);
    }
}

/// Makes this thread run on `cpu`, in place of whatever runs there when it wakes.
fn take_over(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    if let Err(error) = sched_setaffinity(None, &only) {
        debug!("the reader of CPU {cpu} cannot run there, so it cannot preempt: {error}");
    }
    if let Err(error) =
        scheduling::become_real_time().or_else(|_| scheduling::ask_for_short_slice())
    {
        debug!("the reader of CPU {cpu} keeps its scheduling policy: {error}");
    }
}

impl ReadRing {
    fn drain(&mut self, readers: &mut ProcessReaders, interpreters: &Interpreters) {
        self.ring.drain(|timed| {
            let mut reading = None;
            match &timed.entry {
                Entry::Record(Record::Sample(sample)) => {
                    self.taken_bytes += sample.stack.len();
                    reading = readers.read(sample, interpreters, &mut self.copies);
                }
                Entry::Record(record) => interpreters.follow(record, timed.time),
                Entry::Switch { .. } | Entry::LostSwitches(_) => {}
            }
            self.taken_bytes += size_of::<Taken>();
            self.taken.push(Taken { timed, reading });
        });
    }
}

impl ProcessReaders {
    fn read(
        &mut self,
        sample: &RawSample,
        interpreters: &Interpreters,
        copies: &mut Vec<CodeCopy>,
    ) -> Option<Reading> {
        // The record of an exec may still be in another CPU's ring. Then the first attempt shows that the guide is old.
        for _ in 0..2 {
            let reader = self.reader_for(sample.pid, interpreters.guide_of(sample.pid)?)?;
            let tid = reader.own_tid(sample);

            let start_time = now();
            let stack = match reader.frames.capture(tid, sample.time, copies) {
                Ok(stack) => stack,
                Err(StackError::Exited) => {
                    self.processes.remove(&sample.pid);
                    interpreters.forget(sample.pid);
                    continue;
                }
                Err(error) => {
                    trace!(
                        "thread {}: a read of its Python frames has failed: {error}",
                        sample.tid
                    );
                    RawStack { frames: Vec::new(), outcome: Outcome::Torn }
                }
            };
            return Some(Reading { stack, start_time, end_time: now() });
        }
        None
    }

    fn reader_for(&mut self, pid: u32, guide: Guide) -> Option<&mut ProcessReader> {
        if self.processes.get(&pid).is_none_or(|reader| *reader.frames.guide() != guide) {
            if self.processes.len() >= MAX_PROCESSES {
                let (&idlest, _) =
                    self.processes.iter().min_by_key(|(_, reader)| reader.last_used)?;
                self.processes.remove(&idlest);
            }
            let process = Process::open_for_reading(pid);
            let process = process.inspect_err(|error| trace!("process {pid}: {error:#}")).ok()?;
            let is_in_container = remote_process::id_in_own_namespace(pid) != pid;
            let own_tids = if is_in_container { Some(HashMap::new()) } else { None };
            let frames = FrameReader::new(pid, process, guide);
            self.processes.insert(pid, ProcessReader { frames, own_tids, last_used: 0 });
        }
        self.processes.get_mut(&pid)
    }
}

impl ProcessReader {
    fn own_tid(&mut self, sample: &RawSample) -> u32 {
        let last_used = std::mem::replace(&mut self.last_used, sample.time);
        let Some(own_tids) = &mut self.own_tids else { return sample.tid };
        if epoch(sample.time) > epoch(last_used) {
            own_tids.clear();
        }
        *own_tids
            .entry(sample.tid)
            .or_insert_with(|| remote_process::id_in_own_namespace(sample.tid))
    }
}
