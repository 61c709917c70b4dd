//! Reading the records of a perf.data file, or of the folder that `perf record --threads` makes.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use anyhow::{Result, anyhow};
use common::fields::u64_at;
use common::title::ThreadNames;
use linux_perf_data::linux_perf_event_reader::{RawEventRecord, RecordType};
use linux_perf_data::{PerfFileReader, PerfFileRecord, UserRecordType};

use super::checked_stream::{CheckedStream, Progress, Writing};
use super::deferred::{Joiner, UserChain};
use super::features::parse_build_id;
use super::format::DEFERRED_CHAIN;
use super::header::{DataEnd, Header};
use super::started_command::started_command;
use crate::event::Event;
use crate::record::Record;

/// In a record of lost samples, the flag which says that the user's own filter has dropped them.
const MISC_FILTERED: u16 = 1 << 15;

pub struct Recording {
    path: PathBuf,
    header: Header,
    events: Vec<Event>,
}

/// The records, in time order. Only a sample whose call chain was deferred can be late.
pub struct Reader {
    identities: std::vec::IntoIter<Record>,
    files: Vec<FileReader>,
    joiner: Joiner,
}

enum Item {
    Record(Record),
    UserChain(UserChain),
}

/// One of the events in a file's stream.
struct StreamEvent {
    /// Its index among the recording's events.
    index: usize,
    /// What a sample stands for, if its samples are wanted.
    period: Option<u64>,
    has_samples: bool,
}

struct FileReader {
    inner: PerfFileReader<CheckedStream>,
    events: Vec<StreamEvent>,
    progress: Rc<Progress>,
    /// The next record with its time, if it has been read.
    next: Option<(u64, Item)>,
    lost_in_total: u64,
    malformed: u64,
    thread_names: ThreadNames,
}

impl Recording {
    /// The file that has the header.
    pub fn main_file(path: &Path) -> PathBuf {
        if path.is_dir() { path.join("data") } else { path.into() }
    }

    /// An error here, or in reading, says how the file is damaged.
    pub fn open(path: &Path) -> Result<Self> {
        let header = Header::read(&File::open(Self::main_file(path))?)?;
        let events = header
            .events
            .iter()
            .map(|event| Ok(Event::new(&event.attributes.parse()?, event.name.as_deref())));
        let events = events.collect::<std::io::Result<_>>();
        let events = events.map_err(|_| anyhow!("it has an event of an unknown kind"))?;
        Ok(Self { path: path.into(), header, events })
    }

    pub fn events(&self) -> Vec<Event> {
        self.events.clone()
    }

    /// The command that perf has started, if any.
    pub fn command(&self) -> &[OsString] {
        started_command(&self.header.perf_command)
    }

    /// Whether `perftramp record` has written it. perf always describes the machine, and we never do.
    pub fn is_ours(&self) -> bool {
        matches!(self.header.data_end, DataEnd::At(_)) && !self.header.has_features
    }

    /// The size of all its files.
    pub fn size(&self) -> u64 {
        let files = Self::other_files(&self.path).into_iter().chain([Self::main_file(&self.path)]);
        files.filter_map(|path| Some(path.metadata().ok()?.len())).sum()
    }

    /// Reads the samples of the event that has this name, and all other records.
    pub fn read(self, event: &str) -> Result<Reader> {
        self.reader(event, None)
    }

    /// The same for a recording that perf is writing.
    pub fn follow(self, event: &str, writing: Writing) -> Result<Reader> {
        if !self.path.is_dir() {
            return self.reader(event, Some(writing));
        }
        while writing() {}
        Self { header: Self::open(&self.path)?.header, ..self }.read(event)
    }

    /// Each has only records.
    pub(super) fn other_files(path: &Path) -> Vec<PathBuf> {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        let data =
            entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"data."));
        data.map(|entry| entry.path()).filter(|path| path.is_file()).collect()
    }

    fn reader(self, event: &str, writing: Option<Writing>) -> Result<Reader> {
        let others = Self::other_files(&self.path);
        let period = |candidate: &Event| candidate.is_exactly(event).then_some(candidate.period);
        let open = |path: &Path, header: &Header| -> Result<FileReader> {
            let progress = Rc::<Progress>::default();
            let (stream, events) = CheckedStream::new(
                File::open(path)?,
                header,
                1 + others.len(),
                writing.clone(),
                Rc::clone(&progress),
            );
            let events = events.into_iter().map(|index| StreamEvent {
                index,
                period: period(&self.events[index]),
                has_samples: false,
            });
            let inner = PerfFileReader::parse_pipe(stream)?;
            Ok(FileReader {
                inner,
                events: events.collect(),
                progress,
                next: None,
                lost_in_total: 0,
                malformed: 0,
                thread_names: ThreadNames::default(),
            })
        };
        let only_records =
            Header { data_start: 0, data_end: DataEnd::EndOfFile, ..self.header.clone() };
        let files = [open(&Self::main_file(&self.path), &self.header)].into_iter();
        let files = files
            .chain(others.iter().map(|path| open(path, &only_records)))
            .collect::<Result<_>>()?;
        Ok(Reader {
            identities: self.header.identities.into_iter(),
            files,
            joiner: Joiner::default(),
        })
    }
}

impl Reader {
    pub fn bytes_read(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.progress.bytes.get()))
    }

    /// The sum of lost samples that newer versions of perf add at the end.
    pub fn lost_in_total(&self) -> u64 {
        self.files.iter().fold(0, |sum, file| sum.saturating_add(file.lost_in_total))
    }

    /// Of the recording's `events`, those that have had samples so far, whether or not those were wanted.
    pub fn events_with_samples(&self, events: &[Event]) -> Vec<Event> {
        let in_streams = self.files.iter().flat_map(|file| &file.events);
        let indexes: BTreeSet<_> =
            in_streams.filter(|event| event.has_samples).map(|event| event.index).collect();
        indexes.into_iter().map(|index| events[index].clone()).collect()
    }

    fn earliest(&mut self) -> Option<Item> {
        for file in &mut self.files {
            file.look_ahead();
        }
        let nexts = self.files.iter_mut().map(|file| &mut file.next).filter(|next| next.is_some());
        let earliest = nexts.min_by_key(|next| next.as_ref().map(|&(time, _)| time))?;
        earliest.take().map(|(_, item)| item)
    }

    /// Why some of the records could not be read.
    pub fn damage(&self) -> Option<String> {
        let malformed: u64 = self.files.iter().map(|file| file.malformed).sum();
        let stopped = self.files.iter().find_map(|file| file.progress.damage.borrow().clone());
        stopped.or_else(|| {
            (malformed > 0).then(|| format!("{malformed} of its records are not valid"))
        })
    }
}

impl Iterator for Reader {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        loop {
            if let Some(record) = self.identities.next().or_else(|| self.joiner.next_ready()) {
                return Some(record);
            }
            match self.earliest() {
                Some(Item::Record(record)) => self.joiner.add(record),
                Some(Item::UserChain(chain)) => self.joiner.add_chain(&chain),
                None => {
                    self.joiner.release_all();
                    return self.joiner.next_ready();
                }
            }
        }
    }
}

impl FileReader {
    fn look_ahead(&mut self) {
        while self.next.is_none() {
            match self.inner.record_iter.next_record(&mut self.inner.perf_file) {
                Ok(None) => return,
                // This ends the stream, so the next call gives the records that have been read before.
                Err(error) => {
                    _ = self.progress.damage.borrow_mut().get_or_insert(error.to_string())
                }
                Ok(Some(PerfFileRecord::UserRecord(user)))
                    if user.record_type == UserRecordType::PERF_HEADER_BUILD_ID =>
                {
                    self.next = parse_build_id(user.misc, &user.data.as_slice())
                        .map(|record| (0, Item::Record(record)));
                }
                Ok(Some(PerfFileRecord::UserRecord(_))) => {}
                Ok(Some(PerfFileRecord::EventRecord { attr_index, record })) => {
                    let event = &mut self.events[attr_index];
                    event.has_samples |= record.record_type == RecordType::SAMPLE;
                    let time = record.timestamp().unwrap_or(0);
                    match (record.record_type, event.period) {
                        (RecordType::SAMPLE, None) => {}
                        (RecordType(DEFERRED_CHAIN), _) => match parse_user_chain(&record) {
                            Some(chain) => self.next = Some((time, Item::UserChain(chain))),
                            None => self.malformed += 1,
                        },
                        (RecordType::LOST_SAMPLES, _) if record.misc & MISC_FILTERED == 0 => {
                            let count = u64_at(&record.data.as_slice(), 0).unwrap_or(0);
                            self.lost_in_total = self.lost_in_total.saturating_add(count);
                        }
                        (_, period) => match Record::parse(&record, period.unwrap_or(1)) {
                            Ok(mut parsed) => {
                                if let Some(record) = &mut parsed {
                                    record.hide_arguments(&mut self.thread_names);
                                }
                                self.next = parsed.map(|parsed| (time, Item::Record(parsed)))
                            }
                            Err(_) => self.malformed += 1,
                        },
                    }
                }
            }
        }
    }
}

fn parse_user_chain(record: &RawEventRecord) -> Option<UserChain> {
    let tid = record.common_data().ok()?.tid?;
    UserChain::parse(tid as u32, &record.data.as_slice())
}
