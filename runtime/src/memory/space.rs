//! Addresses for chunks, in ranges that the process's own unwinders already have rules for, so that C++
//! exceptions, `pthread_exit` and `backtrace()` pass through trampolines.
//!
//! A range is the room of a placeholder library (see [`Placeholder`] for why), or, where that cannot be
//! loaded, a mapping registered with libgcc. It is large, so that a forked child finds room in what it
//! inherited and need take none of the loader's or libgcc's locks. Ranges are never given back.

use std::ffi::{CString, c_char, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};

use elf_image::{Placeholder, UnwindRules};
use memmap2::{MmapMut, MmapOptions};

use crate::arch::MACHINE;
use crate::files::check_size_limit;
use crate::problem::{Kind, Problem};

/// Address space only: pages cost nothing until a chunk is mapped over them.
const RANGE_BYTES: usize = 32 << 20;

#[derive(Default)]
pub struct Space {
    free: Range<usize>,
}

impl Space {
    /// Maps the first `head` bytes of `file` to run, and returns their address. The `tail` bytes after
    /// them are mapped for writing, at addresses that are only lent: drop that mapping before the next
    /// call.
    ///
    /// The tail cannot lie just anywhere. perf takes a file's lowest mapping for its start, and would
    /// look for the unwind rules in the wrong place.
    pub fn map_file(
        &mut self,
        file: &File,
        (head, tail): (usize, usize),
        rules: &UnwindRules,
    ) -> io::Result<(usize, Option<Lent>)> {
        // memmap2 cannot choose the address, and perf is not told when a mapping is moved.
        // SAFETY: the addresses are ours and unused. The file is private to this user, and only we
        // write its tail.
        let map = |at: usize, length, protection, flags, offset: usize| unsafe {
            let (flags, offset) = (flags | libc::MAP_FIXED, offset as libc::off_t);
            checked(libc::mmap(
                at as *mut c_void,
                length,
                protection,
                flags,
                file.as_raw_fd(),
                offset,
            ))
        };
        let start = self.take(head, tail, rules)?;
        map(start, head, libc::PROT_READ | libc::PROT_EXEC, libc::MAP_PRIVATE, 0)?;
        let lent = (tail > 0).then(|| Lent(start + head..start + head + tail));
        if let Some(Lent(at)) = &lent {
            map(at.start, tail, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, head)?;
        }
        Ok((start, lent))
    }

    /// Maps a copy of `code`, a whole number of pages, to run, and returns its address.
    pub fn map_anonymous(&mut self, code: &[u8], rules: &UnwindRules) -> Result<usize, Problem> {
        let length = code.len();
        let placed = self.take(length, 0, rules).and_then(|start| {
            let at = start as *mut c_void;
            let mut pages = MmapMut::map_anon(length)?;
            pages.copy_from_slice(code);
            // SAFETY: the target addresses are ours and unused, and once the pages have moved there
            // their old owner is forgotten. perf learns of them from the change of protection.
            unsafe {
                let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
                checked(libc::mremap(pages.as_mut_ptr().cast(), length, length, flags, at))?;
                std::mem::forget(pages);
                match libc::mprotect(at, length, libc::PROT_READ | libc::PROT_EXEC) {
                    0 => Ok(start),
                    _ => Err(io::Error::last_os_error()),
                }
            }
        });
        placed.map_err(|error| match error.raw_os_error() {
            Some(libc::ENOMEM) => Problem::out_of_memory(),
            _ => Problem::new(
                Kind::System,
                format_args!(
                    "cannot make memory executable: {error}; unset PERFTRAMP_IMAGE and set PERFTRAMP_DIR to a \
                     folder that is not mounted noexec, or lift the restriction"
                ),
            ),
        })
    }

    /// The start of `length` unused bytes, with `spare` more after them. They are spent even if mapping
    /// them fails, which may leave a hole that someone else can map.
    fn take(&mut self, length: usize, spare: usize, rules: &UnwindRules) -> io::Result<usize> {
        if self.free.len() < length + spare {
            let size = RANGE_BYTES.max(length + spare);
            let start = load_placeholder(size, rules)
                .map_or_else(|| register_with_libgcc(size, rules), Ok)?;
            self.free = start..start + size;
        }
        self.free.start += length;
        Ok(self.free.start - length)
    }
}

/// A writable mapping at addresses that a [`Space`] has not handed out yet.
pub struct Lent(Range<usize>);

impl AsMut<[u8]> for Lent {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped for writing until this is dropped, and only this refers to it.
        unsafe { std::slice::from_raw_parts_mut(self.0.start as *mut u8, self.0.len()) }
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the addresses are ours. They are covered rather than unmapped, so that they stay so.
        unsafe {
            libc::mmap(self.0.start as *mut c_void, self.0.len(), libc::PROT_NONE, flags, -1, 0)
        };
    }
}

fn checked(mapped: *mut c_void) -> io::Result<()> {
    if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    address: usize,
    name: *mut c_char,
}

fn load_placeholder(size: usize, rules: &UnwindRules) -> Option<usize> {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static LOADED: AtomicUsize = AtomicUsize::new(0);

    let placeholder = Placeholder::new(MACHINE, size as u64, rules).ok()?;
    check_size_limit(placeholder.bytes().len() as u64).ok()?;
    // SAFETY: the name is a C string, and on success the descriptor is ours. glibc wraps this call
    // only from 2.27.
    let mut file = unsafe {
        let descriptor =
            libc::syscall(libc::SYS_memfd_create, c"perftramp".as_ptr(), libc::MFD_CLOEXEC);
        File::from_raw_fd(descriptor.try_into().ok().filter(|&it| it >= 0)?)
    };
    file.write_all(placeholder.bytes()).ok()?;

    // The loader knows a library by its path for good, so spell it as nobody has or will. It must not
    // say `self`, since a debugger opens it too.
    let process = std::fs::read_link("/proc/self").ok()?;
    let padding = "./".repeat(LOADED.fetch_add(1, Relaxed) + 3);
    let path =
        CString::new(format!("/proc/{}/fd/{padding}{}", process.display(), file.as_raw_fd()))
            .ok()?;
    // SAFETY: the library has no code and no symbols, and is never closed. Its name is the loader's own
    // copy on the heap; once blank, no tool opens whichever file gets the descriptor's number next.
    unsafe {
        let mut link = std::ptr::null_mut::<LinkMap>();
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if handle.is_null()
            || libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut link).cast()) != 0
        {
            libc::dlerror();
            return None;
        }
        (*link).name.write(0);
        Some((*link).address + placeholder.room_offset() as usize)
    }
}

fn register_with_libgcc(size: usize, rules: &UnwindRules) -> io::Result<usize> {
    // The tables must lie near the code, so they get the first page.
    let page = MACHINE.page_size() as usize;
    let mut range = MmapOptions::new().len(page + size).no_reserve_swap().map_anon()?;
    let (tables_at, start) = (range.as_ptr().addr(), range.as_ptr().addr() + page);
    let tables = rules
        .encode(start as u64..(start + size) as u64, tables_at as u64)
        .map_err(io::Error::other)?;
    (&mut *range).write_all(&tables.eh_frame)?;
    std::mem::forget(range);
    // SAFETY: the function takes a terminated `.eh_frame` that lives for ever. This is the copy of
    // libgcc that glibc itself unwinds with; without one, nothing in the process unwinds.
    unsafe {
        let libgcc = libc::dlopen(c"libgcc_s.so.1".as_ptr(), libc::RTLD_NOW);
        let register = if libgcc.is_null() {
            libgcc
        } else {
            libc::dlsym(libgcc, c"__register_frame".as_ptr())
        };
        match std::mem::transmute::<*mut c_void, Option<unsafe extern "C" fn(usize)>>(register) {
            Some(register) => register(tables_at),
            None => _ = libc::dlerror(),
        }
    }
    Ok(start)
}
