//! The settings of `perf record` that suit a plan, this machine and this user.

use std::ffi::OsString;

use super::plan::Plan;
use super::{Options, running};
use crate::kernel::{self, Access};
use crate::perf::events::{is_clock, is_page_fault};
use crate::perf::recorder::Settings;
use crate::perf::{LARGEST_COPY, Perf, buffers, stream};
use crate::text::tell;

const FAULTS_A_SAMPLE: u32 = 10;
const USUAL_RATE: u32 = 999;
/// For plans in which perf copies whole stacks. Untrimmed, each plan stores 8-13 MB a CPU second.
const LOW_RATE: u32 = 199;
const USUAL_COPY: u64 = 8 << 10;
/// Enough for numpy. At the usual rate it fills the buffer as fast as perf's own defaults do.
const TRIMMED_COPY: u64 = 32 << 10;

/// The user's flags come last, and win.
pub fn choose(plan: Plan, perf: &Perf, access: Access, options: &Options) -> Settings {
    let is_trimmed = plan == Plan::Deep && can_trim(options);
    let dwarf = |bytes: u64| Some(format!("dwarf,{bytes}"));
    let (mut call_graph, usual_rate) = match plan {
        Plan::Deep if is_trimmed => (dwarf(trimmed_copy(options.rate)), USUAL_RATE),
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
    let mut flags = vec!["-e".to_owned(), options.event.clone()];
    flags.extend(how_often(options, usual_rate).into_iter().flatten());
    flags.extend(call_graph.into_iter().flat_map(|it| ["--call-graph".into(), it]));
    flags.extend(perf.flag_for(access).map(String::from));
    // The clock of a jitdump, which any child may write.
    flags.extend(["-k", "1"].map(String::from));
    let buffer_kilobytes = buffers::largest_kilobytes(&options.event);
    flags.push(buffers::flag(buffer_kilobytes));
    // Build ids take a pass over the data, and fill ~/.debug. BPF events add a second's wait.
    flags.push("--no-buildid".to_owned());
    flags.extend(perf.if_known("--no-bpf-event").map(String::from));
    if options.pid.is_none() {
        // A command that we start is a copy of this program until it calls exec.
        flags.extend(perf.if_known("--synth=no").map(String::from));
    }
    let flags = flags.into_iter().map(OsString::from).chain(options.perf_arg.iter().cloned());
    let buffer_kilobytes =
        (!has_perf_flag(options, &["-m", "--mmap-pages"])).then_some(buffer_kilobytes);
    Settings { flags: flags.collect(), is_trimmed, buffer_kilobytes }
}

/// Whether the user has given perf one of these flags.
fn has_perf_flag(options: &Options, flags: &[&str]) -> bool {
    let mut words = options.perf_arg.iter().map(|word| word.to_string_lossy());
    words.any(|word| flags.iter().any(|flag| word.starts_with(flag)))
}

/// Less at a higher rate, at which the buffer would overflow.
fn trimmed_copy(rate: Option<u32>) -> u64 {
    let thousands = rate.unwrap_or(USUAL_RATE).div_ceil(1000);
    (TRIMMED_COPY / u64::from(thousands)).next_multiple_of(8).max(USUAL_COPY)
}

/// Only for one clock: other events come in bursts, in which large copies would overflow the buffer.
/// Many of perf's flags cannot go with a pipe, and a user who sets the size of the copy gets all of it.
fn can_trim(options: &Options) -> bool {
    let is_buffer_size = |word: &OsString| word.as_encoded_bytes().starts_with(b"--mmap-pages=");
    (is_clock(&options.event) && !options.event.contains(','))
        && options.perf_arg.iter().all(is_buffer_size)
        && options.pid.map_or(1, running::thread_count) * kernel::online_cpus() as usize
            <= stream::MOST_IDS
}

/// The flag that says how often to sample. Without one, perf takes every hit of a tracepoint.
fn how_often(options: &Options, usual_rate: u32) -> Option<[String; 2]> {
    // perf refuses a rate together with a period.
    let is_given = has_perf_flag(options, &["-c", "--count", "-F", "--freq"]);
    let (flag, value) = match options.rate {
        _ if is_given => return None,
        Some(rate) => ("-F", allowed_rate(rate)),
        None if is_clock(&options.event) => ("-F", allowed_rate(usual_rate)),
        // They come in bursts, and at a rate perf would give a whole burst to one sample.
        None if is_page_fault(&options.event) => ("-c", FAULTS_A_SAMPLE),
        None => return None,
    };
    Some([flag.to_owned(), value.to_string()])
}

fn allowed_rate(rate: u32) -> u32 {
    let limit = kernel::setting("perf_event_max_sample_rate").unwrap_or(rate);
    if rate > limit {
        tell(format_args!(
            "warning: the rate is {limit}, the most that the sysctl kernel.perf_event_max_sample_rate allows"
        ));
    }
    rate.min(limit)
}
