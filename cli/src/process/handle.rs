//! Another process as `/proc` shows it: its memory, its mappings and its threads. Nothing here stops it.

use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;

use super::info;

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SystemCall {
    pub number: i64,
    pub arguments: [u64; 6],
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
        info::refuse_thread(pid)?;
        let thread = info::living_thread(pid);
        let memory = File::options().read(true).write(true).open(info::path(pid, "mem"));
        Ok(Self { pid, memory: memory.map_err(|error| refusal(pid, thread, &error))? })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        info::path(self.pid, name)
    }

    /// Keeps other runs of this program away from the process until this value is dropped.
    pub fn try_lock(&self) -> bool {
        info::try_lock(&self.memory, libc::LOCK_EX)
    }

    /// Whether the process still runs the program that it ran when it was opened.
    pub fn runs_same_program(&self) -> bool {
        // Reading an unmapped address is an error, but reading a program that has gone gives no bytes.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// Whether this is the child of a `vfork`, which runs in its parent's memory until it calls `exec`.
    pub fn shares_memory_with_parent(&self) -> bool {
        const KCMP_VM: libc::c_int = 1;
        let Some(parent) = info::parent(self.pid) else { return false };
        // SAFETY: kcmp takes plain values.
        match Errno::result(unsafe { libc::syscall(libc::SYS_kcmp, self.pid, parent, KCMP_VM, 0, 0) }) {
            Ok(order) => order == 0,
            Err(_) => info::threads(parent).into_iter().any(|thread| {
                let forks = [libc::SYS_vfork, libc::SYS_clone, libc::SYS_clone3];
                matches!(activity(parent, thread), Some(Activity::Blocked(it)) if forks.contains(&it.number))
            }),
        }
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        self.memory.read_exact_at(bytes, address).map_err(|error| self.memory_failure(&error))
    }

    pub fn read_word(&self, address: u64) -> Result<u64> {
        let mut bytes = [0; 8];
        self.read(address, &mut bytes).map(|()| u64::from_ne_bytes(bytes))
    }

    /// Only for writable pages: from Linux 7.1, this cannot write to code.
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

    /// Each thread that has not ended, with what it is doing.
    pub fn threads(&self) -> Vec<(u32, Activity)> {
        let threads = info::threads(self.pid).into_iter();
        let living = threads.filter(|&thread| thread != self.pid || !info::has_ended(thread));
        living.filter_map(|thread| Some((thread, self.activity(thread)?))).collect()
    }

    pub fn activity(&self, thread: u32) -> Option<Activity> {
        activity(self.pid, thread)
    }

    /// A line of its `status` file.
    pub fn status(&self, name: &str) -> Option<String> {
        info::status(self.pid, name)
    }

    /// The mask of the signals for which it has a handler.
    pub fn caught_signals(&self) -> u64 {
        self.status("SigCgt").and_then(|it| u64::from_str_radix(&it, 16).ok()).unwrap_or(u64::MAX)
    }

    /// The id that the process knows itself by, which differs in a container.
    pub fn own_pid(&self) -> u32 {
        let innermost =
            self.status("NSpid").and_then(|it| it.split_whitespace().last()?.parse().ok());
        innermost.unwrap_or(self.pid)
    }

    pub fn user(&self) -> Result<u32> {
        let user = self.status("Uid").and_then(|it| it.split_whitespace().nth(1)?.parse().ok());
        user.with_context(|| format!("process {} has ended", self.pid))
    }

    /// The size to which the first thread's stack may grow.
    pub fn stack_limit(&self) -> u64 {
        let limits = fs::read_to_string(self.path("limits")).unwrap_or_default();
        let line = limits.lines().find_map(|line| line.strip_prefix("Max stack size"));
        line.and_then(|it| it.split_whitespace().next()?.parse().ok()).unwrap_or(u64::MAX)
    }

    /// Whether the process was started with a value for this environment variable.
    pub fn has_variable(&self, name: &str) -> bool {
        let (environment, start) = (fs::read(self.path("environ")), format!("{name}="));
        let environment = environment.unwrap_or_default();
        let mut values = environment.split(|&byte| byte == 0);
        values.any(|it| it.strip_prefix(start.as_bytes()).is_some_and(|value| !value.is_empty()))
    }
}

fn activity(pid: u32, thread: u32) -> Option<Activity> {
    let text = fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall")).ok()?;
    let mut words = text.split_whitespace();
    // The first word is "running", or -1 for a thread that waits for a page.
    let Some(number) = words.next()?.parse().ok().filter(|&number| number >= 0) else {
        return Some(Activity::Running);
    };
    let mut arguments = [0; 6];
    for argument in &mut arguments {
        *argument = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
    }
    Some(Activity::Blocked(SystemCall { number, arguments }))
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
    let cause = match (info::status(thread, "TracerPid").filter(|it| it != "0"), scope.trim()) {
        _ if info::has_ended(thread) => {
            return anyhow!("process {pid} is not running; check the number");
        }
        (Some(tracer), _) => format!("process {tracer} is tracing it; detach that debugger first"),
        (_, "3") => "kernel.yama.ptrace_scope is 3; start it with `perftramp run`".to_owned(),
        (_, level @ ("1" | "2")) => {
            format!("{error}, and kernel.yama.ptrace_scope is {level}; run this as root")
        }
        _ => format!("{error}; run this as its user or as root, in a container with SYS_PTRACE"),
    };
    anyhow!("ptrace of process {pid} was refused: {cause}")
}
