//! What to write, and where.

use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use clap::ValueHint;

use crate::formats::Format;
use crate::output::Output;
use crate::profile::{Detail, Labels, Profile};
use crate::text::{quoted, tell, warnings_so_far};

#[derive(clap::Args)]
pub struct OutputOptions {
    /// The file to write, or - for standard output; may be repeated
    #[arg(short, long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    output: Vec<PathBuf>,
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

/// [`Report::new`] has checked that each output is writable.
#[derive(Clone)]
pub struct Report {
    pub outputs: Vec<(Output, Format)>,
    pub detail: Detail,
}

impl Report {
    /// The defaults apply where the user has given neither `--format` nor `-o`.
    pub fn new(
        options: &OutputOptions,
        default_format: Format,
        default_file: fn(Format) -> Option<String>,
    ) -> Result<Self> {
        let detail = match (options.all_frames, options.python_only) {
            (true, _) => Detail::All,
            (_, true) => Detail::Python,
            _ => Detail::WithoutCallHelpers,
        };
        let mut report = Self { outputs: Vec::new(), detail };
        let given_format = options.format.unwrap_or(default_format);
        if options.output.is_empty() {
            report.add(default_file(given_format).as_deref().map(Path::new), given_format)?;
        }
        for path in &options.output {
            // Among several files, `--format` is for those whose names do not say.
            let format = match (options.format, Format::of_file(path)) {
                (Some(format), of_file) if options.output.len() == 1 || of_file.is_err() => format,
                _ if path.as_os_str() == "-" => default_format,
                (_, of_file) => of_file?,
            };
            report.add(Some(path), format)?;
        }
        Ok(report)
    }

    fn add(&mut self, path: Option<&Path>, format: Format) -> Result<()> {
        let output = Output::prepare(path)?;
        ensure!(
            !(format == Format::Pprof && output == Output::Stdout && io::stdout().is_terminal()),
            "pprof's format is binary and cannot be shown on a terminal; name a file with -o"
        );
        ensure!(
            !self
                .outputs
                .iter()
                .any(|(other, _)| *other == output || path.is_some_and(|it| other.is_file(it))),
            "-o names {} twice; give each output its own file",
            quoted(path.unwrap_or("-".as_ref()))
        );
        self.outputs.push((output, format));
        Ok(())
    }

    pub fn writes_to(&self, path: &Path) -> bool {
        self.outputs.iter().any(|(output, _)| output.is_file(path))
    }

    pub fn has_timeline(&self) -> bool {
        self.outputs.iter().any(|(_, format)| format.has_timeline())
    }

    /// Writes each output, even if another cannot be written. Calls `written` for each file.
    pub fn write_quietly(
        &self,
        profile: &Profile,
        mut written: impl FnMut(&Path, &Profile),
    ) -> Result<()> {
        let shown = profile.view(self.detail);
        ensure!(!shown.counts.is_empty(), super::no_samples(&shown.about));
        let labels = Labels::new(&shown, self.detail == Detail::All);
        let results = self.outputs.iter().map(|(output, format)| {
            output.write(|out| format.write(&shown, &labels, out))?;
            if let Output::File { given, .. } = output {
                written(given, &shown);
            }
            Ok(())
        });
        results.fold(Ok(()), Result::and)
    }

    /// Also tells the user what was written, and the warnings that are new to them.
    pub fn write(&self, profile: &Profile) -> Result<()> {
        self.write_quietly(profile, |path, shown| {
            tell(format_args!("wrote {}: {}", quoted(path), shown.summary()))
        })?;
        // A table ends in the same remarks.
        if !(self.outputs.contains(&(Output::Stdout, Format::Table)) && io::stdout().is_terminal())
        {
            let told = warnings_so_far();
            let warnings = profile.about.warnings.iter().filter(|it| !told.contains(it));
            warnings.for_each(|warning| tell(format_args!("warning: {warning}")));
            profile.about.notes.iter().for_each(tell);
        }
        Ok(())
    }
}
