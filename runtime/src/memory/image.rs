//! A chunk that is an ELF file. Its code is written once and mapped to run; its symbols lie on other
//! pages, and are filled in as trampolines get their names.

use std::io;
use std::path::{Path, PathBuf};

use elf_image::{Capacity, Image, Storage, Symbols};
use memmap2::{MmapMut, MmapOptions};

use super::space::Space;
use crate::arch::{MACHINE, Trampoline};
use crate::files::OwnedFile;
use crate::problem::Problem;

/// Typical of a function in an installed package. An image of longer names fills up sooner.
const BYTES_PER_NAME: u32 = 128;

pub struct ImageNames {
    pub path: PathBuf,
    symbols: Symbols,
    tables: Tables,
}

/// How the symbol tables are reached.
enum Tables {
    /// With no system call and no descriptor, where the file's blocks are reserved.
    Mapped {
        mapping: MmapMut,
        offset: u64,
    },
    Written(OwnedFile),
}

impl Storage for Tables {
    fn store(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        match self {
            Self::Mapped { mapping, offset } => mapping.store(at.wrapping_sub(*offset), bytes),
            Self::Written(file) => file.write_at(at, bytes),
        }
    }
}

/// Makes an image of `code` in `directory`, maps it, and returns the address of the code.
pub fn create(
    space: &mut Space,
    trampoline: &Trampoline,
    code: &[u8],
    slots: u32,
    directory: &Path,
) -> Result<(usize, ImageNames), Problem> {
    let problem = |error| Problem::file("create an image in", directory, &error, true);
    let capacity = Capacity { symbols: slots, name_bytes: slots * BYTES_PER_NAME };
    let image = Image::new(MACHINE, code, &trampoline.rules, capacity)
        .map_err(|error| problem(io::Error::other(error)))?;
    let mut file = OwnedFile::create_in(directory, ".so").map_err(problem)?;
    let (path, offset) = (file.path().to_owned(), image.head().len() as u64);

    let mut fill_and_map = || {
        let reserved = file.extend_to(image.file_size())?;
        file.write_at(0, image.head())?;
        // SAFETY: the file is ours and private to this user, and only we write these pages.
        let mapping = reserved
            .then(|| unsafe { MmapOptions::new().offset(offset).map_mut(file.file()) })
            .transpose()?;
        Ok((space.map_file(file.file(), image.head().len(), &trampoline.rules)?, mapping))
    };
    match fill_and_map() {
        Ok((start, mapping)) => {
            let tables =
                mapping.map_or(Tables::Written(file), |mapping| Tables::Mapped { mapping, offset });
            Ok((
                start + image.code_offset() as usize,
                ImageNames { path, symbols: image.symbols(), tables },
            ))
        }
        Err(error) => {
            file.remove();
            Err(problem(error))
        }
    }
}

impl ImageNames {
    pub fn has_room_for(&self, name: &[u8]) -> bool {
        self.symbols.has_room_for(name)
    }

    /// Names the `size` bytes at `offset` in the code.
    pub fn add(&mut self, offset: usize, size: usize, name: &[u8]) -> Result<(), Problem> {
        match self.symbols.add(&mut self.tables, offset as u64..(offset + size) as u64, name) {
            Ok(_) => Ok(()),
            Err(elf_image::Error::Io(error)) => {
                Err(Problem::file("write", &self.path, &error, true))
            }
            Err(other) => Err(Problem::file("write", &self.path, &io::Error::other(other), true)),
        }
    }
}
