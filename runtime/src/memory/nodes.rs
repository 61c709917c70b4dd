//! The files that hold deep mode's tree.
//!
//! When an unwind rule reads an address outside its copy of the stack, perf reads the file that was
//! mapped there, as it is at report time. So nodes are written once and never changed, and each file
//! stays mapped for good. We never read that mapping, and it costs no memory.

use std::ops::Range;
use std::path::{Path, PathBuf};

use elf_image::Storage;
use memmap2::MmapOptions;

use super::Address;
use super::store::{Store, Writable};
use crate::arch::LINK_OFFSET;
use crate::problem::Problem;

/// A return address and the address of the next node.
const NODE_SIZE: usize = 16;
/// In the place of each file's first node.
const MAGIC: &[u8; NODE_SIZE] = b"perftramp tree 1";
const FIRST_FILE_BYTES: usize = 64 << 10;
const LARGEST_FILE_BYTES: usize = 4 << 20;

/// The address of a node. It stands for a whole chain of callers, innermost first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Node(pub usize);

impl Node {
    pub const NO_CALLERS: Self = Self(0);
}

#[derive(Default)]
pub struct NodeMemory {
    open: Option<OpenFile>,
    /// Every file that the process maps, its ancestors' included.
    pub files: Vec<PathBuf>,
}

struct OpenFile {
    store: Store,
    addresses: Range<usize>,
    next: usize,
}

impl NodeMemory {
    /// Gives up the rest of the current file, as a forked child must.
    pub fn start_afresh(&mut self) {
        self.open = None;
    }

    /// Adds the chain of `caller` and then `rest`.
    pub fn add(&mut self, caller: Address, rest: Node, directory: &Path) -> Result<Node, Problem> {
        let file = match &mut self.open {
            Some(file) if file.next < file.addresses.end => file,
            open => {
                let size = open.as_ref().map_or(FIRST_FILE_BYTES, |full| full.addresses.len() * 4);
                let file = OpenFile::create(size.min(LARGEST_FILE_BYTES), directory)?;
                self.files.push(file.store.path.clone());
                open.insert(file)
            }
        };
        let words = [caller.0 + LINK_OFFSET, rest.0].map(usize::to_ne_bytes);
        let stored =
            file.store.store((file.next - file.addresses.start) as u64, words.as_flattened());
        stored.map_err(|error| Problem::file("write", &file.store.path, &error, true))?;
        file.next += NODE_SIZE;
        Ok(Node(file.next - NODE_SIZE))
    }
}

impl OpenFile {
    fn create(size: usize, directory: &Path) -> Result<Self, Problem> {
        let map = |file: &_, writable: bool| {
            // SAFETY: the file is private to this user, and only we write it.
            let bytes =
                writable.then(|| unsafe { MmapOptions::new().map_mut(file) }).transpose()?;
            let writable = bytes.map(|bytes| Writable { bytes: Box::new(bytes), offset: 0 });
            Ok((MmapOptions::new().map_raw_read_only(file)?, writable))
        };
        let (store, mapping) =
            Store::create(directory, ".tree", MAGIC, size as u64, map).map_err(|error| {
                Problem::file("create a tree of callers in", directory, &error, true)
            })?;
        let start = std::mem::ManuallyDrop::new(mapping).as_ptr().addr();
        Ok(Self { store, addresses: start..start + size, next: start + NODE_SIZE })
    }
}
