//! Choosing how to sample, to suit a plan, this machine and this user. We open the events ourselves unless
//! the user has asked for something that only perf understands.

use std::ffi::OsString;

use anyhow::Result;
use log::debug;
use perf_records::kernel::{self, Access};
use perf_records::perf_program::recorder::Flags;
use perf_records::perf_program::{DEFAULT_COPY, LARGEST_COPY, Perf};
use perf_records::{
    EventSettings, Frequency, SoftwareEvent, buffers, is_clock_name, is_fault_name,
};

use super::arguments::Options;
use super::name_plan::NamePlan;
use crate::diagnostics::{Diagnostic, Diagnostics};

const FAULTS_PER_SAMPLE: u64 = 10;
/// A loop whose period is in step with the samples would be seen at only a few of its points. The intervals of these
/// rates spread evenly, even over 50 samples, across every round period from 0.1 to 20 ms.
const DEFAULT_RATE: u32 = 965;
/// The rate for plans in which each sample copies as much of the stack as it can.
const LOW_RATE: u32 = 193;
/// The bytes of stack to copy where the Python callers come from elsewhere. They hold the native frames between
/// about 60 calls of the evaluator.
const USEFUL_COPY: u64 = 32 << 10;
/// Copies are made smaller until they take no more than this many bytes a second, and a buffer holds those
/// of this part of a second.
const MAX_COPIED_PER_SECOND: u64 = 32 << 20;
const BUFFERS_PER_SECOND: u64 = 32;
/// A buffer need not hold more than the copies of this part of a second.
const USEFUL_BUFFERS_PER_SECOND: u64 = 4;
const SMALLEST_USEFUL_KILOBYTES: u64 = 512;

pub enum Settings {
    Own(EventSettings),
    Perf(Perf, Flags),
}

/// What the user's `--perf-arg`s ask of events that we open ourselves.
#[derive(Default)]
struct PerfArguments {
    stack_copy: Option<u64>,
    buffer_kilobytes: Option<u64>,
    period: Option<u64>,
}

/// `access` is what this user may sample, with perf's help if need be.
pub fn can_open_own_events(access: Access, options: &Options) -> bool {
    kernel::own_access().is_ok_and(|own| own == access)
        && SoftwareEvent::named(&options.event).is_some()
        && PerfArguments::of(options).is_some()
}

pub fn choose(
    plan: NamePlan,
    access: Access,
    options: &Options,
    diagnostics: &Diagnostics,
) -> Result<Settings> {
    let has_own_access = kernel::own_access().is_ok_and(|own| own == access);
    if has_own_access && let Some(settings) = own_settings(plan, access, options, diagnostics) {
        return Ok(Settings::Own(settings));
    }

    let reason = if has_own_access {
        "only perf understands this --event or --perf-arg"
    } else {
        "only perf has the permission to sample"
    };
    debug!("perf will record, because {reason}");
    let perf = Perf::find().map_err(|error| error.context(reason))?;
    let flags = perf_flags(plan, Some(&perf), access, options, diagnostics);
    Ok(Settings::Perf(perf, flags))
}

impl PerfArguments {
    /// Of perf's options, this understands those that our own warnings suggest.
    fn of(options: &Options) -> Option<Self> {
        let mut understood = Self::default();
        for argument in &options.perf_arg {
            let value = |flag| argument.to_str()?.strip_prefix(flag);
            let number = |flag| value(flag)?.parse::<u64>().ok().filter(|&number| number > 0);
            if let Some(bytes) =
                number("--call-graph=dwarf,").filter(|&bytes| bytes <= LARGEST_COPY)
            {
                understood.stack_copy = Some(bytes.next_multiple_of(8));
            } else if let Some(kilobytes) =
                value("--mmap-pages=").and_then(buffers::parse_kilobytes)
            {
                understood.buffer_kilobytes = Some(kilobytes);
            } else {
                understood.period = Some(number("-c").or(number("--count="))?);
            }
        }
        Some(understood)
    }
}

fn own_settings(
    plan: NamePlan,
    access: Access,
    options: &Options,
    diagnostics: &Diagnostics,
) -> Option<EventSettings> {
    let event = SoftwareEvent::named(&options.event)?;
    let asked = PerfArguments::of(options)?;
    let frequency =
        asked.period.map(Frequency::Every).or_else(|| frequency(plan, options, diagnostics))?;
    let is_clock = is_clock_name(&options.event);

    let mut buffer_kilobytes = asked
        .buffer_kilobytes
        .unwrap_or_else(|| buffers::largest_kilobytes(is_clock, buffers::PAGES_FOR_ALARMS));
    let mut copy = stack_copy(plan);
    if is_clock
        && matches!(plan, NamePlan::NoHook | NamePlan::Deep)
        && let Frequency::PerSecond(rate) = frequency
    {
        let per_second = MAX_COPIED_PER_SECOND.min((buffer_kilobytes << 10) * BUFFERS_PER_SECOND);
        copy = Some((per_second / rate / 1024 * 1024).clamp(DEFAULT_COPY, USEFUL_COPY));
        if asked.buffer_kilobytes.is_none() {
            let useful = rate * asked.stack_copy.unwrap_or(USEFUL_COPY) / USEFUL_BUFFERS_PER_SECOND;
            buffer_kilobytes = buffer_kilobytes
                .min((useful >> 10).next_power_of_two().max(SMALLEST_USEFUL_KILOBYTES));
        }
    }
    Some(EventSettings {
        name: options.event.clone(),
        event,
        frequency,
        stack_copy: asked.stack_copy.or(copy),
        access,
        buffer_kilobytes,
        may_shrink_buffers: asked.buffer_kilobytes.is_none(),
    })
}

/// Without `perf`, the flags are those of a recent version. The user's come last, so that they override ours.
pub fn perf_flags(
    plan: NamePlan,
    perf: Option<&Perf>,
    access: Access,
    options: &Options,
    diagnostics: &Diagnostics,
) -> Flags {
    let if_known = |flag| perf.map_or(Some(flag), |perf| perf.if_known(flag)).map(String::from);
    let mut flags = vec!["-e".to_owned(), options.event.clone()];
    // perf refuses a rate together with a period.
    let has_frequency = has_perf_flag(options, &["-c", "--count", "-F", "--freq"]);
    let frequency = if has_frequency { None } else { frequency(plan, options, diagnostics) };
    match frequency {
        Some(Frequency::PerSecond(rate)) => flags.extend(["-F".into(), rate.to_string()]),
        Some(Frequency::Every(period)) => flags.extend(["-c".into(), period.to_string()]),
        None => {}
    }
    if let Some(bytes) = stack_copy(plan) {
        flags.extend(["--call-graph".into(), format!("dwarf,{bytes}")]);
    }
    if access == Access::UserOnly {
        flags.extend(if_known(Perf::USER_ONLY_FLAG));
    }
    // This is the clock of jitdumps, and of our own events.
    flags.extend(["-k", "1"].map(String::from));
    let buffer_kilobytes = buffers::largest_kilobytes(is_clock_name(&options.event), 0);
    flags.push(buffers::flag(buffer_kilobytes));
    // Collecting build ids takes another pass over the data, and fills ~/.debug. BPF events cost a second.
    flags.push("--no-buildid".to_owned());
    flags.extend(if_known("--no-bpf-event"));
    // Until it calls exec, the child has only this program's mappings, which are not needed.
    if options.target.pid.is_none() {
        flags.extend(if_known("--synth=no"));
    }

    let mut words: Vec<OsString> = flags.into_iter().map(OsString::from).collect();
    words.extend(options.perf_arg.iter().cloned());
    // The program's environment is erased from a kept recording in place, which compression would prevent.
    if options.keep_data.is_some()
        && perf.is_some_and(|perf| perf.if_known("--compression-level").is_some())
    {
        words.push("--no-compression-level".into());
    }
    let has_buffer_size = has_perf_flag(options, &["-m", "--mmap-pages"]);
    Flags { words, buffer_kilobytes: if has_buffer_size { None } else { Some(buffer_kilobytes) } }
}

/// Whether the user has given perf one of these flags.
fn has_perf_flag(options: &Options, flags: &[&str]) -> bool {
    let mut words = options.perf_arg.iter().map(|word| word.to_string_lossy());
    words.any(|word| flags.iter().any(|flag| word.starts_with(flag)))
}

/// The bytes of stack to copy if samples are stored, or can come in bursts.
fn stack_copy(plan: NamePlan) -> Option<u64> {
    match plan {
        NamePlan::NoHook | NamePlan::Deep => Some(DEFAULT_COPY),
        NamePlan::Flat => None,
        _ => Some(LARGEST_COPY),
    }
}

/// `None` leaves it to perf, which samples every hit of a tracepoint.
fn frequency(plan: NamePlan, options: &Options, diagnostics: &Diagnostics) -> Option<Frequency> {
    let default_rate = if stack_copy(plan) == Some(LARGEST_COPY) { LOW_RATE } else { DEFAULT_RATE };
    let rate = match options.rate {
        Some(rate) => rate,
        None if is_clock_name(&options.event) => default_rate,
        // Page faults come in bursts, and at a fixed rate a whole burst would be charged to one sample.
        None if is_fault_name(&options.event) => return Some(Frequency::Every(FAULTS_PER_SAMPLE)),
        None => return None,
    };
    Some(Frequency::PerSecond(allowed_rate(rate, diagnostics).into()))
}

fn allowed_rate(rate: u32, diagnostics: &Diagnostics) -> u32 {
    let limit = kernel::highest_rate().unwrap_or(rate);
    if rate > limit {
        diagnostics.report(Diagnostic::RateLowered { limit });
    }
    rate.min(limit)
}
