//! The `perftramp` command. It never links the runtime.

mod callgrind;
mod commands;
mod doctor;
mod exit;
mod formats;
mod kernel;
mod leftovers;
mod library;
mod output;
mod perf;
mod process;
mod profile;
mod progress;
mod record;
mod report;
mod scratch;
mod signals;
mod text;

use std::io;
use std::process::ExitCode;

fn main() -> ExitCode {
    commands::run().unwrap_or_else(|error| {
        // Whoever reads our output, `head` for one, has seen enough.
        if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            text::tell(format_args!("error: {error:#}"));
        }
        signals::received().map_or(ExitCode::FAILURE, exit::by_signal)
    })
}
