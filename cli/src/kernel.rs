//! What the kernel lets this user's perf sample. We try it, because capabilities, seccomp filters and
//! distributions' patches all have a say beside `perf_event_paranoid`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};
use std::str::FromStr;

use anyhow::{Result, bail};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    UserAndKernel,
    UserOnly,
}

/// perf may do all that we may, and more if its file has capabilities. Asking it takes longer.
pub fn access() -> Result<Access> {
    if open_clock(Access::UserAndKernel).is_ok() || perf_can_count("cpu-clock:k") {
        return Ok(Access::UserAndKernel);
    }
    match open_clock(Access::UserOnly) {
        Err(error) if !perf_can_count("cpu-clock:u") => bail!(refusal(&error, paranoia())),
        _ => Ok(Access::UserOnly),
    }
}

fn perf_can_count(event: &str) -> bool {
    let mut perf = Command::new("perf");
    perf.args(["stat", "--field-separator=;", "--event", event, "--", "/bin/sh", "-c", ":"]);
    perf.stdin(Stdio::null()).output().is_ok_and(|output| {
        // The line is COUNT;UNIT;EVENT;... If perf falls back to another event, it changes the name.
        String::from_utf8_lossy(&output.stderr).lines().any(|line| {
            let has_count = line.starts_with(|first: char| first.is_ascii_digit());
            has_count && line.split(';').nth(2) == Some(event)
        })
    })
}

fn refusal(error: &io::Error, paranoia: Option<i32>) -> String {
    match (error.raw_os_error(), paranoia) {
        (_, None) => format!(
            "this kernel has no perf events ({error}); use one built with CONFIG_PERF_EVENTS"
        ),
        (Some(libc::EACCES), Some(level @ 3..)) => format!(
            "perf_event_paranoid is {level}, at which profiling needs CAP_SYS_ADMIN, and CAP_PERFMON \
             is not enough; run `sudo sysctl kernel.perf_event_paranoid=2`, on the host if this is a \
             container"
        ),
        (Some(libc::EACCES), Some(level)) => format!(
            "the kernel refuses perf events ({error}) although perf_event_paranoid is {level}, so a \
             security module such as SELinux forbids them; allow perf_event in its policy"
        ),
        (Some(libc::EPERM | libc::ENOSYS), Some(level @ ..=2)) => format!(
            "the kernel refuses perf events ({error}) although perf_event_paranoid is {level}, so a \
             seccomp filter forbids them; start a container with `--cap-add PERFMON`"
        ),
        (Some(libc::EPERM | libc::ENOSYS), Some(level)) => format!(
            "a seccomp filter forbids perf events ({error}), and perf_event_paranoid is {level}; start \
             a container with `--cap-add PERFMON`, and run `sudo sysctl \
             kernel.perf_event_paranoid=2` on the host"
        ),
        _ => format!("cannot open a perf event: {error}; check that `perf stat true` works"),
    }
}

/// The value of the sysctl `kernel.NAME`.
pub fn setting<T: FromStr>(name: &str) -> Option<T> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

pub fn paranoia() -> Option<i32> {
    setting("perf_event_paranoid")
}

pub fn online_cpus() -> u64 {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u64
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

    #[test]
    fn a_capability_is_the_whole_remedy_only_where_it_is_enough() {
        let advice = |errno, level| refusal(&io::Error::from_raw_os_error(errno), Some(level));
        assert!(advice(libc::EPERM, 2).ends_with("`--cap-add PERFMON`"));
        assert!(advice(libc::EPERM, 3).contains("`--cap-add PERFMON`, and run `sudo sysctl"));
        for (errno, level) in [(libc::EACCES, 2), (libc::EACCES, 3), (libc::EMFILE, 2)] {
            assert!(!advice(errno, level).contains("--cap-add"));
        }
    }
}
