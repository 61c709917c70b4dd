//! Another process as `/proc` shows it: its memory, its mappings and its threads. Nothing here stops it.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};

use crate::processes;

pub struct Process {
    pub pid: u32,
    /// Bound to the program that the process ran when it was opened. After an `exec`, all access fails.
    memory: File,
}

pub struct Mapping {
    pub addresses: Range<u64>,
    /// The file's name without its folder, if this maps the start of a file privately.
    pub starts_file: Option<String>,
    /// Whether this is the stack that the program started on, which grows as needed.
    pub is_first_stack: bool,
}

/// The system call that a thread is blocked in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SystemCall {
    pub number: i64,
    pub arguments: [u64; 3],
}

impl Process {
    pub fn open(pid: u32) -> Result<Self> {
        let memory = File::options().read(true).write(true).open(format!("/proc/{pid}/mem"));
        let memory = memory.map_err(|error| refusal(pid, pid, &error))?;
        processes::refuse_thread(pid).map(|()| Self { pid, memory })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid).into()
    }

    /// Keeps other runs of this program away from the process until this value is dropped.
    pub fn try_lock(&self) -> bool {
        // SAFETY: flock takes plain values.
        unsafe { libc::flock(self.memory.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) == 0 }
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.memory.read_exact_at(bytes, address).map_err(|error| self.memory_failure(&error))
    }

    /// This works on code too, of which the process gets a private copy.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.memory.write_all_at(bytes, address).map_err(|error| self.memory_failure(&error))
    }

    fn memory_failure(&self, error: &io::Error) -> anyhow::Error {
        match error.raw_os_error() {
            None => anyhow!("process {} has ended, or has started another program", self.pid),
            Some(_) => anyhow!(
                "cannot reach the memory of process {}: {error}; start it with `perftramp run`",
                self.pid
            ),
        }
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        let text = fs::read(self.path("maps")).map_err(|it| refusal(self.pid, self.pid, &it))?;
        Ok(String::from_utf8_lossy(&text).lines().filter_map(Mapping::parse).collect())
    }

    pub fn threads(&self) -> Vec<u32> {
        let entries = fs::read_dir(self.path("task")).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub fn blocked_in(&self, thread: u32) -> Option<SystemCall> {
        let text = fs::read_to_string(self.path(&format!("task/{thread}/syscall"))).ok()?;
        let mut words = text.split_whitespace();
        let number = words.next()?.parse().ok().filter(|&number| number >= 0)?;
        let mut argument = || u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok();
        Some(SystemCall { number, arguments: [argument()?, argument()?, argument()?] })
    }

    /// A line of its `status` file.
    pub fn status(&self, name: &str) -> Option<String> {
        processes::status(self.pid, name)
    }

    /// The mask of the signals for which it has a handler.
    pub fn caught_signals(&self) -> u64 {
        self.status("SigCgt").and_then(|it| u64::from_str_radix(&it, 16).ok()).unwrap_or(u64::MAX)
    }

    pub fn user(&self) -> Result<u32> {
        let user = self.status("Uid").and_then(|it| it.split_whitespace().nth(1)?.parse().ok());
        user.with_context(|| format!("process {} has ended", self.pid))
    }

    /// Whether `path` leads to the same file for the process as for us.
    pub fn sees(&self, path: &std::path::Path) -> bool {
        let theirs = self.path("root").join(path.strip_prefix("/").unwrap_or(path));
        let identity = |path| fs::metadata(path).ok().map(|found| (found.dev(), found.ino()));
        identity(&*theirs) == identity(path)
    }
}

impl loaded_elf::Memory for Process {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.memory.read_exact_at(bytes, address).ok()
    }
}

impl Mapping {
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(6, ' ');
        let (start, end) = fields.next()?.split_once('-')?;
        let hex = |digits| u64::from_str_radix(digits, 16).ok();
        let (rights, offset) = (fields.next()?, hex(fields.next()?)?);
        let path = fields.nth(2).unwrap_or_default().trim_start();
        // Merely reading a device's memory can have effects.
        let is_start = offset == 0
            && rights.starts_with('r')
            && rights.ends_with('p')
            && (!path.starts_with("/dev/") || path.starts_with("/dev/shm/"));
        let name = path.rsplit_once('/').filter(|_| is_start).map(|(_, name)| name.to_owned());
        Some(Self {
            addresses: hex(start)?..hex(end)?,
            starts_file: name,
            is_first_stack: path == "[stack]",
        })
    }
}

/// Why the kernel would not let us at `thread`, and what to do.
pub fn refusal(pid: u32, thread: u32, error: &io::Error) -> anyhow::Error {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let is_dead =
        processes::status(thread, "State").is_none_or(|state| state.starts_with(['Z', 'X']));
    let cause = match (processes::status(thread, "TracerPid").filter(|it| it != "0"), scope.trim())
    {
        _ if is_dead => return anyhow!("process {pid} is not running; check the number"),
        (Some(tracer), _) => format!("process {tracer} is tracing it; detach that debugger first"),
        (_, "3") => "kernel.yama.ptrace_scope is 3; start it with `perftramp run`".to_owned(),
        (_, level @ ("1" | "2")) => {
            format!("{error}, and kernel.yama.ptrace_scope is {level}; run this as root")
        }
        _ => format!("{error}; run this as its user or as root, in a container with SYS_PTRACE"),
    };
    anyhow!("ptrace of process {pid} was refused: {cause}")
}
