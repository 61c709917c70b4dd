//! Deep mode's trampoline, and the unwind rules that make perf read its callers from the call tree.
//!
//! It is entered like the plain one, with two more values: in `r8` the node for its callers, which it
//! keeps on the stack for perf to find, and in `r9` its entry among the running frames, which it clears
//! on the way out.
//!
//! A node is a return address and the address of the next node. That return address lies in the padding
//! of the caller's slot, so perf shows the caller's name and applies these same rules again, this time
//! with the node in `rbx`. The outermost node's successor is at address 0. perf cannot read that, and
//! ends the stack without a further frame.

use dynasmrt::{DynasmApi, dynasm};
use elf_image::UnwindRules;
use gimli::write::{CallFrameInstruction as Rule, Expression};
use gimli::{X86_64, constants as dw};
use protocol::arch::{
    DEEP_NODE_DEPTH, DEEP_PUSHED_WORDS, DEEP_SLOT_SIZE as SLOT_SIZE, is_deep_return_address,
};

use super::frame::{Builder, look_up, push_constant};
use crate::arch::Trampoline;

pub fn deep_trampoline() -> Trampoline {
    let mut code = Builder::new();
    code.step(1, |ops| dynasm!(ops; .arch x64; push rbp));
    code.step(1, |ops| dynasm!(ops; .arch x64; mov rbp, rsp));
    code.step(2, |ops| dynasm!(ops; .arch x64; push r9));
    code.step(3, |ops| dynasm!(ops; .arch x64; push r8));
    code.step(3, |ops| dynasm!(ops; .arch x64; call rax));
    // This overwrites the return address, so that a search of the stack finds only calls that are running.
    code.step(3, |ops| dynasm!(ops; .arch x64; mov [rsp - 8], rax));
    code.step(2, |ops| dynasm!(ops; .arch x64; pop r8));
    code.step(1, |ops| dynasm!(ops; .arch x64; pop rcx));
    code.step(1, |ops| dynasm!(ops; .arch x64; mov QWORD [rcx], 0));
    code.step(0, |ops| dynasm!(ops; .arch x64; pop rbp));
    code.step(0, |ops| dynasm!(ops; .arch x64; ret));

    let mut on_stack: Vec<_> =
        code.depths().iter().map(|&depth| u8::from(depth == DEEP_NODE_DEPTH)).collect();
    on_stack.resize(SLOT_SIZE, 0);
    debug_assert_eq!(code.depths(), DEEP_PUSHED_WORDS);
    let trampoline = code.finish(SLOT_SIZE);
    let node = node(&on_stack, trampoline.length);
    let mut next_node = node.clone();
    next_node.op_plus_uconst(8);
    next_node.op(dw::DW_OP_deref);
    // No stack is read from here on, but unwinders require the frame's address to rise at each step.
    let rules = [
        Rule::Cfa(X86_64::RSP, 8),
        Rule::Expression(X86_64::RA, node),
        Rule::ValExpression(X86_64::RBX, next_node),
    ];
    let image_rules =
        UnwindRules { return_address: X86_64::RA, rows: rules.map(|rule| (0, rule)).into() };
    Trampoline { image_rules, ..trampoline }
}

/// Takes three `words` of a stack, from the lowest address up. If they can be those of a trampoline
/// whose call is running, returns its node and the address of its entry among the running frames.
pub fn saved_by_deep_trampoline(words: [usize; 3]) -> Option<(usize, usize)> {
    let [return_address, callers, entry] = words;
    is_deep_return_address(return_address as u64).then_some((callers, entry))
}

/// An expression for the node's address. That is in `rbx` if the instruction pointer is in the padding,
/// and otherwise on top of the stack or in `r8`. The expression branches, because
/// reading `r8` is an error in any frame but the innermost.
fn node(on_stack: &[u8], length: usize) -> Expression {
    let mut node = Expression::new();
    node.op_breg(X86_64::RA, 0);
    push_constant(&mut node, SLOT_SIZE as u64 - 1);
    node.op(dw::DW_OP_and);
    push_constant(&mut node, length as u64);
    node.op(dw::DW_OP_ge);
    let if_padding = node.op_bra();
    look_up(&mut node, on_stack.iter().copied());
    let if_on_stack = node.op_bra();

    node.op_breg(X86_64::R8, 0);
    let after_register = node.op_skip();
    node.set_target(if_on_stack, node.next_index());
    node.op_breg(X86_64::RSP, 0);
    node.op(dw::DW_OP_deref);
    let after_stack = node.op_skip();
    node.set_target(if_padding, node.next_index());
    node.op_breg(X86_64::RBX, 0);

    node.set_target(after_register, node.next_index());
    node.set_target(after_stack, node.next_index());
    // libdw fails on a branch to the very end.
    node.op(dw::DW_OP_nop);
    node
}

#[cfg(test)]
mod tests {
    use protocol::arch::{CALL_TREE_RETURN_OFFSET, DEEP_RETURN_OFFSET};

    use super::*;

    #[test]
    fn the_call_returns_to_where_the_command_expects_it() {
        assert!(deep_trampoline().slot[..DEEP_RETURN_OFFSET].ends_with(&[0xff, 0xd0]), "call rax");
    }

    #[test]
    fn a_nodes_return_address_and_the_byte_before_it_lie_in_the_padding() {
        assert!(deep_trampoline().length < CALL_TREE_RETURN_OFFSET);
    }
}
