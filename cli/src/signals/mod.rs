//! The signals that ask this command to end, such as Ctrl-C. The handler only notes them, so that the
//! work in hand can end in good order. While a profiled program runs, a [`Relay`] passes them on.

mod relay;
mod witness;

use std::sync::atomic::{AtomicI32, AtomicU32, AtomicU64, Ordering::SeqCst};

use anyhow::{Result, ensure};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

pub use self::relay::Relay;

const REQUESTS_TO_END: [Signal; 4] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT];

/// The last request to end, or 0.
static RECEIVED: AtomicI32 = AtomicI32::new(0);
/// How many requests to end have come.
static COUNT: AtomicU32 = AtomicU32::new(0);
/// The signals that the relay has not dealt with yet, each as its [`bit`].
static UNRELAYED: AtomicU64 = AtomicU64::new(0);

/// The signal's place in a set of signals, as in `/proc/PID/status`.
fn bit(signal: libc::c_int) -> u64 {
    1 << (signal - 1)
}

extern "C" fn note_request_to_end(signal: libc::c_int) {
    RECEIVED.store(signal, SeqCst);
    COUNT.fetch_add(1, SeqCst);
    note_for_relay(signal);
}

extern "C" fn note_for_relay(signal: libc::c_int) {
    UNRELAYED.fetch_or(bit(signal), SeqCst);
}

/// `handler` must be one of the two above.
fn install(signal: Signal, handler: extern "C" fn(libc::c_int), flags: SaFlags) {
    let action = SigAction::new(SigHandler::Handler(handler), flags, SigSet::empty());
    // SAFETY: both handlers in this file only change atomic variables.
    _ = unsafe { sigaction(signal, &action) };
}

/// The signal's handler, `SIG_IGN` or `SIG_DFL`. nix can read this only by changing it.
fn disposition(signal: Signal) -> libc::sighandler_t {
    // SAFETY: all zeros is a valid sigaction, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal as libc::c_int, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// A signal that is ignored, as under `nohup`, stays ignored, and the program inherits that.
pub fn catch() {
    for signal in REQUESTS_TO_END {
        if disposition(signal) != libc::SIG_IGN {
            install(signal, note_request_to_end, SaFlags::empty());
        }
    }
}

/// For work that goes on until it is interrupted. A shell script starts its background commands with
/// SIGINT ignored, and then uses `kill -INT` to stop them, as it would `perf record`.
pub fn catch_interrupt_even_if_ignored() {
    install(Signal::SIGINT, note_request_to_end, SaFlags::empty());
    _ = SigSet::from(Signal::SIGINT).thread_unblock();
}

pub fn received() -> Option<i32> {
    Some(RECEIVED.load(SeqCst)).filter(|&signal| signal != 0)
}

pub fn count() -> u32 {
    COUNT.load(SeqCst)
}

/// The signals so far have had their effect.
pub fn forget() {
    RECEIVED.store(0, SeqCst);
}

pub fn check() -> Result<()> {
    ensure!(received().is_none(), "interrupted");
    Ok(())
}
