//! Where samples come from: perf events that we open ourselves, a `perf record` that we run, or a file. Each
//! source gives the same [`Record`]s, in time order.

#![deny(unsafe_code)]
#![warn(clippy::match_bool, clippy::needless_for_each)]
#![allow(missing_docs, reason = "only the command uses this crate")]

pub mod buffers;
pub mod cpus;
mod event;
mod from_proc;
pub mod kernel;
mod opening;
mod own_events;
mod parsing;
pub mod perf_data;
pub mod perf_program;
mod record;
mod ring;
mod sampling;
#[allow(unsafe_code)]
mod sys;
mod thread_sampler;
mod through_perf;

pub use self::event::{Event, SoftwareEvent, is_clock_name, is_fault_name};
pub use self::from_proc::ProcessDescriber;
pub use self::opening::Start;
pub use self::own_events::{EventSettings, Events, Frequency, Wakeup};
pub use self::record::*;
pub use self::ring::{Entry, Ring, Switch, TimedEntry};
pub use self::sampling::{Sampling, Totals, from_monotonic_seconds, now};
pub use self::sys::wait_until_readable;
pub use self::thread_sampler::ThreadSampler;
pub use self::through_perf::start as start_perf;
