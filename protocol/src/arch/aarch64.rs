//! The trampolines' slots on aarch64, and the stack frames that the hook makes for them.
//!
//! A trampoline never changes its frame, so these offsets hold at each of its instructions. Both kinds of
//! frame end in a frame record, to which `x29` points. `exit` is the address in the hook to which the trampoline jumps back.
//!
//! ```text
//!     plain   | exit | unused | x29 | x30 |
//!     deep    | exit | x19 | mark | node | running frame | unused | x29 | x30 |
//!             sp
//! ```

/// The size of a slot in mixed and flat mode, which is also its alignment. In a jitdump, perf takes the
/// rest of the slot for the trampoline's unwind tables.
pub const PLAIN_SLOT_SIZE: usize = 128;
/// The size of a slot in deep mode, which is also its alignment.
pub const DEEP_SLOT_SIZE: usize = 64;
/// The offset to which a deep trampoline's call of the evaluator returns.
pub const DEEP_RETURN_OFFSET: usize = 8;
/// The offset to which the mark in a deep trampoline's frame points. The evaluator saves the return address
/// at an unknown distance, and leaves it there when it returns, so the mark is another address.
pub const DEEP_MARK_OFFSET: usize = 12;
/// The offset to which the return addresses in the call tree point. It lies in the slot's padding.
pub const CALL_TREE_RETURN_OFFSET: usize = DEEP_SLOT_SIZE - 4;

/// The size of a plain trampoline's frame.
pub const PLAIN_FRAME_SIZE: usize = 32;
/// The size of a deep trampoline's frame.
pub const DEEP_FRAME_SIZE: usize = 64;
/// Where that frame has the caller's `x19`. The trampoline has its node in that register.
pub const DEEP_FRAME_SAVED_X19: usize = 8;
/// Where that frame has its mark. The call tree's node for the callers is the next word.
pub const DEEP_FRAME_MARK: usize = 16;

/// Whether `address`, which lies in an image, is a place at which a deep trampoline waits for its call.
pub fn is_deep_return_address(address: u64) -> bool {
    address % DEEP_SLOT_SIZE as u64 == DEEP_RETURN_OFFSET as u64 || is_deep_call_mark(address)
}

/// Whether a word of the stack that points into an image marks a deep trampoline's running call. The next
/// word is then the call tree's node for the callers.
pub fn is_deep_call_mark(word: u64) -> bool {
    word % DEEP_SLOT_SIZE as u64 == DEEP_MARK_OFFSET as u64
}
