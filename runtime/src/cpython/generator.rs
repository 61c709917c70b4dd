//! Generators, coroutines and asynchronous generators, which share one layout, and which of them
//! waits for which.

use std::ffi::{c_int, c_void};

use super::layout::{
    FRAME_EXECUTING, GENERATOR_FRAME, Generators, OBJECT_REFERENCES, OBJECT_TYPE, WRAPPED_GENERATOR,
};
use super::{Frame, Python};
use crate::memory::CheckedReader;

const WORD: usize = size_of::<usize>();

/// A generator that `throw()` or `close()` is passing through: it counts as running, but its frame
/// still stands at a `yield from` or an `await`.
#[derive(Clone, Copy)]
pub struct Awaiter {
    pub generator: usize,
    frame: usize,
    /// The object that it waits for, and that object's first field. The wrappers that `__await__()`,
    /// `asend()` and `athrow()` return keep their generator there.
    awaited: [usize; 2],
}

impl Awaiter {
    /// The awaiters among the objects at `addresses`, which may be any numbers.
    pub fn among<const COUNT: usize>(
        py: Python,
        addresses: [usize; COUNT],
        memory: &CheckedReader,
    ) -> impl Iterator<Item = Self> {
        let generator_types = [py.api().PyGen_Type, py.api().PyCoro_Type, py.api().PyAsyncGen_Type];
        let types = memory.words(addresses.map(|address| address.wrapping_add(OBJECT_TYPE)));
        let generators =
            addresses.into_iter().zip(types).filter(move |(_, it)| generator_types.contains(it));
        generators.filter_map(move |(address, _)| Self::read(py, address, memory))
    }

    /// `address` looks like a generator's, but may be stale. `None` if no awaiter is there.
    fn read(py: Python, address: usize, memory: &CheckedReader) -> Option<Self> {
        let word = |base: usize, offset| memory.word(base.checked_add(offset)?);
        let byte = |base: usize, offset| Some(memory.bytes::<1>(base.checked_add(offset)?)?[0]);
        let count = |base: usize, offset| {
            usize::try_from(c_int::from_ne_bytes(memory.bytes(base.checked_add(offset)?)?)).ok()
        };
        let (frame, values_end) = match py.layout().generators {
            Generators::RunningFlag { is_running, frame_values_end, .. } => {
                byte(address, is_running).filter(|&flag| flag == 1)?;
                let frame = word(address, GENERATOR_FRAME)?;
                (frame, word(frame, frame_values_end)?)
            }
            Generators::StateInFrame { frame_state, frame_values, frame_value_count, .. } => {
                let frame = word(address, GENERATOR_FRAME)?;
                byte(frame, frame_state).filter(|&state| state == FRAME_EXECUTING)?;
                let length = count(frame, frame_value_count)? * WORD;
                (frame, word(frame, frame_values)?.checked_add(length)?)
            }
            Generators::FrameInside { state, frame, frame_values, frame_value_count } => {
                byte(address, state).filter(|&state| state == FRAME_EXECUTING)?;
                let frame = address + frame;
                (frame, frame + frame_values + count(frame, frame_value_count)? * WORD)
            }
        };
        let awaited = memory.word(values_end.checked_sub(WORD)?)?;
        let wrapped = word(awaited, WRAPPED_GENERATOR).unwrap_or(0);
        Some(Self { generator: address, frame, awaited: [awaited, wrapped] })
    }

    pub fn waits_for(&self, generator: usize) -> bool {
        self.awaited.contains(&generator)
    }

    /// # Safety
    /// The caller has seen that this [waits for](Self::waits_for) a generator that is running on this
    /// thread. That shows it to be a real one, which the interpreter keeps alive until the other stops.
    pub unsafe fn frame(&self, py: Python) -> Frame {
        // SAFETY: by the caller's promise.
        unsafe { Frame::borrow(py, self.frame as *const c_void) }
    }
}

impl Frame {
    /// The address of the generator that this frame belongs to, if another one may be waiting for it.
    pub fn awaitable_generator(self) -> Option<usize> {
        if !self.code()?.is_resumable() {
            return None;
        }
        // SAFETY: the layout says where a frame's generator is. The interpreter keeps that alive while
        // the frame is in use.
        unsafe {
            let generator = match self.py.layout().generators {
                Generators::RunningFlag { frame_generator, .. }
                | Generators::StateInFrame { frame_generator, .. } => self.read(frame_generator),
                // The call that makes a generator runs the same code, in a frame of the thread's.
                Generators::FrameInside { frame, .. } => {
                    self.is_inside_generator().then(|| self.address() - frame)?
                }
            };
            let field = |offset: usize| ((generator + offset) as *const usize).read();
            // A throw that passes through an awaiter adds a reference to the awaiter's own, unless a
            // wrapper stands between them, which plain generators do not have. So this rules out the
            // commonest throw, into a generator that is being freed.
            let is_unshared =
                || field(OBJECT_TYPE) == self.py.api().PyGen_Type && field(OBJECT_REFERENCES) == 1;
            (generator != 0 && !is_unshared()).then_some(generator)
        }
    }

    fn is_inside_generator(self) -> bool {
        // SAFETY: the layout says so.
        self.py.layout().inlining.is_some_and(|it| unsafe {
            self.read::<u8>(it.frame_owner) == super::layout::FRAME_OWNED_BY_GENERATOR
        })
    }

    /// Whether this is a generator's frame that the evaluator is not running. Such a frame is among
    /// the callers only while a throw passes through it.
    pub fn is_suspended(self) -> bool {
        // SAFETY: the layout says so. The evaluator overwrites these fields while it runs the frame.
        let has_saved_values = unsafe {
            match self.py.layout().generators {
                Generators::RunningFlag { frame_values_end, .. } => {
                    self.read::<usize>(frame_values_end) != 0
                }
                Generators::StateInFrame { frame_value_count, .. }
                | Generators::FrameInside { frame_value_count, .. } => {
                    self.read::<c_int>(frame_value_count) >= 0
                }
            }
        };
        has_saved_values && self.code().is_some_and(|code| code.is_resumable())
    }

    /// Whether this frame has callers that [`Frame::back`] does not lead to. 3.9 and 3.10 make an
    /// awaiter the thread's current frame during a throw, without linking it to the frame before.
    pub fn hides_its_callers(self) -> bool {
        self.back().is_none() && self.is_suspended()
    }
}
