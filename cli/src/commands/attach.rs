//! `perftramp attach` and `perftramp detach`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;

use crate::perf::Perf;
use crate::process::{Connection, DEFAULT_LIMIT, Names, settings, warn};
use crate::text::tell;
use crate::{kernel, signals};

#[derive(clap::Args)]
pub struct Arguments {
    /// The process
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    pid: u32,
    /// Give up if the process reaches no safe point in this time
    #[arg(long, value_name = "SECONDS", default_value_t = DEFAULT_LIMIT.as_secs() as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..))]
    timeout: u32,
}

pub fn attach(Arguments { pid, timeout }: Arguments) -> Result<ExitCode> {
    signals::catch();
    let names = Connection::open_when_ready(pid, Duration::from_secs(timeout.into()))?
        .enable(&settings(), false)?;
    names.problems.iter().for_each(|problem| warn(pid, problem));
    let (already, perf) = (if names.were_on { " already" } else { "" }, perf_command(&names));
    tell(format_args!(
        "names are{already} on in process {pid}, in {} mode; record it with `{perf} -p {pid}`",
        names.mode
    ));
    Ok(ExitCode::SUCCESS)
}

/// The start of a command with which this user can record those names.
fn perf_command(names: &Names) -> String {
    let mut words = vec!["perf record"];
    words.extend(names.uses_dump.then_some("-k 1"));
    if names.mode != "flat" {
        words.push("--call-graph dwarf");
        let limited = kernel::access().ok().filter(|&it| it == kernel::Access::UserOnly);
        words.extend(limited.and_then(|access| Perf::find().ok()?.flag_for(access)));
    }
    words.join(" ")
}

pub fn detach(Arguments { pid, timeout }: Arguments) -> Result<ExitCode> {
    signals::catch();
    let (were_on, problems) =
        Connection::open_when_ready(pid, Duration::from_secs(timeout.into()))?.disable()?;
    problems.iter().filter(|_| were_on).for_each(|problem| warn(pid, problem));
    tell(format_args!("names are{} off in process {pid}", if were_on { "" } else { " already" }));
    Ok(ExitCode::SUCCESS)
}
