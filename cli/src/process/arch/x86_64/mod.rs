//! Attaching on x86-64.

mod detour;
mod registers;
mod stub;
mod wait_kinds;

pub use self::detour::Frame;
pub use self::registers::{Registers, has_signal_frame};
pub use self::wait_kinds::kind_of_processor_specific_call;

/// Why the stub cannot run in a process, if it cannot. `read` gives the text of one of its files in `/proc`.
pub fn why_unsupported(
    read: impl Fn(&str) -> std::io::Result<String>,
) -> std::io::Result<Option<&'static str>> {
    let status = read("status")?;
    let features = status.lines().find(|line| line.starts_with("x86_Thread_features:"));
    if features.is_some_and(|features| features.contains("shstk")) {
        // A detour ends with a `ret` that matches no `call`.
        return Ok(Some("it uses a shadow stack"));
    }
    Ok((!is_x86_feature_detected!("xsave")).then_some("this processor has no XSAVE instruction"))
}

/// The variable that a function with this `code` loads first, to return it or pass it on: it has a
/// `mov rax, [rip + distance]` or the same for `rdi`, perhaps after a prologue.
pub fn first_variable_loaded_by(function: u64, code: &[u8]) -> Option<u64> {
    let after_opcode =
        code.windows(3).position(|bytes| matches!(bytes, [0x48, 0x8b, 0x05 | 0x3d]))? + 3;
    let distance = i32::from_le_bytes(*code[after_opcode..].first_chunk()?);
    (function + after_opcode as u64 + 4).checked_add_signed(distance.into())
}
