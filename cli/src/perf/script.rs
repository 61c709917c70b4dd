//! Parsing what `perf script` prints for the fields that [`Parser::fields`] asks for:
//!
//! ```text
//! THREAD PID/TID TIME: PERIOD EVENT:
//! <tab>ADDRESS SYMBOL (BINARY)          innermost first; on the line above if there is no call graph
//! <empty line>
//! ```
//!
//! perf escapes nothing, so a thread's name, a symbol or a path can hold any of these marks. A header
//! is therefore known by the run of fields that ends in a recorded event's name, which is longer than
//! the 15 bytes of a thread's name.

use memchr::{memchr, memchr_iter, memmem};

use super::events::Event;
use crate::arch;

/// The most that is kept of text that a line break has cut in two.
const MOST_CARRIED: usize = 1 << 16;

/// Takes each sample's frames, innermost first, and then its header.
pub trait Sink {
    fn frame(&mut self, text: FrameText);
    fn sample(&mut self, header: &Header);
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub thread: Vec<u8>,
    pub pid: u32,
    pub tid: u32,
    pub time: u64,
    pub period: u64,
}

#[derive(Clone, Copy)]
pub struct FrameText<'a> {
    address: &'a [u8],
    /// `SYMBOL (BINARY)`
    pub text: &'a [u8],
}

impl<'a> FrameText<'a> {
    fn parse(line: &'a [u8]) -> Self {
        // In a call graph the address fills 16 columns after the tab.
        if line.first() == Some(&b'\t') && line.get(17) == Some(&b' ') {
            return Self { address: &line[1..17], text: &line[18..] };
        }
        let line = line.trim_ascii_start();
        let (address, text) = line.split_at(memchr(b' ', line).unwrap_or(line.len()));
        Self { address, text: text.get(1..).unwrap_or_default() }
    }

    pub fn in_kernel(&self) -> bool {
        arch::is_kernel_address(self.address)
    }

    pub fn symbol_and_binary(&self) -> (&'a [u8], &'a [u8]) {
        let text = self.text.strip_suffix(b")").unwrap_or(self.text);
        let last = |mark: &[u8]| memmem::rfind(text, mark);
        match last(b" (/").max(last(b" ([")).or_else(|| last(b" (")) {
            Some(index) => (&text[..index], &text[index + 2..]),
            None => (text, b"[unknown]"),
        }
    }
}

pub struct Parser<'a> {
    events: &'a [Event],
    /// By event: whether its samples go to the sink.
    wanted: Vec<bool>,
    has_time: bool,
    has_period: bool,
    header: Header,
    /// Between a header and its empty line: whether the sample is wanted.
    open: Option<bool>,
    /// The first part of a line that a name has broken.
    carried: Vec<u8>,
    /// Samples of any event.
    pub samples: u64,
    pub lost: u64,
}

impl<'a> Parser<'a> {
    pub fn new(events: &'a [Event], wanted: impl Fn(&Event) -> bool) -> Self {
        let all_have = |field| events.iter().all(|event| event.is_dummy() || event.has(field));
        Self {
            events,
            wanted: events.iter().map(wanted).collect(),
            has_time: all_have("TIME"),
            has_period: all_have("PERIOD"),
            header: Header::default(),
            open: None,
            carried: Vec::new(),
            samples: 0,
            lost: 0,
        }
    }

    /// The value for `perf script -F`. perf refuses a field that was not recorded.
    pub fn fields(&self) -> String {
        let time = if self.has_time { "time," } else { "" };
        let period = if self.has_period { "period," } else { "" };
        format!("comm,pid,tid,{time}{period}event,ip,sym,dso")
    }

    /// Takes the whole lines at the start of `text`, and returns their length.
    pub fn feed(&mut self, text: &[u8], sink: &mut impl Sink) -> usize {
        let mut start = 0;
        for end in memchr_iter(b'\n', text) {
            let line = &text[start..end];
            start = end + 1;
            if self.carried.is_empty() {
                if !self.take(line, sink) {
                    self.carried.extend(line.iter().chain(b"\n"));
                }
                continue;
            }
            let mut joined = std::mem::take(&mut self.carried);
            joined.extend(line);
            if !self.take(&joined, sink) && joined.len() < MOST_CARRIED {
                joined.push(b'\n');
                self.carried = joined;
            }
        }
        start
    }

    /// Returns false if `line` is not complete.
    fn take(&mut self, line: &[u8], sink: &mut impl Sink) -> bool {
        match self.open {
            None => return line.is_empty() || self.take_header(line, sink),
            Some(wanted) if line.is_empty() => {
                self.open = None;
                if wanted {
                    sink.sample(&self.header);
                }
            }
            Some(_) if !line.ends_with(b")") => return false,
            Some(true) if line.starts_with(b"\t") => sink.frame(FrameText::parse(line)),
            Some(_) => {}
        }
        true
    }

    fn take_header(&mut self, line: &[u8], sink: &mut impl Sink) -> bool {
        let Some((event, rest)) = memchr_iter(b'/', line).find_map(|at| self.header_at(line, at))
        else {
            return false;
        };
        let Some(event) = event else {
            self.lost += Cursor(rest).number().unwrap_or(0);
            return true;
        };
        let has_frame = !rest.trim_ascii().is_empty();
        if has_frame && !rest.ends_with(b")") {
            return false;
        }
        self.samples += 1;
        if !has_frame {
            self.open = Some(self.wanted[event]);
        } else if self.wanted[event] {
            sink.frame(FrameText::parse(rest));
            sink.sample(&self.header);
        }
        true
    }

    /// Reads the header if `slash` is the one in its `PID/TID`. Returns the event, which is `None` for
    /// a report of lost samples, and the rest of the line.
    fn header_at<'l>(&mut self, line: &'l [u8], slash: usize) -> Option<(Option<usize>, &'l [u8])> {
        let start = line[..slash].iter().rposition(|&byte| byte == b' ')?;
        let mut rest = Cursor(&line[start..]);
        let pid = rest.id()?;
        rest.skip(b"/")?;
        let tid = rest.id()?;
        let mut time = 0;
        if self.has_time {
            time = rest.number()?.checked_mul(1_000_000_000)?;
            rest.skip(b".")?;
            time = time.checked_add(rest.number()?)?;
            rest.skip(b":")?;
        }
        if rest.skip(b"PERF_RECORD_LOST lost").is_some() {
            return Some((None, rest.0));
        }
        let period = if self.has_period { Some(rest.number()?) } else { None };
        let (event, rest) = self.events.iter().enumerate().find_map(|(index, event)| {
            let mut rest = Cursor(rest.0);
            rest.skip(event.name.as_bytes())?;
            Some((index, rest.0.strip_prefix(b": ")?))
        })?;
        let mut thread = std::mem::take(&mut self.header.thread);
        thread.clear();
        thread.extend(line[..start].trim_ascii());
        let period = period.unwrap_or(self.events[event].period);
        self.header = Header { thread, pid, tid, time, period };
        Some((Some(event), rest))
    }
}

/// Each step passes over spaces first.
struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn skip(&mut self, word: &[u8]) -> Option<()> {
        self.0 = self.0.trim_ascii_start().strip_prefix(word)?;
        Some(())
    }

    fn number(&mut self) -> Option<u64> {
        let text = self.0.trim_ascii_start();
        let (digits, rest) =
            text.split_at(text.iter().take_while(|it| it.is_ascii_digit()).count());
        self.0 = rest;
        digits.first()?;
        digits
            .iter()
            .try_fold(0_u64, |sum, it| sum.checked_mul(10)?.checked_add((it - b'0').into()))
    }

    /// A task that is exiting has the id -1.
    fn id(&mut self) -> Option<u32> {
        self.skip(b"-1").map(|()| u32::MAX).or_else(|| self.number()?.try_into().ok())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Default)]
    struct Collected {
        frames: Vec<(Vec<u8>, Vec<u8>)>,
        headers: Vec<Header>,
    }

    impl Sink for Collected {
        fn frame(&mut self, text: FrameText) {
            let (symbol, binary) = text.symbol_and_binary();
            self.frames.push((symbol.into(), binary.into()));
        }

        fn sample(&mut self, header: &Header) {
            self.headers.push(header.clone());
        }
    }

    fn events() -> Vec<Event> {
        let line = |name| format!("{name}: size: 128, sample_type: IP|TID|TIME|PERIOD, freq: 1");
        ["cpu-clock", "cpu-clock:u"].map(|name| Event::parse(&line(name)).unwrap()).into()
    }

    proptest! {
        #![proptest_config(crate::perf::seeded())]

        #[test]
        fn names_that_look_like_the_format_are_read_back(
            thread in r"[a-z]([0-9/:. \n\t(]|1/1 1\.0: ){0,3}[a-z0-9]",
            symbol in r"[a-z]([ ;(/\[\n\t\x1b]| \(/| \(\[|\) |é){0,8}",
            binary in r"/[a-z ]{1,5}( \(deleted\))?",
            has_call_graph: bool,
        ) {
            let head = format!("{thread} 12/34    5.000000006:    7 cpu-clock:u: ");
            let frame = format!("{:16x} {symbol} ({binary})\n", 0x1234);
            let sample =
                if has_call_graph { format!("{head}\n\t{frame}\n") } else { format!("{head} {frame}") };
            let lost = "x 1/1 1.000000000: PERF_RECORD_LOST lost 9\n";
            let other = "x 1/1 1.000000000: 1   cpu-clock: \n\t1 f (/g)\n\n";
            let text = [&sample, lost, other, &sample].concat();

            let (events, mut found) = (events(), Collected::default());
            let mut parser = Parser::new(&events, |event| event.name == "cpu-clock:u");
            prop_assert_eq!(parser.feed(text.as_bytes(), &mut found), text.len());

            let header = Header { thread: thread.into(), pid: 12, tid: 34, time: 5_000_000_006, period: 7 };
            prop_assert_eq!(found.headers, vec![header; 2]);
            prop_assert_eq!(found.frames, vec![(symbol.into_bytes(), binary.into_bytes()); 2]);
            prop_assert_eq!((parser.samples, parser.lost), (3, 9));
        }
    }
}
