//! The files that a profiled process leaves behind: where they are, and whose they are.

mod files_of_run;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::{env, io};

pub use self::files_of_run::FilesOfRun;
use crate::process;

/// Where perf looks for maps, whatever `TMPDIR` says.
pub const MAP_FOLDER: &str = "/tmp";

pub fn map_path(pid: u32) -> PathBuf {
    format!("{MAP_FOLDER}/perf-{pid}.map").into()
}

/// Where the runtime puts every file but the map.
pub fn folder() -> PathBuf {
    env::var_os("PERFTRAMP_DIR").filter(|path| !path.is_empty()).unwrap_or(MAP_FOLDER.into()).into()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Map,
    Dump,
    /// What `perf inject` makes of one function in a dump.
    Jitted,
    Image,
    Tree,
    /// The mark that an interpreter has given its advice for one run of perf, whose id it carries.
    Advised,
}

/// What a file of this name is, and the process that it was made for.
pub fn parse(name: &str) -> Option<(Kind, u32)> {
    let between = |prefix, suffix| name.strip_prefix(prefix)?.strip_suffix(suffix);
    let before_tag = |prefix, suffix, allowed: fn(&u8) -> bool| {
        let (pid, tag): (&str, &str) = between(prefix, suffix)?.split_once('-')?;
        (!tag.is_empty() && tag.as_bytes().iter().all(allowed)).then_some(pid)
    };
    let pids = [
        (Kind::Map, between("perf-", ".map")),
        (Kind::Dump, between("jit-", ".dump")),
        (Kind::Jitted, before_tag("jitted-", ".so", u8::is_ascii_digit)),
        (Kind::Image, before_tag("perftramp-", ".so", u8::is_ascii_alphanumeric)),
        (Kind::Tree, before_tag("perftramp-", ".tree", u8::is_ascii_alphanumeric)),
        (Kind::Advised, before_tag("perftramp-", ".advised", u8::is_ascii_digit)),
    ];
    let (kind, pid) = pids.into_iter().find_map(|(kind, pid)| Some((kind, pid?)))?;
    Some((kind, pid.parse().ok().filter(|number: &u32| number.to_string() == pid)?))
}

/// Each such file in `folder`.
pub fn in_folder(folder: &Path) -> impl Iterator<Item = ((Kind, u32), PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((parse(entry.file_name().to_str()?)?, entry.path())))
}

/// Each such file in the folders where they are made under the present settings.
fn in_folders() -> impl Iterator<Item = ((Kind, u32), PathBuf)> {
    let folders = [MAP_FOLDER.into(), folder()].map(|folder| folder.canonicalize());
    let folders: BTreeSet<_> = folders.into_iter().flatten().collect();
    folders.into_iter().flat_map(|folder| in_folder(&folder))
}

/// Of the files that are `chosen`, those that are this user's, that were made for a process that has
/// ended, and that no living process uses.
pub fn abandoned(chosen: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let is_own = |path: &Path| {
        fs::symlink_metadata(path).is_ok_and(|it| it.is_file() && it.uid() == process::user())
    };
    let mut files: Vec<_> = in_folders()
        .filter(|((_, pid), path)| chosen(path) && is_own(path) && !process::is_alive(*pid))
        .map(|(_, path)| path)
        .collect();
    if !files.is_empty() {
        let mapped = mapped_names();
        files.retain(|path| {
            !path.file_name().is_some_and(|it| mapped.contains(it)) && !is_open(path)
        });
    }
    files.sort();
    files
}

/// The names of our kind among the files that any process maps. A child maps its ancestors' images.
fn mapped_names() -> BTreeSet<OsString> {
    let mut names = BTreeSet::new();
    for pid in process::all() {
        let mapped = process::mapped_names(pid).unwrap_or_default().into_iter();
        names.extend(mapped.filter(|name| parse(name).is_some()).map(OsString::from));
    }
    names
}

/// Whether anybody has the file open or mapped, for the kernel then refuses a write lease. This also
/// finds the processes that `/proc` hides: those of other users and other containers.
fn is_open(path: &Path) -> bool {
    const F_SETSIG: libc::c_int = 10;
    let flags = libc::O_NONBLOCK | libc::O_NOFOLLOW;
    let Ok(file) = File::options().read(true).custom_flags(flags).open(path) else { return false };
    // SAFETY: the descriptor is open, and the lease ends with it. Whoever opens the file meanwhile
    // sends us a signal, so that is made one which does nothing.
    let refused = unsafe {
        libc::fcntl(file.as_raw_fd(), F_SETSIG, libc::SIGURG);
        libc::fcntl(file.as_raw_fd(), libc::F_SETLEASE, libc::F_WRLCK) != 0
    };
    refused && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_exact_names_are_leftovers() {
        for (name, kind) in [
            ("perf-7.map", Kind::Map),
            ("jit-7.dump", Kind::Dump),
            ("jitted-7-12.so", Kind::Jitted),
            ("perftramp-7-aB3.so", Kind::Image),
            ("perftramp-7-aB3.tree", Kind::Tree),
        ] {
            assert_eq!(parse(name), Some((kind, 7)));
        }
        for name in ["perf-07.map", "perf-+7.map", "perf-7.map~", "jitted-7-x.so", "perftramp-7.so"]
        {
            assert_eq!(parse(name), None, "{name}");
        }
    }
}
