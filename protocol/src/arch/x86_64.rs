//! Deep mode's slots on x86-64.

/// The size of a slot, which is also its alignment.
pub const DEEP_SLOT_SIZE: usize = 32;
/// The offset to which the trampoline's call of the evaluator returns.
pub const DEEP_RETURN_OFFSET: usize = 10;
/// The offset to which the return addresses in the call tree point. It lies in the slot's padding, and
/// so does the byte before it, which is the one that perf looks up.
pub const CALL_TREE_RETURN_OFFSET: usize = DEEP_SLOT_SIZE - 4;

/// Whether `address`, which lies in an image, is the return address of a deep trampoline's call. On the
/// stack, the next word is then the call tree's node for the callers.
pub fn is_deep_return_address(address: u64) -> bool {
    address % DEEP_SLOT_SIZE as u64 == DEEP_RETURN_OFFSET as u64
}
