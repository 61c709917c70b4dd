//! Running `perf script`, and streaming what it prints through the parser.

use std::io::{self, Read};
use std::path::Path;
use std::process::{ChildStdout, Stdio};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::Recording;
use crate::perf::data::damaged;
use crate::perf::script::{Parser, Sink};
use crate::perf::{Log, PIPE_SIZE, Perf, enlarge_pipe};
use crate::text::last_words;
use crate::{progress, signals};

/// perf's own limit is 127 frames.
const MAX_STACK: &str = "--max-stack=16384";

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
    command.args(["script", "--force", "--no-inline", "--ns", "--show-lost-events", MAX_STACK]);
    command.args(["-F", &parser.fields(), "-i"]).arg(path);
    let mut child = command.stdout(Stdio::piped()).stderr(log.writer()?).spawn()?;
    let mut pipe = child.stdout.take().context("perf script has no output")?;

    let survey = recording.survey;
    let bar = progress::bar("Reading samples", survey.is_complete.then_some(survey.samples));
    let result = stream(&mut pipe, |text| {
        let taken = parser.feed(text, sink);
        bar.set_position(parser.samples);
        taken
    });
    if result.is_err() {
        // SAFETY: the process is our child, not yet collected. With this signal it removes its own
        // temporary files.
        unsafe { libc::kill(child.id() as i32, libc::SIGINT) };
        _ = io::copy(&mut pipe, &mut io::sink());
    }
    let status = child.wait()?;
    result?;

    let words = last_words(&log.text());
    ensure!(
        status.success(),
        damaged(recording.path, format_args!("perf script failed on it ({status}): {words}"))
    );
    Ok(())
}

/// Gives `take` all that has been read and not yet taken, until the pipe ends.
fn stream(pipe: &mut ChildStdout, mut take: impl FnMut(&[u8]) -> usize) -> Result<()> {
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
        let taken = take(&buffer[..filled]);
        buffer.copy_within(taken..filled, 0);
        filled -= taken;
        // perf writes a page at a time, and waking for each would cost more than the parsing.
        if is_large && is_drained {
            thread::sleep(Duration::from_millis(2));
        }
    }
}
