//! One recording from start to finish: running perf alongside the program, and then writing the report.

use std::path::Path;
use std::process::{Child, Command, ExitCode};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::paused_child::PausedChild;
use super::recording_file::RecordingFile;
use super::temporary_names::TemporaryNames;
use super::{Options, running};
use crate::kernel::Access;
use crate::perf::Perf;
use crate::perf::data::{self, Survey};
use crate::perf::events::{self, is_clock};
use crate::perf::recorder::{Recorder, Settings, Unlockable};
use crate::report::{self, Advice, Recording, Report};
use crate::signals::Forwarder;
use crate::text::{command_line, tell};
use crate::{exit, inherited, library, output, process, progress, signals};

const POLL_INTERVAL: Duration = Duration::from_millis(20);
/// A command that fails within this time has most likely been mistyped.
const IMMEDIATE_FAILURE: Duration = Duration::from_secs(1);

pub struct Session<'a> {
    pub options: &'a Options,
    pub perf: Perf,
    pub settings: Settings,
    pub access: Access,
    pub data: RecordingFile,
    pub report: Report,
    pub advice: Advice,
    pub temporary_names: TemporaryNames,
}

impl Session<'_> {
    /// Runs the command and records it. The exit status is the command's, unless the command succeeded and
    /// the profile could not be written.
    pub fn launch(mut self, variables: Vec<(&str, &str)>) -> Result<ExitCode> {
        let command = &self.options.command;
        let mut to_run = Command::new(&command[0]);
        to_run.args(&command[1..]).envs(variables).envs(library::preload_variables()?);
        inherited::pass_on_to(&mut to_run);
        let paused = PausedChild::spawn(to_run)?;
        let recorder = Recorder::start(&self.perf, &self.settings, &[paused.pid], &self.data.path);
        let mut recorder = recorder.map_err(explain_start_failure)?;
        let forwarder = Forwarder::start(paused.pid);
        signals::check()?;
        self.data.program_files.add_processes([paused.pid]);
        let program = match paused.resume() {
            Ok(program) => program,
            Err(error) => {
                drop(forwarder);
                _ = recorder.stop();
                return Ok(exit::cannot_run(&command[0], &error));
            }
        };
        let started = Instant::now();
        // Signals do not end the recording. The program decides what to do about them, and we wait for it.
        self.wait(&mut recorder, |_| !process::is_alive(program.id()));
        let file_to_keep =
            self.existing_file().filter(|_| self.has_failed_immediately(&program, started));
        let file_to_keep = file_to_keep.map(Path::to_owned);
        let result = self.stop_recording(recorder).and_then(|survey| match file_to_keep {
            Some(existing) => {
                output::explain_not_replaced(&existing);
                Ok(())
            }
            None => self.write_report(&survey, &command_line(command)),
        });
        if let Err(error) = &result {
            tell(format_args!("error: {error:#}"));
        }
        Ok(exit::after_command(forwarder.wait_for(program)?, result.is_ok()))
    }

    /// An existing profile or recording that this run would replace.
    fn existing_file(&self) -> Option<&Path> {
        let recording = self.options.keep_data.as_deref().filter(|it| output::has_content(it));
        self.report.output.existing_file().or(recording)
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
        let title = running::title(pid);
        let started = running::start(&self.perf, &self.settings, pid, &self.data.path);
        ensure!(
            started.is_ok() || !process::is_exiting(pid),
            "process {pid} exited before the recording started; to record a short-lived program, start \
             it with `perftramp record`"
        );
        let (mut recorder, coverage) = started.map_err(explain_start_failure)?;
        self.temporary_names.follow_recording(&self.data.path);
        tell(format_args!("recording process {pid}; Ctrl-C ends the recording"));
        let bar = progress::bar("Recording", self.options.duration.map(|it| it.as_millis() as u64));
        self.wait(&mut recorder, |elapsed| {
            bar.set_position(elapsed.as_millis() as u64);
            signals::received().is_some() || !process::is_alive(pid)
        });
        drop(bar);
        // The processes that perf has missed may be why there are no samples.
        let mut survey = self.stop_recording(recorder).inspect_err(|_| {
            data::survey(&self.data.path).iter().for_each(|survey| coverage.warn_of_gaps(survey))
        })?;
        let added = coverage.missing_mappings.add_to(&self.data.path, &survey);
        if added.inspect_err(|_| self.data.keep_after_error())? {
            survey = data::survey(&self.data.path)?;
        }
        self.write_report(&survey, &title)?;
        self.temporary_names.warn_of_unnamed(&survey);
        coverage.warn_of_gaps(&survey);
        Ok(ExitCode::SUCCESS)
    }

    fn wait(&self, recorder: &mut Recorder, is_over: impl Fn(Duration) -> bool) {
        let (start, duration) = (Instant::now(), self.options.duration.unwrap_or(Duration::MAX));
        while start.elapsed() < duration && !is_over(start.elapsed()) && !recorder.has_ended() {
            thread::sleep(POLL_INTERVAL.min(duration.saturating_sub(start.elapsed())));
        }
    }

    /// Fails if there is nothing to report.
    fn stop_recording(&mut self, recorder: Recorder) -> Result<Survey> {
        recorder.stop().map_err(|error| {
            anyhow!("{error}; if the disk is full, set TMPDIR to another folder")
        })?;
        self.temporary_names.disable();
        signals::forget();
        let mut survey =
            data::survey(&self.data.path).inspect_err(|_| self.data.keep_after_error())?;
        if self.options.pid.is_none() {
            if !survey.is_complete {
                // If this fails, the program's files stay for `perftramp clean` to remove.
                _ = data::add_mappings_from_perf(&self.perf, &self.data.path, &mut survey);
            }
            self.data.program_files.add_processes(survey.processes.iter().copied());
            self.data.program_files.add_mapped_files(survey.mapped_files.iter().cloned());
        }
        ensure!(survey.samples > 0 || !survey.is_complete, report::no_samples(&self.options.event));
        Ok(survey)
    }

    fn write_report(&mut self, survey: &Survey, title: &str) -> Result<()> {
        let written = self.data.save_if_requested().and_then(|()| {
            let (path, advice) = (&self.data.path, &self.advice);
            self.report.write(&self.perf, &Recording { path, survey, title, event: None, advice })
        });
        written.inspect_err(|_| self.data.keep_after_error())?;
        self.warn_if_a_clock_was_substituted();
        if self.access == Access::UserOnly {
            tell(
                "time in the kernel is left out; to see it, run `sudo sysctl kernel.perf_event_paranoid=1`",
            );
        }
        Ok(())
    }

    /// perf samples a clock when it is asked for cycles and the processor has no counter for them.
    fn warn_if_a_clock_was_substituted(&self) {
        let asked_for = &self.options.event;
        let names_clock = |text: &str| text.contains("-clock");
        if names_clock(asked_for)
            || self.options.perf_arg.iter().any(|word| names_clock(&word.to_string_lossy()))
        {
            return;
        }
        let recorded = events::list(&self.perf, &self.data.path).unwrap_or_default();
        if let Some(clock) = recorded.iter().find(|event| is_clock(&event.name)) {
            tell(format_args!(
                "warning: this machine cannot sample {asked_for}, so perf sampled {} instead, which \
                 measures CPU time; `perf list hw` lists the hardware counters that it has",
                clock.name
            ));
        }
    }
}

fn explain_start_failure(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Unlockable>() {
        return error;
    }
    anyhow!("{error}; check --event and --perf-arg, or run `perftramp doctor`")
}
