//! The trampoline. It is entered with the evaluator's own arguments in place and the evaluator in
//! `rax`, and keeps an `rbp` frame so that `perf record -g` sees both it and its caller.

use dynasmrt::dynasm;
use protocol::arch::PLAIN_SLOT_SIZE;

use super::frame::Builder;
use crate::arch::Trampoline;

pub fn plain_trampoline() -> Trampoline {
    let mut code = Builder::new();
    // Each number is how many words are on the stack, above the return address, after that line.
    code.step(1, |ops| dynasm!(ops; .arch x64; push rbp));
    code.step(1, |ops| dynasm!(ops; .arch x64; mov rbp, rsp));
    code.step(1, |ops| dynasm!(ops; .arch x64; call rax));
    code.step(0, |ops| dynasm!(ops; .arch x64; pop rbp));
    code.step(0, |ops| dynasm!(ops; .arch x64; ret));
    code.finish(PLAIN_SLOT_SIZE)
}
