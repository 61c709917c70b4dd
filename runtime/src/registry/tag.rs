//! A set of trampolines and its [`Flavor`] as one word, which the hook compares in one instruction.

use crate::settings::{Backend, Flavor, Mode};

/// Never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Tag(pub u32);

const ANY: u32 = 1;
const DUMP: u32 = 1 << 1;
const IMAGE: u32 = 1 << 2;
const DEEP: u32 = 1 << 3;
const LINES: u32 = 1 << 4;
const FLAT: u32 = 1 << 5;
const SETTLED: u32 = 1 << 6;
const PARITY: u32 = 1 << 7;

impl Tag {
    /// A change of `parity` makes the hook forget what it has noted on code.
    pub fn of(set: usize, Flavor { backend, mode, lines, image }: Flavor, parity: bool) -> Self {
        let bits = [
            (backend == Backend::JitDump, DUMP),
            (image, IMAGE),
            (mode == Mode::Deep, DEEP),
            (lines, LINES),
            (mode == Mode::Flat, FLAT),
            (parity, PARITY),
        ];
        Self(
            bits.iter()
                .filter(|(is_set, _)| *is_set)
                .fold(ANY | (set as u32) << 8, |tag, (_, bit)| tag | bit),
        )
    }

    pub fn is_deep(self) -> bool {
        self.0 & DEEP != 0
    }

    pub fn is_flat(self) -> bool {
        self.0 & FLAT != 0
    }

    /// In flat mode, marks code whose calls need no longer be counted.
    pub fn settled(self) -> Self {
        Self(self.0 | SETTLED)
    }

    pub fn has_lines(self) -> bool {
        self.0 & LINES != 0
    }

    /// The bits of a frame's position that tell one call site from another.
    pub fn position_mask(self) -> u32 {
        if self.has_lines() { u32::MAX } else { 0 }
    }
}
