//! Looking up the symbols of the interpreter that is running. A process may also hold another libpython,
//! of any version, that it has loaded and does not use.

use std::ffi::{CStr, c_void};
use std::mem::transmute_copy;

use cpython_layout::Usage;

use crate::loaded;

#[derive(Clone, Copy)]
pub struct Exports {
    /// The position of the interpreter's object in the order of loading.
    position: Option<usize>,
    has_other_interpreters: bool,
}

impl Exports {
    pub fn of_running_interpreter() -> Self {
        let (mut position, mut count, mut best) = (0, 0, None::<(Usage, usize)>);
        loaded::each_object(&mut |_, object| {
            if let Some(usage) = Usage::of(&object) {
                count += 1;
                best = best.filter(|&(best, _)| best >= usage).or(Some((usage, position)));
            }
            position += 1;
            false
        });
        Self { position: best.map(|(_, position)| position), has_other_interpreters: count > 1 }
    }

    /// # Safety
    /// `T` is pointer-sized, and is the type of the symbol's address.
    pub unsafe fn find<T>(self, name: &CStr) -> Option<T> {
        // The global scope comes first, because the program may have its own copy of a variable.
        let global =
            in_global_scope(name).filter(|&address| !self.is_in_other_interpreter(address));
        let address = global.or_else(|| self.in_own_object(name))?;
        // SAFETY: the caller promises that this is the address's type.
        Some(unsafe { transmute_copy(&address) })
    }

    pub fn has(self, name: &CStr) -> bool {
        // SAFETY: any address is a `usize`.
        unsafe { self.find::<usize>(name) }.is_some()
    }

    /// The host may have loaded libpython with `RTLD_LOCAL`.
    fn in_own_object(self, name: &CStr) -> Option<usize> {
        let (name, mut remaining, mut found) = (name.to_str().ok()?, self.position?, None);
        loaded::each_object(&mut |_, object| {
            if remaining == 0 {
                found = object.export(name).map(|symbol| symbol.start as usize);
                return true;
            }
            remaining -= 1;
            false
        });
        found
    }

    fn is_in_other_interpreter(self, address: usize) -> bool {
        let (mut position, mut is_in_other) = (0, false);
        if self.has_other_interpreters {
            loaded::each_object(&mut |_, object| {
                is_in_other = Some(position) != self.position
                    && object.contains(address as u64)
                    && Usage::of(&object).is_some();
                position += 1;
                is_in_other
            });
        }
        is_in_other
    }
}

fn in_global_scope(name: &CStr) -> Option<usize> {
    // SAFETY: `name` is a C string.
    let address: *mut c_void = unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) };
    if address.is_null() {
        // SAFETY: this only clears the error, which the host must not find later.
        unsafe { libc::dlerror() };
    }
    Some(address.expose_provenance()).filter(|&address| address != 0)
}
