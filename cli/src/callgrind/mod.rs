//! `perftramp callgrind`: runs a command under stock callgrind with names on, and rewrites what that
//! leaves for each process into one profile with Python functions in it.

mod fold;
mod graph;
mod read;
mod trampolines;

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, bail};

use self::graph::Graph;
use self::trampolines::Trampolines;
use crate::library::{self, JIT_SWITCH};
use crate::output::{self, Output};
use crate::signals::Relay;
use crate::text::{command_line, quoted, tell};
use crate::{exit, leftovers, scratch, signals};

/// callgrind adds `.PID`, and `.PART` to all but a process's last file.
const RAW_NAME: &str = "counts";
const OPTIONS: &[&str] = &[
    "--tool=callgrind",
    "--quiet",
    "--trace-children=yes",
    "--separate-recs=1",
    // The form that we read, whatever VALGRIND_OPTS or a .valgrindrc may say.
    "--dump-line=yes",
    "--dump-instr=no",
    "--collect-jumps=no",
    "--combine-dumps=no",
    "--separate-threads=no",
];

/// The functions of the C library that make a process. Under valgrind the child always starts with a
/// copy of its parent's counts, and writes them out unless it reaches a successful exec. So the parent
/// writes and empties its counts first. `posix_spawn`, `system` and `popen` all call `clone`.
const PROCESS_MAKERS: &[&str] = &["fork", "_Fork", "vfork", "clone"];
/// A command that fails within this many instructions, which would take it about a tenth of a second
/// without valgrind, has most likely been mistyped.
const AT_ONCE: u64 = 500_000_000;

/// Runs `command` and writes its profile to `path`. The exit status is the command's, unless the command
/// succeeded and the profile could not be written.
pub fn profile(command: &[OsString], path: &Path) -> Result<ExitCode> {
    let output = Output::prepare(Some(path))?;
    signals::catch();
    let folder = scratch::folder("callgrind")?;
    let status = count(command, folder.path())?;

    let written = gather(folder.path()).and_then(|(graph, has_python)| {
        let Some(&instructions) = graph.total().events.first() else { return Ok(false) };
        let has_failed_at_once =
            !status.success() && instructions < AT_ONCE && signals::received().is_none();
        if let Some(earlier) = output.earlier_result().filter(|_| has_failed_at_once) {
            output::explain_not_replaced(earlier);
            return Ok(true);
        }
        output.write(|out| graph.write(&command_line(command), out))?;
        if !has_python {
            tell("warning: no Python function was named; the command must run CPython 3.6-3.11");
        }
        let path = quoted(path);
        tell(format_args!(
            "counted {instructions} instructions; see them with `kcachegrind {path}`"
        ));
        Ok(true)
    });
    match &written {
        Ok(true) => {}
        Ok(false) => {
            tell("error: callgrind counted nothing; the command did not start, or was killed")
        }
        Err(error) => tell(format_args!(
            "error: {error:#}. callgrind's own files stay in {}",
            quoted(folder.keep())
        )),
    }
    Ok(exit::after(status, matches!(written, Ok(true))))
}

fn count(command: &[OsString], folder: &Path) -> Result<ExitStatus> {
    let folder = std::path::absolute(folder)?;
    // valgrind expands what follows a percent sign.
    let escaped = folder.as_os_str().as_bytes().split(|&byte| byte == b'%').collect::<Vec<_>>();
    let file =
        [b"--callgrind-out-file=", &*escaped.join(&b"%%"[..]), b"/", RAW_NAME.as_bytes(), b".%p"];
    let mut valgrind = Command::new("valgrind");
    valgrind
        .args(OPTIONS)
        .args(PROCESS_MAKERS.iter().map(|function| format!("--dump-before={function}")))
        .arg(format!("--separate-callers={}", fold::CALLERS))
        .args(fold::PLUMBING.iter().map(|start| format!("--fn-skip={start}*")))
        .arg(OsString::from_vec(file.concat()))
        .arg("--")
        .args(command)
        .envs(library::preloading()?)
        .envs([(JIT_SWITCH, "1"), ("PERFTRAMP_MODE", "mixed"), ("PERFTRAMP_LINES", "0")])
        .env("PERFTRAMP_DIR", folder);
    let child = match valgrind.spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("valgrind was not found; install the package valgrind, and put it on PATH")
        }
        spawned => spawned.context("valgrind does not run; install it again")?,
    };
    Ok(Relay::start(child.id()).wait_for(child)?)
}

/// The sum of all processes, and whether any Python function is in it.
fn gather(folder: &Path) -> Result<(Graph, bool)> {
    let (mut parts, mut dumps) = (BTreeMap::<u32, Vec<PathBuf>>::new(), BTreeMap::new());
    for entry in fs::read_dir(folder)? {
        let (path, name) =
            entry.map(|it| (it.path(), it.file_name().to_string_lossy().into_owned()))?;
        if let [RAW_NAME, pid, ..] = name.split('.').collect::<Vec<_>>()[..] {
            parts.entry(pid.parse()?).or_default().push(path);
        } else if let Some((leftovers::Kind::Dump, pid)) = leftovers::parse(&name) {
            dumps.insert(pid, trampolines::from_dump(&fs::read(path)?));
        }
    }
    let agreed = std::cell::LazyCell::<Trampolines, _>::new(|| trampolines::agreed(dumps.values()));
    let (mut result, mut functions) = (Graph::default(), 0);
    for (pid, paths) in parts {
        let mut raw = Graph::default();
        for path in paths {
            read::read(BufReader::new(File::open(&path)?), &mut raw).with_context(|| {
                format!("cannot read {}; if its disk is full, set TMPDIR", quoted(&path))
            })?;
        }
        if raw.costs.is_empty() {
            tell(format_args!(
                "warning: process {pid} is left out: it was killed, or is still running"
            ));
            continue;
        }
        functions += fold::fold(&raw, dumps.get(&pid).unwrap_or_else(|| &agreed), &mut result);
    }
    Ok((result, functions > 0))
}
