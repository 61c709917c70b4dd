//! A table for the terminal: each Python function's self and total share, and under it the native
//! functions in which its self time was spent. Without callers, it is one list of both kinds.

use std::cmp::Reverse;
use std::io::{self, Write};

use hashbrown::HashMap;
use indexmap::IndexSet;

use crate::profile::Profile;

/// Rows under these shares, in percent, are summed up in the last line.
const LEAST_SELF: f64 = 0.5;
const LEAST_TOTAL: f64 = 5.0;
const MOST_NATIVE_ROWS: usize = 5;

#[derive(Clone, Default)]
struct Row {
    /// With this as the innermost Python function.
    own: u64,
    /// With this anywhere in the stack.
    total: u64,
    /// The part of `own` in each native or kernel function.
    leaves: HashMap<usize, u64>,
    /// The last stack that counted towards `total`, so that recursion counts once.
    counted: Option<usize>,
}

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    writeln!(out, "{}: {}\n", profile.title, profile.summary())?;
    if profile.has_callers { write_nested(profile, out) } else { write_flat(profile, out) }
}

fn write_flat(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let (mut weights, mut in_python) = (HashMap::<String, u64>::new(), 0);
    for stack in &profile.stacks {
        let Some(leaf) = stack.frames.last().map(|&id| &profile.frames[id]) else { continue };
        *weights.entry(leaf.function()).or_default() += stack.tally.weight;
        in_python += if leaf.frame.is_python() { stack.tally.weight } else { 0 };
    }
    let mut rows: Vec<_> = weights.into_iter().map(|(name, it)| (Reverse(it), name)).collect();
    rows.sort();

    let whole = profile.total().weight.max(1) as f64;
    let percent = |weight: u64| 100.0 * weight as f64 / whole;
    let (shown, rest) = rows.split_at(rows.partition_point(|(it, _)| percent(it.0) >= LEAST_SELF));
    writeln!(out, "  self  function")?;
    for (weight, name) in shown {
        writeln!(out, "{:5.1}%  {name}", percent(weight.0))?;
    }
    if !rest.is_empty() {
        let own = percent(rest.iter().map(|(weight, _)| weight.0).sum());
        writeln!(out, "{own:5.1}%  in {} more", rest.len())?;
    }
    writeln!(out, "\n{:5.1}%  in Python functions' own bytecode", percent(in_python))
}

fn write_nested(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    // Frames that differ only in their line are one function.
    let mut names = IndexSet::new();
    let functions: Vec<_> =
        profile.frames.iter().map(|it| names.insert_full(it.function()).0).collect();
    let mut rows: Vec<_> = rows(profile, &functions).into_iter().enumerate().collect();
    rows.retain(|(_, row)| row.counted.is_some());
    rows.sort_by_key(|(id, row)| (Reverse((row.own, row.total)), &names[*id]));

    let whole = profile.total().weight.max(1) as f64;
    let percent = |weight: u64| 100.0 * weight as f64 / whole;
    let (shown, rest): (Vec<_>, Vec<_>) = (rows.iter())
        .partition(|(_, row)| percent(row.own) >= LEAST_SELF || percent(row.total) >= LEAST_TOTAL);
    writeln!(out, "  self   total  function")?;
    for (id, row) in shown {
        writeln!(out, "{:5.1}%  {:5.1}%  {}", percent(row.own), percent(row.total), names[*id])?;
        let mut leaves: Vec<_> =
            row.leaves.iter().map(|(&id, &it)| (Reverse(it), &names[id])).collect();
        leaves.retain(|(weight, _)| percent(weight.0) >= LEAST_SELF);
        leaves.sort();
        for (weight, name) in leaves.into_iter().take(MOST_NATIVE_ROWS) {
            writeln!(out, "{:18}{:5.1}%  {name}", "", percent(weight.0))?;
        }
    }
    if !rest.is_empty() {
        let own = percent(rest.iter().map(|(_, row)| row.own).sum());
        writeln!(out, "{own:5.1}%{:10}in {} more", "", rest.len())?;
    }
    Ok(())
}

/// By function. A stack without Python counts under its outermost frame, which names its thread.
fn rows(profile: &Profile, functions: &[usize]) -> Vec<Row> {
    let mut rows = vec![Row::default(); functions.len()];
    for (index, stack) in profile.stacks.iter().enumerate() {
        let python = || stack.frames.iter().filter(|&&id| profile.frames[id].frame.is_python());
        let owner = python().next_back().unwrap_or(&stack.frames[0]);
        for &id in python().chain([owner]) {
            let row = &mut rows[functions[id]];
            if row.counted.replace(index) != Some(index) {
                row.total += stack.tally.weight;
            }
        }
        let row = &mut rows[functions[*owner]];
        row.own += stack.tally.weight;
        if let Some(&leaf) = stack.frames.last().filter(|&leaf| leaf != owner) {
            *row.leaves.entry(functions[leaf]).or_default() += stack.tally.weight;
        }
    }
    rows
}
