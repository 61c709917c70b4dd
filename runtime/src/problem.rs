//! What went wrong, and telling the user once.
//!
//! Problems are noted as they arise, and [`announce`] prints them when the operation is over. One cause,
//! such as a full disk, tends to break several things, so a process prints at most one line on each
//! [`Topic`]: the last noted, which is the one that had the last word. `status()` lists them all.

use std::fmt::{self, Display};
use std::io;
use std::path::Path;

use parking_lot::Mutex;

/// The most that `status()` lists.
const MOST_KEPT: usize = 32;

/// Which exception an explicit `activate()` raises.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Setting,
    System,
    Interpreter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// Names are off, or some cannot be written.
    Failure,
    NameLimit,
    NodeLimit,
    CopyLimit,
    /// For `status()` alone: the program does nothing wrong, and its output must stay as it is.
    Unannounced,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub kind: Kind,
    topic: Topic,
    /// The cause and the remedy, on one line.
    text: String,
}

impl Problem {
    pub fn new(kind: Kind, text: impl Display) -> Self {
        Self { kind, topic: Topic::Failure, text: text.to_string() }
    }

    pub fn unsupported(cause: impl Display) -> Self {
        Self::new(
            Kind::Interpreter,
            format_args!("{cause}; use a release build of CPython 3.6-3.11"),
        )
    }

    pub fn out_of_memory() -> Self {
        Self::new(Kind::System, "out of memory; raise the process's memory limit")
    }

    /// A failure to `verb` the file at `path`. `movable` says that `PERFTRAMP_DIR` decides its place.
    pub fn file(verb: &str, path: &Path, error: &io::Error, movable: bool) -> Self {
        let remedy = match error.raw_os_error() {
            // Our own errors carry their remedy.
            None => "",
            Some(libc::ENOSPC | libc::EDQUOT) => "; free some space there",
            Some(libc::EFBIG) => "; raise the file size limit (ulimit -f)",
            Some(libc::EMFILE | libc::ENFILE) => "; raise the open file limit (ulimit -n)",
            Some(libc::ENOMEM) => "; raise the process's memory limit",
            Some(_) if movable => {
                "; set PERFTRAMP_DIR to a writable folder that is not mounted noexec"
            }
            Some(_) => "; make /tmp writable for this user",
        };
        Self::new(Kind::System, format_args!("cannot {verb} {path:?}: {error}{remedy}"))
    }

    pub fn about(self, topic: Topic) -> Self {
        Self { topic, ..self }
    }

    /// Adds what happens now.
    pub fn so(mut self, consequence: &str) -> Self {
        self.text.extend([". ", consequence]);
        self
    }

    pub fn note(self) {
        if let Some(mut log) = LOG.try_lock() {
            log.noted.retain(|earlier| *earlier != self);
            if log.noted.len() == MOST_KEPT {
                log.noted.remove(0);
            }
            log.noted.push(self);
        }
    }
}

impl Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.text)
    }
}

/// A forked child inherits this, so a pool of workers does not repeat what its parent has said.
static LOG: Mutex<Log> =
    Mutex::new(Log { noted: Vec::new(), announced: Vec::new(), may_print: true });

struct Log {
    noted: Vec<Problem>,
    announced: Vec<Topic>,
    may_print: bool,
}

pub fn set_printing(may_print: bool) {
    if let Some(mut log) = LOG.try_lock() {
        log.may_print = may_print;
    }
}

pub fn forget_all() {
    if let Some(mut log) = LOG.try_lock() {
        log.noted.clear();
    }
}

pub fn noted() -> Vec<String> {
    LOG.try_lock().map(|log| log.noted.iter().map(Problem::to_string).collect()).unwrap_or_default()
}

/// Runs `attempt`, and forgets what it has noted if it fails: its error tells the user.
pub fn unless_failed<T>(attempt: impl FnOnce() -> Result<T, Problem>) -> Result<T, Problem> {
    let before = LOG.try_lock().map(|log| log.noted.clone());
    attempt().inspect_err(|_| {
        if let (Some(mut log), Some(before)) = (LOG.try_lock(), before) {
            log.noted = before;
        }
    })
}

pub fn announce() {
    let Some(mut log) = LOG.try_lock() else { return };
    let Log { noted, announced, may_print: true } = &mut *log else { return };
    for problem in noted.iter().rev() {
        if problem.topic != Topic::Unannounced && !announced.contains(&problem.topic) {
            announced.push(problem.topic);
            crate::stderr::write(format!("perftramp: {problem}\n").as_bytes());
        }
    }
}
