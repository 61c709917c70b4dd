//! Making perf forget a process's mappings when it calls exec.
//!
//! perf keeps them. If the new program maps the same library, as a Python started by Python does, a
//! perf built with libunwind takes the lower of the two addresses for the library's base. Half the
//! time that is the old one, and then no stack gets past the library. perf does start afresh at a FORK
//! record, so we give it a copy of the recording with one before each such exec.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::data::Survey;
use super::format::{DATA_SIZE, FEATURES, FORK, HEADER_SIZE, Head, MISC_EXEC, u64_at};
use crate::scratch;

pub fn separate(data: &Path, survey: &Survey, copy: &Path) -> io::Result<()> {
    let (mut input, mut output) = (File::open(data)?, scratch::create_private(copy)?);
    let (mut copied, mut added) = (0, 0);
    for (offset, body) in &survey.execs {
        io::copy(&mut Read::by_ref(&mut input).take(offset - copied), &mut output)?;
        let record = fork_for(body).ok_or(io::ErrorKind::InvalidData)?;
        output.write_all(&record)?;
        (copied, added) = (*offset, added + record.len() as u64);
    }
    io::copy(&mut input, &mut output)?;

    let mut header = [0; HEADER_SIZE];
    input.read_exact_at(&mut header, 0)?;
    let size = u64_at(&header, DATA_SIZE) + added;
    output.write_all_at(&size.to_le_bytes(), DATA_SIZE as u64)?;
    let features: u32 = header[FEATURES].iter().map(|byte| byte.count_ones()).sum();
    for row in (0..features).map(|index| survey.section.end + 16 * u64::from(index)) {
        let mut offset = [0; 8];
        input.read_exact_at(&mut offset, row)?;
        let moved = u64::from_le_bytes(offset).wrapping_add(added);
        output.write_all_at(&moved.to_le_bytes(), row + added)?;
    }
    Ok(())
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
