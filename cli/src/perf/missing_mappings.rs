//! Giving perf the mappings of running processes that it has not read itself. Without them, no frame of
//! such a process would have a name.
//!
//! perf reads the mappings of a running process from its main thread's files in `/proc`, and those are
//! empty once that thread has called `pthread_exit`. And it reads nothing of a process that is forked while
//! perf is starting.

use std::fs;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::data::Survey;
use super::format::{ATTRIBUTES_START, COMM, HEADER_SIZE, Head, MMAP2, SAMPLE_TYPE, u64_at};
use super::insert::copy_with_records;
use crate::process;

const MISC_USER: u16 = 2;
/// The offset of the flags in `struct perf_event_attr`.
const FLAGS: usize = 40;
/// With this flag, each record ends in a word for each of these bits of `sample_type`: `PERF_SAMPLE_TID`,
/// `TIME`, `ID`, `CPU`, `STREAM_ID` and `IDENTIFIER`.
const SAMPLE_ID_ALL: u64 = 1 << 18;
const TRAILER_FIELDS: u64 = 1 << 1 | 1 << 2 | 1 << 6 | 1 << 7 | 1 << 9 | 1 << 16;

/// The type of a record, and its body without the trailer.
type Record = (u32, Vec<u8>);

pub struct MissingMappings {
    without_main_thread: Vec<Record>,
    /// By process. They are needed only if perf has recorded the process, and has not seen it start.
    late: Vec<(u32, Vec<Record>)>,
}

impl MissingMappings {
    /// Call this once perf is recording, since the kernel tells it of all later mappings.
    /// perf was given the processes that are `listed`, and not those that are `late`.
    pub fn of(listed: &[u32], late: &[u32]) -> Self {
        let without_main_thread = listed.iter().copied().filter(|&pid| process::has_ended(pid));
        Self {
            without_main_thread: without_main_thread.flat_map(records_of).collect(),
            late: late.iter().map(|&pid| (pid, records_of(pid))).collect(),
        }
    }

    /// Puts them at the start of the recording. Returns whether it has changed.
    pub fn add_to(&self, data: &Path, survey: &Survey) -> io::Result<bool> {
        let is_needed = |pid| survey.active.contains(pid) && !survey.described.contains(pid);
        let late = self.late.iter().filter(|(pid, _)| is_needed(pid)).flat_map(|(_, it)| it);
        let needed: Vec<_> = self.without_main_thread.iter().chain(late).collect();
        if needed.is_empty() || !survey.is_complete {
            return Ok(false);
        }
        let trailer = vec![0; trailer_size(data)?];
        let mut records = Vec::new();
        for (kind, body) in needed {
            let head = Head {
                kind: *kind,
                misc: MISC_USER,
                body_size: (body.len() + trailer.len()) as u16,
            };
            records.extend([&head.to_bytes()[..], body, &trailer].concat());
        }
        let copy = data.with_extension("mended");
        copy_with_records(data, survey, &[(survey.section.start, records)], &copy)?;
        fs::rename(copy, data).map(|()| true)
    }
}

fn trailer_size(data: &Path) -> io::Result<usize> {
    let (file, mut header, mut attributes) = (fs::File::open(data)?, [0; HEADER_SIZE], [0; 48]);
    file.read_exact_at(&mut header, 0)?;
    file.read_exact_at(&mut attributes, u64_at(&header, ATTRIBUTES_START))?;
    let has_trailer = u64_at(&attributes, FLAGS) & SAMPLE_ID_ALL != 0;
    let fields = (u64_at(&attributes, SAMPLE_TYPE) & TRAILER_FIELDS).count_ones();
    Ok(if has_trailer { 8 * fields as usize } else { 0 })
}

/// The process's mappings and the names of its threads, or nothing if it has ended.
fn records_of(pid: u32) -> Vec<Record> {
    let maps = fs::read(process::path(pid, "maps")).unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    let names = process::threads(pid).filter(|_| !maps.is_empty()).filter_map(|thread| {
        let name = process::status(thread)?.name;
        let mut body = [&pid.to_le_bytes(), &thread.to_le_bytes(), name.as_bytes()].concat();
        body.resize((body.len() + 1).next_multiple_of(8), 0);
        Some((COMM, body))
    });
    names.chain(maps.lines().filter_map(|line| Some((MMAP2, record_body(pid, line)?)))).collect()
}

/// For a line of `/proc/PID/maps`.
fn record_body(pid: u32, line: &str) -> Option<Vec<u8>> {
    let [addresses, rights, offset, device, inode, path] =
        line.splitn(6, ' ').collect::<Vec<_>>()[..]
    else {
        return None;
    };
    let hex = |digits| u64::from_str_radix(digits, 16).ok();
    let ((start, end), (major, minor)) = (addresses.split_once('-')?, device.split_once(':')?);
    let protections = [('r', libc::PROT_READ), ('w', libc::PROT_WRITE), ('x', libc::PROT_EXEC)];
    let protection: i32 =
        protections.iter().filter(|it| rights.contains(it.0)).map(|it| it.1).sum();
    let sharing = if rights.ends_with('s') { libc::MAP_SHARED } else { libc::MAP_PRIVATE };
    let words = [
        u64::from(pid) << 32 | u64::from(pid),
        hex(start)?,
        hex(end)? - hex(start)?,
        hex(offset)?,
        hex(minor)? << 32 | hex(major)?,
        inode.parse().ok()?,
        0,
        (sharing as u64) << 32 | protection as u64,
    ];
    let mut body: Vec<_> = words.into_iter().flat_map(u64::to_le_bytes).collect();
    body.extend(
        Some(path.trim_start()).filter(|path| !path.is_empty()).unwrap_or("//anon").bytes(),
    );
    body.resize((body.len() + 1).next_multiple_of(8), 0);
    Some(body)
}
