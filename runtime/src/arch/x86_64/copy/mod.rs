//! Planning relocated copies of the evaluator. Everything here is pure: it reads a [`Module`], and
//! makes bytes.
//!
//! ```text
//!     the interpreter                          a copy
//!     .text    cold part ... evaluator  --->   | evaluator | cold part | jump tables |
//!     .rodata  jump tables                       calls and data stay the interpreter's
//! ```
//!
//! Every instruction keeps its length, so a copy has the original's stack frame and unwind rules. That
//! also makes a jump harmless if it was not redirected: it lands on the same instruction of the original, which
//! gives the same result without the name.

mod parts;
mod tables;
#[cfg(test)]
mod tests;

use std::ops::Range;

use elf_image::UnwindRules;
use gimli::X86_64;

use self::parts::{Parts, Reference, Use};
use self::tables::Table;
use super::frame::TRAP;
use crate::arch::Module;
use crate::arch::copying::{CopyError, NO_MEMORY, REACH, reachable, unwind};

const CACHE_LINE: usize = 64;
/// Compilers align loops to this.
const CODE_ALIGN: u64 = 16;

/// A number in a copy that depends on where the copy is.
#[derive(Clone, Copy)]
enum Fixup {
    /// The 32-bit distance to something in the interpreter.
    ToInterpreter,
    /// The address of something in the copy.
    Address32,
    Address64,
}

pub struct CopyPlan {
    /// A copy that would run at `template_address`. The evaluator starts at its first byte.
    template: Vec<u8>,
    template_address: u64,
    fixups: Vec<(usize, Fixup)>,
    /// The unwind rules for one copy.
    pub rules: UnwindRules,
    /// Where copies can lie: below the interpreter, and above it.
    pub reachable: [Range<usize>; 2],
}

impl CopyPlan {
    pub fn new(module: &impl Module, entry: u64) -> Result<Self, CopyError> {
        let mut parts = Parts::find(module, entry)?;
        let tables = tables::find(module, &mut parts)?;
        let (layout, reachable) = (Layout::new(&parts, &tables), reachable(module.span()));
        let rules = UnwindRules { return_address: X86_64::RA, rows: Vec::new() };
        let mut plan = Self {
            template: Vec::new(),
            template_address: entry,
            fixups: Vec::new(),
            rules,
            reachable,
        };
        plan.template.try_reserve_exact(layout.size).map_err(|_| NO_MEMORY)?;
        plan.template.resize(layout.size, TRAP);

        for (part, &at) in parts.all.iter().zip(&layout.parts_at) {
            plan.put(at, part.code)?;
            plan.rules.rows.extend(unwind::rules_at_offset(&part.rows, at));
        }
        for reference in &parts.references {
            plan.redirect(reference, &layout)?;
        }
        for (table, &at) in tables.iter().zip(&layout.tables_at) {
            plan.add_table(table, at, &layout)?;
        }
        Ok(plan)
    }

    /// The distance from one copy to the next.
    pub fn size(&self) -> usize {
        self.template.len()
    }

    /// Appends a copy that runs at `address`. `None` if that is too far from the interpreter.
    pub fn copy_to(&self, address: usize, code: &mut Vec<u8>) -> Option<()> {
        let (start, shift) =
            (code.len(), (address as u64).wrapping_sub(self.template_address).cast_signed());
        code.extend_from_slice(&self.template);
        for &(at, fixup) in &self.fixups {
            let place = code.get_mut(start + at..)?;
            if let Fixup::Address64 = fixup {
                let place = place.first_chunk_mut()?;
                *place = i64::from_le_bytes(*place).checked_add(shift)?.to_le_bytes();
            } else {
                let addition = if let Fixup::ToInterpreter = fixup { -shift } else { shift };
                let place = place.first_chunk_mut()?;
                let sum = i64::from(i32::from_le_bytes(*place)) + addition;
                *place = i32::try_from(sum).ok()?.to_le_bytes();
            }
        }
        Some(())
    }

    /// Makes an operand lead to the copy of what it named, or else to the same thing as before.
    fn redirect(&mut self, reference: &Reference, layout: &Layout) -> Result<(), CopyError> {
        let Reference { usage, target, field, next } = *reference;
        let outside = || CopyError("an operand outside the function", field);
        let at = layout.code(field).ok_or_else(outside)?;
        let copied = match usage {
            Use::Jump => layout.code(target),
            // The function's own address is compared and stored, and so is kept.
            Use::Address => layout.table(target).or(layout.code(target).filter(|&at| at != 0)),
            Use::Absolute => layout.table(target),
            Use::Call | Use::Data => None,
        };
        let from = self.template_address + at as u64 + (next - field);
        match (usage, copied.map(|offset| self.template_address + offset as u64)) {
            (Use::Absolute, None) => Ok(()),
            (Use::Absolute, Some(target)) => self.put_32(at, target, Some(Fixup::Address32)),
            (_, Some(target)) => self.put_32(at, target.wrapping_sub(from), None),
            (_, None) => self.put_32(at, target.wrapping_sub(from), Some(Fixup::ToInterpreter)),
        }
    }

    fn add_table(&mut self, table: &Table, start: usize, layout: &Layout) -> Result<(), CopyError> {
        for (index, &original) in table.targets.iter().enumerate() {
            let at = start + index * table.entry_size();
            let copied = layout.code(original).map(|offset| self.template_address + offset as u64);
            let target = copied.unwrap_or(original);
            if table.is_relative {
                let distance = target.wrapping_sub(self.template_address + start as u64);
                self.put_32(at, distance, copied.is_none().then_some(Fixup::ToInterpreter))?;
            } else {
                self.put(at, &target.to_le_bytes())?;
                self.fixups.extend(copied.map(|_| (at, Fixup::Address64)));
            }
        }
        Ok(())
    }

    fn put_32(&mut self, at: usize, value: u64, fixup: Option<Fixup>) -> Result<(), CopyError> {
        let too_far = |_| {
            CopyError(
                "a relative address that cannot be relocated",
                self.template_address + at as u64,
            )
        };
        self.put(at, &i32::try_from(value.cast_signed()).map_err(too_far)?.to_le_bytes())?;
        self.fixups.try_reserve(1).map_err(|_| NO_MEMORY)?;
        self.fixups.extend(fixup.map(|fixup| (at, fixup)));
        Ok(())
    }

    fn put(&mut self, at: usize, bytes: &[u8]) -> Result<(), CopyError> {
        let place = self.template.get_mut(at..at + bytes.len());
        place
            .ok_or(CopyError("an operand outside the function", self.template_address))?
            .copy_from_slice(bytes);
        Ok(())
    }
}

/// Where the parts and tables lie in a copy.
struct Layout<'a> {
    parts: &'a Parts<'a>,
    tables: &'a [Table],
    parts_at: Vec<usize>,
    tables_at: Vec<usize>,
    size: usize,
}

impl<'a> Layout<'a> {
    fn new(parts: &'a Parts, tables: &'a [Table]) -> Self {
        let mut end = 0;
        let mut place = |length: usize, offset: usize, align: usize| {
            let start = if end == 0 { 0 } else { usize::next_multiple_of(end, align) + offset };
            // A trap follows each piece: the last instruction of a part may be a call.
            end = start + length + 1;
            start
        };
        let misalignment = |address: u64| (address % CODE_ALIGN) as usize;
        let parts_at = (parts.all.iter())
            .map(|part| place(part.code.len(), misalignment(part.start), CODE_ALIGN as usize))
            .collect();
        let tables_at =
            tables.iter().map(|it| place(it.targets.len() * it.entry_size(), 0, 8)).collect();
        // An odd number of cache lines puts the hot code of successive copies in different cache sets.
        let size = (end.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        Self { parts, tables, parts_at, tables_at, size }
    }

    fn code(&self, address: u64) -> Option<usize> {
        let mut placed = self.parts.all.iter().zip(&self.parts_at);
        placed.find_map(|(part, at)| part.offset_of(address).map(|offset| at + offset))
    }

    fn table(&self, address: u64) -> Option<usize> {
        let mut placed = self.tables.iter().zip(&self.tables_at);
        placed.find_map(|(table, &at)| (table.start == address).then_some(at))
    }
}
