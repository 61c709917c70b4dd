//! The interpreter's guards against overflowing the C stack. Without a hook, a call from Python to Python
//! uses none of that stack, and so does not count.

use std::ffi::c_int;
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering::Relaxed};

use loaded_elf::Memory;

use super::Python;
use super::layout::RecursionCheck;

/// The highest value that we have seen in a thread's counter. The value that it starts with depends on the
/// release and the build, and is at least this.
static FULL_COUNTER: AtomicI32 = AtomicI32::new(0);

/// In the thread state: the top of the stack, the address below which a call raises `RecursionError`, and the
/// address below which that ends the process.
type Limits = [usize; 3];
/// The distance between the last two, in a release build and in a debug build.
const MARGINS: [usize; 2] = [16 << 10, 32 << 10];
/// About twice the offset of the limits in any release.
const BYTES_TO_SEARCH: usize = 2048;

impl Python {
    fn recursion_counter(self) -> Option<*mut c_int> {
        let RecursionCheck::Counter { thread_remaining } = self.layout().recursion_check else {
            return None;
        };
        Some(self.thread_state().wrapping_byte_add(thread_remaining).cast())
    }

    /// The value of a thread's counter below which it should be refilled, and whether this thread's is.
    /// That leaves native code three quarters of its usual depth, or more.
    pub fn recursion_threshold(self) -> (c_int, bool) {
        let Some(counter) = self.recursion_counter() else { return (0, false) };
        // SAFETY: the layout gives this field of the thread state, which only this thread changes.
        let remaining = unsafe { counter.read() };
        if remaining > FULL_COUNTER.load(Relaxed) {
            FULL_COUNTER.fetch_max(remaining, Relaxed);
        }
        let threshold = FULL_COUNTER.load(Relaxed) / 4 * 3;
        (threshold, remaining < threshold)
    }

    /// Sets this thread's counter to its full value, and returns how much that has added. The caller must
    /// know that nearly a whole stack is free.
    pub fn refill_recursion_counter(self) -> c_int {
        let full = FULL_COUNTER.load(Relaxed);
        // SAFETY: as in `recursion_threshold`.
        self.recursion_counter().map_or(0, |counter| full - unsafe { counter.replace(full) })
    }

    pub fn reduce_recursion_counter(self, amount: c_int) {
        // SAFETY: as in `recursion_threshold`.
        self.recursion_counter().inspect(|&counter| unsafe { *counter -= amount });
    }

    pub fn checks_stack_pointer(self) -> bool {
        self.layout().recursion_check == RecursionCheck::StackLimits
    }

    /// Finds this thread's stack limits. `stack_pointer` must lie within them.
    ///
    /// Their offset changes between patch releases, so they are recognised by their values, once. `memory`
    /// is needed only then, because the search can pass the end of the thread state.
    pub fn find_stack_limits<M: Memory>(
        self,
        stack_pointer: usize,
        memory: impl FnOnce() -> Option<M>,
    ) -> Option<StackLimits> {
        static OFFSET: OnceLock<Option<usize>> = OnceLock::new();
        let thread = self.thread_state().addr();
        if OFFSET.get().is_none() {
            let memory = memory()?;
            let word = |offset: usize| {
                let mut bytes = [0; size_of::<usize>()];
                memory
                    .read((thread + offset) as u64, &mut bytes)
                    .map(|()| usize::from_ne_bytes(bytes))
            };
            let words: Vec<_> =
                (0..BYTES_TO_SEARCH).step_by(size_of::<usize>()).map_while(word).collect();
            let index = words.windows(3).position(|it| {
                matches!(*it, [top, soft, hard] if (soft..top).contains(&stack_pointer)
                    && MARGINS.contains(&soft.wrapping_sub(hard)))
            });
            _ = OFFSET.set(index.map(|index| index * size_of::<usize>()));
        }
        Some(StackLimits { address: thread + (*OFFSET.get()?)?, saved: None })
    }
}

/// The stack limits of a thread state. They stay valid until the call that they were found in has returned.
pub struct StackLimits {
    address: usize,
    saved: Option<Limits>,
}

impl StackLimits {
    /// Has the interpreter guard `stack` instead of the thread's own.
    ///
    /// # Safety
    /// The caller is still in the call in which these limits were found.
    pub unsafe fn move_to(&mut self, stack: &Range<usize>) {
        let limits = self.address as *mut Limits;
        // SAFETY: our caller promises that the thread state is alive. Only its own thread uses the limits.
        unsafe {
            let [_, soft, hard] = *self.saved.insert(limits.read());
            let margin = soft - hard;
            limits.write([stack.end, stack.start + 2 * margin, stack.start + margin]);
        }
    }

    /// # Safety
    /// As for [`Self::move_to`].
    pub unsafe fn restore(self) {
        // SAFETY: as in `move_to`.
        self.saved.inspect(|&saved| unsafe { (self.address as *mut Limits).write(saved) });
    }
}
