//! `perftramp report`, and the second half of `record`: from a recording to a result.

mod prepare;
mod read_samples;
mod warnings;

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueHint;

use self::prepare::Prepared;
pub use self::warnings::Advice;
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
    /// The format [default: by the ending of FILE]
    #[arg(short, long)]
    format: Option<Format>,
    /// Keep the interpreter's call plumbing, and whole paths
    #[arg(long, conflicts_with = "python_only")]
    all_frames: bool,
    /// Keep Python frames alone
    #[arg(long)]
    python_only: bool,
}

/// What is to be written, and where. It is known to be possible.
pub struct Report {
    pub output: Output,
    format: Format,
    view: View,
}

pub struct Recording<'a> {
    pub path: &'a Path,
    pub survey: &'a Survey,
    pub title: &'a str,
    pub event: Option<&'a str>,
    pub advice: &'a Advice,
}

impl Report {
    pub fn new(
        arguments: &OutputOptions,
        default_format: Format,
        default_file: fn(Format) -> Option<String>,
    ) -> Result<Self> {
        let format = match (arguments.format, &arguments.output) {
            (Some(format), _) => format,
            (None, Some(path)) if path.as_os_str() != "-" => Format::of_file(path)?,
            (None, _) => default_format,
        };
        let path = arguments.output.clone().or_else(|| default_file(format).map(PathBuf::from));
        let output = Output::prepare(path.as_deref())?;
        ensure!(
            !(format == Format::Pprof
                && matches!(output, Output::Stdout)
                && io::stdout().is_terminal()),
            "pprof's format is binary; name a file with -o"
        );
        let view = match (arguments.all_frames, arguments.python_only) {
            (true, _) => View::All,
            (_, true) => View::Python,
            _ => View::Folded,
        };
        Ok(Self { output, format, view })
    }

    pub fn write(&self, perf: &Perf, recording: &Recording) -> Result<()> {
        // perf takes the name `-` for its standard input.
        let path = std::path::absolute(recording.path)?;
        let events = events::list(perf, &path)?;
        let event = choose(&events, recording.event)?;
        let prepared = Prepared::new(perf, &path, recording.survey, event)?;

        let mut builder = Builder::new(self.view, event, self.format.has_timeline());
        let is_wanted = |other: &Event| other.is_called(&event.name);
        let mut parser = Parser::new(&events, is_wanted);
        read_samples::read_samples(perf, &prepared.path, recording, &mut parser, &mut builder)?;
        let (reach, dropped) = (builder.reach(), builder.dropped);
        let profile = builder.finish(recording.title, event);
        let samples = profile.total().samples;

        let others = events.iter().filter(|it| !it.is_dummy() && !is_wanted(it));
        let others = others.map(|it| quoted(&it.name)).collect::<Vec<_>>().join(", ");
        if recording.event.is_none() && !others.is_empty() {
            tell(format_args!(
                "this shows {}; `report --event` chooses from: {others}",
                event.name
            ));
        }
        if dropped > 0 {
            tell(format_args!(
                "{dropped} samples of perftramp's own work are left out; --all-frames keeps them"
            ));
        }
        ensure!(samples > 0, no_samples(&event.name));
        signals::check()?;
        self.output.write(|out| self.format.write(&profile, out))?;
        if let Output::File { given, .. } = &self.output {
            tell(format_args!("wrote {}: {}", quoted(given), profile.summary()));
        }
        // The kernel also counts as lost the ticks that it has added to the weight of a later sample.
        let made_up = profile
            .tick
            .map_or(0, |_| profile.count(profile.total().weight).saturating_sub(samples));
        let lost = parser.lost.max(recording.survey.lost.saturating_sub(made_up));
        for warning in warnings::list(recording, event, &reach, samples, lost) {
            tell(format_args!("warning: {warning}"));
        }
        Ok(())
    }
}

pub fn no_samples(event: &str) -> String {
    let cause =
        if events::is_clock(event) { "used next to no CPU time" } else { "did not cause it" };
    format!("there are no samples of {event}: the program {cause}; record it while it is at work")
}

fn choose<'a>(events: &'a [Event], name: Option<&str>) -> Result<&'a Event> {
    let real = || events.iter().filter(|event| !event.is_dummy());
    real().find(|event| name.is_none_or(|name| event.is_called(name))).with_context(|| {
        let names = real().map(|event| quoted(&event.name)).collect::<Vec<_>>().join(", ");
        format!("the recording has no event {}; it has: {names}", name.unwrap_or("with samples"))
    })
}
