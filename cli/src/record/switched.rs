//! Names in a running process and its descendants: enabled for the recording, and afterwards as they were.
//!
//! Each recording holds a [`Claim`] on each process. Names that a recording has enabled are disabled by
//! whichever recording ends last, so recordings can overlap. Interpreters that start during the recording
//! are found by polling.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::plan::Plan;
use super::{Options, running};
use crate::perf::data::Survey;
use crate::process::{
    self, Claim, Connection, DEFAULT_LIMIT, Descendants, Names, NoPython, NotReady,
};
use crate::signals;
use crate::text::tell;
use protocol::settings::PERF_JIT_SUPPORT;

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A process that holds no running interpreter is looked at less often as it ages, down to this.
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// How long an attach to a new process may take, and how often it is tried. Others wait meanwhile.
const LIMIT_FOR_NEW_PROCESS: Duration = Duration::from_secs(1);
const MOST_ATTEMPTS: u32 = 3;
/// How many process ids a warning lists.
const MOST_LISTED: usize = 10;

/// Disables names again when it is dropped.
#[derive(Default)]
pub struct Switched {
    /// Dropping the sender stops the thread that looks for new processes.
    watcher: Option<(mpsc::Sender<()>, JoinHandle<Family>)>,
    /// Whether the library has reported a problem, such as a folder that cannot hold its images.
    pub has_problems: bool,
    failures: Failures,
}

/// Why names could not be enabled, by process. `None` if the user has been told already.
type Failures = BTreeMap<u32, Option<String>>;

struct Family {
    descendants: Descendants,
    variables: Vec<(String, OsString)>,
    members: BTreeMap<u32, Member>,
    failures: Failures,
    /// The library's problems that the user has been told of.
    problems: BTreeSet<String>,
}

enum Member {
    Claimed(Claim),
    Unnamed { first_seen: Instant, next_attempt: Instant, failed_attempts: u32 },
}

impl Switched {
    /// Also returns the plan that suits the names, if there are any.
    pub fn on(root: u32, options: &Options) -> (Self, Option<Plan>) {
        let wanted = Plan::for_command(None, options.mode);
        let mut variables: Vec<_> = (wanted.variables(options).into_iter())
            .map(|(name, value)| (name.to_owned(), OsString::from(value)))
            .collect();
        variables.push((PERF_JIT_SUPPORT.into(), "0".into()));
        variables.extend(process::settings());
        let mut family = Family {
            descendants: Descendants::of(root),
            variables,
            members: BTreeMap::new(),
            failures: Failures::new(),
            problems: BTreeSet::new(),
        };

        let mut plan = None;
        for pid in running::family(root).into_iter().take_while(|_| signals::received().is_none()) {
            let found = family.enable_at_start(pid);
            if found.is_some_and(|(found, were_on)| were_on && found != wanted)
                && options.mode.is_some()
            {
                tell(format_args!(
                    "warning: process {pid} keeps the mode that it has; `perftramp detach {pid}` ends that"
                ));
            }
            plan = plan.or(found.map(|(plan, _)| plan));
        }
        let (has_problems, (sender, receiver)) = (!family.problems.is_empty(), mpsc::channel());
        let watcher = thread::spawn(move || {
            while receiver.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                family.enable_in_new_processes();
            }
            family
        });
        (Self { watcher: Some((sender, watcher)), has_problems, failures: Failures::new() }, plan)
    }

    /// Disables the names that no other recording needs.
    pub fn end(&mut self) {
        if let Some((sender, watcher)) = self.watcher.take() {
            drop(sender);
            let mut family = watcher.join().expect("the watcher does not panic");
            family.disable_all();
            self.failures = family.failures;
        }
    }

    /// Lists the interpreters in the recording that never had names.
    pub fn warn_of_unnamed(&self, survey: &Survey) {
        let has_map = |pid: &&u32| protocol::files::map_path(**pid).exists();
        let mut by_cause = BTreeMap::<&str, Vec<String>>::new();
        for pid in survey.interpreters.difference(&survey.with_names).filter(|pid| !has_map(pid)) {
            let cause = match self.failures.get(pid) {
                Some(None) => continue,
                Some(Some(cause)) => cause,
                None => {
                    "they ended before they could be attached to; start the program with `perftramp record`"
                }
            };
            by_cause.entry(cause).or_default().push(pid.to_string());
        }
        for (cause, pids) in by_cause {
            let more = pids.len().saturating_sub(MOST_LISTED);
            let more = if more > 0 { format!(" and {more} more") } else { String::new() };
            let listed = pids[..pids.len().min(MOST_LISTED)].join(", ");
            tell(format_args!(
                "warning: these Python processes have no function names: {listed}{more}: {cause}"
            ));
        }
    }
}

impl Drop for Switched {
    fn drop(&mut self) {
        self.end();
    }
}

impl Family {
    /// Returns the plan that suits the process's names, and whether it had them already.
    fn enable_at_start(&mut self, pid: u32) -> Option<(Plan, bool)> {
        let connection = Connection::open_when_ready(pid, DEFAULT_LIMIT);
        match connection.and_then(|connection| self.enable(pid, &connection)) {
            Ok(names) => Some((plan_for(pid, &names), names.were_on)),
            Err(error) if is_worth_waiting_for(&error) || !process::is_alive(pid) => None,
            Err(_) if signals::received().is_some() => None,
            Err(error) => {
                self.members.insert(pid, Member::unnamed(MOST_ATTEMPTS));
                self.failures.insert(pid, None);
                // Its files tell whether it has had names, and we need no ptrace to see those.
                running::names(pid).map(|plan| (plan, true)).or_else(|| {
                    tell(format_args!("warning: Python names are off in process {pid}: {error:#}"));
                    None
                })
            }
        }
    }

    fn enable(&mut self, pid: u32, connection: &Connection) -> Result<Names> {
        // The claim comes first, so that names are disabled later even if the answer is lost.
        self.members.insert(pid, Member::Claimed(connection.claim()?));
        let names = connection.enable(&self.variables, true)?;
        self.report(pid, &names.problems);
        Ok(names)
    }

    fn report(&mut self, pid: u32, problems: &[String]) {
        let new = problems.iter().filter(|&problem| self.problems.insert(problem.clone()));
        new.for_each(|problem| process::warn(pid, problem));
    }

    fn enable_in_new_processes(&mut self) {
        let living = self.descendants.update().clone();
        self.members.retain(|pid, member| {
            living.contains(pid) && !matches!(member, Member::Claimed(claim) if !claim.is_current())
        });
        for pid in living.into_iter().take_while(|_| signals::received().is_none()) {
            let member = self.members.entry(pid).or_insert(Member::unnamed(0));
            let &mut Member::Unnamed { first_seen, next_attempt, mut failed_attempts } = member
            else {
                continue;
            };
            if Instant::now() < next_attempt || failed_attempts >= MOST_ATTEMPTS {
                continue;
            }
            let enabled = Connection::open(pid, LIMIT_FOR_NEW_PROCESS).and_then(|connection| {
                match connection.is_temporary()? {
                    // It has inherited the names by a fork.
                    true => _ = self.members.insert(pid, Member::Claimed(connection.claim()?)),
                    false => _ = self.enable(pid, &connection)?,
                }
                Ok(())
            });
            if let Err(error) = enabled {
                if !is_worth_waiting_for(&error) && process::is_alive(pid) {
                    failed_attempts += 1;
                    self.failures.insert(pid, Some(format!("{error:#}")));
                }
                let next_attempt =
                    Instant::now() + (first_seen.elapsed() / 4).min(LONGEST_INTERVAL);
                self.members
                    .insert(pid, Member::Unnamed { first_seen, next_attempt, failed_attempts });
            }
        }
    }

    fn disable_all(&mut self) {
        // A process can fork while we are busy with others, so this looks until it finds no new one.
        let mut done = BTreeSet::new();
        loop {
            let new = self.descendants.update().iter().filter(|&&pid| done.insert(pid));
            let new: Vec<_> = new.copied().filter(|&pid| process::has_been_attached(pid)).collect();
            let mut has_disabled = false;
            for pid in new {
                match self.disable_unless_needed(pid) {
                    Ok(was_enabled) => has_disabled |= was_enabled,
                    Err(error) if is_worth_waiting_for(&error) || !process::is_alive(pid) => {}
                    Err(_) if self.failures.contains_key(&pid) => {}
                    Err(error) => tell(format_args!(
                        "warning: names stay on until `perftramp detach {pid}`: {error:#}"
                    )),
                }
            }
            if !has_disabled {
                return;
            }
        }
    }

    fn disable_unless_needed(&mut self, pid: u32) -> Result<bool> {
        let connection = Connection::open_when_ready(pid, DEFAULT_LIMIT)?;
        self.members.remove(&pid);
        if !connection.is_temporary()? || connection.is_claimed()? {
            return Ok(false);
        }
        let (was_enabled, problems) = connection.disable()?;
        self.report(pid, &problems);
        Ok(was_enabled)
    }
}

impl Member {
    fn unnamed(failed_attempts: u32) -> Self {
        Self::Unnamed { first_seen: Instant::now(), next_attempt: Instant::now(), failed_attempts }
    }
}

/// Whether the process may yet start an interpreter.
fn is_worth_waiting_for(error: &anyhow::Error) -> bool {
    error.is::<NoPython>() || error.is::<NotReady>()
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
