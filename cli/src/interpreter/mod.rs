//! Reading a running interpreter's memory from outside its process, which is never paused.
//!
//! That memory can change at any moment, and may hold anything. So every length and every chain has a limit,
//! and a read that makes no sense gives `None`.

mod code;
mod heap;
mod threads;

use std::rc::Rc;

use anyhow::Result;

pub use self::code::{Code, CodeObjects};
use self::heap::Heap;
pub use self::threads::{LiveFrame, Threads};
use crate::process::{Process, locate_interpreter};

pub struct Interpreter {
    pub code: CodeObjects,
    pub threads: Threads,
}

impl Interpreter {
    pub fn open(pid: u32) -> Result<Self> {
        let process = Process::open_for_reading(pid)?;
        let located = locate_interpreter(&process)?;
        let heap = Rc::new(Heap::new(Box::new(process), located.layout));
        Ok(Self {
            code: CodeObjects::new(Rc::clone(&heap), located.code_type),
            threads: Threads::new(heap, pid, &located),
        })
    }
}
