//! A file of names alone, for code that lies elsewhere.

use std::ops::Range;

use object::elf;

use crate::headers::{self, Section};
use crate::{Capacity, Machine, Symbols};

/// A new file that names code at fixed addresses, as gdb's JIT interface wants it in memory.
#[derive(Clone, Debug)]
pub struct SymbolFile {
    head: Vec<u8>,
    symbols: Symbols,
}

impl SymbolFile {
    /// Lays out a file for the code at the addresses `code`. gdb drops files whose ranges overlap.
    pub fn new(machine: Machine, code: Range<u64>, capacity: Capacity) -> Self {
        let tables_at = headers::size(0, 3);
        let text = Section {
            kind: elf::SHT_NOBITS,
            address: code.start,
            ..Section::text(tables_at, code.end.saturating_sub(code.start))
        };
        let symbols = Symbols::new(tables_at, capacity, code.start..code.start + text.size);
        let [symtab, strtab] = symbols.sections(2);
        Self { head: headers::encode(machine, &[], &[text, symtab, strtab]), symbols }
    }

    /// The start of the file.
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    /// The length of the file. Everything after the head starts as zero.
    pub fn file_size(&self) -> u64 {
        self.symbols.end()
    }

    /// The writer of the file's symbols.
    pub fn symbols(self) -> Symbols {
        self.symbols
    }
}
