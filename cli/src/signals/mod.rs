//! Ctrl-C and its kin. They are only noted, so that the work in hand can end in good order, and they
//! are passed on to the profiled program unless the terminal has sent them there itself.

use std::sync::atomic::{AtomicI32, AtomicU32, Ordering::SeqCst};

use anyhow::{Result, ensure};

const CAUGHT: [libc::c_int; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

/// The last signal, or 0.
static RECEIVED: AtomicI32 = AtomicI32::new(0);
/// How many have come.
static COUNT: AtomicU32 = AtomicU32::new(0);
/// The profiled program, or 0.
static PROGRAM: AtomicI32 = AtomicI32::new(0);

extern "C" fn note(signal: libc::c_int, info: *mut libc::siginfo_t, _: *mut libc::c_void) {
    RECEIVED.store(signal, SeqCst);
    COUNT.fetch_add(1, SeqCst);
    let program = PROGRAM.load(SeqCst);
    // SAFETY: the kernel passes a valid siginfo, and these calls are allowed in a handler.
    unsafe {
        if program != 0 && (*info).si_code != libc::SI_KERNEL {
            let errno = *libc::__errno_location();
            libc::kill(program, signal);
            *libc::__errno_location() = errno;
        }
    }
}

/// A signal that is ignored, as under `nohup`, stays so, for us and for the program.
pub fn catch() {
    for signal in CAUGHT {
        // SAFETY: all zeros is a valid sigaction, and the handler has the form that SA_SIGINFO needs.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            libc::sigaction(signal, std::ptr::null(), &mut action);
            if action.sa_sigaction != libc::SIG_IGN {
                action.sa_sigaction = note as *const () as usize;
                action.sa_flags = libc::SA_SIGINFO;
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }
}

/// `program` must be a child of ours that has not been collected.
pub fn pass_on_to(program: Option<u32>) {
    PROGRAM.store(program.map_or(0, |pid| pid as i32), SeqCst);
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
