//! Everything that depends on the processor architecture.

mod x86_64;

pub use self::x86_64::*;
