//! Searching the words of the C stack for generators and for running trampolines. [`awaiters`](super::awaiters)
//! says why. A word may be stale, so what it points to is only read through a [`CheckedReader`].

use std::ops::Range;

use cpython_layout::layout::OBJECT_TYPE;
use hashbrown::HashMap;
use protocol::call_tree::BY_STACK_FLAG;

use super::node_index::Node;
use super::running;
use crate::arch::{self, HEAP_ADDRESSES, Module};
use crate::cpython::{Awaiter, Python, WordReader};
use crate::sys::CheckedReader;
use crate::sys::stack::StackWords;

/// How far the search goes on without finding a generator. The largest step is a throw that passes
/// through a wrapper object, by a method call.
const MAX_WORDS_BETWEEN_AWAITERS: usize = 256;
/// Addresses this close to a known generator are nearly always readable.
const NEAR_BYTES: usize = 1 << 28;

impl WordReader for CheckedReader {
    fn words(&self, addresses: impl ExactSizeIterator<Item = usize>) -> Option<Vec<usize>> {
        CheckedReader::words(self, addresses)
    }
}

/// Something that looks like an awaiter.
pub struct Candidate {
    pub awaiter: Awaiter,
    /// The outermost word of the stack that was seen to point to it.
    pub slot_address: usize,
}

/// A search of the part of the stack that a throw can have used. It takes the stack in pieces of growing size,
/// because each piece costs about a dozen system calls, however many words it has.
pub struct Search<'a> {
    py: Python<'a>,
    stack: StackWords<'a>,
    /// The generator that is about to run.
    generator: Option<usize>,
    memory: CheckedReader,
    /// Each word that may point to an object, with the highest index at which it has been seen.
    seen: HashMap<usize, usize>,
}

impl<'a> Search<'a> {
    pub fn new(py: Python<'a>, stack: StackWords<'a>, generator: Option<usize>) -> Option<Self> {
        Some(Self { py, stack, generator, memory: CheckedReader::new()?, seen: HashMap::new() })
    }

    /// Returns the candidates, innermost first.
    pub fn run(mut self) -> Option<Vec<Candidate>> {
        let mut found: Vec<Awaiter> = Vec::new();
        let mut piece = 0..MAX_WORDS_BETWEEN_AWAITERS;
        loop {
            let (objects, is_last_piece) = self.new_objects_in(piece.clone())?;
            let generators = self.generators_among(objects)?;
            let awaiters = Awaiter::read_all(self.py, &generators, &self.memory)?;
            found.try_reserve(awaiters.len()).ok()?;
            found.extend(awaiters);

            let last_index = found.last().map_or(0, |awaiter| self.index_of(awaiter));
            if is_last_piece || last_index + MAX_WORDS_BETWEEN_AWAITERS <= piece.end {
                break;
            }
            piece = piece.end..piece.end * 4;
        }

        let mut candidates = Vec::new();
        candidates.try_reserve_exact(found.len()).ok()?;
        for awaiter in found {
            let offset = self.index_of(&awaiter) * size_of::<usize>();
            candidates
                .push(Candidate { awaiter, slot_address: self.stack.addresses().start + offset });
        }
        Some(candidates)
    }

    fn index_of(&self, awaiter: &Awaiter) -> usize {
        self.seen.get(&awaiter.generator).copied().unwrap_or(0)
    }

    /// The words at these indexes that may point to objects and have not been seen before. Also says whether the
    /// stack or the throw's part of it has ended there.
    fn new_objects_in(&mut self, piece: Range<usize>) -> Option<(Vec<usize>, bool)> {
        // No generator is among the interpreter's static data.
        let interpreter = self.py.loaded_object().map(Module::span).unwrap_or_default();
        let mut objects = Vec::new();
        let mut latest = [0; 3];

        for (index, word) in self.stack.iter().enumerate().take(piece.end) {
            latest = [latest[1], latest[2], word];
            if index < piece.start {
                continue;
            }
            if frame_of_trampoline(self.py, latest).is_some() {
                return Some((objects, true));
            }
            if !may_be_object(word, self.stack)
                || interpreter.contains(&(word as u64))
                || Some(word) == self.generator
            {
                continue;
            }

            self.seen.try_reserve(1).ok()?;
            if self.seen.insert(word, index).is_none() {
                objects.try_reserve(1).ok()?;
                objects.push(word);
            }
        }
        let is_whole_stack = piece.end * size_of::<usize>() >= self.stack.addresses().len();
        Some((objects, is_whole_stack))
    }

    fn generators_among(&self, mut objects: Vec<usize>) -> Option<Vec<usize>> {
        let type_field = self.py.object_field(OBJECT_TYPE);
        let is_near =
            |word: usize| self.generator.is_none_or(|known| known.abs_diff(word) < NEAR_BYTES);

        // One unreadable address makes the reader split its request again and again. So the few addresses that are
        // likely to be unreadable have a request of their own.
        let mut far = Vec::new();
        far.try_reserve_exact(objects.len()).ok()?;
        far.extend(objects.iter().copied().filter(|&object| !is_near(object)));
        let mut far_types =
            self.memory.words(far.iter().map(|object| object + type_field))?.into_iter();
        objects.retain(|&object| {
            is_near(object) || far_types.next().is_some_and(|kind| self.py.is_generator_type(kind))
        });

        let mut types =
            self.memory.words(objects.iter().map(|object| object + type_field))?.into_iter();
        objects.retain(|_| types.next().is_some_and(|kind| self.py.is_generator_type(kind)));
        Some(objects)
    }
}

fn may_be_object(word: usize, stack: StackWords) -> bool {
    // A stale pointer whose low half has been overwritten with zero is common, and costs a page fault.
    word as u32 != 0
        && word.is_multiple_of(size_of::<usize>())
        && HEAP_ADDRESSES.contains(&word)
        && !stack.addresses().contains(&word)
}

/// Searches up to `limit` words for a running trampoline. Returns how many it has passed, and the address of its frame.
pub fn innermost_trampoline(py: Python, stack: StackWords, limit: usize) -> Option<(usize, usize)> {
    let mut latest = [0; 3];
    stack.iter().take(limit).enumerate().find_map(|(index, word)| {
        latest = [latest[1], latest[2], word];
        Some((index, frame_of_trampoline(py, latest)?))
    })
}

/// The address of the running frame whose trampoline has left these three `words` on the stack.
fn frame_of_trampoline(py: Python, words: [usize; 3]) -> Option<usize> {
    let (callers, entry) = arch::saved_by_deep_trampoline(words)?;
    running::frame_in_entry(py, entry, Node(callers & !BY_STACK_FLAG))
}
