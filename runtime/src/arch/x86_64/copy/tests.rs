//! Small functions, for what real evaluators do not have. `test_flat.py` checks copies of the real ones.

use dynasmrt::{DynasmApi, DynasmLabelApi, dynasm};
use elf_image::gimli::write::CallFrameInstruction::{self as Rule, Cfa, CfaOffset, Offset};

use super::super::frame::Assembler;
use super::*;

const BASE: u64 = 0x5555_0000_0000;
const HELPER: u64 = BASE;
const COLD: u64 = BASE + 0x100;
const ENTRY: u64 = BASE + 0x200;
const TABLE: u64 = BASE + 0x1000;
const FRAMES: u64 = BASE + 0x2000;
const INDEX: u64 = BASE + 0x3000;
const OPCODES: u64 = 100;
/// `push rbx`, `lea` and `jmp`.
const HANDLERS: u64 = ENTRY + 1 + 7 + 3;

struct Fake(Vec<u8>);

impl Module for Fake {
    fn span(&self) -> Range<u64> {
        BASE..BASE + self.0.len() as u64
    }

    fn unwind_index(&self) -> Option<u64> {
        Some(INDEX)
    }

    fn read(&self, address: u64, most: usize) -> Option<&[u8]> {
        let rest = self.0.get(address.checked_sub(BASE)? as usize..)?;
        Some(&rest[..most.min(rest.len())])
    }

    fn is_code(&self, address: u64) -> bool {
        (BASE..TABLE).contains(&address)
    }
}

impl Fake {
    fn put(&mut self, address: u64, bytes: &[u8]) {
        self.0[(address - BASE) as usize..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// Ends an instruction with the distance to `target`.
fn reach(ops: &mut Assembler, start: u64, opcode: &[u8], target: u64) {
    ops.extend(opcode);
    ops.push_i32(target.wrapping_sub(start + ops.offset().0 as u64 + 4) as i32);
}

/// An evaluator whose opcodes do nothing and then run into `last`. Its cold part jumps back to them.
fn module(last: impl FnOnce(&mut Assembler), rule: Rule) -> Fake {
    let (mut hot, mut cold) = (Assembler::new(0), Assembler::new(0));
    dynasm!(hot; .arch x64; push rbx);
    reach(&mut hot, ENTRY, b"\x48\x8d\x05", TABLE);
    dynasm!(hot; .arch x64; jmp QWORD [rax + 8 * rdi]);
    (0..OPCODES).for_each(|_| dynasm!(hot; .arch x64; nop));
    last(&mut hot);
    reach(&mut cold, COLD, b"\xe9", HANDLERS);

    let mut module = Fake(vec![0; 0x4000]);
    let frameless = [(0, Cfa(X86_64::RSP, 8)), (0, Offset(X86_64::RA, -8))];
    let parts = [
        (HELPER, vec![0xc3], vec![]),
        (COLD, cold.finalize().unwrap(), vec![(0, CfaOffset(16)), (0, Offset(X86_64::RBX, -16))]),
        (ENTRY, hot.finalize().unwrap(), vec![(1, CfaOffset(16)), (1, rule)]),
    ];
    let mut index = vec![0x3b03_1b01, FRAMES.wrapping_sub(INDEX + 4) as i32, parts.len() as i32];
    for ((start, code, rows), at) in parts.into_iter().zip((FRAMES..).step_by(0x100)) {
        let rules =
            UnwindRules { return_address: X86_64::RA, rows: [&frameless[..], &rows].concat() };
        let frame = rules.encode(start..start + code.len() as u64, at).unwrap().eh_frame;
        let entry = at + 4 + u64::from(u32::from_le_bytes(*frame.first_chunk().unwrap()));
        index.extend([start, entry].map(|it| it.wrapping_sub(INDEX) as i32));
        module.put(start, &code);
        module.put(at, &frame);
    }
    module.put(INDEX, &index.into_iter().flat_map(i32::to_le_bytes).collect::<Vec<_>>());
    (0..OPCODES).for_each(|it| module.put(TABLE + 8 * it, &(HANDLERS + it).to_le_bytes()));
    module
}

const SAVES_RBX: Rule = Offset(X86_64::RBX, -16);
const LAST: usize = (HANDLERS + OPCODES - ENTRY) as usize;
const AT: u64 = BASE - 0x10_0000;

fn copy(module: &Fake) -> Vec<u8> {
    let mut code = Vec::new();
    CopyPlan::new(module, ENTRY).unwrap().copy_to(AT as usize, &mut code).unwrap();
    code
}

/// Where the 32-bit distance that ends at `end` leads.
fn target(code: &[u8], end: usize) -> u64 {
    let distance = i32::from_le_bytes(*code[..end].last_chunk().unwrap());
    (AT + end as u64).wrapping_add_signed(distance.into())
}

#[test]
fn a_cold_part_comes_along_with_its_own_rules() {
    let module = module(|ops| reach(ops, ENTRY, b"\xe9", COLD), SAVES_RBX);
    let code = copy(&module);
    let cold = (target(&code, LAST + 5) - AT) as usize;
    assert_eq!(target(&code, cold + 5), AT + (HANDLERS - ENTRY));
    let rows = CopyPlan::new(&module, ENTRY).unwrap().rules.rows;
    assert!(
        rows.contains(&(cold as u32, Cfa(X86_64::RSP, 16)))
            && rows.contains(&(cold as u32, SAVES_RBX))
    );
}

#[test]
fn a_tail_call_a_recursive_call_and_the_functions_own_address_stay_the_originals() {
    for (opcode, expected) in [(&b"\xe9"[..], HELPER), (b"\xe8", ENTRY), (b"\x48\x8d\x05", ENTRY)] {
        let code = copy(&module(|ops| reach(ops, ENTRY, opcode, expected), SAVES_RBX));
        assert_eq!(target(&code, LAST + opcode.len() + 4), expected);
    }
}

#[test]
fn a_table_goes_on_past_entries_that_lead_elsewhere() {
    let mut module = module(|_| {}, SAVES_RBX);
    module.put(TABLE, &COLD.to_le_bytes());
    module.put(TABLE + 8 * 70, &HELPER.to_le_bytes());
    let code = copy(&module);
    let table = code[(target(&code, 8) - AT) as usize..].as_chunks().0;
    let found = [0, 69, 70, 99].map(|index| u64::from_le_bytes(table[index]));
    let handlers = AT + (HANDLERS - ENTRY);
    assert_eq!(found, [found[0], handlers + 69, HELPER, handlers + 99]);
    assert_eq!(target(&code, (found[0] - AT) as usize + 5), handlers, "the cold part's copy");
}

#[test]
fn a_copy_out_of_reach_is_not_made() {
    let plan =
        CopyPlan::new(&module(|ops| reach(ops, ENTRY, b"\xe8", HELPER), SAVES_RBX), ENTRY).unwrap();
    let made = |address| plan.copy_to(address, &mut Vec::new()).is_some();
    assert!(plan.reachable.iter().all(|place| made(place.start) && made(place.end - plan.size())));
    assert!(!made(plan.reachable[0].start - (1 << 20)) && !made(plan.reachable[1].end + (1 << 20)));
}

#[test]
fn what_is_not_understood_is_refused() {
    type Last = fn(&mut Assembler);
    let cases: [(Last, &str); 7] = [
        (|ops| ops.push(0x06), "unknown instruction"),
        (|ops| dynasm!(ops; .arch x64; int3), "breakpoint"),
        (|ops| dynasm!(ops; .arch x64; call >next; next:; ret), "call into the middle"),
        (|ops| dynasm!(ops; .arch x64; mov eax, [>data]; data:; ret), "data among"),
        (|ops| reach(ops, ENTRY, b"\xe9", ENTRY + 2), "middle of an instruction"),
        (|ops| ops.extend(b"\xeb\x7f"), "short jump"),
        (|ops| ops.extend(b"\xe9\x00"), "unknown instruction"),
    ];
    let refusal = |module: &Fake, entry| CopyPlan::new(module, entry).err().unwrap().to_string();
    for (last, cause) in cases {
        let found = refusal(&module(last, SAVES_RBX), ENTRY);
        assert!(found.contains(cause), "{found}");
    }
    let in_register = module(|_| {}, Rule::Register(X86_64::RBX, X86_64::RAX));
    assert!(refusal(&in_register, ENTRY).contains("unusual unwind rule"));
    let plain = module(|_| {}, SAVES_RBX);
    assert!(refusal(&plain, HELPER).contains("no opcode dispatch table"));
    assert!(refusal(&plain, ENTRY + 1).contains("no function in the unwind tables starts"));
    assert!(refusal(&plain, HELPER + 1).contains("no unwind rules"));
}
