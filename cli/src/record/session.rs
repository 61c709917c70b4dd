//! One recording from start to end: the program, perf beside it, and then the report.

use std::path::Path;
use std::process::{Child, ExitCode};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::launch::Held;
use super::recording_file::RecordingFile;
use super::switched::Switched;
use super::{Options, running};
use crate::kernel::Access;
use crate::perf::Perf;
use crate::perf::data::{self, Survey};
use crate::perf::events::{self, is_clock};
use crate::perf::missing_mappings::MissingMappings;
use crate::perf::recorder::{Recorder, Settings, Unlockable};
use crate::report::{self, Advice, Recording, Report};
use crate::signals::Relay;
use crate::text::{command_line, tell};
use crate::{exit, library, output, process, progress, signals};

const POLL: Duration = Duration::from_millis(20);
/// A command that fails within this time has most likely been mistyped.
const AT_ONCE: Duration = Duration::from_secs(1);

pub struct Session<'a> {
    pub options: &'a Options,
    pub perf: Perf,
    pub settings: Settings,
    pub access: Access,
    pub data: RecordingFile,
    pub report: Report,
    pub advice: Advice,
    pub switched: Switched,
}

impl Session<'_> {
    /// The exit status is the program's, unless that succeeded and we did not.
    pub fn launch(mut self, switches: &[(&str, &str)]) -> Result<ExitCode> {
        let command = &self.options.command;
        let held = Held::new(command, switches, library::preloading()?)?;
        let recorder = Recorder::start(&self.perf, &self.settings, &[held.pid], &self.data.path);
        let mut recorder = recorder.map_err(did_not_start)?;
        let relay = Relay::start(held.pid);
        signals::check()?;
        self.data.program_files.add_processes([held.pid]);
        let program = match held.release() {
            Ok(program) => program,
            Err(error) => {
                drop(relay);
                _ = recorder.stop();
                return Ok(exit::cannot_run(&command[0], &error));
            }
        };
        let started = Instant::now();
        // A signal is the program's to act on. The recording ends when the program does.
        self.wait(&mut recorder, |_| !process::is_alive(program.id()));
        let spared = self.earlier_result().filter(|_| self.has_failed_at_once(&program, started));
        let spared = spared.map(Path::to_owned);
        let result = self.stop_recording(recorder).and_then(|survey| match spared {
            Some(earlier) => {
                output::explain_not_replaced(&earlier);
                Ok(())
            }
            None => self.write_result(&survey, &command_line(command)),
        });
        if let Err(error) = &result {
            tell(format_args!("error: {error:#}"));
        }
        Ok(exit::after(relay.wait_for(program)?, result.is_ok()))
    }

    /// A file that this run would replace.
    fn earlier_result(&self) -> Option<&Path> {
        let recording = self.options.keep_data.as_deref().filter(|it| output::has_content(it));
        self.report.output.earlier_result().or(recording)
    }

    /// A program that the user has interrupted has not failed.
    fn has_failed_at_once(&self, program: &Child, started: Instant) -> bool {
        let limit = self.options.duration.map_or(AT_ONCE, |duration| duration.min(AT_ONCE));
        // perf may notice the program's end a moment before its status is known.
        while started.elapsed() < limit && signals::received().is_none() {
            match exit::has_succeeded(program) {
                Some(has_succeeded) => return !has_succeeded,
                None => thread::sleep(POLL),
            }
        }
        false
    }

    pub fn attach(mut self, pid: u32) -> Result<ExitCode> {
        let title = running::title(pid);
        let recorder = running::start(&self.perf, &self.settings, pid, &self.data.path);
        let mut recorder = recorder.map_err(did_not_start)?;
        let missing_mappings = MissingMappings::of(&running::family(pid));
        tell(format_args!("recording process {pid}; Ctrl-C ends the recording"));
        let bar = progress::bar("Recording", self.options.duration.map(|it| it.as_millis() as u64));
        self.wait(&mut recorder, |elapsed| {
            bar.set_position(elapsed.as_millis() as u64);
            signals::received().is_some() || !process::is_alive(pid)
        });
        drop(bar);
        let mut survey = self.stop_recording(recorder)?;
        let added = missing_mappings.add_to(&self.data.path, &survey);
        if added.inspect_err(|_| self.data.rescue())? {
            survey = data::survey(&self.data.path)?;
        }
        self.write_result(&survey, &title)?;
        self.switched.warn_of_unnamed(&survey);
        Ok(ExitCode::SUCCESS)
    }

    fn wait(&self, recorder: &mut Recorder, is_over: impl Fn(Duration) -> bool) {
        let (start, duration) = (Instant::now(), self.options.duration.unwrap_or(Duration::MAX));
        while start.elapsed() < duration && !is_over(start.elapsed()) && !recorder.has_ended() {
            thread::sleep(POLL.min(duration.saturating_sub(start.elapsed())));
        }
    }

    /// Fails if there is nothing to report.
    fn stop_recording(&mut self, recorder: Recorder) -> Result<Survey> {
        recorder.stop().map_err(|error| {
            anyhow!("{error}; if the disk is full, set TMPDIR to another folder")
        })?;
        self.switched.end();
        signals::forget();
        let mut survey = data::survey(&self.data.path).inspect_err(|_| self.data.rescue())?;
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

    fn write_result(&mut self, survey: &Survey, title: &str) -> Result<()> {
        let written = self.data.accept().and_then(|()| {
            let (path, advice) = (&self.data.path, &self.advice);
            self.report.write(&self.perf, &Recording { path, survey, title, event: None, advice })
        });
        written.inspect_err(|_| self.data.rescue())?;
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
                 measures CPU time; `perf list hw` shows the counters that it has",
                clock.name
            ));
        }
    }
}

fn did_not_start(error: anyhow::Error) -> anyhow::Error {
    if error.is::<Unlockable>() {
        return error;
    }
    anyhow!("{error}; check --event and --perf-arg, or run `perftramp doctor`")
}
