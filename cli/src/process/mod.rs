//! `perftramp attach` and `detach`: switching names on and off in a process that is running.
//!
//! We put a stub of about a kilobyte into the process (`x86_64`), write a request to a `mailbox` there,
//! and have one `thread` call the stub so that the request is served at a safe point (`delivery`). The stub
//! loads the library, which does the rest.

mod arch;
mod connection;
mod deadline;
mod delivery;
mod handle;
mod info;
mod mailbox;
mod objects;
mod target;
mod target_files;
mod thread;

use std::env;
use std::time::Duration;

pub use self::connection::{Claim, Connection, Names};
pub use self::info::*;
pub use self::target::{NoPython, NotReady};
use crate::text::tell;

pub const DEFAULT_LIMIT: Duration = Duration::from_secs(10);

/// The variables of our own environment that the library reads.
pub fn settings() -> Vec<(String, std::ffi::OsString)> {
    let named = env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    named
        .filter(|(name, _)| {
            name.starts_with("PERFTRAMP_") || name == protocol::settings::PERF_JIT_SUPPORT
        })
        .map(|(name, value)| match name.as_str() {
            // The process has another current folder.
            "PERFTRAMP_DIR" => (name, std::path::absolute(&value).map_or(value, Into::into)),
            _ => (name, value),
        })
        .collect()
}

/// Whether the process, or one that it was forked from, has been attached to since its last `exec`.
pub fn has_been_attached(pid: u32) -> bool {
    let mappings = handle::Process::open(pid).and_then(|process| process.mappings());
    mappings.is_ok_and(|all| all.iter().any(|it| it.addresses.start == mailbox::ADDRESS))
}

/// Passes on a problem that the library has met. It prints nothing in a process that was attached to.
pub fn warn(pid: u32, problem: &str) {
    tell(format_args!("warning: process {pid}: {problem}"));
}
