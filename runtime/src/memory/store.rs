//! Filling in a file of fixed size that is mapped for perf to read.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use elf_image::Storage;

use crate::files::OwnedFile;

pub struct Store {
    pub path: PathBuf,
    way: Way,
}

enum Way {
    /// With no system call and no descriptor, where the file's blocks are reserved.
    Mapped(Writable),
    Written(OwnedFile),
}

/// A shared, writable mapping of a file from `offset` on.
pub struct Writable {
    pub bytes: Box<dyn AsMut<[u8]> + Send>,
    pub offset: u64,
}

impl Store {
    /// Creates a file of `size` bytes in `directory`, with `head` at its start. `map` maps it for perf,
    /// and also for writing if it is told that this is safe. If anything fails, the file is removed.
    pub fn create<T>(
        directory: &Path,
        extension: &str,
        head: &[u8],
        size: u64,
        map: impl FnOnce(&File, bool) -> io::Result<(T, Option<Writable>)>,
    ) -> io::Result<(Self, T)> {
        let mut file = OwnedFile::create_in(directory, extension)?;
        let filled =
            file.extend_to(size).and_then(|reserved| file.write_at(0, head).map(|()| reserved));
        match filled.and_then(|reserved| map(file.file(), reserved)) {
            Ok((mapped, writable)) => {
                let path = file.path().to_owned();
                Ok((Self { path, way: writable.map_or(Way::Written(file), Way::Mapped) }, mapped))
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
            Way::Mapped(mapping) => {
                (*mapping.bytes).as_mut().store(at.wrapping_sub(mapping.offset), bytes)
            }
            Way::Written(file) => file.write_at(at, bytes),
        }
    }
}
