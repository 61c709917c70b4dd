//! Ranges of addresses that the process's own unwinders have rules for, so that C++ exceptions,
//! `pthread_exit` and `backtrace()` pass through the code that we later map there.
//!
//! A range is the room of a placeholder library (see [`Placeholder`] for why), or, where that cannot be
//! loaded, a mapping registered with libgcc. It should be large, so that a forked child finds room in
//! what it inherited and need take none of the loader's or libgcc's locks. It is address space only,
//! which costs nothing until a chunk is mapped over it, and is never given back.

use std::ffi::{CString, c_char, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};

use elf_image::{Placeholder, UnwindRules};

use super::Space;
use crate::arch::MACHINE;
use crate::limits::check_file_size;

const PAGE: usize = MACHINE.page_size() as usize;
/// How far apart the addresses are that we try, in search of a free range.
const SEARCH_STEP: usize = 16 << 20;

/// A range of `count` cells of `size` bytes, a whole number of pages. `rules` hold for each cell.
pub struct Cells<'a> {
    pub size: usize,
    pub count: u32,
    pub rules: &'a UnwindRules,
}

impl Cells<'_> {
    fn length(&self) -> usize {
        self.size * self.count as usize
    }
}

/// Reserves a range anywhere, or as high as possible `within` some addresses.
pub fn reserve(cells: &Cells, within: Option<&Range<usize>>) -> io::Result<Space> {
    let start = match load_placeholder(cells, within) {
        Some(start) => start,
        None => register_with_libgcc(cells, within)?,
    };
    // SAFETY: the range has just been mapped for us.
    Ok(unsafe { Space::new(start..start + cells.length()) })
}

/// Inaccessible pages, until this is dropped.
struct Claim(Range<usize>);

impl Claim {
    fn new(length: usize, within: Option<&Range<usize>>) -> io::Result<Self> {
        let Some(within) = within else { return Self::with_hint(0, length) };
        let highest = within.end.saturating_sub(length) / PAGE * PAGE;
        let hints = (within.start..=highest).rev().step_by(SEARCH_STEP);
        let mut claims = hints.map(|hint| Self::with_hint(hint, length));
        let found = claims.find(|claim| claim.as_ref().map_or(true, |it| holds(within, &it.0)));
        found.unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
    }

    /// The kernel takes the hint if those addresses are free.
    fn with_hint(hint: usize, length: usize) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: without MAP_FIXED this replaces nothing.
        match unsafe { libc::mmap(hint as *mut c_void, length, libc::PROT_NONE, flags, -1, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(start as usize..start as usize + length)),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // SAFETY: the pages are ours, and nothing refers to them.
        unsafe { libc::munmap(self.0.start as *mut c_void, self.0.len()) };
    }
}

fn holds(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// The start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    address: usize,
    name: *mut c_char,
}

fn load_placeholder(cells: &Cells, within: Option<&Range<usize>>) -> Option<usize> {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static LOADED: AtomicUsize = AtomicUsize::new(0);

    let at = |base: usize| {
        Placeholder::of_cells_for_shadow_stacks(
            MACHINE,
            base as u64,
            (cells.size as u64, cells.count),
            cells.rules,
        )
        .ok()
    };
    let (mut placeholder, mut base) = (at(0)?, 0);
    let room_offset = placeholder.room_offset() as usize;
    if within.is_some() {
        // This only finds a gap, and leaves it for the loader.
        base = Claim::new(room_offset + cells.length(), within).ok()?.0.start;
        placeholder = at(base)?;
    }
    check_file_size(placeholder.bytes().len() as u64).ok()?;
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
    // SAFETY: the library has no code and no symbols, and is closed only unused. Its name is the loader's own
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
        let start = (*link).address.wrapping_add(base + room_offset);
        // Before 2.36, glibc ignores the base if the program itself is position-independent.
        if within.is_some_and(|within| !holds(within, &(start..start + cells.length()))) {
            libc::dlclose(handle);
            return None;
        }
        (*link).name.write(0);
        Some(start)
    }
}

fn register_with_libgcc(cells: &Cells, within: Option<&Range<usize>>) -> io::Result<usize> {
    // The tables must lie near the code, so they get the first pages.
    let encode = |room: usize| {
        let first = room as u64..(room + cells.size) as u64;
        cells.rules.encode_repeated(first, cells.count, 0).map_err(io::Error::other)
    };
    let room = encode(0)?.eh_frame.len().next_multiple_of(PAGE);
    let tables = encode(room)?.eh_frame;
    let range = Claim::new(room + cells.length(), within)?;
    let (tables_at, start) = (range.0.start, range.0.start + room);
    // SAFETY: the pages are ours, and `room` is enough for the tables.
    unsafe {
        if libc::mprotect(tables_at as *mut c_void, room, libc::PROT_READ | libc::PROT_WRITE) != 0 {
            return Err(io::Error::last_os_error());
        }
        (tables_at as *mut u8).copy_from_nonoverlapping(tables.as_ptr(), tables.len());
    }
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
