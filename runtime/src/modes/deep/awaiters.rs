//! Finding the callers of a frame that runs during a generator's `throw()` or `close()`.
//!
//! `send()` resumes each generator of a chain in turn, so each is the caller of the next. A throw goes
//! straight to the innermost one, by recursion in C, and the interpreter's chain of frames then lacks
//! some or all of the awaiters. On 3.9 and 3.10 it also lacks the frame that threw, and its callers.
//!
//! Nothing points from a generator to its awaiter, but each level of that recursion keeps its generator
//! on the C stack. So we examine the words there. A word counts only if it points to a running generator
//! that awaits one that is already known. A stale word cannot meet that condition.

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hash, Hasher};

use cpython_layout::layout::OBJECT_TYPE;

use super::node_index::Node;
use super::running;
use crate::arch::fast_path::Tag;
use crate::arch::{self, HEAP_ADDRESSES};
use crate::cpython::{Awaiter, Frame, Python};
use crate::modes::Call;
use crate::sys::CheckedReader;
use crate::sys::stack::StackWords;

/// How far the search goes on without finding a generator. The largest step is a throw that passes
/// through a wrapper object, by a method call.
const MAX_WORDS_BETWEEN_AWAITERS: usize = 256;
/// How many words of the stack are tried with one system call.
const BATCH_SIZE: usize = 16;
const CACHE_ENTRIES: usize = 32;
/// A throw that uses more stack than this is not cached.
const MAX_WORDS_TO_THROWER: usize = 512;

/// The frames that a throw has passed through, and the frame that started it.
pub struct Throw {
    /// Innermost first.
    pub awaiters: Vec<Frame>,
    pub thrower: Thrower,
}

pub enum Thrower {
    /// `None` if the throw came from C code with no Python frame above it.
    Known(Option<Frame>),
    Unknown,
}

/// Throws that were found to pass through no awaiter, such as those of `contextlib.contextmanager`. The search takes
/// system calls, so it is not repeated for them.
#[derive(Default)]
pub struct DirectThrows([Option<ThrowSite>; CACHE_ENTRIES]);

#[derive(Clone, Copy, PartialEq, Eq)]
struct ThrowSite {
    /// The identities of the thrower's code and of the generator's, and the thrower's position.
    codes: [u64; 2],
    position: u32,
    /// A hash of the interpreter's return addresses below the thrower's trampoline, and of their places. An awaiter would
    /// add to them. One that is left from an earlier call can only cause a needless search.
    native_calls: u64,
}

impl ThrowSite {
    fn of(py: Python, tag: Tag, call: Call) -> Option<Self> {
        let thrower = call.frame.caller_before_start()?;
        let (depth, _) = innermost_trampoline(py, call.stack, MAX_WORDS_TO_THROWER)
            .filter(|it| it.1 == thrower.address())?;
        let codes = [running::identity(thrower.code()?, tag)?, running::identity(call.code, tag)?];
        let code = py
            .loaded_object()?
            .segments(libc::PT_LOAD, libc::PF_X)
            .find(|it| it.contains(&(py.default_evaluator() as usize as u64)))?;
        let mut hasher = DefaultHasher::new();
        depth.hash(&mut hasher);
        call.stack
            .iter()
            .take(depth)
            .enumerate()
            .filter(|it| code.contains(&(it.1 as u64)))
            .for_each(|it| it.hash(&mut hasher));
        Some(Self { codes, position: thrower.position(), native_calls: hasher.finish() })
    }

    fn index(self) -> usize {
        (self.native_calls ^ self.codes[0] >> 32 ^ self.codes[1] >> 32) as usize % CACHE_ENTRIES
    }
}

/// Looks for a throw that has led to `call`. `None` if there is none that has passed through an awaiter.
pub fn find(py: Python, tag: Tag, call: Call, direct: &mut DirectThrows) -> Option<Throw> {
    let Call { frame, is_throw, stack, .. } = call;
    let caller = frame.caller_before_start();
    // A frame also looks suspended while it calls a trace function, but is then in the table of running frames.
    let linked_awaiter =
        caller.filter(|&caller| caller.is_suspended() && running::callers_of(caller).is_none());
    // An awaiter is resumed with no exception if what it waited for has caught that and returned.
    let follows_throw = caller.is_some_and(|caller| running::take_has_thrown(caller, tag));
    let generator = frame.awaitable_generator();
    if linked_awaiter.is_none() && !((is_throw || follows_throw) && generator.is_some()) {
        return None;
    }
    let site = (is_throw && !follows_throw && linked_awaiter.is_none())
        .then(|| ThrowSite::of(py, tag, call))
        .flatten();
    let remembered = site.and_then(|it| direct.0.get_mut(it.index()));
    if remembered.as_ref().is_some_and(|it| **it == site) {
        return None;
    }
    let unknown = || Throw { awaiters: Vec::new(), thrower: Thrower::Unknown };
    let Some(candidates) = awaiters_on(py, stack, generator) else { return Some(unknown()) };
    let Some(awaiters) = chain_of_awaiters(py, generator, linked_awaiter, candidates) else {
        return Some(unknown());
    };
    if awaiters.is_empty() {
        remembered.into_iter().for_each(|it| *it = site);
        return None;
    }
    let is_awaiter = |frame: Frame| awaiters.iter().any(|it| it.address() == frame.address());
    let mut next = caller;
    while let Some(awaiter) = next.filter(|&frame| is_awaiter(frame)) {
        if awaiter.hides_its_callers() {
            return Some(Throw { thrower: hidden_thrower(py, stack), awaiters });
        }
        next = awaiter.caller();
    }
    Some(Throw { thrower: Thrower::Known(next), awaiters })
}

/// Everything that looks like an awaiter in the part of the stack that a throw can have used, apart from
/// the `generator` that is about to run.
fn awaiters_on(py: Python, stack: StackWords, generator: Option<usize>) -> Option<Vec<Awaiter>> {
    let memory = CheckedReader::new()?;
    let (mut found, mut tried) = (Vec::new(), hashbrown::HashSet::new());
    let (mut words, mut latest) = (stack.iter().enumerate(), [0; 3]);
    let mut last_index = MAX_WORDS_BETWEEN_AWAITERS;
    // A batch is padded with a readable address, so that the padding cannot make the read fail.
    let filler = stack.addresses().start;
    // One unreadable address forces a batch to be split, so addresses that are far from the known
    // generator are checked one by one.
    let is_near_heap = |word: usize| generator.is_none_or(|known| known.abs_diff(word) < 1 << 28);
    let is_readable = |word| is_near_heap(word) || memory.word(word).is_some();
    loop {
        tried.try_reserve(BATCH_SIZE).ok()?;
        found.try_reserve(BATCH_SIZE).ok()?;
        let (mut batch, mut count, mut index) = ([filler; BATCH_SIZE], 0, 0);
        let mut is_at_end = true;
        for (next_index, word) in words.by_ref() {
            (index, latest) = (next_index, [latest[1], latest[2], word]);
            if frame_of_trampoline(py, latest).is_some() {
                break;
            }
            if may_be_object(word, stack)
                && Some(word) != generator
                && tried.insert(word)
                && is_readable(word)
            {
                *batch.get_mut(count)? = word;
                count += 1;
            }
            if count == BATCH_SIZE || index >= last_index {
                is_at_end = false;
                break;
            }
        }
        let types =
            memory.words(batch.map(|address| address.wrapping_add(py.object_field(OBJECT_TYPE))));
        let generators =
            batch.into_iter().zip(types).take(count).filter(|it| py.is_generator_type(it.1));
        for awaiter in generators.filter_map(|(address, _)| Awaiter::read(py, address, &memory)) {
            found.push(awaiter);
            last_index = index + MAX_WORDS_BETWEEN_AWAITERS;
        }
        if is_at_end || index >= last_index {
            return Some(found);
        }
    }
}

fn may_be_object(word: usize, stack: StackWords) -> bool {
    // A stale pointer whose low half has been overwritten with zero is common, and costs a page fault.
    word as u32 != 0
        && word.is_multiple_of(size_of::<usize>())
        && HEAP_ADDRESSES.contains(&word)
        && !stack.addresses().contains(&word)
}

/// The chain of those `candidates` that wait for `generator`, or else for `linked_awaiter`.
fn chain_of_awaiters(
    py: Python,
    mut generator: Option<usize>,
    linked_awaiter: Option<Frame>,
    mut candidates: Vec<Awaiter>,
) -> Option<Vec<Frame>> {
    let mut chain = Vec::new();
    chain.try_reserve(candidates.len() + 1).ok()?;
    let is_awaited = generator.is_some_and(|it| candidates.iter().any(|other| other.waits_for(it)));
    if let Some(awaiter) = linked_awaiter.filter(|_| !is_awaited) {
        // The throw has reached an object that is no generator, and that has called Python code.
        chain.push(awaiter);
        generator = awaiter.awaitable_generator();
    }
    while let Some(awaited) = generator
        && let Some(index) = candidates.iter().position(|it| it.waits_for(awaited))
    {
        let awaiter = candidates.remove(index);
        // SAFETY: the loop has checked that it awaits the frame that the hook was given, or one of the
        // awaiters of that frame.
        chain.push(unsafe { awaiter.frame(py) });
        generator = Some(awaiter.generator);
    }
    Some(chain)
}

/// The innermost trampoline on the stack is the thrower's, unless the thrower started while names were
/// disabled. To confirm it, we look for the frame's address, which the throw saves on the stack.
fn hidden_thrower(py: Python, stack: StackWords) -> Thrower {
    match innermost_trampoline(py, stack, usize::MAX) {
        Some((index, frame)) if stack.iter().take(index).any(|word| word == frame) => {
            // SAFETY: the frame is running, because a trampoline clears its frame's entry. It cannot end
            // before the slow path does, which holds the GIL and runs no Python code.
            Thrower::Known(Some(unsafe { Frame::borrow(py, frame as *const c_void) }))
        }
        _ => Thrower::Unknown,
    }
}

/// Searches up to `limit` words for a running trampoline. Returns how many it has passed, and the address of its frame.
fn innermost_trampoline(py: Python, stack: StackWords, limit: usize) -> Option<(usize, usize)> {
    let mut latest = [0; 3];
    stack.iter().take(limit).enumerate().find_map(|(index, word)| {
        latest = [latest[1], latest[2], word];
        Some((index, frame_of_trampoline(py, latest)?))
    })
}

/// The address of the running frame whose trampoline has left these three `words` on the stack.
fn frame_of_trampoline(py: Python, words: [usize; 3]) -> Option<usize> {
    let (callers, entry) = arch::saved_by_deep_trampoline(words)?;
    running::frame_in_entry(py, entry, Node(callers))
}
