//! Starting the user's command, and pausing it just before its exec until perf is ready to record it.

use std::io::{self, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};

/// A child that has not called exec yet. If this value is dropped, the child exits instead.
pub struct PausedChild {
    pub pid: u32,
    /// The child waits for one byte from this pipe.
    resume_writer: PipeWriter,
    /// `Command::spawn` returns only after the exec, so it runs in a thread of its own.
    spawning: JoinHandle<io::Result<Child>>,
}

impl PausedChild {
    pub fn spawn(mut command: Command) -> io::Result<Self> {
        let ((resume_reader, resume_writer), (mut pid_reader, pid_writer)) =
            (io::pipe()?, io::pipe()?);
        let inherited_writer = resume_writer.as_raw_fd();
        // SAFETY: this closure calls only close, getpid, write, read and _exit, which POSIX allows between
        // fork and exec. It closes the child's copy of a descriptor that this function keeps open until
        // after the fork, and that nothing in the child uses.
        unsafe {
            command.pre_exec(move || {
                libc::close(inherited_writer);
                (&pid_writer).write_all(&std::process::id().to_ne_bytes())?;
                if (&resume_reader).read_exact(&mut [0]).is_err() {
                    libc::_exit(1);
                }
                Ok(())
            })
        };
        let spawning = thread::spawn(move || command.spawn());
        let mut pid = [0; 4];
        match pid_reader.read_exact(&mut pid) {
            Ok(()) => Ok(Self { pid: u32::from_ne_bytes(pid), resume_writer, spawning }),
            Err(error) => Err(join(spawning).err().unwrap_or(error)),
        }
    }

    pub fn resume(mut self) -> io::Result<Child> {
        self.resume_writer.write_all(&[0])?;
        join(self.spawning)
    }
}

fn join(spawning: JoinHandle<io::Result<Child>>) -> io::Result<Child> {
    spawning.join().expect("spawning does not panic")
}
