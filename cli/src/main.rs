//! The `perftramp` command. It never links the runtime.

mod callgrind;
mod clean;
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
mod run;
mod scratch;
mod signals;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

/// Python names in Linux perf, for CPython 3.6-3.11
#[derive(Parser)]
#[command(name = "perftramp", version, arg_required_else_help = true)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Profile a command or a running process, and write a flame graph or another format
    Record(record::Arguments),
    /// Show a perf recording as a table, a flame graph or another format
    Report(report::Arguments),
    /// Run a command with names on in every interpreter that it starts or embeds
    Run(run::Arguments),
    /// Switch names on in a running process
    Attach(commands::attach::Arguments),
    /// Switch names off in a running process
    Detach(commands::attach::Arguments),
    /// Count a command's instructions by Python and C function, for KCachegrind
    Callgrind(callgrind::Arguments),
    /// Check what works on this machine, and print the command to use
    Doctor(doctor::Arguments),
    /// Remove this user's maps, images and dumps of processes that have ended
    Clean(clean::Arguments),
    /// Print the completion script for a shell
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let result = match Arguments::parse().command {
        Command::Record(arguments) => record::run(arguments),
        Command::Report(arguments) => report::run(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Attach(arguments) => commands::attach::attach(arguments),
        Command::Detach(arguments) => commands::attach::detach(arguments),
        Command::Callgrind(arguments) => callgrind::run(arguments),
        Command::Doctor(arguments) => doctor::run(arguments),
        Command::Clean(arguments) => clean::run(arguments),
        Command::Completions { shell } => print_completions(shell),
    };
    result.unwrap_or_else(|error| {
        // Whoever reads our output, `head` for one, has seen enough.
        if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            text::tell(format_args!("error: {error:#}"));
        }
        signals::received().map_or(ExitCode::FAILURE, exit::by_signal)
    })
}

fn print_completions(shell: clap_complete::Shell) -> anyhow::Result<ExitCode> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "perftramp", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
