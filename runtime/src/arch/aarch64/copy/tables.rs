//! Finding the table that dispatches opcodes, and the instructions that compute its address.
//!
//! The tables of `switch` statements need no change: they hold distances from an instruction. The opcode table
//! holds addresses, and is recognised by them. Its own address is computed by `adrp` and `add`. gcc may add a
//! second time, much later, because it keeps one address, an *anchor*, for several objects that lie together.

use super::Function;
use super::instruction::Instruction;
use crate::arch::Module;

/// An opcode is one byte.
pub const ENTRIES: usize = 256;
/// Each version has more opcodes than this, so the table that dispatches them has more targets.
const MIN_OPCODES: usize = 64;
/// How many instructions may lie between computing the table's address and jumping to one of its entries.
const MAX_STEPS_TO_JUMP: usize = 48;
const FIRST_CALLEE_SAVED: u32 = 19;

/// An `add` whose result is the address of an opcode table.
pub struct TableUse {
    pub index: usize,
    pub into: u32,
    pub table: u64,
}

/// An instruction that this misses is harmless: the call goes on in the original evaluator.
pub fn find_uses(module: &impl Module, function: &Function) -> Vec<TableUse> {
    let known = known_results(function);
    let mut anchors: Vec<_> = known.iter().map(|it| it.1).collect();
    anchors.sort_unstable();
    anchors.dedup();
    // Most dispatches are alike, so each answer is kept.
    let mut answers = hashbrown::HashMap::new();
    let mut is_table =
        |&it: &u64| *answers.entry(it).or_insert_with(|| is_opcode_table(module, function, it));

    let mut uses = Vec::new();
    for (index, instruction) in function.instructions() {
        let Instruction::Add { into, number, .. } = instruction else { continue };
        let dispatches = leads_to_dispatch(function, index, into);
        let result =
            known.binary_search_by_key(&index, |it| it.0).ok().and_then(|it| known.get(it));
        let table = match result {
            Some(&(_, address)) => Some(address).filter(&mut is_table),
            // The base register is unknown. Accept it if exactly one known address, plus this offset, is a table of labels.
            None if dispatches => {
                let mut tables =
                    anchors.iter().map(|it| it.wrapping_add(number)).filter(&mut is_table);
                tables.next().filter(|_| tables.next().is_none())
            }
            None => None,
        };
        // A result that is kept may be an anchor too. A copy has the table's neighbours for that case, but
        // they must be constants.
        let is_only_for_this_dispatch = dispatches && into < FIRST_CALLEE_SAVED;
        let table = table.filter(|&it| is_only_for_this_dispatch || module.is_constant(it));
        uses.extend(table.map(|table| TableUse { index, into, table }));
    }
    uses
}

/// The index and the result of each instruction that computes a fixed address, as far as the instructions
/// straight before it show.
fn known_results(function: &Function) -> Vec<(usize, u64)> {
    let (mut registers, mut results) = ([None::<u64>; 32], Vec::new());
    for (index, instruction) in function.instructions() {
        let result = match instruction {
            Instruction::Page { target, .. } | Instruction::Address { target, .. } => Some(target),
            Instruction::Add { from, number, .. } => {
                registers.get(from as usize).copied().flatten().map(|it| it.wrapping_add(number))
            }
            _ => None,
        };
        let changed = match instruction {
            Instruction::Jump(_) | Instruction::JumpTo(_) => u32::MAX,
            _ => instruction.changed_registers(),
        };
        for (register, value) in registers.iter_mut().enumerate() {
            *value = if changed >> register & 1 == 1 { result } else { *value };
        }
        results.extend(result.map(|it| (index, it)));
    }
    results
}

/// Whether the code after `index` loads an entry from the table in `register`, and jumps to that.
fn leads_to_dispatch(function: &Function, mut index: usize, mut register: u32) -> bool {
    let mut is_loaded = false;
    for _ in 0..MAX_STEPS_TO_JUMP {
        index = index.wrapping_add(1);
        match function.instruction(index) {
            Some(Instruction::LoadEntry { into, table }) if table == register && !is_loaded => {
                (register, is_loaded) = (into, true)
            }
            Some(Instruction::JumpTo(target)) => return is_loaded && target == register,
            Some(Instruction::Jump(target)) => match function.index_of(target) {
                Some(next) => index = next.wrapping_sub(1),
                None => return false,
            },
            Some(other) if other.changed_registers() >> register & 1 == 0 => {}
            _ => return false,
        }
    }
    false
}

fn is_opcode_table(module: &impl Module, function: &Function, address: u64) -> bool {
    let bytes = module.read(address, 8 * ENTRIES).unwrap_or_default();
    let entries = bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it));
    // The function's entry is not a jump label.
    let labels = entries.map_while(|it| function.index_of(it).filter(|&index| index > 0));
    let mut labels: Vec<_> = labels.collect();
    let is_whole = labels.len() == ENTRIES;
    labels.sort_unstable();
    labels.dedup();
    is_whole && labels.len() >= MIN_OPCODES
}
