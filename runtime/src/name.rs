//! Names as perf shows them: `py::QUALNAME:FILENAME`.
//!
//! A name is valid UTF-8, on one line, and of bounded length, whatever it was made from. Characters
//! that would break a map, a folded stack or a terminal are written as Python writes them: `\x0a`.

use std::io::Write;

const PREFIX: &[u8] = b"py::";
/// The most bytes kept of a qualified name, and of a file name.
const MOST_BYTES: usize = 1024;
const CUT: &[u8] = b"...";
/// What one part can grow to: the limit, a last escape that passes it, and the mark of the cut.
const PART_CAPACITY: usize = MOST_BYTES + 16;

/// The characters of a Python string.
pub enum Text<'a, I> {
    Ascii(&'a [u8]),
    CodePoints(I),
}

/// What tells one trampoline from another.
pub struct Name {
    text: Vec<u8>,
    file_start: usize,
    pub line: u32,
}

/// A name that has no file yet.
pub struct Unfinished(Vec<u8>);

impl Name {
    /// `None` if there is no memory. Nothing after this allocates.
    pub fn start() -> Option<Unfinished> {
        let mut text = Vec::new();
        text.try_reserve_exact(PREFIX.len() + 2 * PART_CAPACITY + 12).ok()?;
        text.extend_from_slice(PREFIX);
        Some(Unfinished(text))
    }

    /// A name for something that is not a function.
    pub fn marker(what: &str) -> Option<Self> {
        let mut name = Self::start()?;
        name.push_escaped(what.as_bytes());
        Some(name.finish(Text::<std::iter::Empty<u32>>::Ascii(b"<perftramp>"), 1))
    }

    /// The name of one line of the function: `py::QUALNAME:FILENAME:LINE`.
    pub fn at_line(mut self, line: u32) -> Self {
        // Writing to a `Vec` cannot fail.
        let _ = write!(self.text, ":{line}");
        Self { line, ..self }
    }

    pub fn text(&self) -> &[u8] {
        &self.text
    }

    /// Where in the text the file name starts.
    pub fn file_start(&self) -> usize {
        self.file_start
    }

    /// Whether a line of a map with this name was written by perftramp or by CPython.
    pub fn is_python(text: &[u8]) -> bool {
        text.starts_with(PREFIX)
    }
}

impl Unfinished {
    pub fn push(&mut self, qualname: Text<impl Iterator<Item = u32>>) {
        escape(qualname, &mut self.0);
    }

    /// Takes the result of [`escaped`].
    pub fn push_escaped(&mut self, qualname: &[u8]) {
        self.0.extend_from_slice(qualname);
    }

    pub fn finish(mut self, file: Text<impl Iterator<Item = u32>>, line: u32) -> Name {
        self.0.push(b':');
        let file_start = self.0.len();
        escape(file, &mut self.0);
        Name { text: self.0, file_start, line }
    }
}

/// One part of a name; `None` if there is no memory.
pub fn escaped(text: Text<impl Iterator<Item = u32>>) -> Option<Vec<u8>> {
    let mut out = Vec::new();
    if let Some(bytes) = text.as_plain() {
        out.try_reserve_exact(bytes.len()).ok()?;
        out.extend_from_slice(bytes);
    } else {
        out.try_reserve_exact(PART_CAPACITY).ok()?;
        escape(text, &mut out);
    }
    Some(out)
}

impl<'a, I> Text<'a, I> {
    /// The text, if it is ASCII that needs neither an escape nor a cut, as nearly all is.
    fn as_plain(&self) -> Option<&'a [u8]> {
        let Self::Ascii(bytes) = *self else { return None };
        // With no early exit and no branch, this is vectorised.
        let is_plain = |all, &byte| all & (b' '..=b'~').contains(&byte) & (byte != b';');
        (bytes.len() <= MOST_BYTES && bytes.iter().fold(true, is_plain)).then_some(bytes)
    }
}

fn is_plain(code_point: u32) -> bool {
    !matches!(code_point, 0..0x20 | 0x3b | 0x7f..0xa0 | 0x2028 | 0x2029)
}

fn escape(text: Text<impl Iterator<Item = u32>>, out: &mut Vec<u8>) {
    match (text.as_plain(), text) {
        (Some(bytes), _) => out.extend_from_slice(bytes),
        (None, Text::Ascii(bytes)) => escape_each(bytes.iter().map(|&byte| byte.into()), out),
        (None, Text::CodePoints(code_points)) => escape_each(code_points, out),
    }
}

fn escape_each(code_points: impl Iterator<Item = u32>, out: &mut Vec<u8>) {
    let limit = out.len() + MOST_BYTES;
    for code_point in code_points {
        if out.len() >= limit {
            return out.extend_from_slice(CUT);
        }
        // Writing to a `Vec` cannot fail.
        let _ = match char::from_u32(code_point).filter(|_| is_plain(code_point)) {
            Some(plain) => out.write_all(plain.encode_utf8(&mut [0; 4]).as_bytes()),
            None if code_point < 0x100 => write!(out, "\\x{code_point:02x}"),
            None => write!(out, "\\u{:04x}", code_point & 0xffff),
        };
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn name(qualname: &[u32], file: &[u32]) -> Name {
        let mut name = Name::start().unwrap();
        name.push(Text::CodePoints(qualname.iter().copied()));
        name.finish(Text::CodePoints(file.iter().copied()), 1)
    }

    #[test]
    fn ordinary_text_is_kept_and_the_rest_is_escaped() {
        let points = |text: &str| text.chars().map(u32::from).collect::<Vec<_>>();
        let made =
            name(&points("größe\n;\0"), &[points("/my app/名"), vec![0xdc80, 0x1b]].concat());
        assert_eq!(str::from_utf8(made.text()), Ok(r"py::größe\x0a\x3b\x00:/my app/名\udc80\x1b"));
        assert!(made.text()[made.file_start()..].starts_with(b"/my app"));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn any_string_gives_one_short_line_without_growing_the_buffer(
            points in proptest::collection::vec(prop_oneof![0u32..0x100, 0xd7f0u32..0xe010, 0u32..0x11_0000], 0..1200),
        ) {
            let made = name(&points, &points);
            let text = str::from_utf8(made.text()).unwrap();
            prop_assert!(!text.contains(|it: char| it.is_control() || it == ';'));
            prop_assert_eq!(made.text.capacity(), Name::start().unwrap().0.capacity());
        }

        #[test]
        fn the_short_cut_for_ascii_changes_nothing(text in "[ -:<-~]{0,1100}|[\\x00-\\x7f]{0,20}") {
            let points = || text.bytes().map(u32::from);
            let ascii = Text::<std::iter::Empty<u32>>::Ascii(text.as_bytes());
            prop_assert_eq!(escaped(ascii), escaped(Text::CodePoints(points())));
        }
    }
}
