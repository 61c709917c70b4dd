//! What a poll is asked to find, and what it has found.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use hashbrown::HashMap;
use profile::{Frame, FrameId, Frames, Sample};

use super::diagnostics::PollDiagnostic;
use super::kernel_time::RunningTotals;
use crate::callers::Sighting;

/// What to poll.
#[derive(Clone, Copy)]
pub struct Settings {
    /// The process, whose descendants are polled too.
    pub root: u32,
    /// Whether to add the time of waiting threads, tasks and greenlets.
    pub waits: bool,
    /// Whether the samples come soon enough, and with the frames, to find the callers of native pools.
    pub native_pools: bool,
    /// What the kernel's samples lack of the time in which threads run.
    pub running: RunningTime,
    /// The time between two polls, unless they would take too much of a CPU.
    pub interval: Duration,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RunningTime {
    Sampled,
    SampledOutsideKernel,
    NotSampled,
}

/// What a poll has found so far.
#[derive(Default)]
pub struct Collected {
    /// The frames of all its samples, and how many of them have been in a [`Batch`].
    pub frames: Frames,
    frames_in_batches: usize,
    /// What has not been in a batch.
    pub new: Found,
    pub summary: Summary,
    /// In labels, source files in this folder have relative paths.
    pub folder: String,
}

#[derive(Default)]
pub struct Found {
    pub samples: Vec<Sample>,
    pub sightings: Vec<Sighting>,
    /// Each is a process, and a time between two polls that have both found no task in it.
    pub without_tasks: Vec<(u32, Range<u64>)>,
    /// The stacks of blocked Python threads, for [`NativePools`](crate::callers::NativePools). They stand for no time.
    pub calls: Vec<Sample>,
}

/// What is new, on its way from the poll's thread to the recording's.
pub struct Batch {
    /// The frames that the poll has added to its table since the batch before.
    new_frames: Vec<Frame>,
    found: Found,
}

impl Collected {
    pub fn new(folder: &str) -> Self {
        Self { folder: folder.to_owned(), ..Self::default() }
    }

    /// `None` if nothing is new.
    pub fn take_batch(&mut self) -> Option<Batch> {
        let Found { samples, sightings, without_tasks, calls } = &self.new;
        if samples.is_empty()
            && sightings.is_empty()
            && without_tasks.is_empty()
            && calls.is_empty()
        {
            return None;
        }

        let new_frames: Vec<_> = self.frames.iter().skip(self.frames_in_batches).cloned().collect();
        self.frames_in_batches += new_frames.len();
        Some(Batch { new_frames, found: std::mem::take(&mut self.new) })
    }
}

impl Batch {
    /// Adds its contents with the ids that their frames have in `frames`. `ids` maps the poll's ids to those, and
    /// must have been used for each batch before this one.
    pub fn add_to(self, all: &mut Found, ids: &mut Vec<FrameId>, frames: &mut Frames) {
        ids.extend(self.new_frames.into_iter().map(|frame| frames.intern(frame)));
        let Found { mut samples, mut sightings, mut without_tasks, mut calls } = self.found;

        for sighting in &mut sightings {
            sighting.entry = sighting.entry.map(|frame| ids[frame as usize]);
        }
        let of_samples = samples.iter_mut().chain(&mut calls).map(|sample| &mut sample.frames);
        let of_sightings = sightings.iter_mut().filter_map(|sighting| sighting.awaiters.as_mut());
        for frame in of_samples.chain(of_sightings).flatten() {
            *frame = ids[*frame as usize];
        }

        all.samples.append(&mut samples);
        all.sightings.append(&mut sightings);
        all.without_tasks.append(&mut without_tasks);
        all.calls.append(&mut calls);
    }
}

/// What belongs in the profile besides samples.
#[derive(Default)]
pub struct Summary {
    pub diagnostics: Vec<PollDiagnostic>,
    /// As [`About::gil_holders`](profile::About::gil_holders).
    pub gil_holders: BTreeMap<String, u64>,
    /// Only for [`RunningTime::SampledOutsideKernel`].
    pub running: RunningTotals,
    /// By the label of a coroutine's line, the time for which it has blocked its event loop.
    pub blocking_calls: HashMap<String, u64>,
    /// How often a task has been read, and how many of those reads were discarded.
    pub task_reads: u64,
    pub raced_task_reads: u64,
    /// The nanoseconds that these totals cover.
    pub length: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_sample(collected: &mut Collected, names: &[&str]) {
        let frames =
            names.iter().map(|name| collected.frames.intern(Frame::category(name))).collect();
        collected.new.samples.push(Sample { frames, ..Sample::default() });
    }

    #[test]
    fn samples_keep_their_frames_in_a_table_that_has_others() {
        let mut frames = Frames::default();
        frames.intern(Frame::category("other"));
        frames.intern(Frame::category("b"));
        let mut collected = Collected::default();
        let mut ids = Vec::new();

        for names in [["a", "b"], ["c", "a"]] {
            add_sample(&mut collected, &names);
            let mut new = Found::default();
            collected.take_batch().unwrap().add_to(&mut new, &mut ids, &mut frames);
            let samples = new.samples;

            assert_eq!(samples.len(), 1);
            let found: Vec<_> = samples[0].frames.iter().map(|&id| &frames[id].name).collect();
            assert_eq!(found, names);
        }
        assert!(collected.take_batch().is_none());
    }
}
