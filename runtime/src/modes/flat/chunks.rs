//! Chunks of evaluator copies. Each has as many as fit a megabyte, each relocated to its own address.
//!
//! Unwind rules for a range of addresses are fixed when it is reserved. So the range is cut into equal
//! cells, each with room for a whole image, and the copies lie at the same offsets in every cell:
//!
//! ```text
//!     | headers | copy | copy | ... | copy | symbols |
//! ```

use std::io;

use elf_image::{Capacity, Image, UnwindRules};

use crate::arch::{CopyPlan, MACHINE, TRAP};
use crate::code_memory::{Backing, ChunkPlan, ChunkSource};
use crate::problem::{Kind, Problem};
use crate::sinks::GdbSymbols;
use crate::sys::stack::{main_stack_limit, main_stack_top};
use crate::sys::{Cells, ReservedRange, reserve};

const CHUNK_BYTES: usize = 1 << 20;
const PAGE: usize = MACHINE.page_size() as usize;
/// For an image's symbols and names.
const TAIL_BYTES: usize = (32_usize << 10).next_multiple_of(PAGE);
const LONGEST_NAME: u32 = 4 << 10;
const BYTES_PER_NAME: u32 = 256;
/// A forked child's first chunks each use a whole cell for only a few copies.
const SPARE_CELLS: u32 = 4;
/// Kept free below the main thread's stack, beyond its limit.
const STACK_MARGIN: usize = 1 << 30;

pub struct CopyChunks {
    plan: CopyPlan,
    copies_per_chunk: usize,
    /// The unwind rules of one chunk.
    rules: UnwindRules,
    /// Where the copies start in a cell.
    code_offset: usize,
    /// The unused cells, and the cell of the current chunk.
    range: ReservedRange,
    cell: ReservedRange,
    copies_in_next_chunk: usize,
    mapped_copies: usize,
    max_copies: usize,
}

impl CopyChunks {
    pub fn new(plan: CopyPlan) -> Result<Self, Problem> {
        // Each of gdb's files gets the rules of a whole chunk, so a chunk must fit one file.
        let copies = (CHUNK_BYTES / plan.size()).min(GdbSymbols::PER_FILE);
        let rules = repeated_rules(&plan, copies, 0)?;
        let code_offset = Image::code_offset_for(MACHINE, &rules);
        let code_offset =
            code_offset.map_err(|error| Problem::new(Kind::Interpreter, error))? as usize;
        let (range, cell) = (ReservedRange::default(), ReservedRange::default());
        Ok(Self {
            plan,
            copies_per_chunk: copies,
            rules,
            code_offset,
            range,
            cell,
            copies_in_next_chunk: copies,
            mapped_copies: 0,
            max_copies: 0,
        })
    }

    /// The copies that fit the budget.
    pub fn max_copies(&self) -> usize {
        self.max_copies
    }

    pub fn is_exhausted(&self) -> bool {
        self.mapped_copies >= self.max_copies
    }

    /// The size of all mapped chunks, including inherited ones, rounded up.
    pub fn megabytes(&self) -> usize {
        self.mapped_copies.div_ceil(self.copies_per_chunk)
    }

    /// Sets the budget, and reserves addresses for all of it, so that a forked child need not.
    pub fn set_budget(&mut self, megabytes: u32) -> Result<(), Problem> {
        self.max_copies = megabytes as usize * self.copies_per_chunk;
        if self.range.free().len() < self.cells_still_needed() * self.cell_size() {
            self.reserve()?;
        }
        Ok(())
    }

    fn cells_still_needed(&self) -> usize {
        self.max_copies.saturating_sub(self.mapped_copies).div_ceil(self.copies_per_chunk)
    }

    /// Below the interpreter nothing grows. Above it the heap grows up and the stack down, so the range
    /// goes as high as the stack allows.
    fn reserve(&mut self) -> Result<(), Problem> {
        let rules = &repeated_rules(&self.plan, self.copies_per_chunk, self.code_offset)?;
        let count = self.cells_still_needed() as u32 + SPARE_CELLS;
        let (cells, [below, above]) = (
            Cells { machine: MACHINE, size: self.cell_size(), count, rules },
            &self.plan.reachable,
        );
        let above = above.start..above.end.min(below_the_stack());
        let range = reserve(&cells, Some(below)).or_else(|_| reserve(&cells, Some(&above)));
        self.range = range.map_err(|error| no_free_addresses(&error))?;
        Ok(())
    }

    fn next_copies(&self) -> usize {
        self.copies_in_next_chunk.min(self.max_copies.saturating_sub(self.mapped_copies)).max(1)
    }

    fn code_size(&self, copies: usize) -> usize {
        (copies * self.plan.size()).next_multiple_of(PAGE)
    }

    fn cell_size(&self) -> usize {
        self.code_offset + self.code_size(self.copies_per_chunk) + TAIL_BYTES
    }
}

impl ChunkSource for CopyChunks {
    fn slot_size(&self) -> usize {
        self.plan.size()
    }

    fn next_chunk(&mut self, backing: Backing) -> Result<ChunkPlan<'_>, Problem> {
        let size = self.cell_size();
        // An image that could not be written leaves its cell untouched. One that could not be mapped
        // has used it up, and then the range runs out early.
        if self.cell.free().len() < size {
            if self.range.free().is_empty() {
                self.reserve()?;
            }
            self.cell = self.range.split_off(size).map_err(|error| no_free_addresses(&error))?;
        }
        let start = self.cell.free().start + self.code_offset;
        if backing == Backing::Anonymous {
            self.cell.split_off(self.code_offset).map_err(|error| no_free_addresses(&error))?;
        }
        let (mut code, copies) = (Vec::new(), self.next_copies());
        code.try_reserve_exact(self.code_size(copies)).map_err(|_| Problem::out_of_memory())?;
        for _ in 0..copies {
            let copied = self.plan.copy_to(start + code.len(), &mut code);
            copied.ok_or_else(|| no_free_addresses(&io::ErrorKind::AddrInUse.into()))?;
        }
        code.resize(self.code_size(copies), TRAP);
        let symbols = copies as u32;
        let capacity = Capacity { symbols, name_bytes: LONGEST_NAME + symbols * BYTES_PER_NAME };
        Ok(ChunkPlan { code, capacity, rules: &self.rules, space: &mut self.cell })
    }

    fn on_chunk_mapped(&mut self) {
        self.mapped_copies += self.next_copies();
        self.copies_in_next_chunk = (self.copies_in_next_chunk * 4).min(self.copies_per_chunk);
    }

    fn rules_for_gdb(&self) -> Option<UnwindRules> {
        Some(self.rules.clone())
    }

    /// A forked child may need one copy and then go on to `exec`.
    fn reset_size(&mut self) {
        self.copies_in_next_chunk = 1;
    }
}

/// An address that the main thread's stack will not grow down to.
fn below_the_stack() -> usize {
    let top = main_stack_top();
    // With no limit, the kernel keeps libraries far from the stack.
    top.saturating_sub(main_stack_limit().min(top / 2) + STACK_MARGIN)
}

/// The rules for `count` copies in a row, from `offset` on.
fn repeated_rules(plan: &CopyPlan, count: usize, offset: usize) -> Result<UnwindRules, Problem> {
    let mut rows = Vec::new();
    rows.try_reserve_exact(count * plan.rules.rows.len()).map_err(|_| Problem::out_of_memory())?;
    for start in (0..count).map(|index| (offset + index * plan.size()) as u32) {
        rows.extend(plan.rules.rows.iter().map(|(at, rule)| (start + at, rule.clone())));
    }
    Ok(UnwindRules { rows, return_address: plan.rules.return_address })
}

fn no_free_addresses(error: &io::Error) -> Problem {
    if error.kind() != io::ErrorKind::AddrInUse {
        return Problem::out_of_memory();
    }
    let text = "flat mode cannot find free address space near the interpreter; activate it \
                earlier, or lower PERFTRAMP_FLAT_MB";
    Problem::new(Kind::System, text)
}
