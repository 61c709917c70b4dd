//! Safe wrappers for the system calls that neither the standard library nor nix offers safely.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use libc::c_int;
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use perf_event_open_sys::bindings::perf_event_attr;

/// Sends `signal` to a process or, if `target` is negative, to a group. nix cannot send real-time signals.
pub fn kill(target: libc::pid_t, signal: c_int) {
    // SAFETY: the call takes no pointers, and the kernel checks both numbers.
    unsafe { libc::kill(target, signal) };
}

/// Makes this process ignore `signal`, or restores its default action. Returns whether it was ignored.
pub fn set_ignored(signal: Signal, is_ignored: bool) -> bool {
    let action = if is_ignored { SigHandler::SigIgn } else { SigHandler::SigDfl };
    // SAFETY: neither action is a handler, and this function never calls the one that it replaces.
    matches!(unsafe { signal::signal(signal, action) }, Ok(SigHandler::SigIgn))
}

/// nix can read a signal's action only by changing it, so this calls libc.
pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid sigaction. Given no new action, the call only fills in our local.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub fn block_all_signals_in_child(command: &mut Command) -> &mut Command {
    let all = SigSet::all();
    // SAFETY: this closure calls only pthread_sigmask, which POSIX allows between fork and exec.
    unsafe { command.pre_exec(move || Ok(all.thread_block()?)) }
}

/// Fails if `file` cannot be mapped as code, as on a file system that is mounted `noexec`.
pub fn try_mapping_as_code(file: &File) -> io::Result<()> {
    // SAFETY: a mapping is unsafe only to read while its file changes, and this function never reads it.
    unsafe { memmap2::MmapOptions::new().map_exec(file) }.map(drop)
}

/// Whether any other open file or mapping refers to `file`. The kernel then refuses a write lease.
pub fn is_open_elsewhere(file: File) -> bool {
    const F_SETSIG: c_int = 10;
    // While we hold the lease, whoever opens the file makes the kernel signal us. SIGURG is ignored by
    // default, unlike the usual SIGIO. The lease ends when this function closes the file.
    // SAFETY: `file` keeps the descriptor open, and neither command takes a pointer.
    let result = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK)
    };
    Errno::result(result) == Err(Errno::EWOULDBLOCK)
}

/// Raises this process's limit on open files. Call it only once the user's program has been forked.
pub fn allow_most_open_files() {
    _ = getrlimit(Resource::RLIMIT_NOFILE)
        .and_then(|(_, most)| setrlimit(Resource::RLIMIT_NOFILE, most, most));
}

/// Makes a perf event write its records to the ring buffer of another.
pub fn redirect_samples(event: &impl AsRawFd, buffer_owner: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: the references keep both descriptors open, and this request takes no pointer.
    let result = unsafe {
        perf_event_open_sys::ioctls::SET_OUTPUT(event.as_raw_fd(), buffer_owner.as_raw_fd())
    };
    Ok(Errno::result(result).map(drop)?)
}

/// Returns early on a signal. nix would need borrowed descriptors, which perf events do not offer.
pub fn wait_until_readable(descriptors: &[RawFd], timeout: Duration) {
    let mut entries: Vec<_> = descriptors
        .iter()
        .map(|&fd| libc::pollfd { fd, events: libc::POLLIN, revents: 0 })
        .collect();
    // SAFETY: the pointer and the length are those of our vector. The kernel checks the descriptors.
    unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, timeout.as_millis() as c_int) };
}

pub fn bytes_of_attributes(attributes: &perf_event_attr) -> &[u8] {
    // SAFETY: the kernel defines this structure with no padding, and all the members of each of its unions
    // have the same size. So every byte is initialised.
    unsafe {
        std::slice::from_raw_parts(std::ptr::from_ref(attributes).cast(), size_of_val(attributes))
    }
}
