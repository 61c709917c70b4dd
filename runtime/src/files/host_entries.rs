//! The host's own lines in the map, which it may add from any thread, without the GIL.
//!
//! They go through a descriptor of their own, so the registry never waits for them. All that the two
//! writers share is the opening of the map: clearing out stale lines must not meet the other's writes.

use std::cell::UnsafeCell;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};

use perfmap_writer::{Entry, PerfMap};

use super::{OwnedFile, stale};
use crate::problem::Problem;

struct State {
    /// The process that the rest is true of.
    pid: u32,
    is_cleaned: bool,
    map: Option<PerfMap<OwnedFile>>,
}

struct Shared {
    /// The process of the thread that holds `state`, or zero. A child that inherits a held lock sees
    /// that it is its parent's, and takes it.
    holder: AtomicU32,
    state: UnsafeCell<State>,
}

// SAFETY: `state` is only used by the thread that has set `holder`.
unsafe impl Sync for Shared {}

const UNUSED: State = State { pid: 0, is_cleaned: false, map: None };
static SHARED: Shared = Shared { holder: AtomicU32::new(0), state: UnsafeCell::new(UNUSED) };

fn exclusively<T>(work: impl FnOnce(&mut State) -> T) -> T {
    let pid = std::process::id();
    let earlier = loop {
        match SHARED.holder.swap(pid, Acquire) {
            holder if holder == pid => std::thread::yield_now(),
            holder => break holder,
        }
    };
    // SAFETY: this thread holds the lock. What a fork caught half-changed is neither read nor dropped.
    let state = unsafe {
        if earlier != 0 {
            SHARED.state.get().write(UNUSED);
        }
        &mut *SHARED.state.get()
    };
    if state.pid != pid {
        *state = State { pid, ..UNUSED };
    }
    let result = work(state);
    SHARED.holder.store(0, Release);
    result
}

/// Opens the map for the registry, which goes on to write all its lines anew.
pub fn claim_map(path: PathBuf) -> io::Result<OwnedFile> {
    exclusively(|state| {
        OwnedFile::claim(path, stale::clean_map).inspect(|_| state.is_cleaned = true)
    })
}

pub fn add_host_entry(entry: Entry) -> Result<(), Problem> {
    let path = perfmap_writer::path(std::process::id());
    let written = exclusively(|state| {
        let mut map = match state.map.take() {
            Some(map) => map,
            None if state.is_cleaned => PerfMap::new(OwnedFile::claim(path.clone(), |_| Ok(()))?),
            None => PerfMap::new(OwnedFile::claim(path.clone(), stale::clean_map)?),
        };
        state.is_cleaned = true;
        map.append([entry]).map(|()| state.map = Some(map))
    });
    written.map_err(|error| Problem::file("write", &path, &error, false))
}
