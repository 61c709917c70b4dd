//! The objects that are loaded in this process, and among them other copies of this library.
//!
//! A process can hold several copies: one preloaded or attached, and one installed in its interpreter.
//! Only the copy that was loaded first does any work, and every entry point of the others forwards to
//! it. No copy is ever unloaded, so the first stays the first.

use std::ffi::{CStr, c_int, c_void};

use loaded_elf::{Memory, Object};

/// Every copy exports this, and nothing else does.
const MARK: &str = "perftramp_activate";

/// Only this file can make one, since it reads whatever it is asked to: `loaded_elf` asks only for the
/// loader's own tables.
pub struct ThisProcess(());

impl Memory for ThisProcess {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        // SAFETY: the address is in the tables of an object that `dl_iterate_phdr` keeps loaded.
        unsafe { bytes.as_mut_ptr().copy_from(address as *const u8, bytes.len()) };
        Some(())
    }
}

type Visit<'a> = &'a mut dyn FnMut(&libc::dl_phdr_info, Object<ThisProcess>) -> bool;

/// Visits the objects in the order of loading, until `visit` returns true. It must not call the loader.
pub fn each_object(mut visit: Visit) {
    unsafe extern "C" fn one(info: *mut libc::dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader passes a valid description, and the pointer that it was given below.
        let (info, visit) = unsafe { (&*info, &mut *visit.cast::<Visit>()) };
        let headers = info.dlpi_phdr as u64;
        visit(info, Object::new(&ThisProcess(()), info.dlpi_addr, headers, info.dlpi_phnum)).into()
    }
    // SAFETY: `visit` outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(one), (&raw mut visit).cast()) };
}

/// How many objects have ever been loaded.
pub fn count() -> u64 {
    let mut count = 0;
    each_object(&mut |info, _| {
        count = info.dlpi_adds;
        true
    });
    count
}

/// The address of `name` in the first object that exports `mark`, whatever its scope.
pub fn beside(mark: &str, name: &str) -> Option<usize> {
    let mut found = None;
    each_object(&mut |_, object| {
        let is_marked = object.export(mark).is_some();
        if is_marked {
            found = object.export(name).map(|symbol| symbol.start as usize);
        }
        is_marked
    });
    found
}

/// Keeps the object that holds `address` loaded for good.
pub fn pin(address: usize) {
    // SAFETY: dladdr fills in an all-zero `Dl_info`, and RTLD_NOLOAD only counts one more use.
    unsafe {
        let mut info: libc::Dl_info = std::mem::zeroed();
        if libc::dladdr(address as *const c_void, &mut info) != 0
            && libc::dlopen(info.dli_fname, libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null()
        {
            libc::dlerror();
        }
    }
}

pub fn is_first_copy() -> bool {
    let mut is_this = true;
    each_object(&mut |_, object| {
        let is_copy = object.export(MARK).is_some();
        if is_copy {
            is_this = object.contains(is_first_copy as fn() -> bool as usize as u64);
        }
        is_copy
    });
    is_this
}

/// The entry point `name` of the copy that does the work, if that is another one.
///
/// # Safety
/// `T` is the type of that function.
pub unsafe fn in_first_copy<T>(name: &CStr) -> Option<T> {
    let name = name.to_str().ok().filter(|_| !is_first_copy())?;
    // SAFETY: by the caller's promise.
    beside(MARK, name).map(|address| unsafe { std::mem::transmute_copy(&address) })
}
