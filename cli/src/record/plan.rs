//! Choosing how to record: where the Python names come from, and the flags of perf that suit it.

use std::ffi::OsString;
use std::{env, fs};

use super::interpreter::Interpreter;
use super::{Arguments, Mode};
use crate::kernel::Access;
use crate::library::JIT_SWITCH;
use crate::perf::Perf;
use crate::perf::events::{is_clock, is_page_fault};
use crate::processes;
use crate::text::tell;

const FAULTS_A_SAMPLE: u32 = 10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    /// Our image, with the tree of callers.
    Deep,
    /// Our image.
    Mixed,
    /// Our image, with a copy of the evaluator for each hot function. It needs no call graph.
    Flat,
    /// A jitdump, ours or the interpreter's.
    JitDump,
    /// A map, with frame pointers.
    FramePointers,
    /// A map, at whose first frame perf's unwinder stops.
    InnermostOnly,
}

impl Plan {
    /// For a command that we start. Where its interpreter is not known, it is taken to be one of ours.
    pub fn for_command(interpreter: Option<&Interpreter>, mode: Option<Mode>) -> Self {
        let setting = |name| env::var(name).unwrap_or_default().trim().to_lowercase();
        match (interpreter, mode) {
            (Some(own), _) if own.version >= [3, 12] && own.frame_pointers => Self::FramePointers,
            (Some(own), _) if own.version >= [3, 13] => Self::JitDump,
            (Some(own), _) if own.version >= [3, 12] => Self::InnermostOnly,
            (_, Some(Mode::Deep)) => Self::Deep,
            (_, Some(Mode::Flat)) => Self::Flat,
            _ if setting(JIT_SWITCH).parse().is_ok_and(|on: i32| on != 0) => Self::JitDump,
            (_, Some(Mode::Mixed)) => Self::Mixed,
            (_, None) => match &*setting("PERFTRAMP_MODE") {
                "" | "deep" => Self::Deep,
                "flat" => Self::Flat,
                _ => Self::Mixed,
            },
        }
    }

    /// What an interpreter with its own support offers under this plan.
    pub fn offer(self) -> &'static str {
        match self {
            Self::FramePointers => "whole stacks by frame pointers, to the kernel's limit on depth",
            Self::InnermostOnly => "without frame pointers, only the innermost Python function",
            _ => "a jitdump, with stacks as far as perf's copy of 64 KB reaches",
        }
    }

    pub fn remedy_for_cut_stacks(self) -> Option<&'static str> {
        (self == Self::InnermostOnly).then_some(
            "a perf map alone gives callers only with frame pointers, so use an interpreter built \
             with -fno-omit-frame-pointer, or a version other than 3.12",
        )
    }

    /// The value of `--call-graph`, and the samples a second. With `dwarf` that is 8-13 MB a CPU second.
    fn sampling(self) -> (Option<&'static str>, u32) {
        match self {
            Self::Deep | Self::InnermostOnly => (Some("dwarf,8192"), 999),
            Self::Mixed | Self::JitDump => (Some("dwarf,65528"), 199),
            Self::FramePointers => (Some("fp"), 999),
            Self::Flat => (None, 999),
        }
    }

    /// The flags of `perf record`, but for its target and its file. The user's come last, and win.
    pub fn flags(self, perf: &Perf, access: Access, arguments: &Arguments) -> Vec<OsString> {
        let (mut call_graph, usual_rate) = self.sampling();
        if perf.unwinder.is_none() && call_graph.is_some_and(|it| it != "fp") {
            tell(
                "warning: this perf has no unwinder, so stacks need frame pointers; install one built with libunwind or libdw",
            );
            call_graph = Some("fp");
        }
        let mut flags = vec!["-e".to_owned(), arguments.event.clone()];
        flags.extend(how_often(arguments, usual_rate).into_iter().flatten());
        flags.extend(call_graph.into_iter().flat_map(|it| ["--call-graph", it]).map(String::from));
        flags.extend(perf.flag_for(access).map(String::from));
        // The clock of a jitdump, which any child may write.
        flags.extend(["-k", "1"].map(String::from));
        flags
            .extend(buffer_kilobytes(&arguments.event).map(|size| format!("--mmap-pages={size}K")));
        // Build ids take a pass over the data, and fill ~/.debug. BPF events add a second's wait.
        flags.push("--no-buildid".to_owned());
        flags.extend(perf.if_known("--no-bpf-event").map(String::from));
        if arguments.pid.is_none() {
            // A command that we start is a copy of this program until it calls exec.
            flags.extend(perf.if_known("--synth=no").map(String::from));
        }
        flags.into_iter().map(OsString::from).chain(arguments.perf_arg.iter().cloned()).collect()
    }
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
    // SAFETY: `limit` is valid for the call, and sysconf has no preconditions.
    let cpus = unsafe {
        libc::getrlimit(libc::RLIMIT_MEMLOCK, &mut limit);
        libc::sysconf(libc::_SC_NPROCESSORS_ONLN).max(1) as u64
    };
    let allowed = if may_lock_any_amount() { u64::MAX } else { limit.rlim_cur >> 10 };
    // Each buffer has one page more, and its size is a power of two.
    let share = (allowed.min(MOST_IN_ALL) / cpus).saturating_sub(4).min(enough);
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
