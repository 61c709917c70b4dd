//! A chunk that is an ELF file. Its code is written once and mapped to run; its symbols lie on other
//! pages, and are filled in as trampolines get their names.

use std::io;
use std::path::Path;

use elf_image::{Image, Symbols};

use super::Blank;
use super::store::{Store, Writable};
use crate::arch::MACHINE;
use crate::problem::Problem;

pub struct ImageNames {
    symbols: Symbols,
    store: Store,
}

/// Makes an image of `blank` in `directory`, maps it, and returns the address of the code.
pub fn create(blank: Blank, directory: &Path) -> Result<(usize, ImageNames), Problem> {
    let problem = |error| Problem::file("create an image in", directory, &error, true);
    let image = Image::new(MACHINE, &blank.code, blank.rules, blank.capacity);
    let image = image.map_err(|error| problem(io::Error::other(error)))?;
    let (head, size) = (image.head(), image.file_size());
    let map = |file: &_, writable| {
        let tail = if writable { size as usize - head.len() } else { 0 };
        let (start, lent) = blank.space.map_file(file, head.len(), tail)?;
        Ok((start, lent.map(|lent| Writable { bytes: Box::new(lent), offset: head.len() as u64 })))
    };
    let (store, start) = Store::create(directory, ".so", head, size, map).map_err(problem)?;
    Ok((start + image.code_offset() as usize, ImageNames { symbols: image.symbols(), store }))
}

impl ImageNames {
    pub fn path(&self) -> &Path {
        &self.store.path
    }

    pub fn has_room_for(&self, name: &[u8]) -> bool {
        self.symbols.has_room_for(name)
    }

    /// Names the `size` bytes at `offset` in the code.
    pub fn add(&mut self, offset: usize, size: usize, name: &[u8]) -> Result<(), Problem> {
        let error =
            match self.symbols.add(&mut self.store, offset as u64..(offset + size) as u64, name) {
                Ok(_) => return Ok(()),
                Err(elf_image::Error::Io(error)) => error,
                Err(other) => io::Error::other(other),
            };
        Err(Problem::file("write", self.path(), &error, true))
    }
}
