//! Getting a recording ready for `perf script`. The user's file is never changed: what needs doing is
//! done to a copy, which goes afterwards. If a step fails, the report goes on without it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use tempfile::TempDir;

use crate::perf::data::Survey;
use crate::perf::events::Event;
use crate::perf::{Log, Perf, Unwinder, execs};
use crate::text::{last_words, quoted, tell};
use crate::{leftovers, progress, scratch, signals};

pub struct Prepared {
    pub path: PathBuf,
    /// What `perf inject` has made beside the dumps.
    jitted: Vec<PathBuf>,
    scratch: TempDir,
}

impl Prepared {
    pub fn new(perf: &Perf, path: &Path, survey: &Survey, event: &Event) -> Result<Self> {
        let scratch = scratch::folder("report")?;
        let mut prepared = Self { path: path.into(), jitted: Vec::new(), scratch };
        let uses_libunwind =
            event.stack_copy.is_some() && perf.unwinder == Some(Unwinder::Libunwind);
        if uses_libunwind && !survey.execs.is_empty() {
            let copy = prepared.scratch.path().join("separated.data");
            match execs::separate(path, survey, &copy) {
                Ok(()) => prepared.path = copy,
                Err(error) => {
                    _ = fs::remove_file(copy);
                    tell(format_args!(
                        "warning: stacks of child programs may be cut short, because the recording \
                         could not be copied: {error}; set TMPDIR to a folder with room for a copy"
                    ));
                }
            }
        }
        // Where we cannot see the mappings, the clock is the only sign of a jitdump.
        if !survey.dumps.is_empty() || (!survey.is_complete && event.has_clock) {
            let result = prepared.inject(perf, survey, event);
            signals::check()?;
            if let Err(error) = result {
                tell(format_args!("warning: the names in the jitdump are left out: {error}"));
            }
        }
        Ok(prepared)
    }

    fn inject(&mut self, perf: &Perf, survey: &Survey, event: &Event) -> Result<()> {
        ensure!(event.has_clock, "the recording has another clock; record with -k 1");
        if let Some(dump) = survey.dumps.iter().find(|dump| fs::File::open(dump).is_err()) {
            bail!(
                "{} is gone or unreadable; report where, and as who, it was recorded",
                quoted(dump)
            );
        }
        let _bar = progress::bar("Running perf inject", None);
        let (before, log) = (jitted(survey), Log::new()?);
        let injected = self.scratch.path().join("injected.data");
        let mut command = perf.command();
        command.arg("--buildid-dir").arg(self.scratch.path().join("cache"));
        command.args(["inject", "--jit", "--force", "-i"]).arg(&self.path).arg("-o").arg(&injected);
        let mut child = command.stdout(Stdio::null()).stderr(log.writer()?).spawn()?;
        while child.try_wait()?.is_none() {
            if signals::received().is_some() {
                child.kill()?;
            }
            thread::sleep(Duration::from_millis(10));
        }
        self.jitted = jitted(survey).difference(&before).cloned().collect();
        ensure!(
            child.wait()?.success(),
            "perf inject failed: {}; it needs room in TMPDIR, and to write beside the dump",
            last_words(&log.text())
        );
        self.path = injected;
        Ok(())
    }
}

/// The files that `perf inject` has made for the recording's dumps, now or earlier.
fn jitted(survey: &Survey) -> BTreeSet<PathBuf> {
    let folders = survey.dumps.iter().filter_map(|dump| Path::new(dump).parent());
    let files = folders.collect::<BTreeSet<_>>().into_iter().flat_map(leftovers::in_folder);
    files
        .filter(|((kind, pid), _)| {
            *kind == leftovers::Kind::Jitted && survey.processes.contains(pid)
        })
        .map(|it| it.1)
        .collect()
}

impl Drop for Prepared {
    fn drop(&mut self) {
        self.jitted.iter().for_each(|path| _ = fs::remove_file(path));
    }
}
