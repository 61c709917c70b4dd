//! Running `perf script`, and streaming what it prints through the parser.

use std::io::{self, Read};
use std::path::Path;
use std::process::{ChildStdout, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::Recording;
use crate::perf::data::damaged;
use crate::perf::script::{Parser, Sink};
use crate::perf::{Log, PIPE_SIZE, Perf, enlarge_pipe};
use crate::text::last_lines;
use crate::{progress, signals};

/// By default, perf prints only 127 frames of a stack.
const MAX_STACK_OPTION: &str = "--max-stack=16384";

pub fn read_samples(
    perf: &Perf,
    path: &Path,
    recording: &Recording,
    parser: &mut Parser,
    sink: &mut impl Sink,
) -> Result<()> {
    let log = Log::new()?;
    let mut command = perf.command();
    if let Some(folder) = perf.configured_build_id_cache() {
        command.args(["--buildid-dir", &folder]);
    }
    command.args([
        "script",
        "--force",
        "--no-inline",
        "--ns",
        "--show-lost-events",
        MAX_STACK_OPTION,
    ]);
    command.args(["-F", &parser.fields(), "-i"]).arg(path);
    let mut child = command.stdout(Stdio::piped()).stderr(log.writer()?).spawn()?;
    let mut pipe = child.stdout.take().context("perf script has no output")?;

    let survey = recording.survey;
    let bar = progress::bar("Reading samples", survey.is_complete.then_some(survey.samples));
    let _working = progress::tell_if_slow(
        &bar,
        "perf script is still reading the samples; a long recording or very deep stacks can take minutes",
    );
    let result = stream(&mut pipe, |text| {
        let consumed = parser.feed(text, sink);
        bar.set_position(parser.samples);
        consumed
    });
    if result.is_err() {
        // On SIGINT, unlike SIGKILL, perf removes its temporary files.
        _ = kill(Pid::from_raw(child.id() as i32), Signal::SIGINT);
        _ = io::copy(&mut pipe, &mut io::sink());
    }
    let status = child.wait()?;
    result?;

    let message = last_lines(&log.text());
    ensure!(
        status.success(),
        damaged(recording.path, format_args!("perf script failed on it ({status}): {message}"))
    );
    Ok(())
}

/// Reads the pipe to its end. `consume` gets the unconsumed input, and returns how many bytes it has used.
fn stream(pipe: &mut ChildStdout, mut consume: impl FnMut(&[u8]) -> usize) -> Result<()> {
    let is_large = enlarge_pipe(pipe);
    let (mut buffer, mut filled) = (vec![0; PIPE_SIZE / 4], 0);
    loop {
        signals::check()?;
        if filled == buffer.len() {
            buffer.resize(2 * filled, 0);
        }
        let count = match pipe.read(&mut buffer[filled..]) {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            result => result?,
        };
        filled += count;
        let is_drained = filled < buffer.len();
        let consumed = consume(&buffer[..filled]);
        buffer.copy_within(consumed..filled, 0);
        filled -= consumed;
        // perf writes a page at a time, and waking for each would cost more than the parsing.
        if is_large && is_drained {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
