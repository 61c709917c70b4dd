//! Opening the interpreter of a process that may not have started one yet.

use std::time::{Duration, Instant};

use log::debug;
use remote_process::NoInterpreter;

use crate::Interpreter;

/// A process without an interpreter may be about to start one. The wait before the next attempt doubles.
const FIRST_RETRY: Duration = Duration::from_millis(2);
const LAST_RETRY: Duration = Duration::from_millis(250);
/// How often we check whether the process has loaded more code, which costs much less than an attempt. If it has, the
/// wait is short again.
const CODE_CHECK_INTERVAL: Duration = Duration::from_millis(25);

/// A process's interpreter, from when it can be read.
pub struct LazyInterpreter {
    pid: u32,
    opened: Option<Interpreter>,
    next_attempt: Instant,
    retry_after: Duration,
    next_code_check: Instant,
    code_size: Option<u64>,
    /// Why the process's memory cannot be read, if it is not simply that it has no interpreter.
    pub problem: Option<String>,
    logged_failure: String,
}

impl LazyInterpreter {
    pub fn new(pid: u32) -> Self {
        Self {
            pid,
            opened: None,
            next_attempt: Instant::now(),
            retry_after: FIRST_RETRY,
            next_code_check: Instant::now() + CODE_CHECK_INTERVAL,
            code_size: None,
            problem: None,
            logged_failure: String::new(),
        }
    }

    pub fn get(&mut self) -> Option<&mut Interpreter> {
        if self.opened.is_none() && (self.has_new_code() || Instant::now() >= self.next_attempt) {
            self.problem = None;
            match Interpreter::open(self.pid) {
                Ok(interpreter) => self.opened = Some(interpreter),
                Err(error) => self.note_failure(&error),
            }
            self.next_attempt = Instant::now() + self.retry_after;
            self.retry_after = (2 * self.retry_after).min(LAST_RETRY);
        }
        self.opened.as_mut()
    }

    fn has_new_code(&mut self) -> bool {
        if Instant::now() < self.next_code_check {
            return false;
        }
        self.next_code_check = Instant::now() + CODE_CHECK_INTERVAL;

        let size = remote_process::code_size(self.pid);
        let has_changed = std::mem::replace(&mut self.code_size, size) != size;
        if has_changed {
            self.retry_after = FIRST_RETRY;
        }
        has_changed
    }

    fn note_failure(&mut self, error: &anyhow::Error) {
        let text = format!("{error:#}");
        if !error.is::<NoInterpreter>() {
            self.problem = Some(text.clone());
        }
        if text != self.logged_failure {
            debug!("process {}: its interpreter cannot be read for now: {text}", self.pid);
            self.logged_failure = text;
        }
    }

    /// Starts afresh if the process has started another program.
    pub fn follow_exec(&mut self) {
        if let Some(Interpreter { threads, .. }) = &self.opened
            && threads.heap.word(threads.located.code_type, 0).is_none()
        {
            *self = Self::new(self.pid);
        }
    }
}
