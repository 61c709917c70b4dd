//! `.eh_frame` and `.eh_frame_hdr` for one range of code, as the Linux Standard Base describes them.

use std::ops::Range;

use gimli::write::{
    Address, CallFrameInstruction, CommonInformationEntry, EhFrame, EndianVec,
    FrameDescriptionEntry, FrameTable,
};
use gimli::{Encoding, Format, NativeEndian, Register, constants};

use crate::Error;

/// How to step from any instruction in a range of code to its caller.
///
/// Many functions of one shape can share one set of rules, if those are expressions on the low bits
/// of the instruction's address.
#[derive(Clone, Debug)]
pub struct UnwindRules {
    /// The register that stands for the return address.
    pub return_address: Register,
    /// Each rule with the offset in the code from which it holds, in rising order.
    pub rows: Vec<(u32, CallFrameInstruction)>,
}

/// Encoded rules. Each table's length is a multiple of 4.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnwindTables {
    /// One common entry, one entry for the code, and a terminator.
    pub eh_frame: Vec<u8>,
    /// The search table, which must lie straight after `eh_frame`.
    pub eh_frame_hdr: Vec<u8>,
}

impl UnwindRules {
    /// Encodes the rules for `code`, with the tables at `address`. Only distances are stored, so code
    /// and tables may move together. The tables' lengths do not depend on either argument.
    pub fn encode(&self, code: Range<u64>, address: u64) -> Result<UnwindTables, Error> {
        let length =
            u32::try_from(code.end.saturating_sub(code.start)).map_err(|_| Error::TooFar)?;
        let relative = constants::DW_EH_PE_pcrel | constants::DW_EH_PE_sdata4;
        distance(address, code.start)?;

        let encoding = Encoding { address_size: 8, format: Format::Dwarf32, version: 1 };
        let mut common = CommonInformationEntry::new(encoding, 1, -8, self.return_address);
        common.fde_address_encoding = relative;
        // gimli counts from the start of the section.
        let start = Address::Constant(code.start.wrapping_sub(address));
        let mut entry = FrameDescriptionEntry::new(start, length);
        for (offset, rule) in &self.rows {
            entry.add_instruction(*offset, rule.clone());
        }
        let mut table = FrameTable::default();
        let common = table.add_cie(common);
        table.add_fde(common, entry);
        let mut section = EhFrame(EndianVec::new(NativeEndian::default()));
        table.write_eh_frame(&mut section).map_err(Error::Unwind)?;
        let mut eh_frame = section.0.into_vec();
        eh_frame.extend_from_slice(&[0; 4]);

        let common_size =
            eh_frame.first_chunk().map_or(0, |&length| u32::from_ne_bytes(length)) + 4;
        let header = address + eh_frame.len() as u64;
        let from_header = constants::DW_EH_PE_datarel | constants::DW_EH_PE_sdata4;
        let eh_frame_hdr = [
            [1, relative.0, constants::DW_EH_PE_udata4.0, from_header.0],
            distance(header + 4, address)?,
            1u32.to_ne_bytes(),
            distance(header, code.start)?,
            distance(header, address + u64::from(common_size))?,
        ];
        Ok(UnwindTables { eh_frame, eh_frame_hdr: eh_frame_hdr.concat() })
    }

    /// The length of both tables together.
    pub(crate) fn encoded_size(&self) -> Result<u64, Error> {
        let tables = self.encode(0..1 << 30, 0)?;
        Ok((tables.eh_frame.len() + tables.eh_frame_hdr.len()) as u64)
    }
}

fn distance(from: u64, to: u64) -> Result<[u8; 4], Error> {
    let distance = i32::try_from(i128::from(to) - i128::from(from)).map_err(|_| Error::TooFar)?;
    Ok(distance.to_ne_bytes())
}
