//! Turns a stream of samples into a [`Profile`]. Each distinct frame is parsed once and each distinct
//! stack is filtered once, so a sample costs one hash look-up a frame and no memory.

use hashbrown::{DefaultHashBuilder, HashMap};
use indexmap::{IndexMap, IndexSet};

use super::frame::{Frame, Kind, UNKNOWN};
use super::{
    Counts, FrameId, LabelledFrame, Profile, Stack, StackQuality, Thread, TimedSample,
    call_helpers, paths,
};
use crate::perf::events::{Event, is_clock};
use crate::perf::script::{FrameText, Header, Sink};
use crate::text::printable;

/// Which frames are shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum View {
    WithoutCallHelpers,
    All,
    Python,
}

/// By process and thread: its name, and its samples.
type Timeline = IndexMap<(u32, u32), (u32, Vec<TimedSample>), DefaultHashBuilder>;

pub struct Builder {
    view: View,
    /// Naming a function takes little time, but its writes would swamp those of a small program.
    drops_our_work: bool,
    /// The samples that were dropped as that.
    pub dropped: u64,
    /// Without callers, the thread's name would be all that is left of a sample outside Python functions.
    shows_categories: bool,
    frames: IndexSet<Frame, DefaultHashBuilder>,
    /// By frame.
    is_call_helper: Vec<bool>,
    frames_by_text: HashMap<Box<[u8]>, u32>,
    threads_by_name: HashMap<Box<[u8]>, u32>,
    /// Stacks as perf gives them, innermost first, with the thread's name last. The value is the
    /// stack that is shown for it, and its number of samples.
    recorded: HashMap<Box<[u32]>, (usize, u64)>,
    shown: IndexMap<Box<[FrameId]>, Counts, DefaultHashBuilder>,
    timeline: Option<Timeline>,
    current: Vec<u32>,
}

impl Sink for Builder {
    fn frame(&mut self, text: FrameText) {
        let id = self.frames_by_text.get(text.text).copied().unwrap_or_else(|| {
            let (symbol, binary) = text.symbol_and_binary();
            // Where perf knows nothing the text is the same, in the kernel or not.
            let in_kernel = text.in_kernel() && binary != UNKNOWN.as_bytes();
            let id = self.intern(Frame::new(symbol, binary, in_kernel));
            self.frames_by_text.insert(text.text.into(), id);
            id
        });
        self.current.push(id);
    }

    fn sample(&mut self, header: &Header) {
        let frames = self.current.iter().map(|&id| &self.frames[id as FrameId]);
        if self.drops_our_work && call_helpers::is_naming_a_function(frames) {
            self.dropped += 1;
            return self.current.clear();
        }
        let thread = self.threads_by_name.get(&header.thread[..]).copied().unwrap_or_else(|| {
            let id = self.intern(Frame::thread(&header.thread));
            self.threads_by_name.insert(header.thread[..].into(), id);
            id
        });
        self.current.push(thread);
        let stack = if let Some((stack, samples)) = self.recorded.get_mut(&self.current[..]) {
            *samples += 1;
            *stack
        } else {
            let root = match self.shows_categories {
                true => self.intern(self.frames[self.current[0] as FrameId].category()),
                false => thread,
            };
            let entry = self.shown.entry(self.filter(&self.current, root));
            let stack = entry.index();
            entry.or_default();
            self.recorded.insert(self.current[..].into(), (stack, 1));
            stack
        };
        self.current.clear();
        self.shown[stack] += Counts { samples: 1, weight: header.period };
        if let Some(timeline) = &mut self.timeline {
            let (name, samples) = timeline.entry((header.pid, header.tid)).or_default();
            *name = thread;
            samples.push(TimedSample { time: header.time, stack, weight: header.period });
        }
    }
}

impl Builder {
    pub fn new(view: View, event: &Event, with_timeline: bool) -> Self {
        Self {
            view,
            drops_our_work: view != View::All && event.is_trace_or_fault(),
            dropped: 0,
            shows_categories: view == View::Python && !event.has("CALLCHAIN"),
            frames: IndexSet::default(),
            is_call_helper: Vec::new(),
            frames_by_text: HashMap::new(),
            threads_by_name: HashMap::new(),
            recorded: HashMap::new(),
            shown: IndexMap::default(),
            timeline: with_timeline.then(IndexMap::default),
            current: Vec::new(),
        }
    }

    fn intern(&mut self, frame: Frame) -> u32 {
        let (id, is_new) = self.frames.insert_full(frame);
        if is_new {
            self.is_call_helper.push(call_helpers::is_call_helper(&self.frames[id]));
        }
        id as u32
    }

    /// The frames of a recorded stack, outermost first. An unwinder that has lost its way leaves
    /// addresses in no file at that end, and those are no frames.
    fn outermost_first(&self, recorded: &[u32]) -> impl Iterator<Item = FrameId> {
        let frames = recorded.iter().rev().skip(1).map(|&id| id as FrameId);
        frames.skip_while(|&id| self.frames[id].file == UNKNOWN)
    }

    fn filter(&self, recorded: &[u32], root: u32) -> Box<[FrameId]> {
        let mut stack: Vec<_> = self.outermost_first(recorded).collect();
        let has_python = stack.iter().any(|&id| self.frames[id].is_python());
        match self.view {
            View::All => {}
            View::Python => stack.retain(|&id| self.frames[id].is_python()),
            View::WithoutCallHelpers => {
                let mut inner = stack.len();
                stack.retain(|&id| {
                    inner -= 1;
                    match inner {
                        // The leaf stays unless a Python frame is there to take its time.
                        0 => !(self.is_call_helper[id] && has_python),
                        _ => {
                            !self.is_call_helper[id]
                                && !call_helpers::is_nameless_in_interpreter(&self.frames[id])
                        }
                    }
                });
                stack.dedup_by(|one, next| one == next && self.frames[*one].name == UNKNOWN);
            }
        }
        if stack.is_empty() || (!has_python && self.view != View::All) {
            stack.insert(0, root as FrameId);
        }
        stack.into()
    }

    pub fn stack_quality(&self) -> StackQuality {
        let (mut quality, mut stack) = (StackQuality::default(), Vec::new());
        for (recorded, &(_, samples)) in &self.recorded {
            stack.clear();
            stack.extend(self.outermost_first(recorded).map(|id| &self.frames[id]));
            quality.add(&stack, samples);
        }
        quality
    }

    pub fn finish(self, title: &str, event: &Event) -> Profile {
        // Only frames that are shown go on, under new numbers.
        let mut used = IndexSet::<FrameId, DefaultHashBuilder>::default();
        let stacks = self.shown.into_iter().map(|(mut frames, counts)| {
            frames.iter_mut().for_each(|id| *id = used.insert_full(*id).0);
            Stack { frames, counts }
        });
        let stacks = stacks.collect();
        let used = || used.iter().map(|&id| &self.frames[id]);

        let folder = std::env::current_dir().unwrap_or_default();
        let folder = printable(folder.as_os_str().as_encoded_bytes());
        let short = paths::shorten(used().filter(|it| it.is_python()).map(|it| &*it.file), &folder);
        let frames = used().map(|frame| {
            let location = match frame.kind {
                Kind::Thread => "thread",
                Kind::Category => "",
                Kind::Kernel => "kernel",
                _ if self.view == View::All => &frame.file,
                Kind::Python => short[&*frame.file],
                Kind::Native => frame.file_name(),
            };
            LabelledFrame { frame: frame.clone(), location: location.to_owned() }
        });
        let threads = self.timeline.into_iter().flatten().map(|((pid, tid), (name, samples))| {
            Thread { pid, tid, name: self.frames[name as FrameId].name.clone(), samples }
        });
        Profile {
            title: printable(title),
            event: printable(&event.name),
            interval: is_clock(&event.name).then_some(event.period),
            has_callers: event.has("CALLCHAIN"),
            frames: frames.collect(),
            stacks,
            threads: threads.collect(),
        }
    }
}
