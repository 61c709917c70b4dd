//! The perf map and the jitdump: what each says about a trampoline.

use std::hash::BuildHasher;
use std::io;
use std::path::Path;

use hashbrown::DefaultHashBuilder;
use jitdump::{Function, JitDump, Marker, SourceLine, Unwinding};
use perfmap_writer::{Entry, PerfMap};

use super::{OwnedFile, stale};
use crate::arch::{MACHINE, Trampoline};
use crate::memory::Address;
use crate::problem::Problem;
use crate::settings::Backend;

/// A trampoline or a copy of the evaluator, and its name.
#[derive(Clone, Copy)]
pub struct Record {
    pub address: Address,
    pub text: &'static [u8],
    /// Where in `text` the file name starts.
    pub file_start: u32,
    pub line: u32,
}

/// What lies at the records' addresses.
#[derive(Clone, Copy)]
pub enum Shape<'a> {
    Trampoline(&'a Trampoline),
    /// Of the evaluator. Only a map can name these.
    Copy {
        size: usize,
    },
}

pub enum Output {
    Map(PerfMap<OwnedFile>),
    Dump { dump: JitDump<OwnedFile>, _marker: Marker },
}

impl Output {
    pub fn open(backend: Backend, directory: &Path) -> Result<Self, Problem> {
        let pid = std::process::id();
        match backend {
            Backend::Map => {
                let path = perfmap_writer::path(pid);
                let file = super::host_entries::claim_map(path.clone());
                file.map(|file| Self::Map(PerfMap::new(file)))
                    .map_err(|error| Problem::file("create", &path, &error, false))
            }
            Backend::JitDump => {
                let path = directory.join(jitdump::file_name(pid));
                Self::open_dump(&path).map_err(|error| Problem::file("create", &path, &error, true))
            }
        }
    }

    fn open_dump(path: &Path) -> io::Result<Self> {
        let file = OwnedFile::claim(path.into(), stale::clean_dump)?;
        let started = JitDump::new(file, MACHINE.number())
            .and_then(|dump| Ok(Self::Dump { _marker: Marker::map(dump.get_ref().file())?, dump }));
        // perf has not been told of the file, so it will not miss it.
        started.inspect_err(|_| _ = std::fs::remove_file(path))
    }

    pub fn path(&self) -> &Path {
        match self {
            Self::Map(map) => map.get_ref().path(),
            Self::Dump { dump, .. } => dump.get_ref().path(),
        }
    }

    pub fn append(&mut self, records: &[Record], shape: Shape) -> Result<(), Problem> {
        let (result, movable) = match (&mut *self, shape) {
            (Self::Map(map), _) => {
                let entry = |it: &Record| Entry::new(it.address.into(), shape.size(), it.text).ok();
                (map.append(records.iter().filter_map(entry)), false)
            }
            (Self::Dump { dump, .. }, Shape::Trampoline(trampoline)) => {
                (append_to_dump(dump, records, trampoline), true)
            }
            (Self::Dump { .. }, Shape::Copy { .. }) => {
                (Err(io::ErrorKind::Unsupported.into()), true)
            }
        };
        result.map_err(|error| Problem::file("write", self.path(), &error, movable))
    }
}

impl Shape<'_> {
    fn size(self) -> u64 {
        match self {
            Self::Trampoline(trampoline) => trampoline.slot.len() as u64,
            Self::Copy { size } => size as u64,
        }
    }
}

fn append_to_dump(
    dump: &mut JitDump<OwnedFile>,
    records: &[Record],
    trampoline: &Trampoline,
) -> io::Result<()> {
    let size = trampoline.slot.len();
    let tables = trampoline.rules.encode(0..size as u64, Unwinding::offset(size));
    let eh_frame = &tables.map_err(io::Error::other)?.eh_frame;
    // The rules are about a hundred bytes.
    let eh_frame_hdr = &Unwinding::empty_search_table(eh_frame.len() as u32);
    let unwinding = Unwinding { eh_frame, eh_frame_hdr, mapped: false };
    for batch in records.chunks(256) {
        let parts: Vec<_> = batch
            .iter()
            .map(|record| (salted(trampoline, record.address), [source(record)]))
            .collect();
        dump.append(batch.iter().zip(&parts).map(|(record, (code, lines))| Function {
            name: record.text,
            address: record.address.into(),
            code,
            lines,
            unwinding: Some(unwinding),
        }))?;
    }
    Ok(())
}

fn source(record: &Record) -> SourceLine<'static> {
    let file = record.text.get(record.file_start as usize..).unwrap_or_default();
    SourceLine { offset: 0, line: record.line, file }
}

/// The trampoline, with its unreachable padding made unique. Some versions of perf derive a function's
/// build id from its code alone, and then show one cached name for all functions with the same code.
fn salted(trampoline: &Trampoline, address: Address) -> Vec<u8> {
    let unique = (std::process::id(), std::time::SystemTime::now(), address);
    let salt = DefaultHashBuilder::default().hash_one(unique).to_ne_bytes();
    let mut code = trampoline.slot.clone();
    code.iter_mut().skip(trampoline.length).zip(salt).for_each(|(byte, salt)| *byte = salt);
    code
}
