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
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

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
    /// In the low half, the [`Tag`] of the settings that the trampoline was made for. The high half
    /// tells this code object from every other, dead ones included, as its address does not.
    pub identity: u64,
}

static NEXT_SERIAL: AtomicU32 = AtomicU32::new(1);

impl Code {
    fn extra(self) -> *mut *mut Note {
        // SAFETY: the layout says so.
        unsafe { self.0.place(self.0.py.layout().code_extra) }
    }

    /// What [`Code::remember`] stored with `tag`.
    fn note(self, tag: Tag) -> Option<Note> {
        // SAFETY: every block starts with its size, and one of size zero is a whole `Note`.
        unsafe {
            let note = NonNull::new(self.extra().read())?.as_ptr();
            ((*note).size == 0).then(|| note.read()).filter(|note| note.identity as u32 == tag.0)
        }
    }

    pub fn trampoline(self, tag: Tag) -> Option<Address> {
        self.note(tag).map(|note| note.trampoline)
    }

    pub fn identity(self, tag: Tag) -> Option<u64> {
        self.note(tag).map(|note| note.identity)
    }

    /// Stores `trampoline`, unless the block is another tool's or there is no memory.
    pub fn remember(self, tag: Tag, trampoline: Address) {
        // Only deep mode uses up serial numbers. After the last, its code is looked up by name.
        let next = |serial: u32| serial.checked_add(tag.is_deep().into());
        let Ok(serial) = NEXT_SERIAL.fetch_update(Relaxed, Relaxed, next) else { return };
        let identity = u64::from(serial) << 32 | u64::from(tag.0);
        // SAFETY: as in `note`. CPython frees the block with PyMem_Free.
        unsafe {
            let mut note = self.extra().read();
            if note.is_null() {
                note = (self.0.py.api().PyMem_Malloc)(size_of::<Note>()).cast();
            } else if (*note).size != 0 {
                return;
            }
            if !note.is_null() {
                note.write(Note { size: 0, slots: 0, trampoline, identity });
                self.extra().write(note);
            }
        }
    }
}
