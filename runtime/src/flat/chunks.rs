//! Chunks of copies: as many as fit a megabyte, each made for its own address.
//!
//! Unwind rules for a range of addresses are fixed when it is reserved. So the range is cut into equal
//! cells, each with room for a whole image, and the copies lie at the same offsets in every cell:
//!
//! ```text
//!     | headers | copy | copy | ... | copy | symbols |
//! ```

use std::io;

use elf_image::{Capacity, Image, UnwindRules};

use crate::arch::{MACHINE, Plan, TRAP};
use crate::memory::{Backing, Blank, Cells, Filling, Space, reserve};
use crate::problem::{Kind, Problem};

pub const CHUNK_BYTES: usize = 1 << 20;
const PAGE: usize = MACHINE.page_size() as usize;
/// For an image's symbols and names.
const TAIL_BYTES: usize = 32 << 10;
const NAME_BYTES: u32 = 16 << 10;
/// A debugger's file of names holds no more.
const MOST_COPIES: usize = 64;

pub struct Chunks {
    plan: Plan,
    copies: usize,
    /// For the copies of one chunk.
    rules: UnwindRules,
    /// Where they start in a cell.
    code_offset: usize,
    range: Space,
    cell: Space,
    made: u32,
    allowed: u32,
}

impl Chunks {
    pub fn new(plan: Plan) -> Result<Self, Problem> {
        let copies = (CHUNK_BYTES / plan.size()).min(MOST_COPIES);
        let rules = repeated(&plan, copies, 0)?;
        let code_offset = Image::code_offset_for(MACHINE, &rules);
        let code_offset =
            code_offset.map_err(|error| Problem::new(Kind::Interpreter, error))? as usize;
        let (range, cell) = (Space::default(), Space::default());
        Ok(Self { plan, copies, rules, code_offset, range, cell, made: 0, allowed: 0 })
    }

    pub fn rules(&self) -> &UnwindRules {
        &self.rules
    }

    pub fn copies_per_chunk(&self) -> usize {
        self.copies
    }

    /// How many chunks this process maps, inherited ones included.
    pub fn made(&self) -> u32 {
        self.made
    }

    /// Reserves addresses for `chunks` chunks in all, so that a forked child need not.
    pub fn reserve_for(&mut self, chunks: u32) -> Result<(), Problem> {
        self.allowed = chunks;
        let (size, count) = (self.cell_size(), chunks.saturating_sub(self.made));
        if self.range.free().len() < size * count as usize {
            let rules = &repeated(&self.plan, self.copies, self.code_offset)?;
            self.range = reserve(&Cells { size, count, rules }, Some(&self.plan.places))
                .map_err(|error| no_room(&error))?;
        }
        Ok(())
    }

    fn code_size(&self) -> usize {
        (self.copies * self.plan.size()).next_multiple_of(PAGE)
    }

    fn cell_size(&self) -> usize {
        self.code_offset + self.code_size() + TAIL_BYTES
    }
}

impl Filling for Chunks {
    fn slot_size(&self) -> usize {
        self.plan.size()
    }

    fn next_chunk(&mut self, backing: Backing) -> Result<Blank<'_>, Problem> {
        let size = self.cell_size();
        // An image that could not be written leaves its cell untouched. One that could not be mapped
        // has spent it, and then the range runs out early.
        if self.cell.free().len() < size {
            if self.range.free().is_empty() {
                self.reserve_for(self.allowed)?;
            }
            self.cell = self.range.split_off(size).map_err(|error| no_room(&error))?;
        }
        let start = self.cell.free().start + self.code_offset;
        if backing == Backing::Anonymous {
            self.cell.split_off(self.code_offset).map_err(|error| no_room(&error))?;
        }
        let mut code = Vec::new();
        code.try_reserve_exact(self.code_size()).map_err(|_| Problem::out_of_memory())?;
        for _ in 0..self.copies {
            let copied = self.plan.copy_to(start + code.len(), &mut code);
            copied.ok_or_else(|| no_room(&io::ErrorKind::AddrInUse.into()))?;
        }
        code.resize(self.code_size(), TRAP);
        let capacity = Capacity { symbols: self.copies as u32, name_bytes: NAME_BYTES };
        Ok(Blank { code, capacity, rules: &self.rules, space: &mut self.cell })
    }

    fn mapped(&mut self) {
        self.made += 1;
    }
}

/// The rules for `count` copies in a row, from `offset` on.
fn repeated(plan: &Plan, count: usize, offset: usize) -> Result<UnwindRules, Problem> {
    let mut rows = Vec::new();
    rows.try_reserve_exact(count * plan.rules.rows.len()).map_err(|_| Problem::out_of_memory())?;
    for start in (0..count).map(|index| (offset + index * plan.size()) as u32) {
        rows.extend(plan.rules.rows.iter().map(|(at, rule)| (start + at, rule.clone())));
    }
    Ok(UnwindRules { rows, return_address: plan.rules.return_address })
}

fn no_room(error: &io::Error) -> Problem {
    if error.kind() != io::ErrorKind::AddrInUse {
        return Problem::out_of_memory();
    }
    let text = "flat mode finds no free addresses within 2 GB of the interpreter; activate it \
                earlier, or lower PERFTRAMP_FLAT_MB";
    Problem::new(Kind::System, text)
}
