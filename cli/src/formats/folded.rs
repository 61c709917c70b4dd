//! Folded stacks: `OUTER;INNER COUNT`, one line for each stack, sorted.

use std::io::{self, Write};

use crate::profile::{LabelledFrame, Profile};

pub fn write(profile: &Profile, out: &mut dyn Write) -> io::Result<()> {
    lines(profile).iter().try_for_each(|line| writeln!(out, "{line}"))
}

pub fn lines(profile: &Profile) -> Vec<String> {
    let labels: Vec<_> = profile.frames.iter().map(label).collect();
    let line = |stack: &crate::profile::Stack| {
        let frames: Vec<_> = stack.frames.iter().map(|&id| labels[id].as_str()).collect();
        format!("{} {}", frames.join(";"), profile.count(stack.counts.weight))
    };
    let mut lines: Vec<_> = profile.stacks.iter().map(line).collect();
    lines.sort_unstable();
    lines
}

/// The format cannot quote `;`, so it becomes `\x3b`, as in the runtime's names. A first character that
/// readers would trim, or take for the start of a comment, is escaped likewise.
pub fn label(frame: &LabelledFrame) -> String {
    let label = frame.label().replace(';', r"\x3b");
    match label.chars().next().filter(|&first| first == '#' || first.is_whitespace()) {
        Some(first) => label.replacen(first, &crate::text::escaped(first), 1),
        None => label,
    }
}
