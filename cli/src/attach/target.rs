//! What we need of a process that holds CPython, all read from its memory: the functions to call, a
//! place for the stub, and which of its sleeps are safe points. The library checks the interpreter
//! properly later; the checks here only spare a process that would fail those.

use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, bail};
use loaded_elf::Object;

use super::process::{Process, SystemCall};
use super::x86_64::PAGE;

/// The system calls in which a thread waits for the outside world.
const WAITS: &[i64] = &[
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_clock_nanosleep,
    libc::SYS_connect,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_epoll_wait,
    libc::SYS_fcntl,
    libc::SYS_flock,
    libc::SYS_mq_timedreceive,
    libc::SYS_msgrcv,
    libc::SYS_nanosleep,
    libc::SYS_openat,
    libc::SYS_pause,
    libc::SYS_poll,
    libc::SYS_ppoll,
    libc::SYS_pselect6,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_recvfrom,
    libc::SYS_recvmmsg,
    libc::SYS_recvmsg,
    libc::SYS_rt_sigsuspend,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_select,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_sendmsg,
    libc::SYS_sendto,
    libc::SYS_wait4,
    libc::SYS_waitid,
    libc::SYS_write,
];

#[derive(Debug)]
pub struct NoPython {
    pid: u32,
    name: String,
}

impl fmt::Display for NoPython {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "process {} ({}) holds no CPython that exports its API; if it is a launcher, give the \
             number of the Python process that it has started",
            self.pid, self.name
        )
    }
}

/// The addresses of the functions that the stub finds in the mailbox.
#[repr(C)]
pub struct Functions {
    pub dlopen: u64,
    pub dlsym: u64,
    pub dlerror: u64,
    pub add_pending_call: u64,
    pub is_initialized: u64,
    pub this_thread_state: u64,
    /// 3.6 makes the GIL only with its second Python thread, and no other thread may enter before.
    pub has_gil: u64,
    pub create_thread: u64,
    pub detach_thread: u64,
    pub take_gil: u64,
    pub release_gil: u64,
}

impl Functions {
    pub fn as_bytes(&self) -> &[u8] {
        // SAFETY: it is made of whole words, with no padding.
        unsafe { std::slice::from_raw_parts(std::ptr::from_ref(self).cast(), size_of::<Self>()) }
    }
}

/// Addresses in the process.
pub struct Target {
    pub mmap: u64,
    pub errno_location: u64,
    pub functions: Functions,
    /// The entry point of a copy of the library that the process holds already.
    pub serve: Option<u64>,
    pub python_code: Vec<Range<u64>>,
    /// The unused ends of the last code pages of objects that stay loaded.
    spare_code: Vec<Range<u64>>,
    /// Where the GIL's own condition variables may be.
    gil_places: Vec<Range<u64>>,
}

impl Target {
    pub fn find(process: &Process) -> Result<Self> {
        let (pid, mappings) = (process.pid, process.mappings()?);
        let objects: Vec<_> = mappings
            .iter()
            .filter_map(|it| Some((it.starts_file.as_ref()?, it.addresses.start)))
            .filter_map(|(name, start)| Some((name, Object::at(process, start)?)))
            .collect();
        let all = || objects.iter().map(|(_, object)| object);
        let named = |starts: &'static [&str]| {
            let found =
                objects.iter().filter(|(name, _)| starts.iter().any(|it| name.starts_with(it)));
            found.map(|(_, object)| object)
        };

        let Some(python) = all().find(|object| object.export("Py_GetVersion").is_some()) else {
            bail!(NoPython { pid, name: process.status("Name").unwrap_or_default() });
        };
        if python.export("PyUnstable_WritePerfMapEntry").is_some() {
            bail!(
                "process {pid} runs Python 3.12 or later, and attaching needs 3.6-3.11; start it with \
                 PYTHONPERFSUPPORT=1, or have it call sys.activate_stack_trampoline(\"perf\")"
            );
        } else if python.export("_PyEval_EvalFrameDefault").is_none() {
            bail!("process {pid} runs a Python older than 3.6; use CPython 3.6-3.11");
        }
        let from_python = |name| {
            python.export(name).map(|symbol| symbol.start).with_context(|| {
                format!(
                    "the interpreter of process {pid} does not export {name}; use a stock build"
                )
            })
        };
        let from_libc = |name| {
            let symbol =
                named(&["libc.so", "libc-", "libdl", "libpthread"]).find_map(|it| it.export(name));
            symbol.map(|symbol| symbol.start).with_context(|| {
                format!(
                    "process {pid} has no {name} from glibc; use a build that is linked to glibc"
                )
            })
        };

        let lasting = named(&["libc.so", "libc-", "ld-", "libm.so", "libm-"]).chain([python]);
        let code = lasting.flat_map(Object::segments).filter(|segment| segment.executable);
        // From 3.7 on the GIL is in `_PyRuntime`, of which the program may have the copy in use.
        let mut gil_places: Vec<_> = all().filter_map(|it| it.export("_PyRuntime")).collect();
        if gil_places.is_empty() {
            gil_places.extend(python.segments().map(|segment| segment.addresses));
        }
        Ok(Self {
            mmap: from_libc("mmap")?,
            errno_location: from_libc("__errno_location")?,
            functions: Functions {
                dlopen: from_libc("dlopen")?,
                dlsym: from_libc("dlsym")?,
                dlerror: from_libc("dlerror")?,
                add_pending_call: from_python("Py_AddPendingCall")?,
                is_initialized: from_python("Py_IsInitialized")?,
                this_thread_state: from_python("PyGILState_GetThisThreadState")?,
                has_gil: from_python("PyEval_ThreadsInitialized")?,
                create_thread: from_libc("pthread_create")?,
                detach_thread: from_libc("pthread_detach")?,
                take_gil: from_python("PyGILState_Ensure")?,
                release_gil: from_python("PyGILState_Release")?,
            },
            serve: all().find_map(|it| Some(it.export(super::mailbox::SERVE)?.start)),
            python_code: python
                .segments()
                .filter(|it| it.executable)
                .map(|it| it.addresses)
                .collect(),
            spare_code: code
                .map(|it| {
                    it.addresses.end.next_multiple_of(16)..it.addresses.end.next_multiple_of(PAGE)
                })
                .collect(),
            gil_places,
        })
    }

    /// Puts `code` where no code of the process is, and returns its address. It stays there.
    pub fn install(&self, process: &Process, code: &[u8]) -> Result<u64> {
        let roomy = self.spare_code.iter().find(|it| it.start + code.len() as u64 <= it.end);
        let place = roomy.with_context(|| {
            format!(
                "process {} has no spare room for code; start it with `perftramp run`",
                process.pid
            )
        })?;
        process.write(place.start, code).map(|()| place.start)
    }

    /// Whether a thread that sleeps in `call` is waiting for the outside world or another Python thread.
    /// It then holds no lock of the allocator or the loader, and is not in the middle of taking the GIL.
    pub fn is_safe_sleep(&self, call: SystemCall) -> bool {
        let [address, operation, value] = call.arguments;
        let is_for_gil = self.gil_places.iter().any(|place| place.contains(&address));
        // glibc waits for its own locks, and for mutexes, in this way and no other.
        let is_for_lock =
            operation as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT && value as u32 >= 2;
        match call.number {
            libc::SYS_futex => !is_for_gil && !is_for_lock,
            // A sleep with a time limit that has been interrupted before. Its arguments are still there.
            libc::SYS_restart_syscall => !is_for_gil,
            number => WAITS.contains(&number),
        }
    }
}
