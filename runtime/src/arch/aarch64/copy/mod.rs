//! Planning relocated copies of the evaluator. Everything here is pure: it reads a [`Module`], and
//! makes bytes.
//!
//! ```text
//!     the interpreter                 a copy
//!     .text    evaluator      --->    | evaluator | veneers | opcode table and its neighbours |
//!     .rodata  opcode table             calls and other data stay the interpreter's
//! ```
//!
//! Each instruction is replaced by exactly one, so a copy has the original's stack frame and unwind rules.
//! That also makes a jump harmless if it was not redirected: it lands on the same instruction of the original.
//!
//! A call reaches only 128 MB. From further away it goes through a *veneer*, three instructions that jump
//! through `x16`, which the calling convention reserves for that.

mod instruction;
mod tables;
#[cfg(test)]
mod tests;

use std::ops::Range;

use elf_image::UnwindRules;
use gimli::AArch64;

use self::instruction::{Instruction, PAGE, SIZE};
use super::trampoline::TRAP;
use crate::arch::Module;
use crate::arch::copying::unwind::{self, Row, UnwindTables};
use crate::arch::copying::{CopyError, NO_MEMORY, reachable};

/// Real evaluators have under 200 KB.
const MAX_BYTES: u64 = 384 << 10;
const VENEER_SIZE: usize = 3 * SIZE;
/// gcc uses an anchor for the objects that start at most 256 bytes before it and 4 KB after it.
const BYTES_BEFORE_TABLE: u64 = 256;
const BYTES_FROM_TABLE: usize = 8 << 10;
/// Compilers align loops to this.
const CODE_ALIGN: usize = 16;

/// An instruction or a word in a copy that depends on where the copy is.
#[derive(Clone, Copy)]
enum Fixup {
    /// An `adrp` for something in the interpreter.
    Page { into: u32, target: u64 },
    /// A branch to one of the interpreter's functions, and the offset of its veneer.
    Branch { is_call: bool, target: u64, veneer: usize },
    /// The address of this offset in the copy.
    Label(usize),
}

/// The evaluator's instructions.
struct Function<'a> {
    start: u64,
    words: &'a [[u8; SIZE]],
}

impl Function<'_> {
    fn address(&self, index: usize) -> u64 {
        self.start + (index * SIZE) as u64
    }

    fn index_of(&self, address: u64) -> Option<usize> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        Some(offset / SIZE).filter(|&index| offset % SIZE == 0 && index < self.words.len())
    }

    fn instruction(&self, index: usize) -> Option<Instruction> {
        let word = u32::from_le_bytes(*self.words.get(index)?);
        Some(Instruction::decode(word, self.address(index)))
    }

    fn instructions(&self) -> impl Iterator<Item = (usize, Instruction)> {
        (0..).map_while(|index| Some((index, self.instruction(index)?)))
    }
}

/// A branch that leaves the evaluator.
struct Exit {
    /// The index of the unwind rules that hold at it.
    row: usize,
    target: u64,
    index: usize,
    is_call: bool,
}

pub struct CopyPlan {
    /// A copy without its fix-ups. It is entered at its first byte, and is a whole number of 4 KB pages.
    template: Vec<u8>,
    fixups: Vec<(usize, Fixup)>,
    /// The offset of the evaluator's first instruction. Only `nop`s come before it.
    code_offset: usize,
    /// The unwind rules for one copy.
    pub rules: UnwindRules,
    /// Where copies can lie: below the interpreter, and above it.
    pub reachable: [Range<usize>; 2],
}

impl CopyPlan {
    pub fn new(module: &impl Module, entry: u64) -> Result<Self, CopyError> {
        Self::for_processor(module, entry, std::arch::is_aarch64_feature_detected!("bti"))
    }

    fn for_processor(module: &impl Module, entry: u64, has_bti: bool) -> Result<Self, CopyError> {
        let unwind_tables =
            UnwindTables::of(module).ok_or(CopyError("no unwind tables for the code", entry))?;
        let (range, mut rows) = unwind_tables.function_at(entry)?;
        let length = range.end - range.start;
        if range.start != entry {
            return Err(CopyError("no function in the unwind tables starts", entry));
        } else if length > MAX_BYTES {
            return Err(CopyError("too much code", entry));
        }
        let code = module.read(entry, length as usize).filter(|it| it.len() as u64 == length);
        let code = code.ok_or(CopyError("code that cannot be read", entry))?;
        let function = Function { start: entry, words: code.as_chunks().0 };

        let mut plan = Self {
            template: Vec::new(),
            fixups: Vec::new(),
            code_offset: offset_without_erratum(&function),
            rules: UnwindRules { return_address: AArch64::X30, rows: Vec::new() },
            reachable: reachable(module.span()),
        };
        for _ in 0..plan.code_offset / SIZE {
            plan.append(&instruction::NOP.to_le_bytes())?;
        }
        plan.append(code)?;
        // The last instruction may be a call, whose return address must still have the function's rules.
        plan.append(&[TRAP; SIZE])?;
        let exits = plan.relocate(module, &function, &unwind_tables, &rows)?;
        let needs_pads = has_bti && function.words.contains(&instruction::LABEL_PAD.to_le_bytes());
        plan.add_veneers(module, exits, needs_pads, &mut rows)?;
        plan.add_rules(rows);
        plan.add_tables(module, &function)?;
        // An odd number of pages puts the hot code of successive copies in different cache sets.
        let size = (plan.template.len().div_ceil(PAGE as usize) | 1) * PAGE as usize;
        plan.pad_to(size).map(|()| plan)
    }

    /// The distance from one copy to the next.
    pub fn size(&self) -> usize {
        self.template.len()
    }

    /// Appends a copy that runs at `address`. `None` if that is too far from the interpreter.
    pub fn copy_to(&self, address: usize, code: &mut Vec<u8>) -> Option<()> {
        let (start, in_copy) = (code.len(), |offset: usize| (address + offset) as u64);
        code.extend_from_slice(&self.template);
        for &(at, fixup) in &self.fixups {
            let place = code.get_mut(start + at..)?;
            let word = match fixup {
                Fixup::Page { into, target } => instruction::page_of(into, in_copy(at), target)?,
                Fixup::Branch { is_call, target, veneer } => ([target, in_copy(veneer)]
                    .into_iter())
                .find_map(|target| instruction::branch(is_call, in_copy(at), target))?,
                Fixup::Label(offset) => {
                    *place.first_chunk_mut()? = in_copy(offset).to_le_bytes();
                    continue;
                }
            };
            *place.first_chunk_mut()? = word.to_le_bytes();
        }
        Some(())
    }

    /// Adds a fix-up for each address of the interpreter's data, and returns the branches to its functions.
    fn relocate(
        &mut self,
        module: &impl Module,
        function: &Function,
        unwind_tables: &UnwindTables,
        rows: &[Row],
    ) -> Result<Vec<Exit>, CopyError> {
        let (mut exits, is_inside) = (Vec::new(), |it| function.index_of(it).is_some());
        for (index, instruction) in function.instructions() {
            let (address, at) = (function.address(index), self.offset_of(index));
            let exit = |target, is_call| {
                let row = rows.partition_point(|row| row.offset as usize <= index * SIZE);
                Exit { row: row.saturating_sub(1), target, index, is_call }
            };
            exits.try_reserve(1).map_err(|_| NO_MEMORY)?;
            match instruction {
                Instruction::Jump(target) | Instruction::ConditionalJump(target)
                    if is_inside(target) => {}
                Instruction::Call(target) if target == function.start || !is_inside(target) => {
                    exits.push(exit(target, true))
                }
                Instruction::Jump(target) => match moved_by_linker(module, address, target) {
                    Some(word) => self.put(at, word),
                    None if rows.get(exit(target, false).row).is_some_and(Row::has_no_frame)
                        && !unwind_tables.is_mid_function(target) =>
                    {
                        exits.push(exit(target, false))
                    }
                    None => return Err(CopyError("a jump to a separate cold part", address)),
                },
                Instruction::Page { into, target } => {
                    self.add_fixup(at, Fixup::Page { into, target })?
                }
                // The linker turns some `adrp` instructions into these.
                Instruction::Address { into, target }
                    if target % PAGE == 0 && !is_inside(target) =>
                {
                    self.add_fixup(at, Fixup::Page { into, target })?
                }
                Instruction::Address { target, .. }
                    if target > function.start && is_inside(target) => {}
                Instruction::Address { .. } | Instruction::LoadLiteral => {
                    return Err(CopyError("a relative address that cannot be relocated", address));
                }
                Instruction::ConditionalJump(_) => {
                    return Err(CopyError("a short jump to unknown code", address));
                }
                Instruction::Call(_) => {
                    return Err(CopyError("a call into the middle of the function", address));
                }
                // In a copy nobody would handle it.
                Instruction::Breakpoint => {
                    return Err(CopyError("a debugger's breakpoint or a uprobe", address));
                }
                _ => {}
            }
        }
        Ok(exits)
    }

    /// A veneer gets the unwind rules of the branches that use it, so a sample there has the same callers.
    ///
    /// With branch target identification, a function whose address is never taken has no landing pad. Only
    /// `ret` may jump there, although the processor then mispredicts it.
    fn add_veneers(
        &mut self,
        module: &impl Module,
        mut exits: Vec<Exit>,
        needs_pads: bool,
        rows: &mut Vec<Row>,
    ) -> Result<(), CopyError> {
        exits.sort_unstable_by_key(|exit| (exit.row, exit.target));
        for alike in exits.chunk_by(|a, b| (a.row, a.target) == (b.row, b.target)) {
            let Some(&Exit { row, target, .. }) = alike.first() else { continue };
            let has_pad =
                word_at(module, target).is_some_and(|it| instruction::FUNCTION_PADS.contains(&it));
            let jump =
                if has_pad || !needs_pads { instruction::BR_X16 } else { instruction::RET_X16 };
            if self.template.len() % PAGE as usize > PAGE as usize - VENEER_SIZE {
                self.pad_to(self.template.len().next_multiple_of(PAGE as usize))?;
            }
            let veneer = self.template.len();
            let words = [0, instruction::add_offset_in_page_to_x16(target), jump];
            self.append(words.map(u32::to_le_bytes).as_flattened())?;
            self.add_fixup(veneer, Fixup::Page { into: 16, target })?;
            rows.try_reserve(1).map_err(|_| NO_MEMORY)?;
            rows.extend(rows.get(row).map(|it| it.moved_to((veneer - self.code_offset) as u32)));
            for &Exit { index, is_call, .. } in alike {
                self.add_fixup(self.offset_of(index), Fixup::Branch { is_call, target, veneer })?;
            }
        }
        Ok(())
    }

    /// The rules of successive copies are joined, so each copy ends with the rules that it starts with.
    fn add_rules(&mut self, mut rows: Vec<Row>) {
        let (first, shift) = (rows.first().copied(), self.code_offset as u32);
        rows.iter_mut().skip(1).for_each(|row| *row = row.moved_to(row.offset + shift));
        rows.extend(first.map(|row| row.moved_to(self.template.len() as u32)));
        self.rules.rows = unwind::rules_at_offset(&rows, 0);
    }

    /// Copies each opcode table, and turns the instructions that compute its address into `adr`.
    fn add_tables(&mut self, module: &impl Module, function: &Function) -> Result<(), CopyError> {
        let mut uses = tables::find_uses(module, function);
        if uses.is_empty() {
            return Err(CopyError("no opcode dispatch table in the function", function.start));
        }
        uses.sort_unstable_by_key(|it| it.table);
        for alike in uses.chunk_by(|a, b| a.table == b.table) {
            let Some(table) = alike.first().map(|it| it.table) else { continue };
            let before = module.read(table - BYTES_BEFORE_TABLE, BYTES_BEFORE_TABLE as usize);
            let before = before.filter(|it| it.len() as u64 == BYTES_BEFORE_TABLE);
            let bytes = module.read(table, BYTES_FROM_TABLE).unwrap_or_default();
            // The neighbours keep their alignment.
            self.pad_to((self.template.len() + SIZE).next_multiple_of(64) + table as usize % 64)?;
            self.append(before.unwrap_or_default())?;
            let start = self.template.len();
            self.append(bytes)?;
            for (entry, &label) in bytes.as_chunks().0.iter().take(tables::ENTRIES).enumerate() {
                if let Some(index) = function.index_of(u64::from_le_bytes(label)) {
                    self.add_fixup(start + 8 * entry, Fixup::Label(self.offset_of(index)))?;
                }
            }
            for used in alike {
                let at = self.offset_of(used.index);
                let word = instruction::address_of(used.into, at as u64, start as u64);
                self.put(at, word.ok_or(CopyError("too much code", function.start))?);
            }
        }
        Ok(())
    }

    fn offset_of(&self, index: usize) -> usize {
        self.code_offset + index * SIZE
    }

    fn add_fixup(&mut self, at: usize, fixup: Fixup) -> Result<(), CopyError> {
        self.fixups.try_reserve(1).map(|()| self.fixups.push((at, fixup))).map_err(|_| NO_MEMORY)
    }

    fn put(&mut self, at: usize, word: u32) {
        let place = self.template.get_mut(at..).and_then(|it| it.first_chunk_mut());
        place.into_iter().for_each(|it| *it = word.to_le_bytes());
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), CopyError> {
        self.template.try_reserve(bytes.len()).map_err(|_| NO_MEMORY)?;
        self.template.extend_from_slice(bytes);
        Ok(())
    }

    fn pad_to(&mut self, size: usize) -> Result<(), CopyError> {
        self.template.try_reserve_exact(size - self.template.len()).map_err(|_| NO_MEMORY)?;
        self.template.resize(size, TRAP);
        Ok(())
    }
}

fn word_at(module: &impl Module, address: u64) -> Option<u32> {
    module.read(address, SIZE)?.first_chunk().copied().map(u32::from_le_bytes)
}

/// A Cortex-A53 can compute a wrong address after an `adrp` in the last eight bytes of a page (its erratum
/// 843419). This finds an offset for the evaluator at which it has no such instruction.
fn offset_without_erratum(function: &Function) -> usize {
    let is_safe = |&offset: &usize| {
        let at_end_of_page = |index: &usize| (offset + index * SIZE) as u64 % PAGE >= PAGE - 8;
        let mut last = (0..function.words.len()).filter(at_end_of_page);
        !last.any(|index| {
            matches!(
                function.instruction(index),
                Some(Instruction::Page { .. } | Instruction::Address { .. })
            )
        })
    };
    (0..PAGE as usize).step_by(CODE_ALIGN).find(is_safe).unwrap_or(0)
}

/// To avoid that erratum, the linker replaces some loads and stores with a jump to the same instruction and a
/// jump back. Returns that instruction, if the jump at `address` is of this kind.
fn moved_by_linker(module: &impl Module, address: u64, target: u64) -> Option<u32> {
    let (moved, next) = (word_at(module, target)?, target + SIZE as u64);
    let jumps_back = Instruction::decode(word_at(module, next)?, next)
        == Instruction::Jump(address + SIZE as u64);
    let is_load_or_store = moved & 0x3b00_0000 == 0x3900_0000;
    (jumps_back && is_load_or_store).then_some(moved)
}
