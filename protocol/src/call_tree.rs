//! The format of the files that hold deep mode's call tree. Such a file is an array of nodes, and each
//! node stands for one chain of callers. The process maps the file, so a node is known by its address.

use crate::arch::CALL_TREE_RETURN_OFFSET;

/// The size of a node: a return address, and the address of the next node or zero.
pub const NODE_SIZE: usize = 16;
/// What each file has in the place of its first node.
pub const MAGIC: &[u8; NODE_SIZE] = b"perftramp tree 1";

/// The node for the function whose trampoline is at `caller`, followed by the chain at `next_node`.
pub fn encode_node(caller: usize, next_node: usize) -> [[u8; NODE_SIZE / 2]; 2] {
    [caller + CALL_TREE_RETURN_OFFSET, next_node].map(usize::to_ne_bytes)
}
