//! Passing signals on to the profiled program, so that it gets each as often as it would alone.
//!
//! The program shares our process group, which is why the terminal, job control and pipelines treat it
//! as they would without us. So a signal to the group has already reached it, and only one that was sent
//! to this process alone must be passed on. The kernel does not tell a receiver which of the two a
//! signal was, so a [`Witness`] in the same group tells us.

use std::io;
use std::process::{Child, ExitStatus};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, Signal, kill, killpg};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, getpgid, getpgrp};

use super::witness::Witness;
use super::{UNRELAYED, bit, disposition, install, note_for_relay};

/// When a terminal closes, the leader of its session gets SIGHUP and then SIGCONT.
const RELAYED: [Signal; 7] = [
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTERM,
    Signal::SIGCONT,
    Signal::SIGUSR1,
    Signal::SIGUSR2,
];

/// How often we look for new signals, and then how long we wait for one to reach the witness too.
/// `timeout` and systemd signal us first, and the rest of the group just afterwards.
const POLL_INTERVAL: Duration = Duration::from_millis(25);
/// A signal that has reached only the witness is forgotten after this many polls.
const POLLS_UNTIL_FORGOTTEN: u32 = 40;

/// Passes signals on until it is dropped.
pub struct Relay {
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl Relay {
    /// `program` is a child of ours. It has been forked already, and so has inherited the signals that
    /// we were told to ignore. Those are passed on too, since the program may install a handler.
    pub fn start(program: u32) -> Self {
        for signal in RELAYED {
            if [libc::SIG_DFL, libc::SIG_IGN].contains(&disposition(signal)) {
                install(signal, note_for_relay, SaFlags::SA_RESTART);
            }
        }
        let (program, witness) = (Pid::from_raw(program as i32), Witness::start(&RELAYED));
        let (stop, stopped) = mpsc::channel();
        let thread = thread::spawn(move || relay_until_stopped(program, witness, &stopped));
        Self { stop, thread: Some(thread) }
    }

    /// Waits for the program's end. The relay stops before the program's id is free to be reused.
    pub fn wait_for(self, mut program: Child) -> io::Result<ExitStatus> {
        let pid = Pid::from_raw(program.id() as i32);
        let without_collecting = WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT;
        while waitid(Id::Pid(pid), without_collecting) == Err(Errno::EINTR) {}
        drop(self);
        program.wait()
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        _ = self.stop.send(());
        _ = self.thread.take().map(JoinHandle::join);
    }
}

fn relay_until_stopped(program: Pid, mut witness: Witness, stopped: &Receiver<()>) {
    let pause = || stopped.recv_timeout(POLL_INTERVAL) == Err(RecvTimeoutError::Timeout);
    let mut polls_with_only_the_witness_signalled = 0;
    while pause() {
        if UNRELAYED.load(SeqCst) == 0 {
            polls_with_only_the_witness_signalled += u32::from(witness.signals() != 0);
            if polls_with_only_the_witness_signalled < POLLS_UNTIL_FORGOTTEN {
                continue;
            }
        }
        polls_with_only_the_witness_signalled = 0;
        if !pause() {
            return;
        }
        // In this order, a signal that comes too late for `received` is seen by the new witness.
        let old_witness = std::mem::replace(&mut witness, Witness::start(&RELAYED));
        let received = UNRELAYED.swap(0, SeqCst);
        let sent_to_group = old_witness.signals();
        for signal in RELAYED {
            if received & bit(signal as i32) != 0 {
                pass_on(signal, program, sent_to_group & bit(signal as i32) != 0);
            }
        }
    }
}

fn pass_on(signal: Signal, program: Pid, was_sent_to_group: bool) {
    if !was_sent_to_group {
        _ = kill(program, signal);
    } else if getpgrp() == Pid::this() && getpgid(Some(program)) == Ok(program) {
        // The program has started a group of its own, as `timeout` does. Without us it would have led
        // our group from the start, and so its group would have been the one that was signalled.
        _ = killpg(program, signal);
    }
}
