//! Which Python function each trampoline of a process stands for, from the jitdump that it wrote.
//! Unlike the perf map, a jitdump has each function's file and first line.

use std::collections::HashMap;
use std::io::Cursor;

use log::debug;
use native_stacks::jit_files::{JitDump, JitFunction};
use protocol::names;

#[derive(Clone, PartialEq, Eq)]
pub struct PythonFunction {
    /// `py::QUALNAME:FILENAME`.
    pub name: Vec<u8>,
    pub file: Vec<u8>,
    pub line: u32,
}

impl PythonFunction {
    pub fn qualname(&self) -> &[u8] {
        let name = self.name.strip_prefix(names::PREFIX.as_bytes()).unwrap_or(&self.name);
        name.strip_suffix(&*self.file).and_then(|rest| rest.strip_suffix(b":")).unwrap_or(name)
    }
}

/// The function that the trampoline at each address stands for.
pub type Trampolines = HashMap<u64, PythonFunction>;

pub fn from_dump(dump: &[u8]) -> Trampolines {
    let mut found = Trampolines::new();
    let result = JitDump::new(Cursor::new(dump)).read_new(
        |JitFunction { address, name, source, .. }| {
            let (file, line) = source.unwrap_or((b"???".into(), 0));
            found.insert(address, PythonFunction { name, file, line });
        },
    );
    if let Err(error) = result {
        debug!("the rest of a jitdump cannot be read: {error}");
    }
    found
}

/// The trampolines of all `processes`, except at addresses where they disagree. They serve for a forked
/// child that has no jitdump, since callgrind does not name its parent.
pub fn without_conflicts<'a>(
    processes: impl Iterator<Item = &'a Trampolines> + Clone,
) -> Trampolines {
    let all = processes.clone().flatten();
    all.filter(|&(address, function)| {
        processes.clone().all(|other| other.get(address).is_none_or(|theirs| theirs == function))
    })
    .map(|(&address, function)| (address, function.clone()))
    .collect()
}
