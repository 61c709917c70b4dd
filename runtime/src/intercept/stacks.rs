//! Which stack a call runs on, and whether it can be named there.
//!
//! A trampoline adds 16 bytes of stack to each Python call. In versions that inline calls, any hook also
//! makes each call use some 400 bytes that it would not have used at all. A program that fits its stack
//! without us must fit with us, so we name calls only within the first eighth of the stack. Deeper calls
//! move to the thread's [`ExtraStack`]. Where they cannot, they run without names.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use protocol::names::Marker;

use super::sensitive_libraries;
use crate::arch::fast_path::FAST_PATH;
use crate::cpython::Python;
use crate::problem::{Kind, Problem, Topic};
use crate::sys::stack::{Stack, StackWords, is_main_thread, main_stack_limit};
use crate::sys::{ExtraStack, PerThread};

/// A stack's size is divided by this to give the part in which calls are named.
const STACK_FRACTION_FOR_NAMES: usize = 8;
/// With no stack limit, the size that the C library reports is only the gap to the next mapping.
const MAX_NAMED_BYTES: usize = 64 << 20;
/// The most free space that an extra stack reserves for native code.
const MAX_HEADROOM: usize = 1 << 30;
/// The main thread's stack can shrink at any time. So we check its size again whenever the stack pointer
/// has moved this far.
const RECHECK_BYTES: usize = 64 << 10;

static THREAD_STACKS: PerThread<ThreadStacks> = PerThread::new();

pub enum Placement<'a> {
    /// The call is named where it is. So is any call of this thread with a stack pointer in the range.
    Named {
        fast_path_range: Range<usize>,
        stack: StackWords<'a>,
    },
    OnExtraStack,
    /// The marker gives the cause.
    Unnamed(Marker),
}

struct ThreadStacks {
    own: Stack,
    is_main: bool,
    /// The stack pointer at the thread's first call. What the program used before is not counted.
    first_stack_pointer: usize,
    /// A part of `own` in which calls are known to fit.
    checked: RefCell<Range<usize>>,
    extra: RefCell<Option<ExtraStack>>,
    /// Set when mapping the extra stack has failed, so that it is not tried at every call.
    lacks_memory: Cell<bool>,
}

/// Chooses the stack for a call. The address of `stack_anchor` approximates the stack pointer.
pub fn place_call(py: Python, stack_anchor: &usize) -> Placement<'_> {
    let placement = with_stacks(|stacks| stacks.place_call(py, stack_anchor));
    let placement = placement.unwrap_or(Placement::Unnamed(Marker::NoMemoryForStack));
    if let Placement::Unnamed(marker) = placement {
        record_once(marker);
    }
    placement
}

/// Returns the stack pointer to start with. Call this only after [`Placement::OnExtraStack`].
pub fn enter_extra_stack(py: Python) -> Option<usize> {
    with_stacks(|stacks| {
        stacks.with_extra(|extra| {
            py.guard_stack(extra.as_stack().addresses());
            extra.enter()
        })
    })?
}

/// # Safety
/// As for [`ExtraStack::leave`].
pub unsafe fn leave_extra_stack(py: Python) {
    py.guard_own_stack();
    // SAFETY: our caller makes the same promise.
    if with_stacks(|stacks| stacks.with_extra(|extra| unsafe { extra.leave() })) == Some(Some(true))
    {
        // The next call below the resident part must take the slow path, so that it is noticed.
        FAST_PATH.disable_this_thread();
    }
}

fn with_stacks<T>(work: impl FnOnce(&ThreadStacks) -> T) -> Option<T> {
    THREAD_STACKS.with(ThreadStacks::new, work)
}

impl ThreadStacks {
    fn new() -> Self {
        let own = Stack::of_this_thread();
        let pointer = std::ptr::from_ref(std::hint::black_box(&own)).addr();
        let first_stack_pointer =
            if own.addresses().contains(&pointer) { pointer } else { own.addresses().end };
        let (checked, extra, lacks_memory) = Default::default();
        Self { own, is_main: is_main_thread(), first_stack_pointer, checked, extra, lacks_memory }
    }

    fn with_extra<T>(&self, work: impl FnOnce(&mut ExtraStack) -> T) -> Option<T> {
        self.extra.try_borrow_mut().ok()?.as_mut().map(work)
    }

    fn place_call<'a>(&self, py: Python, stack_anchor: &'a usize) -> Placement<'a> {
        let pointer = std::ptr::from_ref(stack_anchor).addr();
        let named = |fast_path_range, stack: &Stack| Placement::Named {
            fast_path_range,
            stack: stack.words_from(stack_anchor),
        };
        match self.with_extra(|it| Some((it.range_for_names(pointer)?, it.as_stack()))).flatten() {
            Some((range, extra)) if range.contains(&pointer) => named(range, &extra),
            Some(_) => Placement::Unnamed(Marker::PastExtraStack),
            None => match self.range_in_own_stack(py, pointer) {
                Some(range) => named(range, &self.own),
                None => self
                    .prepare_extra(py, pointer)
                    .map_or_else(Placement::Unnamed, |()| Placement::OnExtraStack),
            },
        }
    }

    /// The addresses around `pointer` at which calls can be named. `None` if it is not one of them.
    fn range_in_own_stack(&self, py: Python, pointer: usize) -> Option<Range<usize>> {
        let (mut checked, own) = (self.checked.try_borrow_mut().ok()?, self.own.addresses());
        if checked.contains(&pointer) {
            return Some(checked.clone());
        }
        let limit = self.is_main.then(main_stack_limit).filter(|&limit| limit != 0);
        let bottom = own.end - own.len().min(limit.unwrap_or(usize::MAX));
        let named_bytes = (self.first_stack_pointer.saturating_sub(bottom)
            / STACK_FRACTION_FOR_NAMES)
            .min(MAX_NAMED_BYTES);
        let mut range = Some(self.first_stack_pointer - named_bytes..own.end)
            .filter(|it| it.contains(&pointer))?;
        let shallow_start = self.first_stack_pointer.saturating_sub(RECHECK_BYTES);
        if self.is_main && pointer >= shallow_start {
            range.start = range.start.max(shallow_start);
        } else if self.is_main {
            // Other versions use nearly as much stack without us, so they must fit a smaller one anyway.
            if py.layout().inlining.is_some()
                && sensitive_libraries::some_library_may_shrink_the_main_stack()
            {
                return None;
            }
            range = range.start.max(pointer - RECHECK_BYTES)..pointer + RECHECK_BYTES;
        }
        *checked = range.clone();
        Some(range)
    }

    fn prepare_extra(&self, py: Python, pointer: usize) -> Result<(), Marker> {
        // The main thread's stack can grow to its limit, which the program may have raised.
        let limit = if self.is_main { main_stack_limit().min(MAX_HEADROOM) } else { 0 };
        let (headroom, top) = (self.own.addresses().len().max(limit), self.own.addresses().end);
        let own = top.saturating_sub(headroom)..top;
        // If the extra stack is in use and we are not on it, native code has switched stacks.
        if !own.contains(&pointer) || self.with_extra(|extra| extra.is_in_use()) == Some(true) {
            return Err(Marker::ForeignStack);
        } else if !py.can_guard_another_stack()
            || sensitive_libraries::some_library_needs_the_threads_own_stack(py)
        {
            return Err(Marker::NoExtraStack);
        } else if headroom > MAX_HEADROOM {
            return Err(Marker::PastExtraStack);
        }
        let mut extra = self.extra.try_borrow_mut().map_err(|_| Marker::NoMemoryForStack)?;
        if extra.as_ref().is_none_or(|extra| extra.headroom() < headroom)
            && !self.lacks_memory.get()
        {
            // The fast path may be enabled for the old stack's addresses, which can now be reused.
            FAST_PATH.disable_this_thread();
            *extra = None;
            *extra = ExtraStack::map(headroom, own.start);
            self.lacks_memory.set(extra.is_none());
        }
        extra.as_ref().map(|_| ()).ok_or(Marker::NoMemoryForStack)
    }
}

impl Drop for ThreadStacks {
    /// Another thread's smaller stack may later have these addresses, and must not be taken for this one.
    /// The extra stack can be unmapped here: the C library has returned to the thread's own stack by now,
    /// even if `pthread_exit` was called on the extra one.
    fn drop(&mut self) {
        FAST_PATH.disable_this_thread();
    }
}

fn record_once(marker: Marker) {
    static RECORDED: AtomicU32 = AtomicU32::new(0);
    let text = match marker {
        _ if RECORDED.fetch_or(1 << marker as u32, Relaxed) & 1 << marker as u32 != 0 => return,
        Marker::NoMemoryForStack => {
            "some deeply nested calls were not named, because there was no memory for an extra stack; \
             raise the process's memory limit"
        }
        Marker::ForeignStack => "some calls were not named, because native code switched stacks",
        _ => "some calls were too deep to be named; raise threading.stack_size() or ulimit -s",
    };
    Problem::new(Kind::System, text).with_topic(Topic::StatusOnly).record();
}
