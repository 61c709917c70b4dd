//! Generators, coroutines and asynchronous generators, which share one layout, and which of them
//! awaits which.

use std::ffi::{c_int, c_void};

use loaded_elf::Memory;

use super::layout::{
    FRAME_EXECUTING, GENERATOR_FRAME, Generators, OBJECT_REFERENCES, OBJECT_TYPE, WRAPPED_GENERATOR,
};
use super::{Frame, Python};

const WORD: usize = size_of::<usize>();

/// A generator that `throw()` or `close()` is passing through: it counts as running, but its frame
/// is still at a `yield from` or an `await`.
#[derive(Clone, Copy)]
pub struct Awaiter {
    pub generator: usize,
    frame: usize,
    /// The object that it waits for, and that object's first field. The wrappers that `__await__()`,
    /// `asend()` and `athrow()` return keep their generator there.
    awaited: [usize; 2],
}

impl Python {
    pub fn is_generator_type(self, address: usize) -> bool {
        [self.api().PyGen_Type, self.api().PyCoro_Type, self.api().PyAsyncGen_Type]
            .contains(&address)
    }
}

fn read_bytes<const LENGTH: usize>(
    memory: &impl Memory,
    base: usize,
    offset: usize,
) -> Option<[u8; LENGTH]> {
    let mut bytes = [0; LENGTH];
    memory.read(base.checked_add(offset)? as u64, &mut bytes).map(|()| bytes)
}

impl Awaiter {
    /// `address` looks like a generator's, but may be stale. `None` if no awaiter is there.
    pub fn read(py: Python, address: usize, memory: &impl Memory) -> Option<Self> {
        let word = |base, offset| read_bytes(memory, base, offset).map(usize::from_ne_bytes);
        let byte = |base, offset| read_bytes(memory, base, offset).map(u8::from_ne_bytes);
        let count = |base, offset| {
            usize::try_from(c_int::from_ne_bytes(read_bytes(memory, base, offset)?)).ok()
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
        let awaited = word(values_end.checked_sub(WORD)?, 0)?;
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
        // SAFETY: our caller has shown that the generator is real, and it owns this frame.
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
            // An awaited generator has one reference from its awaiter, and one from the throw. A wrapper
            // object can hold both instead, but plain generators have no wrappers. So this test skips the most
            // common throw, which is into a generator that is being freed.
            let is_unshared =
                || field(OBJECT_TYPE) == self.py.api().PyGen_Type && field(OBJECT_REFERENCES) == 1;
            (generator != 0 && !is_unshared()).then_some(generator)
        }
    }

    fn is_inside_generator(self) -> bool {
        // SAFETY: the layout gives this field of a frame.
        self.py.layout().inlining.is_some_and(|it| unsafe {
            self.read::<u8>(it.frame_owner) == super::layout::FRAME_OWNED_BY_GENERATOR
        })
    }

    /// Whether this is a generator's frame that the evaluator is not running. Such a frame is among
    /// the callers only while a throw passes through it.
    pub fn is_suspended(self) -> bool {
        // SAFETY: the layout gives these fields of a frame. The evaluator overwrites these fields while it runs the frame.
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

    /// Whether this frame has callers that [`Frame::caller`] does not lead to. 3.9 and 3.10 make an
    /// awaiter the thread's current frame during a throw, without linking it to the frame before.
    pub fn hides_its_callers(self) -> bool {
        self.caller().is_none() && self.is_suspended()
    }
}
