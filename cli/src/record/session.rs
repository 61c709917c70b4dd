//! One recording from start to end: the program, perf beside it, and then the report.

use std::process::ExitCode;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};

use super::data_file::DataFile;
use super::launch::Held;
use super::switched::Switched;
use super::{Arguments, running};
use crate::kernel::Access;
use crate::perf::recorder::{Recorder, Settings};
use crate::perf::{Perf, data};
use crate::report::{self, Advice, Recording, Report};
use crate::text::{command_line, tell};
use crate::{exit, library, processes, progress, signals};

const POLL: Duration = Duration::from_millis(20);

pub struct Session<'a> {
    pub arguments: &'a Arguments,
    pub perf: Perf,
    pub settings: Settings,
    pub access: Access,
    pub data: DataFile,
    pub report: Report,
    pub advice: Advice,
    pub switched: Switched,
}

impl Session<'_> {
    /// The exit status is the program's, unless that succeeded and we did not.
    pub fn launch(mut self, switches: &[(&str, &str)]) -> Result<ExitCode> {
        let command = &self.arguments.command;
        let held = Held::new(command, switches, library::preloading()?)?;
        let recorder = Recorder::start(&self.perf, &self.settings, &[held.pid], &self.data.path);
        let mut recorder = recorder.map_err(did_not_start)?;
        signals::check()?;
        self.data.processes.insert(held.pid);
        signals::pass_on_to(Some(held.pid));
        let mut program = match held.release() {
            Ok(program) => program,
            Err(error) => {
                signals::pass_on_to(None);
                _ = recorder.stop();
                return Ok(exit::cannot_run(&command[0], &error));
            }
        };
        // A signal is the program's to act on. The recording ends when the program does.
        self.wait(&mut recorder, |_| !processes::is_alive(program.id()));
        let result = self.finish(recorder, &command_line(command));
        if let Err(error) = &result {
            tell(format_args!("error: {error:#}"));
        }
        let status = program.wait()?;
        signals::pass_on_to(None);
        Ok(exit::after(status, result.is_ok()))
    }

    pub fn attach(mut self, pid: u32) -> Result<ExitCode> {
        let title = running::title(pid);
        let recorder = running::start(&self.perf, &self.settings, pid, &self.data.path);
        let mut recorder = recorder.map_err(did_not_start)?;
        tell(format_args!("recording process {pid}; Ctrl-C ends the recording"));
        let bar =
            progress::bar("Recording", self.arguments.duration.map(|it| it.as_millis() as u64));
        self.wait(&mut recorder, |elapsed| {
            bar.set_position(elapsed.as_millis() as u64);
            signals::received().is_some() || !processes::is_alive(pid)
        });
        drop(bar);
        self.finish(recorder, &title)?;
        Ok(ExitCode::SUCCESS)
    }

    fn wait(&self, recorder: &mut Recorder, is_over: impl Fn(Duration) -> bool) {
        let (start, duration) = (Instant::now(), self.arguments.duration.unwrap_or(Duration::MAX));
        while start.elapsed() < duration && !is_over(start.elapsed()) && !recorder.has_ended() {
            thread::sleep(POLL.min(duration.saturating_sub(start.elapsed())));
        }
    }

    fn finish(&mut self, recorder: Recorder, title: &str) -> Result<()> {
        recorder.stop().map_err(|error| {
            anyhow!("{error}; if the disk is full, set TMPDIR to another folder")
        })?;
        drop(std::mem::take(&mut self.switched));
        signals::forget();
        let survey = data::survey(&self.data.path).inspect_err(|_| self.data.rescue())?;
        if self.arguments.pid.is_none() {
            self.data.processes.extend(&survey.processes);
        }
        ensure!(
            survey.samples > 0 || !survey.is_complete,
            report::no_samples(&self.arguments.event)
        );
        let written = self.data.accept().and_then(|()| {
            let (path, advice) = (&self.data.path, &self.advice);
            self.report
                .write(&self.perf, &Recording { path, survey: &survey, title, event: None, advice })
        });
        written.inspect_err(|_| self.data.rescue())?;
        if self.access == Access::UserOnly {
            tell(
                "time in the kernel is left out; to see it, run `sudo sysctl kernel.perf_event_paranoid=1`",
            );
        }
        Ok(())
    }
}

fn did_not_start(error: anyhow::Error) -> anyhow::Error {
    anyhow!("{error}; check --event and --perf-arg, or run `perftramp doctor`")
}
