//! Making perf forget a process's mappings when it calls exec.
//!
//! perf keeps them. If the new program maps the same library, as a Python started by Python does, a
//! perf built with libunwind takes the lower of the two addresses for the library's base. Half the
//! time that is the old one, and then no stack gets past the library. perf does start afresh at a FORK
//! record, so we give it a copy of the recording with one before each such exec.

use std::io;
use std::path::Path;

use super::data::Survey;
use super::format::{FORK, Head, MISC_EXEC};
use super::insert::copy_with_records;

pub fn separate(data: &Path, survey: &Survey, copy: &Path) -> io::Result<()> {
    let forks = survey.execs.iter().map(|(offset, body)| Some((*offset, fork_for(body)?)));
    let forks: Vec<_> = forks.collect::<Option<_>>().ok_or(io::ErrorKind::InvalidData)?;
    copy_with_records(data, survey, &forks, copy)
}

/// A FORK of the thread from itself, for the body of its COMM record. It takes over that record's
/// trailer, and so its time.
fn fork_for(comm: &[u8]) -> Option<Vec<u8>> {
    let (pid, tid, rest) = (comm.get(..4)?, comm.get(4..8)?, comm.get(8..)?);
    let name_size = (rest.iter().position(|&byte| byte == 0)? + 1).next_multiple_of(8);
    let trailer = rest.get(name_size..)?;
    let body = [pid, pid, tid, tid, &[0; 8], trailer].concat();
    let head = Head { kind: FORK, misc: MISC_EXEC, body_size: body.len().try_into().ok()? };
    Some([&head.to_bytes()[..], &body].concat())
}
