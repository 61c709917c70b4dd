//! Deciding whether a profile could mislead, and saying how. Each warning names a cause that was observed.

use std::path::Path;

use common::text::{quoted, some_of};
use perf_records::{Event, Totals};
use profile::{
    About, Counts, Frame, INFERRED_CALLERS, Kind, Line, MISSING_CALLERS, Profile, UNKNOWN,
    UNSAMPLED,
};
use protocol::files::FileKind;
use protocol::names::Marker;
use protocol::settings::{Mode, PYTHON_JIT};
use remote_python::capture::MAX_FRAMES;
use sampler::stacks::{FileProblem, Findings};

use super::advice::{self, Advice, Tool};
use super::quality::{samples_in, samples_with, samples_with_caller, weight_in_native_threads};

/// A problem that affects a smaller share of the samples hardly changes the profile, and gets no warning.
const MIN_AFFECTED_PERCENT: f64 = 5.0;
const MIN_LOST_PERCENT: f64 = 1.0;
/// Every thread ends with up to an interval of CPU time that no sample covers.
const MIN_UNSAMPLED_PERCENT: f64 = 10.0;
const MIN_UNSAMPLED_INTERVALS: u64 = 50;
/// Fewer are enough if they are most of the profile, as in a period of a quiet server.
const MIN_INTERVALS_IF_MOSTLY_UNSAMPLED: u64 = 10;
/// Every interpreter's start-up gives a few stacks that are cut short.
const MIN_AFFECTED_SAMPLES: u64 = 20;
const MAX_LISTED_FILES: usize = 3;
pub const LISTED_EVENTS: usize = 10;

/// What is known about how a profile came about.
pub struct Evidence<'a> {
    pub event: &'a Event,
    pub findings: &'a Findings,
    pub totals: &'a Totals,
    pub advice: &'a Advice,
    /// The part of the profile that is the kernel's samples.
    pub sampled: Counts,
    /// The samples that were left out as the runtime's own work.
    pub left_out: u64,
    /// False for a part of a recording, which may be one in which the program hardly ran.
    pub is_whole: bool,
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}

fn is_runtime_file(path: &Path) -> bool {
    path.file_name().and_then(|name| FileKind::parse(name.to_str()?)).is_some()
}

/// The error message for a profile that has no samples.
pub fn no_samples(about: &About) -> String {
    let cause = match about.interval {
        Some(_) if !about.is_wall => {
            "used almost no CPU time; record it while it is busy, or with --wall to see its waits"
        }
        Some(_) => "ended too soon; record it for longer",
        None => {
            "caused that event too seldom; record it while it is busy, or sample each one with --perf-arg=-c1"
        }
    };
    format!("there are no samples of {}: the program {cause}", about.event)
}

impl Evidence<'_> {
    /// Adds the warnings and notes that apply to `profile`.
    pub fn add_remarks(&self, profile: &mut Profile) {
        let samples = profile.total().samples;
        let mut warnings = Vec::new();
        warnings.extend(self.lost_samples(profile));
        warnings.extend(self.throttled_time());
        warnings.extend(self.short_threads(profile));
        warnings.extend(self.unusable_files(samples));
        if self.advice.has_hook {
            warnings.extend(self.missing_names_or_callers(profile));
        } else {
            warnings.extend(self.missing_captures(profile));
        }
        warnings.extend(self.missing_lines(profile));
        warnings.extend(markers(profile));
        warnings.extend(self.hook_removed());
        warnings.extend(self.other_kernel(profile));

        let inferred = self.inferred_frames(profile);
        let in_native_threads = time_in_native_threads(profile);
        let notes = &mut profile.about.notes;
        notes.extend(inferred);
        notes.extend(in_native_threads);
        if self.left_out > 0 {
            notes.push(format!(
                "{} samples of perftramp's own work are left out; use --all-frames to keep them",
                self.left_out
            ));
        }
        profile.about.warnings.extend(warnings);
        profile.about.set_has_hook(self.has_hook());
    }

    fn has_hook(&self) -> Option<bool> {
        // Other runtimes write jitdumps too.
        let mut kinds = self.findings.mapped_files.iter().filter_map(|name| FileKind::parse(name));
        let has_our_files = kinds.any(|(kind, _)| kind != FileKind::JitDump);
        // A process keeps those files after it has been detached from.
        if self.findings.saw_hook || (has_our_files && self.advice.has_hook) {
            return Some(true);
        }
        match self.advice.tool {
            Tool::Perftramp => Some(false),
            // The program may have written a perf map that has since been removed.
            Tool::Perf => None,
        }
    }

    fn lost_samples(&self, profile: &Profile) -> Option<String> {
        let samples = self.sampled.samples;
        // The kernel also counts as lost the missed intervals that it has added to a later sample.
        let recovered = if profile.is_time() {
            profile.count(self.sampled.weight).saturating_sub(samples)
        } else {
            0
        };
        let lost = self.findings.lost.max(self.totals.lost.saturating_sub(recovered));
        let share = percent(lost, samples.saturating_add(lost));
        (share >= MIN_LOST_PERCENT).then(|| {
            let tool = if self.advice.tool == Tool::Perf { "perf" } else { "perftramp" };
            let remedy = self.advice.for_lost_samples(self.event);
            format!("{tool} lost {lost} samples ({share:.0}%), so the percentages may be wrong; {remedy}")
        })
    }

    fn throttled_time(&self) -> Option<String> {
        if !self.findings.was_throttled || !self.event.is_clock {
            return None;
        }
        let unsampled = self.totals.unsampled?;
        let share = percent(unsampled, self.sampled.weight + unsampled);
        if share < MIN_UNSAMPLED_PERCENT || unsampled / self.event.period < MIN_UNSAMPLED_INTERVALS
        {
            return None;
        }
        Some(format!(
            "no sample covers {:.2} s of CPU time ({share:.0}%), because the kernel paused the sampling, which \
             took too much of a CPU's time; lower --rate",
            unsampled as f64 / 1e9
        ))
    }

    /// A thread's first sample comes only after a whole interval of its own CPU time.
    fn short_threads(&self, profile: &Profile) -> Option<String> {
        let interval = profile.about.interval?;
        let unsampled = samples_in(profile, |frame| frame.is_category(UNSAMPLED));
        let share = percent(unsampled, self.sampled.samples);
        let least =
            if share > 50.0 { MIN_INTERVALS_IF_MOSTLY_UNSAMPLED } else { MIN_UNSAMPLED_INTERVALS };
        if share < MIN_UNSAMPLED_PERCENT || unsampled < least {
            return None;
        }
        let threads = self.findings.ended_threads;
        Some(format!(
            "{share:.0}% of the CPU time is in {UNSAMPLED}, because {threads} threads or processes ended, and each \
             used some time after its last sample or without any; {}",
            advice::for_short_threads(self.sampled.weight / threads.max(1), interval)
        ))
    }

    fn inferred_frames(&self, profile: &Profile) -> Option<String> {
        let inferred = samples_with(profile, |frame| frame.is_category(INFERRED_CALLERS));
        let share = percent(inferred, profile.total().samples);
        if share < MIN_AFFECTED_PERCENT {
            return None;
        }
        let cause = if self.advice.has_hook {
            "they were searched for, or read a moment after the sample"
        } else {
            "the scheduler let the thread run on before they were read; record as root to avoid that"
        };
        Some(format!(
            "in {share:.0}% of the stacks, the frames outside {INFERRED_CALLERS} are not certain: {cause}"
        ))
    }

    /// The counterpart of `missing_names_or_callers` for a recording that reads the frames itself.
    fn missing_captures(&self, profile: &Profile) -> Option<String> {
        let Findings { unnamed_bytecode, too_deep, cut, ref unreadable_memory, .. } =
            *self.findings;
        // A native pool's stack that has been put under a Python line no longer lacks its callers.
        let cut = cut.min(samples_with(profile, |frame| frame.is_category(MISSING_CALLERS)));
        let share = |count| percent(count, self.sampled.samples);
        let is_many = |count| count >= MIN_AFFECTED_SAMPLES && share(count) >= MIN_AFFECTED_PERCENT;
        let has_python = samples_with(profile, Frame::is_python) > 0;

        if let Some(cause) = unreadable_memory
            && (is_many(unnamed_bytecode) || !has_python)
        {
            let share = share(unnamed_bytecode);
            Some(format!(
                "{share:.0}% of the samples are in bytecode and have no Python frames: {cause}"
            ))
        } else if !has_python && (self.is_whole || self.sampled.samples >= MIN_AFFECTED_SAMPLES) {
            Some(format!("there are no Python frames; {}", self.advice.for_missing_names))
        } else if is_many(unnamed_bytecode) {
            Some(format!(
                "{:.0}% of the samples are in bytecode and have no Python frames; record with -v to see why",
                share(unnamed_bytecode)
            ))
        } else if is_many(too_deep) {
            Some(format!(
                "{:.0}% of the stacks have more than {MAX_FRAMES} Python frames, and lack the outer ones; \
                 record with --mode deep",
                share(too_deep)
            ))
        } else if is_many(cut) && !self.unusable_files_explain(cut, self.sampled.samples) {
            Some(format!(
                "{:.0}% of the stacks have only native frames and are cut short, because {}",
                share(cut),
                self.advice.for_cut_native_stacks(self.findings, self.event)
            ))
        } else {
            None
        }
    }

    fn unusable_files(&self, samples: u64) -> Vec<String> {
        let warning = |problem| {
            let files = self.findings.unusable_files.iter().filter(|(path, (own, references))| {
                *own == problem
                    && (is_runtime_file(path) || percent(*references, samples) >= MIN_LOST_PERCENT)
            });
            let files = some_of(files.map(|(path, _)| quoted(path)), MAX_LISTED_FILES);
            if files.is_empty() {
                return None;
            }

            let cause = match problem {
                FileProblem::Unreadable => "is missing or unreadable",
                FileProblem::Changed => "has changed since it was loaded",
                FileProblem::Damaged => "is damaged, or is not for this kind of machine",
            };
            let remedy = self.advice.for_unusable_file(problem);
            Some(format!(
                "some names or callers are left out, because a file {cause}: {files}; {remedy}"
            ))
        };
        [FileProblem::Unreadable, FileProblem::Changed, FileProblem::Damaged]
            .into_iter()
            .filter_map(warning)
            .collect()
    }

    /// Whether files that have a warning of their own account for that many `affected` samples.
    fn unusable_files_explain(&self, affected: u64, samples: u64) -> bool {
        let files = &self.findings.unusable_files;
        let references: u64 = files.values().map(|&(_, count)| count).sum();
        !self.unusable_files(samples).is_empty()
            && (2 * references >= affected || files.keys().any(|path| is_runtime_file(path)))
    }

    fn missing_names_or_callers(&self, profile: &Profile) -> Option<String> {
        let advice = self.advice;
        let findings = self.findings;
        let samples = profile.total().samples;
        let no_python_frames =
            || format!("there are no Python frames; {}", advice.for_missing_names);
        let with_python = samples_with(profile, Frame::is_python);
        let unnamed = samples_with(profile, Frame::is_unnamed_generated_code);
        let cut_share = percent(findings.cut, self.sampled.samples);
        let unnamed_share = percent(unnamed, samples);
        let has_many_cut =
            cut_share >= MIN_AFFECTED_PERCENT && findings.cut >= MIN_AFFECTED_SAMPLES;
        let affected = if with_python == 0 { samples } else { findings.cut.max(unnamed) };
        if self.unusable_files_explain(affected, samples) {
            return None;
        }
        if unnamed_share >= MIN_AFFECTED_PERCENT
            && let Some(cause) = &advice.known_cause_of_unreadable_names
        {
            Some(format!(
                "{unnamed_share:.0}% of the samples are in generated code that has no names, because {cause}"
            ))
        } else if unnamed_share >= MIN_AFFECTED_PERCENT && unnamed > with_python {
            Some(format!(
                "{unnamed_share:.0}% of the samples are in generated code that no perf map names; run \
                 `perftramp report` on the machine that made the recording, as the same user, and before \
                 `perftramp clean`; if Python's JIT was enabled, record again with {PYTHON_JIT}=0"
            ))
        } else if !profile.about.has_callers {
            // Without stacks, a sample has a Python name only if it is in one of flat mode's evaluator copies.
            let in_evaluator = samples_in(profile, Frame::is_evaluator);
            if in_evaluator < with_python {
                return None;
            }
            Some(match advice.requested_mode {
                Some(Mode::Flat) if in_evaluator == 0 => no_python_frames(),
                Some(Mode::Flat) => format!(
                    "{:.0}% of the time in bytecode has no Python name, because flat mode names a function \
                     only if it has a loop or is called often, and never names a call that was already \
                     running; record with {}",
                    percent(in_evaluator, in_evaluator + with_python),
                    advice.perftramp_mode_option(Mode::Deep)
                ),
                _ => format!(
                    "the recording has no stacks, and most of its Python code has no name; {}",
                    advice.for_no_stacks(findings)
                ),
            })
        } else if with_python == 0 && !(findings.saw_tree && has_many_cut) {
            Some(no_python_frames())
        } else if has_many_cut {
            Some(format!(
                "{cut_share:.0}% of the stacks are cut short, so the totals of outer functions are too low; {}",
                advice.for_cut_stacks(findings, self.event)
            ))
        } else {
            None
        }
    }

    fn missing_lines(&self, profile: &Profile) -> Option<String> {
        if !self.advice.wants_lines {
            return None;
        }
        let pid = self.advice.already_named?;
        if samples_with_caller(profile, |caller| caller.line == Line::NotRecorded) == 0 {
            return None;
        }
        Some(format!(
            "callers have no line numbers, because process {pid} keeps the settings that it already has; to \
             change them, run `perftramp detach {pid}` first"
        ))
    }

    fn hook_removed(&self) -> Option<String> {
        self.findings.saw_hook_removed.then(|| {
            "a thread ran short of stack during or before the recording, so perftramp named no new \
             calls until that thread had returned from its deepest ones. Meanwhile, new calls in other \
             threads and greenlets may have been counted as part of their callers; perftramp.status() \
             gives the cause, and threading.stack_size() or ulimit -s gives threads more stack"
                .to_owned()
        })
    }

    fn other_kernel(&self, profile: &Profile) -> Option<String> {
        let Findings { is_other_kernel, ref missing_modules, .. } = *self.findings;
        if !is_other_kernel && missing_modules.is_empty() {
            return None;
        }
        let unnamed =
            samples_in(profile, |frame| frame.kind == Kind::Kernel && frame.name == UNKNOWN);
        if percent(unnamed, profile.total().samples) < MIN_AFFECTED_PERCENT {
            return None;
        }

        if is_other_kernel {
            let text = "kernel functions have no names, because the recording is of another kernel; run `perftramp \
                        report` on the machine that made it";
            return Some(text.to_owned());
        }
        Some(format!(
            "some kernel functions have no names, because their modules are not loaded now, or have been rebuilt: \
             {}; load the ones that were recorded",
            some_of(missing_modules.iter().map(quoted), MAX_LISTED_FILES)
        ))
    }
}

fn time_in_native_threads(profile: &Profile) -> Option<String> {
    let share = percent(weight_in_native_threads(profile), profile.running_total().weight);
    if share < MIN_AFFECTED_PERCENT || !profile.about.has_callers {
        return None;
    }
    let what = if profile.is_time() { "CPU time" } else { "events" };
    Some(format!(
        "{share:.0}% of the {what} is shown under the names of native libraries' threads, because no single \
         Python line was seen in a call to their library meanwhile"
    ))
}

fn markers(profile: &Profile) -> impl Iterator<Item = String> {
    Marker::ALL.into_iter().filter_map(|marker| {
        let count = samples_with(profile, |frame| frame.is_marker(marker));
        let name = marker.qualname();
        (count > 0).then(|| {
            format!(
                "{count} stacks have {name} in place of real frames; {}",
                advice::for_marker(marker)
            )
        })
    })
}

pub fn note_on_other_events(events: &[Event], shown: &Event) -> Option<String> {
    let others = events.iter().filter(|event| !event.is_dummy && !event.is_exactly(&shown.name));
    let others = some_of(others.map(|event| quoted(&event.name)), LISTED_EVENTS);
    if others.is_empty() {
        return None;
    }
    Some(format!(
        "this shows the event {}; `perftramp report --event` can show the others: {others}",
        shown.name
    ))
}
