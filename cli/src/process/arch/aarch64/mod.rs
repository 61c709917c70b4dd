//! Attaching on aarch64.

mod detour;
mod register_sets;
mod registers;
mod stub;

pub use self::detour::Frame;
pub use self::registers::{Registers, has_signal_frame};
use crate::process::mailbox_layout;
use crate::process::wait_kind::WaitKind;

/// For the calls that `thread_status` does not know, because libc does not name them on every architecture.
pub fn kind_of_processor_specific_call(number: i64, _arguments: [u64; 6]) -> WaitKind {
    const SYNC_FILE_RANGE: i64 = 84;
    let is_for_file = [libc::SYS_sendfile, SYNC_FILE_RANGE].contains(&number);
    if is_for_file { WaitKind::InputOutput } else { WaitKind::Other }
}

/// Why the stub cannot run in a process, if it cannot. `read` gives the text of one of its files in `/proc`.
pub fn why_unsupported(
    read: impl Fn(&str) -> std::io::Result<String>,
) -> std::io::Result<Option<&'static str>> {
    let is_control_stack =
        |line: &str| line.starts_with("VmFlags:") && line.split(' ').any(|it| it == "ss");
    // Reading `smaps` is slow for a large process, so it is left out if the processor lacks that feature.
    const HWCAP_GCS: usize = 1 << 32;
    if rustix::param::linux_hwcap().0 & HWCAP_GCS != 0
        && read("smaps")?.lines().any(is_control_stack)
    {
        return Ok(Some("it uses a guarded control stack"));
    }
    Ok((crate::arch::end_of_addresses() <= mailbox_layout::ADDRESS)
        .then_some("this kernel gives programs fewer than 48 bits of addresses"))
}

/// The variable that a function with this `code` loads first, to return it or pass it on: it has an `adrp`, perhaps
/// an `add` to the result, and then an `ldr x0` from there.
pub fn first_variable_loaded_by(function: u64, code: &[u8]) -> Option<u64> {
    let words = code.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it));
    let mut instructions = words.zip((function..).step_by(4));
    let (adrp, address) = instructions.find(|it| it.0 & 0x9f00_0000 == 0x9000_0000)?;
    let pages = i64::from((adrp << 8).cast_signed() >> 13 << 2) | i64::from(adrp >> 29 & 3);
    let mut variable = (address & !0xfff).checked_add_signed(pages << 12)?;
    for (word, _) in instructions {
        let number = u64::from(word >> 10 & 0xfff);
        match word & 0xffc0_0000 {
            _ if word >> 5 & 31 != adrp & 31 => {}
            0x9100_0000 => variable += number,
            0xf940_0000 if word & 31 == 0 => return Some(variable + 8 * number),
            _ => {}
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_variable_that_a_function_returns_is_found() {
        // adrp x0, . + 0x5000; add x0, x0, 0x10; ldr x0, [x0, 8]; ret
        let (adrp, add, load, ret) = (0xb000_0020, 0x9100_4000, 0xf940_0400, 0xd65f_03c0);
        let found = |words: &[u32]| {
            let code: Vec<_> = words.iter().flat_map(|it| it.to_le_bytes()).collect();
            first_variable_loaded_by(0x40_0123 & !3, &code)
        };
        assert_eq!(found(&[adrp, load, ret]), Some(0x40_5008));
        assert_eq!(found(&[adrp, add, load, ret]), Some(0x40_5018));
        assert_eq!(found(&[adrp, add, ret]), None);
    }
}
