//! A table for the terminal. It gives each Python function's self and total time, followed by its lines and
//! by the native functions in which its self time was spent. Without a call graph, it is one list of Python
//! and native functions.

use std::cmp::Reverse;
use std::io::{self, Write};

use hashbrown::HashMap;
use indexmap::IndexSet;

use crate::profile::{FrameId, Labels, Line, Profile, StackId};

/// Rows below both of these percentages are added together in the last line.
const MIN_SELF_PERCENT: f64 = 0.5;
const MIN_TOTAL_PERCENT: f64 = 5.0;
const MAX_LINE_ROWS: usize = 10;
const MAX_NATIVE_ROWS: usize = 5;

/// The time of a function, or of one of its lines.
#[derive(Clone, Copy, Default)]
struct Time {
    /// The weight of the samples in which this is the innermost Python frame.
    own: u64,
    /// The weight of the samples in which this is anywhere in the stack.
    total: u64,
    /// The last stack that counted towards `total`, so that recursion counts once.
    last_counted_stack: Option<StackId>,
}

#[derive(Clone, Default)]
struct Function<'a> {
    label: &'a str,
    time: Time,
    lines: HashMap<FrameId, Time>,
    /// The part of its own time in each native or kernel function.
    leaves: HashMap<&'a str, u64>,
}

/// The weight that is 100%.
#[derive(Clone, Copy)]
struct Whole(u64);

impl Whole {
    fn percent(self, weight: u64) -> f64 {
        100.0 * weight as f64 / self.0.max(1) as f64
    }

    fn is_shown(self, time: Time) -> bool {
        self.percent(time.own) >= MIN_SELF_PERCENT || self.percent(time.total) >= MIN_TOTAL_PERCENT
    }

    fn columns(self, time: Time) -> String {
        format!("{:5.1}%  {:5.1}%", self.percent(time.own), self.percent(time.total))
    }
}

impl Time {
    fn add(&mut self, stack: StackId, weight: u64, is_innermost: bool) {
        self.own += if is_innermost { weight } else { 0 };
        if self.last_counted_stack.replace(stack) != Some(stack) {
            self.total += weight;
        }
    }
}

pub fn write(profile: &Profile, labels: &Labels, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}: {}\n", profile.about.title, profile.summary())?;
    match profile.about.has_callers {
        true => write_nested(profile, labels, out)?,
        false => write_flat(profile, labels, out)?,
    }
    profile.about.remarks().try_for_each(|remark| writeln!(out, "\n{remark}"))
}

fn write_flat(profile: &Profile, labels: &Labels, out: &mut dyn Write) -> io::Result<()> {
    let (mut weights, mut in_python) = (HashMap::<&str, u64>::new(), 0);
    for (stack, counts) in profile.by_stack() {
        let Some((_, leaf)) = profile.stacks.split(stack) else { continue };
        *weights.entry(labels.function(leaf)).or_default() += counts.weight;
        in_python += if profile.frames[leaf].is_python() { counts.weight } else { 0 };
    }
    let mut rows: Vec<_> = weights.into_iter().map(|(name, it)| (Reverse(it), name)).collect();
    rows.sort();

    let whole = Whole(profile.total().weight);
    let (shown, rest) =
        rows.split_at(rows.partition_point(|(it, _)| whole.percent(it.0) >= MIN_SELF_PERCENT));
    writeln!(out, "  self  function")?;
    for (weight, name) in shown {
        writeln!(out, "{:5.1}%  {name}", whole.percent(weight.0))?;
    }
    if !rest.is_empty() {
        let own = whole.percent(rest.iter().map(|(weight, _)| weight.0).sum());
        writeln!(out, "{own:5.1}%  in {} more functions", rest.len())?;
    }
    writeln!(out, "\n{:5.1}%  in Python functions' own bytecode", whole.percent(in_python))
}

fn write_nested(profile: &Profile, labels: &Labels, out: &mut dyn Write) -> io::Result<()> {
    let mut functions = functions(profile, labels);
    functions.sort_by_key(|it| (Reverse((it.time.own, it.time.total)), it.label));
    let whole = Whole(profile.total().weight);
    let (shown, rest): (Vec<_>, Vec<_>) = functions.iter().partition(|it| whole.is_shown(it.time));
    writeln!(out, "  self   total  function")?;
    for function in shown {
        write_function(function, labels, whole, out)?;
    }
    if !rest.is_empty() {
        let own = whole.percent(rest.iter().map(|it| it.time.own).sum());
        writeln!(out, "{own:5.1}%{:10}in {} more functions", "", rest.len())?;
    }
    Ok(())
}

fn write_function(
    function: &Function,
    labels: &Labels,
    whole: Whole,
    out: &mut dyn Write,
) -> io::Result<()> {
    let mut lines: Vec<_> =
        function.lines.iter().map(|(&id, &it)| (labels.frame(id), it)).collect();
    let label = if lines.len() == 1 { lines.remove(0).0 } else { function.label };
    writeln!(out, "{}  {label}", whole.columns(function.time))?;
    lines.retain(|&(_, time)| whole.is_shown(time));
    lines.sort_by_key(|&(label, time)| (Reverse(time.total), label));
    for (label, time) in lines.into_iter().take(MAX_LINE_ROWS) {
        writeln!(out, "{}    {label}", whole.columns(time))?;
    }
    let mut leaves: Vec<_> =
        function.leaves.iter().map(|(&name, &it)| (Reverse(it), name)).collect();
    leaves.retain(|(weight, _)| whole.percent(weight.0) >= MIN_SELF_PERCENT);
    leaves.sort();
    for (weight, name) in leaves.into_iter().take(MAX_NATIVE_ROWS) {
        writeln!(out, "{:18}{:5.1}%  {name}", "", whole.percent(weight.0))?;
    }
    Ok(())
}

/// A stack with no Python frame counts under its outermost frame, which is its thread's name.
fn functions<'a>(profile: &Profile, labels: &'a Labels) -> Vec<Function<'a>> {
    let mut names = IndexSet::new();
    let frames = 0..profile.frames.iter().len() as FrameId;
    let indexes: Vec<_> = frames.map(|id| names.insert_full(labels.function(id)).0).collect();
    let mut functions: Vec<_> =
        names.into_iter().map(|label| Function { label, ..Function::default() }).collect();
    for (stack, counts) in profile.by_stack() {
        let frames = profile.stacks.innermost_first(stack);
        let mut python = frames.clone().filter(|&id| profile.frames[id].is_python());
        let Some(owner) = python.next().or_else(|| frames.clone().last()) else { continue };
        for (id, is_innermost) in [(owner, true)].into_iter().chain(python.map(|id| (id, false))) {
            let function = &mut functions[indexes[id as usize]];
            function.time.add(stack, counts.weight, is_innermost);
            if profile.frames[id].line != Line::NotRecorded {
                function.lines.entry(id).or_default().add(stack, counts.weight, is_innermost);
            }
        }
        if let Some(leaf) = frames.clone().next().filter(|&leaf| leaf != owner) {
            let leaves = &mut functions[indexes[owner as usize]].leaves;
            *leaves.entry(labels.function(leaf)).or_default() += counts.weight;
        }
    }
    functions.retain(|function| function.time.last_counted_stack.is_some());
    functions
}
