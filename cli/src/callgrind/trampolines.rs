//! Which Python function each trampoline of a process stands for, from the jitdump that it wrote.
//! Unlike the perf map, a jitdump has each function's file and first line.

use std::collections::HashMap;

use protocol::names;

const JIT_CODE_LOAD: u32 = 0;
const JIT_CODE_DEBUG_INFO: u32 = 2;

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
        name.strip_suffix(&*self.file).and_then(|it| it.strip_suffix(b":")).unwrap_or(name)
    }
}

/// The function that the trampoline at each address stands for.
pub type Trampolines = HashMap<u64, PythonFunction>;

/// The offsets are those of perf's `jitdump-specification.txt`. A truncated last record is ignored.
pub fn from_dump(dump: &[u8]) -> Trampolines {
    let mut found = Trampolines::new();
    let mut rest =
        u32_at(dump, 8).and_then(|header| dump.get(header as usize..)).unwrap_or_default();
    let mut source = None;
    while let Some((record, later)) = u32_at(rest, 4)
        .filter(|&size| size >= 16)
        .and_then(|size| rest.split_at_checked(size as usize))
    {
        match u32_at(record, 0) {
            Some(JIT_CODE_DEBUG_INFO) => source = string_at(record, 48).zip(u32_at(record, 40)),
            Some(JIT_CODE_LOAD) => {
                let address = bytes_at(record, 32).map(u64::from_ne_bytes);
                let (file, line) = source.take().unwrap_or((b"???".into(), 0));
                let function =
                    string_at(record, 56).map(|name| PythonFunction { name, file, line });
                found.extend(address.zip(function));
            }
            _ => {}
        }
        rest = later;
    }
    found
}

/// The trampolines of all `processes`, except at addresses where they disagree. A forked child that calls no
/// function writes no jitdump, but runs in its parent's trampolines, and callgrind does not name the parent.
pub fn without_conflicts<'a>(
    processes: impl Iterator<Item = &'a Trampolines> + Clone,
) -> Trampolines {
    let all = processes.clone().flatten();
    all.filter(|&(address, function)| {
        processes.clone().all(|other| other.get(address).is_none_or(|it| it == function))
    })
    .map(|(&address, function)| (address, function.clone()))
    .collect()
}

fn bytes_at<const N: usize>(record: &[u8], offset: usize) -> Option<[u8; N]> {
    record.get(offset..)?.first_chunk().copied()
}

fn u32_at(record: &[u8], offset: usize) -> Option<u32> {
    bytes_at(record, offset).map(u32::from_ne_bytes)
}

fn string_at(record: &[u8], offset: usize) -> Option<Vec<u8>> {
    Some(record.get(offset..)?.split(|&byte| byte == 0 || byte == b'\n').next()?.into())
}
