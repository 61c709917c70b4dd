//! An idle process in our process group, which shows the signals that were sent to the whole group.
//!
//! It has them blocked, so they stay pending, where `/proc` shows them. It is `cat` and not a fork of
//! this program, because `pkill perftramp` must not reach it: that would look like a signal to the group.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{SigSet, Signal};

use crate::process;

/// If `cat` cannot be started, the witness sees nothing, and so every signal is passed on.
pub struct Witness(Option<Child>);

impl Witness {
    pub fn start(signals: &[Signal]) -> Self {
        let blocked: SigSet = signals.iter().copied().collect();
        Self(["/bin/cat", "cat"].into_iter().find_map(|program| {
            let mut command = Command::new(program);
            // It ends when the pipe closes, even if we are killed.
            command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
            // SAFETY: pthread_sigmask, which is all that this calls, is allowed between fork and exec.
            unsafe { command.pre_exec(move || Ok(blocked.thread_block()?)) };
            command.spawn().ok()
        }))
    }

    /// The signals that it has been sent since it started, each as its [`bit`](super::bit).
    pub fn signals(&self) -> u64 {
        let pending = self.0.as_ref().and_then(|cat| process::status(cat.id(), "ShdPnd"));
        pending.and_then(|digits| u64::from_str_radix(&digits, 16).ok()).unwrap_or(0)
    }
}

impl Drop for Witness {
    fn drop(&mut self) {
        if let Some(cat) = &mut self.0 {
            _ = cat.kill().and_then(|()| cat.wait());
        }
    }
}
