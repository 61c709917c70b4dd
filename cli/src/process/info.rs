//! What `/proc` says about processes.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::{fs, io};

use anyhow::{Result, bail};

/// The user that we run as.
pub fn user() -> u32 {
    // SAFETY: geteuid has no preconditions.
    unsafe { libc::geteuid() }
}

pub fn owner(pid: u32) -> Option<u32> {
    fs::metadata(format!("/proc/{pid}")).ok().map(|folder| folder.uid())
}

pub fn all() -> impl Iterator<Item = u32> {
    numbers_in("/proc")
}

fn numbers_in(folder: &str) -> impl Iterator<Item = u32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A line of `/proc/PID/status`, such as `PPid`. A thread's id will do as well.
pub fn status(pid: u32, key: &str) -> Option<String> {
    let text = fs::read(format!("/proc/{pid}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
}

pub fn parent(pid: u32) -> Option<u32> {
    status(pid, "PPid")?.parse().ok()
}

pub fn threads(pid: u32) -> Vec<u32> {
    numbers_in(&format!("/proc/{pid}/task")).collect()
}

/// Whether a thread has ended. The main thread stays listed for as long as any other lives.
pub fn has_ended(thread: u32) -> bool {
    status(thread, "State").is_none_or(|state| state.starts_with(['Z', 'X']))
}

/// The main thread or, if that has left by `pthread_exit`, another.
pub fn living_thread(pid: u32) -> u32 {
    let others = std::iter::once_with(|| threads(pid)).flatten();
    std::iter::once(pid).chain(others).find(|&thread| !has_ended(thread)).unwrap_or(pid)
}

/// The path of a file in `/proc/PID`. Most of those of a main thread that has ended are empty.
pub fn path(pid: u32, name: &str) -> PathBuf {
    format!("/proc/{}/{name}", living_thread(pid)).into()
}

/// Takes a lock of this `kind`, `LOCK_SH` or `LOCK_EX`, until the file is closed. The kernel lets go of it
/// however this program ends.
pub fn try_lock(file: &fs::File, kind: libc::c_int) -> bool {
    // SAFETY: flock takes plain values.
    unsafe { libc::flock(file.as_raw_fd(), kind | libc::LOCK_NB) == 0 }
}

/// For a number that the user has given.
pub fn refuse_thread(pid: u32) -> Result<()> {
    match status(pid, "Tgid").filter(|owner| *owner != pid.to_string()) {
        Some(owner) => bail!("{pid} is a thread of process {owner}; give that number"),
        None => Ok(()),
    }
}

/// A process that only waits for its parent to collect it is not alive.
pub fn is_alive(pid: u32) -> bool {
    let Some(id) = i32::try_from(pid).ok().filter(|&id| id > 0) else { return false };
    // SAFETY: signal 0 is not sent; it only asks. It also finds a process that /proc hides.
    let exists = unsafe { libc::kill(id, 0) == 0 }
        || io::Error::last_os_error().raw_os_error() != Some(libc::ESRCH);
    let is_zombie = || {
        status(pid, "State").is_some_and(|state| state.starts_with('Z'))
            && status(pid, "Threads").is_some_and(|count| count == "1")
    };
    exists && !is_zombie()
}

/// The names, without folders, of the files that the process maps.
pub fn mapped_names(pid: u32) -> io::Result<BTreeSet<String>> {
    let maps = fs::read(path(pid, "maps"))?;
    let maps = String::from_utf8_lossy(&maps);
    Ok(maps.lines().filter_map(|line| Some(line.rsplit_once('/')?.1.to_owned())).collect())
}

/// A process and its descendants, which stay so when their parents end. This process is never among them.
pub struct Descendants {
    members: BTreeSet<u32>,
    /// Every process that has been looked at, so that each is read only once.
    known: BTreeSet<u32>,
}

impl Descendants {
    pub fn of(root: u32) -> Self {
        let mut descendants =
            Self { members: [root].into(), known: [root, std::process::id()].into() };
        descendants.update();
        descendants
    }

    pub fn update(&mut self) -> &BTreeSet<u32> {
        let living: BTreeSet<_> = all().collect();
        let with_parent = |&pid| Some((pid, parent(pid)?));
        let mut new: Vec<_> = living.difference(&self.known).filter_map(with_parent).collect();
        while let Some(index) = new.iter().position(|(_, parent)| self.members.contains(parent)) {
            self.members.insert(new.swap_remove(index).0);
        }
        self.members.retain(|pid| living.contains(pid));
        self.known = living;
        &self.members
    }
}

/// `root`, then its living descendants, without this process.
pub fn family(root: u32) -> Vec<u32> {
    let others =
        Descendants::of(root).members.into_iter().filter(|&pid| pid != root && is_alive(pid));
    std::iter::once(root).chain(others).collect()
}
