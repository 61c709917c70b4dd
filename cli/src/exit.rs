//! Our exit status, as a shell would report that of the user's command.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};

use crate::text::{quoted, tell};

pub fn by_signal(signal: i32) -> ExitCode {
    ExitCode::from(128 + signal as u8)
}

/// The command's own status, unless that succeeded and we did not.
pub fn after(command: ExitStatus, we_succeeded: bool) -> ExitCode {
    match (command.code(), command.signal()) {
        (Some(0), _) if !we_succeeded => ExitCode::FAILURE,
        (_, Some(signal)) => by_signal(signal),
        (code, None) => ExitCode::from(code.unwrap_or(1) as u8),
    }
}

/// Tells the user that `program` did not start.
pub fn cannot_run(program: &OsStr, error: &io::Error) -> ExitCode {
    let program = quoted(program);
    tell(format_args!(
        "error: cannot run {program}: {error}; check its name, its permissions and PATH"
    ));
    ExitCode::from(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
}
