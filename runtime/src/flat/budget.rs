//! Which code is worth a copy.
//!
//! Code without a loop is slow only if it is called often, so it gets one once it is. Code with a loop may
//! run for hours in its first call, and must get one on a guess, before that call. Most guesses are wrong,
//! and nearly all that are made during an import, so each kind has only a share of the budget.

use crate::cpython::Frame;
use crate::problem::{Kind, Problem, Topic};

/// The calls after which code counts as hot: about a millisecond of a small function.
const HOT: u32 = 1000;
/// How many calls one call of code with a loop counts for.
const LOOP_WEIGHT: u32 = 10;
/// One part in so many of the budget may go on guesses, and on those of them made during imports.
const GUESS_SHARE: usize = 2;
const IMPORT_SHARE: usize = 16;
/// The processor's caches cannot share their work among copies. With this many busy ones, that shows.
const MANY_HOT_COPIES: usize = 100;

/// Why a function should have a copy now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Claim {
    Hot,
    Loop,
    LoopInImport,
}

pub struct Heat {
    calls: u32,
    has_loop: bool,
}

impl Heat {
    pub const NONE: Self = Self { calls: 0, has_loop: false };

    pub fn add_call(&mut self, frame: Frame, is_new: bool) -> Option<Claim> {
        if is_new || self.calls == 0 {
            self.has_loop |= frame.code()?.has_loop();
        }
        self.calls = self.calls.saturating_add(if self.has_loop { LOOP_WEIGHT } else { 1 });
        if self.calls >= HOT {
            return Some(Claim::Hot);
        }
        self.has_loop.then(|| if frame.is_in_import() { Claim::LoopInImport } else { Claim::Loop })
    }
}

/// The copies granted so far.
#[derive(Default)]
pub struct Budget {
    hot: usize,
    guesses: usize,
    in_imports: usize,
}

impl Budget {
    /// Whether the share for `claim` has room, in a budget of `megabytes` or so many `copies`. Hot
    /// code is limited only by the budget as a whole.
    pub fn allows(&self, claim: Claim, megabytes: u32, copies: usize) -> bool {
        let may_guess = self.guesses < copies / GUESS_SHARE;
        if claim == Claim::Loop && !may_guess {
            spent(megabytes).note();
        }
        match claim {
            Claim::Hot => true,
            Claim::Loop => may_guess,
            Claim::LoopInImport => may_guess && self.in_imports < copies / IMPORT_SHARE,
        }
    }

    pub fn slows_the_program(&self) -> bool {
        self.hot >= MANY_HOT_COPIES
    }

    pub fn grant(&mut self, claim: Claim) {
        self.hot += usize::from(claim == Claim::Hot);
        self.guesses += usize::from(claim != Claim::Hot);
        self.in_imports += usize::from(claim == Claim::LoopInImport);
    }
}

pub fn spent(megabytes: u32) -> Problem {
    let text =
        format!("flat mode's budget of {megabytes} MB is too small; raise PERFTRAMP_FLAT_MB");
    Problem::new(Kind::Setting, text)
        .so("Some code runs in the shared evaluator.")
        .about(Topic::CopyLimit)
}
