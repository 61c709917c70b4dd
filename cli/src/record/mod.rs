//! `perftramp record`: plans a recording, has perf make it, and hands it to the report.

mod data_file;
mod dry_run;
mod interpreter;
mod launch;
mod plan;
mod running;
mod session;
mod settings;
mod switched;

use std::ffi::OsString;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{ArgGroup, ValueHint, value_parser};

use self::data_file::DataFile;
use self::interpreter::Interpreter;
use self::plan::Plan;
use self::session::Session;
use self::switched::Switched;
use crate::formats::Format;
use crate::perf::Perf;
use crate::report::{Advice, Report, ResultArguments};
use crate::text::tell;
use crate::{kernel, signals};

#[derive(clap::Args)]
#[command(group = ArgGroup::new("target").required(true).args(["command", "pid"]))]
#[command(
    override_usage = "perftramp record [OPTIONS] -- COMMAND...\n       perftramp record [OPTIONS] -p PID"
)]
#[command(after_help = "Without -o or --format, the result is flame.svg.")]
pub struct Arguments {
    /// The command to run, with its arguments
    #[arg(trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
    /// Record a running process and its descendants, with names on meanwhile
    #[arg(short, long, value_parser = value_parser!(u32).range(1..))]
    pid: Option<u32>,
    /// Stop recording after this time; the program runs on
    #[arg(short, long, value_name = "SECONDS", value_parser = seconds)]
    duration: Option<Duration>,
    #[command(flatten)]
    result: ResultArguments,
    /// Samples a second [default: 999, or 199 where perf copies whole stacks]
    #[arg(short = 'F', long, value_name = "HZ", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,
    /// Which frames a stack has [default: PERFTRAMP_MODE, or else deep]
    #[arg(long)]
    mode: Option<Mode>,
    /// Add line numbers, in deep mode
    #[arg(long)]
    lines: bool,
    /// The event to sample, from `perf list`
    #[arg(short, long, default_value = "cpu-clock")]
    event: String,
    /// Keep perf's recording in this file, and the files that it needs
    #[arg(long, value_name = "FILE", value_hint = ValueHint::FilePath)]
    keep_data: Option<PathBuf>,
    /// Give `perf record` one more argument; may be repeated
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    perf_arg: Vec<OsString>,
    /// Print the perf command that records the same stacks, and stop
    #[arg(short = 'n', long)]
    dry_run: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Mode {
    /// The innermost native frames, then all Python callers
    Deep,
    /// Every native and Python frame, to a depth of about 100 Python calls
    Mixed,
    /// No stacks: the time in each function's own code, Python or native
    Flat,
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let duration = text.parse().ok().and_then(|number| Duration::try_from_secs_f64(number).ok());
    duration.filter(|it| !it.is_zero()).ok_or("use a number of seconds above 0, such as 10 or 0.5")
}

pub fn run(mut arguments: Arguments) -> Result<ExitCode> {
    ensure!(
        !arguments.lines || arguments.mode.is_none_or(|mode| mode == Mode::Deep),
        "only deep mode has lines; leave out --lines or --mode"
    );
    if arguments.lines {
        arguments.mode = Some(Mode::Deep);
    }
    let report = Report::new(&arguments.result, Format::Svg, Format::default_file)?;
    ensure!(
        !arguments.keep_data.as_ref().is_some_and(|path| report.output.is_file(path)),
        "--keep-data and -o name the same file; name two"
    );
    let perf = Perf::find()?;
    let access = kernel::access()?;
    signals::catch();
    if arguments.pid.is_some() {
        signals::catch_interrupt_even_if_ignored();
    }
    let (plan, names, switched) = match arguments.pid {
        Some(pid) => plan_for_process(pid, &arguments)?,
        None => plan_for_command(&arguments),
    };
    signals::check()?;
    let settings = settings::choose(plan, &perf, access, &arguments);
    if arguments.dry_run {
        writeln!(io::stdout(), "{}", dry_run::stock_command(plan, &settings.flags, &arguments)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let session = Session {
        arguments: &arguments,
        data: DataFile::new(arguments.keep_data.as_deref())?,
        advice: Advice {
            flag_prefix: "--perf-arg=",
            names,
            stacks: match switched.has_problems && plan != Plan::Deep {
                true => Some("see the warning about the process above"),
                false => plan.remedy_for_cut_stacks(),
            },
            asked_for_deep: plan == Plan::Deep,
            asked_for_flat: plan == Plan::Flat,
        },
        access,
        perf,
        settings,
        report,
        switched,
    };
    match arguments.pid {
        Some(pid) => session.attach(pid),
        None => session.launch(&launch::switches(plan, &arguments)),
    }
}

/// The plan, the remedy if it gives no Python frames, and the names that we have switched on.
fn plan_for_process(pid: u32, arguments: &Arguments) -> Result<(Plan, String, Switched)> {
    running::check(pid)?;
    let remedy = "give a process of CPython 3.6-3.11 that calls functions, or start the program \
                  with `perftramp record`";
    let (switched, plan) = match arguments.dry_run {
        true => (Switched::default(), running::names(pid)),
        false => Switched::on(pid, arguments),
    };
    Ok((plan.unwrap_or(Plan::for_command(None, arguments.mode)), remedy.to_owned(), switched))
}

fn plan_for_command(arguments: &Arguments) -> (Plan, String, Switched) {
    let interpreter = Interpreter::of(&arguments.command[0]);
    let plan = Plan::for_command(interpreter.as_ref(), arguments.mode);
    let mut remedy = "the command must run CPython 3.6 or later, and pass LD_PRELOAD on to it";
    if let Some(Interpreter { version: version @ [major, minor], .. }) = interpreter {
        if version >= [3, 12] {
            let unused = if arguments.mode.is_some() { ", and no modes or lines" } else { "" };
            tell(format_args!(
                "Python {major}.{minor} has its own support: {}{unused}",
                plan.offer()
            ));
            remedy = "start Python without -E or -I; `perftramp doctor --python PATH` checks it";
        } else if version < [3, 6] {
            remedy = "use CPython 3.6 or later";
            tell(format_args!(
                "warning: this Python {major}.{minor} cannot name its functions; {remedy}"
            ));
        }
    }
    (plan, remedy.to_owned(), Switched::default())
}
