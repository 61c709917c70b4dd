//! The map file. Every write holds whole lines, and nothing stays buffered between calls, so that
//! other writers in the process, a fork or a crash cannot leave a partial entry.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::PathBuf;

use crate::Entry;

/// When many entries are appended at once, each write has about this many bytes.
const BATCH_BYTES: usize = 32 << 10;

/// Where perf looks for the map of process `pid`. It ignores `TMPDIR`.
pub fn path(pid: u32) -> PathBuf {
    format!("/tmp/perf-{pid}.map").into()
}

/// A map that is being written.
#[derive(Debug)]
pub struct PerfMap<W = File> {
    out: W,
    lines: Vec<u8>,
}

impl PerfMap {
    /// Opens this process's map for appending, and creates it with mode 0600 if it is missing.
    /// Links, special files and other users' files are refused. Lines already there are kept.
    pub fn open() -> io::Result<Self> {
        let file = OpenOptions::new()
            .append(true)
            .create(true)
            .mode(0o600)
            .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
            .open(path(std::process::id()))?;
        let found = file.metadata()?;
        // SAFETY: geteuid has no preconditions.
        if !found.is_file() || found.nlink() != 1 || found.uid() != unsafe { libc::geteuid() } {
            return Err(io::Error::other(
                "a link, a special file or another user's file is in the way",
            ));
        }
        Ok(Self::new(file))
    }
}

impl<W: Write> PerfMap<W> {
    /// Writes entries to `out`, which should append and should not buffer.
    pub fn new(out: W) -> Self {
        Self { out, lines: Vec::new() }
    }

    /// Writes `entries`. They have all been handed to the writer when this returns.
    pub fn append<'a>(&mut self, entries: impl IntoIterator<Item = Entry<'a>>) -> io::Result<()> {
        self.lines.clear();
        for entry in entries {
            entry.encode(&mut self.lines);
            if self.lines.len() >= BATCH_BYTES {
                self.out.write_all(&self.lines)?;
                self.lines.clear();
            }
        }
        self.out.write_all(&self.lines)
    }

    /// The writer.
    pub fn get_ref(&self) -> &W {
        &self.out
    }
}
