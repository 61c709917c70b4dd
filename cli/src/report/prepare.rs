//! Preparing a recording for `perf script`. The user's file is never changed: each step works on a temporary
//! copy. If a step fails, the report goes on without it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use protocol::files::FileKind;
use tempfile::{TempDir, TempPath};

use crate::perf::data::Survey;
use crate::perf::events::Event;
use crate::perf::{Log, Perf, Unwinder, execs};
use crate::text::{last_lines, quoted, tell};
use crate::{leftovers, progress, scratch, signals};

pub struct PreparedRecording {
    /// The file to give to `perf script`: the recording itself, or its latest copy.
    pub path: PathBuf,
    /// The files that `perf inject` has created beside the jitdumps. They are removed on drop.
    injected_files: Vec<TempPath>,
    scratch: TempDir,
}

impl PreparedRecording {
    pub fn new(perf: &Perf, path: &Path, survey: &Survey, event: &Event) -> Result<Self> {
        let scratch = scratch::folder("report")?;
        let mut prepared = Self { path: path.into(), injected_files: Vec::new(), scratch };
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
                         could not be copied: {error}; set TMPDIR to a folder with space for a copy"
                    ));
                }
            }
        }
        // If we could not read the recording's mappings, its use of `-k` is the only sign of a jitdump.
        if !survey.dumps.is_empty() || (!survey.is_complete && event.has_clock) {
            let result = prepared.inject(perf, survey, event);
            signals::check()?;
            if let Err(error) = result {
                tell(format_args!("warning: the names in the jitdump are left out: {error}"));
            }
        }
        Ok(prepared)
    }

    /// Runs `perf inject --jit`, which makes an ELF file for each function in the jitdumps.
    fn inject(&mut self, perf: &Perf, survey: &Survey, event: &Event) -> Result<()> {
        ensure!(
            event.has_clock,
            "the recording's timestamps are from a different clock; record with -k 1"
        );
        if let Some(dump) = survey.dumps.iter().find(|dump| fs::File::open(dump).is_err()) {
            bail!(
                "{} is missing or unreadable; run `perftramp report` on the machine that made the recording, \
                 as the same user",
                quoted(dump)
            );
        }
        let _bar = progress::bar("Running perf inject", None);
        let (before, log) = (injected_files(survey), Log::new()?);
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
        let after = injected_files(survey);
        self.injected_files = after.difference(&before).flat_map(TempPath::try_from_path).collect();
        ensure!(
            child.wait()?.success(),
            "perf inject failed: {}; it needs free space in TMPDIR, and write access to the jitdump's folder",
            last_lines(&log.text())
        );
        self.path = injected;
        Ok(())
    }
}

/// The files that `perf inject` has made for the recording's jitdumps, now or earlier.
fn injected_files(survey: &Survey) -> BTreeSet<PathBuf> {
    let folders = survey.dumps.iter().filter_map(|dump| Path::new(dump).parent());
    let files = folders.collect::<BTreeSet<_>>().into_iter().flat_map(leftovers::in_folder);
    files
        .filter(|((kind, pid), _)| {
            *kind == FileKind::InjectedFunction && survey.processes.contains(pid)
        })
        .map(|it| it.1)
        .collect()
}
