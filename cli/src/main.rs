//! The `perftramp` command. It runs outside the profiled process, and never links the runtime, which is
//! the library that is loaded into Python. What the two agree on is in the `protocol` crate.
//!
//! The modules form layers, listed here from the lowest. A module imports only from lower layers.
//!
//! 1. `arch`, `library`, `scratch`, `sys`, `text`: small helpers that stand alone.
//! 2. `inherited`, `progress`: what the profiled program must inherit, and progress bars.
//! 3. `exit`, `kernel`, `output`, `signals`: exit status, perf permissions, output files and signals.
//! 4. `process`: inspecting another process, and attaching to it.
//! 5. `leftovers`, `perf`: the files that profiled processes leave behind, and running perf.
//! 6. `profile`: the model of a profile, which is built from perf's samples.
//! 7. `formats`: writing a profile as a table, a flame graph or another format.
//! 8. `report`: turning a recording into a profile, with warnings.
//! 9. `callgrind`, `doctor`, `record`: the work of the larger subcommands.
//! 10. `commands`: the arguments of each subcommand.

#![deny(unsafe_code)]

mod arch;
mod callgrind;
mod commands;
mod doctor;
mod exit;
mod formats;
#[allow(unsafe_code)]
mod inherited;
mod kernel;
mod leftovers;
mod library;
mod output;
mod perf;
mod process;
mod profile;
mod progress;
mod record;
mod report;
mod scratch;
mod signals;
#[allow(unsafe_code)]
mod sys;
mod text;

use std::io;
use std::process::ExitCode;

fn main() -> ExitCode {
    commands::run().unwrap_or_else(|error| {
        // A broken pipe only means that the reader of our output, such as `head`, has read enough.
        if error.downcast_ref().map(io::Error::kind) != Some(io::ErrorKind::BrokenPipe) {
            text::tell(format_args!("error: {error:#}"));
        }
        signals::received().map_or(ExitCode::FAILURE, exit::by_signal)
    })
}
