//! What reading samples needs to know about the processor. The layout of trampolines is in
//! `protocol::arch`, and the machine code for attaching is in `process::arch`.

#[cfg(target_arch = "x86_64")]
mod x86_64;
#[cfg(target_arch = "x86_64")]
pub use x86_64::*;
