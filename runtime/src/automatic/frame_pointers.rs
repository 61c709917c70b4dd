//! Whether the interpreter was compiled with frame pointers, judged from its machine code.

use crate::arch::{self, Module};
use crate::loaded;
use crate::loaded_module::LoadedModule;

/// Large functions that every version exports. The evaluator alone proves too little: a compiler also
/// keeps a frame pointer in any one function that aligns its stack or calls `alloca`.
const OTHER_FUNCTIONS: [&str; 3] =
    ["PyImport_ImportModuleLevelObject", "PyType_Ready", "PyUnicode_Format"];
/// A function may test for its simple cases before it sets up a frame.
const BYTES_TO_SEARCH: usize = 256;

pub fn are_kept_by(evaluator: usize) -> bool {
    let Some(module) = LoadedModule::holding(evaluator) else { return false };
    let keeps_one = |address: u64, length: usize| {
        module.read(address, length.min(BYTES_TO_SEARCH)).is_some_and(arch::sets_up_frame_pointer)
    };
    let mut others_that_do = 0;
    loaded::each_object(&mut |_, object| {
        let is_interpreter = object.contains(evaluator as u64);
        if is_interpreter {
            let functions = OTHER_FUNCTIONS.iter().filter_map(|name| object.export(name));
            others_that_do =
                functions.filter(|it| keeps_one(it.start, (it.end - it.start) as usize)).count();
        }
        is_interpreter
    });
    // One of them may have been compiled to a mere jump.
    others_that_do >= OTHER_FUNCTIONS.len() - 1 && keeps_one(evaluator as u64, BYTES_TO_SEARCH)
}
