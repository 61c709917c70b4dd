//! The formats that a [`Profile`] can be written in, one to a file.

mod firefox;
mod folded;
mod pprof;
mod speedscope;
mod svg;
mod table;

use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;

use crate::profile::Profile;
use crate::text::quoted;

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// Self and total time of each Python function (.txt)
    Table,
    /// A flame graph for the browser (.svg)
    Svg,
    /// One line for each stack (.folded)
    Folded,
    /// For speedscope (.speedscope.json)
    Speedscope,
    /// For the Firefox Profiler, with threads and a timeline (.firefox.json)
    Firefox,
    /// For pprof (.pb.gz, .pprof)
    Pprof,
}

impl Format {
    /// The first is the usual one.
    fn endings(self) -> &'static [&'static str] {
        match self {
            Self::Table => &[".txt"],
            Self::Svg => &[".svg"],
            Self::Folded => &[".folded"],
            Self::Speedscope => &[".speedscope.json"],
            Self::Firefox => &[".firefox.json"],
            Self::Pprof => &[".pb.gz", ".pprof"],
        }
    }

    pub fn of_file(path: &Path) -> Result<Self> {
        let name = format!(".{}", path.file_name().unwrap_or_default().display()).to_lowercase();
        let formats = || Self::value_variants().iter().copied();
        formats().find(|it| it.endings().iter().any(|end| name.ends_with(end))).with_context(|| {
            let endings = formats().map(|it| it.endings()[0]).collect::<Vec<_>>().join(", ");
            format!(
                "{} names no format; give --format, or end it in one of {endings}",
                quoted(path)
            )
        })
    }

    /// The file that `record` writes unless it is told another.
    pub fn default_file(self) -> Option<String> {
        let stem = if self == Self::Svg { "flame" } else { "profile" };
        (self != Self::Table).then(|| format!("{stem}{}", self.endings()[0]))
    }

    pub fn has_timeline(self) -> bool {
        matches!(self, Self::Speedscope | Self::Firefox)
    }

    pub fn write(self, profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
        match self {
            Self::Table => table::write(profile, out),
            Self::Svg => svg::write(profile, out),
            Self::Folded => folded::write(profile, out),
            Self::Speedscope => speedscope::write(profile, out),
            Self::Firefox => firefox::write(profile, out),
            Self::Pprof => pprof::write(profile, out),
        }
    }
}
