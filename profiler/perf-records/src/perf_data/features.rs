//! Reading the optional sections of a perf.data file, which perf calls features. A list ends before its first damaged
//! entry.

use std::ffi::{OsStr, OsString};
use std::iter::from_fn;
use std::os::unix::ffi::OsStrExt;

use common::fields::{u32_at, u64_at};
use linux_perf_data::linux_perf_event_reader::constants::PERF_RECORD_MISC_BUILD_ID_SIZE;

use super::format::{Head, terminated};
use crate::parsing::MAX_BUILD_ID_BYTES;
use crate::record::Record;

/// In the body of a record of a build id, the offsets of the id and of the path.
const BUILD_ID_OFFSET: usize = 4;
const BUILD_ID_PATH_OFFSET: usize = 28;

/// These records have a head, but no type.
pub fn build_ids(mut content: &[u8]) -> impl Iterator<Item = Record> {
    from_fn(move || {
        let head = u64_at(content, 0)?;
        let misc = (head >> 32) as u16;
        let size = (head >> 48) as usize;
        let (record, rest) = content.split_at_checked(size)?;
        content = rest;
        parse_build_id(misc, record.get(Head::SIZE..)?)
    })
}

pub fn parse_build_id(misc: u16, body: &[u8]) -> Option<Record> {
    let room = body.get(BUILD_ID_OFFSET..BUILD_ID_PATH_OFFSET)?;
    let has_size = misc & PERF_RECORD_MISC_BUILD_ID_SIZE != 0;
    let size = if has_size { usize::from(room[MAX_BUILD_ID_BYTES]) } else { MAX_BUILD_ID_BYTES };
    let path = OsStr::from_bytes(terminated(&body[BUILD_ID_PATH_OFFSET..])).into();
    Some(Record::BuildId { path, id: room[..size.min(MAX_BUILD_ID_BYTES)].into() })
}

pub fn kernel_release(content: &[u8]) -> Option<Record> {
    let (release, _) = split_text(content)?;
    Some(Record::KernelRelease(String::from_utf8_lossy(release).into()))
}

/// The words follow their number.
pub fn command_line(content: &[u8]) -> Vec<OsString> {
    let mut words = Vec::new();
    let mut rest = content.get(4..).unwrap_or_default();
    while let Some((word, after)) = split_text(rest) {
        words.push(OsStr::from_bytes(word).into());
        rest = after;
    }
    words
}

/// After the number of events and the size of their attributes, each has its attributes, the number of its ids, its
/// name, and the ids.
pub fn event_names(content: &[u8]) -> impl Iterator<Item = &[u8]> {
    let attribute_size = u32_at(content, 4).unwrap_or(0) as usize;
    let mut rest = content.get(8..).unwrap_or_default();
    from_fn(move || {
        let id_count = u32_at(rest, attribute_size)? as usize;
        let (name, after) = split_text(&rest[attribute_size + 4..])?;
        rest = after.get(8 * id_count..).unwrap_or_default();
        Some(name)
    })
}

/// The text that `bytes` start with, and what follows it. A text has its size before it, and is padded with zeros.
fn split_text(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let size = u32_at(bytes, 0)? as usize;
    let (padded, rest) = bytes[4..].split_at_checked(size)?;
    Some((terminated(padded), rest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_keeps_the_entries_before_a_damaged_one() {
        let words = b"\x03\0\0\0\x08\0\0\0perf\0\0\0\0\x04\0\0\0top\0\x40\0\0\0cut";
        assert_eq!(command_line(words), ["perf", "top"]);

        let events =
            b"\x02\0\0\0\x02\0\0\0AA\x01\0\0\0\x04\0\0\0cpu\0IDIDIDIDAA\0\0\0\0\x40\0\0\0cut";
        assert_eq!(event_names(events).collect::<Vec<_>>(), [b"cpu"]);
    }
}
