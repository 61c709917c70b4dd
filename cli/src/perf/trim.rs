//! Cutting each sample's copy of the stack down to what perf will read of it.
//!
//! perf copies a fixed amount. That must be large, since numpy's frames can take over 16 KB, but in
//! deep mode the unwinder leaves the stack at the innermost trampoline, usually a few hundred bytes in:
//!
//! ```text
//!     | native frames | return address | node | ...the callers' frames, which the tree replaces... |
//! ```
//!
//! The runtime wipes that return address when the call ends, so the pair marks a call that is running.
//! Only one that never returns leaves a false mark, which may later lie in the unused part of a native
//! frame, and cost a sample its Python frames. Such calls are those of a greenlet that is switched out,
//! and those of the threads that a fork leaves behind, whose stacks go to the child's new threads.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use protocol::arch::is_deep_return_address;
use protocol::files::FileKind;

use super::format::{BEFORE_THREAD, Head, Mapping, SAMPLE_TYPE, pid_in, u64_at};

const WORD: usize = size_of::<u64>();
/// The cut follows this many marks, so that one false mark does no harm.
const MARKS: usize = 2;
/// Where false marks come by the dozen. It is what perf copies by default.
const KEPT_IN_DOUBT: usize = 8 << 10;

/// The bits of `sample_type`, for the fields that come before the stack.
const ONE_WORD_FIELDS: u64 = 0b1_0000_0011_1100_1111;
const CALL_CHAIN: u64 = 1 << 5;
const REGISTERS: u64 = 1 << 12;
const STACK: u64 = 1 << 13;
/// Counter values, raw data and branch stacks.
const OTHER_FIELDS: u64 = 1 << 4 | 1 << 10 | 1 << 11;
/// The offset in `struct perf_event_attr`.
const REGISTER_MASK: usize = 80;

pub struct Trimmer {
    sample_type: u64,
    registers: usize,
    /// Those of all processes together.
    images: Ranges,
    trees: Ranges,
    has_greenlets: bool,
    /// The processes that have been forked, and have not called exec since.
    forked: BTreeSet<u32>,
}

#[derive(Default)]
struct Ranges(BTreeMap<u64, u64>);

impl Ranges {
    fn add(&mut self, range: &Range<u64>) {
        let end = self.0.entry(range.start).or_default();
        *end = range.end.max(*end);
    }

    fn hold(&self, address: u64) -> bool {
        self.0.range(..=address).next_back().is_some_and(|(_, &end)| address < end)
    }
}

impl Trimmer {
    /// For the samples of the event that has these `attributes`.
    pub fn new(attributes: &[u8]) -> Self {
        Self {
            sample_type: u64_at(attributes, SAMPLE_TYPE),
            registers: u64_at(attributes, REGISTER_MASK).count_ones() as usize,
            images: Ranges::default(),
            trees: Ranges::default(),
            has_greenlets: false,
            forked: BTreeSet::new(),
        }
    }

    /// Takes each record, before the samples that follow it in time are trimmed.
    pub fn note(&mut self, head: Head, body: &[u8]) {
        if head.is_fork(body) {
            self.forked.insert(pid_in(body));
        } else if head.is_exec() {
            self.forked.remove(&pid_in(body));
        } else if let Some(mapping) = Mapping::parse(head.kind, body) {
            self.note_mapping(&mapping);
        }
    }

    fn note_mapping(&mut self, mapping: &Mapping) {
        let name = mapping.file_name();
        match FileKind::parse(name) {
            Some((FileKind::Image, _)) => self.images.add(&mapping.addresses),
            Some((FileKind::CallTree, owner)) => {
                self.trees.add(&mapping.addresses);
                // It was forked before the recording.
                self.forked.extend((owner != mapping.pid).then_some(mapping.pid));
            }
            _ => self.has_greenlets |= name.contains("greenlet"),
        }
    }

    /// Shortens the body of a sample. One that is not understood stays as it is.
    pub fn trim(&self, sample: &mut Vec<u8>) {
        let Some(room) = self.room_for_stack(sample) else { return };
        // The room's size comes before it, and after it the size of the part that the kernel filled.
        let filled = (u64_at(sample, room.end) as usize).min(room.len());
        let least = if self.is_in_doubt(sample) { KEPT_IN_DOUBT } else { 0 };
        let kept = self.needed(&sample[room.start..][..filled]).max(least).min(filled);
        let end = room.start + kept.next_multiple_of(WORD).max(WORD);
        sample[room.start - WORD..][..WORD].copy_from_slice(&(end - room.start).to_le_bytes());
        sample.splice(end..room.end + WORD, kept.to_le_bytes());
    }

    fn is_in_doubt(&self, sample: &[u8]) -> bool {
        let ids = u64_at(sample, WORD * (self.sample_type & BEFORE_THREAD).count_ones() as usize);
        let (pid, tid) = (ids as u32, (ids >> 32) as u32);
        self.has_greenlets || (tid != pid && self.forked.contains(&pid))
    }

    fn room_for_stack(&self, sample: &[u8]) -> Option<Range<usize>> {
        let has = |field| self.sample_type & field != 0;
        let number = |at| u16::try_from(u64_at(sample, at)).ok().map(usize::from);
        if !has(STACK) || has(OTHER_FIELDS) {
            return None;
        }
        let mut at = WORD * (self.sample_type & ONE_WORD_FIELDS).count_ones() as usize;
        if has(CALL_CHAIN) {
            at += WORD * (1 + number(at)?);
        }
        if has(REGISTERS) {
            // A sample with no user context has no registers after this word.
            at += WORD * (1 + if number(at)? == 0 { 0 } else { self.registers });
        }
        let room = at + WORD..at + WORD + number(at)?;
        (!room.is_empty() && room.len() % WORD == 0 && room.end + WORD <= sample.len())
            .then_some(room)
    }

    fn needed(&self, stack: &[u8]) -> usize {
        let is_mark = |&at: &usize| {
            let address = u64_at(stack, at);
            is_deep_return_address(address)
                && self.images.hold(address)
                && self.trees.hold(u64_at(stack, at + WORD))
        };
        let last = (0..stack.len()).step_by(WORD).filter(is_mark).nth(MARKS - 1);
        // perf does not read the last word of a copy.
        last.map_or(stack.len(), |at| at + 3 * WORD)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SLOT_SIZE: u64 = protocol::arch::DEEP_SLOT_SIZE as u64;
    const RETURN_OFFSET: u64 = protocol::arch::DEEP_RETURN_OFFSET as u64;
    const IMAGE: u64 = 0x10_0000;
    const TREE: u64 = 0x20_0000;
    const MARK: [u64; 2] = [IMAGE + 3 * SLOT_SIZE + RETURN_OFFSET, TREE + 16];
    const ROOM: usize = 2048;

    fn bytes(words: &[u64]) -> Vec<u8> {
        words.iter().flat_map(|word| word.to_le_bytes()).collect()
    }

    /// For samples with an address, a time, a call chain, two registers and a stack.
    fn trimmer(other_file: &str) -> Trimmer {
        let mut attributes = [0; 16];
        attributes[SAMPLE_TYPE / WORD] = 0b101 | CALL_CHAIN | REGISTERS | STACK;
        attributes[REGISTER_MASK / WORD] = 0b1001;
        let mut trimmer = Trimmer::new(&bytes(&attributes));
        for (start, path) in
            [(IMAGE, "/t/perftramp-1-a.so"), (TREE, "/t/perftramp-1-b.tree"), (0, other_file)]
        {
            trimmer.note_mapping(&Mapping {
                pid: 1,
                addresses: start..start + 4096,
                path: path.into(),
            });
        }
        trimmer
    }

    /// With `room` words for `stack`, and one more field after it.
    fn sample(stack: &[u64], room: usize) -> Vec<u8> {
        let (before, slack) =
            ([7, 7, 1, 7, 2, 7, 7, (room * WORD) as u64], vec![9; room - stack.len()]);
        bytes(&[&before, stack, &slack, &[size_of_val(stack) as u64, 5]].concat())
    }

    fn trimmed(stack: &[u64], other_file: &str) -> Vec<u8> {
        let mut sample = sample(stack, ROOM);
        trimmer(other_file).trim(&mut sample);
        sample
    }

    #[test]
    fn a_stack_is_cut_after_its_second_trampoline() {
        let not_marks = [MARK[0] - RETURN_OFFSET, MARK[1], MARK[0], 0, MARK[0] + 4096, MARK[1]];
        let stack = [&not_marks[..], &MARK, &[1], &MARK, &[2], &MARK].concat();
        assert_eq!(trimmed(&stack, "/lib/libc.so.6"), sample(&stack[..12], 12));
    }

    #[test]
    fn without_trampolines_only_the_unfilled_room_goes() {
        assert_eq!(trimmed(&[1, 2, 3], "/lib/libc.so.6"), sample(&[1, 2, 3], 3));
    }

    #[test]
    fn with_greenlets_the_first_marks_are_not_trusted() {
        let (stack, kept) = (MARK.repeat(ROOM / 2), KEPT_IN_DOUBT / WORD);
        assert_eq!(trimmed(&stack, "/lib/_greenlet.so"), sample(&stack[..kept], kept));
    }

    proptest! {
        #![proptest_config(crate::perf::seeded())]

        #[test]
        fn no_bytes_make_a_sample_grow(
            words in prop::collection::vec(prop_oneof![0_u64..3, 0_u64..80, any::<u64>()], 0..24),
        ) {
            let mut sample = bytes(&words);
            trimmer("").trim(&mut sample);
            prop_assert!(sample.len() <= words.len() * WORD && sample.len().is_multiple_of(WORD));
        }
    }
}
