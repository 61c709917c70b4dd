//! `perftramp record --dry-run`.

use std::ffi::OsString;

use anyhow::Result;

use super::plan::Plan;
use super::{Options, launch, running};
use crate::text::command_line;

/// The shell command that makes the same recording with perf itself.
pub fn stock_command(plan: Plan, flags: &[OsString], options: &Options) -> Result<String> {
    let us = OsString::from(std::env::current_exe()?);
    let switches = launch::switches(plan, options).into_iter();
    let mut words: Vec<OsString> =
        switches.map(|(name, value)| format!("{name}={value}").into()).collect();
    let mut first = String::new();
    let family = options.pid.map(running::family).unwrap_or_default();
    let family: Vec<_> = family.iter().map(u32::to_string).collect();
    if options.pid.is_some() {
        words.extend([us, "attach".into()]);
        let attach = command_line(std::mem::take(&mut words));
        first = family.iter().map(|pid| format!("{attach} {pid}; ")).collect();
    } else {
        // Under perf, our exec would leave it with two mappings of libc: see `perf::execs`.
        words.extend([us, "run".into(), "--".into()]);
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
    Ok(first + &command_line(words))
}
