//! Deciding whether a profile could mislead, and warning about it.

use protocol::names::Marker;
use protocol::settings::{Mode, PYTHON_JIT};

use super::{Recording, advice};
use crate::perf::Perf;
use crate::perf::events::Event;
use crate::profile::StackQuality;

/// A problem that affects a smaller share of the samples hardly changes the profile, and gets no warning.
const MIN_AFFECTED_PERCENT: f64 = 5.0;
const MIN_LOST_PERCENT: f64 = 1.0;
/// Every interpreter's start-up gives a few stacks that are cut short.
const MIN_CUT_STACKS: u64 = 20;

/// `survey` is what a first pass over perf.data has found, such as the files that were mapped. `quality`
/// counts the samples whose stacks are incomplete or lack names.
pub fn list(
    perf: &Perf,
    &Recording { advice, survey, .. }: &Recording,
    event: &Event,
    quality: &StackQuality,
    samples: u64,
    lost: u64,
) -> Vec<String> {
    let percent = |part: u64, whole: u64| 100.0 * part as f64 / whole as f64;
    let no_python_frames = || format!("there are no Python frames; {}", advice.for_missing_names);
    let mut warnings = Vec::new();

    let lost_percent = percent(lost, samples.saturating_add(lost));
    if lost_percent >= MIN_LOST_PERCENT {
        warnings.push(format!(
            "perf lost {lost} samples ({lost_percent:.0}%), so the percentages may be wrong; {}",
            advice.for_lost_samples(event)
        ));
    }
    let cut = quality.cut_short(survey.saw_tree);
    let (cut_percent, unreadable_percent) =
        (percent(cut, samples), percent(quality.with_unreadable_name, samples));
    let has_many_cut = cut_percent >= MIN_AFFECTED_PERCENT && cut >= MIN_CUT_STACKS;
    let has_many_unreadable = unreadable_percent >= MIN_AFFECTED_PERCENT;
    if let Some(cause) =
        advice.known_cause_of_unreadable_names.as_ref().filter(|_| has_many_unreadable)
    {
        warnings.push(format!(
            "{unreadable_percent:.0}% of the samples are in generated code that has no names, because {cause}"
        ));
    } else if has_many_unreadable && quality.with_unreadable_name > quality.with_python {
        warnings.push(format!(
            "{unreadable_percent:.0}% of the samples are in generated code whose names perf cannot read; run \
             `perftramp report` on the machine that made the recording, as the same user, and before \
             `perftramp clean`; if Python's JIT was enabled, record again with {PYTHON_JIT}=0"
        ));
    } else if !event.has("CALLCHAIN") {
        // Without stacks, a sample has a Python name only if it is in one of flat mode's evaluator copies.
        let in_bytecode = quality.in_evaluator + quality.with_python;
        let is_mostly_unnamed = quality.in_evaluator >= quality.with_python;
        warnings.extend(is_mostly_unnamed.then(|| match advice.requested_mode {
            Some(Mode::Flat) if in_bytecode == 0 => no_python_frames(),
            Some(Mode::Flat) => format!(
                "{:.0}% of the time in bytecode has no Python name, because flat mode names a function \
                 only if it has a loop or is called often, and never names a call that was already \
                 running; record with {}",
                percent(quality.in_evaluator, in_bytecode),
                advice.perftramp_mode_option(Mode::Deep)
            ),
            _ => format!(
                "the recording has no stacks, and most of its Python code has no name; {}",
                advice.for_no_stacks(perf, survey)
            ),
        }));
    } else if quality.with_python == 0 && !(survey.saw_tree && has_many_cut) {
        warnings.push(no_python_frames());
    } else if has_many_cut {
        let remedy = advice.for_cut_stacks(perf, survey, event, quality.is_deep(survey.saw_tree));
        warnings.push(format!(
            "{cut_percent:.0}% of the stacks are cut short, so the totals of outer functions are too \
             low; {remedy}"
        ));
    }
    let lacks_lines = advice.wants_lines && quality.with_python > 0 && quality.with_line == 0;
    if let Some(pid) = advice.already_named.filter(|_| lacks_lines) {
        warnings.push(format!(
            "there are no line numbers, because process {pid} keeps the settings that it already has; \
             to change them, run `perftramp detach {pid}` first"
        ));
    }
    for (count, marker) in quality.with_marker.into_iter().zip(Marker::ALL).filter(|it| it.0 > 0) {
        let (name, remedy) = (marker.qualname(), advice::for_marker(marker));
        warnings.push(format!("{count} stacks have {name} in place of real frames; {remedy}"));
    }
    if survey.saw_hook_removed {
        warnings.push(
            "a thread ran short of stack during or before the recording, so perftramp named no new \
             calls until that thread had returned from its deepest ones. Meanwhile, new calls in other \
             threads and greenlets were counted as part of their callers; perftramp.status() gives the \
             cause, and threading.stack_size() or ulimit -s gives threads more stack"
                .to_owned(),
        );
    }
    warnings
}
