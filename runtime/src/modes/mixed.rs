//! Mixed mode: each call goes through its function's trampoline, and perf finds the trampolines among
//! the native frames on the stack.

use super::{Call, Mode};
use crate::arch::fast_path::Target;
use crate::naming::{Namer, NamingError};

pub struct Mixed;

impl Mode for Mixed {
    fn target(&mut self, namer: &mut Namer, call: Call) -> Result<Target, NamingError> {
        Ok(Target::at(namer.trampoline_for(call.code)?.0))
    }
}
