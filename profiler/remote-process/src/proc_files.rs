//! What `/proc` says about processes and threads. Nothing here needs permission to trace them.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::ops::RangeInclusive;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};
use std::{fs, io};

use anyhow::{Result, bail};
use common::signals::mask_of;
use common::title;
use log::{Level, debug, log};
use nix::errno::Errno;
use nix::sys::signal::kill;
use nix::unistd::{Pid, geteuid};
use procfs::FromRead;
use procfs::process::{MMapPath, MemoryMap, MemoryMaps, Stat, StatFlags, Status};
use rustix::time::{ClockId, clock_gettime};

/// The user that this command runs as.
pub fn user() -> u32 {
    geteuid().as_raw()
}

/// Whether `/proc` knows processes by the same ids as we do. It does not after `unshare --pid` alone.
pub fn is_proc_ours() -> bool {
    let own_id = std::process::id().to_string();
    std::fs::read_link("/proc/self").is_ok_and(|target| target == Path::new(&own_id))
}

pub fn all() -> impl Iterator<Item = u32> {
    ids_in("/proc")
}

pub fn threads(pid: u32) -> impl Iterator<Item = u32> {
    ids_in(&format!("/proc/{pid}/task"))
}

/// procfs would open each entry too, which is too slow for polling.
fn ids_in(folder: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Parses a file of `/proc`. The names in it can be any bytes, but procfs accepts only UTF-8.
pub fn parse<T: FromRead>(path: impl AsRef<Path>) -> io::Result<T> {
    T::from_read(String::from_utf8_lossy(&fs::read(path)?).as_bytes()).map_err(io::Error::other)
}

/// Callers take `None` to mean that the process has ended, so any other reason goes to the log.
fn parse_unless_ended<T: FromRead>(path: &str) -> Option<T> {
    match parse(path) {
        Ok(parsed) => Some(parsed),
        Err(error) => {
            log_unless_ended(path, &error);
            None
        }
    }
}

pub(crate) fn means_ended(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH))
}

/// These files are polled, so only the first failure is in the debug log.
pub(crate) fn log_unless_ended(path: &str, error: &io::Error) {
    static HAS_FAILED: AtomicBool = AtomicBool::new(false);
    if means_ended(error) {
        return;
    }
    let level = if HAS_FAILED.swap(true, Relaxed) { Level::Trace } else { Level::Debug };
    log!(level, "cannot read {path}: {error}");
}

/// The status of a process or of a thread.
pub fn status(id: u32) -> Option<Status> {
    parse_unless_ended(&format!("/proc/{id}/status"))
}

fn stat(thread: u32) -> Option<Stat> {
    parse_unless_ended(&format!("/proc/{thread}/task/{thread}/stat"))
}

/// The CPU time that a process has used outside the kernel. It is known until the process has been waited for.
pub fn user_time(pid: u32) -> Option<Duration> {
    let stat: Stat = parse_unless_ended(&format!("/proc/{pid}/stat"))?;
    Some(duration_of_ticks(stat.utime))
}

fn duration_of_ticks(ticks: u64) -> Duration {
    Duration::from_secs(ticks) / procfs::ticks_per_second() as u32
}

/// The kilobytes of the process's executable mappings, which change when it starts a program or loads a library.
pub fn code_size(pid: u32) -> Option<u64> {
    let status = status(pid)?;
    Some(status.vmexe? + status.vmlib?)
}

/// When the process started, rounded up to the kernel's clock tick.
pub fn start_time(pid: u32) -> Option<SystemTime> {
    SystemTime::now().checked_sub(*age(pid)?.start())
}

/// The least and the most time since a thread or a process started. The kernel gives that only in its clock ticks.
pub fn age(id: u32) -> Option<RangeInclusive<Duration>> {
    let start = stat(id)?.starttime;
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).ok()?;
    let since = |ticks| uptime.saturating_sub(duration_of_ticks(ticks));
    Some(since(start + 1)..=since(start))
}

/// The system's name for a thread.
pub fn thread_name(pid: u32, tid: u32) -> Option<Vec<u8>> {
    let mut names = title::ThreadNames::default();
    let mut name_of = |tid| {
        let line = fs::read(format!("/proc/{pid}/task/{tid}/comm")).ok()?;
        Some(names.without_arguments(pid, tid, line.strip_suffix(b"\n")?).to_vec())
    };

    let main_name = name_of(pid);
    if tid == pid { main_name } else { name_of(tid) }
}

/// The id that a process or a thread knows itself by, which differs in a container.
pub fn id_in_own_namespace(id: u32) -> u32 {
    status(id).and_then(|status| status.nspid?.pop()).map_or(id, |own| own as u32)
}

pub fn parent(pid: u32) -> Option<u32> {
    stat(pid).map(|stat| stat.ppid as u32)
}

/// Whether a thread has ended, or is ending. The main thread stays listed for as long as any other lives.
pub fn has_ended(thread: u32) -> bool {
    stat(thread).is_none_or(|stat| stat.flags & StatFlags::PF_EXITING.bits() != 0)
}

/// Whether any of a process's threads is running, or waiting for a CPU.
pub fn wants_cpu(pid: u32) -> bool {
    threads(pid).filter_map(stat).any(|stat| stat.state == 'R')
}

/// Whether a process will run no more code. It can take a while after that to free its memory.
pub fn is_exiting(pid: u32) -> bool {
    // The kernel ends the other threads of an exiting process with SIGKILL.
    let ending = (StatFlags::PF_EXITING | StatFlags::PF_SIGNALED).bits();
    let is_ending =
        |stat: Stat| stat.flags & ending != 0 || stat.signal & mask_of(libc::SIGKILL) != 0;
    threads(pid).filter_map(stat).all(is_ending)
}

/// The main thread or, if that has called `pthread_exit`, another.
pub fn living_thread(pid: u32) -> u32 {
    if has_ended(pid) {
        threads(pid).find(|&thread| !has_ended(thread)).unwrap_or(pid)
    } else {
        pid
    }
}

/// The path of a file in `/proc/PID`. Most files of a main thread that has ended are empty, so the path
/// may be that of another thread.
pub fn path(pid: u32, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", living_thread(pid)).into()
}

/// The path by which this command reaches what the process calls `file`.
pub fn in_root_of(pid: u32, file: &Path) -> PathBuf {
    path(pid, "root").join(file.strip_prefix("/").unwrap_or(file))
}

/// The words of a process's command line.
pub fn arguments(pid: u32) -> Vec<OsString> {
    let line = fs::read(path(pid, "cmdline")).unwrap_or_default();
    let mut words: Vec<_> = line.split(|&byte| byte == 0).map(OsStr::from_bytes).collect();
    while words.last().is_some_and(|word| word.is_empty()) {
        words.pop();
    }
    words.into_iter().map(OsString::from).collect()
}

/// The program that a process runs, with its script or module but without its arguments.
pub fn title(pid: u32) -> String {
    let executable = fs::read_link(path(pid, "exe")).unwrap_or_default();
    title::of_process(&arguments(pid), &executable)
}

/// Fails if an id that the user has given is that of a thread.
pub fn ensure_not_thread(pid: u32) -> Result<()> {
    match status(pid).map(|status| status.tgid as u32).filter(|&process| process != pid) {
        Some(process) => {
            bail!("{pid} is a thread of process {process}; give the process id instead")
        }
        None => Ok(()),
    }
}

/// A zombie, which only waits for its parent to collect it, is not alive.
pub fn is_alive(pid: u32) -> bool {
    let Some(id) = i32::try_from(pid).ok().filter(|&id| id > 0) else { return false };
    // This sends no signal. It also finds a process that /proc hides from this user.
    kill(Pid::from_raw(id), None) != Err(Errno::ESRCH)
        && !stat(pid).is_some_and(|stat| is_zombie(&stat))
}

/// A main thread that has ended has the same state while other threads still run.
fn is_zombie(stat: &Stat) -> bool {
    stat.state == 'Z' && stat.num_threads == 1
}

/// The status that `wait` will give the parent of a process that has ended.
pub fn status_of_zombie(pid: u32) -> Option<i32> {
    stat(pid).filter(is_zombie)?.exit_code
}

pub fn memory_maps(pid: u32) -> io::Result<Vec<MemoryMap>> {
    parse(path(pid, "maps")).map(|maps: MemoryMaps| maps.0)
}

/// The name, without its folder, of the file that is mapped.
pub fn mapped_name(map: &MemoryMap) -> Option<String> {
    let MMapPath::Path(path) = &map.pathname else { return None };
    Some(path.file_name()?.to_string_lossy().into_owned())
}

pub fn mapped_names(pid: u32) -> io::Result<BTreeSet<String>> {
    Ok(memory_maps(pid)?.iter().filter_map(mapped_name).collect())
}

/// A variable of the environment that the process was started with.
pub fn variable(pid: u32, name: &str) -> Option<OsString> {
    let process = procfs::process::Process::new_with_root(path(pid, ""));
    match process.and_then(|process| process.environ()) {
        Ok(mut environment) => environment.remove(OsStr::new(name)),
        Err(error) => {
            debug!("process {pid}: cannot read its value of {name}: {error}");
            None
        }
    }
}
