//! The one model of a profile that every format is written from: distinct frames, distinct stacks
//! with their counts and, only where a format needs it, every sample in time order.

mod builder;
mod call_helpers;
mod frame;
mod marker;
mod paths;
mod stack_quality;

use std::ops::AddAssign;

pub use self::builder::{Builder, View};
pub use self::call_helpers::is_interpreter_name;
pub use self::frame::{Frame, Kind};
pub use self::marker::MARKERS;
pub use self::stack_quality::StackQuality;

/// An index into [`Profile::frames`].
pub type FrameId = usize;

pub struct Profile {
    pub title: String,
    pub event: String,
    /// The nanoseconds between samples, if weights are nanoseconds. If not, they count events.
    pub tick: Option<u64>,
    /// If not, a sample knows only the function that it fell in.
    pub has_callers: bool,
    pub frames: Vec<ShownFrame>,
    pub stacks: Vec<Stack>,
    /// Empty unless a timeline was asked for.
    pub threads: Vec<Thread>,
}

pub struct ShownFrame {
    pub frame: Frame,
    /// The file in short, or a word such as `kernel`.
    pub place: String,
}

pub struct Stack {
    /// Outermost first, and never empty.
    pub frames: Box<[FrameId]>,
    pub tally: Tally,
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub samples: u64,
    /// The sum of the samples' periods.
    pub weight: u64,
}

pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    /// The last that it had.
    pub name: String,
    pub samples: Vec<Moment>,
}

pub struct Moment {
    /// Nanoseconds, from some fixed start.
    pub time: u64,
    /// An index into [`Profile::stacks`].
    pub stack: usize,
    pub weight: u64,
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.samples += other.samples;
        self.weight = self.weight.saturating_add(other.weight);
    }
}

impl Profile {
    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.stacks.iter().for_each(|stack| total += stack.tally);
        total
    }

    pub fn is_time(&self) -> bool {
        self.tick.is_some()
    }

    /// `weight` as a flame graph counts it: in ticks of the clock, or else in events. A sample is one tick,
    /// but a recent kernel whose timer fires late adds the ticks that it has missed.
    pub fn count(&self, weight: u64) -> u64 {
        self.tick.map_or(weight, |tick| (weight.saturating_add(tick / 2) / tick).max(1))
    }

    /// Such as "1200 samples, 1.20 s of CPU time".
    pub fn summary(&self) -> String {
        let Tally { samples, weight } = self.total();
        if self.is_time() {
            format!("{samples} samples, {:.2} s of CPU time", weight as f64 / 1e9)
        } else {
            format!("{samples} samples, {weight} of {}", self.event)
        }
    }
}

impl ShownFrame {
    /// Such as `Cart.total (shop.py:12)`.
    pub fn label(&self) -> String {
        match self.frame.line {
            Some(line) => format!("{} ({}:{line})", self.frame.name, self.place),
            None => self.function(),
        }
    }

    /// The label without the line.
    pub fn function(&self) -> String {
        format!("{} ({})", self.frame.name, self.place)
    }
}
