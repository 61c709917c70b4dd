//! Making a recording: this module chooses the settings, runs `perf record`, and writes the report.

mod dry_run;
mod interpreter;
mod launch;
mod options;
mod perf_options;
mod plan;
mod recording_file;
mod running;
mod session;
mod switched;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;

use self::interpreter::Interpreter;
pub use self::options::Options;
use self::plan::Plan;
use self::recording_file::RecordingFile;
use self::session::Session;
use self::switched::Switched;
use crate::perf::Perf;
use crate::report::{Advice, Report};
use crate::text::tell;
use crate::{kernel, signals};

/// Makes the recording that `options` describe, and writes `report` from it.
pub fn record(options: &Options, report: Report) -> Result<ExitCode> {
    let perf = Perf::find()?;
    let access = kernel::access()?;
    signals::catch();
    if options.pid.is_some() {
        signals::catch_interrupt_even_if_ignored();
    }
    let (plan, names, switched) = match options.pid {
        Some(pid) => plan_for_process(pid, options)?,
        None => plan_for_command(options),
    };
    signals::check()?;
    let settings = perf_options::choose(plan, &perf, access, options);
    if options.dry_run {
        writeln!(io::stdout(), "{}", dry_run::stock_command(plan, &settings.flags, options)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let session = Session {
        options,
        data: RecordingFile::new(options.keep_data.as_deref())?,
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
    match options.pid {
        Some(pid) => session.attach(pid),
        None => session.launch(&launch::switches(plan, options)),
    }
}

/// The plan, the remedy if it gives no Python frames, and the names that we have switched on.
fn plan_for_process(pid: u32, options: &Options) -> Result<(Plan, String, Switched)> {
    running::check(pid)?;
    let remedy = "give a process of CPython 3.6-3.11 that calls functions, or start the program \
                  with `perftramp record`";
    let (switched, plan) = match options.dry_run {
        true => (Switched::default(), running::names(pid)),
        false => Switched::on(pid, options),
    };
    Ok((plan.unwrap_or(Plan::for_command(None, options.mode)), remedy.to_owned(), switched))
}

fn plan_for_command(options: &Options) -> (Plan, String, Switched) {
    let interpreter = Interpreter::of(&options.command[0]);
    let plan = Plan::for_command(interpreter.as_ref(), options.mode);
    let mut remedy = "the command must run CPython 3.6 or later, and pass LD_PRELOAD on to it";
    if let Some(Interpreter { version: version @ [major, minor], .. }) = interpreter {
        if version >= [3, 12] {
            let unused = if options.mode.is_some() { ", and no modes or lines" } else { "" };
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
