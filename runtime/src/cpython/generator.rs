//! Generators, coroutines and asynchronous generators, which share one layout, and which of them
//! awaits which.

use std::ffi::{c_int, c_void};

use loaded_elf::Memory;

use super::layout::{GENERATOR_FRAME, Generators, WRAPPED_GENERATOR};
use super::{Frame, Object, Python, RawObject};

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
    /// Reads the awaiter at `address`, which was found on the C stack and may point to freed memory.
    /// `None` if no awaiter is there.
    pub fn read(py: Python, address: usize, memory: &impl Memory) -> Option<Self> {
        let word = |base, offset| read_bytes(memory, base, offset).map(usize::from_ne_bytes);
        let byte = |base, offset| read_bytes(memory, base, offset).map(u8::from_ne_bytes);
        let count = |base, offset| {
            usize::try_from(c_int::from_ne_bytes(read_bytes(memory, base, offset)?)).ok()
        };
        let (frame, values_end) = match py.layout().generators {
            Generators::WithoutDelegation => return None,
            Generators::RunningFlag { is_running, frame_values_end, .. } => {
                byte(address, is_running).filter(|&flag| flag == 1)?;
                let frame = word(address, GENERATOR_FRAME)?;
                (frame, word(frame, frame_values_end)?)
            }
            Generators::StateInFrame { frame_state, frame_values, frame_value_count, .. } => {
                let frame = word(address, GENERATOR_FRAME)?;
                byte(frame, frame_state).filter(|&state| state == py.layout().executing_state)?;
                let length = count(frame, frame_value_count)? * WORD;
                (frame, word(frame, frame_values)?.checked_add(length)?)
            }
            Generators::FrameInside { state, frame, frame_values, frame_value_count } => {
                byte(address, state).filter(|&state| state == py.layout().executing_state)?;
                let frame = address + frame;
                (frame, frame + frame_values + count(frame, frame_value_count)? * WORD)
            }
            Generators::FrameInsideWithPointer { state, frame, frame_values_end, .. } => {
                byte(address, state).filter(|&state| state == py.layout().executing_state)?;
                (address + frame, word(address + frame, frame_values_end)?)
            }
        };
        let awaited =
            word(values_end.checked_sub((1 + py.layout().values_above_awaited) * WORD)?, 0)?
                & !py.layout().reference_flags;
        let wrapped = word(awaited, py.object_field(WRAPPED_GENERATOR)).unwrap_or(0);
        Some(Self { generator: address, frame, awaited: [awaited, wrapped] })
    }

    pub fn waits_for(&self, generator: usize) -> bool {
        self.awaited.contains(&generator)
    }

    /// # Safety
    /// The caller has seen `self.waits_for(inner)` hold for a generator `inner` that is running on this
    /// thread. Then `self` is a real generator, and stays alive until `inner` yields or returns.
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
                Generators::WithoutDelegation => return None,
                Generators::RunningFlag { frame_generator, .. }
                | Generators::StateInFrame { frame_generator, .. } => self.read(frame_generator),
                // Calling a generator function first runs its code in a frame that the thread owns.
                Generators::FrameInside { frame, .. }
                | Generators::FrameInsideWithPointer { frame, .. } => {
                    self.is_inside_generator().then(|| self.address() - frame)?
                }
            };
            let object = Object::borrow(self.py, generator as RawObject)?;
            // A plain generator with one reference has no awaiter, because the awaiter and the throw
            // would each hold one. This skips the most common throw: closing a generator that is being freed.
            // Coroutines cannot be judged in this way, as a wrapper object may hold their only reference.
            let is_unshared =
                object.is_exactly(self.py.api().PyGen_Type) && object.reference_count() == 1;
            (!is_unshared).then_some(generator)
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
        // SAFETY: the layout gives these fields of a frame. A frame moves into its generator
        // by running an instruction, so such a frame has one before the current one.
        self.code().is_some_and(|code| code.is_resumable())
            && unsafe {
                match self.py.layout().generators {
                    Generators::WithoutDelegation => false,
                    // While the evaluator runs a frame, it sets the saved top of the value stack to null or -1.
                    Generators::RunningFlag { frame_values_end, .. } => {
                        self.read::<usize>(frame_values_end) != 0
                    }
                    Generators::StateInFrame { frame_value_count, .. }
                    | Generators::FrameInside { frame_value_count, .. } => {
                        self.read::<c_int>(frame_value_count) >= 0
                    }
                    Generators::FrameInsideWithPointer { yields, .. } => {
                        self.is_inside_generator()
                            && yields.contains(
                                &self
                                    .read::<*const u8>(self.py.layout().frame_position)
                                    .sub(2)
                                    .read(),
                            )
                    }
                }
            }
    }

    /// Whether this frame has callers that [`Frame::caller`] does not lead to. 3.9 and 3.10 make an
    /// awaiter the thread's current frame during a throw, without linking it to the frame before.
    pub fn hides_its_callers(self) -> bool {
        self.py.layout().inlining.is_none() && self.caller().is_none() && self.is_suspended()
    }
}
