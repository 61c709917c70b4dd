//! Knowing each recorded process's interpreter, from before it runs its first Python code.
//!
//! A forked child has its parent's. After an exec or a new library, the process is searched again, soon and then
//! less and less often.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use log::debug;
use perf_records::Record;
use remote_process::NoInterpreter;
use remote_python::capture::Guide;

/// The wait before the next search is this part of the time since the last change, within these bounds. So however
/// slowly a program is loaded, little of its time passes between that and the search that finds its interpreter.
const RETRY_DIVISOR: u32 = 8;
const FIRST_RETRY: Duration = Duration::from_micros(250);
const LAST_RETRY: Duration = Duration::from_millis(250);
/// The loader takes about this long to map all of a library, but on a busy CPU it can stop halfway for any time. So a
/// process that has shown no interpreter is still searched, each time after twice as long.
const MAPPING_TIME: Duration = Duration::from_millis(1);

/// Its clones share what they know.
#[derive(Clone, Default)]
pub struct Interpreters(Arc<Mutex<Known>>);

#[derive(Default)]
struct Known {
    processes: HashMap<u32, Process>,
    /// Whether a guide has come or gone since [`Interpreters::changed_guides`].
    has_changed: bool,
}

#[derive(Clone, Copy)]
struct Process {
    guide: Option<Guide>,
    /// Whether that interpreter has been started, so that no other is expected.
    is_final: bool,
    next_search: Option<Instant>,
    /// When we learned of its latest exec or library.
    first_search: Instant,
    /// The time of the latest record that has changed this.
    last_change: u64,
}

impl Process {
    fn unknown() -> Self {
        Self {
            guide: None,
            is_final: false,
            next_search: Some(Instant::now()),
            first_search: Instant::now(),
            last_change: 0,
        }
    }

    /// If a search is due, this schedules the one after it.
    fn begins_search(&mut self) -> bool {
        let Some(due) = self.next_search else { return false };
        let now = Instant::now();
        if now < due {
            return false;
        }
        let wait = (now - self.first_search) / RETRY_DIVISOR;
        self.next_search = Some(now + wait.clamp(FIRST_RETRY, LAST_RETRY));
        true
    }
}

impl Interpreters {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.0.lock().expect("no holder panics")
    }

    /// The records of different CPUs may come in any order.
    pub fn follow(&self, record: &Record, time: u64) {
        let mut known = self.known();
        let Known { processes, has_changed } = &mut *known;
        let Some(pid) = record.pid() else { return };
        let before = processes.get(&pid).copied();
        let is_outdated = before.is_some_and(|process| process.last_change > time);

        let after = match *record {
            Record::Fork { .. } | Record::Exit { .. } if is_outdated => return,
            Record::Fork { parent_pid, .. } if parent_pid != pid => {
                let parent = processes.get(&parent_pid).copied().unwrap_or_else(Process::unknown);
                Process { guide: parent.guide.map(|guide| guide.in_namespace_of(pid)), ..parent }
            }
            Record::Name { is_exec: true, .. } => Process::unknown(),
            Record::Mapping(ref mapping) if mapping.is_executable && mapping.is_file() => {
                match before {
                    Some(process) if process.is_final => return,
                    _ => Process {
                        guide: before.and_then(|process| process.guide),
                        ..Process::unknown()
                    },
                }
            }
            Record::Exit { tid, .. } if tid == pid => {
                *has_changed |= processes.remove(&pid).is_some();
                return;
            }
            // The records of its start were lost, or its main thread has ended.
            Record::Sample(_) if before.is_none() => Process::unknown(),
            _ => return,
        };
        *has_changed |= after.guide != before.and_then(|process| process.guide);
        let last_change = time.max(before.map_or(0, |process| process.last_change));
        processes.insert(pid, Process { last_change, ..after });
    }

    /// Searches the process first, if that is due.
    pub fn guide_of(&self, pid: u32) -> Option<Guide> {
        let mut known = self.known();
        let process = known.processes.entry(pid).or_insert_with(Process::unknown);
        if !process.begins_search() {
            return process.guide;
        }
        drop(known);
        self.search(pid)
    }

    /// The process has turned out not to have the interpreter of its guide.
    pub fn forget(&self, pid: u32) {
        self.known().processes.remove(&pid);
    }

    pub fn search_where_due(&self) {
        let mut due = Vec::new();
        for (&pid, process) in &mut self.known().processes {
            if process.begins_search() {
                due.push(pid);
            }
        }
        for pid in due {
            self.search(pid);
        }
    }

    pub fn time_until_next_search(&self) -> Option<Duration> {
        let next =
            self.known().processes.values().filter_map(|process| process.next_search).min()?;
        Some(next.saturating_duration_since(Instant::now()))
    }

    /// The guides of all processes, unless they are the same as at the last call.
    pub fn changed_guides(&self) -> Option<Vec<Guide>> {
        let mut known = self.known();
        if !std::mem::take(&mut known.has_changed) {
            return None;
        }
        Some(known.processes.values().filter_map(|process| process.guide).collect())
    }

    /// A search takes long, so it holds no lock.
    fn search(&self, pid: u32) -> Option<Guide> {
        let start = Instant::now();
        let found = Guide::of_process(pid);

        let mut known = self.known();
        let Known { processes, has_changed } = &mut *known;
        let process = processes.get_mut(&pid)?;
        match found {
            Ok((guide, is_started)) => {
                *has_changed |= process.guide.replace(guide) != Some(guide);
                if is_started {
                    process.is_final = true;
                    process.next_search = None;
                }
            }
            Err(error) => match error.downcast_ref() {
                Some(NoInterpreter::Ended(_)) => return processes.remove(&pid)?.guide,
                Some(NoInterpreter::Loading(_)) => {}
                _ => {
                    debug!("process {pid}: its samples get no Python frames for now: {error:#}");
                    let wait = (start - process.first_search).max(MAPPING_TIME);
                    process.next_search = Some(start + wait);
                }
            },
        }
        process.guide
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHELL: u32 = u32::MAX - 1;
    const CHILD: u32 = u32::MAX - 2;

    #[test]
    fn a_fork_that_arrives_after_the_childs_exec_does_not_end_the_search() {
        let interpreters = Interpreters::default();
        interpreters
            .known()
            .processes
            .insert(SHELL, Process { next_search: None, ..Process::unknown() });

        interpreters
            .follow(&Record::Name { pid: CHILD, tid: CHILD, name: Vec::new(), is_exec: true }, 2);
        interpreters.follow(
            &Record::Fork { pid: CHILD, tid: CHILD, parent_pid: SHELL, parent_tid: SHELL },
            1,
        );

        assert_eq!(interpreters.time_until_next_search(), Some(Duration::ZERO));
    }

    #[test]
    fn a_process_that_shows_no_interpreter_is_searched_again_after_as_long() {
        let age = Duration::from_secs(20);
        let process = Process { first_search: Instant::now() - age, ..Process::unknown() };
        let interpreters = Interpreters::default();
        interpreters.known().processes.insert(std::process::id(), process);

        interpreters.search_where_due();

        assert!(interpreters.time_until_next_search().is_some_and(|wait| wait > age / 2));
    }
}
