//! `perftramp doctor`: checks whether profiling works on this machine.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::{doctor, signals};

/// pipx and `uv tool` put one of these in an environment that serves only this command, and not the user's programs.
const TOOL_ENVIRONMENT_FILES: [&str; 2] = ["pipx_metadata.json", "uv-receipt.toml"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The interpreter to check [default: the one beside this program, or python3 after an installation with pipx or uv tool]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    signals::catch();
    doctor::check_all(&arguments.python.unwrap_or_else(default_python))
}

fn default_python() -> PathBuf {
    let program = env::current_exe().unwrap_or_default();
    let is_tool_environment =
        TOOL_ENVIRONMENT_FILES.iter().any(|name| program.with_file_name("..").join(name).exists());
    let mut siblings = ["python3", "python"].into_iter().map(|name| program.with_file_name(name));
    siblings
        .find(|path| !is_tool_environment && path.is_absolute() && path.is_file())
        .unwrap_or("python3".into())
}
