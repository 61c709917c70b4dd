//! Enabling and disabling names in one process, while other runs of this command are locked out of it.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use common::text::quoted;
use log::debug;
use protocol::attach::{Reply, Request};
use protocol::settings::{Backend, FOLDER, Mode};
use remote_process::NoInterpreter;
use rustix::fs::{FlockOperation, flock};

use crate::deadline::{Deadline, POLL_INTERVAL, SignalCount};
use crate::delivery::RequestSender;
use crate::mailbox::{Mailbox, Message};
use crate::target::Target;
use crate::target_files::{LibraryPath, substitute_for_tmp};
use crate::writable_process::WritableProcess;

/// The longest wait for a process to start its interpreter.
const START_UP_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Connection {
    process: WritableProcess,
    target: Target,
    deadline: Deadline,
}

/// The state of a process's names after [`Connection::enable`].
pub struct Names {
    /// Whether names were enabled already. If so, they have kept their back end and their mode.
    pub were_enabled: bool,
    pub backend: Backend,
    pub mode: Mode,
    /// What the user should be warned of, each with its remedy.
    pub problems: Vec<String>,
}

/// While this exists, other recordings leave the process's names enabled when they end. It is a shared
/// lock on one of the process's files in `/proc`, so it ends even if this command is killed.
pub struct Claim {
    _lock: File,
    process: WritableProcess,
    /// The mailbox's count when the claim was made.
    times_disabled: Option<u64>,
}

impl Connection {
    /// This and all later calls end within `timeout`, or at the next signal. Each can fail with
    /// [`NoInterpreter`].
    pub fn open(pid: u32, timeout: Duration, signal_count: SignalCount) -> Result<Self> {
        Self::open_with_deadline(pid, Deadline::after(timeout, signal_count))
    }

    /// The same, but this waits a little for a process that is starting.
    pub fn open_when_ready(pid: u32, timeout: Duration, signal_count: SignalCount) -> Result<Self> {
        let deadline = Deadline::after(timeout, signal_count);
        let start_up = Deadline::after(timeout.min(START_UP_TIMEOUT), signal_count);
        let may_be_starting = |error: &anyhow::Error| {
            matches!(
                error.downcast_ref(),
                Some(NoInterpreter::Loading(_) | NoInterpreter::NotInitialized(_))
            )
        };
        loop {
            match Self::open_with_deadline(pid, deadline) {
                Err(error) if may_be_starting(&error) && !start_up.has_passed() => {
                    sleep(4 * POLL_INTERVAL)
                }
                result => return result,
            }
        }
    }

    fn open_with_deadline(pid: u32, deadline: Deadline) -> Result<Self> {
        let process = WritableProcess::open(pid)?;
        ensure!(
            deadline.wait(|| Ok(process.try_lock()))?,
            "another perftramp is attaching to process {pid}; wait until it has ended"
        );
        let target = Target::find(&process);
        // After an `exec`, the mappings are those of the new program, but the open memory is not.
        process.ensure_same_program()?;
        Ok(Self { process, target: target?, deadline })
    }

    /// `variables` override the process's environment. If a name occurs twice, its first value is used.
    /// With `is_temporary`, the last recording to end will disable the names again.
    pub fn enable(&self, variables: &[(String, OsString)], is_temporary: bool) -> Result<Names> {
        let chosen = variables.iter().find(|(name, value)| name == FOLDER && !value.is_empty());
        let chosen = chosen.map(|(_, folder)| Path::new(folder));
        let has_choice = chosen.is_some() || self.process.has_variable(FOLDER);
        let substitute = if has_choice { None } else { substitute_for_tmp(&self.process) };

        let assign = |name: &str, value: &OsStr| [name.as_bytes(), b"=", value.as_bytes()].concat();
        let own = substitute.map(|folder| assign(FOLDER, folder.as_os_str())).into_iter();
        let all: Vec<_> =
            own.chain(variables.iter().map(|(name, value)| assign(name, value))).collect();
        let request = Request::Enable { variables: all.iter().map(Vec::as_slice).collect() };
        let (has_changed, Reply { in_force, mut problems }) =
            self.send(&request, is_temporary, chosen)?;
        if !is_temporary && let Some(mailbox) = Mailbox::find(&self.process)? {
            mailbox.make_permanent()?;
        }
        if has_changed && let Some(folder) = substitute.map(quoted) {
            problems.push(format!(
                "its /tmp cannot hold executable files, so its images go to {folder}; \
                 `{FOLDER}={folder} perftramp clean` removes them once it has ended"
            ));
        }
        let (backend, mode) =
            in_force.context("the library has not said which mode is in force")?;
        Ok(Names { were_enabled: !has_changed, backend, mode, problems })
    }

    /// Returns whether names were enabled, and the problems that the library has had since then.
    pub fn disable(&self) -> Result<(bool, Vec<String>)> {
        self.disable_by(&Request::Disable)
    }

    /// The same, but names stay enabled if the program has enabled them itself meanwhile.
    pub fn end_recording(&self) -> Result<(bool, Vec<String>)> {
        self.disable_by(&Request::EndRecording)
    }

    fn disable_by(&self, request: &Request) -> Result<(bool, Vec<String>)> {
        if self.target.library_entry_point.is_none() {
            return Ok((false, Vec::new()));
        }
        let (has_changed, reply) = self.send(request, false, None)?;
        if has_changed && let Ok(Some(mailbox)) = Mailbox::find(&self.process) {
            // This fails only if the process has just ended.
            _ = mailbox.count_disabling();
        }
        Ok((has_changed, reply.problems))
    }

    /// Whether a recording has enabled the names, here or in the process that this one was forked from.
    pub fn is_temporary(&self) -> Result<bool> {
        self.explain_failure(|| {
            Mailbox::find(&self.process)?.map_or(Ok(false), |mailbox| mailbox.is_temporary())
        })
    }

    pub fn claim(&self) -> Result<Claim> {
        let lock = self.file_for_claims()?;
        // This cannot fail: only `is_claimed` takes the lock exclusively, and it needs the connection.
        _ = flock(&lock, FlockOperation::NonBlockingLockShared);
        let times_disabled = Mailbox::times_disabled(&self.process);
        Ok(Claim { _lock: lock, process: WritableProcess::open(self.process.pid)?, times_disabled })
    }

    /// Whether any recording has a [`Claim`] on the process.
    pub fn is_claimed(&self) -> Result<bool> {
        Ok(flock(self.file_for_claims()?, FlockOperation::NonBlockingLockExclusive).is_err())
    }

    /// Only those who may trace the process can open this file.
    fn file_for_claims(&self) -> Result<File> {
        self.explain_failure(|| Ok(File::open(self.process.path("environ"))?))
    }

    /// Returns whether the request has changed anything, and the reply.
    fn send(
        &self,
        request: &Request,
        is_temporary: bool,
        folder: Option<&Path>,
    ) -> Result<(bool, Reply)> {
        let Self { process, target, deadline } = self;
        self.explain_failure(|| {
            let sender = RequestSender::new(process, target, *deadline)?;
            let library = match target.library_entry_point {
                Some(_) => LibraryPath::default(),
                None => LibraryPath::for_process(process, folder)?,
            };
            let reply = sender.send(&Message { request, is_temporary, library: &library.path });
            match &reply {
                Ok((_, text)) => {
                    debug!("process {}: the library has answered {text:?}", process.pid)
                }
                Err(error) => debug!("process {}: the request has failed: {error:#}", process.pid),
            }
            if Target::find(process).map_or(reply.is_ok(), |now| now.library_entry_point.is_some())
            {
                library.keep();
            }
            reply.map(|(has_changed, text)| (has_changed, Reply::decode(&text)))
        })
    }

    /// Any step can fail, in many ways, because the program is ending. That is then the cause to report.
    fn explain_failure<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        work().or_else(|error| {
            let now = Target::find(&self.process).err();
            self.process.ensure_same_program()?;
            let is_shut_down = |error: &anyhow::Error| {
                matches!(error.downcast_ref(), Some(NoInterpreter::NotInitialized(_)))
            };
            Err(now.filter(is_shut_down).unwrap_or(error))
        })
    }
}

impl Claim {
    /// Whether `perftramp detach` has disabled the names since the claim was made.
    pub fn was_detached(&self) -> bool {
        Mailbox::times_disabled(&self.process) > self.times_disabled
    }

    /// False once the process has ended, or has started another program.
    pub fn is_current(&self) -> bool {
        self.process.runs_same_program()
    }
}
