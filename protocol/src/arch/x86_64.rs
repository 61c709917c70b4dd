//! The trampolines' slots on x86-64.

/// The size of a slot in mixed and flat mode, which is also its alignment.
pub const PLAIN_SLOT_SIZE: usize = 16;
/// The size of a slot in deep mode, which is also its alignment.
pub const DEEP_SLOT_SIZE: usize = 32;
/// The offset to which a deep trampoline's call of the evaluator returns.
pub const DEEP_RETURN_OFFSET: usize = 10;
/// The offset to which the return addresses in the call tree point. It lies in the slot's padding, and
/// so does the byte before it, which is the one that perf looks up.
pub const CALL_TREE_RETURN_OFFSET: usize = DEEP_SLOT_SIZE - 4;

/// For each byte of a deep trampoline, the number of words that it has pushed when the instruction there
/// is the next to run. The first word is the caller's frame pointer.
pub const DEEP_PUSHED_WORDS: &[u8] =
    &[0, 1, 1, 1, 1, 1, 2, 2, 3, 3, 3, 3, 3, 3, 3, 3, 3, 2, 1, 1, 1, 1, 1, 1, 1, 1, 0];
/// With this many words pushed, the last is the call tree's node for the callers. With fewer, that node is
/// in `r8`.
pub const DEEP_NODE_DEPTH: u8 = 3;

/// Whether `address`, which lies in an image, is the return address of a deep trampoline's call. On the
/// stack, the next word is then the call tree's node for the callers.
pub fn is_deep_return_address(address: u64) -> bool {
    address % DEEP_SLOT_SIZE as u64 == DEEP_RETURN_OFFSET as u64
}

/// Whether a word of the stack that points into an image marks a deep trampoline's running call. Here that
/// mark is the call's return address.
pub fn is_deep_call_mark(word: u64) -> bool {
    is_deep_return_address(word)
}
