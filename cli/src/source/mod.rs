//! Where samples come from: perf events that we open ourselves, a `perf record` that we run, or a file. Each
//! source gives the same [`Record`]s, in time order.

mod event;
mod from_proc;
mod own_events;
pub mod perf_data;
mod record;
mod sampling;
mod through_perf;

pub use self::event::{Event, SoftwareEvent, is_clock_name, is_fault_name};
pub use self::from_proc::ProcessDescriber;
pub use self::own_events::{EventSettings, Frequency, Start};
pub use self::record::*;
pub use self::sampling::{Sampling, Totals, now};
pub use self::{own_events::start as open_events, through_perf::start as start_perf};
