//! A running `perf record`.
//!
//! perf attaches to the processes, and is given `cat` as its own command. perf starts that once it is
//! recording and stops when it ends. So an echo says that it is ready, and closing the socket stops it,
//! even if we are killed. The profiled program keeps its streams, signals and exit status to itself.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Stdio};
use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow, bail};

use super::{Log, Perf, buffers, enlarge_pipe, stream};
use crate::scratch;
use crate::text::first_lines;

/// The echo goes back the way it came, since perf may need standard output for itself.
const ECHO: [&str; 3] = ["/bin/sh", "-c", "exec cat >&0"];

pub struct Settings {
    /// All but the target and the file.
    pub flags: Vec<OsString>,
    /// Whether the recording comes through us, to have its stacks trimmed.
    pub is_trimmed: bool,
    /// The size of the ring buffers in `flags`, unless the user chose it.
    pub buffer_kilobytes: Option<u64>,
}

/// The error when the kernel refuses even the smallest buffers, or those that the user asked for.
#[derive(Debug, thiserror::Error)]
#[error(
    "perf cannot lock enough memory for its buffers; stop this user's other recordings, raise \
     `ulimit -l`, or raise the sysctl kernel.perf_event_mlock_kb"
)]
pub struct Unlockable;

pub struct Recorder {
    perf: Child,
    echo: UnixStream,
    saving: Option<JoinHandle<io::Result<()>>>,
    log: Log,
}

impl Recorder {
    /// Returns once `pids` are being recorded. If this user's other recordings have taken some of the
    /// memory that may be locked, it tries smaller buffers.
    pub fn start(perf: &Perf, settings: &Settings, pids: &[u32], data: &Path) -> Result<Self> {
        let (mut flags, mut kilobytes) = (settings.flags.clone(), settings.buffer_kilobytes);
        loop {
            match Self::start_once(perf, &flags, settings.is_trimmed, pids, data) {
                Err(error) if buffers::were_refused(&error.to_string()) => {
                    kilobytes = kilobytes.and_then(buffers::next_smaller);
                    flags.push(buffers::flag(kilobytes.ok_or(Unlockable)?).into());
                }
                result => return result,
            }
        }
    }

    fn start_once(
        perf: &Perf,
        flags: &[OsString],
        is_trimmed: bool,
        pids: &[u32],
        data: &Path,
    ) -> Result<Self> {
        let (log, (echo, their_end)) = (Log::new()?, UnixStream::pair()?);
        let pids: Vec<_> = pids.iter().map(u32::to_string).collect();
        let mut command = perf.command();
        command.arg("record").args(flags).arg("-o");
        let mut saving = None;
        if is_trimmed {
            let file = scratch::create_private(data)?;
            let (pipe, their_end) = io::pipe()?;
            enlarge_pipe(&pipe);
            command.arg("-").stdout(their_end);
            saving = Some(thread::spawn(|| stream::save(pipe, file)));
        } else {
            command.arg(data).stdout(Stdio::null());
        }
        command.args(["-p", &pids.join(","), "--"]).args(ECHO);
        let perf = command.stdin(OwnedFd::from(their_end)).stderr(log.writer()?).spawn()?;
        // It holds perf's ends of the socket and the pipe.
        drop(command);

        let mut recorder = Self { perf, echo, saving, log };
        let echo = &mut recorder.echo;
        if echo.write_all(&[0]).and_then(|()| echo.read_exact(&mut [0])).is_ok() {
            return Ok(recorder);
        }
        Err(recorder.stop().err().unwrap_or_else(|| anyhow!("perf record exited immediately")))
    }

    /// perf ends by itself when its processes have, or on an error.
    pub fn has_ended(&mut self) -> bool {
        !matches!(self.perf.try_wait(), Ok(None))
    }

    pub fn stop(mut self) -> Result<()> {
        _ = self.echo.shutdown(Shutdown::Write);
        let status = self.perf.wait()?;
        let saved = self.saving.map_or(Ok(()), |it| it.join().expect("saving does not panic"));
        // Where perf has had to end `cat`, it passes on that signal.
        let has_failed = !status.success() && status.signal() != Some(libc::SIGTERM);
        match saved {
            // Any other error is the cause of perf's failure, rather than its result.
            Err(error) if !has_failed || error.kind() != io::ErrorKind::UnexpectedEof => {
                bail!("cannot save the recording: {error}")
            }
            _ if has_failed => bail!("perf record failed: {}", first_lines(&self.log.text())),
            _ => Ok(()),
        }
    }
}
