//! What flat mode asks about a call before it runs: whether it can take long, and whether it is part
//! of an import.

use protocol::names::Text;

use super::bytecode::instructions;
use super::layout::Jumps;
use super::{Code, Frame};

const IMPORTER: &[u8] = b"<frozen importlib._bootstrap>";

impl Code {
    /// Whether the bytecode jumps backwards. From 3.11 on, code that has run before may wrongly seem to: the
    /// interpreter keeps caches among its instructions.
    pub fn has_loop(self) -> bool {
        self.with_bytecode(|bytecode| match self.0.py.layout().jumps {
            Jumps::Backward(opcodes) => bytecode.iter().step_by(2).any(|it| opcodes.contains(it)),
            Jumps::Absolute { opcodes, bytes } => instructions(bytecode).any(|it| {
                opcodes.contains(&it.opcode) && it.argument.saturating_mul(bytes) <= it.offset
            }),
        })
    }
}

impl Frame {
    /// Whether an import statement is among the callers of the frame that the hook has just been given.
    pub fn is_in_import(self) -> bool {
        self.callers_before_start()
            .filter_map(|frame| frame.code()?.filename())
            .any(|file| matches!(file.as_text(), Some(Text::Ascii(IMPORTER))))
    }
}
