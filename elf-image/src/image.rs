//! The file that code runs from. Addresses equal file offsets, and the tables that change start on a
//! page of their own, so that no page need be both writable and executable.

use object::elf;

use crate::headers::{self, Section, Segment};
use crate::{Capacity, Error, Machine, Symbols, UnwindRules};

const HEADERS_SIZE: u64 = headers::size(2, 5);

/// A newly encoded image: the first bytes of the file, and the offsets of its parts.
#[derive(Clone, Debug)]
pub struct Image {
    head: Vec<u8>,
    code_offset: u64,
    symbols: Symbols,
}

impl Image {
    /// Lays out an image that holds `code`, with `rules` for all of it.
    pub fn new(
        machine: Machine,
        code: &[u8],
        rules: &UnwindRules,
        capacity: Capacity,
    ) -> Result<Self, Error> {
        let page = machine.page_size();
        let (frame_at, code_offset) = (HEADERS_SIZE, Self::code_offset_for(machine, rules)?);
        let code_end = code_offset + code.len() as u64;
        let tables = rules.encode(code_offset..code_end, frame_at)?;
        let (frame_size, index_size) =
            (tables.eh_frame.len() as u64, tables.eh_frame_hdr.len() as u64);
        let index_at = frame_at + frame_size;

        let symbols =
            Symbols::new(code_end.next_multiple_of(page), capacity, code_offset..code_end);
        let [symtab, strtab] = symbols.sections(4);
        let segments = [
            Segment::new(elf::PT_LOAD, elf::PF_R | elf::PF_X, 0, code_end, page),
            Segment::new(elf::PT_GNU_EH_FRAME, elf::PF_R, index_at, index_size, 4),
        ];
        let sections = [
            Section::text(code_offset, code.len() as u64),
            Section::loaded(".eh_frame", frame_at, frame_size, 8),
            Section::loaded(".eh_frame_hdr", index_at, index_size, 4),
            symtab,
            strtab,
        ];

        let mut head = headers::encode(machine, 0, &segments, &sections);
        // `encode` has checked that these offsets are under 4 GiB.
        let head_size = code_end.next_multiple_of(page) as usize;
        head.try_reserve_exact(head_size - head.len()).map_err(std::io::Error::from)?;
        head.extend_from_slice(&tables.eh_frame);
        head.extend_from_slice(&tables.eh_frame_hdr);
        head.resize(code_offset as usize, 0);
        head.extend_from_slice(code);
        head.resize(head_size, 0);
        Ok(Self { head, code_offset, symbols })
    }

    /// The [`code_offset`](Self::code_offset) of any image with `rules`, for code that must know its
    /// address before it is written.
    pub fn code_offset_for(machine: Machine, rules: &UnwindRules) -> Result<u64, Error> {
        Ok((HEADERS_SIZE + rules.encoded_size(1)?).next_multiple_of(machine.page_size()))
    }

    /// The start of the file, a whole number of pages that never change. Map all of it in one piece:
    /// perf finds the unwind rules by their distance from the code.
    pub fn head(&self) -> &[u8] {
        &self.head
    }

    /// The length of the file. The bytes after the head are initially zero.
    pub fn file_size(&self) -> u64 {
        self.symbols.end()
    }

    /// Where the code starts, in the file and in its mapping; a page boundary.
    pub fn code_offset(&self) -> u64 {
        self.code_offset
    }

    /// The writer of the file's symbols.
    pub fn symbols(self) -> Symbols {
        self.symbols
    }
}
