//! What an interruption does to each system call.
//!
//! Stopping a thread ends its system call as a signal would. The kernel repeats most calls afterwards. But
//! one that has transferred some of its bytes returns the short count, which many programs take for all.
//! We never stop a thread that we see blocked in such a call. A running thread may enter one just as we
//! stop it, and then its detour ends by transferring the [`Remainder`].

use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};

use crate::process::handle::{Process, SystemCall};

/// The calls that wait for the outside world, and have done nothing when they are interrupted.
const WAITS: &[i64] = &[
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_clock_nanosleep,
    libc::SYS_connect,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_epoll_wait,
    libc::SYS_fcntl,
    libc::SYS_flock,
    libc::SYS_futex,
    libc::SYS_mq_timedreceive,
    libc::SYS_msgrcv,
    libc::SYS_nanosleep,
    libc::SYS_openat,
    libc::SYS_pause,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_restart_syscall,
    libc::SYS_rt_sigsuspend,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_select,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_wait4,
    libc::SYS_waitid,
];

/// The most entries that the kernel takes in an array of `struct iovec`.
const MOST_BUFFERS: u64 = 1024;
/// The offsets of `msg_iov` and `msg_iovlen` in `struct msghdr`, and its size in words.
const MESSAGE_BUFFERS: u64 = 16;
const MESSAGE_BUFFER_COUNT: u64 = 24;
const MESSAGE_WORDS: u64 = 7;

/// Whether a thread that is blocked in `call` can be stopped without losing anything.
pub fn can_be_interrupted(call: SystemCall) -> bool {
    WAITS.contains(&call.number) && !waits_for_all(call)
}

/// Whether `call`, which the kernel has ended with `EINTR`, should be repeated instead. One whose time
/// limit is an argument is not: it would start counting again, and make the program's timers late.
pub fn should_be_repeated(call: SystemCall) -> bool {
    let [_, _, third, fourth, ..] = call.arguments;
    match call.number {
        libc::SYS_epoll_wait | libc::SYS_epoll_pwait => (fourth as i32) < 0,
        libc::SYS_epoll_pwait2 | libc::SYS_semtimedop => fourth == 0,
        libc::SYS_rt_sigtimedwait => third == 0,
        // These end in this way on a socket that has a time limit.
        libc::SYS_write | libc::SYS_writev | libc::SYS_sendto | libc::SYS_sendmsg => true,
        number => WAITS.contains(&number) && number != libc::SYS_restart_syscall,
    }
}

fn waits_for_all(call: SystemCall) -> bool {
    receive_flags(call).is_some_and(|flags| flags & libc::MSG_WAITALL != 0)
}

fn receive_flags(call: SystemCall) -> Option<i32> {
    match call.number {
        libc::SYS_recvfrom => Some(call.arguments[3] as i32),
        libc::SYS_recvmsg => Some(call.arguments[2] as i32),
        _ => None,
    }
}

/// The system call that transfers what an interrupted one has not.
pub struct Remainder {
    call: SystemCall,
    /// For a call that takes an array of buffers: the address and the length of each.
    buffers: Vec<[u64; 2]>,
}

impl Remainder {
    /// `None` if `call` is complete after `done` bytes, or is expected to return short counts.
    pub fn of(process: &Process, mut call: SystemCall, done: u64) -> Option<Self> {
        let [descriptor, second, third, ..] = call.arguments;
        let is_whole_transfer = match call.number {
            libc::SYS_read => is_endless_device(process, descriptor),
            libc::SYS_recvfrom | libc::SYS_recvmsg => {
                waits_for_all(call)
                    && receive_flags(call)? & libc::MSG_PEEK == 0
                    && is_stream_socket(process, descriptor)
            }
            _ => true,
        };
        let mut buffers = Vec::new();
        match call.number {
            _ if !is_whole_transfer => return None,
            libc::SYS_read | libc::SYS_write | libc::SYS_sendto | libc::SYS_recvfrom => {
                [call.arguments[1], call.arguments[2]] = rest_of([second, third], done)?;
                // The peer's address has been dealt with.
                call.arguments[4..].fill(0);
            }
            libc::SYS_getrandom => {
                [call.arguments[0], call.arguments[1]] = rest_of([descriptor, second], done)?;
            }
            // The kernel has advanced the file's offset.
            libc::SYS_sendfile => [_, call.arguments[3]] = rest_of([0, call.arguments[3]], done)?,
            libc::SYS_writev => buffers = remaining_buffers(process, second, third, done)?,
            libc::SYS_sendmsg | libc::SYS_recvmsg => {
                let array = process.read_word(second + MESSAGE_BUFFERS).ok()?;
                let count = process.read_word(second + MESSAGE_BUFFER_COUNT).ok()?;
                buffers = remaining_buffers(process, array, count, done)?;
            }
            _ => return None,
        }
        Some(Self { call, buffers })
    }

    /// The call, and the words that it needs to find at `address`. Their number does not depend on that.
    pub fn placed_at(&self, address: u64) -> (SystemCall, Vec<u64>) {
        let (mut call, mut words, count) = (self.call, Vec::new(), self.buffers.len() as u64);
        if call.number == libc::SYS_writev {
            [call.arguments[1], call.arguments[2]] = [address, count];
        } else if count > 0 {
            // The address and the control data went with the first part.
            call.arguments[1] = address;
            words.extend([0, 0, address + 8 * MESSAGE_WORDS, count, 0, 0, 0]);
        }
        words.extend(self.buffers.as_flattened());
        (call, words)
    }
}

fn rest_of([address, length]: [u64; 2], done: u64) -> Option<[u64; 2]> {
    (done < length).then(|| [address + done, length - done])
}

fn remaining_buffers(
    process: &Process,
    array: u64,
    count: u64,
    mut done: u64,
) -> Option<Vec<[u64; 2]>> {
    let mut remaining = Vec::new();
    for entry in (0..count.min(MOST_BUFFERS)).map(|index| array + 16 * index) {
        let buffer = [process.read_word(entry).ok()?, process.read_word(entry + 8).ok()?];
        remaining.extend(rest_of(buffer, done));
        done = done.saturating_sub(buffer[1]);
    }
    Some(remaining).filter(|remaining| !remaining.is_empty())
}

/// `/dev/zero`, `/dev/random` and `/dev/urandom` fill any buffer, unless they are interrupted.
fn is_endless_device(process: &Process, descriptor: u64) -> bool {
    fs::metadata(process.path(&format!("fd/{}", descriptor as i32))).is_ok_and(|file| {
        file.file_type().is_char_device()
            && [5, 8, 9].map(|it| libc::makedev(1, it)).contains(&file.rdev())
    })
}

/// On any other socket, a short count is the end of a datagram.
fn is_stream_socket(process: &Process, descriptor: u64) -> bool {
    let path = process.path(&format!("fd/{}", descriptor as i32));
    let Ok(path) = std::ffi::CString::new(path.into_os_string().into_encoded_bytes()) else {
        return false;
    };
    let (attribute, mut name) = (c"system.sockprotoname", [0_u8; 32]);
    // SAFETY: both strings end in NUL, and the length is that of the buffer.
    unsafe {
        libc::getxattr(path.as_ptr(), attribute.as_ptr(), name.as_mut_ptr().cast(), name.len())
    };
    ["TCP", "MPTCP", "UNIX-STREAM"].iter().any(|protocol| name.starts_with(protocol.as_bytes()))
}
