//! Turning a perf recording into a profile in the chosen format. Both `report` and `record` end here.

mod advice;
mod perf_script;
mod prepare;
mod warnings;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueHint;

pub use self::advice::{Advice, Tool};
use self::prepare::PreparedRecording;
use crate::formats::Format;
use crate::output::Output;
use crate::perf::Perf;
use crate::perf::data::Survey;
use crate::perf::events::{self, Event};
use crate::perf::script::Parser;
use crate::profile::{Builder, View};
use crate::signals;
use crate::text::{quoted, tell};

#[derive(clap::Args)]
pub struct OutputOptions {
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output: Option<PathBuf>,
    /// The output format [default: chosen by the extension of FILE]
    #[arg(short, long)]
    format: Option<Format>,
    /// Also show the interpreter's own C functions between Python calls, and show full paths
    #[arg(long, conflicts_with = "python_only")]
    all_frames: bool,
    /// Show only Python frames
    #[arg(long)]
    python_only: bool,
}

/// What to write, and where. [`Report::new`] has checked that the output is writable.
pub struct Report {
    pub output: Output,
    format: Format,
    view: View,
}

/// A perf.data file to read, and what is known about it.
pub struct Recording<'a> {
    pub path: &'a Path,
    pub survey: &'a Survey,
    pub title: &'a str,
    pub event: Option<&'a str>,
    pub advice: &'a Advice,
}

impl Report {
    /// The defaults apply where the user has given neither `--format` nor `-o`.
    pub fn new(
        options: &OutputOptions,
        default_format: Format,
        default_file: fn(Format) -> Option<String>,
    ) -> Result<Self> {
        let format = match (options.format, &options.output) {
            (Some(format), _) => format,
            (None, Some(path)) if path.as_os_str() != "-" => Format::of_file(path)?,
            (None, _) => default_format,
        };
        let path = options.output.clone().or_else(|| default_file(format).map(PathBuf::from));
        let output = Output::prepare(path.as_deref())?;
        ensure!(
            !(format == Format::Pprof
                && matches!(output, Output::Stdout)
                && io::stdout().is_terminal()),
            "pprof's format is binary and cannot be shown on a terminal; name a file with -o"
        );
        let view = match (options.all_frames, options.python_only) {
            (true, _) => View::All,
            (_, true) => View::Python,
            _ => View::WithoutCallHelpers,
        };
        Ok(Self { output, format, view })
    }

    /// Reads the recording, writes its profile, and prints any warnings about it.
    pub fn write(&self, perf: &Perf, recording: &Recording) -> Result<()> {
        // perf takes the name `-` for its standard input.
        let path = std::path::absolute(recording.path)?;
        let events = events::list(perf, &path)?;
        let event = choose_event(&events, recording.event)?;
        let prepared = PreparedRecording::new(perf, &path, recording.survey, event)?;

        let mut builder = Builder::new(self.view, event, self.format.has_timeline());
        let is_wanted = |other: &Event| other.is_called(&event.name);
        let mut parser = Parser::new(&events, is_wanted);
        perf_script::read_samples(perf, &prepared.path, recording, &mut parser, &mut builder)?;
        let (quality, dropped) = (builder.stack_quality(), builder.dropped);
        let profile = builder.finish(recording.title, event);
        let samples = profile.total().samples;

        let others = events.iter().filter(|it| !it.is_dummy() && !is_wanted(it));
        let others = others.map(|it| quoted(&it.name)).collect::<Vec<_>>().join(", ");
        if recording.event.is_none() && !others.is_empty() {
            tell(format_args!(
                "showing the event {}; `perftramp report --event` can show the others: {others}",
                event.name
            ));
        }
        if dropped > 0 {
            tell(format_args!(
                "{dropped} samples of perftramp's own work are left out; use --all-frames to keep them"
            ));
        }
        ensure!(samples > 0, no_samples(&event.name));
        signals::check()?;
        self.output.write(|out| self.format.write(&profile, out))?;
        if let Output::File { given, .. } = &self.output {
            tell(format_args!("wrote {}: {}", quoted(given), profile.summary()));
        }
        // The kernel also counts as lost the missed intervals that it has added to a later sample.
        let recovered = profile
            .interval
            .map_or(0, |_| profile.count(profile.total().weight).saturating_sub(samples));
        let lost = parser.lost.max(recording.survey.lost.saturating_sub(recovered));
        for warning in warnings::list(perf, recording, event, &quality, samples, lost) {
            tell(format_args!("warning: {warning}"));
        }
        Ok(())
    }
}

/// The error message for a recording that has no samples of `event`.
pub fn no_samples(event: &str) -> String {
    let cause =
        if events::is_clock(event) { "used almost no CPU time" } else { "never caused that event" };
    format!("there are no samples of {event}: the program {cause}; record it while it is busy")
}

fn choose_event<'a>(events: &'a [Event], name: Option<&str>) -> Result<&'a Event> {
    let real = || events.iter().filter(|event| !event.is_dummy());
    real().find(|event| name.is_none_or(|name| event.is_called(name))).with_context(|| {
        let names = real().map(|event| quoted(&event.name)).collect::<Vec<_>>().join(", ");
        format!("the recording has no event {}; it has: {names}", name.unwrap_or("with samples"))
    })
}
