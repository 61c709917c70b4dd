//! An open handle on another process: its memory, its mappings and what its threads are doing. This needs
//! permission to trace the process, but nothing here stops it.

use std::fs::{File, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Result, anyhow};
use procfs::process::{LimitValue, Limits, MMPermissions, MMapPath, MemoryMap, Status, Syscall};
use rustix::fs::{FlockOperation, flock};

use super::arch::SystemCall;
use super::error::NoInterpreter;
use super::{info, sys};
use crate::kernel;

pub struct Process {
    pub pid: u32,
    /// This belongs to the program that the process ran when it was opened. After an `exec`, access fails.
    memory: File,
}

pub struct Mapping {
    pub addresses: Range<u64>,
    /// If this is a private mapping of the start of a file, the file's name without its folder.
    pub starts_file: Option<String>,
    /// Whether this is the main thread's stack, which grows as needed.
    pub is_main_stack: bool,
}

/// What a thread is doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    /// It is running or ready to run, in the program or in the kernel.
    Running,
    Blocked(SystemCall),
}

impl Process {
    pub fn open(pid: u32) -> Result<Self> {
        Self::open_with(pid, File::options().read(true).write(true))
    }

    pub fn open_for_reading(pid: u32) -> Result<Self> {
        Self::open_with(pid, File::options().read(true))
    }

    fn open_with(pid: u32, options: &OpenOptions) -> Result<Self> {
        info::ensure_not_thread(pid)?;
        let memory = options.open(info::path(pid, "mem"));
        let memory =
            memory.map_err(|error| access_denied(pid, info::living_thread(pid), &error))?;
        Ok(Self { pid, memory })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        info::path(self.pid, name)
    }

    /// Keeps other runs of this command away from the process until this value is dropped. The kernel
    /// releases the lock however the command ends.
    pub fn try_lock(&self) -> bool {
        flock(&self.memory, FlockOperation::NonBlockingLockExclusive).is_ok()
    }

    /// Whether the process still runs the program that it ran when it was opened.
    pub fn runs_same_program(&self) -> bool {
        // Reading an unmapped address is an error, but reading a program that has gone gives no bytes.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// Whether this is the child of a `vfork`, which runs in its parent's memory until it calls `exec`.
    pub fn shares_memory_with_parent(&self) -> bool {
        let Some(parent) = info::parent(self.pid) else { return false };
        let is_in_vfork = |thread| matches!(activity(parent, thread), Some(Activity::Blocked(call)) if call.creates_process());
        sys::share_memory(self.pid, parent)
            .unwrap_or_else(|_| info::threads(parent).any(is_in_vfork))
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.memory.read_exact_at(bytes, address).map_err(|error| self.memory_error(&error))
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_ne_bytes(bytes))
    }

    pub fn read_words(&self, address: u64, count: u64) -> Result<Vec<u64>> {
        let mut words = vec![[0; 8]; count as usize];
        self.read(address, words.as_flattened_mut())?;
        Ok(words.into_iter().map(u64::from_ne_bytes).collect())
    }

    /// Only for writable pages: from Linux 7.1, this cannot write to code.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<()> {
        self.memory.write_all_at(bytes, address).map_err(|error| self.memory_error(&error))
    }

    fn memory_error(&self, error: &io::Error) -> anyhow::Error {
        let pid = self.pid;
        anyhow!(
            "cannot access the memory of process {pid}: {error}; start it with `perftramp run` instead"
        )
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        let maps =
            info::memory_maps(self.pid).map_err(|it| access_denied(self.pid, self.pid, &it))?;
        Ok(maps.iter().map(Mapping::from).collect())
    }

    /// Each thread that has not ended, with what it is doing.
    pub fn threads(&self) -> Vec<(u32, Activity)> {
        let living = info::threads(self.pid).filter(|&it| it != self.pid || !info::has_ended(it));
        living.filter_map(|thread| Some((thread, self.activity(thread)?))).collect()
    }

    /// `None` if the thread has ended.
    pub fn activity(&self, thread: u32) -> Option<Activity> {
        activity(self.pid, thread)
    }

    /// `None` if the kernel is too old for this, or forbids it.
    pub fn copy_descriptor(&self, descriptor: i32) -> Option<OwnedFd> {
        let thread = info::living_thread(self.pid);
        sys::copy_descriptor(thread, thread == self.pid, descriptor)
    }

    pub fn status(&self) -> Result<Status> {
        Ok(info::status(self.pid).ok_or(NoInterpreter::Ended(self.pid))?)
    }

    /// The size to which the main thread's stack may grow.
    pub fn stack_size_limit(&self) -> u64 {
        match info::parse(self.path("limits")).map(|it: Limits| it.max_stack_size.soft_limit) {
            Ok(LimitValue::Value(bytes)) => bytes,
            _ => u64::MAX,
        }
    }

    /// The bytes that the process may still map. `None` if it has no such limit.
    pub fn free_address_space(&self) -> Option<u64> {
        let limits: Limits = info::parse(self.path("limits")).ok()?;
        let LimitValue::Value(limit) = limits.max_address_space.soft_limit else { return None };
        let used_kilobytes = info::status(info::living_thread(self.pid))?.vmsize?;
        Some(limit.saturating_sub(used_kilobytes << 10))
    }

    /// Whether the process was started with a value for this environment variable.
    pub fn has_variable(&self, name: &str) -> bool {
        info::variable(self.pid, name).is_some_and(|value| !value.is_empty())
    }
}

fn activity(pid: u32, thread: u32) -> Option<Activity> {
    match info::parse(format!("/proc/{pid}/task/{thread}/syscall")) {
        Ok(Syscall::Blocked { syscall_number: number, argument_registers: arguments, .. }) => {
            Some(Activity::Blocked(SystemCall { number, arguments }))
        }
        Err(error) if error.raw_os_error().is_some() => None,
        // procfs cannot parse the line of a thread that waits outside any system call, as for a page.
        _ => Some(Activity::Running),
    }
}

impl loaded_elf::Memory for Process {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.memory.read_exact_at(bytes, address).ok()
    }
}

impl From<&MemoryMap> for Mapping {
    fn from(map: &MemoryMap) -> Self {
        // Even reading a device's memory can have side effects.
        let is_in = |folder| matches!(&map.pathname, MMapPath::Path(it) if it.starts_with(folder));
        let is_device = is_in("/dev") && !is_in("/dev/shm");
        let is_start =
            map.offset == 0 && map.perms.contains(MMPermissions::READ | MMPermissions::PRIVATE);
        Self {
            addresses: map.address.0..map.address.1,
            starts_file: info::mapped_name(map).filter(|_| is_start && !is_device),
            is_main_stack: map.pathname == MMapPath::Stack,
        }
    }
}

/// Explains why the kernel has refused access to `thread`, and what to do about it.
pub fn access_denied(pid: u32, thread: u32, error: &io::Error) -> anyhow::Error {
    let tracer = info::status(thread).map(|status| status.tracerpid).filter(|&it| it != 0);
    let cause = match (tracer, kernel::sysctl::<u8>("yama/ptrace_scope")) {
        _ if info::is_exiting(pid) => return NoInterpreter::Ended(pid).into(),
        (Some(tracer), _) => format!("process {tracer} is tracing it; detach that debugger first"),
        (_, Some(3)) => {
            "kernel.yama.ptrace_scope is 3; start it with `perftramp run` instead".to_owned()
        }
        (_, Some(level @ (1 | 2))) => {
            format!("{error}, and kernel.yama.ptrace_scope is {level}; run this as root")
        }
        _ => format!("{error}; run this as its user or as root, and in a container add SYS_PTRACE"),
    };
    anyhow!("ptrace of process {pid} was refused: {cause}")
}
