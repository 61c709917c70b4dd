//! Lines and the file, as perf would read them.

use std::io::{self, Write};

use perfmap_writer::{Entry, InvalidName, PerfMap};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

#[test]
fn lines_of_other_jits_are_parsed() {
    let entry = |start, size, name| Entry::new(start, size, name).ok();
    let cases: [(&[u8], _); 6] = [
        (b"7f00 b py::f:a b.py\n", entry(0x7f00, 11, b"py::f:a b.py")),
        (b"0x10 0x20 java", entry(16, 32, b"java")),
        (b"10\t20\ttabs\n", entry(16, 32, b"tabs")),
        (b"10 20\n", None),
        (b"start size name\n", None),
        (b"\n", None),
    ];
    for (line, expected) in cases {
        assert_eq!(Entry::parse(line), expected, "{}", line.escape_ascii());
    }
}

#[test]
fn numbers_of_every_length_are_written_in_plain_hex() {
    for number in (0..64).flat_map(|bit| [1 << bit, (1 << bit) - 1, 0xfedc_ba98_7654_3210 >> bit]) {
        let mut line = Vec::new();
        Entry::new(number, !number, b"name").unwrap().encode(&mut line);
        assert_eq!(line, format!("{number:x} {:x} name\n", !number).as_bytes());
    }
}

#[test]
fn names_that_perf_would_misread_are_refused() {
    assert_eq!(Entry::new(1, 1, b"ab"), Err(InvalidName::Length(2)));
    assert_eq!(Entry::new(1, 1, &[b'a'; 65535]), Err(InvalidName::Length(65535)));
    assert_eq!(Entry::new(1, 1, b"a\n1 1 forged"), Err(InvalidName::Terminator));
    assert_eq!(Entry::new(1, 1, b"a\0bc"), Err(InvalidName::Terminator));
}

#[test]
fn open_appends_to_the_map_of_this_process_and_follows_no_link() {
    let path = perfmap_writer::path(std::process::id());
    let _ = std::fs::remove_file(&path);
    for name in [b"one", b"two"] {
        PerfMap::open().unwrap().append([Entry::new(16, 1, name).unwrap()]).unwrap();
    }
    assert_eq!(std::fs::read(&path).unwrap(), b"10 1 one\n10 1 two\n");
    std::fs::remove_file(&path).unwrap();

    let target = path.with_extension("target");
    std::os::unix::fs::symlink(&target, &path).unwrap();
    let opened = PerfMap::open();
    std::fs::remove_file(&path).unwrap();
    assert!(opened.is_err() && !target.exists());
}

/// Keeps each write apart.
#[derive(Default)]
struct Writes(Vec<Vec<u8>>);

impl Write for Writes {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.push(bytes.to_vec());
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Up to 2,400 bytes, so that some runs need several writes.
fn name() -> impl Strategy<Value = Vec<u8>> {
    let byte = (1u8..).prop_map(|byte| if byte == b'\n' { b' ' } else { byte });
    (vec(byte, 3..24), 1..100usize).prop_map(|(part, times)| part.repeat(times))
}

proptest! {
    #![proptest_config(Config { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn entries_come_back_in_order_from_writes_of_whole_lines(
        fields in vec((any::<u64>(), any::<u64>(), name()), 0..80),
    ) {
        let entries: Vec<_> =
            fields.iter().map(|(start, size, name)| Entry::new(*start, *size, name).unwrap()).collect();
        let mut map = PerfMap::new(Writes::default());
        map.append(entries.iter().copied()).unwrap();

        let writes = &map.get_ref().0;
        prop_assert!(writes.iter().all(|write| write.ends_with(b"\n")));
        let lines = writes.iter().flat_map(|write| write.split_inclusive(|&byte| byte == b'\n'));
        prop_assert_eq!(lines.map(|line| Entry::parse(line).unwrap()).collect::<Vec<_>>(), entries);
    }
}
