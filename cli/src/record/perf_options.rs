//! Choosing the options of `perf record` that suit a plan, this machine and this user.

use std::ffi::OsString;

use super::plan::Plan;
use super::{Options, running};
use crate::kernel::{self, Access};
use crate::perf::events::{is_clock, is_page_fault};
use crate::perf::recorder::Settings;
use crate::perf::{DEFAULT_COPY, LARGEST_COPY, Perf, buffers, stream};
use crate::text::tell;

const FAULTS_PER_SAMPLE: u32 = 10;
const DEFAULT_RATE: u32 = 999;
/// The rate for plans in which perf copies whole stacks. At its own rate and without trimming, each plan then
/// stores 8-13 MB for each second of CPU time.
const LOW_RATE: u32 = 199;
/// The bytes of stack to copy if we trim them before they are stored. This is enough for numpy's large
/// frames, and at the default rate it fills perf's buffer no faster than perf's own defaults do.
const TRIMMED_COPY: u64 = 32 << 10;

/// The user's `--perf-arg` options come last, so that they override ours.
pub fn choose(plan: Plan, perf: &Perf, access: Access, options: &Options) -> Settings {
    let is_trimmed = plan == Plan::Deep && can_trim(options);
    let dwarf = |bytes: u64| Some(format!("dwarf,{bytes}"));
    let (mut call_graph, default_rate) = match plan {
        Plan::Deep if is_trimmed => (dwarf(trimmed_copy(options.rate)), DEFAULT_RATE),
        Plan::Deep | Plan::InnermostOnly => (dwarf(DEFAULT_COPY), DEFAULT_RATE),
        Plan::Mixed | Plan::JitDump => (dwarf(LARGEST_COPY), LOW_RATE),
        Plan::FramePointers => (Some("fp".into()), DEFAULT_RATE),
        Plan::Flat => (None, DEFAULT_RATE),
    };
    if perf.unwinder.is_none() && call_graph.as_ref().is_some_and(|it| it != "fp") {
        tell(
            "warning: this perf has no unwinder, so stacks need frame pointers; install a perf built \
             with libunwind or libdw",
        );
        call_graph = Some("fp".into());
    }
    let mut flags = vec!["-e".to_owned(), options.event.clone()];
    flags.extend(sampling_option(options, default_rate).into_iter().flatten());
    flags.extend(call_graph.into_iter().flat_map(|it| ["--call-graph".into(), it]));
    flags.extend(perf.flag_for(access).map(String::from));
    // Any child may write a jitdump, and perf can use one only if both use CLOCK_MONOTONIC.
    flags.extend(["-k", "1"].map(String::from));
    let buffer_kilobytes = buffers::largest_kilobytes(&options.event);
    flags.push(buffers::flag(buffer_kilobytes));
    // Collecting build ids takes another pass over the data, and fills ~/.debug. BPF events cost a second.
    flags.push("--no-buildid".to_owned());
    flags.extend(perf.if_known("--no-bpf-event").map(String::from));
    if options.pid.is_none() {
        // Until it calls exec, the child has only this program's mappings, which perf does not need.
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

/// [`TRIMMED_COPY`], reduced at higher rates so that perf's buffer does not overflow.
fn trimmed_copy(rate: Option<u32>) -> u64 {
    let thousands = rate.unwrap_or(DEFAULT_RATE).div_ceil(1000);
    (TRIMMED_COPY / u64::from(thousands)).next_multiple_of(8).max(DEFAULT_COPY)
}

/// Trimming needs a single clock event: other events come in bursts, in which large copies would overflow
/// the buffer. It also needs perf to write to a pipe, which many of perf's options rule out. And a user who
/// sets the size of the copy should get all of it.
fn can_trim(options: &Options) -> bool {
    let is_buffer_size = |word: &OsString| word.as_encoded_bytes().starts_with(b"--mmap-pages=");
    (is_clock(&options.event) && !options.event.contains(','))
        && options.perf_arg.iter().all(is_buffer_size)
        && options.pid.map_or(1, running::thread_count) * kernel::online_cpus() as usize
            <= stream::MOST_IDS
}

/// The flag that says how often to sample. Without one, perf samples every hit of a tracepoint.
fn sampling_option(options: &Options, default_rate: u32) -> Option<[String; 2]> {
    // perf refuses a rate together with a period.
    let is_given = has_perf_flag(options, &["-c", "--count", "-F", "--freq"]);
    let (flag, value) = match options.rate {
        _ if is_given => return None,
        Some(rate) => ("-F", allowed_rate(rate)),
        None if is_clock(&options.event) => ("-F", allowed_rate(default_rate)),
        // Page faults come in bursts, and with -F perf would charge a whole burst to one sample.
        None if is_page_fault(&options.event) => ("-c", FAULTS_PER_SAMPLE),
        None => return None,
    };
    Some([flag.to_owned(), value.to_string()])
}

fn allowed_rate(rate: u32) -> u32 {
    let limit = kernel::sysctl("perf_event_max_sample_rate").unwrap_or(rate);
    if rate > limit {
        tell(format_args!(
            "warning: the rate was lowered to {limit} samples per second, the most that the sysctl \
             kernel.perf_event_max_sample_rate allows"
        ));
    }
    rate.min(limit)
}
