//! What this crate writes, read by linux-perf-data.

use jitdump::{Function, InvalidRecord, JitDump, MACHINE_X86_64, SourceLine, Stamp, Unwinding};
use linux_perf_data::jitdump::{JitDumpReader, JitDumpRecord};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const STAMP: Stamp = Stamp { pid: 1, tid: 2, time: 3, index: 4 };
const PLAIN: Function =
    Function { name: b"f", address: 5, code: &[0xc3], lines: &[], unwinding: None };

#[test]
#[cfg(target_endian = "little")]
fn a_load_record_ends_in_its_code() {
    let mut bytes = Vec::new();
    PLAIN.encode(STAMP, &mut bytes).unwrap();
    let words = [59 << 32, 3, 2 << 32 | 1, 5, 5, 1, 4].map(u64::to_le_bytes).concat();
    assert_eq!(bytes, [&words[..], b"f\0\xc3"].concat());
}

#[test]
fn a_name_with_a_nul_is_refused_and_leaves_nothing() {
    let lines = [SourceLine { offset: 0, line: 1, file: b"a\0" }];
    for function in [Function { name: b"a\0b", ..PLAIN }, Function { lines: &lines, ..PLAIN }] {
        let mut bytes = vec![9];
        assert_eq!(function.encode(STAMP, &mut bytes), Err(InvalidRecord::Nul));
        assert_eq!(bytes, [9]);
    }
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn functions_come_back_with_their_lines_and_tables(
        inputs in vec(
            (vec(1u8.., 0..900), 0..1u64 << 47, vec(any::<u8>(), 1..900), 1u32.., vec(any::<u8>(), 20..80), any::<bool>()),
            0..40,
        ),
    ) {
        let mut dump = JitDump::new(Vec::new(), MACHINE_X86_64).unwrap();
        let lines: Vec<_> =
            inputs.iter().map(|input| [SourceLine { offset: 0, line: input.3, file: &input.0 }]).collect();
        dump.append(inputs.iter().zip(&lines).map(|((name, address, code, _, tables, mapped), lines)| {
            let (eh_frame, eh_frame_hdr) = tables.split_at(tables.len() - 20);
            let unwinding = Some(Unwinding { eh_frame, eh_frame_hdr, mapped: *mapped });
            Function { name, address: *address, code, lines, unwinding }
        }))
        .unwrap();

        let mut reader = JitDumpReader::new(&dump.get_ref()[..]).unwrap();
        prop_assert_eq!((reader.header().pid, reader.header().elf_machine_arch), (std::process::id(), 62));
        for ((name, address, code, line, tables, mapped), index) in inputs.iter().zip(1..) {
            let record = reader.next_record().unwrap().unwrap();
            let JitDumpRecord::CodeDebugInfo(debug) = record.parse().unwrap() else { panic!("no lines") };
            let entries: Vec<_> =
                debug.entries.iter().map(|e| (e.code_addr, e.line, e.file_path.as_slice().to_vec())).collect();
            let end = address + code.len() as u64;
            prop_assert_eq!(entries, [(*address, *line, name.clone()), (end, *line, name.clone())]);

            // linux-perf-data splits the data header-first, unlike perf, so compare it whole.
            let record = reader.next_record().unwrap().unwrap();
            let JitDumpRecord::CodeUnwindingInfo(info) = record.parse().unwrap() else { panic!("no tables") };
            prop_assert_eq!(info.eh_frame_hdr.len(), 20);
            prop_assert_eq!(&[info.eh_frame_hdr.as_slice(), info.eh_frame.as_slice()].concat(), tables);
            prop_assert_eq!(info.mapped_size, if *mapped { tables.len() as u64 } else { 0 });

            let record = reader.next_record().unwrap().unwrap();
            let JitDumpRecord::CodeLoad(load) = record.parse().unwrap() else { panic!("no load") };
            prop_assert_eq!((load.pid, load.code_addr, load.code_index), (std::process::id(), *address, index));
            prop_assert_eq!(&load.function_name.as_slice().to_vec(), name);
            prop_assert_eq!(&load.code_bytes.as_slice().to_vec(), code);
        }
        prop_assert!(reader.next_record().unwrap().is_none());
    }
}
