//! Saving what `perf record -o -` writes as an ordinary perf.data, with its stacks trimmed on the way.
//!
//! ```text
//!     the pipe    | attributes and ids | features | the other records |
//!     the file    | header | ids | attributes | the other records | table | features |
//! ```

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom, Write};

use super::format::{
    ATTRIBUTES, DATA_START, END_OF_ROUND, FEATURE, FEATURES, HEADER_SIZE, Head, MAGIC, OPAQUE,
    PIPE_HEADER_SIZE, SAMPLE, u64_at,
};
use super::trim::Trimmer;

/// An event has an id for each thread on each CPU, and in a pipe one record of 64 KB must hold those
/// of all events.
pub const MOST_IDS: usize = 2048;
const BUFFER_SIZE: usize = 1 << 18;
/// A larger round is taken in parts, which may be trimmed less.
const LARGEST_ROUND: u64 = 16 << 20;

/// Where something is in the file: its offset and its size.
type Section = [u64; 2];

pub fn save(pipe: impl Read, file: File) -> io::Result<()> {
    let (mut records, mut out) = (records(pipe)?.peekable(), BufWriter::new(file));
    let mut events = Vec::new();
    while let Some(Ok(event)) = records.next_if(|it| it.as_ref().is_ok_and(Record::is_event)) {
        events.push(event.body);
    }
    // As in perf's own file, a header with no data stands for a recording that has not ended.
    out.write_all(&[MAGIC, &[0; HEADER_SIZE - MAGIC.len()]].concat())?;
    let attributes = write_attributes(&events, &mut out)?;

    // Any other event is the one that perf adds to collect mappings, which has no samples.
    let mut trimmer = Trimmer::new(events.first().ok_or(io::ErrorKind::UnexpectedEof)?);
    let (start, mut features) = (out.stream_position()?, BTreeMap::new());
    // A `ForkReader` needs this before the recording has ended.
    out.seek(SeekFrom::Start(DATA_START as u64))?;
    write_words([start], &mut out)?;
    out.seek(SeekFrom::Start(start))?;
    while records.peek().is_some() {
        // In a round perf empties each CPU's buffer in turn, so a sample may come before the mapping
        // or the fork that it follows.
        let mut round = next_round(&mut records)?;
        round.iter().for_each(|Record { head, body }| trimmer.note(*head, body));
        for Record { head, body } in &mut round {
            if head.kind == FEATURE {
                // The last has no content, and only marks the end.
                let content = body.get(8..).filter(|content| !content.is_empty());
                features.extend(content.map(|content| (u64_at(body, 0), content.to_vec())));
                continue;
            } else if head.kind == SAMPLE {
                trimmer.trim(body);
            }
            out.write_all(&Head { body_size: body.len() as u16, ..*head }.to_bytes())?;
            out.write_all(body)?;
        }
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

struct Record {
    head: Head,
    body: Vec<u8>,
}

impl Record {
    fn read(pipe: &mut impl Read) -> io::Result<Self> {
        let head = Head::read(pipe)?;
        if OPAQUE.contains(&head.kind) {
            return Err(unknown());
        }
        let mut body = vec![0; head.body_size.into()];
        pipe.read_exact(&mut body).map(|()| Self { head, body })
    }

    fn is_event(&self) -> bool {
        self.head.kind == ATTRIBUTES
    }
}

fn records(pipe: impl Read) -> io::Result<impl Iterator<Item = io::Result<Record>>> {
    let mut pipe = BufReader::with_capacity(BUFFER_SIZE, pipe);
    let mut header = [0; PIPE_HEADER_SIZE as usize];
    pipe.read_exact(&mut header)?;
    if !header.starts_with(MAGIC) || u64_at(&header, 8) != PIPE_HEADER_SIZE {
        return Err(unknown());
    }
    // If the pipe ends inside a record, perf has died, which its status tells.
    Ok(std::iter::from_fn(move || match Record::read(&mut pipe) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => None,
        read => Some(read),
    }))
}

fn next_round(records: impl Iterator<Item = io::Result<Record>>) -> io::Result<Vec<Record>> {
    let (mut round, mut size) = (Vec::new(), 0);
    for record in records {
        let Record { head, body } = record?;
        size += head.record_size();
        round.push(Record { head, body });
        if head.kind == END_OF_ROUND || size >= LARGEST_ROUND {
            break;
        }
    }
    Ok(round)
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
    io::Error::new(
        io::ErrorKind::InvalidData,
        "perf wrote it in a format that perftramp does not know",
    )
}
