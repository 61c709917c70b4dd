//! An interpreter's threads: their names, and their Python stacks as they are now.

use std::collections::BTreeSet;
use std::iter::successors;
use std::mem::{Discriminant, discriminant};
use std::rc::Rc;
use std::time::{Duration, Instant};

use cpython_layout::layout::*;
use hashbrown::{HashMap, HashSet};
use log::{Level, log};
use profile::{Frame, Kind, Line};
use remote_process::core_file::CoreFile;

use crate::code::{Code, CodeObjects};
use crate::error::StackError;
use crate::heap::{Fields, Heap};
use crate::{Clock, Located, MAX_INTERPRETERS};

const MAX_THREADS: usize = 1 << 16;
/// The longest that a thread state or a module that was not there is taken to be still missing.
const RELISTING_INTERVAL: Duration = Duration::from_millis(10);
/// The longest that a thread is expected to take to start.
const STARTING_TIME: Duration = Duration::from_millis(250);
const MAX_FRAMES: usize = 1 << 20;

#[derive(Clone)]
pub struct LiveFrame {
    pub code: Rc<Code>,
    pub line: Option<u32>,
    /// Whether it is in a `while` loop, or is taking the next item of a `for` loop.
    pub is_in_open_loop: bool,
    /// Where the interpreter's own structure for it is.
    pub address: u64,
    /// It is set in the outermost of the frames that one call of the evaluator runs. From 3.11 on, it is an
    /// address in that evaluator's native stack frame, and before that it is zero.
    pub anchor: Option<u64>,
}

/// The start of one of the interpreter's frames.
pub(super) struct FrameCopy {
    address: u64,
    fields: Fields,
    /// As [`LiveFrame::anchor`]. An entry frame has it in place of the frame that it has called.
    anchor: Option<u64>,
}

/// What shows that an interpreter has got a new thread state, which is put first in its list. That may have the address
/// of a freed one, and its thread and its successor then tell the two apart.
#[derive(PartialEq)]
struct NewestState {
    address: u64,
    handle: Option<u64>,
    next: Option<u64>,
}

pub struct Threads {
    pub(super) heap: Rc<Heap>,
    pub(super) located: Located,
    /// The core that this reads, in place of a running process.
    pub(super) core: Option<Rc<CoreFile>>,
    /// Whether the process knows its threads by other ids than we do.
    is_in_container: bool,
    /// By the process's own id for a thread, the thread states that it had at the last look. It has one for
    /// each interpreter that it has entered.
    states: HashMap<u32, Vec<u64>>,
    /// What [`newest_states`](Self::newest_states) gave at the last look. It changes when a thread gets a state.
    listed_newest: Vec<NewestState>,
    /// Until then, a state may be waiting for its thread to start.
    starting_until: Instant,
    /// `threading._active`, which maps each `pthread_t` to its `Thread`.
    active_threads: Option<u64>,
    listed_at: Instant,
    next_import_check: Instant,
    pub(super) clock: Clock,
    /// The kinds of failure that are in the debug log already.
    logged_errors: HashSet<Discriminant<StackError>>,
}

impl Threads {
    pub(super) fn new(
        heap: Rc<Heap>,
        located: &Located,
        is_in_container: bool,
        clock: Clock,
    ) -> Self {
        Self {
            heap,
            located: located.clone(),
            core: None,
            is_in_container,
            states: HashMap::new(),
            listed_newest: Vec::new(),
            starting_until: clock(),
            active_threads: None,
            listed_at: clock(),
            next_import_check: clock(),
            clock,
            logged_errors: HashSet::new(),
        }
    }

    fn offset(&self, offset: Offset) -> Option<usize> {
        match offset {
            Offset::Fixed(offset) => Some(offset),
            Offset::Published(at) => {
                self.heap.word(self.located.runtime, at).map(|offset| offset as usize)
            }
        }
    }

    pub(super) fn follow(&self, address: u64, offset: Offset) -> Option<u64> {
        self.heap.pointer(address, self.offset(offset)?)
    }

    /// The main interpreter is the last.
    pub(super) fn interpreters(&self) -> Vec<u64> {
        let lists = self.heap.layout.lists;
        let first = match lists.first_interpreter {
            Some(offset) => self.follow(self.located.runtime, offset),
            None => self.heap.pointer(self.located.first_interpreter, 0),
        };
        chain(first, MAX_INTERPRETERS, |interpreter| {
            self.follow(interpreter, lists.interpreter_next)
        })
    }

    /// The process's own id for the thread that has this `pthread_t`.
    pub fn tid_of_handle(&self, handle: u64) -> Option<u32> {
        self.heap.word(handle, self.located.handle_tid_offset).map(|word| word as u32)
    }

    pub(super) fn tid_of_state(&self, state: u64) -> Option<u32> {
        self.tid_of_handle(self.follow(state, self.heap.layout.lists.thread_handle)?)
    }

    /// The id that the process knows thread `tid` by.
    pub fn tid_in_namespace(&self, tid: u32) -> u32 {
        if self.is_in_container { remote_process::id_in_own_namespace(tid) } else { tid }
    }

    pub(super) fn all_states(&self) -> Vec<u64> {
        self.states_by_interpreter().concat()
    }

    fn states_by_interpreter(&self) -> Vec<Vec<u64>> {
        let mut lists = Vec::new();
        let mut room = MAX_THREADS;
        for interpreter in self.interpreters() {
            let first = self.follow(interpreter, self.heap.layout.lists.interpreter_threads);
            let next = |state| self.heap.pointer(state, self.heap.layout.thread.next);
            let list = chain(first, room, next);
            room -= list.len();
            lists.push(list);
        }
        lists
    }

    fn newest_states(&self) -> Vec<NewestState> {
        let layout = self.heap.layout;
        let mut newest = Vec::new();
        for interpreter in self.interpreters() {
            if let Some(address) = self.follow(interpreter, layout.lists.interpreter_threads) {
                let handle = self.follow(address, layout.lists.thread_handle);
                let next = self.heap.pointer(address, layout.thread.next);
                newest.push(NewestState { address, handle, next });
            }
        }
        newest
    }

    /// The process's own ids for the threads that have a thread state.
    pub fn tids(&self) -> BTreeSet<u32> {
        self.all_states().into_iter().filter_map(|state| self.tid_of_state(state)).collect()
    }

    /// The thread's Python frames, innermost first.
    pub fn stack(
        &mut self,
        tid: u32,
        code: &mut CodeObjects,
    ) -> Result<Vec<LiveFrame>, StackError> {
        let result = self.read_stack(self.tid_in_namespace(tid), code);
        if let Err(error) = &result {
            let is_new = self.logged_errors.insert(discriminant(error));
            let level = if is_new { Level::Debug } else { Level::Trace };
            log!(level, "thread {tid}: a read of its Python frames has failed: {error}");
        }
        result
    }

    fn read_stack(
        &mut self,
        tid: u32,
        code: &mut CodeObjects,
    ) -> Result<Vec<LiveFrame>, StackError> {
        if self.can_use_listed_states(tid) {
            // A state that has been freed can still have its thread's id, but has no frames that can be read.
            let stack = self.read_frames(tid, code);
            let has_frames = stack.as_ref().is_ok_and(|frames| !frames.is_empty());
            if has_frames || !self.list_may_be_stale() {
                return stack;
            }
        }

        self.list_states(tid)?;
        self.read_frames(tid, code)
    }

    /// Those of the states that the thread had at the last look.
    fn read_frames(&self, tid: u32, code: &mut CodeObjects) -> Result<Vec<LiveFrame>, StackError> {
        // The frames are copied first, so that they have the least time to change.
        let mut innermost = Vec::new();
        let copies = self.heap.with_page_cache(|| {
            let mut chains = Vec::new();
            for &state in self.states.get(&tid).into_iter().flatten() {
                let frame = self.current_frame(state)?;
                innermost.push((state, frame));
                let mut chain = Vec::new();
                self.copy_frames(frame, &mut chain)?;
                self.add_anchors(state, &mut chain);
                chains.push(chain);
            }
            // The native stack grows downwards. Without anchors, the newest interpreter stays first.
            chains.sort_by_key(|chain| chain.iter().find_map(|copy| copy.anchor));
            Ok(chains.into_iter().flatten().collect::<Vec<_>>())
        });

        // A new thread's state has its creator's id until that thread starts, which it may have done meanwhile.
        let is_foreign = |&(state, _): &(u64, u64)| self.tid_of_state(state) != Some(tid);
        if innermost.len() > 1 && innermost.iter().any(is_foreign) {
            return Err(StackError::Changed);
        }

        let frames = copies.and_then(|copies| self.decode_frames(&copies, code));
        frames.map_err(|error| self.cause_of(error, &innermost))
    }

    /// Those of the thread's frames that can be read, after [`stack`](Self::stack) has failed in damaged memory.
    pub fn readable_frames(&self, tid: u32, code: &mut CodeObjects) -> Vec<LiveFrame> {
        let mut copies = Vec::new();
        for &state in self.states.get(&self.tid_in_namespace(tid)).into_iter().flatten() {
            let start = copies.len();
            _ = self.current_frame(state).and_then(|frame| self.copy_frames(frame, &mut copies));
            self.add_anchors(state, &mut copies[start..]);
        }
        copies.retain(|copy| self.is_entry_frame(&copy.fields) || self.frame(copy, code).is_ok());
        self.decode_frames(&copies, code).unwrap_or_default()
    }

    /// A running thread can leave anything in the frames that have returned. `innermost` has each thread state
    /// with the frame at which the read began.
    fn cause_of(&self, error: StackError, innermost: &[(u64, u64)]) -> StackError {
        for &(state, frame) in innermost {
            match self.current_frame(state) {
                Ok(now) if now == frame => {}
                Err(StackError::Exited) => return StackError::Exited,
                _ => return StackError::Changed,
            }
        }
        error
    }

    /// Whether the states that the thread had at the last look are still its own, and it has entered no other interpreter.
    fn can_use_listed_states(&self, tid: u32) -> bool {
        let Some(states) = self.states.get(&tid) else { return false };
        let are_its_own = states.iter().all(|&state| self.tid_of_state(state) == Some(tid));
        are_its_own && (self.interpreters().len() == 1 || !self.list_may_be_stale())
    }

    /// Whether any thread may have got a state since the last look.
    fn list_may_be_stale(&self) -> bool {
        let now = (self.clock)();
        now - self.listed_at >= RELISTING_INTERVAL
            || now < self.starting_until
            || self.newest_states() != self.listed_newest
    }

    /// Finds every thread's states. Thread `wanted` gets an entry even if it has none.
    fn list_states(&mut self, wanted: u32) -> Result<(), StackError> {
        let newest = self.newest_states();
        let mut states = HashMap::<u32, Vec<u64>>::new();
        let mut may_be_starting = false;
        for list in self.states_by_interpreter() {
            let mut tids = HashSet::new();
            for state in list {
                let tid = self.tid_of_state(state);
                // Until a new thread starts, its state has no id or its creator's.
                may_be_starting |= tid.is_none() || !tids.insert(tid);
                if let Some(tid) = tid {
                    states.entry(tid).or_default().push(state);
                }
            }
        }
        if states.is_empty() && self.has_exited() {
            return Err(StackError::Exited);
        }

        // Threads that run no Python code are remembered too, so that they do not cause a listing each time.
        let without_states = self.states.iter().filter(|(_, states)| states.is_empty());
        for (&tid, _) in without_states.take(MAX_THREADS) {
            states.entry(tid).or_default();
        }
        states.entry(wanted).or_default();

        self.states = states;
        self.listed_at = (self.clock)();
        if !may_be_starting {
            self.starting_until = self.listed_at;
        } else if newest != self.listed_newest {
            self.starting_until = self.listed_at + STARTING_TIME;
        }
        self.listed_newest = newest;
        Ok(())
    }

    fn has_exited(&self) -> bool {
        self.heap.read_word("a type", self.located.code_type, 0) == Err(StackError::Exited)
    }

    pub(super) fn current_frame(&self, state: u64) -> Result<u64, StackError> {
        let heap = &self.heap;
        match heap.layout.inlining {
            None => heap.read_word("a thread state", state, heap.layout.thread.frame),
            Some(Inlining { thread_cframe: Some(cframe), current_frame, .. }) => {
                let cframe = heap.read_word("a thread state", state, cframe)?;
                heap.read_word("a _PyCFrame", cframe, current_frame)
            }
            Some(Inlining { current_frame, .. }) => {
                heap.read_word("a thread state", state, current_frame)
            }
        }
    }

    /// The copy ends with the frame's first variable.
    fn copy_frame(&self, address: u64) -> Result<FrameCopy, StackError> {
        let fields = self.heap.read_fields("a frame", address, self.heap.layout.frame_variables)?;
        Ok(FrameCopy { address, fields, anchor: None })
    }

    /// Appends the frame at `address` and its callers.
    pub(super) fn copy_frames(
        &self,
        mut address: u64,
        copies: &mut Vec<FrameCopy>,
    ) -> Result<(), StackError> {
        let mut seen = HashSet::new();
        while address != 0 {
            if !seen.insert(address) || seen.len() >= MAX_FRAMES {
                return Err(StackError::Endless { address });
            }
            let copy = self.copy_frame(address)?;
            address = copy.fields.word(self.heap.layout.frame_back);
            copies.push(copy);
        }
        Ok(())
    }

    /// Marks where each call of the evaluator begins, in the `chain` of frames of one thread state.
    fn add_anchors(&self, state: u64, chain: &mut [FrameCopy]) {
        let layout = self.heap.layout;
        match (layout.inlining, layout.subscript_bypass) {
            (None, _) => {
                for copy in chain {
                    copy.anchor = Some(0);
                }
            }
            (Some(Inlining { thread_cframe: Some(offset), .. }), Some(flags)) => {
                let mut cframe = self.heap.word(state, offset).unwrap_or(0);
                for copy in chain {
                    if copy.fields.byte(flags.frame_is_entry) != 0 {
                        copy.anchor = Some(cframe);
                        cframe = self.heap.word(cframe, CFRAME_PREVIOUS).unwrap_or(0);
                    }
                }
            }
            (Some(_), _) => {
                for copy in chain {
                    if self.is_entry_frame(&copy.fields) {
                        copy.anchor = Some(copy.address);
                    }
                }
            }
        }
    }

    /// Leaves out the frames that the interpreter has added for itself.
    pub(super) fn decode_frames(
        &self,
        copies: &[FrameCopy],
        code: &mut CodeObjects,
    ) -> Result<Vec<LiveFrame>, StackError> {
        let mut frames: Vec<LiveFrame> = Vec::new();
        for copy in copies {
            if self.is_entry_frame(&copy.fields) {
                if let Some(callee) = frames.last_mut() {
                    callee.anchor = callee.anchor.or(copy.anchor);
                }
                continue;
            }
            let frame = self.frame(copy, code)?;
            if !frame.code.text.is_init_cleanup() {
                frames.push(frame);
            }
        }
        Ok(frames)
    }

    pub(super) fn frame_at(
        &self,
        address: u64,
        code: &mut CodeObjects,
    ) -> Result<LiveFrame, StackError> {
        self.frame(&self.copy_frame(address)?, code)
    }

    fn is_entry_frame(&self, frame: &Fields) -> bool {
        let layout = self.heap.layout;
        let Some(inlining) = layout.inlining else { return false };
        layout.entry_frames.is_some() && frame.byte(inlining.frame_owner) >= FIRST_ENTRY_FRAME_OWNER
    }

    fn frame(&self, copy: &FrameCopy, objects: &mut CodeObjects) -> Result<LiveFrame, StackError> {
        let &FrameCopy { address, fields: ref frame, anchor } = copy;
        let layout = self.heap.layout;
        let mut code = objects.at(self.heap.referent(frame.word(layout.frame_code)))?;
        code.find_qualified_name(&self.heap, frame);
        let offset = match layout.bytecode {
            Bytecode::InObject { position_bytes, .. } => {
                u64::try_from(frame.int(layout.frame_position))
                    .ok()
                    .map(|position| position * u64::from(position_bytes))
            }
            Bytecode::Inline { .. } | Bytecode::CopiedForThreads { .. } => {
                let instruction = frame.word(layout.frame_position);
                if code.offset_of(instruction).is_none() {
                    code = objects.with_new_copies(code);
                }
                code.offset_of(instruction)
            }
        };
        let line = offset.and_then(|offset| code.line_at(offset));
        let is_in_open_loop = offset.is_some_and(|offset| code.is_in_open_loop(offset));
        Ok(LiveFrame { code, line, is_in_open_loop, address, anchor })
    }

    /// Each `threading.Thread`, by the process's own id for its thread.
    fn thread_objects(&mut self) -> Vec<(u32, u64)> {
        if self.active_threads.is_none() && self.next_import_check <= (self.clock)() {
            self.active_threads = self
                .heap
                .with_page_cache(|| self.heap.dict_item(self.module("threading")?, "_active"));
            self.next_import_check = (self.clock)() + RELISTING_INTERVAL;
        }
        // The hash of an `int` of this size is its value.
        let entries = self
            .active_threads
            .and_then(|active| self.heap.dict_entries(active))
            .unwrap_or_default();
        entries
            .iter()
            .filter_map(|entry| Some((self.tid_of_handle(entry.hash)?, entry.value)))
            .collect()
    }

    fn name_of(&self, thread: u64) -> Option<String> {
        self.heap.string(self.heap.attribute(thread, self.heap.layout.lists.thread_name)?)
    }

    /// The name of the thread's `threading.Thread`.
    pub fn name(&mut self, tid: u32) -> Option<String> {
        let tid = self.tid_in_namespace(tid);
        self.thread_objects()
            .into_iter()
            .rfind(|&(own, _)| own == tid)
            .and_then(|(_, thread)| self.name_of(thread))
    }

    /// All such names, by the process's [own id](Self::tid_in_namespace) for each thread.
    pub fn names(&mut self) -> HashMap<u32, String> {
        let threads = self.thread_objects();
        self.heap.with_page_cache(|| {
            threads
                .into_iter()
                .filter_map(|(tid, thread)| Some((tid, self.name_of(thread)?)))
                .collect()
        })
    }

    /// The dictionary of one of the main interpreter's modules.
    pub(super) fn module(&self, name: &str) -> Option<u64> {
        self.heap.field(self.heap.dict_item(self.modules()?, name)?, MODULE_DICT)
    }

    /// The main interpreter's `sys.modules`.
    pub(super) fn modules(&self) -> Option<u64> {
        self.follow(*self.interpreters().last()?, self.heap.layout.lists.interpreter_modules)
    }
}

impl LiveFrame {
    pub fn to_frame(&self) -> Frame {
        let line = self.line.map_or(Line::Unknown, Line::At);
        let name = self.code.name().into();
        let file = self.code.text.file.clone();
        Frame { kind: Kind::Python, name, file, line, first_line: Some(self.code.text.first_line) }
    }
}

/// The members of a linked list. It ends early at a cycle, or after `limit` members.
fn chain(first: Option<u64>, limit: usize, next: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
    let mut seen = HashSet::new();
    successors(first, |&member| next(member))
        .take_while(|&member| seen.insert(member))
        .take(limit)
        .collect()
}
