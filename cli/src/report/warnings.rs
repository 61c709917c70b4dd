//! The ways in which a profile can mislead, each with its remedy.

use super::Recording;
use crate::perf::LARGEST_COPY;
use crate::perf::events::Event;
use crate::profile::{MARKERS, StackQuality};

/// Below these shares of the samples, in percent, the picture is hardly changed.
const NOTABLE_CUT: f64 = 5.0;
const NOTABLE_LOSS: f64 = 1.0;
/// Every interpreter's start-up gives a few.
const FEWEST_CUT: u64 = 20;

/// How the user goes about making a better recording.
pub struct Advice {
    /// What turns a flag of `perf record` into a flag of the user's command.
    pub flag_prefix: &'static str,
    pub names: String,
    /// The remedy for stacks cut short, if the interpreter is known to be the cause.
    pub stacks: Option<&'static str>,
    pub asked_for_deep: bool,
    pub asked_for_flat: bool,
}

impl Advice {
    pub fn for_perf() -> Self {
        let names = "record with PYTHONPERFSUPPORT=1 and --call-graph dwarf, or with `perftramp \
                     record`; `perftramp doctor` checks the set-up";
        Self {
            flag_prefix: "",
            names: names.to_owned(),
            stacks: None,
            asked_for_deep: false,
            asked_for_flat: false,
        }
    }
}

pub fn list(
    recording: &Recording,
    event: &Event,
    reach: &StackQuality,
    samples: u64,
    lost: u64,
) -> Vec<String> {
    let advice = recording.advice;
    let percent = |count: u64| 100.0 * count as f64 / samples as f64;
    let mut warnings = Vec::new();

    let loss = 100.0 * lost as f64 / samples.saturating_add(lost) as f64;
    if loss >= NOTABLE_LOSS {
        warnings.push(format!(
            "perf lost {lost} samples ({loss:.0}%), so the shares may be skewed; lower the rate with \
             -F, or enlarge perf's buffer with {}--mmap-pages=16M, as far as `ulimit -l` allows",
            advice.flag_prefix
        ));
    }
    let cut = reach.cut_short(recording.survey.saw_tree);
    let is_notably_cut = percent(cut) >= NOTABLE_CUT && cut >= FEWEST_CUT;
    if percent(reach.nameless) >= NOTABLE_CUT && reach.nameless > reach.with_python {
        warnings.push(format!(
            "{:.0}% of the samples are in generated code whose names perf cannot read; report on the \
             machine and as the user that recorded, and before `perftramp clean`",
            percent(reach.nameless)
        ));
    } else if !event.has("CALLCHAIN") {
        warnings.extend(for_no_stacks(advice, reach));
    } else if reach.with_python == 0 && !(recording.survey.saw_tree && is_notably_cut) {
        warnings.push(format!("there are no Python frames; {}", advice.names));
    } else if is_notably_cut {
        let cut = percent(cut);
        let remedy = for_cut_stacks(advice, event, reach.is_deep(recording.survey.saw_tree));
        warnings.push(format!(
            "{cut:.0}% of the stacks are cut short, so outer functions get too little; {remedy}"
        ));
    }
    for (count, marker) in reach.with_marker.iter().zip(&MARKERS).filter(|(count, _)| **count > 0) {
        warnings.push(format!(
            "{count} stacks have {} in place of real frames; {}",
            marker.name, marker.explanation
        ));
    }
    if recording.survey.saw_hook_removed {
        warnings.push(
            "a thread has had no stack left for named calls, during the recording or before it. Until \
             it returned, new calls in other threads and greenlets counted for their callers; \
             perftramp.status() gives the cause, and threading.stack_size() or ulimit -s more stack"
                .to_owned(),
        );
    }
    warnings
}

/// Without stacks, a sample has a Python name only if flat mode has moved it out of the evaluator.
fn for_no_stacks(advice: &Advice, reach: &StackQuality) -> Option<String> {
    let unnamed = reach.in_evaluator;
    if reach.with_python > unnamed {
        return None;
    }
    Some(match (advice.asked_for_flat, reach.with_python + unnamed) {
        (false, _) => "the recording has no stacks, and Python frames need those or flat mode; \
                       record with --call-graph dwarf, or with PERFTRAMP_MODE=flat"
            .to_owned(),
        (true, 0) => format!("there are no Python frames; {}", advice.names),
        (true, all) => format!(
            "{:.0}% of the time in bytecode has no Python name, since flat mode names only new calls \
             of functions that loop or are called often; record with --mode deep",
            100.0 * unnamed as f64 / all as f64
        ),
    })
}

fn for_cut_stacks(advice: &Advice, event: &Event, is_deep: bool) -> String {
    let flag = |size| format!("{}--call-graph=dwarf,{size}", advice.flag_prefix);
    let deep = if advice.flag_prefix.is_empty() { "PERFTRAMP_MODE=deep" } else { "--mode deep" };
    let newer = "Python 3.12 needs frame pointers, and 3.13 those or PYTHON_PERF_JIT_SUPPORT=1";
    match (advice.stacks, event.stack_copy) {
        (Some(remedy), _) => remedy.to_owned(),
        (_, Some(_)) if advice.asked_for_deep && !is_deep => {
            format!("deep mode did not come on: it needs an image, and CPython 3.6-3.11 ({newer})")
        }
        (_, None) => format!(
            "-g needs frame pointers in all code, and stops at the sysctl kernel.perf_event_max_stack; \
             record with {deep} and {}",
            flag(8192)
        ),
        (_, Some(LARGEST_COPY..)) if is_deep => {
            "native code has no unwind tables, or larger frames than perf can copy; for numpy's \
             linear algebra, set OPENBLAS_NUM_THREADS=1"
                .into()
        }
        (_, Some(size)) if is_deep => {
            format!(
                "native code needs more of the stack than was recorded; record with {}",
                flag(LARGEST_COPY.min(size * 4))
            )
        }
        (_, Some(LARGEST_COPY..)) => format!("record with {deep} ({newer})"),
        (_, Some(_)) => format!("record with {deep}, or with {} ({newer})", flag(LARGEST_COPY)),
    }
}
