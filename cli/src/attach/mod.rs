//! `perftramp attach` and `detach`: switching names on and off in a process that is running.
//!
//! We put a stub of a few hundred bytes into the process (`x86_64`), write a request to a `mailbox`
//! there, and have one `thread` call the stub so that the request is served at a safe point
//! (`delivery`). The stub loads the library, which does the rest.

mod deadline;
mod delivery;
mod mailbox;
mod process;
mod target;
mod thread;
mod x86_64;

use std::env;
use std::fs::{File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use self::deadline::Deadline;
use self::delivery::Courier;
use self::process::Process;
pub use self::target::NoPython;
use self::target::Target;
use crate::perf::Perf;
use crate::text::tell;
use crate::{kernel, leftovers, library, processes, signals};

const DEFAULT_SECONDS: u32 = 10;
pub const DEFAULT_LIMIT: Duration = Duration::from_secs(DEFAULT_SECONDS as u64);

#[derive(clap::Args)]
pub struct Arguments {
    /// The process
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: u32,
    /// Give up if the process reaches no safe point in this time
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_SECONDS)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

/// How names stand in a process after [`switch_on`].
pub struct Names {
    /// If so, they were left as they were.
    pub were_on: bool,
    pub uses_dump: bool,
    pub mode: String,
}

pub fn attach(Arguments { pid, timeout }: Arguments) -> Result<ExitCode> {
    signals::catch();
    let names = switch_on(pid, Duration::from_secs(timeout.into()), &settings())?;
    let (already, perf) = (if names.were_on { " already" } else { "" }, perf_command(&names));
    tell(format_args!(
        "names are{already} on in process {pid}, in {} mode; record it with `{perf} -p {pid}`",
        names.mode
    ));
    Ok(ExitCode::SUCCESS)
}

/// The start of a command with which this user can record those names.
fn perf_command(names: &Names) -> String {
    let mut words = vec!["perf record"];
    words.extend(names.uses_dump.then_some("-k 1"));
    if names.mode != "flat" {
        words.push("--call-graph dwarf");
        let limited = kernel::access().ok().filter(|&it| it == kernel::Access::UserOnly);
        words.extend(limited.and_then(|access| Perf::find().ok()?.flag_for(access)));
    }
    words.join(" ")
}

pub fn detach(Arguments { pid, timeout }: Arguments) -> Result<ExitCode> {
    signals::catch();
    let were_on = switch_off(pid, Duration::from_secs(timeout.into()))?;
    tell(format_args!("names are{} off in process {pid}", if were_on { "" } else { " already" }));
    Ok(ExitCode::SUCCESS)
}

/// The variables of our own environment that the library reads.
pub fn settings() -> Vec<(String, std::ffi::OsString)> {
    let named = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    named
        .filter(|(name, _)| name.starts_with("PERFTRAMP_") || name == library::JIT_SWITCH)
        .map(|(name, value)| match name.as_str() {
            // The process has another current folder.
            "PERFTRAMP_DIR" => (name, std::path::absolute(&value).map_or(value, Into::into)),
            _ => (name, value),
        })
        .collect()
}

/// `variables` come before the process's own environment, and the first of a name counts.
pub fn switch_on(
    pid: u32,
    limit: Duration,
    variables: &[(String, std::ffi::OsString)],
) -> Result<Names> {
    let mut request = b"on\0".to_vec();
    for (name, value) in variables {
        request.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
    }
    let (process, target, deadline) = reach(pid, limit)?;
    let (changed, text) = ask(&process, &target, deadline, &request)?;
    let (backend, mode) = text.split_once(' ').unwrap_or_default();
    Ok(Names { were_on: !changed, uses_dump: backend == "perf_jit", mode: mode.to_owned() })
}

/// Returns whether names were on.
pub fn switch_off(pid: u32, limit: Duration) -> Result<bool> {
    let (process, target, deadline) = reach(pid, limit)?;
    Ok(target.serve.is_some() && ask(&process, &target, deadline, b"off\0")?.0)
}

/// Whether the process, or one that it was forked from, has been attached to since its last `exec`.
pub fn has_been_attached(pid: u32) -> bool {
    let mappings = Process::open(pid).and_then(|process| process.mappings());
    mappings.is_ok_and(|all| all.iter().any(|it| it.addresses.start == mailbox::ADDRESS))
}

fn reach(pid: u32, limit: Duration) -> Result<(Process, Target, Deadline)> {
    let (deadline, process) = (Deadline::after(limit), Process::open(pid)?);
    if !deadline.wait(|| Ok(process.try_lock()))? {
        bail!("another perftramp is attaching to process {pid}; wait until it has ended");
    }
    let target = Target::find(&process)?;
    Ok((process, target, deadline))
}

/// Returns whether the request changed anything, and the library's text.
fn ask(
    process: &Process,
    target: &Target,
    deadline: Deadline,
    request: &[u8],
) -> Result<(bool, String)> {
    let pid = process.pid;
    let library = if target.serve.is_some() { PathBuf::new() } else { library_for(process)? };
    match Courier::new(process, target, deadline)?.deliver(&library, request)? {
        Some((..0, text)) => bail!("process {pid} runs on as it was: {text}"),
        Some((result, text)) => Ok((result > 0, text)),
        None if deadline.is_interrupted() => bail!("interrupted; process {pid} runs on as it was"),
        None => bail!(
            "process {pid} reached no safe point in time, and runs on as it was: it is in a long \
             native call, or is not running Python; try again, or raise --timeout"
        ),
    }
}

/// The path by which the process can load the library. One that belongs to another user or lives in a
/// container gets a copy in its `/tmp`, which stays for perf to read.
fn library_for(process: &Process) -> Result<PathBuf> {
    let library = library::find()?;
    if process.user()? == processes::user() && process.sees(&library) {
        return Ok(library);
    }
    let folder = process.path(&format!("root{}", leftovers::MAP_FOLDER));
    let copy = || -> io::Result<PathBuf> {
        let prefix = format!("perftramp-{}-", process.pid);
        let mut copy =
            tempfile::Builder::new().prefix(&prefix).suffix(".so").tempfile_in(&folder)?;
        io::copy(&mut File::open(&library)?, &mut copy)?;
        copy.as_file().set_permissions(Permissions::from_mode(0o644))?;
        Ok(Path::new(leftovers::MAP_FOLDER).join(copy.keep()?.1.file_name().unwrap_or_default()))
    };
    copy().with_context(|| {
        format!("cannot give process {} the library; make {folder:?} writable", process.pid)
    })
}
