//! One recording from start to finish: sampling alongside the program, and then writing the profile.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::Options;
use super::checkpoints::Checkpoints;
use super::live::LiveRecording;
use super::paused_child::PausedChild;
use super::settings::Settings;
use super::temporary_names::TemporaryNames;
use crate::kernel::Access;
use crate::leftovers::FilesOfRun;
use crate::profile::Profile;
use crate::report::{self, Advice, Report};
use crate::signals::Forwarder;
use crate::source::{Start, Totals};
use crate::text::{command_line, tell};
use crate::{exit, inherited, library, output, process, progress, signals};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A command that fails within this time has most likely been mistyped.
const IMMEDIATE_FAILURE: Duration = Duration::from_secs(1);

pub struct Session<'a> {
    pub options: &'a Options,
    pub settings: Settings,
    pub access: Access,
    pub report: Report,
    pub checkpoints: Checkpoints,
    pub advice: Advice,
    pub temporary_names: TemporaryNames,
}

impl Session<'_> {
    /// Runs the command and records it. The exit status is the command's, unless the command succeeded and
    /// the profile could not be written.
    pub fn launch(mut self, variables: Vec<(&str, &str)>) -> Result<ExitCode> {
        let (command, existing_file) = (&self.options.command, self.existing_file());
        let mut to_run = Command::new(&command[0]);
        to_run.args(&command[1..]).envs(variables).envs(library::preload_variables()?);
        inherited::pass_on_to(&mut to_run);
        let (mut files, paused) = (FilesOfRun::new(), PausedChild::spawn(to_run)?);
        let mut recording = self.start(Start::AtExec(paused.pid), &command_line(command))?;
        let forwarder = Forwarder::start(paused.pid);
        signals::check()?;
        let program = match paused.resume() {
            Ok(program) => program,
            Err(error) => {
                drop((forwarder, recording.finish()));
                return Ok(exit::cannot_run(&command[0], &error));
            }
        };
        let started = Instant::now();
        // Signals do not end the recording. The program decides what to do about them, and we wait for it.
        self.record_until(&mut recording, |_| exit::has_succeeded(&program).is_some());
        let file_to_keep = existing_file.filter(|_| self.has_failed_immediately(&program, started));
        let result = self.finish(recording, Some(&mut files), file_to_keep.as_deref());
        if let Err(error) = &result {
            tell(format_args!("error: {error:#}"));
        }
        Ok(exit::after_command(forwarder.wait_for(program)?, result.is_ok()))
    }

    /// An existing profile or recording that this run would replace.
    fn existing_file(&self) -> Option<PathBuf> {
        let recording = self.options.keep_data.as_deref().filter(|it| output::has_content(it));
        self.report
            .outputs
            .iter()
            .find_map(|(output, _)| output.existing_file())
            .or(recording)
            .map(Path::to_owned)
    }

    /// A program that a signal from outside has ended does not count as having failed.
    fn has_failed_immediately(&self, program: &Child, started: Instant) -> bool {
        let limit = self
            .options
            .duration
            .map_or(IMMEDIATE_FAILURE, |duration| duration.min(IMMEDIATE_FAILURE));
        // perf may notice the program's end a moment before its status is known.
        while started.elapsed() < limit && signals::count() == 0 {
            match exit::has_succeeded(program) {
                Some(has_succeeded) => return !has_succeeded,
                None => thread::sleep(POLL_INTERVAL),
            }
        }
        false
    }

    pub fn attach(mut self, pid: u32) -> Result<ExitCode> {
        let line = fs::read(process::path(pid, "cmdline")).unwrap_or_default();
        let title = format!(
            "{} (process {pid})",
            String::from_utf8_lossy(&line).replace('\0', " ").trim_end()
        );
        let started = self.start(Start::Now(pid), &title);
        if process::is_exiting(pid) {
            _ = started.map(LiveRecording::finish);
            bail!(
                "process {pid} exited before the recording started; to record a short-lived program, start \
                 it with `perftramp record`"
            );
        }
        let mut recording = started?;
        recording.samples.forks = self.temporary_names.new_process_sender();
        tell(format_args!("recording process {pid}; Ctrl-C ends the recording"));
        let bar = progress::bar("Recording", self.options.duration.map(|it| it.as_millis() as u64));
        self.record_until(&mut recording, |elapsed| {
            bar.set_position(elapsed.as_millis() as u64);
            signals::received().is_some() || !process::is_alive(pid)
        });
        drop(bar);
        self.finish(recording, None, None).map(|()| ExitCode::SUCCESS)
    }

    fn start(&self, start: Start, title: &str) -> Result<LiveRecording> {
        LiveRecording::start(&self.settings, start, self.access, title, self.options, &self.report)
    }

    fn record_until(&mut self, recording: &mut LiveRecording, is_over: impl Fn(Duration) -> bool) {
        let duration = self.options.duration.unwrap_or(Duration::MAX);
        while let Some(left) = duration.checked_sub(recording.samples.elapsed())
            && !is_over(recording.samples.elapsed())
            && recording.read_until(Instant::now() + POLL_INTERVAL.min(left))
        {
            if self.checkpoints.is_due(recording.samples.elapsed()) {
                self.checkpoints.write(recording.samples.profile_so_far(&self.advice));
            }
        }
    }

    /// `files` are those of a program that we have started. With a `file_to_keep`, nothing is written.
    fn finish(
        &mut self,
        recording: LiveRecording,
        files: Option<&mut FilesOfRun>,
        file_to_keep: Option<&Path>,
    ) -> Result<()> {
        let (mut samples, totals) = recording.finish();
        samples.forks = None;
        self.temporary_names.disable();
        signals::forget();
        self.checkpoints.stop();
        let findings = samples.findings();
        let mut profile = samples.take_profile(
            &findings,
            totals.as_ref().unwrap_or(&Totals::default()),
            &self.advice,
        );
        let is_kept =
            samples.kept.is_some() && file_to_keep.is_none() && !profile.counts.is_empty();
        if let Some(files) = files.filter(|_| !is_kept) {
            files.add_processes(findings.processes.iter().copied());
            files.add_mapped_files(findings.mapped_files.iter().cloned());
        }
        if self.options.pid.is_some() {
            profile.about.warnings.extend(self.temporary_names.warnings(&findings));
        }
        self.add_own_remarks(&mut profile);
        match totals {
            Err(error) if profile.counts.is_empty() => return Err(error),
            Err(error) => profile
                .about
                .warnings
                .insert(0, format!("the recording ends early, because {error}")),
            Ok(_) => ensure!(!profile.counts.is_empty(), report::no_samples(&profile.about)),
        }
        if let Some(existing) = file_to_keep {
            output::explain_not_replaced(existing);
            return Ok(());
        }
        let written = self.report.write(&profile);
        let kept = samples.kept.take().map_or(Ok(()), |it| it.finish(&profile));
        if written.is_ok() || self.checkpoints.save_elsewhere(&profile) {
            self.checkpoints.remove_temporary_files();
        }
        written.and(kept)
    }

    fn add_own_remarks(&self, profile: &mut Profile) {
        let (asked_for, about) = (&self.options.event, &mut profile.about);
        // perf samples a clock when it is asked for cycles and the processor has no counter for them.
        let mut words =
            self.options.perf_arg.iter().map(|it| it.to_string_lossy()).chain([asked_for.into()]);
        if about.interval.is_some() && !words.any(|word| word.contains("-clock")) {
            about.warnings.push(format!(
                "this machine cannot sample {asked_for}, so perf sampled {} instead, which measures CPU time; \
                 `perf list hw` lists the hardware counters that it has",
                about.event
            ));
        }
        if self.access == Access::UserOnly {
            let note = "time in the kernel is left out; to see it, run `sudo sysctl kernel.perf_event_paranoid=1`";
            about.notes.push(note.to_owned());
        }
    }
}
