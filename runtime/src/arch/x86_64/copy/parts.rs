//! Finding all of a function's code, and every address in it.
//!
//! The unwind tables say where the function ends, also in a stripped program. A compiler may move its
//! rare paths into a cold part elsewhere. A jump leads to such a part, rather than to another function,
//! if the rules at its target say that a frame is on the stack.

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};

use super::unwind::{Row, UnwindTables};
use super::{CopyError, Module, NO_MEMORY, REACH};

/// Real evaluators have two parts, and under 200 KB.
const MAX_PARTS: usize = 8;
const MAX_BYTES: u64 = 384 << 10;

/// A contiguous range of instructions.
pub struct Part<'a> {
    pub start: u64,
    pub code: &'a [u8],
    pub rows: Vec<Row>,
    /// For each byte, whether an instruction starts there.
    starts: Vec<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Jump,
    Call,
    /// A `lea`.
    Address,
    /// Any other operand that is relative to `rip`.
    Data,
    /// A number that may be an address in a program that is not position-independent.
    Absolute,
}

/// A 32-bit operand.
#[derive(Clone, Copy)]
pub struct Reference {
    pub usage: Use,
    pub target: u64,
    /// The addresses of the operand, and of the next instruction.
    pub field: u64,
    pub next: u64,
}

pub struct Parts<'a> {
    /// The first starts with the function's entry.
    pub all: Vec<Part<'a>>,
    pub references: Vec<Reference>,
    unwind_tables: UnwindTables<'a>,
}

impl Part<'_> {
    pub fn offset_of(&self, address: u64) -> Option<usize> {
        usize::try_from(address.checked_sub(self.start)?).ok().filter(|&it| it < self.code.len())
    }

    fn has_instruction_at(&self, address: u64) -> bool {
        self.offset_of(address).and_then(|offset| self.starts.get(offset)) == Some(&true)
    }
}

impl<'a> Parts<'a> {
    pub fn find(module: &'a impl Module, entry: u64) -> Result<Self, CopyError> {
        let unwind_tables =
            UnwindTables::of(module).ok_or(CopyError("no unwind tables for the code", entry))?;
        let mut parts = Self { all: Vec::new(), references: Vec::new(), unwind_tables };
        parts.add(module, entry)?;
        if parts.all.first().map(|part| part.start) != Some(entry) {
            return Err(CopyError("no function in the unwind tables starts", entry));
        }
        parts.follow_jumps(module).map(|()| parts)
    }

    /// Whether `address` is in a cold part that is not among these.
    pub fn is_in_missing_part(&self, address: u64) -> bool {
        !self.contains(address) && self.unwind_tables.is_mid_function(address)
    }

    /// Adds the part that holds `address`, and those that it leads to.
    pub fn extend_to(&mut self, module: &'a impl Module, address: u64) -> Result<(), CopyError> {
        self.add(module, address)?;
        self.follow_jumps(module)
    }

    fn follow_jumps(&mut self, module: &'a impl Module) -> Result<(), CopyError> {
        let mut seen = 0;
        while let Some(&Reference { usage, target, .. }) = self.references.get(seen) {
            if usage == Use::Jump && self.is_in_missing_part(target) {
                self.add(module, target)?;
            }
            seen += 1;
        }
        self.references.iter().try_for_each(|reference| self.check(reference))
    }

    pub fn is_entry(&self, address: u64) -> bool {
        self.all.first().is_some_and(|part| part.start == address)
    }

    fn contains(&self, address: u64) -> bool {
        self.all.iter().any(|part| part.offset_of(address).is_some())
    }

    pub fn has_instruction_at(&self, address: u64) -> bool {
        self.all.iter().any(|part| part.has_instruction_at(address))
    }

    /// Compilers use the end of a part as the target of the impossible cases of a `switch`.
    pub fn is_end_of_part(&self, address: u64) -> bool {
        self.all.iter().any(|part| part.start + part.code.len() as u64 == address)
    }

    /// Adds the part that holds `address`.
    fn add(&mut self, module: &'a impl Module, address: u64) -> Result<(), CopyError> {
        let (range, rows) = self.unwind_tables.function_at(address)?;
        let known: usize = self.all.iter().map(|part| part.code.len()).sum();
        let length = range.end - range.start;
        if self.all.len() == MAX_PARTS || known as u64 + length > MAX_BYTES {
            return Err(CopyError("too much code", range.start));
        }
        let code = module.read(range.start, length as usize).filter(|it| it.len() as u64 == length);
        let code = code.ok_or(CopyError("code that cannot be read", range.start))?;
        let mut part = Part { start: range.start, code, rows, starts: Vec::new() };
        part.starts.try_reserve_exact(code.len()).map_err(|_| NO_MEMORY)?;
        part.starts.resize(code.len(), false);
        self.decode(&mut part, module)?;
        self.all.push(part);
        Ok(())
    }

    fn decode(&mut self, part: &mut Part, module: &impl Module) -> Result<(), CopyError> {
        let decoder = Decoder::try_with_ip(64, part.code, part.start, DecoderOptions::NONE);
        let mut decoder = decoder.map_err(|_| CopyError("code that cannot be read", part.start))?;
        let (span, mut short_jumps) = (module.span(), Vec::new());
        while decoder.can_decode() {
            part.starts.get_mut(decoder.position()).into_iter().for_each(|start| *start = true);
            let instruction = decoder.decode();
            check(&instruction)?;
            let (offsets, next) =
                (decoder.get_constant_offsets(&instruction), instruction.next_ip());
            let reference = |usage, target, offset: usize| Reference {
                usage,
                target,
                field: instruction.ip() + offset as u64,
                next,
            };
            let (displacement, immediate) =
                (offsets.displacement_offset(), offsets.immediate_offset());
            self.references.try_reserve(2).map_err(|_| NO_MEMORY)?;

            if instruction.op0_kind() == OpKind::NearBranch64 {
                let target = instruction.near_branch_target();
                let is_call = instruction.mnemonic() == Mnemonic::Call;
                let jump =
                    reference(if is_call { Use::Call } else { Use::Jump }, target, immediate);
                match offsets.immediate_size() {
                    4 => self.references.push(jump),
                    _ => short_jumps.push(target),
                }
                continue;
            }
            let may_be_address = |&number: &u64| number < REACH && span.contains(&number);
            if instruction.memory_base() == Register::RIP {
                let usage =
                    if instruction.mnemonic() == Mnemonic::Lea { Use::Address } else { Use::Data };
                let target = instruction.ip_rel_memory_address();
                self.references.push(reference(usage, target, displacement));
            } else if offsets.displacement_size() == 4 {
                let number = Some(instruction.memory_displacement64()).filter(may_be_address);
                self.references.extend(number.map(|it| reference(Use::Absolute, it, displacement)));
            }
            if offsets.immediate_size() == 4 && instruction.mnemonic() == Mnemonic::Mov {
                let number = instruction.try_immediate(1).ok().filter(may_be_address);
                self.references.extend(number.map(|it| reference(Use::Absolute, it, immediate)));
            }
        }
        // A short jump cannot be redirected, so it must stay within its part.
        let outside = short_jumps.into_iter().find(|&target| !part.has_instruction_at(target));
        outside.map_or(Ok(()), |target| Err(CopyError("a short jump to unknown code", target)))
    }

    fn check(&self, reference: &Reference) -> Result<(), CopyError> {
        let Reference { usage, target, field, .. } = *reference;
        let what = match usage {
            _ if !self.contains(target) || self.is_entry(target) => return Ok(()),
            Use::Absolute => return Ok(()),
            Use::Jump | Use::Address if self.has_instruction_at(target) => return Ok(()),
            Use::Jump | Use::Address => "a jump into the middle of an instruction",
            Use::Call => "a call into the middle of the function",
            Use::Data => "data among the instructions",
        };
        Err(CopyError(what, field))
    }
}

fn check(instruction: &Instruction) -> Result<(), CopyError> {
    let what = if instruction.is_invalid() || instruction.memory_base() == Register::EIP {
        "an unknown instruction"
    } else if instruction.mnemonic() == Mnemonic::Int3 {
        // In a copy nobody would handle it.
        "a debugger's breakpoint or a uprobe"
    } else {
        return Ok(());
    };
    Err(CopyError(what, instruction.ip()))
}
