//! Clearing out what an earlier program left at our paths: one that had our process id, or that ran in
//! this process before an `exec`. What another JIT in this process has written stays.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use perfmap_writer::Entry;

use super::owned::identity;
use crate::limits::check_file_size;

/// A line is another JIT's if that JIT has the map open, or the line's address is in use. We have not
/// mapped anything that a Python line could describe yet, or are about to write those lines again.
pub fn clean_map(map: &File) -> io::Result<()> {
    let (shared, mappings) = (is_open_elsewhere(map)?, mappings());
    let is_live = |entry: Entry| {
        !entry.name().starts_with(protocol::names::PREFIX.as_bytes())
            && (shared || mappings.iter().any(|range| range.contains(&entry.start())))
    };
    let (mut offset, mut any_live, mut stale) = (0, shared, Vec::<Range<u64>>::new());
    for line in BufReader::new(map).split(b'\n') {
        let line = line?;
        let end = offset + line.len() as u64;
        match stale.last_mut() {
            // A JIT that buffers may be in the middle of a line.
            _ if Entry::parse(&line).map_or(shared, is_live) => any_live = true,
            Some(last) if last.end + 1 == offset => last.end = end,
            _ => stale.push(offset..end),
        }
        offset = end + 1;
    }
    if !any_live {
        return map.set_len(0);
    }
    // The other writer keeps its place in the file, so nothing may move. perf skips empty lines.
    check_file_size(offset)?;
    let blank = [b'\n'; 1024];
    for range in stale {
        for start in range.clone().step_by(blank.len()) {
            map.write_all_at(blank.get(..(range.end - start) as usize).unwrap_or(&blank), start)?;
        }
    }
    Ok(())
}

/// A dump has one header and one run of indexes, so it cannot be shared.
pub fn clean_dump(dump: &File) -> io::Result<()> {
    if is_open_elsewhere(dump)? {
        return Err(io::Error::other(
            "another JIT in this process writes it; set PERFTRAMP_DIR to another folder",
        ));
    }
    dump.set_len(0)
}

fn is_open_elsewhere(file: &File) -> io::Result<bool> {
    let ours = identity(&file.metadata()?);
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten();
    let targets = descriptors.filter_map(|descriptor| fs::metadata(descriptor.path()).ok());
    Ok(targets.filter(|target| identity(target) == ours).count() > 1)
}

fn mappings() -> Vec<Range<u64>> {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
    };
    String::from_utf8_lossy(&maps).lines().filter_map(range).collect()
}
