//! Finding a function's jump tables: the table of opcodes, and those of `switch` statements.
//!
//! A table is recognised by its contents, since following registers to each indirect jump would depend on the
//! compiler: it is data that the function takes the address of, and whose entries lead to the function's
//! own instructions. Its length is not written anywhere. Copying too many entries is harmless, but
//! copying too few is not, so a table is taken to continue for as long as the entries could be real.

use super::parts::{Parts, Use};
use super::{CopyError, Module, NO_MEMORY};

/// A switch on a byte has at most this many cases. Later entries count only if they lead into the function.
const USUAL_ENTRIES: usize = 256;
const MAX_ENTRIES: usize = 4096;
/// Each version has more opcodes than this, so the table that dispatches them has more targets.
const MIN_OPCODES: usize = 64;

pub struct Table {
    pub start: u64,
    /// Whether entries are 32-bit distances from `start`, rather than addresses.
    pub is_relative: bool,
    pub targets: Vec<u64>,
}

impl Table {
    pub fn entry_size(&self) -> usize {
        if self.is_relative { 4 } else { 8 }
    }

    /// The number of different instructions of the function that it leads to.
    fn targets_in(&self, parts: &Parts) -> usize {
        let mut targets = self.targets.clone();
        targets.retain(|&target| parts.has_instruction_at(target));
        targets.sort_unstable();
        targets.dedup();
        targets.len()
    }
}

/// Returns the function's jump tables. It also adds to `parts` any cold code that only the opcode
/// dispatch table leads to.
pub fn find<'a>(module: &'a impl Module, parts: &mut Parts<'a>) -> Result<Vec<Table>, CopyError> {
    loop {
        let tables = in_known_parts(module, parts)?;
        let opcodes = tables.iter().find(|table| table.targets_in(parts) >= MIN_OPCODES);
        let start = parts.all.first().map_or(0, |part| part.start);
        let opcodes =
            opcodes.ok_or(CopyError("no opcode dispatch table in the function", start))?;
        // Ignore the entries after the last one that points into code found so far. They may belong to
        // another function's table.
        let mut real =
            opcodes.targets.iter().rev().skip_while(|&&it| !parts.has_instruction_at(it));
        match real.find(|&&target| parts.is_in_missing_part(target)) {
            Some(&target) => parts.extend_to(module, target)?,
            None => return Ok(tables),
        }
    }
}

fn in_known_parts(module: &impl Module, parts: &Parts) -> Result<Vec<Table>, CopyError> {
    let mut starts = Vec::new();
    starts.try_reserve(parts.references.len()).map_err(|_| NO_MEMORY)?;
    let taken =
        parts.references.iter().filter(|it| matches!(it.usage, Use::Address | Use::Absolute));
    starts.extend(taken.map(|reference| reference.target));
    starts.sort_unstable();
    starts.dedup();

    let mut tables: Vec<_> = (starts.into_iter())
        .filter_map(|start| [false, true].into_iter().find_map(|it| read(module, parts, start, it)))
        .collect();
    if let Some(table) = tables.iter().find(|table| table.targets.len() == MAX_ENTRIES) {
        return Err(CopyError("a jump table with no end", table.start));
    }
    // Distances count from a table's own start, so such tables cannot overlap.
    let mut next = u64::MAX;
    for table in tables.iter_mut().rev().filter(|table| table.is_relative) {
        table.targets.truncate(((next - table.start) / 4) as usize);
        next = table.start;
    }
    Ok(tables)
}

fn read(module: &impl Module, parts: &Parts, start: u64, is_relative: bool) -> Option<Table> {
    let target = |index: u64| match is_relative {
        true => module
            .read(start + 4 * index, 4)?
            .first_chunk()
            .map(|&distance| start.wrapping_add_signed(i32::from_le_bytes(distance).into())),
        false => module.read(start + 8 * index, 8)?.first_chunk().copied().map(u64::from_le_bytes),
    };
    // The function's entry is not a jump label, so data that holds its address is not a jump table.
    let is_label = |&it: &u64| {
        !parts.is_entry(it) && (parts.has_instruction_at(it) || parts.is_end_of_part(it))
    };
    target(0)
        .filter(|&it| is_label(&it) || (module.is_code(it) && parts.is_in_missing_part(it)))?;
    let could_be_real = |(index, it): &(usize, u64)| {
        is_label(it) || (*index < USUAL_ENTRIES && module.is_code(*it))
    };
    let entries = (0..MAX_ENTRIES as u64).map_while(target).enumerate().take_while(could_be_real);
    let table = Table { start, is_relative, targets: entries.map(|(_, it)| it).collect() };
    (table.targets_in(parts) >= 2).then_some(table)
}
