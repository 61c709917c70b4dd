//! One quick pass over a perf.data file, for what must be known before perf reads it: whether it is
//! whole, how long the work will be, and what it needs first. The layout is that of
//! `tools/perf/Documentation/perf.data-file-format.txt` in Linux.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow, bail, ensure};

use crate::text::quoted;
use crate::{leftovers, signals};

pub const HEADER_SIZE: usize = 104;
/// Where the header has the size of the data section, and the bitmap of the sections that follow it.
pub const DATA_SIZE: Range<usize> = 48..56;
pub const FEATURES: Range<usize> = 72..104;
/// The size of the header of what `perf record -o -` writes.
const PIPE_HEADER_SIZE: u64 = 16;

const MMAP: u32 = 1;
const COMM: u32 = 3;
pub const FORK: u32 = 7;
const SAMPLE: u32 = 9;
const MMAP2: u32 = 10;
const LOST_SAMPLES: u32 = 13;
/// Records that hide others, or that are followed by bytes which their size leaves out.
const OPAQUE: [u32; 3] = [71, 81, 83];
/// In a COMM: the name comes from an exec. In a FORK: the child inherits no mappings.
pub const MISC_EXEC: u16 = 1 << 13;

/// In a LOST_SAMPLES: the user's own filter dropped them.
const MISC_FILTERED: u16 = 1 << 15;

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
    /// The jitdumps that `perf inject` has yet to read.
    pub dumps: BTreeSet<String>,
    /// Whether deep mode was on.
    pub saw_tree: bool,
    /// Each exec in a process that had mappings before: the record's offset, and its body.
    pub execs: Vec<(u64, Vec<u8>)>,
}

pub fn damaged(path: &Path, how: impl Display) -> anyhow::Error {
    anyhow!("{} is damaged: {how}; copy or record it again", quoted(path))
}

pub fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |it| u64::from_le_bytes(*it))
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
    ensure!(header.starts_with(b"PERFILE2"), unreadable(io::Error::other("it is no recording")));
    if u64_at(&header, 8) == PIPE_HEADER_SIZE {
        return Ok(Survey::default());
    }
    let (start, size) = (u64_at(&header, 40), u64_at(&header, DATA_SIZE.start));
    if header.len() < HEADER_SIZE || start.saturating_add(size) > metadata.len() {
        bail!(damaged(path, "its end is cut off"));
    }
    ensure!(size > 0, damaged(path, "perf record is still writing it, or was killed"));
    file.seek(SeekFrom::Start(start))?;
    read_records(&mut file, start..start + size, path)
}

fn read_records(file: &mut BufReader<File>, section: Range<u64>, path: &Path) -> Result<Survey> {
    let mut survey = Survey { section: section.clone(), ..Survey::default() };
    let (mut offset, mut body) = (section.start, Vec::new());
    // Records are in order only for each CPU, so an exec may come before its fork or an earlier exec.
    let (mut reborn, mut execed) = (BTreeSet::new(), BTreeSet::new());
    let pid_in = |body: &[u8]| u64_at(body, 0) as u32;
    while offset < section.end {
        signals::check()?;
        let mut head = [0; 8];
        let fits = file.read_exact(&mut head).is_ok();
        let head = u64::from_le_bytes(head);
        let (kind, misc, size) = (head as u32, (head >> 32) as u16, head >> 48);
        if !fits || size < 8 || offset + size > section.end {
            bail!(damaged(path, format_args!("there is no record at byte {offset}")));
        }
        if OPAQUE.contains(&kind) {
            survey.execs.clear();
            return Ok(survey);
        }
        if [MMAP, MMAP2, COMM, FORK, LOST_SAMPLES].contains(&kind) {
            body.resize(size as usize - 8, 0);
            file.read_exact(&mut body)?;
        } else {
            file.seek_relative(size as i64 - 8)?;
        }
        match kind {
            SAMPLE => survey.samples += 1,
            LOST_SAMPLES if misc & MISC_FILTERED == 0 => {
                survey.lost = survey.lost.saturating_add(u64_at(&body, 0))
            }
            MMAP => survey.note_mapping(pid_in(&body), body.get(32..)),
            MMAP2 => survey.note_mapping(pid_in(&body), body.get(64..)),
            FORK if misc & MISC_EXEC == 0
                && pid_in(&body) != pid_in(body.get(4..).unwrap_or(&[])) =>
            {
                reborn.insert(pid_in(&body));
            }
            COMM if misc & MISC_EXEC != 0 => {
                let pid = pid_in(&body);
                if !execed.insert(pid) || survey.processes.contains(&pid) {
                    reborn.insert(pid);
                }
                survey.execs.push((offset, body.clone()));
            }
            _ => {}
        }
        offset += size;
    }
    survey.execs.retain(|(_, body)| reborn.contains(&pid_in(body)));
    survey.is_complete = true;
    Ok(survey)
}

impl Survey {
    fn note_mapping(&mut self, pid: u32, name: Option<&[u8]>) {
        self.processes.insert(pid);
        let path = name.and_then(|it| it.split(|&byte| byte == 0).next()).unwrap_or_default();
        let path = String::from_utf8_lossy(path);
        let name = path.rsplit('/').next().unwrap_or_default();
        match leftovers::process_of(name) {
            Some(_) if name.ends_with(".tree") => self.saw_tree = true,
            // A child that inherits its parent's dump does not own it.
            Some(owner) if name.ends_with(".dump") && owner == pid => {
                self.dumps.insert(path.into_owned());
            }
            _ => {}
        }
    }
}
