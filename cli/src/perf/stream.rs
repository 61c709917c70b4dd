//! Saving what `perf record -o -` writes as an ordinary perf.data, with its stacks trimmed on the way.
//!
//! ```text
//!     the pipe    | attributes and ids | features | the other records |
//!     the file    | header | ids | attributes | the other records | table | features |
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use super::format::{
    ATTRIBUTES, FEATURE, FEATURES, HEADER_SIZE, Head, MAGIC, OPAQUE, PIPE_HEADER_SIZE, SAMPLE,
    u64_at,
};
use super::trim::Trimmer;

/// An event has an id for each thread on each CPU, and in a pipe one record of 64 KB must hold those
/// of all events.
pub const MOST_IDS: usize = 2048;
const BUFFER_SIZE: usize = 1 << 18;

/// Where something is in the file: its offset and its size.
type Section = [u64; 2];

pub fn save(pipe: impl Read, file: File) -> io::Result<()> {
    let (mut records, mut out) = (Records::new(pipe)?, BufWriter::new(file));
    let (mut events, mut next) = (Vec::new(), records.next()?);
    while next.is_some_and(|head| head.kind == ATTRIBUTES) {
        events.push(records.body.clone());
        next = records.next()?;
    }
    // As in perf's own file, a header with no data stands for a recording that has not ended.
    out.write_all(&[MAGIC, &[0; HEADER_SIZE - MAGIC.len()]].concat())?;
    let attributes = write_attributes(&events, &mut out)?;

    // Any other event is the one that perf adds to collect mappings, which has no samples.
    let mut trimmer = Trimmer::new(events.first().ok_or(io::ErrorKind::UnexpectedEof)?);
    let (start, mut features) = (out.stream_position()?, BTreeMap::new());
    while let Some(head) = next {
        let body = &mut records.body;
        if head.kind == FEATURE {
            // The last has no content, and only marks the end.
            let content = body.get(8..).filter(|content| !content.is_empty());
            features.extend(content.map(|content| (u64_at(body, 0), content.to_vec())));
        } else {
            if head.kind == SAMPLE {
                trimmer.trim(body);
            } else {
                trimmer.note(head, body);
            }
            out.write_all(&Head { body_size: body.len() as u16, ..head }.to_bytes())?;
            out.write_all(body)?;
        }
        next = records.next()?;
    }
    let data = [start, out.stream_position()? - start];
    let bitmap = write_features(&features, &mut out)?;

    let attribute_size = attributes[1] / events.len() as u64;
    out.rewind()?;
    out.write_all(MAGIC)?;
    // The third section is no longer used.
    write_words(
        [[HEADER_SIZE as u64, attribute_size], attributes, data, [0; 2]].concat(),
        &mut out,
    )?;
    out.write_all(&bitmap)?;
    out.flush()
}

struct Records<R> {
    pipe: BufReader<R>,
    /// Of the record that was read last.
    body: Vec<u8>,
}

impl<R: Read> Records<R> {
    fn new(pipe: R) -> io::Result<Self> {
        let mut pipe = BufReader::with_capacity(BUFFER_SIZE, pipe);
        let mut header = [0; PIPE_HEADER_SIZE as usize];
        pipe.read_exact(&mut header)?;
        let is_known = header.starts_with(MAGIC) && u64_at(&header, 8) == PIPE_HEADER_SIZE;
        is_known.then_some(Self { pipe, body: Vec::new() }).ok_or_else(unknown)
    }

    /// If the pipe ends inside a record, perf has died, which its status tells.
    fn next(&mut self) -> io::Result<Option<Head>> {
        let read = Head::read(&mut self.pipe).and_then(|head| {
            self.body.resize(head.body_size.into(), 0);
            self.pipe.read_exact(&mut self.body).map(|()| head)
        });
        match read {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
            Ok(head) if OPAQUE.contains(&head.kind) => Err(unknown()),
            read => read.map(Some),
        }
    }
}

/// Each of `events` is a `struct perf_event_attr`, which states its own size, and then ids.
fn write_attributes(events: &[Vec<u8>], out: &mut BufWriter<File>) -> io::Result<Section> {
    let mut table = Vec::new();
    for event in events {
        let size = (u64_at(event, 0) >> 32) as usize;
        let (attributes, ids) = event.split_at_checked(size).ok_or_else(unknown)?;
        table.extend(attributes);
        write_words(write_section(ids, out)?, &mut table)?;
    }
    write_section(&table, out)
}

/// Returns the header's bitmap.
fn write_features(
    features: &BTreeMap<u64, Vec<u8>>,
    out: &mut BufWriter<File>,
) -> io::Result<Vec<u8>> {
    let mut bitmap = vec![0; FEATURES.len()];
    let mut offset = out.stream_position()? + (features.len() * size_of::<Section>()) as u64;
    for (&number, content) in features {
        *bitmap.get_mut(number as usize / 8).ok_or_else(unknown)? |= 1 << (number % 8);
        write_words([offset, content.len() as u64], out)?;
        offset += content.len() as u64;
    }
    features.values().try_for_each(|content| out.write_all(content)).map(|()| bitmap)
}

fn write_section(content: &[u8], out: &mut BufWriter<File>) -> io::Result<Section> {
    let section = [out.stream_position()?, content.len() as u64];
    out.write_all(content).map(|()| section)
}

fn write_words(words: impl IntoIterator<Item = u64>, out: &mut impl Write) -> io::Result<()> {
    words.into_iter().try_for_each(|word| out.write_all(&word.to_le_bytes()))
}

fn unknown() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "perf's output is not understood")
}
