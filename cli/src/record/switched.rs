//! Names in a running process and its descendants: on for the recording, and afterwards as they were.

use std::ffi::OsString;

use super::plan::Plan;
use super::{Arguments, launch, running};
use crate::attach::{self, DEFAULT_LIMIT, Names, NoPython};
use crate::library::JIT_SWITCH;
use crate::text::tell;
use crate::{processes, signals};

/// Switches names off again when it is dropped.
#[derive(Default)]
pub struct Switched {
    /// The processes in which we have switched them on.
    ours: Vec<u32>,
    /// Those that we have left as they were.
    others: Vec<u32>,
}

impl Switched {
    /// Also returns the plan that suits the names, if there are any.
    pub fn on(root: u32, arguments: &Arguments) -> (Self, Option<Plan>) {
        let wanted = Plan::for_command(None, arguments.mode);
        let mut variables: Vec<_> = (launch::switches(wanted, arguments).into_iter())
            .map(|(name, value)| (name.to_owned(), OsString::from(value)))
            .collect();
        variables.push((JIT_SWITCH.into(), "0".into()));
        variables.extend(attach::settings());

        let (mut switched, mut plan) = (Self::default(), None);
        for pid in running::family(root).into_iter().take_while(|_| signals::received().is_none()) {
            let names = attach::switch_on(pid, DEFAULT_LIMIT, &variables);
            let is_ours = names.as_ref().is_ok_and(|names| !names.were_on);
            if is_ours { &mut switched.ours } else { &mut switched.others }.push(pid);
            let found = match names {
                Ok(names) => Some(plan_for(pid, &names)),
                Err(error) if error.is::<NoPython>() || !processes::is_alive(pid) => None,
                Err(_) if signals::received().is_some() => None,
                // Its files tell whether it has had names, and we need no ptrace to see those.
                Err(error) => running::names(pid).or_else(|| {
                    tell(format_args!("warning: Python names are off in process {pid}: {error:#}"));
                    None
                }),
            };
            if found.is_some_and(|it| it != wanted) && arguments.mode.is_some() && !is_ours {
                tell(format_args!(
                    "warning: process {pid} keeps the mode that it has; `perftramp detach {pid}` ends that"
                ));
            }
            plan = plan.or(found);
        }
        (switched, plan)
    }
}

fn plan_for(pid: u32, names: &Names) -> Plan {
    let has_no_image = |plan: &Plan| matches!(plan, Plan::FramePointers | Plan::InnermostOnly);
    match names.mode.as_str() {
        _ if names.uses_dump => Plan::JitDump,
        "deep" => Plan::Deep,
        "flat" => Plan::Flat,
        _ => running::names(pid).filter(has_no_image).unwrap_or(Plan::Mixed),
    }
}

impl Drop for Switched {
    fn drop(&mut self) {
        // A child that was forked meanwhile has inherited the names.
        let mut all: Vec<_> = self.ours.iter().flat_map(|&pid| running::family(pid)).collect();
        all.retain(|pid| !self.others.contains(pid) && attach::has_been_attached(*pid));
        all.sort_unstable();
        all.dedup();
        for pid in all {
            if let Err(error) = attach::switch_off(pid, DEFAULT_LIMIT)
                && processes::is_alive(pid)
            {
                tell(format_args!(
                    "warning: names stay on until `perftramp detach {pid}`: {error:#}"
                ));
            }
        }
    }
}
