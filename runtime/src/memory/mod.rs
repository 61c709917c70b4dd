//! Memory for trampolines.
//!
//! It comes in chunks, each filled with copies of one trampoline before it becomes executable, and
//! never written or unmapped after that. Handing out a trampoline only gives the next copy a name. A
//! chunk is an image, whose file names it for perf, or anonymous memory, which needs a map or a dump.

mod image;
mod nodes;
mod space;
mod store;

use std::path::{Path, PathBuf};

use self::image::ImageNames;
pub use self::nodes::{Node, NodeMemory};
use self::space::Space;
use crate::arch::Trampoline;
use crate::problem::Problem;

/// Chunks grow fourfold from the first to the largest.
const FIRST_CHUNK_SLOTS: u32 = 1 << 10;
/// A forked child often runs little that is new. This still makes whole pages.
const FIRST_CHUNK_SLOTS_IN_CHILD: u32 = 1 << 8;
const LARGEST_CHUNK_SLOTS: u32 = 1 << 16;

/// The address of a trampoline.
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

/// A trampoline that has just been handed out.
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

pub struct CodeMemory {
    pub trampoline: Trampoline,
    /// The kinds of chunk to try, in order.
    backings: &'static [Backing],
    space: Space,
    chunk: Option<Chunk>,
    next_slots: u32,
    /// Every image that the process maps, its ancestors' included.
    pub images: Vec<PathBuf>,
    /// Whether some trampolines lie in anonymous memory.
    pub has_anonymous: bool,
}

impl CodeMemory {
    pub fn new(trampoline: Trampoline, backings: &'static [Backing]) -> Self {
        let space = Space::default();
        Self {
            trampoline,
            backings,
            space,
            chunk: None,
            next_slots: FIRST_CHUNK_SLOTS,
            images: Vec::new(),
            has_anonymous: false,
        }
    }

    /// Gives up the rest of the current chunk. A forked child must: its parent goes on naming those
    /// slots, and perf looks them up in the parent's files.
    pub fn start_afresh(&mut self) {
        (self.chunk, self.next_slots) = (None, FIRST_CHUNK_SLOTS_IN_CHILD);
    }

    /// Makes sure that there is a slot for `name`, and says what kind.
    pub fn prepare(&mut self, name: &[u8], directory: &Path) -> Result<Backing, Problem> {
        let has_room = |chunk: &Chunk| {
            chunk.next < chunk.end && chunk.names.as_ref().is_none_or(|it| it.has_room_for(name))
        };
        if !self.chunk.as_ref().is_some_and(has_room) {
            // The old chunk first gives back the addresses that it was lent.
            self.chunk = None;
            self.chunk = Some(self.new_chunk(directory)?);
            self.next_slots = (self.next_slots * 4).min(LARGEST_CHUNK_SLOTS);
        }
        let is_image = self.chunk.as_ref().is_some_and(|chunk| chunk.names.is_some());
        Ok(if is_image { Backing::Image } else { Backing::Anonymous })
    }

    pub fn allocate(&mut self, name: &[u8], directory: &Path) -> Result<Slot, Problem> {
        self.prepare(name, directory)?;
        let chunk = self.chunk.as_mut().ok_or_else(Problem::out_of_memory)?;
        let (address, size) = (chunk.next, self.trampoline.slot.len());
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
        let slots = self.next_slots;
        let code =
            repeated(&self.trampoline.slot, slots as usize).ok_or_else(Problem::out_of_memory)?;
        let mut failure = None::<(Backing, Problem)>;
        for &backing in self.backings {
            let made = match backing {
                Backing::Anonymous => self
                    .space
                    .map_anonymous(&code, &self.trampoline.rules)
                    .map(|start| (start, None)),
                Backing::Image => {
                    image::create(&mut self.space, &self.trampoline, &code, slots, directory)
                        .map(|(start, names)| (start, Some(names)))
                }
            };
            match made {
                Ok((start, names)) => {
                    // An image in place of anonymous memory loses nothing.
                    if let Some((Backing::Image, problem)) = failure {
                        problem.so("Using the map alone, so dwarf call graphs stop at the first Python frame.").note();
                    }
                    self.has_anonymous |= names.is_none();
                    self.images.extend(names.as_ref().map(|names| names.path().to_owned()));
                    return Ok(Chunk { start, next: start, end: start + code.len(), names });
                }
                Err(problem) => _ = failure.get_or_insert((backing, problem)),
            }
        }
        Err(failure.map_or_else(Problem::out_of_memory, |(_, problem)| problem))
    }
}

fn repeated(slot: &[u8], count: usize) -> Option<Vec<u8>> {
    let mut code = Vec::new();
    code.try_reserve_exact(slot.len() * count).ok()?;
    (0..count).for_each(|_| code.extend_from_slice(slot));
    Some(code)
}
