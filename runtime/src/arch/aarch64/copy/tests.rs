//! Small functions, for what real evaluators do not have. The tests in the virtual machine run real ones.

use gimli::write::CallFrameInstruction as Rule;

use super::*;

const BASE: u64 = 0x5555_0000_0000;
const HELPER: u64 = BASE + 0x10;
const ENTRY: u64 = BASE + 0x200;
const ANCHOR: u64 = BASE + 0x1400;
const TABLE: u64 = ANCHOR + 0x20;
const FRAMES: u64 = BASE + 0x4000;
const OPCODES: usize = 100;
/// The index of the `add` that computes the table's address, and of the instruction that a test chooses.
const DISPATCH: usize = 5;
const LAST: usize = 8 + OPCODES;
const NEAR: u64 = BASE - (1 << 20);
const FAR: u64 = BASE - (1 << 30);

struct Fake {
    bytes: Vec<u8>,
    index: u64,
}

impl Module for Fake {
    fn span(&self) -> Range<u64> {
        BASE..BASE + self.bytes.len() as u64
    }

    fn unwind_index(&self) -> Option<u64> {
        Some(self.index)
    }

    fn read(&self, address: u64, most: usize) -> Option<&[u8]> {
        let rest = self.bytes.get(address.checked_sub(BASE)? as usize..)?;
        Some(&rest[..most.min(rest.len())])
    }

    fn is_constant(&self, _: u64) -> bool {
        true
    }
}

impl Fake {
    fn put(&mut self, address: u64, bytes: &[u8]) {
        self.bytes[(address - BASE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

fn at(index: usize) -> u64 {
    ENTRY + (index * SIZE) as u64
}

/// An evaluator that keeps an anchor across a call, and whose opcodes do nothing and then run into `last`.
fn module(last: u32) -> Fake {
    let mut words = vec![
        0xa9bf_7bfd, // stp x29, x30, [sp, -16]!
        instruction::page_of(19, at(1), ANCHOR).unwrap(),
        0x9110_0273, // add x19, x19, 0x400
        instruction::branch(true, at(3), HELPER).unwrap(),
        instruction::LABEL_PAD,
        0x9100_8260, // add x0, x19, 0x20
        0xf861_7801, // ldr x1, [x0, x1, lsl 3]
        0xd61f_0020, // br x1
    ];
    words.extend([instruction::NOP; OPCODES]);
    words.extend([last, instruction::NOP]);
    let rows = vec![(0, Rule::Cfa(AArch64::SP, 0)), (4, Rule::CfaOffset(16))];
    let rules = UnwindRules { return_address: AArch64::X30, rows };
    let tables = rules.encode(ENTRY..at(words.len()), FRAMES).unwrap();
    let mut fake = Fake { bytes: vec![0; 0x5000], index: FRAMES + tables.eh_frame.len() as u64 };
    fake.put(FRAMES, &[tables.eh_frame, tables.eh_frame_hdr].concat());
    words.iter().enumerate().for_each(|(index, word)| fake.put(at(index), &word.to_le_bytes()));
    for entry in 0..tables::ENTRIES {
        fake.put(TABLE + 8 * entry as u64, &at(8 + entry % OPCODES).to_le_bytes());
    }
    fake
}

fn copy(module: &Fake, address: u64, has_bti: bool) -> Vec<u8> {
    let (plan, mut code) = (CopyPlan::for_processor(module, ENTRY, has_bti).unwrap(), Vec::new());
    plan.copy_to(address as usize, &mut code).unwrap();
    code
}

fn word(code: &[u8], offset: u64) -> u32 {
    u32::from_le_bytes(*code[offset as usize..].first_chunk().unwrap())
}

fn decoded(code: &[u8], start: u64, index: usize) -> Instruction {
    Instruction::decode(word(code, (index * SIZE) as u64), start + (index * SIZE) as u64)
}

#[test]
fn a_table_behind_an_anchor_is_copied_and_the_anchor_is_kept() {
    let code = copy(&module(instruction::NOP), NEAR, false);
    assert_eq!(decoded(&code, NEAR, 1), Instruction::Page { into: 19, target: BASE + 0x1000 });
    assert_eq!(decoded(&code, NEAR, 2), Instruction::Add { into: 19, from: 19, number: 0x400 });
    let Instruction::Address { into: 0, target } = decoded(&code, NEAR, DISPATCH) else { panic!() };
    let second_entry = code[(target - NEAR) as usize + 8..].first_chunk().unwrap();
    assert_eq!(u64::from_le_bytes(*second_entry), NEAR + 9 * SIZE as u64);
}

#[test]
fn only_a_call_from_far_away_goes_through_a_veneer() {
    let module = module(instruction::NOP);
    assert_eq!(decoded(&copy(&module, NEAR, false), NEAR, 3), Instruction::Call(HELPER));
    for (has_bti, jump) in [(false, instruction::BR_X16), (true, instruction::RET_X16)] {
        let code = copy(&module, FAR, has_bti);
        let Instruction::Call(veneer) = decoded(&code, FAR, 3) else { panic!() };
        let index = (veneer - FAR) as usize / SIZE;
        assert_eq!(decoded(&code, FAR, index), Instruction::Page { into: 16, target: BASE });
        let add = Instruction::Add { into: 16, from: 16, number: HELPER - BASE };
        assert_eq!(decoded(&code, FAR, index + 1), add);
        assert_eq!(word(&code, veneer - FAR + 8), jump);
    }
}

#[test]
fn a_load_that_the_linker_has_moved_is_put_back() {
    let (load, stub) = (0xf940_0420_u32, BASE + 0x100);
    let mut module = module(instruction::branch(false, at(LAST), stub).unwrap());
    let back = instruction::branch(false, stub + 4, at(LAST + 1)).unwrap();
    module.put(stub, [load, back].map(u32::to_le_bytes).as_flattened());
    assert_eq!(word(&copy(&module, NEAR, false), (LAST * SIZE) as u64), load);
}

#[test]
fn what_cannot_be_relocated_is_refused() {
    let cases = [
        (0xd420_0000, "a debugger's breakpoint or a uprobe"),
        (0x5800_0040, "a relative address that cannot be relocated"),
        (0xb400_2000, "a short jump to unknown code"),
        (instruction::branch(false, at(LAST), HELPER).unwrap(), "a jump to a separate cold part"),
        (
            instruction::branch(true, at(LAST), at(9)).unwrap(),
            "a call into the middle of the function",
        ),
    ];
    for (last, cause) in cases {
        assert_eq!(CopyPlan::new(&module(last), ENTRY).err(), Some(CopyError(cause, at(LAST))));
    }
}
