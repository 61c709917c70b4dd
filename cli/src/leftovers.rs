//! The files that a profiled process leaves behind: where they are, and whose they are.

use std::env;
use std::fs;
use std::path::{Path, PathBuf};

/// Where perf looks for maps, whatever `TMPDIR` says.
pub const MAP_FOLDER: &str = "/tmp";

/// Where the runtime puts every file but the map.
pub fn folder() -> PathBuf {
    env::var_os("PERFTRAMP_DIR").filter(|path| !path.is_empty()).unwrap_or(MAP_FOLDER.into()).into()
}

/// The process that a file of this name was made for.
pub fn process_of(name: &str) -> Option<u32> {
    let between = |prefix, suffix| name.strip_prefix(prefix)?.strip_suffix(suffix);
    let before_tag = |prefix, suffix, allowed: fn(&u8) -> bool| {
        let (pid, tag): (&str, &str) = between(prefix, suffix)?.split_once('-')?;
        (!tag.is_empty() && tag.as_bytes().iter().all(allowed)).then_some(pid)
    };
    let pid = between("perf-", ".map")
        .or_else(|| between("jit-", ".dump"))
        .or_else(|| before_tag("jitted-", ".so", u8::is_ascii_digit))
        .or_else(|| before_tag("perftramp-", ".so", u8::is_ascii_alphanumeric))
        .or_else(|| before_tag("perftramp-", ".tree", u8::is_ascii_alphanumeric))?;
    pid.parse().ok().filter(|number: &u32| number.to_string() == pid)
}

/// Each such file in `folder`, with its process.
pub fn in_folder(folder: &Path) -> impl Iterator<Item = (u32, PathBuf)> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| Some((process_of(entry.file_name().to_str()?)?, entry.path())))
}

/// Removes the files of one process that has ended.
pub fn remove(pid: u32) {
    let files = in_folder(Path::new(MAP_FOLDER)).chain(in_folder(&folder()));
    files.filter(|(owner, _)| *owner == pid).for_each(|(_, path)| _ = fs::remove_file(path));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_exact_names_are_leftovers() {
        for name in ["perf-7.map", "jit-7.dump", "jitted-7-12.so", "perftramp-7-aB3.tree"] {
            assert_eq!(process_of(name), Some(7), "{name}");
        }
        for name in ["perf-07.map", "perf-+7.map", "perf-7.map~", "jitted-7-x.so", "perftramp-7.so"]
        {
            assert_eq!(process_of(name), None, "{name}");
        }
    }
}
