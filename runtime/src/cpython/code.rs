//! Frames and code objects.

use std::ffi::{c_int, c_void};

use super::layout::Qualname;
use super::{Object, Python, qualname};
use crate::name::Name;

const CO_OPTIMIZED: c_int = 1;

/// A frame that is running, or about to.
#[derive(Clone, Copy)]
pub struct Frame {
    pub(super) py: Python,
    address: *const c_void,
}

impl Frame {
    /// # Safety
    /// `address` is a frame that outlives every use of the result.
    pub unsafe fn borrow(py: Python, address: *const c_void) -> Self {
        Self { py, address }
    }

    /// # Safety
    /// The frame has a `T` at `offset`.
    pub(super) unsafe fn read<T>(self, offset: usize) -> T {
        // SAFETY: by the caller's promise.
        unsafe { self.address.byte_add(offset).cast::<T>().read() }
    }

    pub fn code(self) -> Option<Code> {
        // SAFETY: a frame keeps its code alive, at this offset.
        unsafe { Object::borrow(self.py, self.read(self.py.layout().frame_code)).map(Code) }
    }
}

/// A borrowed code object.
#[derive(Clone, Copy)]
pub struct Code(pub(super) Object);

impl Code {
    pub fn from_object(object: Object) -> Option<Self> {
        object.is_exactly(object.py.api().PyCode_Type).then_some(Self(object))
    }

    /// The name under which perf shows this code; `None` if there is no memory for it. The caller
    /// must own a reference, as a frame does: before 3.11 this may run Python code.
    pub fn name(self) -> Option<Name> {
        let mut name = Name::start()?;
        match self.0.py.layout().qualname {
            // SAFETY: the layout says so.
            Qualname::Field(at) => name.push(unsafe { self.0.field(at) }?.as_text()?),
            Qualname::Derived { .. } => qualname::push(self, &mut name)?,
        }
        Some(name.finish(self.filename()?.as_text()?, self.first_line()))
    }

    pub(super) fn bare_name(self) -> Option<Object> {
        // SAFETY: the layout says so.
        unsafe { self.0.field(self.0.py.layout().code_name) }
    }

    pub(super) fn filename(self) -> Option<Object> {
        // SAFETY: the layout says so.
        unsafe { self.0.field(self.0.py.layout().code_filename) }
    }

    pub(super) fn constants(self) -> Option<Object> {
        // SAFETY: the layout says so.
        unsafe { self.0.field(self.0.py.layout().code_constants) }
    }

    pub(super) fn first_line(self) -> u32 {
        // SAFETY: the layout says so.
        unsafe { self.0.read::<c_int>(self.0.py.layout().code_first_line) }.max(1).unsigned_abs()
    }

    /// Whether this is a function's code, rather than a module's or a class body's.
    pub(super) fn is_function(self) -> bool {
        // SAFETY: the layout says so.
        unsafe { self.0.read::<c_int>(self.0.py.layout().code_flags) & CO_OPTIMIZED != 0 }
    }

    /// The functions and class bodies that this code defines directly.
    pub(super) fn children(self) -> impl Iterator<Item = Self> {
        self.constants().into_iter().flat_map(Object::items).filter_map(Self::from_object)
    }
}
