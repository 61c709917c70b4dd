//! Deciding which functions get an evaluator copy.
//!
//! All copies share their physical pages, but Linux counts those pages in the resident set once for each copy.
//! Servers restart their workers by that figure, so the copies have a budget.
//!
//! Code without a loop is slow only if it is called often, so it gets a copy after many calls. Code with a
//! loop may run for hours in its first call, so it gets a copy speculatively, before that call. Most such
//! copies turn out to be unneeded, and nearly all of those made during an import. So each of these two
//! kinds has only a share of the budget.

use crate::cpython::Frame;
use crate::problem::{Kind, Problem, Topic};

/// The calls after which code counts as hot. Counting that many costs about as much as making a copy.
const HOT_CALLS: u32 = 50;
/// How many calls one call of code with a loop counts for.
const LOOP_WEIGHT: u32 = 10;
/// The budget is divided by these to give the shares of all speculative copies, and of those in imports.
const SPECULATIVE_DIVISOR: usize = 2;
const IMPORT_DIVISOR: usize = 16;
const MEGABYTE: usize = 1 << 20;

/// Why a function should have a copy now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CopyReason {
    Hot,
    Loop,
    LoopInImport,
}

#[derive(Default)]
pub struct CallCounter {
    calls: u32,
    has_loop: bool,
}

impl CallCounter {
    /// `is_new_code` says that this code object may not have been seen before.
    pub fn add_call(&mut self, frame: Frame, is_new_code: bool) -> Option<CopyReason> {
        if is_new_code || self.calls == 0 {
            self.has_loop |= frame.code()?.has_loop();
        }
        self.calls = self.calls.saturating_add(if self.has_loop { LOOP_WEIGHT } else { 1 });
        if self.calls >= HOT_CALLS {
            Some(CopyReason::Hot)
        } else if !self.has_loop {
            None
        } else if frame.is_in_import() {
            Some(CopyReason::LoopInImport)
        } else {
            Some(CopyReason::Loop)
        }
    }
}

/// The copies made so far, and how many there may be.
pub struct Budget {
    pub megabytes: u32,
    /// The most that one copy adds to the resident set.
    bytes_per_copy: usize,
    copies: usize,
    speculative: usize,
    in_imports: usize,
}

impl Budget {
    pub fn new(megabytes: u32, bytes_per_copy: usize) -> Self {
        Self { megabytes, bytes_per_copy, copies: 0, speculative: 0, in_imports: 0 }
    }

    pub fn max_copies(&self) -> usize {
        self.megabytes as usize * MEGABYTE / self.bytes_per_copy
    }

    pub fn is_used_up(&self) -> bool {
        self.copies >= self.max_copies()
    }

    /// Rounded up.
    pub fn megabytes_used(&self) -> usize {
        (self.copies * self.bytes_per_copy).div_ceil(MEGABYTE)
    }

    /// Whether the share for `reason` has room. Hot code is limited only by the budget as a whole.
    pub fn has_share_for(&self, reason: CopyReason) -> bool {
        let may_speculate = self.speculative < self.max_copies() / SPECULATIVE_DIVISOR;
        match reason {
            CopyReason::Hot => true,
            CopyReason::Loop => may_speculate,
            CopyReason::LoopInImport => {
                may_speculate && self.in_imports < self.max_copies() / IMPORT_DIVISOR
            }
        }
    }

    pub fn count_copy(&mut self, reason: CopyReason) {
        self.copies += 1;
        self.speculative += usize::from(reason != CopyReason::Hot);
        self.in_imports += usize::from(reason == CopyReason::LoopInImport);
    }

    /// The problem to report when there is no copy for `reason`.
    pub fn too_small(&self, reason: CopyReason) -> Problem {
        let megabytes = self.megabytes;
        let cause = if reason == CopyReason::Hot || self.is_used_up() {
            format!("flat mode's budget of {megabytes} MB is used up")
        } else {
            format!("functions with loops have used up their half of flat mode's {megabytes} MB")
        };
        let text = format!("{cause}; raise PERFTRAMP_FLAT_MB");
        Problem::new(Kind::Setting, text)
            .with_consequence("Some functions will have names only if perf records a call graph.")
            .with_topic(Topic::CopyLimit)
    }
}
