//! `perftramp attach` and `detach`: switching names on and off in a process that is running.
//!
//! We put a stub of about a kilobyte into the process (`x86_64`), write a request to a `mailbox` there,
//! and have one `thread` call the stub so that the request is served at a safe point (`delivery`). The stub
//! loads the library, which does the rest.

mod connection;
mod deadline;
mod delivery;
mod mailbox;
mod objects;
mod process;
mod target;
mod target_files;
mod thread;
mod x86_64;

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

pub use self::connection::{Claim, Connection, Names};
pub use self::target::{NoPython, NotReady};
use crate::perf::Perf;
use crate::text::tell;
use crate::{kernel, library, signals};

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

pub fn attach(Arguments { pid, timeout }: Arguments) -> Result<ExitCode> {
    signals::catch();
    let names = Connection::open_when_ready(pid, Duration::from_secs(timeout.into()))?
        .enable(&settings(), false)?;
    names.problems.iter().for_each(|problem| warn(pid, problem));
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
    let (were_on, problems) =
        Connection::open_when_ready(pid, Duration::from_secs(timeout.into()))?.disable()?;
    problems.iter().filter(|_| were_on).for_each(|problem| warn(pid, problem));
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

/// Whether the process, or one that it was forked from, has been attached to since its last `exec`.
pub fn has_been_attached(pid: u32) -> bool {
    let mappings = process::Process::open(pid).and_then(|process| process.mappings());
    mappings.is_ok_and(|all| all.iter().any(|it| it.addresses.start == mailbox::ADDRESS))
}

/// Passes on a problem that the library has met. It prints nothing in a process that was attached to.
pub fn warn(pid: u32, problem: &str) {
    tell(format_args!("warning: process {pid}: {problem}"));
}
