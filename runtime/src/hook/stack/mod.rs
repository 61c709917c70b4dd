//! Which stack a call runs on, and whether it can be named there.
//!
//! A trampoline adds 16 bytes to each Python call, and on 3.11 any hook makes each call use some 400
//! bytes of C stack that it would not have used at all. A program that fits its stack without us must
//! fit with us, so we name calls only within the first eighth of it. Deeper calls move to the thread's
//! [extra stack](extra). Where they cannot, they go unnamed; see [`super::unnamed`].

mod extra;
mod libraries;

use std::cell::{Cell, RefCell};
use std::ffi::c_void;
use std::ops::Range;

use self::extra::ExtraStack;
use super::per_thread::PerThread;
use super::unnamed::Cause;
use super::{GATE, chain};
use crate::arch::{self, Callee, Wrapper};
use crate::cpython::Python;
use crate::limits::{MainStack, main_stack};

const SHARE: usize = 8;
/// With no stack limit, the size that libc reports is only the gap to the next mapping.
const MOST_NAMED_BYTES: usize = 64 << 20;
/// An extra stack cannot promise more room than this to native code.
const MOST_ROOM: usize = 1 << 30;

/// The address of each thread's [`ThreadStacks`].
static THREAD_STACKS: PerThread = PerThread::new(Some(at_thread_exit));

/// What is to be done with a call.
pub enum Placement {
    /// It is named where it is, as is any call of this thread within these stack addresses.
    Named(Range<usize>),
    /// It goes through [`OnExtraStack`].
    OnExtraStack,
    Unnamed(Cause),
}

struct ThreadStacks {
    /// Empty if it is not known.
    own: Range<usize>,
    /// The part of `own` in which calls are named.
    named: Range<usize>,
    /// The main thread's stack grows up to a limit that the program may raise.
    is_main: bool,
    extra: RefCell<Option<ExtraStack>>,
    /// Set when mapping the extra stack has failed, so that it is not tried at every call.
    lacks_memory: Cell<bool>,
}

/// Decides on the call that the hook has just been given.
pub fn place_call() -> Placement {
    match ThreadStacks::of_this_thread() {
        Some(stacks) => stacks.place_call(pointer()),
        None => Placement::Unnamed(Cause::NoMemory),
    }
}

/// Moves to the extra stack, and there gives the frame to our hook again.
pub struct OnExtraStack;

impl Wrapper for OnExtraStack {
    fn before(py: Python) -> Callee {
        // `place_call` has just seen that the stack is mapped and not in use.
        let top = ThreadStacks::of_this_thread().and_then(|it| it.with_extra(ExtraStack::enter));
        match arch::entry(py.layout()).zip(top) {
            Some((hook, stack_top)) => Callee { evaluator: hook as usize, stack_top },
            None => Callee { evaluator: chain::next(py), stack_top: 0 },
        }
    }

    fn after(_: Python, _frame: usize) {
        ThreadStacks::of_this_thread().and_then(|it| it.with_extra(ExtraStack::leave));
    }
}

impl ThreadStacks {
    /// The result must not be used once the thread has begun to run its destructors.
    fn of_this_thread() -> Option<&'static Self> {
        if THREAD_STACKS.get() == 0 {
            let mut memory = Vec::new();
            memory.try_reserve_exact(1).ok()?;
            memory.push(Self::new());
            let stacks = memory.into_boxed_slice();
            THREAD_STACKS.set(stacks.as_ptr().expose_provenance()).then(|| Box::leak(stacks))?;
        }
        // SAFETY: only this function sets the word, and only `at_thread_exit` frees what it points to,
        // after the C library has cleared it.
        unsafe { (THREAD_STACKS.get() as *const Self).as_ref() }
    }

    fn new() -> Self {
        // SAFETY: neither call has preconditions.
        let is_main = unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() };
        let own = bounds().or(is_main.then(guess_main_bounds)).unwrap_or_default();
        // What the host used before it entered Python does not count against us.
        let start = Some(pointer()).filter(|here| own.contains(here)).unwrap_or(own.end);
        let named = start - ((start - own.start) / SHARE).min(MOST_NAMED_BYTES)..own.end;
        Self { own, named, is_main, extra: RefCell::new(None), lacks_memory: Cell::new(false) }
    }

    fn with_extra<T>(&self, action: impl FnOnce(&mut ExtraStack) -> T) -> Option<T> {
        self.extra.try_borrow_mut().ok()?.as_mut().map(action)
    }

    fn place_call(&self, pointer: usize) -> Placement {
        if self.named.contains(&pointer) {
            return Placement::Named(self.named.clone());
        }
        self.with_extra(|extra| extra.place_call(pointer)).flatten().unwrap_or_else(|| {
            let prepared = self.prepare_extra(pointer);
            prepared.map_or_else(Placement::Unnamed, |()| Placement::OnExtraStack)
        })
    }

    /// How many bytes of stack native code could count on without us.
    fn room(&self) -> usize {
        let limit = if self.is_main { main_stack().most_bytes.min(MOST_ROOM) } else { 0 };
        self.own.len().max(limit)
    }

    fn prepare_extra(&self, pointer: usize) -> Result<(), Cause> {
        let room = self.room();
        let own = self.own.end.saturating_sub(room)..self.own.end;
        // If the extra stack is in use and we are not on it, native code has switched stacks.
        if !own.contains(&pointer) || self.with_extra(|extra| extra.is_in_use()) == Some(true) {
            return Err(Cause::ForeignStack);
        } else if libraries::some_need_the_threads_own_stack() {
            return Err(Cause::Library);
        } else if room > MOST_ROOM {
            return Err(Cause::TooDeep);
        }
        let mut extra = self.extra.try_borrow_mut().map_err(|_| Cause::NoMemory)?;
        if extra.as_ref().is_none_or(|extra| extra.room() < room) && !self.lacks_memory.get() {
            *extra = None;
            *extra = ExtraStack::map(room, own.start);
            self.lacks_memory.set(extra.is_none());
        }
        if extra.is_some() { Ok(()) } else { Err(Cause::NoMemory) }
    }
}

/// About where this thread's stack pointer is.
#[inline(always)]
fn pointer() -> usize {
    let local = 0u8;
    std::ptr::from_ref(std::hint::black_box(&local)).addr()
}

fn bounds() -> Option<Range<usize>> {
    let (mut low, mut size) = (std::ptr::null_mut(), 0);
    // SAFETY: the attributes are read only once initialised, and are then destroyed.
    unsafe {
        let mut attributes = std::mem::zeroed();
        if libc::pthread_getattr_np(libc::pthread_self(), &mut attributes) != 0 {
            return None;
        }
        libc::pthread_attr_getstack(&attributes, &mut low, &mut size);
        libc::pthread_attr_destroy(&mut attributes);
    }
    Some(low.addr()..low.addr() + size)
}

/// libc cannot find the main thread's stack without `/proc` or a free descriptor.
fn guess_main_bounds() -> Range<usize> {
    let MainStack { top, most_bytes } = main_stack();
    top.saturating_sub(most_bytes)..top
}

unsafe extern "C" fn at_thread_exit(stacks: *mut c_void) {
    // Another thread's smaller stack may later lie where this one's was, and must not pass for it.
    GATE.close();
    // SAFETY: the C library passes the word that `of_this_thread` has stored, once. By now it has
    // returned to the thread's own stack, even if `pthread_exit` was called on the extra one.
    drop(unsafe { Box::from_raw(stacks.cast::<ThreadStacks>()) });
}
