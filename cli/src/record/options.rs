//! The command-line options that say what to record, and how.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use clap::{ValueHint, value_parser};
use protocol::settings::Mode;

#[derive(clap::Args)]
pub struct Options {
    /// The command to run, with its arguments
    #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub command: Vec<OsString>,
    /// Record a running process and its descendants, enabling Python function names while it does
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pub pid: Option<u32>,
    /// Stop recording after this time; the program keeps running
    #[arg(short, long, value_name = "SECONDS", value_parser = parse_seconds)]
    pub duration: Option<Duration>,
    /// Samples per second [default: 999, or 199 in mixed mode and with a jitdump]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = value_parser!(u32).range(1..))]
    pub rate: Option<u32>,
    /// How Python functions get their names; the default suits almost all uses [default: PERFTRAMP_MODE, or else deep]
    #[arg(long, value_parser = mode_parser())]
    pub mode: Option<Mode>,
    /// Give each Python frame its line, the running one included; this needs deep mode
    #[arg(long)]
    pub lines: bool,
    /// The event to sample, from `perf list`
    #[arg(short, long, default_value = "cpu-clock")]
    pub event: String,
    /// Also save the samples in this perf.data file, for `perftramp report` and for perf
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    pub keep_data: Option<PathBuf>,
    /// Pass one more argument to `perf record`; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    pub perf_arg: Vec<OsString>,
    /// Print the perf command that records the same stacks, and record nothing
    #[arg(short = 'n', long)]
    pub dry_run: bool,
}

fn mode_parser() -> impl TypedValueParser<Value = Mode> {
    let help = |mode| match mode {
        Mode::Deep => "All Python callers, and the native frames between the innermost 60 or so",
        Mode::Mixed => "Every native and Python frame, to a depth of about 100 Python calls",
        Mode::Flat => "No stacks, only the time in each Python or native function's own code",
    };
    PossibleValuesParser::new(Mode::ALL.map(|it| PossibleValue::new(it.word()).help(help(it))))
        .try_map(|word| Mode::from_word(&word).ok_or("there is no such mode"))
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration.filter(|it| !it.is_zero()).ok_or("use a number of seconds above 0, such as 10 or 0.5")
}
