//! perf's own file format, perf.data: reading any of its forms, and writing the plainest.
//!
//! linux-perf-data puts the records in time order. It trusts the sizes that a file states, would decompress
//! without limit, and refuses one that has no end. So we read the `header` ourselves, and hand it only a
//! `checked_stream` of whole records. perf's `Documentation/perf.data-file-format.txt` has the format.

mod appendix;
mod attributes;
mod checked_stream;
mod decompression;
mod deferred;
mod erase;
mod features;
mod format;
mod header;
mod reader;
mod stack_end;
mod started_command;
mod writer;

pub use self::appendix::{append_profile, appended_profile};
pub use self::attributes::Attributes;
pub use self::checked_stream::{UNFINISHED, Writing};
pub use self::erase::erase_arguments_and_environment;
pub use self::format::MAGIC;
pub use self::reader::Recording;
pub use self::writer::Writer;

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use native_stacks::Registers;
    use proptest::prelude::*;

    use super::*;
    use crate::event::SoftwareEvent;
    use crate::kernel::Access;
    use crate::own_events::{EventSettings, Frequency};
    use crate::record::*;

    fn records() -> Vec<Record> {
        let mut registers = Registers::default();
        for register in 0..64 {
            registers.set(register, Some(100 + u64::from(register)));
        }
        let sample = RawSample {
            time: 9,
            pid: 1,
            tid: 2,
            weight: 7,
            addresses: vec![!0 << 20],
            deferred_cookie: None,
            registers: Some(registers),
            stack: vec![3; 16],
        };
        let identity = FileIdentity::Inode { major: 8, minor: 1, inode: 77 };
        vec![
            Record::KernelSymbol { name: b"_text".into(), address: !0 << 30, build_id: None },
            Record::Name { pid: 1, tid: 1, name: b"python".into(), is_exec: true },
            Record::Mapping(Mapping::new(1, 4096..8192, 0, true, b"/lib/a.so", identity).unwrap()),
            Record::Fork { pid: 1, tid: 2, parent_pid: 1, parent_tid: 1 },
            Record::Sample(Box::new(sample)),
            Record::Lost(5),
            Record::Exit { pid: 1, tid: 2 },
        ]
    }

    fn written() -> Vec<u8> {
        let settings = EventSettings {
            name: String::new(),
            event: SoftwareEvent::named("cpu-clock").unwrap(),
            frequency: Frequency::PerSecond(999),
            stack_copy: Some(8192),
            access: Access::UserAndKernel,
            buffer_kilobytes: 0,
            may_shrink_buffers: false,
        };
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut writer = Writer::new(file.reopen().unwrap(), settings.attributes()).unwrap();
        for record in &records() {
            writer.add(record).unwrap();
        }
        writer.flush().unwrap();
        std::fs::read(file).unwrap()
    }

    fn read(bytes: &[u8]) -> Option<(Vec<Record>, Option<String>)> {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        file.write_all(bytes).and_then(|()| file.rewind()).unwrap();
        let mut reader = Recording::open(file.path()).ok()?.read("cpu-clock").ok()?;
        Some((reader.by_ref().collect(), reader.damage()))
    }

    #[test]
    fn erasing_keeps_the_sections_and_the_records_before_one_that_it_cannot_clean() {
        let unknown_kind = 1000;
        let compressed = format::COMPRESSED[0];
        for kind in [unknown_kind, compressed] {
            let mut bytes = written();
            let clean_end = bytes.len();
            format::push_record(&mut bytes, kind, 0, b"hunter2\0");

            // The header gets the new size of the records, and a section with perf's command line.
            let data_start = common::fields::u64_at(&bytes, format::DATA_OFFSET).unwrap();
            let data_size = bytes.len() as u64 - data_start;
            bytes[format::DATA_SIZE_OFFSET..][..8].copy_from_slice(&data_size.to_le_bytes());
            let bits = 1_u64 << format::FEATURE_COMMAND_LINE;
            bytes[format::FEATURE_BITS_OFFSET..][..8].copy_from_slice(&bits.to_le_bytes());
            let section = b"\x02\0\0\0\x06\0\0\0record\x03\0\0\0app";
            bytes.extend(((bytes.len() + format::SECTION_SIZE) as u64).to_le_bytes());
            bytes.extend((section.len() as u64).to_le_bytes());
            bytes.extend(section);

            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, &bytes).unwrap();
            assert!(erase_arguments_and_environment(file.path()).unwrap().is_some());

            let erased = std::fs::read(&file).unwrap();
            assert!(!erased[clean_end..].windows(7).any(|text| text == b"hunter2"));
            assert_eq!(read(&erased), Some((records(), None)));
            assert_eq!(Recording::open(file.path()).unwrap().command(), ["app"]);
        }
    }

    #[test]
    fn what_is_written_is_read_back() {
        assert_eq!(read(&written()), Some((records(), None)));
    }

    #[test]
    fn a_file_that_is_cut_off_gives_its_whole_records() {
        let whole = written();
        let (read, damage) = read(&whole[..whole.len() - 20]).unwrap();
        assert_eq!((&read[..], damage.as_deref()), (&records()[..6], Some("its end is cut off")));
    }

    /// A file like the `written` one, whose `records` are compressed and cut into pieces of that size.
    fn compressed(records: &[u8], piece_size: usize) -> Vec<u8> {
        let mut stream = Vec::with_capacity(zstd_safe::compress_bound(records.len()));
        zstd_safe::compress(&mut stream, records, 1).unwrap();

        let mut bytes = written();
        let data_start = common::fields::u64_at(&bytes, format::DATA_OFFSET).unwrap();
        bytes.truncate(data_start as usize);
        for (piece, index) in stream.chunks(piece_size).zip(0..) {
            let padded = [&(piece.len() as u64).to_le_bytes(), piece, &[0; 3]].concat();
            let body = [piece, &padded][index % 2];
            format::push_record(&mut bytes, format::COMPRESSED[index % 2], 0, body);
        }
        let data_size = bytes.len() as u64 - data_start;
        bytes[format::DATA_SIZE_OFFSET..][..8].copy_from_slice(&data_size.to_le_bytes());
        bytes
    }

    fn written_records() -> Vec<u8> {
        let mut bytes = written();
        bytes.split_off(common::fields::u64_at(&bytes, format::DATA_OFFSET).unwrap() as usize)
    }

    #[test]
    fn compressed_records_can_be_cut_at_any_byte() {
        assert_eq!(read(&compressed(&written_records(), 7)), Some((records(), None)));
    }

    #[test]
    fn a_record_that_expands_hugely_is_decompressed_in_parts() {
        let mut stream = Vec::with_capacity(1 << 16);
        zstd_safe::compress(&mut stream, &vec![0; 64 << 20], 1).unwrap();
        let mut decompressor = decompression::Decompressor::default();
        decompressor.add(format::Head { kind: format::COMPRESSED[0], size: 0 }, &stream);

        let mut total = 0;
        while decompressor.has_more() {
            decompressor.decompress_part().unwrap();
            assert!(decompressor.output.capacity() < 1 << 20);
            total += decompressor.output.len();
            decompressor.output.clear();
        }
        assert_eq!(total, 64 << 20);
    }

    /// perf 7.2 wrote the file, with `perf record -z -e alignment-faults -e cpu-clock --call-graph fp,defer`.
    #[test]
    fn a_current_perfs_recording_has_whole_chains_and_says_which_kernel_ran() {
        let path = concat!(env!("CARGO_MANIFEST_DIR"), "/recordings/deferred.data");
        let recording = Recording::open(path.as_ref()).unwrap();
        let events = recording.events();
        let mut reader = recording.read("cpu-clock").unwrap();

        let mut lengths = Vec::new();
        let mut has_build_id = false;
        let mut has_release = false;
        for record in reader.by_ref() {
            match record {
                Record::Sample(sample) => lengths.push(sample.addresses.len()),
                Record::KernelSymbol { build_id, .. } => has_build_id = build_id.is_some(),
                Record::KernelRelease(release) => has_release = release.starts_with("7.3."),
                _ => {}
            }
        }
        assert!(has_build_id && has_release && reader.damage().is_none());
        // These are the numbers of samples and of frames that `perf script` shows.
        assert_eq!((lengths.len(), lengths.iter().sum::<usize>()), (46, 344));

        let sampled = reader.events_with_samples(&events);
        assert_eq!(Vec::from_iter(sampled.iter().map(|event| &event.name)), ["cpu-clock"]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, ..common::testing::seeded() })]

        #[test]
        fn a_damaged_file_gives_no_more_records_than_it_has_room_for(bytes in common::testing::damaged(written())) {
            prop_assert!(read(&bytes).is_none_or(|(records, _)| records.len() <= bytes.len() / 8));
        }
    }
}
