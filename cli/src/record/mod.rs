//! Making a recording: this module chooses the settings, and starts the session.

mod checkpoints;
mod dry_run;
mod interpreter;
mod kept_data;
mod live;
mod options;
#[allow(unsafe_code)]
mod paused_child;
mod plan;
mod running;
mod session;
mod settings;
mod temporary_names;

use std::ffi::OsString;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use cpython_layout::{Support, Version, supported_versions};
use protocol::settings::{BUILTIN, Mode, PYTHON_JIT, asks_for_jit, is_yes};

use self::checkpoints::Checkpoints;
use self::interpreter::Interpreter;
pub use self::options::Options;
use self::plan::Plan;
use self::session::Session;
use self::temporary_names::TemporaryNames;
use crate::perf::Perf;
use crate::report::{Advice, Report, Tool};
use crate::text::{tell, warn};
use crate::{kernel, process, signals};

/// Makes the recording that `options` describe, and writes `report` from it.
pub fn record(options: &Options, report: Report) -> Result<ExitCode> {
    let access = kernel::access()?;
    signals::catch();
    if options.pid.is_some() {
        signals::catch_interrupt_even_if_ignored();
    }
    let (plan, advice, temporary_names) = match options.pid {
        Some(pid) => plan_for_process(pid, options)?,
        None => plan_for_command(options),
    };
    signals::check()?;
    if options.dry_run {
        let flags = settings::perf_flags(plan, Perf::find().ok().as_ref(), access, options);
        writeln!(io::stdout(), "{}", dry_run::perf_command(plan, &flags.words, options)?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let (settings, checkpoints) =
        (settings::choose(plan, access, options)?, Checkpoints::new(&report));
    let session =
        Session { options, settings, access, report, checkpoints, advice, temporary_names };
    match options.pid {
        Some(pid) => session.attach(pid),
        None => session.launch(plan.variables(options)),
    }
}

/// Enables Python function names in the process, and chooses the plan that suits them.
fn plan_for_process(pid: u32, options: &Options) -> Result<(Plan, Advice, TemporaryNames)> {
    running::check(pid)?;
    let (temporary_names, plan) = match options.dry_run {
        true => (TemporaryNames::default(), running::plan_for_existing_names(pid)),
        false => TemporaryNames::enable(pid, options),
    };
    let plan = plan.unwrap_or(Plan::for_command(None, options.mode));
    let for_missing_names = format!(
        "choose a process that runs {} and makes Python calls, or start the program with \
         `perftramp record`",
        supported_versions()
    );
    let mut advice = advice_for(plan, for_missing_names);
    advice.already_named = temporary_names.already_named;
    advice.wants_lines = options.lines;
    advice.has_modes = !is_yes(process::variable(pid, BUILTIN));
    advice.known_cause_of_unreadable_names = match plan {
        Plan::JitDump if !advice.has_modes => Some(format!(
            "the interpreter's own perf support writes its jitdump only at exit; start the program \
             without {BUILTIN}"
        )),
        _ => jit_as_cause(process::variable(pid, PYTHON_JIT)),
    };
    if plan == Plan::Flat {
        advice.for_missing_names = format!(
            "flat mode names only the time in a function's own bytecode, so record with {}",
            advice.perftramp_mode_option(Mode::Deep)
        );
    }
    if temporary_names.has_problems && plan != Plan::Deep {
        advice.known_cause_of_cut_stacks = Some("see the warning about the process above".into());
    }
    Ok((plan, advice, temporary_names))
}

fn plan_for_command(options: &Options) -> (Plan, Advice, TemporaryNames) {
    let interpreter = Interpreter::of(&options.command[0]);
    let plan = Plan::for_command(interpreter.as_ref(), options.mode);
    let supported = format!("CPython {:#} or later", Version::oldest_supported());
    let mut advice =
        advice_for(plan, format!("the command must run {supported}, and pass LD_PRELOAD on to it"));
    match interpreter.map(|it| (it.version(), it.support())) {
        Some((version, Support::Builtin { .. })) => {
            let ignored = options.mode.map_or("", |_| "; --mode and --lines have no effect");
            tell(format_args!(
                "using the perf support of Python {version:#} itself, which gives the frames in the \
                 innermost 64 KB of each stack{ignored}"
            ));
            advice.has_modes = false;
            advice.for_missing_names =
                "start Python without -E or -I; `perftramp doctor --python PATH` checks it".into();
        }
        Some((version, Support::None)) => {
            warn(format_args!(
                "perftramp cannot show the functions of Python {version:#}; use {supported}"
            ));
            advice.for_missing_names = format!("use {supported}");
        }
        Some((_, Support::Hook(_))) | None => {
            advice.known_cause_of_unreadable_names = jit_as_cause(std::env::var_os(PYTHON_JIT));
        }
    }
    (plan, advice, TemporaryNames::default())
}

fn jit_as_cause(value_of_variable: Option<OsString>) -> Option<String> {
    asks_for_jit(value_of_variable)
        .then(|| format!("Python's JIT is enabled; start the program with {PYTHON_JIT}=0"))
}

fn advice_for(plan: Plan, for_missing_names: String) -> Advice {
    Advice {
        tool: Tool::Perftramp,
        for_missing_names,
        known_cause_of_cut_stacks: None,
        known_cause_of_unreadable_names: None,
        requested_mode: plan.mode(),
        already_named: None,
        wants_lines: false,
        has_modes: true,
    }
}
