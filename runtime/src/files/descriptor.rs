//! Keeping our descriptors out of the program's way.
//!
//! A low number would change what the program's next `open` returns, and a daemon that closes 0 to 2
//! would print into our file. So we move each descriptor to a high number. It stays below the limit on
//! open files: that limit belongs to the program, and raising it even for a moment would be visible to
//! other threads and to the children that they start.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

/// Where our descriptors start if the limit allows. The kernel's table grows to the highest number in
/// use, and each fork copies it, so this is no higher than it needs to be.
const PREFERRED_START: libc::rlim_t = 500;
/// More descriptors than we ever hold at once.
const MOST_HELD: libc::rlim_t = 12;
const FIRST_AFTER_STANDARD_STREAMS: libc::rlim_t = 3;

pub fn out_of_the_way(file: File) -> io::Result<File> {
    let limit =
        crate::limits::get(libc::RLIMIT_NOFILE).map_or(libc::RLIM_INFINITY, |it| it.rlim_cur);
    let start =
        limit.saturating_sub(MOST_HELD).clamp(FIRST_AFTER_STANDARD_STREAMS, PREFERRED_START);
    duplicate(&file, start).or_else(|_| duplicate(&file, FIRST_AFTER_STANDARD_STREAMS))
}

fn duplicate(file: &File, lowest: libc::rlim_t) -> io::Result<File> {
    // SAFETY: fcntl takes plain values here.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, lowest) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the kernel has just made this descriptor, so nobody else owns it.
        moved => Ok(unsafe { File::from_raw_fd(moved) }),
    }
}
