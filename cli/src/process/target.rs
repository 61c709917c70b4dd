//! What we need of a process that runs CPython, all read from its memory: the functions to call, a
//! place for the stub, and where its threads can safely be interrupted. The library checks the
//! interpreter properly later; the checks here only spare a process that would fail those.

use std::fmt;
use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use cpython_layout::layout::PendingCallLock;
use cpython_layout::{INTERPRETER_SYMBOL, Layout, Unsupported, Usage};

use super::arch::{self, PAGE};
use super::handle::{Process, SystemCall};
use super::mailbox::{Functions, SERVE};
use super::objects::{LoadedObject, loaded_objects};

/// Ends the walk through a list of interpreters that changed under us.
const MOST_INTERPRETERS: usize = 1 << 10;

/// The process holds no interpreter.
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

/// The process is starting up or shutting down, or is loading a library. A later try may succeed.
#[derive(Debug)]
pub struct NotReady(pub u32);

impl fmt::Display for NotReady {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "process {} has not finished starting its interpreter, or has shut it down; try again \
             while it runs Python code",
            self.0
        )
    }
}

/// Addresses in the process.
pub struct Target {
    pub mmap: u64,
    pub errno_location: u64,
    pub functions: Functions,
    /// The entry point of a copy of the library that the process holds already.
    pub serve: Option<u64>,
    /// `_PyRuntime`, or zero on 3.6.
    runtime: u64,
    pending_call_lock: PendingCallLock,
    /// The unused ends of the last code pages of objects that stay loaded.
    spare_code: Vec<Range<u64>>,
    /// Where the GIL's own condition variables may be.
    gil_places: Vec<Range<u64>>,
    loader_code: Vec<Range<u64>>,
    /// The code of all objects but the loader, the C library and any other allocator.
    lock_free_code: Vec<Range<u64>>,
}

impl Target {
    pub fn find(process: &Process) -> Result<Self> {
        let pid = process.pid;
        ensure!(!process.shares_memory_with_parent(), NotReady(pid));
        let objects = loaded_objects(process)?.context(NotReady(pid))?;
        let (python, layout) = find_interpreter(process, &objects)?;
        // A program that refers to `_PyRuntime` has the copy of it that is in use.
        let copy = objects.iter().filter(|it| it.address_of(INTERPRETER_SYMBOL).is_none());
        let runtime = copy.chain([python]).find_map(|object| object.elf.export("_PyRuntime"));
        let is_running = match runtime.as_ref().zip(layout.is_initialized) {
            Some((runtime, offset)) => process.read_word(runtime.start + offset)? as u32 != 0,
            None => Usage::of(&python.elf) == Some(Usage::Running),
        };
        ensure!(is_running, NotReady(pid));

        let from_python = |name| {
            python.address_of(name).with_context(|| {
                format!(
                    "the interpreter of process {pid} does not export {name}; use a stock build"
                )
            })
        };
        let c_library = || objects.iter().filter(|object| object.is_c_library());
        let from_libc = |name| {
            c_library().find_map(|object| object.address_of(name)).with_context(|| {
                format!(
                    "process {pid} has no {name} from glibc; use a build that is linked to glibc"
                )
            })
        };
        let loader = || objects.iter().filter(|object| object.is_loader());
        let math = objects.iter().filter(|object| object.is_named(&["libm.so", "libm-"]));
        let lasting = c_library().chain(loader()).chain(math).chain([python]);
        let may_hold_lock = |object: &LoadedObject| {
            object.is_c_library() || object.is_loader() || object.address_of("malloc").is_some()
        };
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
                gil_holder_state: from_python("_PyThreadState_UncheckedGet")?,
                has_gil: from_python("PyEval_ThreadsInitialized")?,
                create_thread: from_libc("pthread_create")?,
                this_thread: from_libc("pthread_self")?,
                detach_thread: from_libc("pthread_detach")?,
                take_gil: from_python("PyGILState_Ensure")?,
                release_gil: from_python("PyGILState_Release")?,
            },
            serve: objects.iter().find_map(|object| object.address_of(SERVE)),
            runtime: runtime.as_ref().map_or(0, |runtime| runtime.start),
            pending_call_lock: layout.pending_call_lock,
            spare_code: (lasting.flat_map(LoadedObject::code))
                .map(|code| code.end..code.end.next_multiple_of(PAGE))
                .collect(),
            gil_places: match runtime {
                Some(runtime) => vec![runtime],
                None => python.elf.segments().map(|segment| segment.addresses).collect(),
            },
            loader_code: loader().flat_map(LoadedObject::code).collect(),
            lock_free_code: (objects.iter().filter(|object| !may_hold_lock(object)))
                .flat_map(LoadedObject::code)
                .collect(),
        })
    }

    /// An address for `length` bytes of code where the process has none of its own.
    ///
    /// The first release of this program writes its stub at the start of such room, whatever is there. So
    /// ours goes at the end of the largest.
    pub fn place_for_stub(&self, length: usize) -> Option<u64> {
        let largest = self.spare_code.iter().max_by_key(|room| room.end - room.start)?;
        Some(largest.end - length.next_multiple_of(16) as u64).filter(|&it| it >= largest.start)
    }

    /// Whether a thread that is blocked in `call` is waiting for the outside world or another thread. It
    /// then holds no lock of the allocator or the loader, and is not in the middle of taking the GIL.
    pub fn is_safe_sleep(&self, call: SystemCall) -> bool {
        let [address, operation, value, ..] = call.arguments;
        let is_for_gil = self.gil_places.iter().any(|place| place.contains(&address));
        // glibc waits for its own locks, and for mutexes, in this way and no other.
        let is_for_lock =
            operation as i32 & libc::FUTEX_CMD_MASK == libc::FUTEX_WAIT && value as u32 >= 2;
        match call.number {
            libc::SYS_futex => !is_for_gil && !is_for_lock,
            // A sleep with a time limit that has been interrupted before. Its arguments are still there.
            libc::SYS_restart_syscall => !is_for_gil,
            _ => arch::can_be_interrupted(call),
        }
    }

    pub fn is_in_loader(&self, instruction: u64) -> bool {
        self.loader_code.iter().any(|code| code.contains(&instruction))
    }

    /// Whether a thread that is running at `instruction` can call `pthread_create`.
    pub fn is_outside_c_library(&self, instruction: u64) -> bool {
        self.lock_free_code.iter().any(|code| code.contains(&instruction))
    }

    /// Whether a stopped thread can call `Py_AddPendingCall`. That takes a lock, and would wait for ever
    /// if the thread itself holds it. The lock is a semaphore, whose first word is zero while it is held.
    pub fn can_add_pending_call(&self, process: &Process) -> bool {
        let word = |address| process.read_word(address).ok();
        let is_free = |pointer| word(pointer).and_then(word).is_some_and(|value| value as u32 == 1);
        match self.pending_call_lock {
            PendingCallLock::NeverAwaited => true,
            PendingCallLock::InRuntime { lock, is_finishing } => {
                is_free(self.runtime + lock)
                    && word(self.runtime + is_finishing).is_some_and(|flag| flag as u32 == 0)
            }
            PendingCallLock::InEachInterpreter { first_interpreter, lock } => {
                let follow = |&pointer: &u64| word(pointer).filter(|&it| it != 0);
                let interpreters =
                    std::iter::successors(follow(&(self.runtime + first_interpreter)), follow);
                interpreters.take(MOST_INTERPRETERS).all(|interpreter| is_free(interpreter + lock))
            }
        }
    }
}

/// Of several interpreters, this is the one that is most in use.
fn find_interpreter<'a, 'b>(
    process: &Process,
    objects: &'a [LoadedObject<'b>],
) -> Result<(&'a LoadedObject<'b>, &'static Layout)> {
    let pid = process.pid;
    let interpreters = objects.iter().filter_map(|object| Some((Usage::of(&object.elf)?, object)));
    let Some((_, python)) = interpreters.max_by_key(|&(usage, _)| usage) else {
        bail!(NoPython { pid, name: process.status("Name").unwrap_or_default() });
    };
    match Layout::of(&python.elf) {
        Ok(layout) => Ok((python, layout)),
        Err(Unsupported::TooOld) => {
            bail!("process {pid} runs a Python older than 3.6; use CPython 3.6-3.11")
        }
        Err(Unsupported::TooNew) => bail!(
            "process {pid} runs Python 3.12 or later, and attaching needs 3.6-3.11; start it with \
             PYTHONPERFSUPPORT=1, or have it call sys.activate_stack_trampoline(\"perf\")"
        ),
    }
}
