//! Recording a process that is already running, with the children that it already has.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::interpreter::Interpreter;
use super::plan::Plan;
use crate::perf::Perf;
use crate::perf::recorder::{Recorder, Settings};
use crate::process;
use protocol::files::FileKind;

pub fn check(pid: u32) -> Result<()> {
    ensure!(
        process::is_alive(pid),
        "there is no process {pid}; `pgrep -a python` lists those to choose from"
    );
    process::refuse_thread(pid)?;
    if let Err(error) = process::mapped_names(pid) {
        bail!("cannot look into process {pid}: {error}; run this as its user, or as root");
    }
    Ok(())
}

/// The process and those of its descendants that this user may record.
pub fn family(pid: u32) -> Vec<u32> {
    let mut family = process::family(pid);
    family.retain(|&member| member == pid || process::mapped_names(member).is_ok());
    family
}

pub fn thread_count(pid: u32) -> usize {
    let of = |member| process::status(member, "Threads")?.parse::<usize>().ok();
    family(pid).into_iter().filter_map(of).sum()
}

/// The plan that suits the names that are on in the process, or else in a descendant, if any are.
pub fn names(pid: u32) -> Option<Plan> {
    family(pid).into_iter().find_map(|pid| {
        let names = process::mapped_names(pid).ok()?;
        let kinds: Vec<_> =
            names.iter().filter_map(|name| Some(FileKind::parse(name)?.0)).collect();
        let plans = [
            (FileKind::CallTree, Plan::Deep),
            (FileKind::JitDump, Plan::JitDump),
            (FileKind::Image, Plan::Mixed),
        ];
        if let Some((_, plan)) = plans.into_iter().find(|(kind, _)| kinds.contains(kind)) {
            return Some(plan);
        }
        fs::metadata(protocol::files::map_path(pid)).ok()?;
        // We do not run another user's program.
        let own = fs::read_link(process::path(pid, "exe")).ok();
        let own = own.filter(|_| process::owner(pid) == Some(process::user()));
        let interpreter = own.and_then(|program| Interpreter::of(program.as_os_str()));
        let has_frame_pointers = interpreter.is_some_and(|it| it.frame_pointers);
        Some(if has_frame_pointers { Plan::FramePointers } else { Plan::InnermostOnly })
    })
}

pub fn start(perf: &Perf, settings: &Settings, pid: u32, data: &Path) -> Result<Recorder> {
    let mut members = family(pid);
    loop {
        let result = Recorder::start(perf, settings, &members, data);
        // perf gives up if one of them has ended meanwhile.
        let count = members.len();
        members.retain(|&member| member == pid || process::is_alive(member));
        if result.is_ok() || members.len() == count {
            return result;
        }
    }
}

/// The process's command line.
pub fn title(pid: u32) -> String {
    let line = fs::read(process::path(pid, "cmdline")).unwrap_or_default();
    format!("{} (process {pid})", String::from_utf8_lossy(&line).replace('\0', " ").trim_end())
}
