//! Chunks of one trampoline, repeated. It is position-independent, so they can lie anywhere.

use elf_image::Capacity;

use super::{Backing, Blank, Cells, Filling, Space, reserve};
use crate::arch::Trampoline;
use crate::problem::Problem;

/// Chunks grow fourfold from the first to the largest.
const FIRST_CHUNK_SLOTS: u32 = 1 << 10;
/// A forked child often runs little that is new. This still makes whole pages.
const FIRST_CHUNK_SLOTS_IN_CHILD: u32 = 1 << 8;
const LARGEST_CHUNK_SLOTS: u32 = 1 << 16;
/// Typical of a function in an installed package. An image of longer names fills up sooner.
const BYTES_PER_NAME: u32 = 128;
/// More than an image needs for each symbol beside its name, and for its headers.
const SYMBOL_BYTES: usize = 32;
const HEADER_BYTES: usize = 64 << 10;
const RANGE_BYTES: usize = 32 << 20;

pub struct Repeated {
    pub trampoline: Trampoline,
    space: Space,
    slots: u32,
}

impl Repeated {
    pub fn new(trampoline: Trampoline) -> Self {
        Self { trampoline, space: Space::default(), slots: FIRST_CHUNK_SLOTS }
    }
}

impl Filling for Repeated {
    fn slot_size(&self) -> usize {
        self.trampoline.slot.len()
    }

    fn next_chunk(&mut self, _: Backing) -> Result<Blank<'_>, Problem> {
        let (Trampoline { slot, rules, image_rules, .. }, slots) = (&self.trampoline, self.slots);
        let per_slot = slot.len() + SYMBOL_BYTES + BYTES_PER_NAME as usize;
        if self.space.free().len() < HEADER_BYTES + slots as usize * per_slot {
            let range = reserve(&Cells { size: RANGE_BYTES, count: 1, rules }, None);
            self.space = range.map_err(|_| Problem::out_of_memory())?;
        }
        let mut code = Vec::new();
        code.try_reserve_exact(slot.len() * slots as usize)
            .map_err(|_| Problem::out_of_memory())?;
        (0..slots).for_each(|_| code.extend_from_slice(slot));
        let capacity = Capacity { symbols: slots, name_bytes: slots * BYTES_PER_NAME };
        Ok(Blank { code, capacity, rules: image_rules, space: &mut self.space })
    }

    fn mapped(&mut self) {
        self.slots = (self.slots * 4).min(LARGEST_CHUNK_SLOTS);
    }

    fn start_small(&mut self) {
        self.slots = FIRST_CHUNK_SLOTS_IN_CHILD;
    }
}
