//! `perftramp completions`: prints the completion script for a shell.

use std::io::{self, Write};
use std::process::ExitCode;

#[derive(clap::Args)]
pub struct Arguments {
    /// The shell that will load the script
    shell: clap_complete::Shell,
}

pub fn run(arguments: Arguments, mut command: clap::Command) -> anyhow::Result<ExitCode> {
    // clap_complete panics if it cannot write, so it is given a buffer.
    let mut script = Vec::new();
    clap_complete::generate(arguments.shell, &mut command, "perftramp", &mut script);
    io::stdout().write_all(&script)?;
    Ok(ExitCode::SUCCESS)
}
