//! What we remember on a code object: its trampoline.
//!
//! PEP 523 gives each code object a block of slots, `co_extra`, with one index for each tool. Using
//! that as intended can crash other tools: CPython then calls all their free functions for the code,
//! with null, and on 3.11 sub-interpreters share some code objects but number the indexes apart.
//!
//! So we take no index. Our note is a block that says it has *no* slots, with our fields behind that
//! count. CPython frees it with the code object, reports every index as unset, and overwrites it
//! cleanly when a tool does set one. From then on the block is theirs, and the code is looked up by
//! name at each call.

use std::ptr::NonNull;

use super::Code;
use crate::memory::Address;
use crate::registry::Tag;

#[repr(C)]
pub struct Note {
    /// CPython's `ce_size`. Zero marks the block as ours.
    pub size: isize,
    /// On 3.6, CPython's pointer to the slots, which it will free or resize: null.
    slots: usize,
    pub trampoline: Address,
    /// The settings that the trampoline was made for.
    pub tag: Tag,
}

impl Code {
    fn extra(self) -> *mut *mut Note {
        // SAFETY: the layout says so.
        unsafe { self.0.place(self.0.py.layout().code_extra) }
    }

    /// The trampoline that [`Code::remember`] stored with `tag`.
    pub fn trampoline(self, tag: Tag) -> Option<Address> {
        // SAFETY: every block starts with its size, and one of size zero is a whole `Note`.
        unsafe {
            let note = NonNull::new(self.extra().read())?.as_ptr();
            ((*note).size == 0 && (*note).tag == tag).then(|| (*note).trampoline)
        }
    }

    /// Stores `trampoline`, unless the block is another tool's or there is no memory.
    pub fn remember(self, tag: Tag, trampoline: Address) {
        // SAFETY: as in `trampoline`. CPython frees the block with PyMem_Free.
        unsafe {
            let mut note = self.extra().read();
            if note.is_null() {
                note = (self.0.py.api().PyMem_Malloc)(size_of::<Note>()).cast();
            } else if (*note).size != 0 {
                return;
            }
            if !note.is_null() {
                note.write(Note { size: 0, slots: 0, trampoline, tag });
                self.extra().write(note);
            }
        }
    }
}
