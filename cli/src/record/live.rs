//! A recording in progress: each record is turned into a stack as it arrives, and is not stored unless the
//! user has asked for that.

use std::sync::mpsc::{RecvTimeoutError, Sender};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use tempfile::TempDir;

use super::Options;
use super::kept_data::KeptData;
use super::settings::Settings;
use crate::kernel::Access;
use crate::perf::buffers::Unlockable;
use crate::perf::recorder::Recorder;
use crate::profile::{About, Builder, Detail, Profile};
use crate::report::{Advice, Evidence, Report, note_on_other_events};
use crate::source::{self, Event, ProcessDescriber, Record, Sampling, Start, Totals};
use crate::stacks::{Findings, Origin, Stacks};
use crate::text::{printable, warnings_so_far};
use crate::{process, scratch};

pub struct LiveRecording {
    sampling: Sampling,
    pub samples: Samples,
    /// It holds perf's file, if perf records and the file is not kept.
    _folder: Option<TempDir>,
}

/// What has been made of the records so far.
pub struct Samples {
    event: Event,
    describer: ProcessDescriber,
    stacks: Stacks,
    builder: Builder,
    pub kept: Option<KeptData>,
    /// It is told of each new process.
    pub forks: Option<Sender<u32>>,
    started: Instant,
}

impl LiveRecording {
    pub fn start(
        settings: &Settings,
        start: Start,
        access: Access,
        title: &str,
        options: &Options,
        report: &Report,
    ) -> Result<Self> {
        let mut kept = options.keep_data.as_deref().map(KeptData::new).transpose()?;
        let mut stacks = Stacks::new(Origin::Live {
            has_lines: options.lines,
            is_attached: options.pid.is_some(),
        });
        let kernel =
            (access == Access::UserAndKernel).then(|| stacks.load_kernel_symbols()).flatten();
        let (sampling, folder) = match settings {
            Settings::Own(settings) => {
                if let Some(kept) = &mut kept {
                    kept.start_writing(settings.attributes())?;
                    kernel.iter().for_each(|record| kept.add(record));
                }
                (source::open_events(settings, start)?, None)
            }
            Settings::Perf(perf, flags) => {
                let folder = scratch::folder("recording")?;
                let path =
                    kept.as_ref().map_or(folder.path().join("perf.data"), |it| it.path.clone());
                let recorder = start_perf(start, |pids| Recorder::start(perf, flags, pids, &path))?;
                (source::start_perf(recorder, &path)?, Some(folder))
            }
        };
        let event = sampling.event.clone();
        let about =
            About { title: printable(title), start: Some(SystemTime::now()), ..About::of(&event) };
        // A kept recording can be shown in any way later.
        let detail = if kept.is_some() { Detail::All } else { report.detail };
        let builder = Builder::new(about, detail, kept.is_some() || report.has_timeline());
        let describer = ProcessDescriber::default();
        let mut samples = Samples {
            event,
            describer,
            stacks,
            builder,
            kept,
            forks: None,
            started: Instant::now(),
        };
        if let Start::Now(pid) = start {
            let records: Vec<_> = process::readable_family(pid)
                .into_iter()
                .flat_map(|it| samples.describer.describe(it))
                .collect();
            records.into_iter().for_each(|record| samples.add_alone(record));
        }
        Ok(Self { sampling, samples, _folder: folder })
    }

    /// Reads the records that arrive until `deadline`. Returns false if the sampling has ended by itself.
    pub fn read_until(&mut self, deadline: Instant) -> bool {
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            match self.sampling.next(left) {
                Ok(record) => self.samples.add(record),
                Err(error) => return error == RecvTimeoutError::Timeout,
            }
        }
        true
    }

    /// The samples are there even if perf has failed.
    pub fn finish(mut self) -> (Samples, Result<Totals>) {
        self.samples.builder.profile.about.duration = self.samples.started.elapsed();
        let totals = self.sampling.finish(|record| self.samples.add(record));
        (self.samples, totals)
    }
}

/// perf gives up if one of the processes has ended before it has opened its events.
fn start_perf(start: Start, run: impl Fn(&[u32]) -> Result<Recorder>) -> Result<Recorder> {
    let (root, mut pids) = match start {
        Start::AtExec(pid) => (pid, vec![pid]),
        Start::Now(pid) => (pid, process::readable_family(pid)),
    };
    let has_ended = |&pid: &u32| pid != root && process::is_exiting(pid);
    loop {
        match run(&pids) {
            Err(_) if pids.iter().any(has_ended) => pids.retain(|it| !has_ended(it)),
            Err(error) if !error.is::<Unlockable>() => {
                return Err(anyhow!(
                    "{error}; check --event and --perf-arg, or run `perftramp doctor`"
                ));
            }
            result => return result,
        }
    }
}

impl Samples {
    fn add(&mut self, record: Record) {
        if let (&Record::Fork { pid, parent_pid, .. }, Some(forks)) = (&record, &self.forks)
            && pid != parent_pid
        {
            _ = forks.send(pid);
        }
        self.describer
            .records_before(&record)
            .into_iter()
            .for_each(|earlier| self.add_alone(earlier));
        self.add_alone(record);
    }

    fn add_alone(&mut self, mut record: Record) {
        self.stacks.add(&mut record, &mut self.builder);
        self.kept.iter_mut().for_each(|kept| kept.add(&record));
    }

    pub fn findings(&mut self) -> Findings {
        self.stacks.findings(&mut self.builder.profile.frames)
    }

    /// A copy of the profile of a recording that goes on.
    pub fn profile_so_far(&mut self, advice: &Advice) -> Profile {
        self.kept.iter_mut().for_each(KeptData::flush);
        let (findings, mut profile) = (self.findings(), self.builder.profile.clone());
        profile.about.duration = self.started.elapsed();
        self.add_remarks(&mut profile, &findings, &Totals::default(), advice);
        profile
    }

    pub fn take_profile(
        &mut self,
        findings: &Findings,
        totals: &Totals,
        advice: &Advice,
    ) -> Profile {
        let mut profile = std::mem::take(&mut self.builder.profile);
        // perf writes its own names for the events only at the end.
        if let Some(event) = totals.events.iter().find(|it| !it.is_dummy) {
            profile.about.event.clone_from(&event.name);
            profile.about.notes.extend(note_on_other_events(&totals.events, event));
        }
        self.add_remarks(&mut profile, findings, totals, advice);
        profile
    }

    fn add_remarks(
        &self,
        profile: &mut Profile,
        findings: &Findings,
        totals: &Totals,
        advice: &Advice,
    ) {
        profile.about.warnings = warnings_so_far();
        Evidence { event: &self.event, findings, totals, advice, left_out: self.builder.left_out }
            .add_remarks(profile);
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }
}
