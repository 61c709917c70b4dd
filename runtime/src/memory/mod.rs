//! Memory for trampolines, and for flat mode's copies of the evaluator.
//!
//! It comes in chunks, each filled with slots of the same code before it becomes executable, and never
//! written or unmapped after that. Handing out a slot only gives the next one a name. A chunk is an
//! image, whose file names it for perf, or anonymous memory, which needs a map or a dump.

mod checked_reader;
mod image;
mod nodes;
mod repeated;
mod reserve;
mod space;
mod store;

use std::path::{Path, PathBuf};

use elf_image::{Capacity, UnwindRules};

pub use self::checked_reader::CheckedReader;
use self::image::ImageNames;
pub use self::nodes::{Node, NodeMemory};
pub use self::repeated::Repeated;
pub use self::reserve::{Cells, reserve};
pub use self::space::Space;
use crate::problem::Problem;

/// The address of a trampoline, or of a copy of the evaluator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct Address(pub usize);

impl From<Address> for u64 {
    fn from(address: Address) -> Self {
        address.0 as u64
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    Image,
    Anonymous,
}

/// What chunks are filled with, and where they go.
pub trait Filling {
    fn slot_size(&self) -> usize;
    fn next_chunk(&mut self, backing: Backing) -> Result<Blank<'_>, Problem>;
    /// Says that the chunk last asked for has been mapped.
    fn mapped(&mut self);
    /// Says that the last chunk was left before it was full.
    fn start_small(&mut self) {}
}

/// A chunk that is yet to be mapped.
pub struct Blank<'a> {
    /// Whole pages.
    pub code: Vec<u8>,
    /// With one symbol for each slot.
    pub capacity: Capacity,
    /// What an image tells perf.
    pub rules: &'a UnwindRules,
    /// The chunk goes at the start of this.
    pub space: &'a mut Space,
}

/// A slot that has just been handed out.
pub struct Slot {
    pub address: Address,
    /// The end of the run of slots that it lies in.
    pub chunk_end: Address,
    /// Whether an image now holds its name.
    pub named: bool,
}

struct Chunk {
    start: usize,
    next: usize,
    end: usize,
    names: Option<ImageNames>,
}

pub struct CodeMemory<F> {
    pub filling: F,
    /// The kinds of chunk to try, in order.
    backings: &'static [Backing],
    chunk: Option<Chunk>,
    /// Every image that the process maps, its ancestors' included.
    pub images: Vec<PathBuf>,
    /// Whether some slots lie in anonymous memory.
    pub has_anonymous: bool,
}

impl<F: Filling> CodeMemory<F> {
    pub fn new(filling: F, backings: &'static [Backing]) -> Self {
        Self { filling, backings, chunk: None, images: Vec::new(), has_anonymous: false }
    }

    /// Gives up the rest of the current chunk. A forked child must: its parent goes on naming those
    /// slots, and perf looks them up in the parent's files.
    pub fn start_afresh(&mut self) {
        self.chunk = None;
        self.filling.start_small();
    }

    /// Whether `name` can have a slot without a new chunk.
    pub fn has_room_for(&self, name: &[u8]) -> bool {
        self.chunk.as_ref().is_some_and(|chunk| {
            chunk.next < chunk.end && chunk.names.as_ref().is_none_or(|it| it.has_room_for(name))
        })
    }

    /// Makes sure that there is a slot for `name`, and says what kind.
    pub fn prepare(&mut self, name: &[u8], directory: &Path) -> Result<Backing, Problem> {
        if !self.has_room_for(name) {
            // The old chunk first gives back the addresses that it was lent.
            self.chunk = None;
            self.chunk = Some(self.new_chunk(directory)?);
        }
        let is_image = self.chunk.as_ref().is_some_and(|chunk| chunk.names.is_some());
        Ok(if is_image { Backing::Image } else { Backing::Anonymous })
    }

    pub fn allocate(&mut self, name: &[u8], directory: &Path) -> Result<Slot, Problem> {
        self.prepare(name, directory)?;
        let chunk = self.chunk.as_mut().ok_or_else(Problem::out_of_memory)?;
        let (address, size) = (chunk.next, self.filling.slot_size());
        if let Some(names) = &mut chunk.names
            && let Err(problem) = names.add(address - chunk.start, size, name)
        {
            // perf would not look in the map for this chunk, so leave it. A new image that fails at
            // its first name would fail again.
            let was_new = address == chunk.start;
            self.start_afresh();
            return if was_new { Err(problem) } else { self.allocate(name, directory) };
        }
        chunk.next += size;
        Ok(Slot {
            address: Address(address),
            chunk_end: Address(chunk.end),
            named: chunk.names.is_some(),
        })
    }

    fn new_chunk(&mut self, directory: &Path) -> Result<Chunk, Problem> {
        let mut failure = None::<(Backing, Problem)>;
        let size = self.filling.slot_size();
        for &backing in self.backings {
            let blank = self.filling.next_chunk(backing)?;
            let length = blank.capacity.symbols as usize * size;
            let made = match backing {
                Backing::Anonymous => blank.space.map_anonymous(&blank.code).map(|it| (it, None)),
                Backing::Image => image::create(blank, directory).map(|(at, it)| (at, Some(it))),
            };
            match made {
                Ok((start, names)) => {
                    // An image in place of anonymous memory loses nothing.
                    if let Some((Backing::Image, problem)) = failure {
                        problem.so("Using the map alone, so dwarf call graphs stop at the first Python frame.").note();
                    }
                    self.filling.mapped();
                    self.has_anonymous |= names.is_none();
                    self.images.extend(names.as_ref().map(|names| names.path().to_owned()));
                    return Ok(Chunk { start, next: start, end: start + length, names });
                }
                Err(problem) => _ = failure.get_or_insert((backing, problem)),
            }
        }
        Err(failure.map_or_else(Problem::out_of_memory, |(_, problem)| problem))
    }
}
