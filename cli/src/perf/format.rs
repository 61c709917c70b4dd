//! The parts of perf's file format that we read or write ourselves: see
//! `tools/perf/Documentation/perf.data-file-format.txt` and `include/uapi/linux/perf_event.h` in Linux.

use std::borrow::Cow;
use std::io::{self, Read};
use std::ops::Range;

pub const MAGIC: &[u8] = b"PERFILE2";
pub const HEADER_SIZE: usize = 104;
/// The size of the header of what `perf record -o -` writes.
pub const PIPE_HEADER_SIZE: u64 = 16;
/// Where the header has the start of the events' attributes.
pub const ATTRIBUTES_START: usize = 24;
/// The offset of `sample_type` in those attributes, and its bits for the fields before a sample's process id.
pub const SAMPLE_TYPE: usize = 24;
pub const BEFORE_THREAD: u64 = 1 << 16 | 1;
/// Where the header has the start and the size of the data section, and the bitmap of the features.
/// A table follows the data, with the offset and the size of each feature's section.
pub const DATA_START: usize = 40;
pub const DATA_SIZE: usize = 48;
pub const FEATURES: Range<usize> = 72..HEADER_SIZE;

pub const MMAP: u32 = 1;
pub const COMM: u32 = 3;
pub const EXIT: u32 = 4;
pub const FORK: u32 = 7;
pub const SAMPLE: u32 = 9;
pub const MMAP2: u32 = 10;
pub const LOST_SAMPLES: u32 = 13;
pub const END_OF_ROUND: u32 = 68;
/// These two stand in a pipe for the sections of a file.
pub const ATTRIBUTES: u32 = 64;
pub const FEATURE: u32 = 80;
/// Records that hide others, or that are followed by bytes which their size leaves out.
pub const OPAQUE: [u32; 4] = [66, 71, 81, 83];

/// In a COMM: the name comes from an exec. In a FORK: the child inherits no mappings.
pub const MISC_EXEC: u16 = 1 << 13;
/// In a LOST_SAMPLES: the user's own filter dropped them.
pub const MISC_FILTERED: u16 = 1 << 15;

/// The start of each record.
#[derive(Clone, Copy)]
pub struct Head {
    pub kind: u32,
    pub misc: u16,
    pub body_size: u16,
}

impl Head {
    pub const SIZE: u16 = 8;

    pub fn read(input: &mut impl Read) -> io::Result<Self> {
        let mut bytes = [0; Self::SIZE as usize];
        input.read_exact(&mut bytes)?;
        let word = u64::from_le_bytes(bytes);
        let body_size = ((word >> 48) as u16).checked_sub(Self::SIZE);
        let body_size = body_size.ok_or(io::ErrorKind::InvalidData)?;
        Ok(Self { kind: word as u32, misc: (word >> 32) as u16, body_size })
    }

    /// Whether the record is of a true fork: not of a new thread, which has its parent's process id,
    /// nor one that perf has made up for a process that was already running.
    pub fn is_fork(self, body: &[u8]) -> bool {
        let parent = (u64_at(body, 0) >> 32) as u32;
        self.kind == FORK && self.misc & MISC_EXEC == 0 && pid_in(body) != parent
    }

    pub fn is_exec(self) -> bool {
        self.kind == COMM && self.misc & MISC_EXEC != 0
    }

    pub fn record_size(self) -> u64 {
        u64::from(Self::SIZE) + u64::from(self.body_size)
    }

    pub fn to_bytes(self) -> [u8; Self::SIZE as usize] {
        (u64::from(self.kind) | u64::from(self.misc) << 32 | self.record_size() << 48).to_le_bytes()
    }
}

pub struct Mapping<'a> {
    pub pid: u32,
    pub addresses: Range<u64>,
    pub path: Cow<'a, str>,
}

impl<'a> Mapping<'a> {
    /// `None` for a record of another kind.
    pub fn parse(kind: u32, body: &'a [u8]) -> Option<Self> {
        let path = match kind {
            MMAP => body.get(32..)?,
            MMAP2 => body.get(64..)?,
            _ => return None,
        };
        let (start, length) = (u64_at(body, 8), u64_at(body, 16));
        Some(Self {
            pid: pid_in(body),
            addresses: start..start.saturating_add(length),
            path: String::from_utf8_lossy(path.split(|&byte| byte == 0).next()?),
        })
    }

    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// The process of a mapping, a COMM, a FORK or an EXIT.
pub fn pid_in(body: &[u8]) -> u32 {
    u64_at(body, 0) as u32
}

/// Zero past the end.
pub fn u64_at(bytes: &[u8], offset: usize) -> u64 {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).map_or(0, |it| u64::from_le_bytes(*it))
}
