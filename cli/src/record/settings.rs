//! The settings of `perf record` that suit a plan, this machine and this user.

use std::ffi::OsString;
use std::fs;

use super::plan::Plan;
use super::{Arguments, running};
use crate::kernel::Access;
use crate::perf::events::{is_clock, is_page_fault};
use crate::perf::recorder::Settings;
use crate::perf::{LARGEST_COPY, Perf, stream};
use crate::processes;
use crate::text::tell;

const FAULTS_A_SAMPLE: u32 = 10;
const USUAL_RATE: u32 = 999;
/// For plans in which perf copies whole stacks. Untrimmed, each plan stores 8-13 MB a CPU second.
const LOW_RATE: u32 = 199;
const USUAL_COPY: u64 = 8 << 10;
/// Enough for numpy. At the usual rate it fills the buffer as fast as perf's own defaults do.
const TRIMMED_COPY: u64 = 32 << 10;

/// The user's flags come last, and win.
pub fn choose(plan: Plan, perf: &Perf, access: Access, arguments: &Arguments) -> Settings {
    let is_trimmed = plan == Plan::Deep && can_trim(arguments);
    let dwarf = |bytes: u64| Some(format!("dwarf,{bytes}"));
    let (mut call_graph, usual_rate) = match plan {
        Plan::Deep if is_trimmed => (dwarf(trimmed_copy(arguments.rate)), USUAL_RATE),
        Plan::Deep | Plan::InnermostOnly => (dwarf(USUAL_COPY), USUAL_RATE),
        Plan::Mixed | Plan::JitDump => (dwarf(LARGEST_COPY), LOW_RATE),
        Plan::FramePointers => (Some("fp".into()), USUAL_RATE),
        Plan::Flat => (None, USUAL_RATE),
    };
    if perf.unwinder.is_none() && call_graph.as_ref().is_some_and(|it| it != "fp") {
        tell(
            "warning: this perf has no unwinder, so stacks need frame pointers; install one built \
             with libunwind or libdw",
        );
        call_graph = Some("fp".into());
    }
    let mut flags = vec!["-e".to_owned(), arguments.event.clone()];
    flags.extend(how_often(arguments, usual_rate).into_iter().flatten());
    flags.extend(call_graph.into_iter().flat_map(|it| ["--call-graph".into(), it]));
    flags.extend(perf.flag_for(access).map(String::from));
    // The clock of a jitdump, which any child may write.
    flags.extend(["-k", "1"].map(String::from));
    flags.extend(buffer_kilobytes(&arguments.event).map(|size| format!("--mmap-pages={size}K")));
    // Build ids take a pass over the data, and fill ~/.debug. BPF events add a second's wait.
    flags.push("--no-buildid".to_owned());
    flags.extend(perf.if_known("--no-bpf-event").map(String::from));
    if arguments.pid.is_none() {
        // A command that we start is a copy of this program until it calls exec.
        flags.extend(perf.if_known("--synth=no").map(String::from));
    }
    let flags = flags.into_iter().map(OsString::from).chain(arguments.perf_arg.iter().cloned());
    Settings { flags: flags.collect(), is_trimmed }
}

/// Less at a higher rate, at which the buffer would overflow.
fn trimmed_copy(rate: Option<u32>) -> u64 {
    let thousands = rate.unwrap_or(USUAL_RATE).div_ceil(1000);
    (TRIMMED_COPY / u64::from(thousands)).next_multiple_of(8).max(USUAL_COPY)
}

/// Only for one clock: other events come in bursts, in which large copies would overflow the buffer.
/// Many of perf's flags cannot go with a pipe, and a user who sets the size of the copy gets all of it.
fn can_trim(arguments: &Arguments) -> bool {
    let is_buffer_size = |word: &OsString| word.as_encoded_bytes().starts_with(b"--mmap-pages=");
    (is_clock(&arguments.event) && !arguments.event.contains(','))
        && arguments.perf_arg.iter().all(is_buffer_size)
        && arguments.pid.map_or(1, running::thread_count) * cpus() as usize <= stream::MOST_IDS
}

fn cpus() -> u64 {
    // SAFETY: sysconf has no preconditions.
    unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) }.max(1) as u64
}

/// The flag that says how often to sample. Without one, perf takes every hit of a tracepoint.
fn how_often(arguments: &Arguments, usual_rate: u32) -> Option<[String; 2]> {
    // perf refuses a rate together with a period.
    let is_given = arguments.perf_arg.iter().any(|word| {
        ["-c", "--count", "-F", "--freq"].iter().any(|it| word.to_string_lossy().starts_with(it))
    });
    let (flag, value) = match arguments.rate {
        _ if is_given => return None,
        Some(rate) => ("-F", allowed_rate(rate)),
        None if is_clock(&arguments.event) => ("-F", allowed_rate(usual_rate)),
        // They come in bursts, and at a rate perf would give a whole burst to one sample.
        None if is_page_fault(&arguments.event) => ("-c", FAULTS_A_SAMPLE),
        None => return None,
    };
    Some([flag.to_owned(), value.to_string()])
}

fn allowed_rate(rate: u32) -> u32 {
    let limit = fs::read_to_string("/proc/sys/kernel/perf_event_max_sample_rate");
    let limit = limit.ok().and_then(|text| text.trim().parse().ok()).unwrap_or(rate);
    if rate > limit {
        tell(format_args!(
            "warning: the rate is {limit}, the most that the sysctl kernel.perf_event_max_sample_rate allows"
        ));
    }
    rate.min(limit)
}

/// The largest buffer for each CPU that this user may lock, if that is more than perf's own 512 KB,
/// which holds only a few copies of a stack.
fn buffer_kilobytes(event: &str) -> Option<u64> {
    const MOST_IN_ALL: u64 = 256 << 10;
    // Other events than a clock's ticks come in bursts.
    let enough = if is_clock(event) { 8 << 10 } else { 32 << 10 };
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for the call.
    unsafe { libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit) };
    let allowed = if may_lock_any_amount() { u64::MAX } else { limit.rlim_cur >> 10 };
    // Each buffer has one page more, and its size is a power of two.
    let share = (allowed.min(MOST_IN_ALL) / cpus()).saturating_sub(4).min(enough);
    Some(1 << share.checked_ilog2()?).filter(|&size| size > 512)
}

/// Whether perf will have `CAP_IPC_LOCK`, which counts only outside a user namespace.
fn may_lock_any_amount() -> bool {
    const IPC_LOCK: u64 = 1 << 14;
    let capabilities = processes::status(std::process::id(), "CapEff");
    let capabilities = capabilities.and_then(|it| u64::from_str_radix(&it, 16).ok()).unwrap_or(0);
    let users = fs::read_to_string("/proc/self/uid_map").unwrap_or_default();
    let is_outside = users.split_whitespace().eq(["0", "0", "4294967295"]);
    processes::user() == 0 && capabilities & IPC_LOCK != 0 && is_outside
}
