//! Finding a process's greenlets. Nothing keeps a list of them, so its memory is searched for objects of their classes.
//!
//! That is too slow for every poll. But an allocator puts new objects where it has put others of their size. So each
//! poll looks only at the blocks in which there have been greenlets lately, and a sweep of all memory finds new
//! blocks: at once if there are more greenlets than ever, and otherwise from time to time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use cpython_layout::layout::*;
use hashbrown::HashSet;
use log::trace;
use remote_process::DataRanges;

use crate::Clock;
use crate::heap::{Heap, PAGE_SIZE};

/// The size of one of the interpreter's pools of small objects.
const BLOCK_SIZE: u64 = 16 << 10;
const BLOCK_LIFETIME: Duration = Duration::from_secs(30);
const BYTES_AT_ONCE: u64 = 256 << 10;
/// The pause after a sweep that has found nothing new doubles, between these limits.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// It is also at least this many times as long as the sweep has taken.
const PAUSE_PER_COST: u32 = 20;
/// For how long one poll may search if there are new greenlets. They could be gone before a slow sweep reaches them.
const URGENT_SEARCH_TIME: Duration = Duration::from_millis(200);
/// Nothing may show that the first greenlets have been made. So for this long after a new class, sweeps hardly pause.
const EAGER_TIME: Duration = Duration::from_millis(250);
const FILTER_SIZE: usize = 4096;
const MAX_CLASSES: usize = 1024;
const MAX_CANDIDATES: usize = 1 << 20;

pub struct GreenletSearch {
    base_class: u64,
    /// It and its subclasses, in ascending order.
    classes: Vec<u64>,
    /// By [`filter_index`]. It rules out nearly every word at a glance.
    may_be_class: Box<[bool; FILTER_SIZE]>,
    /// By their addresses, with the last time at which each had an object of those, dead or alive.
    blocks: BTreeMap<u64, Instant>,
    sweep: Option<Sweep>,
    /// See [`EAGER_TIME`].
    eager_until: Option<Instant>,
    /// `None` before the first sweep.
    next_sweep: Option<Instant>,
    pause: Duration,
    /// The most references that one greenlet has had.
    most_references: u64,
    /// The most that their classes have had together. An object refers to its class, if that is written in Python.
    most_class_references: u64,
    has_grown: bool,
    buffer: Vec<u8>,
}

struct Sweep {
    ranges: DataRanges,
    /// What is left of the range that it is in.
    current: Range<u64>,
    new_blocks: usize,
    cost: Duration,
    is_urgent: bool,
    has_new_classes: bool,
}

/// An address at which there seems to be a greenlet.
pub struct Candidate {
    pub address: u64,
    pub class: u64,
}

impl GreenletSearch {
    pub fn new(base_class: u64) -> Self {
        Self {
            base_class,
            classes: Vec::new(),
            may_be_class: Box::new([false; FILTER_SIZE]),
            blocks: BTreeMap::new(),
            sweep: None,
            eager_until: None,
            next_sweep: None,
            pause: SHORTEST_PAUSE,
            most_references: 0,
            most_class_references: 0,
            has_grown: false,
            buffer: vec![0; BYTES_AT_ONCE as usize],
        }
    }

    /// Every greenlet refers to its parent. So the most `references` that one has show when there are new ones.
    pub fn note_references(&mut self, references: u64) {
        self.has_grown |= references > self.most_references;
        self.most_references = self.most_references.max(references);
    }

    /// In ascending order. A sweep is advanced for at most `search_time`, unless there are new greenlets.
    pub fn candidates(
        &mut self,
        heap: &Heap,
        clock: Clock,
        search_time: Duration,
    ) -> Vec<Candidate> {
        self.note_class_references(heap);
        self.advance_sweep(heap, clock, search_time);
        let now = clock();
        self.blocks.retain(|_, last_used| now < *last_used + BLOCK_LIFETIME);

        let mut candidates = Vec::new();
        for range in self.runs_of_blocks() {
            self.search(heap, range, &mut candidates);
        }
        for candidate in &candidates {
            self.blocks.insert(block_of(heap, candidate), now);
        }
        candidates
    }

    /// This shows the first greenlet, such as an event loop's, whose parent is not known yet.
    fn note_class_references(&mut self, heap: &Heap) {
        let counts = self.classes.iter().filter_map(|&class| references_of(heap, class));
        let references = counts.fold(0, u64::saturating_add);
        self.has_grown |= references > self.most_class_references;
        self.most_class_references = self.most_class_references.max(references);
    }

    fn runs_of_blocks(&self) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for &block in self.blocks.keys() {
            let end = block.saturating_add(BLOCK_SIZE);
            match runs.last_mut() {
                Some(run) if run.end == block && end - run.start <= BYTES_AT_ONCE => run.end = end,
                _ => runs.push(block..end),
            }
        }
        runs
    }

    fn advance_sweep(&mut self, heap: &Heap, clock: Clock, search_time: Duration) {
        let started = clock();
        let is_due = self.has_grown || self.next_sweep.is_none_or(|time| time <= started);
        let mut sweep = match self.sweep.take() {
            Some(sweep) if sweep.is_urgent || !self.has_grown => sweep,
            _ if is_due => self.start_sweep(heap),
            _ => return,
        };
        let search_time =
            if sweep.is_urgent { search_time.max(URGENT_SEARCH_TIME) } else { search_time };

        while let Some(range) = sweep.next_range() {
            let mut candidates = Vec::new();
            self.search(heap, range, &mut candidates);
            for candidate in &candidates {
                let is_new = self.blocks.insert(block_of(heap, candidate), started).is_none();
                sweep.new_blocks += usize::from(is_new);
            }
            if clock() - started >= search_time {
                sweep.cost += clock() - started;
                self.sweep = Some(sweep);
                return;
            }
        }

        let cost = sweep.cost + (clock() - started);
        trace!("a sweep for greenlets took {cost:?}, and found {} new blocks", sweep.new_blocks);
        if sweep.has_new_classes {
            self.eager_until = Some(clock() + EAGER_TIME);
        }
        let is_eager = self.eager_until.is_some_and(|end| clock() < end);
        let expects_more = sweep.new_blocks > 0 || is_eager;
        self.pause = if expects_more { SHORTEST_PAUSE } else { LONGEST_PAUSE.min(2 * self.pause) };
        let pause = if expects_more { cost } else { self.pause.max(PAUSE_PER_COST * cost) };
        self.next_sweep = Some(clock() + pause);
    }

    fn start_sweep(&mut self, heap: &Heap) -> Sweep {
        let is_urgent = std::mem::take(&mut self.has_grown);
        let classes = heap.with_page_cache(|| with_subclasses(heap, self.base_class));
        let has_new_classes = classes.len() > self.classes.len();
        self.classes = classes;
        for &class in &self.classes {
            self.may_be_class[filter_index(class)] = true;
        }
        Sweep {
            ranges: heap.memory().data_ranges(),
            current: 0..0,
            new_blocks: 0,
            cost: Duration::ZERO,
            is_urgent,
            has_new_classes,
        }
    }

    /// Adds the places in `range` at which a word points to one of the classes.
    fn search(&mut self, heap: &Heap, range: Range<u64>, candidates: &mut Vec<Candidate>) {
        let length = range.end - range.start;
        let bytes = &mut self.buffer[..length as usize];
        if heap.memory().read_bytes(range.start, bytes).is_err() {
            // A block can reach past the end of its mapping.
            if length > PAGE_SIZE {
                let middle = range.start + (length / 2).next_multiple_of(PAGE_SIZE).min(length - 1);
                self.search(heap, range.start..middle, candidates);
                self.search(heap, middle..range.end, candidates);
            }
            return;
        }

        let type_offset = heap.offset(OBJECT_TYPE) as u64;
        for (index, &word) in bytes.as_chunks().0.iter().enumerate() {
            let class = u64::from_ne_bytes(word);
            if self.may_be_class[filter_index(class)]
                && self.classes.binary_search(&class).is_ok()
                && candidates.len() < MAX_CANDIDATES
            {
                let address = (range.start + 8 * index as u64).wrapping_sub(type_offset);
                candidates.push(Candidate { address, class });
            }
        }
    }
}

impl Sweep {
    /// It can be empty.
    fn next_range(&mut self) -> Option<Range<u64>> {
        if self.current.is_empty() {
            self.current = self.ranges.next()?;
        }
        let start = self.current.start;
        self.current.start = start + self.current.end.saturating_sub(start).min(BYTES_AT_ONCE);
        Some(start..self.current.start)
    }
}

fn filter_index(word: u64) -> usize {
    (word / 8) as usize % FILTER_SIZE
}

/// The block that has its pointer to its class.
fn block_of(heap: &Heap, candidate: &Candidate) -> u64 {
    let word = candidate.address.wrapping_add(heap.offset(OBJECT_TYPE) as u64);
    word - word % BLOCK_SIZE
}

/// In ascending order.
fn with_subclasses(heap: &Heap, base: u64) -> Vec<u64> {
    let mut classes = HashSet::new();
    let mut unvisited = vec![base];
    while let Some(class) = unvisited.pop()
        && classes.len() < MAX_CLASSES
    {
        if !classes.insert(class) {
            continue;
        }
        let Some(table) = heap.field(class, TYPE_SUBCLASSES) else { continue };
        // The weak references are in a list in Python 2, and in a dictionary in Python 3.
        let in_dict = || Some(heap.dict_entries(table)?.iter().map(|entry| entry.value).collect());
        let references: Vec<u64> = heap.items(table).or_else(in_dict).unwrap_or_default();
        for reference in references.into_iter().take(MAX_CLASSES) {
            let subclass = heap.field(reference, WEAK_REFERENT);
            unvisited.extend(subclass.filter(|&subclass| !heap.is_a(subclass, "NoneType")));
        }
    }

    let mut classes = Vec::from_iter(classes);
    classes.sort_unstable();
    classes
}

pub fn references_of(heap: &Heap, object: u64) -> Option<u64> {
    match heap.layout.objects.references {
        References::OneCount => heap.word(object, OBJECT_REFERENCES),
        References::OwnersAndShared => {
            let owners = heap.word(object, OBJECT_OWNERS_REFERENCES)? as u32;
            let shared =
                heap.word(object, OBJECT_SHARED_REFERENCES)? as i64 >> SHARED_REFERENCES_SHIFT;
            u64::from(owners).checked_add_signed(shared)
        }
    }
}
