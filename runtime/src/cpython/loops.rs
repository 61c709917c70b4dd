//! What flat mode asks about a call before it runs: whether it can take long, and whether it is part
//! of an import.

use super::layout::{Jumps, OBJECT_SIZE, Position, Qualname};
use super::{Code, Frame};
use crate::name::Text;

const EXTENDED_ARG: u8 = 144;
const IMPORTER: &[u8] = b"<frozen importlib._bootstrap>";

impl Code {
    /// Whether the bytecode jumps backwards. On 3.11, code that has run before may seem to: the
    /// interpreter keeps caches among its instructions.
    pub fn has_loop(self) -> bool {
        let layout = self.0.py.layout();
        // SAFETY: the layout says so. The size of a 3.11 code object counts its two-byte instructions,
        // which change only while it runs.
        unsafe {
            match (layout.position, layout.qualname) {
                (Position::Pointer { code_instructions }, _) => {
                    let length = 2 * self.0.read::<usize>(OBJECT_SIZE);
                    let bytecode =
                        std::slice::from_raw_parts(self.0.place(code_instructions), length);
                    jumps_back(bytecode, layout.jumps)
                }
                (_, Qualname::Derived { code_bytecode, .. }) => (self.0.field(code_bytecode))
                    .is_some_and(|it| jumps_back(it.as_bytes().unwrap_or_default(), layout.jumps)),
                _ => false,
            }
        }
    }
}

impl Frame {
    /// Whether an import statement is among the callers of the frame that the hook has just been given.
    pub fn is_in_import(self) -> bool {
        std::iter::successors(self.starter(), |frame| frame.back())
            .filter_map(|frame| frame.code()?.filename())
            .any(|file| matches!(file.as_text(), Some(Text::Ascii(IMPORTER))))
    }
}

fn jumps_back(bytecode: &[u8], jumps: Jumps) -> bool {
    let mut extended = 0;
    bytecode.as_chunks().0.iter().enumerate().any(|(index, &[opcode, argument])| {
        let argument = std::mem::take(&mut extended) | usize::from(argument);
        if opcode == EXTENDED_ARG {
            extended = argument << 8;
        }
        match jumps {
            Jumps::Backward(opcodes) => opcodes.contains(&opcode),
            Jumps::Absolute { opcodes, bytes } => {
                opcodes.contains(&opcode) && argument.saturating_mul(bytes) <= 2 * index
            }
        }
    })
}
