//! Keeping our descriptors out of the host's way.
//!
//! A low number would change what the host's next `open` returns, and a daemon that closes 0 to 2 would
//! print into our file. Best is a number just past the host's soft limit: there it takes up none of the
//! host's own, and loops that list or close "every" descriptor do not reach it.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};

/// More than we ever hold at once.
const ROOM: libc::rlim_t = 16;
/// A process with a lower limit may still have inherited descriptors up to this one.
const USUAL_LIMIT: libc::rlim_t = 1024;
/// The kernel's table grows to the highest number in use, and each fork copies it.
const HIGHEST: libc::rlim_t = 1 << 15;
/// Where the limit cannot be passed.
const HIGH: libc::rlim_t = 500;

pub fn out_of_the_way(file: File) -> io::Result<File> {
    let moved = past_the_limit(&file).or_else(|| duplicate(&file, HIGH));
    moved.or_else(|| duplicate(&file, 3)).ok_or_else(io::Error::last_os_error)
}

fn past_the_limit(file: &File) -> Option<File> {
    let limit = crate::limits::get(libc::RLIMIT_NOFILE)?;
    let lowest = limit.rlim_cur.max(USUAL_LIMIT);
    if lowest > HIGHEST || lowest + ROOM > limit.rlim_max {
        return None;
    }
    // SAFETY: both calls take a valid limit, and the second puts back what the first changed.
    unsafe {
        libc::setrlimit(libc::RLIMIT_NOFILE, &libc::rlimit { rlim_cur: lowest + ROOM, ..limit });
        let moved = duplicate(file, lowest);
        libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        moved
    }
}

fn duplicate(file: &File, lowest: libc::rlim_t) -> Option<File> {
    // SAFETY: on success the new descriptor is ours alone.
    unsafe {
        let moved = libc::fcntl(file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, lowest);
        (moved >= 0).then(|| File::from_raw_fd(moved))
    }
}
