//! Reserving addresses that the process's own unwinders have rules for, so that C++ exceptions,
//! `pthread_exit` and `backtrace()` pass through the code that we later map there.
//!
//! The range belongs to a placeholder library (see [`Placeholder`] for why). Where that cannot be loaded,
//! it is a mapping that is registered with libgcc. It should be large, so that a forked child can use what
//! it has inherited, and needs none of the loader's or libgcc's locks. It is only address space, which
//! costs nothing until code is mapped over it. It is never released.

use std::ffi::{CString, c_void};
use std::io::{self, Write};
use std::ops::Range;
use std::os::fd::AsRawFd;

use elf_image::{Machine, Placeholder, UnwindRules};

use super::descriptor::create_memfd;
use super::libraries::LinkMap;
use super::limits::check_file_size;
use super::page_size;
use super::space::{Reservation, ReservedRange};

/// How far apart the addresses are that we try, in search of a free range.
const SEARCH_STEP: usize = 16 << 20;

/// A range of `count` cells of `size` bytes, a whole number of pages. `rules` hold for each cell.
pub struct Cells<'a> {
    pub machine: Machine,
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
pub fn reserve(cells: &Cells, within: Option<&Range<usize>>) -> io::Result<ReservedRange> {
    let start = match load_placeholder(cells, within) {
        Some(start) => start,
        None => register_with_libgcc(cells, within)?,
    };
    // SAFETY: either function has just mapped the range, and has kept no other reference to it.
    Ok(unsafe { ReservedRange::new(start..start + cells.length()) })
}

pub(super) fn find_free_range(
    length: usize,
    within: Option<&Range<usize>>,
) -> io::Result<Reservation> {
    let Some(within) = within else { return Reservation::near(0, length, 0) };
    let highest = within.end.saturating_sub(length) / page_size() * page_size();
    let hints = (within.start..=highest).rev().step_by(SEARCH_STEP);
    let mut attempts = hints.map(|hint| Reservation::near(hint, length, 0));
    let found = attempts.find(|it| it.as_ref().map_or(true, |it| includes(within, it.addresses())));
    found.unwrap_or_else(|| Err(io::ErrorKind::AddrInUse.into()))
}

fn includes(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

fn load_placeholder(cells: &Cells, within: Option<&Range<usize>>) -> Option<usize> {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
    static LOADED: AtomicUsize = AtomicUsize::new(0);

    let at = |base: usize| {
        Placeholder::of_cells_for_shadow_stacks(
            cells.machine,
            base as u64,
            (cells.size as u64, cells.count),
            cells.rules,
        )
        .ok()
    };
    let (mut placeholder, mut base) = (at(0)?, 0);
    let room_offset = placeholder.room_offset() as usize;
    if within.is_some() {
        // This only finds a gap, and leaves it for the loader. The library is aligned to the processor's
        // largest page. If the kernel's pages are smaller, the loader maps more than it needs.
        let alignment = cells.machine.page_size() as usize;
        let spare = if alignment > page_size() { 3 * alignment } else { 0 };
        let gap = find_free_range(room_offset + cells.length() + spare, within).ok()?;
        base = gap.addresses().start.next_multiple_of(alignment);
        drop(gap);
        placeholder = at(base)?;
    }
    check_file_size(placeholder.bytes().len() as u64).ok()?;
    let mut file = create_memfd(c"perftramp")?;
    file.write_all(placeholder.bytes()).ok()?;

    // The loader identifies a library by its path, and descriptor numbers are reused. So the padding
    // makes each path unique. It must not say `self`, because a debugger opens it too.
    let process = std::fs::read_link("/proc/self").ok()?;
    let padding = "./".repeat(LOADED.fetch_add(1, Relaxed) + 3);
    let path =
        CString::new(format!("/proc/{}/fd/{padding}{}", process.display(), file.as_raw_fd()))
            .ok()?;
    // SAFETY: the library has no code and no symbols, and is closed only before it is used. Its path is
    // the loader's own copy on the heap, which we may empty. That keeps tools from opening whichever
    // file gets the descriptor's number next.
    unsafe {
        let mut link = std::ptr::null_mut::<LinkMap>();
        let handle = libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
        if handle.is_null()
            || libc::dlinfo(handle, libc::RTLD_DI_LINKMAP, (&raw mut link).cast()) != 0
        {
            libc::dlerror();
            return None;
        }
        let start = (*link).bias.wrapping_add(base + room_offset);
        // Before 2.36, glibc ignores the base if the program itself is position-independent.
        if within.is_some_and(|within| !includes(within, &(start..start + cells.length()))) {
            libc::dlclose(handle);
            return None;
        }
        ((*link).path as *mut u8).write(0);
        Some(start)
    }
}

fn register_with_libgcc(cells: &Cells, within: Option<&Range<usize>>) -> io::Result<usize> {
    // The tables must lie near the code, so they get the first pages.
    let encode = |code_offset: usize| {
        let first = code_offset as u64..(code_offset + cells.size) as u64;
        cells.rules.encode_repeated(first, cells.count, 0).map_err(io::Error::other)
    };
    let table_bytes = encode(0)?.eh_frame.len().next_multiple_of(page_size());
    let tables = encode(table_bytes)?.eh_frame;
    let range = find_free_range(table_bytes + cells.length(), within)?;
    let (tables_at, start) = (range.addresses().start, range.addresses().start + table_bytes);
    // SAFETY: `range` owns the pages, and the first `table_bytes` are enough for the tables.
    unsafe {
        if libc::mprotect(tables_at as *mut c_void, table_bytes, libc::PROT_READ | libc::PROT_WRITE)
            != 0
        {
            return Err(io::Error::last_os_error());
        }
        (tables_at as *mut u8).copy_from_nonoverlapping(tables.as_ptr(), tables.len());
    }
    std::mem::forget(range);
    // SAFETY: the function takes a terminated `.eh_frame` that is never freed. This is the copy of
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
