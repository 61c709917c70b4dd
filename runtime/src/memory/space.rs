//! Mapping chunks at chosen addresses, inside a range from `reserve`.

use std::ffi::c_void;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use memmap2::MmapMut;

use crate::problem::{Kind, Problem};

/// Reserved addresses that nothing uses yet.
#[derive(Default)]
pub struct Space {
    free: Range<usize>,
}

impl Space {
    /// # Safety
    /// The addresses are whole pages of ours that nothing uses, or will.
    pub(super) unsafe fn new(free: Range<usize>) -> Self {
        Self { free }
    }

    pub fn free(&self) -> &Range<usize> {
        &self.free
    }

    /// Hands over the next `length` bytes, a whole number of pages.
    pub fn split_off(&mut self, length: usize) -> io::Result<Self> {
        self.take(length, 0).map(|start| Self { free: start..start + length })
    }

    /// Maps the first `head` bytes of `file` to run, and returns their address. The `tail` bytes after
    /// them are mapped for writing, at addresses that are only lent: drop that mapping before the next
    /// call.
    ///
    /// The tail cannot lie just anywhere. perf takes a file's lowest mapping for its start, and would
    /// look for the unwind rules in the wrong place.
    pub fn map_file(
        &mut self,
        file: &File,
        head: usize,
        tail: usize,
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
        let start = self.take(head, tail)?;
        map(start, head, libc::PROT_READ | libc::PROT_EXEC, libc::MAP_PRIVATE, 0)?;
        let lent = (tail > 0).then(|| Lent(start + head..start + head + tail));
        if let Some(Lent(at)) = &lent {
            map(at.start, tail, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED, head)?;
        }
        Ok((start, lent))
    }

    /// Maps a copy of `code`, a whole number of pages, to run, and returns its address.
    pub fn map_anonymous(&mut self, code: &[u8]) -> Result<usize, Problem> {
        let length = code.len();
        let placed = self.take(length, 0).and_then(|start| {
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
    fn take(&mut self, length: usize, spare: usize) -> io::Result<usize> {
        if self.free.len() < length + spare {
            return Err(io::Error::from_raw_os_error(libc::ENOMEM));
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
