//! The loaded program or library that holds the evaluator, for reading its machine code.

use std::ops::Range;

use crate::arch::Module;
use crate::loaded;

/// The interpreter is running, so its module stays loaded.
pub struct LoadedModule {
    bias: u64,
    headers: &'static [libc::Elf64_Phdr],
}

impl LoadedModule {
    pub fn holding(address: usize) -> Option<Self> {
        let mut found = None;
        loaded::each_object(&mut |info, _| {
            // SAFETY: the loader describes a loaded object, and only the interpreter's is kept.
            let headers =
                unsafe { std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into()) };
            found = Some(Self { bias: info.dlpi_addr, headers })
                .filter(|it| it.is_code(address as u64));
            found.is_some()
        });
        found
    }

    /// The addresses of the segments of `kind` that have all of `flags`.
    fn segments(&self, kind: u32, flags: u32) -> impl Iterator<Item = Range<u64>> {
        let headers = self.headers.iter();
        headers.filter(move |it| it.p_type == kind && it.p_flags & flags == flags).map(|header| {
            let start = self.bias.wrapping_add(header.p_vaddr);
            start..start + header.p_memsz
        })
    }
}

impl Module for LoadedModule {
    fn span(&self) -> Range<u64> {
        let segments = self.segments(libc::PT_LOAD, 0);
        segments.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }

    fn unwind_index(&self) -> Option<u64> {
        self.segments(libc::PT_GNU_EH_FRAME, 0).next().map(|segment| segment.start)
    }

    fn read(&self, address: u64, most: usize) -> Option<&[u8]> {
        let segment = self.segments(libc::PT_LOAD, libc::PF_R).find(|it| it.contains(&address))?;
        let length = most.min((segment.end - address) as usize);
        // SAFETY: the bytes lie in a readable segment. The planner keeps only code and unwind tables,
        // which do not change; of other data it takes one word at a time, to see if it is a table.
        Some(unsafe { std::slice::from_raw_parts(address as *const u8, length) })
    }

    fn is_code(&self, address: u64) -> bool {
        self.segments(libc::PT_LOAD, libc::PF_X).any(|segment| segment.contains(&address))
    }
}
