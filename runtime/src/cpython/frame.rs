//! Frames, and who called whom.

use std::ffi::{c_int, c_void};

use super::layout::{Bytecode, THREAD_FRAME};
use super::{Code, Object, Python};

/// A frame that is running, or about to.
#[derive(Clone, Copy)]
pub struct Frame {
    pub(super) py: Python,
    address: *const c_void,
}

impl Python {
    fn frame(self, address: *const c_void) -> Option<Frame> {
        (!address.is_null()).then_some(Frame { py: self, address })
    }

    /// # Safety
    /// The caller passes a live thread state.
    unsafe fn innermost_frame(self, thread: *const c_void) -> Option<Frame> {
        let follow = |at: *const c_void, offset| {
            // SAFETY: the layout gives this field of the thread state. One that is still being set up holds null.
            (!at.is_null()).then(|| unsafe { at.byte_add(offset).cast::<*const c_void>().read() })
        };
        self.frame(match self.layout().inlining {
            Some(it) => follow(follow(thread, it.thread_cframe)?, it.cframe_frame)?,
            None => follow(thread, THREAD_FRAME)?,
        })
    }

    /// The frames of all the main interpreter's threads. No Python code may run while they are in use.
    pub fn running_frames(self) -> impl Iterator<Item = Frame> {
        let (api, some) =
            (self.api(), |thread: *mut c_void| Some(thread).filter(|it| !it.is_null()));
        // SAFETY: frames end only with the GIL held, and so do Python's threads. We assume that the
        // program does not call `PyThreadState_Delete` without the GIL during this walk.
        unsafe {
            let first = some((api.PyInterpreterState_ThreadHead)(self.main_interpreter()));
            std::iter::successors(first, move |&thread| some((api.PyThreadState_Next)(thread)))
                .flat_map(move |thread| {
                    std::iter::successors(self.innermost_frame(thread), |it| it.caller())
                })
        }
    }
}

impl Frame {
    /// # Safety
    /// The caller passes a frame that outlives every use of the result.
    pub unsafe fn borrow(py: Python, address: *const c_void) -> Self {
        Self { py, address }
    }

    pub fn address(self) -> usize {
        self.address.addr()
    }

    /// # Safety
    /// The caller knows from the layout that a frame has a `T` at `offset`.
    pub(super) unsafe fn read<T>(self, offset: usize) -> T {
        // SAFETY: the frame is alive, and our caller promises the field.
        unsafe { self.address.byte_add(offset).cast::<T>().read() }
    }

    pub fn code(self) -> Option<Code> {
        // SAFETY: a frame keeps its code alive, at this offset.
        unsafe { Object::borrow(self.py, self.read(self.py.layout().frame_code)).map(Code) }
    }

    /// The caller of a running frame. It outlives this frame.
    pub fn caller(self) -> Option<Self> {
        // SAFETY: the layout gives this field of a frame.
        self.py.frame(unsafe { self.read(self.py.layout().frame_back) })
    }

    /// The caller of the frame that the hook has just been given. Some versions have not linked it yet.
    pub fn caller_before_start(self) -> Option<Self> {
        match self.py.layout().inlining {
            // SAFETY: a thread that holds the GIL has a state.
            Some(_) => unsafe { self.py.innermost_frame((self.py.api().PyThreadState_Get)()) },
            None => self.caller(),
        }
    }

    /// The position of this frame's current instruction in its code.
    pub fn position(self) -> u32 {
        // SAFETY: the layout gives this field of a frame. If it is a pointer, this is the low half.
        unsafe { self.read(self.py.layout().frame_position) }
    }

    /// The line that a traceback would show.
    pub fn line(self) -> Option<u32> {
        let code = self.code()?;
        let offset = match self.py.layout().bytecode {
            Bytecode::InObject { position_bytes, .. } => {
                self.position().wrapping_mul(position_bytes)
            }
            Bytecode::Inline { start } => {
                self.position().wrapping_sub((code.address() + start) as u32)
            }
        };
        // SAFETY: this only reads the line table. Before the first instruction the offset is negative,
        // which it takes for the first line.
        let line = unsafe { (self.py.api().PyCode_Addr2Line)(code.0.raw(), offset.cast_signed()) };
        Some(u32::try_from(line).ok().filter(|&line| line > 0).unwrap_or(code.first_line()))
    }

    /// Whether a frame like this one can become a caller without passing the hook. `throw()` puts the
    /// generators that it passes through into the chain, and for `__getitem__` see `getitem`.
    pub fn may_start_without_hook(self) -> bool {
        let Some(code) = self.code() else { return true };
        let inlining =
            self.py.layout().inlining.filter(|_| self.py.interpreter.getitem_bypasses_hook);
        // SAFETY: the layout gives these fields of a frame and of a code object.
        code.is_resumable()
            || inlining.is_some_and(|it| unsafe {
                self.read::<u8>(it.frame_is_entry) == 0
                    && code.0.read::<c_int>(it.code_argument_count) == 2
            })
    }
}
