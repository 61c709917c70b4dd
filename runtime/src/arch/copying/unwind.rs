//! Reading the original's unwind rules, and writing them again for a copy.

use std::ops::Range;

use gimli::write::CallFrameInstruction as Rule;
use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, FrameDescriptionEntry, LittleEndian,
    ParsedEhFrameHdr, Register, RegisterRule, UnwindContext, UnwindContextStorage, UnwindSection,
    UnwindTableRow,
};

use self::registers::{NO_FRAME, SAVED, VENDOR};
use super::CopyError;
use crate::arch::Module;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

#[cfg(target_arch = "x86_64")]
mod registers {
    use gimli::{Register, Vendor, X86_64};

    pub const VENDOR: Vendor = Vendor::Default;
    /// What a function may have saved for its caller.
    pub const SAVED: [Register; 7] =
        [X86_64::RA, X86_64::RBX, X86_64::RBP, X86_64::R12, X86_64::R13, X86_64::R14, X86_64::R15];
    /// The CFA as a function starts, when only the return address is on the stack.
    pub const NO_FRAME: (Register, i32) = (X86_64::RSP, 8);
}

#[cfg(target_arch = "aarch64")]
mod registers {
    use gimli::{AArch64 as A, Register, Vendor};

    pub const VENDOR: Vendor = Vendor::AArch64;
    /// What a function may have saved for its caller.
#[rustfmt::skip]
pub const SAVED: [Register; 20] = [
        A::X19, A::X20, A::X21, A::X22, A::X23, A::X24, A::X25, A::X26, A::X27, A::X28, A::X29, A::X30,
        A::V8, A::V9, A::V10, A::V11, A::V12, A::V13, A::V14, A::V15,
    ];
    /// The CFA as a function starts.
    pub const NO_FRAME: (Register, i32) = (A::SP, 0);
}

/// gimli's usual rows take kilobytes each, and activation may run on a small stack.
struct SmallStorage;

impl UnwindContextStorage<usize> for SmallStorage {
    type Rules = [(Register, RegisterRule<usize>); SAVED.len() + 1];
    type Stack = [UnwindTableRow<usize, Self>; 4];
}

/// All the rules that hold from one offset in a part on.
#[derive(Clone, Copy)]
pub struct Row {
    pub offset: u32,
    frame: (Register, i32),
    /// Where in the frame each of [`SAVED`] is, if it has been saved.
    saved: [Option<i32>; SAVED.len()],
    /// Whether the return address has a signature, which only aarch64 adds.
    is_signed: bool,
}

/// A module's unwind tables.
pub struct UnwindTables<'a> {
    index: ParsedEhFrameHdr<Bytes<'a>>,
    entries: EhFrame<Bytes<'a>>,
    bases: BaseAddresses,
}

impl<'a> UnwindTables<'a> {
    pub fn of(module: &'a impl Module) -> Option<Self> {
        let at = module.unwind_index()?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(at);
        let index = EhFrameHdr::new(module.read(at, usize::MAX)?, LittleEndian);
        let index = index.parse(&bases, 8).ok()?;
        let at = index.eh_frame_ptr().direct().ok()?;
        let mut entries = EhFrame::new(module.read(at, usize::MAX)?, LittleEndian);
        entries.set_vendor(VENDOR);
        Some(Self { index, entries, bases: bases.set_eh_frame(at) })
    }

    fn entry(&self, address: u64) -> Option<FrameDescriptionEntry<Bytes<'a>>> {
        let table = self.index.table()?;
        table.fde_for_address(&self.entries, &self.bases, address, EhFrame::cie_from_offset).ok()
    }

    /// Whether the code at `address` expects a frame on the stack.
    pub fn is_mid_function(&self, address: u64) -> bool {
        let mut context = UnwindContext::<_, SmallStorage>::new_in();
        let row = self.entry(address).and_then(|entry| {
            entry.unwind_info_for_address(&self.entries, &self.bases, &mut context, address).ok()
        });
        row.and_then(frame).is_some_and(|frame| frame != NO_FRAME)
    }

    /// The range of code that holds `address`, and its rules.
    pub fn function_at(&self, address: u64) -> Result<(Range<u64>, Vec<Row>), CopyError> {
        let entry =
            self.entry(address).ok_or(CopyError("no unwind rules for the code", address))?;
        let start = entry.initial_address();
        if entry.lsda().is_some() || entry.personality().is_some() {
            return Err(CopyError("exception handlers in the function", start));
        }
        let unusual = |at| CopyError("an unusual unwind rule", at);
        let (mut context, mut rows) = (UnwindContext::<_, SmallStorage>::new_in(), Vec::new());
        let mut table =
            entry.rows(&self.entries, &self.bases, &mut context).map_err(|_| unusual(start))?;
        while let Some(row) = table.next_row().map_err(|_| unusual(start))? {
            rows.push(Row::new(row, start).ok_or(unusual(row.start_address()))?);
        }
        rows.retain(|row| u64::from(row.offset) < entry.len());
        Ok((start..entry.end_address(), rows))
    }
}

fn frame(row: &UnwindTableRow<usize, SmallStorage>) -> Option<(Register, i32)> {
    match *row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => {
            Some((register, offset.try_into().ok()?))
        }
        CfaRule::Expression(_) => None,
    }
}

impl Row {
    fn new(row: &UnwindTableRow<usize, SmallStorage>, start: u64) -> Option<Self> {
        let (mut saved, mut is_signed) = ([None; SAVED.len()], false);
        for (register, rule) in row.registers() {
            if let (gimli::AArch64::RA_SIGN_STATE, &RegisterRule::Constant(state)) =
                (*register, rule)
            {
                is_signed = state & 1 == 1;
                continue;
            }
            let (place, _) = saved.iter_mut().zip(SAVED).find(|(_, it)| it == register)?;
            match *rule {
                RegisterRule::Offset(offset) => *place = Some(offset.try_into().ok()?),
                RegisterRule::SameValue => {}
                _ => return None,
            }
        }
        let offset = row.start_address().checked_sub(start)?.try_into().ok()?;
        Some(Self { offset, frame: frame(row)?, saved, is_signed })
    }

    #[cfg(target_arch = "aarch64")]
    pub fn has_no_frame(&self) -> bool {
        self.frame == NO_FRAME
    }

    /// The same rules, from another offset on.
    #[cfg(target_arch = "aarch64")]
    pub fn moved_to(self, offset: u32) -> Self {
        Self { offset, ..self }
    }
}

/// The rules for a part that lies at `at` in a copy. Of the rules before them, they assume only that the
/// return address has no signature.
pub fn rules_at_offset(rows: &[Row], at: usize) -> Vec<(u32, Rule)> {
    let (mut rules, mut before) = (Vec::new(), None::<&Row>);
    for row in rows {
        // A copy is far smaller than 4 GB.
        let mut add = |rule| rules.push((at as u32 + row.offset, rule));
        match before.map(|before| before.frame) {
            Some(frame) if frame == row.frame => {}
            Some((register, _)) if register == row.frame.0 => add(Rule::CfaOffset(row.frame.1)),
            _ => add(Rule::Cfa(row.frame.0, row.frame.1)),
        }
        for (index, (register, place)) in SAVED.into_iter().zip(row.saved).enumerate() {
            if before.and_then(|before| before.saved.get(index)) != Some(&place) {
                add(place.map_or(Rule::SameValue(register), |it| Rule::Offset(register, it)));
            }
        }
        if row.is_signed != before.is_some_and(|before| before.is_signed) {
            add(Rule::NegateRaState);
        }
        before = Some(row);
    }
    rules
}
