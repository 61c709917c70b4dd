//! Caching a function's trampoline on its code object.
//!
//! PEP 523 gives each code object a block of slots, `co_extra`, with one index for each tool. Using
//! an index can crash other tools: CPython then calls all their free functions for the code,
//! with null, and on 3.11 sub-interpreters share some code objects but allocate indexes independently.
//!
//! So we take no index. We store a [`CodeExtra`]: a block that says it has *no* slots, with our fields
//! after that count. CPython frees it with the code object, reports every index as unset, and overwrites it
//! cleanly when a tool does set one. From then on the block is theirs, and the code is looked up by
//! name at each call.

use cpython_layout::layout::CodeExtra;

use super::Code;

impl Code {
    fn extra_field(self) -> *mut *mut CodeExtra {
        // SAFETY: the layout gives this field of a code object.
        unsafe { self.0.field_pointer(self.0.py.layout().code_extra) }
    }

    fn extra_with_tag(self, tag: u32) -> Option<CodeExtra> {
        // SAFETY: CPython starts each block with its number of slots, and never makes one without any.
        // So a block with none is one that `cache_target` has written.
        unsafe {
            let extra = self.extra_field().read();
            (!extra.is_null() && (*extra).slot_count == 0)
                .then(|| extra.read())
                .filter(|it| it.identity as u32 == tag)
        }
    }

    /// The address that [`Code::cache_target`] has last stored, if that was with `tag`.
    pub fn cached_target(self, tag: u32) -> Option<usize> {
        self.extra_with_tag(tag).map(|extra| extra.trampoline)
    }

    /// The serial number and the tag, as one word.
    pub fn identity(self, tag: u32) -> Option<u64> {
        self.extra_with_tag(tag).map(|extra| extra.identity)
    }

    /// Stores the address for the hook to jump to, unless the block is another tool's or there is no
    /// memory. `serial` tells this code object from all others, including freed ones.
    pub fn cache_target(self, tag: u32, serial: u32, trampoline: usize) {
        let identity = u64::from(serial) << 32 | u64::from(tag);
        // SAFETY: as in `extra_with_tag`. CPython frees the block with PyMem_Free.
        unsafe {
            let mut extra = self.extra_field().read();
            if extra.is_null() {
                extra = (self.0.py.api().PyMem_Malloc)(size_of::<CodeExtra>()).cast();
            } else if (*extra).slot_count != 0 {
                return;
            }
            if !extra.is_null() {
                extra.write(CodeExtra { slot_count: 0, slots: 0, trampoline, identity });
                self.extra_field().write(extra);
            }
        }
    }
}
