//! One quick pass over a perf.data file, for what must be known before perf reads it: whether it is
//! whole, how long the work will be, and what it needs first.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Stdio;

use anyhow::{Result, anyhow, bail, ensure};
use cpython_layout::is_interpreter_name;
use protocol::files::{FileKind, HOOK_SUSPENDED_MEMFD};

use super::Perf;
use super::format::{
    ATTRIBUTES_START, BEFORE_THREAD, COMM, DATA_SIZE, DATA_START, FORK, HEADER_SIZE, Head,
    LOST_SAMPLES, MAGIC, MISC_FILTERED, MMAP, MMAP2, Mapping, OPAQUE, PIPE_HEADER_SIZE, SAMPLE,
    SAMPLE_TYPE, pid_in, u64_at,
};
use crate::signals;
use crate::text::quoted;

#[derive(Default)]
pub struct Survey {
    /// False for a compressed, piped or multi-file recording, of which the rest may say nothing.
    pub is_complete: bool,
    pub section: Range<u64>,
    pub samples: u64,
    /// The sum that newer perfs add at the end. The kernel's running reports miss each CPU's last loss.
    pub lost: u64,
    /// Every process that mapped something.
    pub processes: BTreeSet<u32>,
    /// Those that have a sample or have forked, and those whose name or start is on record.
    pub active: BTreeSet<u32>,
    pub described: BTreeSet<u32>,
    /// Those that mapped an interpreter, and those that mapped an image, a tree or a jitdump.
    pub interpreters: BTreeSet<u32>,
    pub with_names: BTreeSet<u32>,
    /// The names of the images, trees and jitdumps that they mapped.
    pub mapped_files: BTreeSet<String>,
    /// The jitdumps that `perf inject` has yet to read.
    pub dumps: BTreeSet<String>,
    /// Whether deep mode was on.
    pub saw_tree: bool,
    /// Whether the runtime has taken its hook out, for a thread that had no stack left.
    pub saw_hook_removed: bool,
    /// Each exec in a process that had mappings before: the record's offset, and its body.
    pub execs: Vec<(u64, Vec<u8>)>,
}

pub fn damaged(path: &Path, how: impl Display) -> anyhow::Error {
    anyhow!("{} is damaged: {how}; copy or record it again", quoted(path))
}

pub fn survey(path: &Path) -> Result<Survey> {
    let unreadable = |error: io::Error| {
        anyhow!("cannot read {}: {error}; name a file that `perf record` wrote", quoted(path))
    };
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if metadata.is_dir() && path.join("data").is_file() {
        return Ok(Survey::default());
    }
    ensure!(metadata.is_file(), unreadable(io::Error::other("it is not a regular file")));
    let mut file = BufReader::with_capacity(1 << 16, File::open(path).map_err(unreadable)?);
    let mut header = Vec::new();
    file.by_ref().take(HEADER_SIZE as u64).read_to_end(&mut header).map_err(unreadable)?;
    ensure!(header.starts_with(MAGIC), unreadable(io::Error::other("it is not a perf recording")));
    if u64_at(&header, 8) == PIPE_HEADER_SIZE {
        return Ok(Survey::default());
    }
    let (start, size) = (u64_at(&header, DATA_START), u64_at(&header, DATA_SIZE));
    if header.len() < HEADER_SIZE || start.saturating_add(size) > metadata.len() {
        bail!(damaged(path, "its end is cut off"));
    }
    ensure!(size > 0, damaged(path, "perf record is still writing it, or was killed"));
    file.seek(SeekFrom::Start(start))?;
    let mut attributes = [0; SAMPLE_TYPE + 8];
    _ = file.get_ref().read_exact_at(&mut attributes, u64_at(&header, ATTRIBUTES_START));
    let pid_offset = 8 * (u64_at(&attributes, SAMPLE_TYPE) & BEFORE_THREAD).count_ones() as u16;
    read_records(&mut file, start..start + size, pid_offset, path)
}

/// Adds the processes and their files to a survey that is not complete, by having perf read the file.
pub fn add_mappings_from_perf(perf: &Perf, path: &Path, survey: &mut Survey) -> io::Result<()> {
    let mut command = perf.command();
    command.args(["script", "--force", "--show-mmap-events", "-F", "pid", "-i"]).arg(path);
    let output = command.stderr(Stdio::null()).output()?;
    // A line is `PID PERF_RECORD_MMAP2 PID/TID: [ADDRESSES]: PERMISSIONS PATH`.
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let Some((pid, mapping)) = line.split_once(" PERF_RECORD_MMAP") else { continue };
        survey.processes.extend(pid.trim().parse::<u32>().ok());
        let name = mapping.rsplit('/').next().filter(|name| FileKind::parse(name).is_some());
        survey.mapped_files.extend(name.map(str::to_owned));
    }
    Ok(())
}

/// `pid_offset` is where a sample has its process id.
fn read_records(
    file: &mut BufReader<File>,
    section: Range<u64>,
    pid_offset: u16,
    path: &Path,
) -> Result<Survey> {
    let mut survey = Survey { section: section.clone(), ..Survey::default() };
    let (mut offset, mut body) = (section.start, Vec::new());
    // Records are in order only for each CPU, so an exec may come before its fork or an earlier exec.
    let (mut reborn, mut execed) = (BTreeSet::new(), BTreeSet::new());
    while offset < section.end {
        signals::check()?;
        let head = Head::read(file).ok().filter(|it| offset + it.record_size() <= section.end);
        let Some(head @ Head { kind, misc, body_size }) = head else {
            bail!(damaged(path, format_args!("there is no valid record at byte {offset}")));
        };
        if OPAQUE.contains(&kind) {
            survey.execs.clear();
            return Ok(survey);
        }
        let needed = match kind {
            MMAP | MMAP2 | COMM | FORK | LOST_SAMPLES => body_size,
            SAMPLE => body_size.min(pid_offset + 8),
            _ => 0,
        };
        body.resize(needed.into(), 0);
        file.read_exact(&mut body)?;
        file.seek_relative((body_size - needed).into())?;
        survey.described.extend((kind == COMM || head.is_fork(&body)).then(|| pid_in(&body)));
        match kind {
            SAMPLE => {
                survey.samples += 1;
                // The kernel gives no id for a process that has nearly finished exiting.
                let pid = u64_at(&body, pid_offset.into()) as i32;
                survey.active.extend((pid > 0).then_some(pid as u32));
            }
            LOST_SAMPLES if misc & MISC_FILTERED == 0 => {
                survey.lost = survey.lost.saturating_add(u64_at(&body, 0))
            }
            MMAP | MMAP2 => Mapping::parse(kind, &body).iter().for_each(|it| survey.note(it)),
            FORK if head.is_fork(&body) => {
                reborn.insert(pid_in(&body));
                survey.active.insert((u64_at(&body, 0) >> 32) as u32);
            }
            COMM if head.is_exec() => {
                let pid = pid_in(&body);
                if !execed.insert(pid) || survey.processes.contains(&pid) {
                    reborn.insert(pid);
                }
                survey.execs.push((offset, body.clone()));
            }
            _ => {}
        }
        offset += head.record_size();
    }
    survey.execs.retain(|(_, body)| reborn.contains(&pid_in(body)));
    survey.is_complete = true;
    Ok(survey)
}

impl Survey {
    fn note(&mut self, mapping: &Mapping) {
        self.processes.insert(mapping.pid);
        let memfd = mapping.path.strip_prefix("/memfd:").unwrap_or_default();
        self.saw_hook_removed |= memfd.as_bytes().starts_with(HOOK_SUSPENDED_MEMFD.to_bytes());
        let parsed = FileKind::parse(mapping.file_name());
        self.mapped_files.extend(parsed.map(|_| mapping.file_name().to_owned()));
        self.with_names.extend(parsed.map(|_| mapping.pid));
        self.interpreters.extend(is_interpreter_name(mapping.file_name()).then_some(mapping.pid));
        match parsed {
            Some((FileKind::CallTree, _)) => self.saw_tree = true,
            // A child that inherits its parent's dump does not own it.
            Some((FileKind::JitDump, owner)) if owner == mapping.pid => {
                self.dumps.insert(mapping.path.to_string());
            }
            _ => {}
        }
    }
}
