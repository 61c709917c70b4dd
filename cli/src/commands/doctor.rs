//! `perftramp doctor`: checks whether profiling works on this machine.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::{doctor, signals};

#[derive(clap::Args)]
pub struct Arguments {
    /// The interpreter to check [default: the one in this program's folder, or else python3]
    #[arg(long, value_name = "PATH")]
    python: Option<PathBuf>,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    signals::catch();
    doctor::check_all(&arguments.python.unwrap_or_else(default_python))
}

fn default_python() -> PathBuf {
    let program = env::current_exe().unwrap_or_default();
    let mut siblings = ["python3", "python"].into_iter().map(|name| program.with_file_name(name));
    siblings.find(|path| path.is_absolute() && path.is_file()).unwrap_or("python3".into())
}
