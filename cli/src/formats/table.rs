//! A table for the terminal. It gives each Python function's self and total time, followed by the native
//! functions in which its self time was spent. Without a call graph, it is one list of both kinds.

use std::cmp::Reverse;
use std::io::{self, Write};

use hashbrown::HashMap;
use indexmap::IndexSet;

use crate::profile::Profile;

/// Rows below both of these percentages are added together in the last line.
const MIN_SELF_PERCENT: f64 = 0.5;
const MIN_TOTAL_PERCENT: f64 = 5.0;
const MAX_NATIVE_ROWS: usize = 5;

#[derive(Clone, Default)]
struct Row {
    /// The weight of the samples in which this is the innermost Python function.
    own: u64,
    /// The weight of the samples in which this is anywhere in the stack.
    total: u64,
    /// The part of `own` in each native or kernel function.
    leaves: HashMap<usize, u64>,
    /// The last stack that counted towards `total`, so that recursion counts once.
    last_counted_stack: Option<usize>,
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}: {}\n", profile.title, profile.summary())?;
    if profile.has_callers { write_nested(profile, out) } else { write_flat(profile, out) }
}

fn write_flat(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let (mut weights, mut in_python) = (HashMap::<String, u64>::new(), 0);
    for stack in &profile.stacks {
        let Some(leaf) = stack.frames.last().map(|&id| &profile.frames[id]) else { continue };
        *weights.entry(leaf.function()).or_default() += stack.counts.weight;
        in_python += if leaf.frame.is_python() { stack.counts.weight } else { 0 };
    }
    let mut rows: Vec<_> = weights.into_iter().map(|(name, it)| (Reverse(it), name)).collect();
    rows.sort();

    let whole = profile.total().weight.max(1) as f64;
    let percent = |weight: u64| 100.0 * weight as f64 / whole;
    let (shown, rest) =
        rows.split_at(rows.partition_point(|(it, _)| percent(it.0) >= MIN_SELF_PERCENT));
    writeln!(out, "  self  function")?;
    for (weight, name) in shown {
        writeln!(out, "{:5.1}%  {name}", percent(weight.0))?;
    }
    if !rest.is_empty() {
        let own = percent(rest.iter().map(|(weight, _)| weight.0).sum());
        writeln!(out, "{own:5.1}%  in {} more functions", rest.len())?;
    }
    writeln!(out, "\n{:5.1}%  in Python functions' own bytecode", percent(in_python))
}

fn write_nested(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    // Frames that differ only in their line are one function.
    let mut names = IndexSet::new();
    let functions: Vec<_> =
        profile.frames.iter().map(|it| names.insert_full(it.function()).0).collect();
    let mut rows: Vec<_> = rows(profile, &functions).into_iter().enumerate().collect();
    rows.retain(|(_, row)| row.last_counted_stack.is_some());
    rows.sort_by_key(|(id, row)| (Reverse((row.own, row.total)), &names[*id]));

    let whole = profile.total().weight.max(1) as f64;
    let percent = |weight: u64| 100.0 * weight as f64 / whole;
    let (shown, rest): (Vec<_>, Vec<_>) = (rows.iter()).partition(|(_, row)| {
        percent(row.own) >= MIN_SELF_PERCENT || percent(row.total) >= MIN_TOTAL_PERCENT
    });
    writeln!(out, "  self   total  function")?;
    for (id, row) in shown {
        writeln!(out, "{:5.1}%  {:5.1}%  {}", percent(row.own), percent(row.total), names[*id])?;
        let mut leaves: Vec<_> =
            row.leaves.iter().map(|(&id, &it)| (Reverse(it), &names[id])).collect();
        leaves.retain(|(weight, _)| percent(weight.0) >= MIN_SELF_PERCENT);
        leaves.sort();
        for (weight, name) in leaves.into_iter().take(MAX_NATIVE_ROWS) {
            writeln!(out, "{:18}{:5.1}%  {name}", "", percent(weight.0))?;
        }
    }
    if !rest.is_empty() {
        let own = percent(rest.iter().map(|(_, row)| row.own).sum());
        writeln!(out, "{own:5.1}%{:10}in {} more functions", "", rest.len())?;
    }
    Ok(())
}

/// One row for each function. A stack with no Python frame counts under its thread's name.
fn rows(profile: &Profile, functions: &[usize]) -> Vec<Row> {
    let mut rows = vec![Row::default(); functions.len()];
    for (index, stack) in profile.stacks.iter().enumerate() {
        let python = || stack.frames.iter().filter(|&&id| profile.frames[id].frame.is_python());
        let owner = python().next_back().unwrap_or(&stack.frames[0]);
        for &id in python().chain([owner]) {
            let row = &mut rows[functions[id]];
            if row.last_counted_stack.replace(index) != Some(index) {
                row.total += stack.counts.weight;
            }
        }
        let row = &mut rows[functions[*owner]];
        row.own += stack.counts.weight;
        if let Some(&leaf) = stack.frames.last().filter(|&leaf| leaf != owner) {
            *row.leaves.entry(functions[leaf]).or_default() += stack.counts.weight;
        }
    }
    rows
}
