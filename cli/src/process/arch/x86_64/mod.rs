//! Attaching on x86-64.

mod detour;
mod registers;
mod stub;
mod system_calls;

pub use self::detour::{Call, Detour, Frame, SignalMasks, Step};
pub use self::registers::{Registers, has_signal_frame};
pub use self::stub::{Route, Stub, stub_code};
pub use self::system_calls::{Buffers, Condition, DescriptorUse, SystemCall, Transfer};

pub const PAGE_SIZE: u64 = 4096;

/// Why the stub cannot run in the process that has this `/proc/PID/status`, if it cannot.
pub fn why_unsupported(status: &str) -> Option<&'static str> {
    let features = status.lines().find(|line| line.starts_with("x86_Thread_features:"));
    if features.is_some_and(|features| features.contains("shstk")) {
        // A detour ends with a `ret` that matches no `call`.
        return Some("it uses a shadow stack");
    }
    (!is_x86_feature_detected!("xsave")).then_some("this processor has no XSAVE instruction")
}
