//! `perftramp callgrind`: counts the instructions that each Python and C function executes.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ValueHint;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file to write the profile to
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    #[arg(default_value = "callgrind.out")]
    output: PathBuf,
    /// The command to run, with its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    crate::callgrind::profile(&arguments.command, &arguments.output)
}
