//! Making a copy of a recording that has more records.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::data::Survey;
use super::format::{DATA_SIZE, FEATURES, HEADER_SIZE, u64_at};
use crate::scratch;

/// Each of `records` is an offset in the data section, in rising order, and the bytes to put there.
pub fn copy_with_records(
    data: &Path,
    survey: &Survey,
    records: &[(u64, Vec<u8>)],
    copy: &Path,
) -> io::Result<()> {
    let (mut input, mut output) = (File::open(data)?, scratch::create_private(copy)?);
    let (mut copied, mut added) = (0, 0);
    for (offset, record) in records {
        io::copy(&mut Read::by_ref(&mut input).take(offset - copied), &mut output)?;
        output.write_all(record)?;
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
