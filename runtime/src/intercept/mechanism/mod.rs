//! The two ways in which the main interpreter can be made to call our hook.

#[expect(unsafe_code)]
mod entry_patch;

use cpython_layout::layout::Interception;

use self::entry_patch::PatchedEntry;
use crate::cpython::{Evaluator, Python, SetHook};
use crate::problem::Problem;

pub trait Mechanism {
    /// Checks that it can work. The program notices nothing of this.
    fn prepare(&self, py: Python) -> Result<(), Problem>;

    /// The part of installing a hook that can fail. Call this after `prepare`, and just before `set_hook`.
    fn install_jump(&self) -> Result<(), Problem> {
        Ok(())
    }

    /// What runs a frame without coming back to the hook. It is also the hook when none is set.
    fn default_evaluator(&self, py: Python) -> Evaluator;

    fn hook(&self, py: Python) -> Option<Evaluator>;

    fn set_hook(&self, py: Python, hook: Evaluator, how: SetHook);
}

pub fn of(py: Python) -> &'static dyn Mechanism {
    match py.layout().interception {
        Interception::Pep523 => &Pep523,
        Interception::EntryPatch => &PatchedEntry,
    }
}

struct Pep523;

impl Mechanism for Pep523 {
    fn prepare(&self, py: Python) -> Result<(), Problem> {
        Ok(py.check_hook_offset()?)
    }

    fn default_evaluator(&self, py: Python) -> Evaluator {
        py.default_evaluator()
    }

    fn hook(&self, py: Python) -> Option<Evaluator> {
        py.hook()
    }

    fn set_hook(&self, py: Python, hook: Evaluator, how: SetHook) {
        py.set_hook(hook, how);
    }
}
