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
static LOG: Mutex<Log> = Mutex::new(Log { noted: Vec::new(), announced: Vec::new() });

struct Log {
    noted: Vec<Problem>,
    announced: Vec<Topic>,
}

pub fn noted() -> Vec<String> {
    LOG.try_lock().map(|log| log.noted.iter().map(Problem::to_string).collect()).unwrap_or_default()
}

/// Forgets what has been noted, when a new attempt starts or an exception has told the user.
pub fn clear() {
    if let Some(mut log) = LOG.try_lock() {
        log.noted.clear();
    }
}

pub fn announce() {
    let Some(mut log) = LOG.try_lock() else { return };
    let Log { noted, announced } = &mut *log;
    for problem in noted.iter().rev() {
        if !announced.contains(&problem.topic) {
            announced.push(problem.topic);
            write_to_stderr(format!("perftramp: {problem}\n").as_bytes());
        }
    }
}

/// Writes without letting a closed pipe or a file size limit kill the host with a signal.
fn write_to_stderr(line: &[u8]) {
    // SAFETY: the sets are initialised before use, the mask is restored, and a signal is taken only
    // if our own write has just raised it.
    unsafe {
        let set_of = |signals: &[libc::c_int]| {
            let mut set = std::mem::zeroed();
            libc::sigemptyset(&mut set);
            signals.iter().for_each(|&signal| _ = libc::sigaddset(&mut set, signal));
            set
        };
        let mut before = set_of(&[]);
        libc::pthread_sigmask(
            libc::SIG_BLOCK,
            &set_of(&[libc::SIGPIPE, libc::SIGXFSZ]),
            &mut before,
        );
        if libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) < 0 {
            let raised: &[_] = match io::Error::last_os_error().raw_os_error() {
                Some(libc::EPIPE) => &[libc::SIGPIPE],
                Some(libc::EFBIG) => &[libc::SIGXFSZ],
                _ => &[],
            };
            libc::sigtimedwait(&set_of(raised), std::ptr::null_mut(), &std::mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
    }
}
