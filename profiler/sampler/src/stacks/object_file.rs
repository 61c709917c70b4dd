//! A file of machine code: what is at each of its offsets, and how to unwind from there. Each table is read
//! when a sample first needs it, and each offset is looked up once.

use std::cell::{Cell, OnceCell, RefCell};

use hashbrown::HashMap;
use log::{Level, debug, log};
use native_stacks::Registers;
use native_stacks::debug_frame::DEBUG_FRAME;
use native_stacks::elf::Elf;
use native_stacks::symbols::{EMBEDDED_SYMBOLS, Symbols};
use native_stacks::unwind_table::{End, FrameBase, ReadWord, Rule, UnwindTable};
use perf_records::Mapping;
use profile::{EVALUATOR, Frame, FrameId, Frames, Kind, UNKNOWN};
use protocol::arch::{DEEP_SLOT_SIZE, PLAIN_SLOT_SIZE};
use protocol::files::FileKind;

use super::debug_info::{LineSearch, debug_file};
use super::findings::FileProblem;
use super::image_symbols::ImageSymbols;
use super::opening::Opened;

/// What some code means for a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Other,
    Evaluator,
    /// In a tail-calling build, the function for one opcode. The evaluator calls the first.
    OpcodeHandler,
    /// Flat mode's copy of the evaluator for one Python function.
    EvaluatorCopy,
    PlainTrampoline,
    DeepTrampoline,
    /// Code from a JIT, or code that has no name and no file.
    Generated,
    /// Code of the greenlet library, and the function of it that is the root of each greenlet's stack.
    Greenlet,
    GreenletRoot,
}

/// The code at an address.
#[derive(Clone, Copy)]
pub struct Code {
    pub frame: FrameId,
    pub role: Role,
    pub rule: Rule,
}

enum Names {
    Library(Symbols),
    Image(RefCell<ImageSymbols>),
    /// `perf inject` makes a file for each function of a jitdump.
    OneFunction(Vec<u8>),
}

pub struct ObjectFile {
    path: String,
    mapping: Mapping,
    elf: Elf,
    names: Names,
    unwind_table: OnceCell<Option<UnwindTable>>,
    by_offset: RefCell<HashMap<u64, Code>>,
    /// Whether code without a name has been found in it. Only the first is in the debug log.
    has_unnamed_code: Cell<bool>,
}

impl Code {
    pub fn without_rule(frame: FrameId, role: Role) -> Self {
        Self { frame, role, rule: Rule::End(End::NoRule) }
    }
}

impl Role {
    pub fn is_python(self) -> bool {
        matches!(self, Self::EvaluatorCopy | Self::PlainTrampoline | Self::DeepTrampoline)
    }

    /// For generated code of this `size` that has this `frame`, and that is not in an image.
    pub fn of_generated(frame: &Frame, size: u64) -> Self {
        // CPython's own trampolines can be a little larger than ours.
        if frame.is_python() && size <= 4 * PLAIN_SLOT_SIZE as u64 {
            Self::PlainTrampoline
        } else {
            Self::Generated
        }
    }

    /// For an image's symbol of this `size`. On aarch64 a deep slot is the smaller one, so it is tested first.
    fn in_image(size: usize) -> Self {
        if size == DEEP_SLOT_SIZE {
            Self::DeepTrampoline
        } else if size <= PLAIN_SLOT_SIZE {
            Self::PlainTrampoline
        } else {
            Self::EvaluatorCopy
        }
    }

    fn of_native(frame: &Frame) -> Self {
        let is_greenlet = frame.file_name().trim_start_matches('_').starts_with("greenlet.");
        match &*frame.name {
            _ if frame.is_opcode_handler() => Self::OpcodeHandler,
            _ if frame.is_evaluator() => Self::Evaluator,
            name if is_greenlet && name.contains("inner_bootstrap") => Self::GreenletRoot,
            _ if is_greenlet => Self::Greenlet,
            _ => Self::Other,
        }
    }
}

impl ObjectFile {
    pub fn load(opened: &Opened, mapping: &Mapping) -> Result<Self, FileProblem> {
        let kind = FileKind::parse(mapping.file_name()).map(|(kind, _)| kind);
        let file = opened.file.try_clone().map_err(|_| FileProblem::Unreadable)?;
        let elf = Elf::parse(file).map_err(|error| {
            debug!("{}: cannot be parsed: {error}", mapping.path.display());
            FileProblem::Damaged
        })?;

        let names = match kind {
            // A copy of the runtime library is named like an image.
            Some(FileKind::Image) if elf.dynamic.is_none() => {
                Names::Image(ImageSymbols::of(&elf).ok_or(FileProblem::Damaged)?.into())
            }
            Some(FileKind::InjectedFunction) => {
                let code = elf.section(".text").ok_or(FileProblem::Damaged)?;
                Names::OneFunction(
                    Symbols::of(&elf, None, None)
                        .name_around(code.address)
                        .ok_or(FileProblem::Damaged)?,
                )
            }
            _ if opened.has_changed() => return Err(FileProblem::Changed),
            _ => {
                let bias = opened
                    .copied_from
                    .zip(elf.address_of_offset(0))
                    .map(|(start, first)| start.wrapping_sub(first));
                let debug_file = debug_file(&elf, mapping, ".symtab");
                let origin = match debug_file {
                    Some(_) => "a separate debug file",
                    None if elf.section(".symtab").is_some() => "its symbol table",
                    None if elf.section(EMBEDDED_SYMBOLS).is_some() => EMBEDDED_SYMBOLS,
                    None => "its exports only, because it is stripped and no debug file matches it",
                };
                debug!("{}: names come from {origin}", mapping.path.display());
                Names::Library(Symbols::of(&elf, debug_file.as_ref(), bias))
            }
        };
        let path = common::text::printable(mapping.path.as_os_str().as_encoded_bytes());
        Ok(Self {
            path,
            mapping: mapping.clone(),
            elf,
            names,
            unwind_table: OnceCell::new(),
            by_offset: RefCell::default(),
            has_unnamed_code: Cell::new(false),
        })
    }

    pub fn code_at(&self, offset: u64, frames: &mut Frames) -> Code {
        *self.by_offset.borrow_mut().entry(offset).or_insert_with(|| {
            let address = self.address_of_offset(offset);
            let (frame, role) = self.describe(address).unwrap_or_else(|| {
                self.log_unnamed(offset, address);
                let frame = Frame::new(Kind::Native, UNKNOWN, &self.path);
                let role = if frame.is_unnamed_generated_code() {
                    Role::Generated
                } else {
                    Role::of_native(&frame)
                };
                (frame, role)
            });
            Code { frame: frames.intern(frame), role, rule: self.rule_at(address, role) }
        })
    }

    fn rule_at(&self, address: Option<u64>, role: Role) -> Rule {
        let no_rule = Rule::End(End::NoRule);
        let Some(address) = address else { return no_rule };
        let rule = match role {
            // The shapes of their frames are known without a table.
            Role::PlainTrampoline | Role::DeepTrampoline => no_rule,
            _ => self.unwind_table().map_or(no_rule, |table| table.rule_at(address)),
        };

        // Linkers for aarch64 write no rules for the procedure linkage table.
        if matches!(rule, Rule::End(End::NoRule))
            && let Some(stubs) = self.elf.section(".plt")
            && address.wrapping_sub(stubs.address) < stubs.size
        {
            return Rule::for_code_without_frame();
        }
        rule
    }

    /// An image's addresses equal its offsets, also where its code lies past the end of the file.
    fn address_of_offset(&self, offset: u64) -> Option<u64> {
        match self.names {
            Names::Image(_) => Some(offset),
            Names::Library(_) | Names::OneFunction(_) => self.elf.address_of_offset(offset),
        }
    }

    /// Whether an image has unwind rules for `offset`.
    pub fn describes_code_at(&self, offset: u64) -> bool {
        self.unwind_table()
            .is_some_and(|table| !matches!(table.rule_at(offset), Rule::End(End::NoRule)))
    }

    /// As [`UnwindTable::frame_base`], for the code at `offset`.
    pub fn frame_base(&self, offset: u64) -> Option<FrameBase> {
        self.unwind_table()?.frame_base(self.address_of_offset(offset)?)
    }

    /// The search for the source lines of the code at those `offsets`. It can run in another thread.
    pub fn line_search(&self, offsets: &[u64]) -> LineSearch<'_> {
        let address = |&offset: &u64| self.address_of_offset(offset).unwrap_or(u64::MAX);
        let addresses = offsets.iter().map(address).collect();
        LineSearch { elf: &self.elf, mapping: &self.mapping, addresses }
    }

    fn log_unnamed(&self, offset: u64, address: Option<u64>) {
        let level = if self.has_unnamed_code.replace(true) { Level::Trace } else { Level::Debug };
        let reason = if address.is_some() { "no symbol covers it" } else { "no segment covers it" };
        log!(level, "{}: the code at offset {offset:#x} has no name, because {reason}", self.path);
    }

    fn unwind_table(&self) -> Option<&UnwindTable> {
        let read = || {
            let separate = match self.names {
                Names::Library(_) => debug_file(&self.elf, &self.mapping, DEBUG_FRAME),
                Names::Image(_) | Names::OneFunction(_) => None,
            };
            let table = UnwindTable::of(&self.elf, separate.as_ref());
            if table.is_none() {
                debug!(
                    "{}: it has no readable .eh_frame or .debug_frame, so its code has no unwind rules",
                    self.path
                );
            }
            table
        };
        self.unwind_table.get_or_init(read).as_ref()
    }

    fn describe(&self, address: Option<u64>) -> Option<(Frame, Role)> {
        match &self.names {
            Names::Library(symbols) => {
                let frame = Frame::new(Kind::Native, symbols.name_around(address?)?, &self.path);
                let only_calls_evaluator = frame.is_evaluator()
                    && !frame.name.starts_with(EVALUATOR)
                    && !frame.is_opcode_handler()
                    && symbols.address_of(EVALUATOR.as_bytes()).is_some();
                let role = if only_calls_evaluator { Role::Other } else { Role::of_native(&frame) };
                Some((frame, role))
            }
            Names::Image(symbols) => {
                let symbol = symbols.borrow_mut().around(&self.elf, address?)?;
                let frame = Frame::generated(&symbol.name, &self.path, symbol.first_line);
                Some((frame, Role::in_image(symbol.size as usize)))
            }
            Names::OneFunction(name) => {
                let frame = Frame::generated(name, &self.path, None);
                let role = Role::of_generated(&frame, 0);
                Some((frame, role))
            }
        }
    }

    /// For a [`Rule::Complex`]: the caller's registers, and whether a signal has interrupted it.
    pub fn unwind(
        &self,
        offset: u64,
        registers: &Registers,
        read: ReadWord,
    ) -> Result<(Registers, bool), End> {
        let (table, address) =
            self.unwind_table().zip(self.address_of_offset(offset)).ok_or(End::NoRule)?;
        table.unwind(address, registers, read)
    }
}
