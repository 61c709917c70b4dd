//! Replacements for the functions of `libgcc_s.so.1` that Rust's standard library refers to. With them the
//! library needs only the C library, so it loads wherever the interpreter does, as in a minimal chroot.
//!
//! We never start an unwind, since a panic aborts. The program's own unwinds (a C++ exception,
//! `pthread_exit`) are run by the program's unwinder, from our unwind tables. For a frame that has a
//! landing pad it also calls Rust's personality routine, which asks for the frame's table of landing
//! pads. We answer that there is none, so the unwind passes on. Linking a private copy of libgcc would
//! not do: its functions would be handed the state of another copy.
//!
//! Each symbol is hidden. An exported one would replace the real function for the whole process.

/// Defines hidden functions. They ignore their arguments, which the C calling convention allows.
macro_rules! hidden_functions {
    ($(fn $name:ident() -> $result:ty $body:block)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result $body
        std::arch::global_asm!(concat!(".hidden ", stringify!($name)));
    )*};
}

/// `_URC_END_OF_STACK`.
const END_OF_STACK: libc::c_int = 5;

hidden_functions! {
    // The personality routine calls these, and uses the others' results only if the first is not null.
    fn _Unwind_GetLanguageSpecificData() -> usize { 0 }
    fn _Unwind_GetRegionStart() -> usize { 0 }
    fn _Unwind_GetIPInfo() -> usize { 0 }
    fn _Unwind_GetTextRelBase() -> usize { 0 }
    fn _Unwind_GetDataRelBase() -> usize { 0 }

    // These lead into a landing pad and out of it, and so are never reached.
    fn _Unwind_SetGR() -> ! { std::process::abort() }
    fn _Unwind_SetIP() -> ! { std::process::abort() }
    fn _Unwind_Resume() -> ! { std::process::abort() }

    // These serve the backtrace of a panic, which is therefore empty.
    fn _Unwind_Backtrace() -> libc::c_int { END_OF_STACK }
    fn _Unwind_GetIP() -> usize { 0 }
    fn _Unwind_GetCFA() -> usize { 0 }
    fn _Unwind_FindEnclosingFunction() -> usize { 0 }
}
