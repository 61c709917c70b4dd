//! The runtime library that was installed with this program, and the environment that preloads it.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

/// The variables that switch names on, for the library as for CPython.
pub const MAP_SWITCH: &str = "PYTHONPERFSUPPORT";
pub const JIT_SWITCH: &str = "PYTHON_PERF_JIT_SUPPORT";

const IN_PACKAGES: &str = "perftramp/_native.so";
/// A small library beside the real one. Every loader accepts it, and it loads the real one where that
/// can work, so a program that uses musl or an old glibc still starts.
const PRELOAD_NAME: &str = "_preload.so";

pub fn find() -> Result<PathBuf> {
    let program = env::current_exe().context("cannot tell where this program is; mount /proc")?;
    installed_with(&program).with_context(|| {
        format!(
            "{IN_PACKAGES} was not installed with {program:?}; install the wheel with pip, and link \
             to the program rather than copy it"
        )
    })
}

/// Several interpreters may share a prefix. The program is then from the latest installation.
fn installed_with(program: &Path) -> Option<PathBuf> {
    let prefix = program.parent()?.parent()?;
    let versions = ["lib", "lib64"].into_iter().flat_map(|it| fs::read_dir(prefix.join(it)));
    let versions = versions.flatten().flatten().map(|entry| entry.path());
    let packages =
        versions.flat_map(|it| ["site-packages", "dist-packages"].map(|end| it.join(end)));
    // The prefix itself is for `pip install --target`, and the last for `cargo build`.
    let places = packages.chain([prefix.to_owned()]).map(|folder| folder.join(IN_PACKAGES));
    let places = places.chain([program.with_file_name("libperftramp.so")]);
    let dated = places.filter_map(|path| Some((path.metadata().ok()?.modified().ok()?, path)));
    dated.max()?.1.canonicalize().ok()
}

/// What to add to this program's environment so that a command and its children load the library. It
/// acts there if one of the two switches is on as well.
pub fn preloading() -> Result<Vec<(&'static str, OsString)>> {
    let real_library = find()?;
    // A plain `cargo build` makes only the real library.
    let small_library = Some(real_library.with_file_name(PRELOAD_NAME)).filter(|it| it.exists());
    let library = small_library.unwrap_or(real_library);
    let holds = |bytes: &[u8]| library.as_os_str().as_bytes().iter().any(|it| bytes.contains(it));
    if holds(b":;") {
        bail!("the loader cannot preload {library:?}; install perftramp in a path without : or ;");
    }
    // A program built with AddressSanitizer refuses to start after any preload, in case that interposes
    // its functions. Ours does not.
    let mut variables = vec![appended("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref())];
    match library.parent().zip(library.file_name()).filter(|_| holds(b" ")) {
        // A space ends an entry of LD_PRELOAD, but not one of the search path.
        Some((folder, name)) => variables
            .extend([appended("LD_LIBRARY_PATH", folder.as_ref()), appended("LD_PRELOAD", name)]),
        None => variables.push(appended("LD_PRELOAD", library.as_ref())),
    }
    Ok(variables)
}

fn appended(variable: &'static str, item: &OsStr) -> (&'static str, OsString) {
    let mut list = env::var_os(variable).unwrap_or_default();
    if !list.as_bytes().split(|&byte| byte == b':').any(|it| it == item.as_bytes()) {
        if !list.is_empty() {
            list.push(":");
        }
        list.push(item);
    }
    (variable, list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_library_is_found_in_each_of_pips_layouts() {
        for packages in ["lib/python3.9/site-packages", "lib64/python3.6/dist-packages", "."] {
            let prefix = tempfile::tempdir().unwrap();
            let program = prefix.path().join("bin/perftramp");
            assert_eq!(installed_with(&program), None);
            let library = prefix.path().join(packages).join(IN_PACKAGES);
            fs::create_dir_all(library.parent().unwrap().components().collect::<PathBuf>())
                .unwrap();
            fs::write(&library, "").unwrap();
            assert_eq!(installed_with(&program), library.canonicalize().ok());
        }
    }
}
