//! The `perftramp` command. It never links the runtime.

mod doctor;
mod kernel;
mod leftovers;
mod perf;
mod text;

use std::io;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Python names in Linux perf, for CPython 3.6-3.11
#[derive(Parser)]
#[command(name = "perftramp", version, arg_required_else_help = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Check what works on this machine, and print the command to use
    Doctor(doctor::Arguments),
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Doctor(arguments) => doctor::run(arguments),
    };
    result.unwrap_or_else(|error| {
        // Whoever reads our output, `head` for one, has seen enough.
        if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            text::tell(format_args!("error: {error:#}"));
        }
        ExitCode::FAILURE
    })
}
