//! The address space on x86-64.

pub const PAGE_KILOBYTES: u64 = 4;

/// Whether an address, in the hexadecimal digits that perf prints, is in the kernel's half.
pub fn is_kernel_address(digits: &[u8]) -> bool {
    digits.len() == 16 && digits.starts_with(b"ff")
}
