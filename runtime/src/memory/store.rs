//! Filling in a file of fixed size that is mapped for perf to read.

use std::io;
use std::path::{Path, PathBuf};

use elf_image::Storage;
use memmap2::{MmapMut, MmapOptions};

use crate::files::OwnedFile;

pub struct Store {
    pub path: PathBuf,
    way: Way,
}

enum Way {
    /// With no system call and no descriptor, where the file's blocks are reserved.
    Mapped {
        mapping: MmapMut,
        offset: u64,
    },
    Written(OwnedFile),
}

impl Store {
    /// Creates a file of `size` bytes in `directory`, with `head` at its start. Only what lies from the
    /// page boundary `offset` on can be stored later. `map` maps the file for perf; if anything fails,
    /// the file is removed.
    pub fn create<T>(
        directory: &Path,
        extension: &str,
        (head, offset, size): (&[u8], u64, u64),
        map: impl FnOnce(&std::fs::File) -> io::Result<T>,
    ) -> io::Result<(Self, T)> {
        let mut file = OwnedFile::create_in(directory, extension)?;
        let fill_and_map = || {
            let reserved = file.extend_to(size)?;
            file.write_at(0, head)?;
            // SAFETY: the file is ours and private to this user, and only we write these pages.
            let mapping =
                reserved.then(|| unsafe { MmapOptions::new().offset(offset).map_mut(file.file()) });
            Ok((mapping.transpose()?, map(file.file())?))
        };
        match fill_and_map() {
            Ok((mapping, mapped)) => {
                let path = file.path().to_owned();
                let way =
                    mapping.map_or(Way::Written(file), |mapping| Way::Mapped { mapping, offset });
                Ok((Self { path, way }, mapped))
            }
            Err(error) => {
                file.remove();
                Err(error)
            }
        }
    }
}

impl Storage for Store {
    fn store(&mut self, at: u64, bytes: &[u8]) -> io::Result<()> {
        match &mut self.way {
            Way::Mapped { mapping, offset } => mapping.store(at.wrapping_sub(*offset), bytes),
            Way::Written(file) => file.write_at(at, bytes),
        }
    }
}
