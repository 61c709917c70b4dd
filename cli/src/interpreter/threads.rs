//! An interpreter's threads: their names, and their Python stacks as they are now.

use std::iter::successors;
use std::rc::Rc;

use cpython_layout::layout::*;
use hashbrown::{HashMap, HashSet};

use super::code::{Code, CodeObjects};
use super::heap::{Fields, Heap, MAX_CACHED};
use crate::arch::PTHREAD_TID;
use crate::process::{self, Located};

const MAX_INTERPRETERS: usize = 1 << 10;
const MAX_THREADS: usize = 1 << 16;
const MAX_FRAMES: usize = 1 << 20;
/// The name and the file of the frame that 3.13 and later put before an inlined `__init__`.
const INIT_CLEANUP: &str = "__init__";

pub struct LiveFrame {
    pub code: Rc<Code>,
    pub line: Option<u32>,
    /// Whether its caller's evaluator runs it, with no native call between them. A hook prevents that.
    pub is_inlined: bool,
}

pub struct Threads {
    heap: Rc<Heap>,
    located: Located,
    /// Whether the process knows its threads by other ids than we do.
    is_in_container: bool,
    /// By the process's own id for a thread, the thread states that it had at the last look. It has one for
    /// each interpreter that it has entered.
    states: HashMap<u32, Vec<u64>>,
    /// `threading._active`, which maps each `pthread_t` to its `Thread`.
    active_threads: Option<u64>,
}

impl Threads {
    pub(super) fn new(heap: Rc<Heap>, pid: u32, located: &Located) -> Self {
        let is_in_container = process::id_in_own_namespace(pid) != pid;
        Self {
            heap,
            located: located.clone(),
            is_in_container,
            states: HashMap::new(),
            active_threads: None,
        }
    }

    fn offset(&self, offset: Offset) -> Option<usize> {
        match offset {
            Offset::Fixed(offset) => Some(offset),
            Offset::Published(at) => self.heap.word(self.located.runtime, at).map(|it| it as usize),
        }
    }

    fn follow(&self, address: u64, offset: Offset) -> Option<u64> {
        self.heap.pointer(address, self.offset(offset)?)
    }

    /// The main interpreter is the last.
    fn interpreters(&self) -> Vec<u64> {
        let lists = self.heap.layout.lists;
        let first = match lists.first_interpreter {
            Some(offset) => self.follow(self.located.runtime, offset),
            None => self.heap.pointer(self.located.first_interpreter, 0),
        };
        chain(first, MAX_INTERPRETERS, |it| self.follow(it, lists.interpreter_next))
    }

    fn tid_of_handle(&self, handle: u64) -> Option<u32> {
        self.heap.word(handle, PTHREAD_TID).map(|word| word as u32)
    }

    fn tid_of_state(&self, state: u64) -> Option<u32> {
        self.tid_of_handle(self.follow(state, self.heap.layout.lists.thread_handle)?)
    }

    fn own_id(&self, tid: u32) -> u32 {
        if self.is_in_container { process::id_in_own_namespace(tid) } else { tid }
    }

    fn list_states(&mut self) {
        let mut states = HashMap::<u32, Vec<u64>>::new();
        for interpreter in self.interpreters() {
            let first = self.follow(interpreter, self.heap.layout.lists.interpreter_threads);
            for state in chain(first, MAX_THREADS, |it| self.heap.pointer(it, THREAD_NEXT)) {
                self.tid_of_state(state)
                    .into_iter()
                    .for_each(|tid| states.entry(tid).or_default().push(state));
            }
            if states.len() > MAX_CACHED {
                break;
            }
        }
        self.states = states;
    }

    /// The thread's Python frames, innermost first. `None` if they cannot be read, as when they change meanwhile.
    pub fn stack(&mut self, tid: u32, code: &mut CodeObjects) -> Option<Vec<LiveFrame>> {
        let tid = self.own_id(tid);
        let is_current =
            |states: &Vec<u64>| states.iter().all(|&it| self.tid_of_state(it) == Some(tid));
        if !self.states.get(&tid).is_some_and(is_current) {
            self.list_states();
        }
        let mut frames = Vec::new();
        for &state in self.states.get(&tid).into_iter().flatten() {
            self.read_frames(self.current_frame(state)?, code, &mut frames)?;
        }
        Some(frames)
    }

    fn current_frame(&self, state: u64) -> Option<u64> {
        match self.heap.layout.inlining {
            None => self.heap.word(state, THREAD_FRAME),
            Some(Inlining { thread_cframe: Some(cframe), current_frame, .. }) => {
                self.heap.word(self.heap.word(state, cframe)?, current_frame)
            }
            Some(Inlining { current_frame, .. }) => self.heap.word(state, current_frame),
        }
    }

    fn read_frames(
        &self,
        mut address: u64,
        code: &mut CodeObjects,
        frames: &mut Vec<LiveFrame>,
    ) -> Option<()> {
        let mut seen = HashSet::new();
        while address != 0 {
            (seen.insert(address) && seen.len() < MAX_FRAMES).then_some(())?;
            let fields = self.heap.fields(address, self.heap.layout.frame_variables - 8)?;
            if self.is_entry_frame(&fields) {
                frames.last_mut().into_iter().for_each(|callee| callee.is_inlined = false);
            } else {
                let frame = self.frame(&fields, code)?;
                frames.extend(
                    Some(frame).filter(|it| {
                        (it.code.name(), &*it.code.file) != (INIT_CLEANUP, INIT_CLEANUP)
                    }),
                );
            }
            address = fields.word(self.heap.layout.frame_back);
        }
        Some(())
    }

    fn is_entry_frame(&self, frame: &Fields) -> bool {
        let layout = self.heap.layout;
        let owner = layout.entry_frames.and(layout.inlining).map(|it| frame.byte(it.frame_owner));
        owner.is_some_and(|owner| owner >= FIRST_ENTRY_FRAME_OWNER)
    }

    fn frame(&self, frame: &Fields, objects: &mut CodeObjects) -> Option<LiveFrame> {
        let layout = self.heap.layout;
        let mut code =
            objects.at(frame.word(layout.frame_code) & !(layout.reference_flags as u64))?;
        if let Generators::RunningFlag { frame_generator, .. }
        | Generators::StateInFrame { frame_generator, .. } = layout.generators
        {
            let generator = Some(frame.word(frame_generator)).filter(|&it| it != 0);
            objects.find_qualified_name(&code, generator, frame.word(layout.frame_back));
        }
        let offset = match layout.bytecode {
            Bytecode::InObject { position_bytes, .. } => {
                u64::try_from(frame.int(layout.frame_position))
                    .ok()
                    .map(|it| it * u64::from(position_bytes))
            }
            Bytecode::Inline { .. } | Bytecode::CopiedForThreads { .. } => {
                let instruction = frame.word(layout.frame_position);
                if code.offset_of(instruction).is_none() {
                    code = objects.with_new_copies(code);
                }
                code.offset_of(instruction)
            }
        };
        // Where there are entry frames, the next frame decides.
        let by_flag = layout.subscript_bypass.map(|it| frame.byte(it.frame_is_entry) == 0);
        let is_inlined = by_flag.unwrap_or(layout.entry_frames.is_some());
        Some(LiveFrame { line: offset.and_then(|it| code.line_at(it)), code, is_inlined })
    }

    pub fn can_inline_calls(&self) -> bool {
        self.heap.layout.inlining.is_some()
    }

    /// The name of the thread's `threading.Thread`.
    pub fn name(&mut self, tid: u32) -> Option<String> {
        if self.active_threads.is_none() {
            self.active_threads = self.module_variable("threading", "_active");
        }
        // The hash of an `int` of this size is its value. New threads are the ones that are asked for most.
        let (tid, entries) = (self.own_id(tid), self.heap.dict_entries(self.active_threads?)?);
        let thread = entries.iter().rfind(|entry| self.tid_of_handle(entry.hash) == Some(tid))?;
        self.heap.string(self.heap.attribute(thread.value, "_name")?)
    }

    /// A global variable of one of the main interpreter's modules.
    fn module_variable(&self, module: &str, name: &str) -> Option<u64> {
        let modules =
            self.follow(*self.interpreters().last()?, self.heap.layout.lists.interpreter_modules)?;
        self.heap
            .dict_item(self.heap.field(self.heap.dict_item(modules, module)?, MODULE_DICT)?, name)
    }
}

/// The members of a linked list. It ends early at a cycle, or after `limit` members.
fn chain(first: Option<u64>, limit: usize, next: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
    let mut seen = HashSet::new();
    successors(first, |&it| next(it)).take_while(|&it| seen.insert(it)).take(limit).collect()
}
