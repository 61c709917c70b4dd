//! The dump file. Every write holds whole functions, and nothing stays buffered between calls, so that
//! neither a fork nor a crash can damage the file.

use std::fs::File;
use std::io::{self, Write};

use memmap2::{Mmap, MmapOptions};

use crate::{Function, Stamp, encode_header};

/// When many functions are appended at once, each write has about this many bytes.
const BATCH_BYTES: usize = 32 << 10;

/// The name that the dump of process `pid` must have, in any folder. perf ignores other names.
pub fn file_name(pid: u32) -> String {
    format!("jit-{pid}.dump")
}

/// A dump that is being written. It belongs to the process that made it: a forked child needs its own.
#[derive(Debug)]
pub struct JitDump<W = File> {
    out: W,
    pid: u32,
    functions: u64,
    records: Vec<u8>,
}

impl<W: Write> JitDump<W> {
    /// Writes the header to `out`, which should be empty and should not buffer. `machine` is an ELF
    /// machine number. Map a [`Marker`] next.
    pub fn new(mut out: W, machine: u16) -> io::Result<Self> {
        let pid = std::process::id();
        let mut records = Vec::new();
        encode_header(machine, pid, monotonic_time(), &mut records);
        out.write_all(&records)?;
        Ok(Self { out, pid, functions: 0, records })
    }

    /// Writes load records for `functions`, with the current time. Call it before they first run.
    pub fn append<'a>(
        &mut self,
        functions: impl IntoIterator<Item = Function<'a>>,
    ) -> io::Result<()> {
        // SAFETY: gettid takes no arguments and cannot fail. Its result is a positive 32-bit id.
        let tid = unsafe { libc::syscall(libc::SYS_gettid) } as u32;
        let time = monotonic_time();
        self.records.clear();
        for function in functions {
            self.functions += 1;
            let stamp = Stamp { pid: self.pid, tid, time, index: self.functions };
            function
                .encode(stamp, &mut self.records)
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
            if self.records.len() >= BATCH_BYTES {
                self.out.write_all(&self.records)?;
                self.records.clear();
            }
        }
        self.out.write_all(&self.records)
    }

    /// The writer.
    pub fn get_ref(&self) -> &W {
        &self.out
    }
}

/// The executable mapping of a dump, which is how perf finds the file. Make it after the header is
/// written and before any code is mapped, and keep it, so that `perf record -p` finds it too.
#[derive(Debug)]
pub struct Marker {
    _mapping: Mmap,
}

impl Marker {
    /// Maps `file`, which must be open for reading and not on a `noexec` mount.
    pub fn map(file: &File) -> io::Result<Self> {
        // SAFETY: the mapping is never read, so changes to the file cannot be observed through it.
        let mapping = unsafe { MmapOptions::new().len(1).map_exec(file) }?;
        Ok(Self { _mapping: mapping })
    }
}

fn monotonic_time() -> u64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `now` is a valid place for the result, and this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut now) };
    // Neither field of a monotonic time is negative.
    now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64
}
