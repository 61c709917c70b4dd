//! Enabling and disabling names in one process, which no other run of this program touches meanwhile.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, bail, ensure};

use super::deadline::{Deadline, POLL_INTERVAL};
use super::delivery::RequestSender;
use super::handle::Process;
use super::info;
use super::mailbox::Request;
use super::target::{NotReady, Target};
use super::target_files::{LibraryPath, substitute_for_tmp};
use crate::text::quoted;

const FOLDER_VARIABLE: &str = "PERFTRAMP_DIR";
/// After this time, a process whose interpreter is not running is taken not to be starting it.
const LONGEST_START_UP: Duration = Duration::from_secs(2);

/// Settings for the library. They come before the process's own environment, and the first of a name counts.
type Variables = [(String, OsString)];

pub struct Connection {
    process: Process,
    target: Target,
    deadline: Deadline,
}

/// How names stand in a process after [`Connection::enable`].
pub struct Names {
    /// If so, they were left as they were.
    pub were_on: bool,
    pub uses_dump: bool,
    pub mode: String,
    /// What the user should know, each with its remedy.
    pub problems: Vec<String>,
}

/// Says that a recording needs the names of a process, until it is dropped. It is a shared lock on one of
/// the process's files in `/proc`, so it ends even if this program is killed.
pub struct Claim {
    _lock: File,
    process: Process,
}

impl Connection {
    /// Fails with [`NotReady`] or [`super::NoPython`], among others. All later calls end within `limit`.
    pub fn open(pid: u32, limit: Duration) -> Result<Self> {
        Self::open_by(pid, Deadline::after(limit))
    }

    /// The same, but it waits a little for a process that is starting.
    pub fn open_when_ready(pid: u32, limit: Duration) -> Result<Self> {
        let (deadline, start_up) =
            (Deadline::after(limit), Deadline::after(limit.min(LONGEST_START_UP)));
        loop {
            match Self::open_by(pid, deadline) {
                Err(error) if error.is::<NotReady>() && !start_up.has_passed() => {
                    sleep(4 * POLL_INTERVAL)
                }
                result => return result,
            }
        }
    }

    fn open_by(pid: u32, deadline: Deadline) -> Result<Self> {
        let process = Process::open(pid)?;
        if !deadline.wait(|| Ok(process.try_lock()))? {
            bail!("another perftramp is attaching to process {pid}; wait until it has ended");
        }
        let target = Target::find(&process);
        // After an `exec`, the mappings are the new program's but the memory is not.
        ensure!(process.runs_same_program(), NotReady(pid));
        Ok(Self { process, target: target?, deadline })
    }

    /// With `is_temporary`, the last recording to end is to disable them again.
    pub fn enable(&self, variables: &Variables, is_temporary: bool) -> Result<Names> {
        let chosen =
            variables.iter().find(|(name, value)| name == FOLDER_VARIABLE && !value.is_empty());
        let chosen = chosen.map(|(_, folder)| Path::new(folder));
        let has_choice = chosen.is_some() || self.process.has_variable(FOLDER_VARIABLE);
        let substitute = substitute_for_tmp(&self.process).filter(|_| !has_choice);

        let own = [("REPORT_PROBLEMS", OsStr::new("1"))].into_iter();
        let own = own.chain(substitute.map(|folder| (FOLDER_VARIABLE, folder.as_os_str())));
        let mut words = b"on\0".to_vec();
        for (name, value) in own.chain(variables.iter().map(|(name, value)| (&**name, &**value))) {
            words.extend([name.as_bytes(), b"=", value.as_bytes(), b"\0"].concat());
        }
        let (has_changed, summary, mut problems) = self.ask(&words, is_temporary, chosen)?;
        if !is_temporary && let Some(mailbox) = self.sender()?.existing_mailbox()? {
            mailbox.make_permanent()?;
        }
        problems.extend(substitute.filter(|_| has_changed).map(quoted).map(|folder| {
            format!(
                "its /tmp cannot hold code, so its images go to {folder}; `{FOLDER_VARIABLE}={folder} \
                 perftramp clean` removes them once it has ended"
            )
        }));
        let (backend, mode) = summary.split_once(' ').unwrap_or_default();
        Ok(Names {
            were_on: !has_changed,
            uses_dump: backend == "perf_jit",
            mode: mode.to_owned(),
            problems,
        })
    }

    /// Returns whether names were enabled, and what has gone wrong since they were.
    pub fn disable(&self) -> Result<(bool, Vec<String>)> {
        if self.target.serve.is_none() {
            return Ok((false, Vec::new()));
        }
        let (has_changed, _, problems) = self.ask(b"off\0", false, None)?;
        Ok((has_changed, problems))
    }

    /// Whether a recording has enabled the names, here or in the process that this one was forked from.
    pub fn is_temporary(&self) -> Result<bool> {
        self.sender()?.existing_mailbox()?.map_or(Ok(false), |mailbox| mailbox.is_temporary())
    }

    pub fn claim(&self) -> Result<Claim> {
        let lock = self.file_for_claims()?;
        // Only `is_claimed` takes the lock exclusively, and it needs the connection that we have.
        info::try_lock(&lock, libc::LOCK_SH);
        Ok(Claim { _lock: lock, process: Process::open(self.process.pid)? })
    }

    /// Whether any recording has a [`Claim`] on the process.
    pub fn is_claimed(&self) -> Result<bool> {
        Ok(!info::try_lock(&self.file_for_claims()?, libc::LOCK_EX))
    }

    /// Only those who may trace the process can open this file.
    fn file_for_claims(&self) -> Result<File> {
        Ok(File::open(self.process.path("environ"))?)
    }

    fn sender(&self) -> Result<RequestSender<'_>> {
        RequestSender::new(&self.process, &self.target, self.deadline)
    }

    /// Returns whether the request changed anything, the first line of the reply, and the others.
    fn ask(
        &self,
        words: &[u8],
        is_temporary: bool,
        folder: Option<&Path>,
    ) -> Result<(bool, String, Vec<String>)> {
        let (Self { process, target, .. }, sender) = (self, self.sender()?);
        let library = match target.serve {
            Some(_) => LibraryPath::default(),
            None => LibraryPath::for_process(process, folder)?,
        };
        let (serve, functions) = (target.serve, &target.functions);
        let answer =
            sender.send(&Request { words, is_temporary, serve, library: &library.path, functions });
        if answer.is_ok() && Target::find(process).ok().is_none_or(|now| now.serve.is_some()) {
            library.keep();
        }
        let (result, text) = answer?;
        ensure!(result >= 0, "process {} runs on as it was: {text}", process.pid);
        let mut lines = text.split('\n').map(String::from);
        Ok((result > 0, lines.next().unwrap_or_default(), lines.collect()))
    }
}

impl Claim {
    /// False once the process has ended, or has started another program.
    pub fn is_current(&self) -> bool {
        self.process.runs_same_program()
    }
}
