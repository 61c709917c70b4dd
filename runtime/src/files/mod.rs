//! The files that we write, and how we hold on to them inside a process that is not ours.

mod descriptor;
mod host_entries;
mod outputs;
mod owned;
mod stale;

pub use host_entries::add_host_entry;
pub use outputs::{Output, Record, Shape};
pub use owned::OwnedFile;
