//! Running a command under valgrind's callgrind with Python function names enabled, and merging the files
//! that callgrind writes for each process into one profile that shows Python functions.

mod graph;
mod programs;
mod read;
mod rewrite;
mod trampolines;

use std::cell::LazyCell;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};

use anyhow::{Context, Result, bail};
use common::scratch;
use common::text::quoted;
use cpython_layout::supported_versions;
use protocol::settings::{self, BUILTIN, Mode};

use self::graph::Graph;
use self::programs::{ExecWatcher, Execs, FILE_STEM, Program};
use self::trampolines::Trampolines;
use crate::messages::tell;
use crate::output::{self, Output};
use crate::signals::{self, Forwarder};
use crate::{exit, inherited, library};

const VALGRIND_OPTIONS: &[&str] = &[
    "--tool=callgrind",
    "--quiet",
    "--trace-children=yes",
    "--separate-recs=1",
    // These set the format that we read, whatever VALGRIND_OPTS or a .valgrindrc may say.
    "--dump-line=yes",
    "--dump-instr=no",
    "--collect-jumps=no",
    "--combine-dumps=no",
    "--separate-threads=no",
];

/// The functions of the C library that create a process. Under valgrind the child always starts with a
/// copy of its parent's counts. So the parent writes and empties its counts first. `posix_spawn`, `system`
/// and `popen` all call `clone`.
const FORKING_FUNCTIONS: &[&str] = &["fork", "_Fork", "vfork", "clone"];
/// Those that start another program. callgrind would drop the counts that it has not written by then.
const EXEC_FUNCTIONS: &[&str] = &["execve", "execveat", "fexecve"];
/// A command that fails within this many instructions, which would take it about a tenth of a second
/// without valgrind, has most likely been mistyped.
const IMMEDIATE_FAILURE: u64 = 500_000_000;

/// Runs `command` and writes its profile to `path`. The exit status is the command's, unless the command
/// succeeded and the profile could not be written.
pub fn profile(command: &[OsString], title: &str, path: &Path) -> Result<ExitCode> {
    let output = Output::prepare(Some(path))?;
    signals::catch();
    let folder = scratch::folder("callgrind")?;
    let watcher = ExecWatcher::start(folder.path()).context(
        "cannot watch a folder; raise fs.inotify.max_user_instances and max_user_watches with sysctl",
    )?;
    let status = run_valgrind(command, folder.path())?;

    let written = merge_programs(watcher, folder.path()).and_then(|(graph, has_python)| {
        let Some(&instructions) = graph.total().events.first() else { return Ok(false) };
        let has_failed_immediately =
            !status.success() && instructions < IMMEDIATE_FAILURE && signals::count() == 0;
        if has_failed_immediately && let Some(existing) = output.existing_file() {
            output::explain_not_replaced(existing);
            return Ok(true);
        }
        output.write(|out| graph.write(title, out))?;
        if !has_python {
            let supported = supported_versions();
            tell(format_args!(
                "warning: the profile has no Python functions; the command must run {supported}, \
                 without {BUILTIN}, and pass its environment on to it"
            ));
        }
        let path = quoted(path);
        tell(format_args!(
            "counted {instructions} instructions; see them with `kcachegrind {path}`"
        ));
        Ok(true)
    });
    match &written {
        Ok(true) => {}
        Ok(false) => tell(
            "error: callgrind counted nothing; the command did not start, or was killed by SIGKILL",
        ),
        Err(error) => tell(format_args!(
            "error: {error:#}. callgrind's own files have been kept in {}",
            quoted(folder.keep())
        )),
    }
    Ok(exit::after_command(status, matches!(written, Ok(true))))
}

fn run_valgrind(command: &[OsString], folder: &Path) -> Result<ExitStatus> {
    let folder = std::path::absolute(folder)?;
    // valgrind expands what follows a percent sign.
    let escaped = folder.as_os_str().as_bytes().split(|&byte| byte == b'%').collect::<Vec<_>>();
    let file =
        [b"--callgrind-out-file=", &*escaped.join(&b"%%"[..]), b"/", FILE_STEM.as_bytes(), b".%p"];
    let dump_before = FORKING_FUNCTIONS.iter().chain(EXEC_FUNCTIONS);
    let mut valgrind = Command::new("valgrind");
    valgrind
        .args(VALGRIND_OPTIONS)
        .args(dump_before.map(|function| format!("--dump-before={function}")))
        .arg(format!("--separate-callers={}", rewrite::CALLER_DEPTH))
        .args(rewrite::CALL_HELPERS.iter().map(|start| format!("--fn-skip={start}*")))
        .arg(OsString::from_vec(file.concat()))
        .arg("--")
        .args(command)
        .envs(library::preload_variables()?)
        .envs([(settings::PERF_JIT_SUPPORT, "1"), (settings::LINES, "0")])
        .env(settings::MODE, Mode::Mixed.word())
        .env(settings::FOLDER, folder);
    inherited::pass_on_to(&mut valgrind);
    let child = match valgrind.spawn() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("valgrind was not found; install the package valgrind, and put it on PATH")
        }
        spawned => spawned.context("cannot run valgrind, which may need to be reinstalled")?,
    };
    Ok(Forwarder::start(child.id()).wait_for(child)?)
}

/// Returns the sum of all programs' graphs, and whether it contains any Python function.
fn merge_programs(watcher: ExecWatcher, folder: &Path) -> Result<(Graph, bool)> {
    let Execs { mut programs, error } = watcher.finish();
    if let Some(error) = error {
        tell(format_args!(
            "warning: work before an exec may be missing or have wrong names, because callgrind's files \
             could not be moved: {error}"
        ));
    }
    programs.extend(programs::left_in(folder)?);

    let mut by_program = Vec::new();
    for program in &programs {
        let jitdump = program.jitdump.as_ref().map(fs::read).transpose()?;
        by_program.push(jitdump.as_deref().map(trampolines::from_dump));
    }
    let of_any_parent = LazyCell::<Trampolines, _>::new(|| {
        trampolines::without_conflicts(by_program.iter().flatten())
    });

    let mut result = Graph::default();
    let mut functions = 0;
    for (index, program) in programs.iter().enumerate() {
        let raw = read_counts(program)?;
        if raw.costs.is_empty() {
            let pid = program.pid;
            tell(format_args!(
                "warning: process {pid} is left out of the profile, because it was killed or is still running"
            ));
            continue;
        }

        // A forked child that calls no function writes no jitdump, but runs in its parent's trampolines.
        let own = by_program[index].as_ref();
        let of_parent = parent_of(index, &programs).and_then(|parent| by_program[parent].as_ref());
        let used = own.or(of_parent).unwrap_or_else(|| &of_any_parent);
        functions += rewrite::add_process(&raw, used, &mut result);
    }
    Ok((result, functions > 0))
}

/// The index of the program that the parent was running when the one at `index` ended. `programs` starts with those
/// that called exec, in the order of these calls.
fn parent_of(index: usize, programs: &[Program]) -> Option<usize> {
    let parent = programs[index].parent?;
    (index..programs.len()).find(|&later| programs[later].pid == parent)
}

fn read_counts(program: &Program) -> Result<Graph> {
    let mut graph = Graph::default();
    for path in &program.counts {
        read::read(BufReader::new(File::open(path)?), &mut graph).with_context(|| {
            format!(
                "cannot read {}; if the disk is full, set TMPDIR to another folder",
                quoted(path)
            )
        })?;
    }
    Ok(graph)
}
