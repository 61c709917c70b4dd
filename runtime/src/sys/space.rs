//! Reserved address ranges, and mapping code at chosen addresses inside one.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use memmap2::MmapMut;

/// Inaccessible pages, which are unmapped when this is dropped.
pub(super) struct Reservation(Range<usize>);

impl Reservation {
    /// The kernel uses the address `hint` if the range there is free.
    pub fn near(hint: usize, length: usize, extra_flags: libc::c_int) -> io::Result<Self> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE | extra_flags;
        // SAFETY: no caller passes MAP_FIXED, so this replaces nothing.
        let start =
            unsafe { libc::mmap(hint as *mut c_void, length, libc::PROT_NONE, flags, -1, 0) };
        checked(start).map(|()| Self(start as usize..start as usize + length))
    }

    pub fn addresses(&self) -> &Range<usize> {
        &self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: `near` has mapped the pages, and the owner of `self` has finished with them.
        unsafe { libc::munmap(self.0.start as *mut c_void, self.0.len()) };
    }
}

/// Reserved addresses that nothing uses yet.
#[derive(Default)]
pub struct ReservedRange {
    free: Range<usize>,
}

impl ReservedRange {
    /// # Safety
    /// The caller has mapped these whole pages, and gives them to the result alone.
    pub(super) unsafe fn new(free: Range<usize>) -> Self {
        Self { free }
    }

    pub fn free(&self) -> &Range<usize> {
        &self.free
    }

    /// Moves to a new `ReservedRange` the next `length` bytes, a whole number of pages.
    pub fn split_off(&mut self, length: usize) -> io::Result<Self> {
        self.take(length, 0).map(|start| Self { free: start..start + length })
    }

    /// Maps the first `head` bytes of `file` as code, and returns their address. The `tail` bytes after
    /// them are mapped for writing at addresses that stay free, so drop that mapping before the next call.
    ///
    /// The tail must follow the head. perf takes a file's lowest mapping for its start, and would
    /// otherwise look for the unwind rules in the wrong place.
    pub(super) fn map_file(
        &mut self,
        file: &File,
        head: usize,
        tail: usize,
    ) -> io::Result<(usize, Option<TailMapping>)> {
        // memmap2 cannot choose the address, and perf is not told when a mapping is moved.
        // SAFETY: `take` gives addresses that this `ReservedRange` owns, and `CodeMemory` drops the previous
        // tail before it maps a new chunk. We trust this user's other processes not to change the file.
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
        let start = self.take(head, tail)?;
        map(start, head, libc::PROT_READ | libc::PROT_EXEC, libc::MAP_PRIVATE, 0)?;
        let tail_mapping = (tail > 0).then(|| TailMapping(start + head..start + head + tail));
        if let Some(TailMapping(at)) = &tail_mapping {
            map(at.start, tail, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, head)?;
        }
        Ok((start, tail_mapping))
    }

    /// Maps a copy of `code`, a whole number of pages, as code, and returns its address.
    pub fn map_anonymous(&mut self, code: &[u8]) -> io::Result<usize> {
        let length = code.len();
        let start = self.take(length, 0)?;
        let mut pages = MmapMut::map_anon(length)?;
        pages.copy_from_slice(code);
        // SAFETY: `take` gives addresses that this `ReservedRange` owns. Once the pages have moved there,
        // `pages` must not unmap their old place. perf learns of them from the change of protection.
        unsafe {
            let (flags, at) = (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, start as *mut c_void);
            checked(libc::mremap(pages.as_mut_ptr().cast(), length, length, flags, at))?;
            std::mem::forget(pages);
            match libc::mprotect(at, length, libc::PROT_READ | libc::PROT_EXEC) {
                0 => Ok(start),
                _ => Err(io::Error::last_os_error()),
            }
        }
    }

    /// The start of `length` unused bytes, with `spare` more after them. They are used up even if
    /// mapping them fails, because that may leave a hole that other code can map.
    fn take(&mut self, length: usize, spare: usize) -> io::Result<usize> {
        if self.free.len() < length + spare {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
        }
        self.free.start += length;
        Ok(self.free.start - length)
    }
}

/// A writable mapping at addresses that a [`ReservedRange`] has not handed out yet.
pub(super) struct TailMapping(Range<usize>);

impl AsMut<[u8]> for TailMapping {
    fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: `map_file` has mapped the range for writing, and only `self` refers to it.
        unsafe { std::slice::from_raw_parts_mut(self.0.start as *mut u8, self.0.len()) }
    }
}

impl Drop for TailMapping {
    fn drop(&mut self) {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: our `ReservedRange` owns the addresses. They are replaced, not unmapped, so that it keeps them.
        unsafe {
            libc::mmap(self.0.start as *mut c_void, self.0.len(), libc::PROT_NONE, flags, -1, 0)
        };
    }
}

fn checked(mapped: *mut c_void) -> io::Result<()> {
    if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
}
