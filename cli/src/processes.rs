//! What `/proc` says about processes.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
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
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// A line of `/proc/PID/status`, such as `PPid`. A thread's id will do as well.
pub fn status(pid: u32, key: &str) -> Option<String> {
    let text = fs::read(format!("/proc/{pid}/status")).ok()?;
    let text = String::from_utf8_lossy(&text);
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    Some(value.trim().to_owned())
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
    let maps = fs::read(format!("/proc/{pid}/maps"))?;
    let maps = String::from_utf8_lossy(&maps);
    Ok(maps.lines().filter_map(|line| Some(line.rsplit_once('/')?.1.to_owned())).collect())
}

/// `root`, then its living descendants, without this process.
pub fn family(root: u32) -> Vec<u32> {
    let parent = |pid| Some((pid, status(pid, "PPid")?.parse::<u32>().ok()?));
    let mut others: Vec<_> =
        all().filter(|&pid| pid != std::process::id()).filter_map(parent).collect();
    let (mut family, mut next) = (vec![root], 0);
    while let Some(&member) = family.get(next) {
        let children = others.extract_if(.., |(_, parent)| *parent == member);
        family.extend(children.map(|(pid, _)| pid).filter(|&pid| is_alive(pid)));
        next += 1;
    }
    family
}
