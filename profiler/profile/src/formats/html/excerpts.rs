//! The source text of the user's hot functions. Only those lines go into the page, and never whole files.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use common::text::printable;
use hashbrown::HashMap;
use serde::Serialize;

use crate::{CodeKind, Frame, Function, Labels, Line, NoSource, Profile};

const MAX_FUNCTIONS: usize = 200;
/// A function of up to this many lines is shown whole. Of a longer one, only the lines near those with samples are.
const WHOLE_FUNCTION_LINES: usize = 40;
const NEARBY_LINES: usize = 3;
const MAX_LINE_CHARACTERS: usize = 300;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub enum Excerpt {
    /// Each line's number and text.
    Lines(Vec<(usize, String)>),
    /// Why there is none.
    Missing(&'static str),
}

/// By each function's label.
pub fn of_hot_functions<'a>(profile: &Profile, labels: &'a Labels) -> HashMap<&'a str, Excerpt> {
    let mut functions = profile.functions(labels);
    functions.retain(|function| {
        labels.kind(function.frame) == CodeKind::Mine && has_file(&profile.frames[function.frame])
    });
    functions.sort_by_key(|function| (Reverse(function.time.total), function.label));
    let mut files = HashMap::new();
    let excerpts = functions.iter().take(MAX_FUNCTIONS).map(|function| {
        let file = &profile.frames[function.frame].file;
        let excerpt = match files.entry(file).or_insert_with(|| profile.about.source_lines(file)) {
            Ok(lines) => Excerpt::Lines(excerpt(function, profile, lines)),
            Err(NoSource::Changed) => Excerpt::Missing("The file has changed since the recording."),
            Err(NoSource::Unreadable) => {
                Excerpt::Missing("The file could not be read where this page was made.")
            }
            Err(NoSource::Unverified) => Excerpt::Missing(
                "The profile has no checksum of this file, so the text that ran is not known.",
            ),
        };
        (function.label, excerpt)
    });
    excerpts.collect()
}

/// A frame that stands for a whole package has none, and nor has compiled code or `<string>`.
fn has_file(frame: &Frame) -> bool {
    frame.is_python() && frame.file != CodeKind::Mine.words() && !frame.file.starts_with('<')
}

fn excerpt(function: &Function, profile: &Profile, lines: &[String]) -> Vec<(usize, String)> {
    let frame = &profile.frames[function.frame];
    let sampled = function.lines.keys().filter_map(|&id| match profile.frames[id].line {
        Line::At(line) => Some(line as usize),
        _ => None,
    });
    let mut numbers: BTreeSet<_> = sampled.collect();
    // A module's other lines are settings and definitions, which can hold secrets.
    if frame.name != "<module>"
        && let Some(first) = frame.first_line
    {
        let first = first as usize;
        let last = last_line(lines, first, numbers.last().copied().unwrap_or(first));
        let near = |&line: &usize| {
            line.saturating_sub(NEARBY_LINES).max(first)..=(line + NEARBY_LINES).min(last)
        };
        numbers = if last - first < WHOLE_FUNCTION_LINES || numbers.is_empty() {
            (first..=last).take(WHOLE_FUNCTION_LINES).collect()
        } else {
            numbers.iter().flat_map(near).chain([first]).collect()
        };
    }
    // The notebook shows a cell anyway.
    if frame.name == "<module>" && profile.about.cells.contains_key(&frame.file) {
        numbers.extend(1..=WHOLE_FUNCTION_LINES);
    }
    let text = |line: &String| {
        printable(line.replace('\t', "    ").chars().take(MAX_LINE_CHARACTERS).collect::<String>())
    };
    numbers
        .into_iter()
        .filter_map(|number| Some((number, text(lines.get(number.checked_sub(1)?)?))))
        .collect()
}

/// The last line of the function that starts at line `first`, and that goes on at least to line `reached`.
fn last_line(lines: &[String], first: usize, reached: usize) -> usize {
    let indent = |line: &str| line.len() - line.trim_start().len();
    let own =
        first.checked_sub(1).and_then(|index| lines.get(index)).map_or(0, |line| indent(line));
    let mut last = first.max(reached);
    let mut is_in_decorators = true;
    for (line, number) in lines
        .iter()
        .zip(1..)
        .skip(first.saturating_sub(1))
        .filter(|(line, _)| !line.trim().is_empty())
    {
        let text = line.trim_start();
        if indent(line) <= own && !is_in_decorators && !text.starts_with(')') && number > reached {
            break;
        }
        is_in_decorators &= indent(line) > own || text.starts_with(['@', ')']);
        last = last.max(number);
    }
    last
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::comparison::tests::profile;

    #[test]
    fn only_a_function_that_has_a_file_can_lack_its_source() {
        let mut profile = profile(&[("<module> (<string>);shop (x.py);work", 5)]);
        profile.frames.replace(1, Frame::new(crate::Kind::Python, "shop", CodeKind::Mine.words()));
        let labels = Labels::new(&profile, false);
        let excerpts = of_hot_functions(&profile, &labels);
        assert_eq!(Vec::from_iter(excerpts.into_keys()), ["work (app.py)"]);
    }
}
