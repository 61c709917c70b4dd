//! Recording a process that is already running, with its descendants.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use protocol::files::{FileKind, map_path};

use super::interpreter::Interpreter;
use super::plan::Plan;
use crate::perf::Perf;
use crate::perf::data::Survey;
use crate::perf::missing_mappings::MissingMappings;
use crate::perf::recorder::{Recorder, Settings};
use crate::process;
use crate::text::tell;

/// What perf may have missed of the processes that were running when it began to record.
///
/// perf is given a list of processes, and takes a while to start. It never records a process that is
/// forked before it has opened its events. It does record one that is forked between then and its enabling
/// of the events, but it does not learn that one's name or mappings.
pub struct Coverage {
    /// The processes that were forked while perf was starting.
    late: Vec<u32>,
    pub missing_mappings: MissingMappings,
}

impl Coverage {
    /// Call this once the missing mappings have been added to the recording.
    pub fn warn_of_gaps(&self, survey: &Survey) {
        let warn = |pids: Vec<&u32>, what| {
            let pids: Vec<_> = pids.into_iter().map(u32::to_string).collect();
            if survey.is_complete && !pids.is_empty() {
                tell(format_args!(
                    "warning: {what}: {}; to record every process, start the program with \
                     `perftramp record`",
                    pids.join(", ")
                ));
            }
        };
        let is_absent =
            |pid: &&u32| !survey.active.contains(pid) && !survey.described.contains(pid);
        warn(
            self.late.iter().filter(is_absent).collect(),
            "these processes were forked while perf was starting, and have no samples",
        );
        warn(
            survey.active.difference(&survey.described).collect(),
            "perf did not see these processes start, so their samples have no names",
        );
    }
}

/// Fails unless `pid` is a process that this user may record.
pub fn check(pid: u32) -> Result<()> {
    ensure!(
        process::is_alive(pid),
        "there is no process {pid}; `pgrep -a python` lists the Python processes"
    );
    process::ensure_not_thread(pid)?;
    if let Err(error) = process::mapped_names(pid) {
        bail!(
            "cannot read the mappings of process {pid}: {error}; run this as its user, or as root"
        );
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
    family(pid).into_iter().flat_map(process::threads).count()
}

/// The plan that suits the names that are enabled in the process, or else in a descendant.
pub fn plan_for_existing_names(pid: u32) -> Option<Plan> {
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
        fs::metadata(map_path(pid)).ok()?;
        // We do not run another user's program.
        let own = fs::read_link(process::path(pid, "exe")).ok();
        let own = own.filter(|_| process::owner(pid) == Some(process::user()));
        let interpreter = own.and_then(|program| Interpreter::of(program.as_os_str()));
        let has_frame_pointers = interpreter.is_some_and(|it| it.frame_pointers);
        Some(if has_frame_pointers { Plan::FramePointers } else { Plan::InnermostOnly })
    })
}

pub fn start(
    perf: &Perf,
    settings: &Settings,
    pid: u32,
    data: &Path,
) -> Result<(Recorder, Coverage)> {
    let mut members = family(pid);
    let recorder = loop {
        // perf gives up if one of them has ended meanwhile.
        let has_ended = |&member: &u32| member != pid && process::is_exiting(member);
        match Recorder::start(perf, settings, &members, data) {
            Err(_) if members.iter().any(has_ended) => members.retain(|it| !has_ended(it)),
            result => break result?,
        }
    };
    let (listed, late): (Vec<_>, _) = family(pid).into_iter().partition(|it| members.contains(it));
    let missing_mappings = MissingMappings::of(&listed, &late);
    Ok((recorder, Coverage { late, missing_mappings }))
}

/// The process's command line.
pub fn title(pid: u32) -> String {
    let line = fs::read(process::path(pid, "cmdline")).unwrap_or_default();
    format!("{} (process {pid})", String::from_utf8_lossy(&line).replace('\0', " ").trim_end())
}
