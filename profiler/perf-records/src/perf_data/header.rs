//! What a perf.data file says besides its records: its events, and the build ids of the files that it
//! refers to. A file has them in sections. What perf writes to a pipe has them in its first records.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use common::fields::u64_at;
use log::debug;

use super::attributes::Attributes;
use super::features;
use super::format::*;
use crate::record::Record;

/// The most that is read of all sections together.
const MAX_SECTION_BYTES: u64 = 64 << 20;
const MAX_EVENTS: usize = 4096;

#[derive(Clone)]
pub struct Description {
    pub attributes: Attributes,
    /// The ids that its records can have, as bytes.
    pub ids: Vec<u8>,
    pub name: Option<Vec<u8>>,
}

#[derive(Clone, Copy)]
pub enum DataEnd {
    At(u64),
    /// As in what perf writes to a pipe.
    EndOfFile,
    /// perf is still writing the file, or was killed.
    NotWritten,
}

#[derive(Clone)]
pub struct Header {
    pub events: Vec<Description>,
    pub data_start: u64,
    pub data_end: DataEnd,
    /// The build ids, and the kernel's release.
    pub identities: Vec<Record>,
    pub perf_command: Vec<OsString>,
    /// Whether it lists any of the optional sections, which perf calls features.
    pub has_features: bool,
}

/// Names the part of a file that is missing or makes no sense.
#[derive(Clone, Copy)]
struct Damaged(&'static str);

/// Reads parts of a file, up to a limit for all of them.
struct Sections<'a> {
    file: &'a File,
    allowance: u64,
}

impl Sections<'_> {
    fn read(&mut self, offset: u64, size: u64) -> Option<Vec<u8>> {
        if size > self.allowance {
            debug!("the {size} bytes at offset {offset} of the recording are too many to read");
            return None;
        }
        self.allowance -= size;

        let mut bytes = vec![0; size as usize];
        if let Err(error) = self.file.read_exact_at(&mut bytes, offset) {
            debug!("cannot read {size} bytes at offset {offset} of the recording: {error}");
            return None;
        }
        Some(bytes)
    }

    /// Reads the section that `bytes` describe at `offset`.
    fn follow(&mut self, bytes: &[u8], offset: usize) -> Option<Vec<u8>> {
        self.read(u64_at(bytes, offset)?, u64_at(bytes, offset + 8)?)
    }

    /// A record's head and body, and the offset of the next record.
    fn record_at(&mut self, offset: u64) -> Option<(Head, Vec<u8>, u64)> {
        let head = Head::parse(&self.read(offset, Head::SIZE as u64)?)?;
        let body = self.read(offset, head.size.into())?.split_off(Head::SIZE);
        let end = offset.checked_add(head.size.into())?.checked_add(head.payload_size(&body))?;
        Some((head, body, end))
    }
}

impl Header {
    /// The error says how the file is damaged.
    pub fn read(file: &File) -> io::Result<Self> {
        let mut sections = Sections { file, allowance: MAX_SECTION_BYTES };
        let cut_off = || io::Error::other("its end is cut off");
        let start = sections.read(0, PIPE_HEADER_SIZE).ok_or_else(cut_off)?;
        let mut header = Self {
            events: Vec::new(),
            data_start: PIPE_HEADER_SIZE,
            data_end: DataEnd::EndOfFile,
            identities: Vec::new(),
            perf_command: Vec::new(),
            has_features: false,
        };
        // What has been read before a damaged part is kept, because the records may still be of use.
        if u64_at(&start, OWN_SIZE_OFFSET) != Some(PIPE_HEADER_SIZE) {
            let fields = sections.read(0, HEADER_SIZE).ok_or_else(cut_off)?;
            if let Err(Damaged(part)) = header.read_sections(&fields, &mut sections) {
                debug!("the recording's {part} cannot be read");
            }
        }
        // Some versions of `perf inject` leave these records in a file that they make from a pipe.
        if header.events.is_empty()
            && let Err(Damaged(part)) = header.read_first_records(&mut sections)
        {
            debug!("the recording's {part} cannot be read");
        }

        match header.events.len() {
            1..=MAX_EVENTS => Ok(header),
            _ => Err(io::Error::other("its list of events cannot be read")),
        }
    }

    fn read_sections(&mut self, fields: &[u8], sections: &mut Sections) -> Result<(), Damaged> {
        let field = |offset| u64_at(fields, offset).ok_or(Damaged("header"));
        let size = field(DATA_SIZE_OFFSET)?;
        self.data_start = field(DATA_OFFSET)?;
        let end = self.data_start.saturating_add(size);
        self.data_end = if size == 0 { DataEnd::NotWritten } else { DataEnd::At(end) };

        let entry_size = field(ATTRIBUTE_SIZE_OFFSET)? as usize;
        let entries = sections.follow(fields, ATTRIBUTES_OFFSET);
        let entries = entries.ok_or(Damaged("list of events"))?;
        if entry_size <= SECTION_SIZE {
            return Err(Damaged("list of events"));
        }
        for entry in entries.chunks_exact(entry_size) {
            let ids = sections.follow(entry, entry_size - SECTION_SIZE);
            let ids = ids.ok_or(Damaged("list of event ids"))?;
            let (attributes, _) = Attributes::split_from(entry).ok_or(Damaged("list of events"))?;
            self.events.push(Description { attributes, ids, name: None });
        }

        // perf writes the features last, after the records.
        if size != 0 {
            self.read_features(field(FEATURE_BITS_OFFSET)?, end, sections)?;
        }
        Ok(())
    }

    /// The table of features has an entry for each of the `bits` that is set.
    fn read_features(
        &mut self,
        bits: u64,
        table_offset: u64,
        sections: &mut Sections,
    ) -> Result<(), Damaged> {
        self.has_features = bits != 0;
        let table_size = u64::from(bits.count_ones()) * SECTION_SIZE as u64;
        let table = sections.read(table_offset, table_size).ok_or(Damaged("table of features"))?;

        let wanted = [
            FEATURE_BUILD_IDS,
            FEATURE_KERNEL_RELEASE,
            FEATURE_EVENT_DESCRIPTIONS,
            FEATURE_COMMAND_LINE,
        ];
        for feature in wanted {
            let bit = 1 << feature;
            if bits & bit != 0 {
                let index = (bits & (bit - 1)).count_ones() as usize;
                let content = sections.follow(&table, index * SECTION_SIZE);
                self.add_feature(feature, &content.ok_or(Damaged("features"))?);
            }
        }
        Ok(())
    }

    /// Reads up to the first record that is the kernel's, or is compressed.
    fn read_first_records(&mut self, sections: &mut Sections) -> Result<(), Damaged> {
        let damaged = Damaged("first records");
        let mut offset = self.data_start;
        loop {
            let (head, body, next_offset) = sections.record_at(offset).ok_or(damaged)?;
            match head.kind {
                ATTRIBUTES => {
                    let (attributes, ids) = Attributes::split_from(&body).ok_or(damaged)?;
                    self.events.push(Description { attributes, ids: ids.into(), name: None });
                }
                FEATURE => {
                    let (feature, content) = body.split_first_chunk().ok_or(damaged)?;
                    self.add_feature(u64::from_le_bytes(*feature), content);
                }
                kind if kind < ATTRIBUTES || COMPRESSED.contains(&kind) => return Ok(()),
                _ => {}
            }
            offset = next_offset;
        }
    }

    fn add_feature(&mut self, feature: u64, content: &[u8]) {
        match feature {
            FEATURE_BUILD_IDS => self.identities.extend(features::build_ids(content)),
            FEATURE_KERNEL_RELEASE => self.identities.extend(features::kernel_release(content)),
            FEATURE_COMMAND_LINE => self.perf_command.extend(features::command_line(content)),
            FEATURE_EVENT_DESCRIPTIONS => {
                for (event, name) in self.events.iter_mut().zip(features::event_names(content)) {
                    event.name = Some(name.into());
                }
            }
            _ => {}
        }
    }
}
