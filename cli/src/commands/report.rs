//! `perftramp report`: shows an existing perf recording as a table, a flame graph or another format.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::ValueHint;

use crate::formats::Format;
use crate::perf::{Perf, data};
use crate::report::{Advice, OutputOptions, Recording, Report};
use crate::signals;
use crate::text::quoted;

#[derive(clap::Args)]
pub struct Arguments {
    /// The file that `perf record` or `perftramp record --keep-data` wrote
    #[arg(default_value = "perf.data", value_hint = ValueHint::FilePath)]
    recording: PathBuf,
    #[command(flatten)]
    output: OutputOptions,
    /// The event to show, if the recording has several [default: the first]
    #[arg(short, long)]
    event: Option<String>,
}

pub fn run(arguments: Arguments) -> Result<ExitCode> {
    signals::catch();
    let report = Report::new(&arguments.output, Format::Table, |_| None)?;
    let path = &arguments.recording;
    ensure!(
        !report.output.is_file(path),
        "{} is the recording itself and would be overwritten; name another file with -o",
        quoted(path)
    );
    let perf = Perf::find()?;
    let survey = &data::survey(path)?;
    let (title, event) = (&quoted(path), arguments.event.as_deref());
    report.write(&perf, &Recording { path, survey, title, event, advice: &Advice::for_perf() })?;
    Ok(ExitCode::SUCCESS)
}
