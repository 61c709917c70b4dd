//! Starting the user's command with names on, and holding it just before its exec until perf is ready.

use std::ffi::OsString;
use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};

use protocol::settings::Mode;

use super::Options;
use super::plan::Plan;
use crate::library::{JIT_SWITCH, MAP_SWITCH};

/// The environment variables that switch names on in the command and in all that it starts.
pub fn switches(plan: Plan, options: &Options) -> Vec<(&'static str, &'static str)> {
    let mut switches = vec![(if plan == Plan::JitDump { JIT_SWITCH } else { MAP_SWITCH }, "1")];
    if plan != Plan::JitDump && std::env::var_os(JIT_SWITCH).is_some() {
        switches.push((JIT_SWITCH, "0"));
    }
    if plan == Plan::Deep {
        switches.push(("PERFTRAMP_MODE", "deep"));
        switches.extend(options.lines.then_some(("PERFTRAMP_LINES", "1")));
    } else if plan == Plan::Flat {
        switches.push(("PERFTRAMP_MODE", "flat"));
    } else if options.mode == Some(Mode::Mixed) {
        switches.push(("PERFTRAMP_MODE", "mixed"));
    }
    switches
}

/// A process that has not called exec yet. If this is dropped, it never does.
pub struct Held {
    pub pid: u32,
    gate: PipeWriter,
    /// `Command::spawn` returns only after the exec, so it has a thread to itself.
    spawning: JoinHandle<io::Result<Child>>,
}

impl Held {
    pub fn new(
        words: &[OsString],
        switches: &[(&str, &str)],
        preloading: Vec<(&str, OsString)>,
    ) -> io::Result<Self> {
        let ((gate_end, gate), (mut hello, hello_end)) = (io::pipe()?, io::pipe()?);
        let mut command = Command::new(&words[0]);
        command.args(&words[1..]).envs(switches.iter().copied()).envs(preloading);
        let inherited_gate = gate.as_raw_fd();
        // SAFETY: between fork and exec this only calls close, getpid, write, read and _exit.
        unsafe {
            command.pre_exec(move || {
                libc::close(inherited_gate);
                (&hello_end).write_all(&std::process::id().to_ne_bytes())?;
                if (&gate_end).read_exact(&mut [0]).is_err() {
                    libc::_exit(1);
                }
                Ok(())
            })
        };
        let spawning = thread::spawn(move || command.spawn());
        let mut pid = [0; 4];
        match hello.read_exact(&mut pid) {
            Ok(()) => Ok(Self { pid: u32::from_ne_bytes(pid), gate, spawning }),
            Err(error) => Err(join(spawning).err().unwrap_or(error)),
        }
    }

    pub fn release(mut self) -> io::Result<Child> {
        self.gate.write_all(&[0])?;
        join(self.spawning)
    }
}

fn join(spawning: JoinHandle<io::Result<Child>>) -> io::Result<Child> {
    spawning.join().expect("spawning does not panic")
}
