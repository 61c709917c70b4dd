//! Chunks of one trampoline, repeated. It is position-independent, so they can lie anywhere.

use elf_image::{Capacity, UnwindRules};

use crate::arch::{GDB_NEEDS_TRAMPOLINE_RULES, MACHINE, Trampoline};
use crate::code_memory::{Backing, ChunkPlan, ChunkSource};
use crate::problem::Problem;
use crate::sys::{Cells, ReservedRange, reserve};

/// Chunks grow fourfold from the first to the largest.
const FIRST_CHUNK_SLOTS: u32 = 1 << 10;
/// A forked child often runs few new functions. It gets more if this many do not fill a page.
const FIRST_CHUNK_SLOTS_IN_CHILD: u32 = 1 << 8;
const LARGEST_CHUNK_SLOTS: u32 = 1 << 16;
/// Typical of a function in an installed package. An image of longer names fills up sooner.
const BYTES_PER_NAME: u32 = 128;
/// Upper bounds for one entry of an image's symbol table, and for its headers and padding.
const SYMBOL_BYTES: usize = 32;
const HEADER_BYTES: usize = (56 << 10) + 2 * PAGE as usize;
const PAGE: u32 = MACHINE.page_size() as u32;
const RANGE_BYTES: usize = 32 << 20;

pub struct TrampolineChunks {
    trampoline: Trampoline,
    space: ReservedRange,
    /// The size of the next chunk.
    slots: u32,
}

impl TrampolineChunks {
    pub fn new(trampoline: Trampoline) -> Self {
        Self { trampoline, space: ReservedRange::default(), slots: FIRST_CHUNK_SLOTS }
    }
}

impl ChunkSource for TrampolineChunks {
    fn slot_size(&self) -> usize {
        self.trampoline.slot.len()
    }

    fn next_chunk(&mut self, _: Backing) -> Result<ChunkPlan<'_>, Problem> {
        self.slots = self.slots.max(PAGE / self.slot_size() as u32);
        let (Trampoline { slot, rules, image_rules, .. }, slots) = (&self.trampoline, self.slots);
        let per_slot = slot.len() + SYMBOL_BYTES + BYTES_PER_NAME as usize;
        if self.space.free().len() < HEADER_BYTES + slots as usize * per_slot {
            let range =
                reserve(&Cells { machine: MACHINE, size: RANGE_BYTES, count: 1, rules }, None);
            self.space = range.map_err(|_| Problem::out_of_memory())?;
        }
        let mut code = Vec::new();
        code.try_reserve_exact(slot.len() * slots as usize)
            .map_err(|_| Problem::out_of_memory())?;
        (0..slots).for_each(|_| code.extend_from_slice(slot));
        let capacity = Capacity { symbols: slots, name_bytes: slots * BYTES_PER_NAME };
        Ok(ChunkPlan { code, capacity, rules: image_rules, space: &mut self.space })
    }

    fn on_chunk_mapped(&mut self) {
        self.slots = (self.slots * 4).min(LARGEST_CHUNK_SLOTS);
    }

    fn rules_for_gdb(&self) -> Option<UnwindRules> {
        GDB_NEEDS_TRAMPOLINE_RULES.then(|| self.trampoline.rules.clone())
    }

    fn reset_size(&mut self) {
        self.slots = FIRST_CHUNK_SLOTS_IN_CHILD;
    }
}
