//! The outputs that tell other tools which name belongs to which code. Each is a [`Sink`].
//!
//! An image and gdb's symbol files describe one chunk of code memory each. The perf map and the jitdump
//! describe the whole process; a [`BackendFile`] keeps one of those open and complete. VTune has no file, and is
//! told of each symbol by a call.

mod backend_file;
#[expect(unsafe_code)]
mod gdb;
mod image;
mod jitdump;
mod map;
#[cfg(target_arch = "x86_64")]
#[expect(unsafe_code)]
pub mod vtune;
/// VTune does not run on other processors.
#[cfg(not(target_arch = "x86_64"))]
pub mod vtune {
    pub fn connect() {}
    pub fn report(_: &super::Symbol) {}
}

pub use backend_file::BackendFile;
pub use gdb::GdbSymbols;
pub use image::Image;
pub use map::add_program_entry;

use crate::problem::Problem;

/// The address of a trampoline or of an evaluator copy.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeAddress(pub usize);

/// A trampoline or an evaluator copy, and its name.
#[derive(Clone, Copy)]
pub struct Symbol<'a> {
    pub address: CodeAddress,
    pub size: u32,
    pub name: &'a [u8],
    /// Where in `name` the file name starts.
    pub file_start: u32,
    pub line: u32,
}

pub trait Sink: Send {
    /// Nothing is buffered: when this returns, a reader can see the symbols.
    fn add(&mut self, symbols: &[Symbol]) -> Result<(), Problem>;
}

impl Symbol<'_> {
    /// Its addresses, counted from `start`.
    fn offsets_from(&self, start: usize) -> std::ops::Range<u64> {
        let offset = (self.address.0 - start) as u64;
        offset..offset + u64::from(self.size)
    }
}
