//! An open handle on another process: its memory and its mappings. This needs permission to trace the
//! process, but nothing here stops it.

use std::collections::HashMap;
use std::fs::{File, OpenOptions};
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Result, anyhow};
use common::system::sysctl;
use loaded_elf::Unreadable;
use log::debug;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use procfs::process::{MMPermissions, MMapPath, MemoryMap, Status};

use crate::error::NoInterpreter;
use crate::memory::{DataRanges, Memory, ReadError};
use crate::proc_files;
use crate::resident_data::ResidentData;

/// No architecture has smaller pages.
const PAGE_SIZE: u64 = 4096;

pub struct Process {
    pub pid: u32,
    /// This belongs to the program that the process ran when it was opened. After an `exec`, access fails.
    memory: File,
    /// See [`for_one_look`](Self::for_one_look). The pages are by their addresses.
    elf_pages: Option<Mutex<HashMap<u64, Page>>>,
}

type Page = Result<Vec<u8>, Unreadable>;

pub struct Mapping {
    pub addresses: Range<u64>,
    /// If this is a private mapping of the start of a file, the file's name without its folder.
    pub starts_file: Option<String>,
    /// Whether this is the main thread's stack, which grows as needed.
    pub is_main_stack: bool,
}

impl Process {
    pub fn open_for_reading(pid: u32) -> Result<Self> {
        Self::open_with(pid, File::options().read(true))
    }

    /// Its [loaded objects](crate::loaded_objects) are read a page at a time, and each page only once. That saves
    /// thousands of system calls, but later changes to them are not seen. Other reads are always fresh.
    pub fn for_one_look(pid: u32) -> Result<Self> {
        Ok(Self { elf_pages: Some(Mutex::default()), ..Self::open_for_reading(pid)? })
    }

    /// `options` say how its memory is opened.
    pub fn open_with(pid: u32, options: &OpenOptions) -> Result<Self> {
        proc_files::ensure_not_thread(pid)?;
        let memory = options.open(proc_files::path(pid, "mem"));
        let memory =
            memory.map_err(|error| access_denied(pid, proc_files::living_thread(pid), &error))?;
        Ok(Self { pid, memory, elf_pages: None })
    }

    /// `/proc/PID/mem`.
    pub fn memory_file(&self) -> &File {
        &self.memory
    }

    pub fn path(&self, name: &str) -> PathBuf {
        proc_files::path(self.pid, name)
    }

    /// Whether the process still runs the program that it ran when it was opened.
    pub fn runs_same_program(&self) -> bool {
        // Reading an unmapped address is an error, but reading a program that has gone gives no bytes.
        !matches!(self.memory.read_at(&mut [0], 0), Ok(0))
    }

    /// The error says whether the process has ended, or has started another program.
    pub fn ensure_same_program(&self) -> Result<(), NoInterpreter> {
        let is_same = self.runs_same_program();
        if proc_files::is_exiting(self.pid) {
            Err(NoInterpreter::Ended(self.pid))
        } else if is_same {
            Ok(())
        } else {
            Err(NoInterpreter::Loading(self.pid))
        }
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

    pub fn memory_error(&self, error: &io::Error) -> anyhow::Error {
        let pid = self.pid;
        // Many reads of a running program fail, and `runs_same_program` costs much less than the full check.
        if !self.runs_same_program()
            && let Err(gone) = self.ensure_same_program()
        {
            return gone.into();
        }
        anyhow!(
            "cannot access the memory of process {pid}: {error}; start it with `perftramp run` instead"
        )
    }

    pub fn mappings(&self) -> Result<Vec<Mapping>> {
        let maps = proc_files::memory_maps(self.pid)
            .map_err(|error| access_denied(self.pid, self.pid, &error))?;
        Ok(maps.iter().map(Mapping::from).collect())
    }

    pub fn status(&self) -> Result<Status> {
        Ok(proc_files::status(self.pid).ok_or(NoInterpreter::Ended(self.pid))?)
    }

    /// Whether the process was started with a value for this environment variable.
    pub fn has_variable(&self, name: &str) -> bool {
        proc_files::variable(self.pid, name).is_some_and(|value| !value.is_empty())
    }
}

impl Memory for Process {
    fn read_bytes(&self, address: u64, bytes: &mut [u8]) -> Result<(), ReadError> {
        Ok(self.memory.read_exact_at(bytes, address)?)
    }

    fn read_scattered(&self, places: &[(u64, usize)], bytes: &mut [u8]) -> usize {
        const MOST_PLACES_IN_ONE_CALL: usize = 1024;

        let mut filled = 0;
        for places in places.chunks(MOST_PLACES_IN_ONE_CALL) {
            let remote = places.iter().map(|&(base, len)| RemoteIoVec { base: base as usize, len });
            let remote: Vec<_> = remote.collect();
            let wanted = places.iter().map(|&(_, length)| length).sum();
            let local = IoSliceMut::new(&mut bytes[filled..][..wanted]);
            let copied = process_vm_readv(Pid::from_raw(self.pid as i32), &mut [local], &remote);
            filled += copied.unwrap_or(0);
            if copied != Ok(wanted) {
                break;
            }
        }
        filled
    }

    fn data_ranges(&self) -> DataRanges {
        let ranges = ResidentData::of(self.pid);
        let ranges = ranges.inspect_err(|error| {
            debug!("process {}: its pages cannot be listed: {error}", self.pid)
        });
        Box::new(ranges.into_iter().flatten())
    }
}

impl loaded_elf::Memory for Process {
    fn read(&self, address: u64, bytes: &mut [u8]) -> Result<(), Unreadable> {
        let read = |address, bytes: &mut [u8]| {
            self.memory.read_exact_at(bytes, address).map_err(|_| Unreadable)
        };
        let offset = address % PAGE_SIZE;
        let is_in_one_page = offset + bytes.len() as u64 <= PAGE_SIZE;
        let pages = match &self.elf_pages {
            Some(pages) if is_in_one_page => pages,
            _ => return read(address, bytes),
        };
        let mut pages = pages.lock().expect("no holder panics");
        let page = pages.entry(address - offset).or_insert_with_key(|&start| {
            let mut page = vec![0; PAGE_SIZE as usize];
            read(start, &mut page).map(|()| page)
        });
        let page = page.as_ref().map_err(|&error| error)?;
        bytes.copy_from_slice(&page[offset as usize..][..bytes.len()]);
        Ok(())
    }
}

impl From<&MemoryMap> for Mapping {
    fn from(map: &MemoryMap) -> Self {
        // Even reading a device's memory can have side effects.
        let is_in =
            |folder| matches!(&map.pathname, MMapPath::Path(path) if path.starts_with(folder));
        let is_device = is_in("/dev") && !is_in("/dev/shm");
        let is_start =
            map.offset == 0 && map.perms.contains(MMPermissions::READ | MMPermissions::PRIVATE);
        Self {
            addresses: map.address.0..map.address.1,
            starts_file: if is_start && !is_device { proc_files::mapped_name(map) } else { None },
            is_main_stack: map.pathname == MMapPath::Stack,
        }
    }
}

/// The bytes from `address` on, as far as they can be read and at most `length`.
pub fn copy_up_to(pid: u32, address: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    let remote = RemoteIoVec { base: address as usize, len: length };
    let copied =
        process_vm_readv(Pid::from_raw(pid as i32), &mut [IoSliceMut::new(&mut bytes)], &[remote]);
    bytes.truncate(copied.unwrap_or(0));
    bytes
}

/// Explains why the kernel has refused access to `thread`, and what to do about it.
pub fn access_denied(pid: u32, thread: u32, error: &io::Error) -> anyhow::Error {
    let tracer =
        proc_files::status(thread).map(|status| status.tracerpid).filter(|&tracer| tracer != 0);
    let cause = match (tracer, sysctl::<u8>("yama/ptrace_scope")) {
        _ if proc_files::is_exiting(pid) => return NoInterpreter::Ended(pid).into(),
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

#[cfg(test)]
mod tests {
    use std::process::{Command, Stdio};

    use super::*;

    #[test]
    fn a_read_from_a_process_that_has_ended_says_so() {
        let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let process = Process::open_for_reading(child.id()).unwrap();
        child.wait().unwrap();

        let error = process.read_word(0x1000).unwrap_err();
        assert!(matches!(error.downcast_ref(), Some(NoInterpreter::Ended(_))), "{error}");
    }
}
