//! A running `perf record`.
//!
//! perf attaches to the processes, and is given `cat` as its own command. perf starts that once it is
//! recording and stops when it ends. So an echo says that it is ready, and closing the pipe stops it,
//! even if we are killed. The profiled program keeps its streams, signals and exit status to itself.

use std::ffi::OsString;
use std::fs::File;
use std::io::{Read, Seek, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Stdio};

use anyhow::{Result, anyhow};

use super::Perf;
use crate::text::first_words;

pub struct Recorder {
    perf: Child,
    log: File,
}

impl Recorder {
    /// Returns once `pids` are being recorded.
    pub fn start(perf: &Perf, flags: &[OsString], pids: &[u32], data: &Path) -> Result<Self> {
        let log = super::log()?;
        let pids: Vec<_> = pids.iter().map(u32::to_string).collect();
        let mut command = perf.command();
        command.arg("record").args(flags).arg("-o").arg(data);
        command.args(["-p", &pids.join(","), "--", "cat"]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.try_clone()?);
        let mut recorder = Self { perf: command.spawn()?, log };
        if let (Some(input), Some(output)) = (&mut recorder.perf.stdin, &mut recorder.perf.stdout) {
            _ = input.write_all(b"\0");
            let mut echo = std::io::BufReader::new(output).bytes().map_while(Result::ok);
            if echo.any(|byte| byte == 0) {
                return Ok(recorder);
            }
        }
        recorder.perf.wait()?;
        Err(recorder.failure())
    }

    /// perf ends by itself when its processes have, or on an error.
    pub fn has_ended(&mut self) -> bool {
        !matches!(self.perf.try_wait(), Ok(None))
    }

    pub fn stop(mut self) -> Result<()> {
        // This closes the pipe. Where perf has had to end `cat`, it passes on that signal.
        let status = self.perf.wait()?;
        if status.success() || status.signal() == Some(libc::SIGTERM) {
            return Ok(());
        }
        Err(self.failure())
    }

    fn failure(&mut self) -> anyhow::Error {
        let mut words = Vec::new();
        _ = self.log.rewind().and_then(|()| self.log.read_to_end(&mut words));
        anyhow!("perf record failed: {}", first_words(&words))
    }
}
