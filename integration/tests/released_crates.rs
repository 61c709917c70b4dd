//! Uses every public item that the format crates had in version 0.1.0. If this stops compiling, so
//! do the programs that depend on those crates.

use std::fmt::Debug;
use std::fs::File;
use std::io;
use std::path::PathBuf;

fn is_copy<T: Copy + Debug + Send + Sync>() {}
fn is_clone<T: Clone + Debug + Send + Sync>() {}
fn is_comparable<T: Eq>() {}
fn is_debug<T: Debug + Send + Sync>() {}
fn is_error<T: std::error::Error + Send + Sync + 'static>() {}

#[test]
fn perfmap_writer_keeps_its_interface() -> anyhow::Result<()> {
    use perfmap_writer::{Entry, InvalidName, PerfMap, path};

    is_copy::<(Entry, InvalidName)>();
    is_comparable::<(Entry, InvalidName)>();
    is_debug::<PerfMap>();
    is_error::<InvalidName>();

    let entry = Entry::new(0x1000_u64, 0x40_u64, b"js::fib")?;
    let fields: (u64, u64, &[u8]) = (entry.start(), entry.size(), entry.name());
    assert_eq!(fields, (0x1000, 0x40, &b"js::fib"[..]));
    let mut line = Vec::new();
    entry.encode(&mut line);
    assert_eq!(line, b"1000 40 js::fib\n");
    assert_eq!(Entry::parse(&line), Some(entry));
    for (name, expected_length) in [(&b"f"[..], Some(1_usize)), (b"a\nb", None)] {
        let length = match Entry::new(0, 1, name).unwrap_err() {
            InvalidName::Length(length) => Some(length),
            InvalidName::Terminator => None,
        };
        assert_eq!(length, expected_length);
    }

    let mut map = PerfMap::new(Vec::new());
    map.append([entry])?;
    assert_eq!(map.get_ref(), &line);
    assert_eq!(path(7_u32), PathBuf::from("/tmp/perf-7.map"));
    let _: PerfMap<File> = PerfMap::open()?;
    Ok(std::fs::remove_file(path(std::process::id()))?)
}

#[test]
fn jitdump_keeps_its_interface() -> anyhow::Result<()> {
    use jitdump::{
        Function, InvalidRecord, JitDump, MACHINE_AARCH64, MACHINE_X86_64, Marker, SourceLine,
        Stamp, Unwinding, encode_header, file_name,
    };

    is_copy::<(Function, InvalidRecord, SourceLine, Stamp, Unwinding)>();
    is_comparable::<(InvalidRecord, Stamp)>();
    is_debug::<(JitDump, Marker)>();
    is_error::<InvalidRecord>();

    assert_eq!([MACHINE_X86_64, MACHINE_AARCH64], [62_u16, 183]);
    assert_eq!(file_name(7_u32), "jit-7.dump");
    assert_eq!(Unwinding::offset(5_usize), 8_u64);
    let search_table: [u8; 20] = Unwinding::empty_search_table(4_u32);
    let function = Function {
        name: b"js::answer",
        address: 0x1000_u64,
        code: &[0xc3],
        lines: &[SourceLine { offset: 0_u32, line: 7_u32, file: b"answer.js" }],
        unwinding: Some(Unwinding {
            eh_frame: &[0; 4],
            eh_frame_hdr: &search_table,
            mapped: false,
        }),
    };
    let stamp = Stamp { pid: 7_u32, tid: 8_u32, time: 9_u64, index: 1_u64 };
    let mut bytes = Vec::new();
    encode_header(MACHINE_X86_64, 7_u32, 9_u64, &mut bytes);
    function.encode(stamp, &mut bytes)?;
    match (Function { name: b"a\0b", ..function }).encode(stamp, &mut bytes).unwrap_err() {
        InvalidRecord::Nul => {}
        InvalidRecord::TooLarge => panic!("the name has a NUL"),
    }

    let mut dump: JitDump<File> = JitDump::new(tempfile::tempfile()?, MACHINE_X86_64)?;
    let _: Marker = Marker::map(dump.get_ref())?;
    dump.append([function])?;
    assert_eq!(dump.get_ref().metadata()?.len(), bytes.len() as u64);
    Ok(())
}

#[test]
fn elf_image_keeps_its_interface() -> anyhow::Result<()> {
    use elf_image::gimli::X86_64;
    use elf_image::gimli::write::CallFrameInstruction::{Cfa, Offset};
    use elf_image::{
        Capacity, Error, Image, Machine, Placeholder, Storage, SymbolFile, Symbols, UnwindRules,
        UnwindTables,
    };

    /// A program's own storage needs only this method.
    struct Discarded;
    impl Storage for Discarded {
        fn store(&mut self, _offset: u64, _bytes: &[u8]) -> io::Result<()> {
            Ok(())
        }
    }

    is_copy::<(Capacity, Machine)>();
    is_clone::<(Image, Placeholder, SymbolFile, Symbols, UnwindRules, UnwindTables)>();
    is_comparable::<(Capacity, Machine, UnwindTables)>();
    is_error::<Error>();

    const PAGE_SIZE: u64 = Machine::X86_64.page_size();
    let machine = Machine::X86_64;
    assert_eq!([machine.number(), Machine::Aarch64.number()], [62_u16, 183]);
    let capacity = Capacity { symbols: 2_u32, name_bytes: 64_u32 };
    let rules = UnwindRules {
        return_address: X86_64::RA,
        rows: vec![(0_u32, Cfa(X86_64::RSP, 8)), (0, Offset(X86_64::RA, -8))],
    };
    let UnwindTables { eh_frame, eh_frame_hdr } = rules.encode(0x1000..0x1010_u64, 0_u64)?;
    let repeated = rules.encode_repeated(0x1000..0x1010_u64, 2_u32, 0_u64)?;
    assert!(repeated.eh_frame.len() > eh_frame.len() && !eh_frame_hdr.is_empty());
    assert!(matches!(rules.encode(0..1 << 40, 0), Err(Error::TooFar)));

    let image = Image::new(machine, &[0xc3; 4], &rules, capacity)?;
    assert!(image.head().starts_with(b"\x7fELF") && image.file_size() > PAGE_SIZE);
    assert_eq!(image.code_offset(), Image::code_offset_for(machine, &rules)?);
    let mut bytes = vec![0_u8; image.file_size() as usize];
    let mut symbols: Symbols = image.symbols();
    assert!(matches!(symbols.add(&mut Discarded, 0..1, b"a\0b"), Err(Error::Nul)));
    assert!(matches!(symbols.add(&mut Discarded, 0..9, b"far"), Err(Error::OutsideCode)));
    let name_offset: u64 = symbols.add(&mut bytes[..], 0..1_u64, b"first")?;
    assert!(bytes[name_offset as usize..].starts_with(b"first"));
    assert!(symbols.has_room_for(b"second"));
    symbols.add(&mut tempfile::tempfile()?, 1..2, b"second")?;
    assert!(matches!(symbols.add(&mut Discarded, 2..3, b"third"), Err(Error::Full)));
    assert!(matches!(Error::from(io::Error::other("full disk")), Error::Io(_)));
    let _: fn(elf_image::gimli::write::Error) -> Error = Error::Unwind;

    let code = 0x1000..0x2000_u64;
    let with_rules = SymbolFile::with_rules(machine, code.clone(), capacity, &rules)?;
    for file in [SymbolFile::new(machine, code, capacity), with_rules] {
        assert!(file.head().starts_with(b"\x7fELF") && file.file_size() > file.head().len() as u64);
        assert!(file.symbols().has_room_for(b"first"));
    }

    let of_cells = Placeholder::of_cells(machine, 0_u64, (PAGE_SIZE, 2_u32), &rules)?;
    for library in [Placeholder::new(machine, PAGE_SIZE, &rules)?, of_cells] {
        assert!(library.bytes().starts_with(b"\x7fELF") && library.room_offset() % PAGE_SIZE == 0);
    }
    Ok(())
}
