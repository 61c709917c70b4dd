//! What only a process that is still running can tell about a sample: the running line, the name of a function
//! that has no trampoline, the callers of a very large frame, and a thread's Python name.

use std::rc::Rc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use protocol::names::MARKER_FILE;

use super::running_code::{EvaluatorWords, InstructionPlaces};
use crate::interpreter::{Code, Interpreter};
use crate::process::Process;
use crate::profile::{Frame, FrameId, Frames, Kind, Line};

/// An interpreter that cannot be read may still be starting. The wait before the next attempt doubles.
const FIRST_RETRY: Duration = Duration::from_millis(10);
const LAST_RETRY: Duration = Duration::from_secs(5);

pub struct LiveProcess {
    pid: u32,
    memory: Option<Process>,
    interpreter: Option<Interpreter>,
    next_attempt: Instant,
    retry_after: Duration,
    /// How often each function's code object has not been among the known ones.
    misses: HashMap<FrameId, u32>,
}

impl LiveProcess {
    pub fn new(pid: u32) -> Self {
        Self {
            pid,
            memory: None,
            interpreter: None,
            next_attempt: Instant::now(),
            retry_after: FIRST_RETRY,
            misses: HashMap::new(),
        }
    }

    pub fn interpreter(&mut self) -> Option<&mut Interpreter> {
        if self.interpreter.is_none() && Instant::now() >= self.next_attempt {
            self.interpreter = Interpreter::open(self.pid).ok();
            self.next_attempt = Instant::now() + self.retry_after;
            self.retry_after = (2 * self.retry_after).min(LAST_RETRY);
        }
        self.interpreter.as_mut()
    }

    pub fn memory(&mut self) -> Option<&Process> {
        if self.memory.is_none() {
            self.memory = Process::open_for_reading(self.pid).ok();
        }
        self.memory.as_ref()
    }

    /// The line that thread `tid` was running in the function of the frame `id`.
    pub fn running_line(
        &mut self,
        tid: u32,
        (id, function): (FrameId, &Frame),
        words: &EvaluatorWords,
        places: &mut InstructionPlaces,
    ) -> Option<u32> {
        self.interpreter().filter(|_| function.file != MARKER_FILE)?;
        let (Interpreter { code: objects, threads }, misses) =
            (self.interpreter.as_mut()?, self.misses.entry(id).or_default());
        let code = words.code_of(function, objects, false).or_else(|| {
            // A search takes many reads, and is in vain at the very start and end of a call.
            *misses = misses.saturating_add(1);
            words.code_of(function, objects, *misses < 8 || misses.is_multiple_of(misses.isqrt()))
        })?;
        places.line(words, &code).or_else(|| {
            // In one long call nothing moves, so nothing is learned. But then the thread is still at that line.
            let now = threads
                .stack(tid, objects)?
                .into_iter()
                .next()
                .filter(|it| it.code.address == code.address)?;
            now.line.filter(|&line| words.has_line(&code, line))
        })
    }

    /// The functions whose evaluators are running calls that those functions made while names were disabled.
    pub fn inlining_functions(&mut self, tid: u32) -> Option<Vec<Rc<Code>>> {
        let Interpreter { code, threads } =
            self.interpreter().filter(|it| it.threads.can_inline_calls())?;
        let stack = threads.stack(tid, code)?;
        let calls = stack.windows(2).filter(|pair| pair[0].is_inlined && !pair[1].is_inlined);
        Some(calls.map(|pair| Rc::clone(&pair[1].code)).collect())
    }

    /// The function that an evaluator without a trampoline was running, and then its callers. They can be read
    /// now, because a call that began before names were enabled is usually a long one.
    pub fn running_frames(
        &mut self,
        tid: u32,
        words: &EvaluatorWords,
        places: &mut InstructionPlaces,
        has_lines: bool,
        frames: &mut Frames,
    ) -> Option<Vec<FrameId>> {
        let Interpreter { code: objects, threads } = self.interpreter()?;
        let mut stack = threads.stack(tid, objects)?;
        let mut stack = stack.split_off(places.frame_in(words, &stack)?);
        let own = &mut stack[0];
        own.line = places
            .line(words, &own.code)
            .or(own.line.filter(|&line| words.has_line(&own.code, line)));
        Some(
            stack
                .iter()
                .map(|it| frames.intern(python_frame(&it.code, it.line, has_lines)))
                .collect(),
        )
    }
}

pub fn python_frame(code: &Code, line: Option<u32>, has_lines: bool) -> Frame {
    let line = if has_lines { line.map_or(Line::Unknown, Line::At) } else { Line::NotRecorded };
    Frame {
        kind: Kind::Python,
        name: code.name().into(),
        file: code.file.clone(),
        line,
        first_line: Some(code.first_line),
    }
}
