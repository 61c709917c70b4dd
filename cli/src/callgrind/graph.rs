//! A call graph with costs by source line, and writing it in callgrind's format.
//!
//! Adding only ever sums, so parts, threads and processes can be poured into one graph. In what is
//! written every name stands behind a number, so no name can be taken for anything else.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{self, Write};
use std::rc::Rc;

/// A name in [`Texts`]. It holds no line feed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Text(u32);

#[derive(Default)]
pub struct Texts {
    all: Vec<Rc<[u8]>>,
    numbers: HashMap<Rc<[u8]>, Text>,
}

impl Texts {
    pub fn add(&mut self, bytes: &[u8]) -> Text {
        if let Some(&text) = self.numbers.get(bytes) {
            return text;
        }
        let (text, bytes) = (Text(self.all.len() as u32), Rc::<[u8]>::from(bytes));
        self.all.push(bytes.clone());
        self.numbers.insert(bytes, text);
        text
    }

    pub fn get(&self, text: Text) -> &[u8] {
        &self.all[text.0 as usize]
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function {
    pub object: Text,
    pub file: Text,
    pub name: Text,
}

/// A line of a function. Its file is another than the function's in code that was inlined.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub function: Function,
    pub file: Text,
    pub line: u32,
}

/// What a place's cost was spent on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    Own,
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
        self.events.iter_mut().zip(events).for_each(|(sum, count)| *sum += count);
    }

    fn words(&self) -> String {
        self.events.iter().map(|count| format!(" {count}")).collect()
    }
}

#[derive(Default)]
pub struct Graph {
    pub texts: Texts,
    /// The events' names, as in the `events:` line. The first counts instructions.
    pub events: String,
    pub costs: BTreeMap<(Place, Use), Cost>,
}

impl Graph {
    pub fn add(&mut self, place: Place, spent: Use, calls: u64, events: &[u64]) {
        self.costs.entry((place, spent)).or_default().add(calls, events);
    }

    pub fn total(&self) -> Cost {
        let mut total = Cost::default();
        let own = self.costs.iter().filter(|((_, spent), _)| *spent == Use::Own);
        own.for_each(|(_, cost)| total.add(0, &cost.events));
        total
    }

    /// `command` is one line.
    pub fn write(&self, command: &str, out: &mut dyn Write) -> io::Result<()> {
        let (version, total) = (env!("CARGO_PKG_VERSION"), self.total().words());
        writeln!(out, "# callgrind format\nversion: 1\ncreator: perftramp-{version}")?;
        writeln!(out, "cmd: {command}\npositions: line\nevents: {}\nsummary:{total}", self.events)?;

        // Objects, files and functions are numbered apart.
        let mut defined = HashSet::new();
        let mut name = |out: &mut dyn Write, key: &str, kind: u8, text: Text| {
            write!(out, "{key}=({})", text.0 + 1)?;
            if defined.insert((kind, text)) {
                out.write_all(&[b" ", self.texts.get(text)].concat())?;
            }
            writeln!(out)
        };
        let mut current = None;
        for (&(Place { function, file, line }, spent), cost) in &self.costs {
            if current.is_none_or(|(earlier, _)| earlier != function) {
                writeln!(out)?;
                name(out, "ob", b'o', function.object)?;
                name(out, "fl", b'f', function.file)?;
                name(out, "fn", b'n', function.name)?;
                current = Some((function, function.file));
            }
            if current.replace((function, file)) != Some((function, file)) {
                name(out, if file == function.file { "fe" } else { "fi" }, b'f', file)?;
            }
            if let Use::Calls(callee, entry) = spent {
                name(out, "cob", b'o', callee.object)?;
                // callgrind_annotate shortens only the current file's path, and must match the two.
                if callee.file != file {
                    name(out, "cfi", b'f', callee.file)?;
                }
                name(out, "cfn", b'n', callee.name)?;
                writeln!(out, "calls={} {entry}", cost.calls)?;
            }
            writeln!(out, "{line}{}", cost.words())?;
        }
        writeln!(out, "\ntotals:{total}")
    }
}
