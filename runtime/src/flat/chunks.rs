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
use crate::limits::{MainStack, main_stack};
use crate::memory::{Backing, Blank, Cells, Filling, Space, reserve};
use crate::problem::{Kind, Problem};
use crate::registry::DebuggerNames;

const CHUNK_BYTES: usize = 1 << 20;
const PAGE: usize = MACHINE.page_size() as usize;
/// For an image's symbols and names.
const TAIL_BYTES: usize = 32 << 10;
const LONGEST_NAME: u32 = 4 << 10;
const BYTES_PER_NAME: u32 = 256;
/// A forked child's first chunks are smaller than their cells.
const SPARE_CELLS: u32 = 4;
/// Kept free below the main thread's stack, beyond its limit.
const STACK_MARGIN: usize = 1 << 30;

pub struct Chunks {
    plan: Plan,
    copies: usize,
    /// For the copies of one chunk.
    rules: UnwindRules,
    /// Where they start in a cell.
    code_offset: usize,
    range: Space,
    cell: Space,
    /// The copies in the next chunk, in all chunks so far, and at most.
    next: usize,
    made: usize,
    allowed: usize,
}

impl Chunks {
    pub fn new(plan: Plan) -> Result<Self, Problem> {
        // The debugger gets a chunk's rules with each of its files.
        let copies = (CHUNK_BYTES / plan.size()).min(DebuggerNames::PER_FILE);
        let rules = repeated(&plan, copies, 0)?;
        let code_offset = Image::code_offset_for(MACHINE, &rules);
        let code_offset =
            code_offset.map_err(|error| Problem::new(Kind::Interpreter, error))? as usize;
        let (range, cell) = (Space::default(), Space::default());
        Ok(Self {
            plan,
            copies,
            rules,
            code_offset,
            range,
            cell,
            next: copies,
            made: 0,
            allowed: 0,
        })
    }

    pub fn rules(&self) -> &UnwindRules {
        &self.rules
    }

    /// The copies that fit the budget.
    pub fn allowed(&self) -> usize {
        self.allowed
    }

    pub fn is_spent(&self) -> bool {
        self.made >= self.allowed
    }

    /// What this process maps, inherited chunks included, rounded up.
    pub fn megabytes(&self) -> usize {
        self.made.div_ceil(self.copies)
    }

    /// Sets the budget, and reserves addresses for all of it, so that a forked child need not.
    pub fn allow(&mut self, megabytes: u32) -> Result<(), Problem> {
        self.allowed = megabytes as usize * self.copies;
        if self.range.free().len() < self.cells_to_come() * self.cell_size() {
            self.reserve()?;
        }
        Ok(())
    }

    fn cells_to_come(&self) -> usize {
        self.allowed.saturating_sub(self.made).div_ceil(self.copies)
    }

    /// Below the interpreter nothing grows. Above it the heap grows up and the stack down, so the range
    /// goes as high as the stack allows.
    fn reserve(&mut self) -> Result<(), Problem> {
        let rules = &repeated(&self.plan, self.copies, self.code_offset)?;
        let count = self.cells_to_come() as u32 + SPARE_CELLS;
        let (cells, [below, above]) =
            (Cells { size: self.cell_size(), count, rules }, &self.plan.places);
        let above = above.start..above.end.min(below_the_stack());
        let range = reserve(&cells, Some(below)).or_else(|_| reserve(&cells, Some(&above)));
        self.range = range.map_err(|error| no_room(&error))?;
        Ok(())
    }

    fn next_copies(&self) -> usize {
        self.next.min(self.allowed.saturating_sub(self.made)).max(1)
    }

    fn code_size(&self, copies: usize) -> usize {
        (copies * self.plan.size()).next_multiple_of(PAGE)
    }

    fn cell_size(&self) -> usize {
        self.code_offset + self.code_size(self.copies) + TAIL_BYTES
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
                self.reserve()?;
            }
            self.cell = self.range.split_off(size).map_err(|error| no_room(&error))?;
        }
        let start = self.cell.free().start + self.code_offset;
        if backing == Backing::Anonymous {
            self.cell.split_off(self.code_offset).map_err(|error| no_room(&error))?;
        }
        let (mut code, copies) = (Vec::new(), self.next_copies());
        code.try_reserve_exact(self.code_size(copies)).map_err(|_| Problem::out_of_memory())?;
        for _ in 0..copies {
            let copied = self.plan.copy_to(start + code.len(), &mut code);
            copied.ok_or_else(|| no_room(&io::ErrorKind::AddrInUse.into()))?;
        }
        code.resize(self.code_size(copies), TRAP);
        let symbols = copies as u32;
        let capacity = Capacity { symbols, name_bytes: LONGEST_NAME + symbols * BYTES_PER_NAME };
        Ok(Blank { code, capacity, rules: &self.rules, space: &mut self.cell })
    }

    fn mapped(&mut self) {
        self.made += self.next_copies();
        self.next = (self.next * 4).min(self.copies);
    }

    /// A forked child may need one copy and then go on to `exec`.
    fn start_small(&mut self) {
        self.next = 1;
    }
}

/// An address that the main thread's stack will not grow down to.
fn below_the_stack() -> usize {
    let MainStack { top, most_bytes } = main_stack();
    // With no limit, the kernel keeps libraries far from the stack.
    top.saturating_sub(most_bytes.min(top / 2) + STACK_MARGIN)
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
