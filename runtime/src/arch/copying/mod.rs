//! What each architecture needs to plan copies of the evaluator.

pub mod unwind;

use std::fmt::{self, Display};
use std::ops::Range;

/// How far a 32-bit displacement reaches.
pub const REACH: u64 = 1 << 31;

/// What prevents a copy, and its address.
#[derive(Debug, PartialEq, Eq)]
pub struct CopyError(pub(super) &'static str, pub(super) u64);

pub const NO_MEMORY: CopyError = CopyError("no memory", 0);

impl CopyError {
    pub fn is_out_of_memory(&self) -> bool {
        *self == NO_MEMORY
    }
}

impl Display for CopyError {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} at {:#x}", self.0, self.1)
    }
}

/// The addresses that can reach all of `module`. A program that is not position-independent has no room below it,
/// and holds 32-bit addresses.
pub fn reachable(module: Range<u64>) -> [Range<usize>; 2] {
    let reachable = match module.end < REACH {
        true => [0..0, module.end..REACH],
        false => [module.end - REACH + 1..module.start, module.end..module.start + REACH - 1],
    };
    reachable.map(|place| place.start as usize..place.end as usize)
}
