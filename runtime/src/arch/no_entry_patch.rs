//! The answer of an architecture that cannot redirect a function's entry. `x86_64/entry_patch.rs` describes
//! the interface.

use std::convert::Infallible;
use std::ops::Range;

use super::{Function, UnknownEntry};

pub struct EntryPatch {
    pub address: usize,
    pub original: Vec<u8>,
    never: Infallible,
}

impl EntryPatch {
    pub fn plan(_entry: usize, _code: &[u8]) -> Result<Self, UnknownEntry> {
        Err(UnknownEntry::Architecture)
    }

    pub fn reachable(&self) -> Range<usize> {
        match self.never {}
    }

    pub fn jump_through(&self, _pointer: usize) -> Option<Vec<u8>> {
        match self.never {}
    }

    pub fn bypass(&self) -> Function {
        match self.never {}
    }
}

pub fn discard_valgrind_translations(_: Range<usize>) {}
