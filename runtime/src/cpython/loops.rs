//! What flat mode asks about a call before it runs: whether it can take long, and whether it is part
//! of an import.

use protocol::names::Text;

use super::bytecode::{Instruction, instructions};
use super::layout::Jumps;
use super::{Code, Frame};

const IMPORTER: &[u8] = b"<frozen importlib._bootstrap>";

impl Code {
    /// Whether the bytecode jumps backwards. On 3.11, code that has run before may wrongly seem to: the
    /// interpreter keeps caches among its instructions.
    pub fn has_loop(self) -> bool {
        let jumps = self.0.py.layout().jumps;
        self.with_bytecode(|bytecode| instructions(bytecode).any(|it| jumps_back(it, jumps)))
    }
}

impl Frame {
    /// Whether an import statement is among the callers of the frame that the hook has just been given.
    pub fn is_in_import(self) -> bool {
        std::iter::successors(self.caller_before_start(), |frame| frame.caller())
            .filter_map(|frame| frame.code()?.filename())
            .any(|file| matches!(file.as_text(), Some(Text::Ascii(IMPORTER))))
    }
}

fn jumps_back(Instruction { offset, opcode, argument }: Instruction, jumps: Jumps) -> bool {
    match jumps {
        Jumps::Backward(opcodes) => opcodes.contains(&opcode),
        Jumps::Absolute { opcodes, bytes } => {
            opcodes.contains(&opcode) && argument.saturating_mul(bytes) <= offset
        }
    }
}
