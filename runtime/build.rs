//! Linker options for the library.

fn main() {
    // The interpreter and libc keep pointers into it.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
    // With lld's default, code lies at another address than its file offset. perf's libdw unwinder then
    // misreads our frames, and one such sample can cost it all later stacks.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,separate-code");
}
