//! The size of the ring buffers, one for each CPU, through which the kernel hands over samples.
//!
//! They are locked memory. Each user may lock `kernel.perf_event_mlock_kb` for each CPU, which all of
//! that user's recordings share. Beyond that, each process may lock its `RLIMIT_MEMLOCK`.

use std::fs;

use common::system::{page_size, sysctl};
use nix::sys::resource::{Resource, getrlimit};

use crate::{cpus, kernel};

/// Room for one sample with the largest copy of the stack. All sizes here are for one buffer.
const SMALLEST_KILOBYTES: u64 = 128;
const PERF_DEFAULT_KILOBYTES: u64 = 512;
const USEFUL_KILOBYTES_FOR_CLOCK: u64 = 8 << 10;
/// Events other than a clock's ticks come in bursts.
const USEFUL_KILOBYTES_FOR_BURSTS: u64 = 32 << 10;
const MOST_KILOBYTES_ON_ALL_CPUS: u64 = 256 << 10;
/// Our own events also have a buffer of one page for alarms, with the page that comes before it.
pub const PAGES_FOR_ALARMS: u64 = 2;

/// The error when the kernel refuses even the smallest buffers, or those that the user asked for.
#[derive(Debug, thiserror::Error)]
#[error(
    "cannot lock enough memory for the buffers of samples; stop this user's other recordings, raise \
     `ulimit -l`, or raise the sysctl kernel.perf_event_mlock_kb"
)]
pub struct Unlockable;

/// The largest size that is useful for such an event and that this user may lock, if no other recording runs.
/// perf's default of 512 KB holds only a few copies of a stack. The recording locks `other_pages` more on each CPU.
pub fn largest_kilobytes(is_clock: bool, other_pages: u64) -> u64 {
    let useful = if is_clock { USEFUL_KILOBYTES_FOR_CLOCK } else { USEFUL_KILOBYTES_FOR_BURSTS };
    let cpus = cpus::usable(None).len() as u64;
    let useful = useful.min(MOST_KILOBYTES_ON_ALL_CPUS / cpus).max(PERF_DEFAULT_KILOBYTES);
    // A page comes before each buffer.
    let reserved = (1 + other_pages) * (page_size() >> 10);
    let lockable = lockable_kilobytes_per_cpu().saturating_sub(reserved);
    // The kernel accepts only powers of two.
    1 << useful.min(lockable).max(SMALLEST_KILOBYTES).ilog2()
}

fn lockable_kilobytes_per_cpu() -> u64 {
    if may_lock_any_amount() {
        return u64::MAX;
    }
    let for_user = sysctl("perf_event_mlock_kb").unwrap_or(0);
    let (for_process, _) = getrlimit(Resource::RLIMIT_MEMLOCK).unwrap_or((0, 0));
    for_user + (for_process >> 10) / cpus::usable(None).len() as u64
}

/// The size to try after the kernel has refused `kilobytes`.
pub fn next_smaller(kilobytes: u64) -> Option<u64> {
    Some(kilobytes / 2).filter(|&half| half >= SMALLEST_KILOBYTES)
}

pub fn flag(kilobytes: u64) -> String {
    format!("--mmap-pages={kilobytes}K")
}

/// Reads the value of that flag: a number of pages, or a size that ends in `K` or `M`.
pub fn parse_kilobytes(value: &str) -> Option<u64> {
    let with_unit = |unit, factor| Some((value.strip_suffix(unit)?, factor));
    let (digits, factor) =
        with_unit('K', 1).or(with_unit('M', 1 << 10)).unwrap_or((value, page_size() >> 10));
    let kilobytes = u64::from(digits.parse::<u32>().ok()?) * factor;
    let is_possible = (SMALLEST_KILOBYTES..=MOST_KILOBYTES_ON_ALL_CPUS).contains(&kilobytes);
    is_possible.then(|| kilobytes.next_power_of_two())
}

/// Whether perf failed with this `message` because it could not lock its buffers.
pub fn were_refused(message: &str) -> bool {
    message.contains("error mapping pages")
}

/// `CAP_IPC_LOCK` counts only outside a user namespace, and perf inherits it only from root.
fn may_lock_any_amount() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let capabilities = remote_process::status(std::process::id()).map_or(0, |status| status.capeff);
    let users = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let is_outside = users.split_whitespace().eq(["0", "0", "4294967295"]);
    let has_capability =
        remote_process::user() == 0 && capabilities & CAP_IPC_LOCK != 0 && is_outside;
    has_capability || kernel::paranoid_level().is_some_and(|level| level < 0)
}
