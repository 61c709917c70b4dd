//! The model of a profile, from which every format is written. It holds the distinct frames, the distinct
//! stacks with their counts and, if the format has a timeline, every sample in time order.

mod builder;
mod call_helpers;
mod frame;
mod paths;
mod stack_quality;

use std::ops::AddAssign;

pub use self::builder::{Builder, View};
pub use self::frame::{Frame, Kind};
pub use self::stack_quality::StackQuality;

/// An index into [`Profile::frames`].
pub type FrameId = usize;

pub struct Profile {
    pub title: String,
    pub event: String,
    /// The nanoseconds between samples, if the event is a clock. Weights are then nanoseconds too.
    /// Otherwise they are numbers of events.
    pub interval: Option<u64>,
    /// Whether a call graph was recorded. Without one, each sample has only the running function.
    pub has_callers: bool,
    pub frames: Vec<LabelledFrame>,
    pub stacks: Vec<Stack>,
    /// Empty unless a timeline was asked for.
    pub threads: Vec<Thread>,
}

pub struct LabelledFrame {
    pub frame: Frame,
    /// The shortened file name, or a word such as `kernel`. It is empty for a [`Kind::Category`].
    pub location: String,
}

pub struct Stack {
    /// Outermost first, and never empty.
    pub frames: Box<[FrameId]>,
    pub counts: Counts,
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub samples: u64,
    /// The sum of the samples' periods.
    pub weight: u64,
}

pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    /// The thread's name at its last sample.
    pub name: String,
    pub samples: Vec<TimedSample>,
}

pub struct TimedSample {
    /// Nanoseconds, since an arbitrary fixed time.
    pub time: u64,
    /// An index into [`Profile::stacks`].
    pub stack: usize,
    pub weight: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.samples += other.samples;
        self.weight = self.weight.saturating_add(other.weight);
    }
}

impl Profile {
    pub fn total(&self) -> Counts {
        let mut total = Counts::default();
        self.stacks.iter().for_each(|stack| total += stack.counts);
        total
    }

    pub fn is_time(&self) -> bool {
        self.interval.is_some()
    }

    /// Converts `weight` to a flame graph's unit: sampling intervals for a clock, and otherwise events. A
    /// sample is usually one interval, but if its timer fires late, a recent kernel adds the missed ones.
    pub fn count(&self, weight: u64) -> u64 {
        self.interval
            .map_or(weight, |interval| (weight.saturating_add(interval / 2) / interval).max(1))
    }

    /// A summary such as "1200 samples, 1.20 s of CPU time".
    pub fn summary(&self) -> String {
        let Counts { samples, weight } = self.total();
        if self.is_time() {
            format!("{samples} samples, {:.2} s of CPU time", weight as f64 / 1e9)
        } else {
            format!("{samples} samples, {weight} {} events", self.event)
        }
    }
}

impl LabelledFrame {
    /// A label such as `Cart.total (shop.py:12)`.
    pub fn label(&self) -> String {
        match self.frame.line {
            Some(line) => format!("{} ({}:{line})", self.frame.name, self.location),
            None => self.function(),
        }
    }

    /// The label without the line.
    pub fn function(&self) -> String {
        match self.frame.kind {
            Kind::Category => self.frame.name.clone(),
            _ => format!("{} ({})", self.frame.name, self.location),
        }
    }
}
