//! Finding the callers of a frame that runs during a generator's `throw()` or `close()`.
//!
//! `send()` resumes each generator of a chain in turn, so each is the caller of the next. A throw goes
//! straight to the innermost one, by recursion in C, and the interpreter's chain of frames then lacks
//! some or all of the awaiters. On 3.9 and 3.10 it also lacks the frame that threw, and its callers.
//!
//! Most throws start with a call of a method, and a [`StartedThrow`] then leads to the awaiters. The others start
//! when a generator is freed, or pass through an object that we do not know. Nothing points from a generator to its
//! awaiter, but each level of the recursion keeps its generator on the C stack. So we search the words there. A word
//! counts only if it points to a running generator that awaits one that is already known. A stale word cannot meet
//! that condition.
//!
//! As the recursion returns, it resumes the awaiters one by one. They are found only for the innermost frame, which
//! leaves the others [`pending`]. So the cost of a throw is linear in its depth.

use std::ffi::c_void;
use std::hash::{DefaultHasher, Hash, Hasher};

use hashbrown::HashMap;

use super::node_index::Node;
use super::pending::{self, Slot};
use super::running;
use super::stack_search::{Candidate, Search, innermost_trampoline};
use super::started_throw::StartedThrow;
use crate::arch::fast_path::Tag;
use crate::cpython::{Frame, Python};
use crate::modes::Call;
use crate::sys::stack::StackWords;

const CACHE_ENTRIES: usize = 32;
/// A throw that uses more stack than this is not cached.
const MAX_WORDS_TO_THROWER: usize = 512;

/// How a call has come about.
pub enum Resumption<'py> {
    /// No throw is passing through an awaiter, so the interpreter's chain of frames has all the callers.
    Direct,
    FirstInThrow(Throw<'py>),
    /// An awaiter is resumed, whose callers the search for an earlier frame of this throw has found.
    LaterInThrow(Node),
}

/// The frames that a throw has passed through, and the frame that started it.
pub struct Throw<'py> {
    /// Innermost first.
    pub awaiters: Vec<Frame<'py>>,
    pub thrower: Thrower<'py>,
    pub slot: Option<Slot>,
}

pub enum Thrower<'py> {
    /// `None` if the throw came from C code with no Python frame above it.
    Known(Option<Frame<'py>>),
    Unknown,
}

/// Throws that were found to pass through no awaiter, as when a coroutine is freed. The search takes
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
        let (depth, frame) = innermost_trampoline(py, call.stack, MAX_WORDS_TO_THROWER)?;
        if frame != thrower.address() {
            return None;
        }
        let codes = [running::identity(thrower.code()?, tag)?, running::identity(call.code, tag)?];
        let code = py
            .loaded_object()?
            .segments(libc::PT_LOAD, libc::PF_X)
            .find(|segment| segment.contains(&(py.default_evaluator() as usize as u64)))?;
        let mut hasher = DefaultHasher::new();
        depth.hash(&mut hasher);
        for (index, word) in call.stack.iter().take(depth).enumerate() {
            if code.contains(&(word as u64)) {
                (index, word).hash(&mut hasher);
            }
        }
        Some(Self { codes, position: thrower.position(), native_calls: hasher.finish() })
    }

    fn index(self) -> usize {
        (self.native_calls ^ self.codes[0] >> 32 ^ self.codes[1] >> 32) as usize % CACHE_ENTRIES
    }
}

/// Looks for a throw that has led to `call`.
pub fn find<'py>(
    py: Python<'py>,
    tag: Tag,
    call: Call<'py>,
    direct: &mut DirectThrows,
) -> Resumption<'py> {
    let Some(signs) = SignsOfThrow::of(py, tag, call) else { return Resumption::Direct };
    let started = StartedThrow::take();
    if !signs.may_have_awaiter() {
        return Resumption::Direct;
    }

    let without_search = match started {
        Some(started) => signs.follow_from_start(started),
        None => signs.continue_earlier_throw(),
    };
    without_search.unwrap_or_else(|| signs.search_unless_known_direct(tag, direct))
}

/// What suggests that a throw has led to a call.
struct SignsOfThrow<'a> {
    py: Python<'a>,
    call: Call<'a>,
    caller: Option<Frame<'a>>,
    /// The caller, if it is a generator that a throw is passing through.
    linked_awaiter: Option<Frame<'a>>,
    /// Whether the caller has thrown through an awaiter, and has made no call since. An awaiter is resumed with no
    /// exception if what it waited for has caught that and returned.
    follows_throw: bool,
    /// The generator that is about to run, if another may be waiting for it.
    generator: Option<usize>,
}

impl<'a> SignsOfThrow<'a> {
    /// `None` for an ordinary call.
    fn of(py: Python<'a>, tag: Tag, call: Call<'a>) -> Option<Self> {
        let caller = call.frame.caller_before_start();
        // A frame also looks suspended while it calls a trace function, but is then in the table of running frames.
        let linked_awaiter =
            caller.filter(|&caller| caller.is_suspended() && running::callers_of(caller).is_none());
        let follows_throw = caller.is_some_and(|caller| running::take_has_thrown(caller, tag));
        if linked_awaiter.is_none() && !call.is_throw && !follows_throw {
            return None;
        }

        let generator = call.frame.awaitable_generator();
        Some(Self { py, call, caller, linked_awaiter, follows_throw, generator })
    }

    fn may_have_awaiter(&self) -> bool {
        self.linked_awaiter.is_some() || self.generator.is_some()
    }

    /// `None` if the awaiters cannot be followed from the generator at which the throw has started.
    fn follow_from_start(&self, started: StartedThrow) -> Option<Resumption<'a>> {
        let awaiters = started.awaiters_of(self.py, self.generator?, self.call.stack)?;
        if !awaiters.is_empty() {
            Some(self.first_in_throw(Chain { awaiters, slot: Some(started.slot) }))
        } else if self.linked_awaiter.is_none() {
            Some(Resumption::Direct)
        } else {
            None
        }
    }

    /// `None` unless the call resumes an awaiter that was found for an earlier frame of its throw.
    fn continue_earlier_throw(&self) -> Option<Resumption<'a>> {
        let pending = pending::take(self.call.frame, self.call.stack)?;
        let is_outermost = self.generator == Some(pending.slot.generator);
        if is_outermost && self.linked_awaiter.is_none() {
            return Some(Resumption::Direct);
        }

        if self.follows_throw
            && let Some(thrower) = self.caller
        {
            running::set_has_thrown(thrower);
        }
        Some(Resumption::LaterInThrow(pending.callers))
    }

    fn search_unless_known_direct(&self, tag: Tag, direct: &mut DirectThrows) -> Resumption<'a> {
        let may_be_direct =
            self.call.is_throw && !self.follows_throw && self.linked_awaiter.is_none();
        let site = if may_be_direct { ThrowSite::of(self.py, tag, self.call) } else { None };
        let remembered = site.and_then(|site| direct.0.get_mut(site.index()));
        if remembered.as_deref() == Some(&site) {
            return Resumption::Direct;
        }

        let Some(chain) = self.search() else {
            let throw = Throw { awaiters: Vec::new(), thrower: Thrower::Unknown, slot: None };
            return Resumption::FirstInThrow(throw);
        };
        if !chain.awaiters.is_empty() {
            return self.first_in_throw(chain);
        }

        if let Some(remembered) = remembered {
            *remembered = site;
        }
        Resumption::Direct
    }

    /// `None` if there is no memory for it, or if memory cannot be read safely.
    fn search(&self) -> Option<Chain<'a>> {
        let candidates = Search::new(self.py, self.call.stack, self.generator)?.run()?;
        chain_of_awaiters(self.py, self.generator, self.linked_awaiter, &candidates)
    }

    fn first_in_throw(&self, Chain { awaiters, slot }: Chain<'a>) -> Resumption<'a> {
        let thrower = thrower_of(self.py, self.caller, &awaiters, self.call.stack);
        Resumption::FirstInThrow(Throw { awaiters, thrower, slot })
    }
}

/// The first frame from `caller` up that is none of `awaiters`. The interpreter links some of those, in order.
fn thrower_of<'py>(
    py: Python<'py>,
    caller: Option<Frame<'py>>,
    awaiters: &[Frame<'py>],
    stack: StackWords,
) -> Thrower<'py> {
    let mut next = caller;
    for awaiter in awaiters {
        if next.is_some_and(|frame| frame.address() == awaiter.address()) {
            if awaiter.hides_its_callers() {
                return hidden_thrower(py, stack);
            }
            next = awaiter.caller();
        }
    }
    Thrower::Known(next)
}

/// The fields are those of a [`Throw`].
struct Chain<'py> {
    awaiters: Vec<Frame<'py>>,
    slot: Option<Slot>,
}

/// The chain of those `candidates` that wait for `generator`, or else for `linked_awaiter`.
fn chain_of_awaiters<'py>(
    py: Python<'py>,
    mut generator: Option<usize>,
    linked_awaiter: Option<Frame<'py>>,
    candidates: &[Candidate],
) -> Option<Chain<'py>> {
    // If several wait for one object, the innermost counts.
    let mut by_awaited = HashMap::new();
    by_awaited.try_reserve(2 * candidates.len()).ok()?;
    for candidate in candidates.iter().rev() {
        for awaited in candidate.awaiter.awaited() {
            by_awaited.insert(awaited, candidate);
        }
    }

    let mut chain = Chain { awaiters: Vec::new(), slot: None };
    chain.awaiters.try_reserve(candidates.len() + 1).ok()?;
    let is_awaited = generator.is_some_and(|generator| by_awaited.contains_key(&generator));
    if !is_awaited && let Some(awaiter) = linked_awaiter {
        // The throw has reached an object that is no generator, and that has called Python code.
        chain.awaiters.push(awaiter);
        generator = awaiter.awaitable_generator();
    }

    while let Some(awaited) = generator
        && chain.awaiters.len() <= candidates.len()
        && let Some(Candidate { awaiter, slot_address }) = by_awaited.remove(&awaited)
    {
        // SAFETY: the loop has checked that it awaits the frame that the hook was given, or one of the
        // awaiters of that frame.
        chain.awaiters.push(unsafe { awaiter.frame(py) });
        chain.slot = Some(Slot { address: *slot_address, generator: awaiter.generator });
        generator = Some(awaiter.generator);
    }
    Some(chain)
}

/// The innermost trampoline on the stack is the thrower's, unless the thrower started while names were
/// disabled. To confirm it, we look for the frame's address, which the throw saves on the stack.
fn hidden_thrower<'py>(py: Python<'py>, stack: StackWords) -> Thrower<'py> {
    match innermost_trampoline(py, stack, usize::MAX) {
        Some((index, frame)) if stack.iter().take(index).any(|word| word == frame) => {
            // SAFETY: the frame is running, because a trampoline clears its frame's entry. It cannot end
            // before the slow path does, which holds the GIL and runs no Python code.
            Thrower::Known(Some(unsafe { Frame::borrow(py, frame as *const c_void) }))
        }
        _ => Thrower::Unknown,
    }
}
