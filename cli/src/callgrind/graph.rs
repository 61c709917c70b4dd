//! A call graph with costs by source line, and writing it in callgrind's format.
//!
//! Costs are only ever added, so the files of many threads and processes can be read into one graph. The
//! output gives every name a number first, so that no name can be mistaken for the format's own syntax.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, Write};

use indexmap::IndexSet;

/// The id of a name in a [`NameTable`]. No name contains a line feed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct NameId(u32);

/// A file numbers the names of each kind separately.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum NameKind {
    Object,
    File,
    Function,
}

/// The interned names of objects, files and functions.
#[derive(Default)]
pub struct NameTable(IndexSet<Box<[u8]>>);

impl NameTable {
    pub fn add(&mut self, bytes: &[u8]) -> NameId {
        let known = self.0.get_index_of(bytes);
        NameId(known.unwrap_or_else(|| self.0.insert_full(bytes.into()).0) as u32)
    }

    pub fn get(&self, id: NameId) -> &[u8] {
        &self.0[id.0 as usize]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function {
    pub object: NameId,
    pub file: NameId,
    pub name: NameId,
}

/// A line of a function. In inlined code, its file differs from the function's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceLine {
    pub function: Function,
    pub file: NameId,
    pub line: u32,
}

/// What a line's cost was spent on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum SpentOn {
    /// The line's own instructions.
    OwnCode,
    /// Calls of a function, which enter it at this line.
    Calls(Function, u32),
}

#[derive(Default)]
pub struct Cost {
    pub calls: u64,
    /// One count for each event. Zeros at the end may be missing.
    pub events: Vec<u64>,
}

impl Cost {
    fn add(&mut self, calls: u64, events: &[u64]) {
        self.calls += calls;
        self.events.resize(self.events.len().max(events.len()), 0);
        for (sum, count) in self.events.iter_mut().zip(events) {
            *sum += count;
        }
    }

    fn format_counts(&self) -> String {
        self.events.iter().map(|count| format!(" {count}")).collect()
    }
}

#[derive(Default)]
pub struct Graph {
    pub names: NameTable,
    /// The events' names, as in the `events:` line. The first counts instructions.
    pub events: String,
    pub costs: BTreeMap<(SourceLine, SpentOn), Cost>,
}

impl Graph {
    pub fn add(&mut self, place: SourceLine, spent: SpentOn, calls: u64, events: &[u64]) {
        self.costs.entry((place, spent)).or_default().add(calls, events);
    }

    pub fn total(&self) -> Cost {
        let mut total = Cost::default();
        let own = self.costs.iter().filter(|((_, spent), _)| *spent == SpentOn::OwnCode);
        for (_, cost) in own {
            total.add(0, &cost.events);
        }
        total
    }

    /// `title` must not contain a line feed.
    pub fn write(&self, title: &str, out: &mut dyn Write) -> io::Result<()> {
        let version = env!("CARGO_PKG_VERSION");
        let total = self.total().format_counts();
        writeln!(out, "# callgrind format\nversion: 1\ncreator: perftramp-{version}")?;
        writeln!(out, "cmd: {title}\npositions: line\nevents: {}\nsummary:{total}", self.events)?;

        let mut defined = HashSet::new();
        let mut name = |out: &mut dyn Write, key: &str, kind: NameKind, id: NameId| {
            write!(out, "{key}=({})", id.0 + 1)?;
            if defined.insert((kind, id)) {
                out.write_all(&[b" ", self.names.get(id)].concat())?;
            }
            writeln!(out)
        };
        let mut current = None;
        for (&(SourceLine { function, file, line }, spent), cost) in &self.costs {
            if current.is_none_or(|(earlier, _)| earlier != function) {
                writeln!(out)?;
                name(out, "ob", NameKind::Object, function.object)?;
                name(out, "fl", NameKind::File, function.file)?;
                name(out, "fn", NameKind::Function, function.name)?;
                current = Some((function, function.file));
            }
            if current.replace((function, file)) != Some((function, file)) {
                name(out, if file == function.file { "fe" } else { "fi" }, NameKind::File, file)?;
            }
            if let SpentOn::Calls(callee, entry) = spent {
                name(out, "cob", NameKind::Object, callee.object)?;
                // callgrind_annotate shortens only the current file's path, and must match the two.
                if callee.file != file {
                    name(out, "cfi", NameKind::File, callee.file)?;
                }
                name(out, "cfn", NameKind::Function, callee.name)?;
                // A call that was under way at a fork can have no count, and readers would then add its cost
                // to the caller's own.
                writeln!(out, "calls={} {entry}", cost.calls.max(1))?;
            }
            writeln!(out, "{line}{}", cost.format_counts())?;
        }
        writeln!(out, "\ntotals:{total}")
    }
}
