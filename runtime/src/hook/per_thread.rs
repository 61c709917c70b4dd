//! A word for each thread. Rust's `thread_local!` will not do: in a library that is loaded late, its
//! first use in a thread allocates, and the C library ends the process if that fails.

use std::ffi::c_void;
use std::sync::OnceLock;

pub struct PerThread {
    key: OnceLock<Option<libc::pthread_key_t>>,
    at_exit: Option<unsafe extern "C" fn(*mut c_void)>,
}

impl PerThread {
    /// `at_exit` runs in each thread that ends with a word other than zero.
    pub const fn new(at_exit: Option<unsafe extern "C" fn(*mut c_void)>) -> Self {
        Self { key: OnceLock::new(), at_exit }
    }

    fn key(&self) -> Option<libc::pthread_key_t> {
        *self.key.get_or_init(|| {
            let mut key = 0;
            // SAFETY: `key` is a valid place for the result.
            (unsafe { libc::pthread_key_create(&mut key, self.at_exit) } == 0).then_some(key)
        })
    }

    /// Zero until it is set.
    pub fn get(&self) -> usize {
        // SAFETY: the key has been made.
        self.key().map_or(0, |key| unsafe { libc::pthread_getspecific(key) }.addr())
    }

    /// Says whether the word could be stored.
    pub fn set(&self, word: usize) -> bool {
        // SAFETY: the key has been made, and the word is never used as a pointer.
        self.key().is_some_and(
            |key| unsafe { libc::pthread_setspecific(key, word as *const c_void) } == 0,
        )
    }
}
