//! Everything that depends on the processor: registers, system call numbers and machine code. Each
//! architecture has a folder that exports the same names.

#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "x86_64")]
pub use self::x86_64::*;
