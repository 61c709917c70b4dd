//! Deep mode's trampoline, and the unwind rules that make perf read its callers from the tree.
//!
//! It is entered like the plain one, with two more values: in `r8` the tree node of its caller, which it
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

use super::frame::{Builder, look_up, push_constant};
use crate::arch::Trampoline;
use crate::memory::Node;

const SLOT_SIZE: usize = 32;
/// Where in a slot the nodes' return addresses point. perf looks up the byte before a return address,
/// which must be padding too.
pub const LINK_OFFSET: usize = SLOT_SIZE - 4;
/// Where in a slot the call returns to.
const RETURN_OFFSET: usize = 10;
/// The node is the third word pushed.
const NODE_DEPTH: u8 = 3;

pub fn deep_trampoline() -> Trampoline {
    let mut code = Builder::new();
    code.step(1, |ops| dynasm!(ops; .arch x64; push rbp));
    code.step(1, |ops| dynasm!(ops; .arch x64; mov rbp, rsp));
    code.step(2, |ops| dynasm!(ops; .arch x64; push r9));
    code.step(3, |ops| dynasm!(ops; .arch x64; push r8));
    code.step(3, |ops| dynasm!(ops; .arch x64; call rax));
    // Wipes the return address, by which `perftramp record` knows a running call: see
    // `cli/src/perf/trim.rs`.
    code.step(3, |ops| dynasm!(ops; .arch x64; mov [rsp - 8], rax));
    code.step(2, |ops| dynasm!(ops; .arch x64; pop r8));
    code.step(1, |ops| dynasm!(ops; .arch x64; pop rcx));
    code.step(1, |ops| dynasm!(ops; .arch x64; mov QWORD [rcx], 0));
    code.step(0, |ops| dynasm!(ops; .arch x64; pop rbp));
    code.step(0, |ops| dynasm!(ops; .arch x64; ret));

    let mut on_stack: Vec<_> =
        code.depths().iter().map(|&depth| u8::from(depth == NODE_DEPTH)).collect();
    on_stack.resize(SLOT_SIZE, 0);
    let trampoline = code.finish(SLOT_SIZE);
    let node = node(&on_stack, trampoline.length);
    let mut next_node = node.clone();
    next_node.op_plus_uconst(8);
    next_node.op(dw::DW_OP_deref);
    // No stack is read from here on, but unwinders insist that it grows at each step.
    let rules = [
        Rule::Cfa(X86_64::RSP, 8),
        Rule::Expression(X86_64::RA, node),
        Rule::ValExpression(X86_64::RBX, next_node),
    ];
    let image_rules =
        UnwindRules { return_address: X86_64::RA, rows: rules.map(|rule| (0, rule)).into() };
    Trampoline { image_rules, ..trampoline }
}

/// If these `words` of a stack, from the lowest address up, can be those of a trampoline whose call is
/// running: the node of its callers, and the address of its entry among the running frames.
pub fn saved_by_deep_trampoline(words: [usize; 3]) -> Option<(Node, usize)> {
    let [return_address, callers, entry] = words;
    (return_address % SLOT_SIZE == RETURN_OFFSET).then_some((Node(callers), entry))
}

/// The node's address: `rbx` in the padding, else on top of the stack or in `r8`. It branches, since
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
    use super::*;

    #[test]
    fn the_call_returns_to_where_the_command_expects_it() {
        let (slot, call_rax) = (deep_trampoline().slot, [0xff, 0xd0]);
        assert!(
            slot.len() == 32 && RETURN_OFFSET == 10 && slot[..RETURN_OFFSET].ends_with(&call_rax)
        );
    }

    #[test]
    fn a_link_and_the_byte_before_it_lie_in_the_padding() {
        assert!(deep_trampoline().length < LINK_OFFSET);
    }
}
