//! `perftramp record --dry-run`: the shell command that makes the same recording with plain perf.

use std::ffi::OsString;

use anyhow::Result;

use super::plan::Plan;
use super::{Options, running};
use crate::text::command_line;

pub fn perf_command(plan: Plan, flags: &[OsString], options: &Options) -> Result<String> {
    let perftramp = OsString::from(std::env::current_exe()?);
    let variables = plan.variables(options).into_iter();
    let mut words: Vec<OsString> =
        variables.map(|(name, value)| format!("{name}={value}").into()).collect();
    let mut attach_commands = String::new();
    let family = options.pid.map(running::family).unwrap_or_default();
    let family: Vec<_> = family.iter().map(u32::to_string).collect();
    if options.pid.is_some() {
        words.extend([perftramp, "attach".into()]);
        let attach = command_line(std::mem::take(&mut words));
        attach_commands = family.iter().map(|pid| format!("{attach} {pid}; ")).collect();
    } else {
        // If perf started `perftramp run`, the exec would leave it with two mappings of libc, which breaks
        // unwinding: see `perf::execs`.
        words.extend([perftramp, "run".into(), "--".into()]);
    }
    words.extend(["perf".into(), "record".into()]);
    words.extend(flags.iter().cloned());
    words.extend(["-o".into(), options.keep_data.clone().unwrap_or("perf.data".into()).into()]);
    if options.pid.is_some() {
        words.extend(["-p".into(), family.join(",").into()]);
        if let Some(duration) = options.duration {
            words.extend(["--".into(), "sleep".into(), duration.as_secs_f64().to_string().into()]);
        }
    } else {
        words.push("--".into());
        words.extend(options.command.iter().cloned());
    }
    Ok(attach_commands + &command_line(words))
}
