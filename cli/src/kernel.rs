//! What the kernel lets this user sample. It is asked, because capabilities, seccomp filters and
//! distributors' patches all have a say beside `perf_event_paranoid`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};

use anyhow::{Result, bail};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    UserAndKernel,
    UserOnly,
}

pub fn access() -> Result<Access> {
    if open_clock(Access::UserAndKernel).is_ok() {
        return Ok(Access::UserAndKernel);
    }
    match open_clock(Access::UserOnly) {
        Ok(()) => Ok(Access::UserOnly),
        Err(error) => bail!(refusal(&error, paranoia())),
    }
}

fn refusal(error: &io::Error, paranoia: Option<i32>) -> String {
    match paranoia {
        None => format!(
            "this kernel has no perf events ({error}); use one built with CONFIG_PERF_EVENTS"
        ),
        Some(level @ 3..) => format!(
            "perf_event_paranoid is {level}, which keeps this user from profiling; \
             run `sudo sysctl kernel.perf_event_paranoid=2`"
        ),
        Some(level) => format!(
            "the kernel refuses perf events ({error}) although perf_event_paranoid is {level}, so \
             a seccomp filter or a security module forbids them; start a container with \
             `--cap-add PERFMON`"
        ),
    }
}

/// The value of `kernel.perf_event_paranoid`.
pub fn paranoia() -> Option<i32> {
    fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").ok()?.trim().parse().ok()
}

/// Whether this user sees the addresses of the kernel's symbols, without which perf cannot name them.
pub fn symbols_are_visible() -> bool {
    File::open("/proc/kallsyms").is_ok_and(|file| {
        let mut lines = BufReader::new(file).lines().map_while(Result::ok);
        let code = lines.find(|line| line.contains(" T "));
        code.is_some_and(|line| !line.starts_with("0000000000000000"))
    })
}

/// Opens the `cpu-clock` event on this process, and closes it again.
fn open_clock(access: Access) -> io::Result<()> {
    /// The first published form of `struct perf_event_attr`, which every kernel accepts.
    #[repr(C)]
    #[derive(Default)]
    struct Attributes {
        kind: u32,
        size: u32,
        config_to_read_format: [u64; 4],
        flags: u64,
        wakeup_to_config1: [u64; 2],
    }
    const SOFTWARE: u32 = 1;
    const DISABLED: u64 = 1;
    const EXCLUDE_KERNEL: u64 = 1 << 5;

    let attributes = Attributes {
        kind: SOFTWARE,
        size: size_of::<Attributes>() as u32,
        flags: DISABLED | if access == Access::UserOnly { EXCLUDE_KERNEL } else { 0 },
        ..Attributes::default()
    };
    // SAFETY: the attributes outlive the call and state their own size; the descriptor is ours.
    unsafe {
        match libc::syscall(libc::SYS_perf_event_open, &attributes, 0, -1, -1, 0_u64) {
            -1 => return Err(io::Error::last_os_error()),
            descriptor => libc::close(descriptor as libc::c_int),
        };
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_sysctl_is_the_remedy_only_when_it_is_the_cause() {
        let denied = io::Error::from_raw_os_error(libc::EACCES);
        assert!(refusal(&denied, Some(4)).contains("sysctl kernel.perf_event_paranoid=2"));
        assert!(!refusal(&denied, Some(2)).contains("sysctl"));
    }
}
