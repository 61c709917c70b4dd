//! The entry points for C: those that `include/perftramp.h` documents, and the one that
//! `perftramp attach` calls. None of them raises, prints a failure or disturbs a pending exception.

use std::cell::RefCell;
use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt::Display;

use perfmap_writer::Entry;

use crate::cpython::Python;
use crate::problem::{self, Kind, Problem};
use crate::settings::{Backend, Request};
use crate::{activation, files, loaded};

thread_local! {
    static MESSAGE: RefCell<CString> = RefCell::default();
}

/// Defines functions that forward to the first copy of the library, if that is another one.
macro_rules! exported {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty $body:block)*) => {$(
        /// # Safety
        /// The arguments are as the header says.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($argument: $type),*) -> $result {
            let name = concat!(stringify!($name), "\0").as_bytes();
            let name = CStr::from_bytes_until_nul(name).unwrap_or_default();
            // SAFETY: a function keeps its type in every version of the library.
            match unsafe { loaded::in_first_copy::<unsafe extern "C" fn($($type),*) -> $result>(name) } {
                // SAFETY: by the caller's promise.
                Some(other) => unsafe { other($($argument),*) },
                None => $body,
            }
        }
    )*};
}

exported! {
    fn perftramp_activate(backend: *const c_char) -> c_int {
        // SAFETY: it is null or a C string.
        let word = unsafe { text(backend) }.map_or("perf".into(), CStr::to_string_lossy);
        report(Backend::parse(&word).and_then(|backend| activate(Request::of(backend))).map(|()| 0))
    }

    fn perftramp_deactivate() -> c_int {
        report(Python::of_this_thread().map(activation::deactivate).map(|()| 0))
    }

    fn perftramp_status() -> c_int {
        report(Python::of_this_thread().map(|py| activation::why_off(py).map(say).is_none().into()))
    }

    fn perftramp_add_map_entry(address: *const c_void, size: usize, name: *const c_char) -> c_int {
        // SAFETY: it is null or a C string.
        let name = unsafe { text(name) }.unwrap_or_default().to_bytes();
        let entry = Entry::new(address as u64, size as u64, name);
        let entry = entry.map_err(|error| Problem::new(Kind::Setting, error));
        report(entry.and_then(files::add_host_entry).map(|()| 0))
    }

    fn perftramp_message() -> *const c_char {
        MESSAGE.try_with(|message| message.borrow().as_ptr()).unwrap_or(c"".as_ptr())
    }

    // Private to `perftramp attach`, which may be of another version. `request` is `on` or `off`, and
    // then variables as NAME=VALUE; each ends with a NUL, and an empty one ends them. The result is 1
    // if that changed something, 0 if not, and -1 on failure. `reply` gets a C string.
    fn _perftramp_serve(request: *const c_char, reply: *mut c_char, room: usize) -> c_int {
        let mut words = Vec::new();
        // SAFETY: the strings are laid out as said above.
        unsafe {
            let mut next = request;
            while let Some(word) = text(next).filter(|word| !word.is_empty()) {
                words.push(word.to_bytes());
                next = next.add(word.count_bytes() + 1);
            }
        }
        let (result, message) = serve(&words).unwrap_or_else(|problem| (-1, problem.to_string()));
        let length = message.len().min(room.saturating_sub(1));
        // SAFETY: `reply` has `room` bytes, at least one.
        unsafe {
            reply.copy_from(message.as_ptr().cast(), length);
            reply.add(length).write(0);
        }
        result
    }
}

/// The text of the reply is the back end and the mode on one line, and then a line for each problem.
fn serve(words: &[&[u8]]) -> Result<(c_int, String), Problem> {
    let py = Python::of_this_thread()?;
    activation::require_main_interpreter(py)?;
    let was_on = activation::settings_in_force(py)?.is_some();
    let problems = || problem::noted().iter().flat_map(|line| ["\n", line]).collect::<String>();
    match words {
        [b"off"] => {
            activation::deactivate(py);
            Ok((was_on.into(), problems()))
        }
        [b"on", variables @ ..] => {
            let request = Request { variables, ..Request::of(Backend::Map) };
            if !was_on {
                let backend = Backend::asked_for(|name| request.given(name));
                activation::move_in(py);
                let request = Request { backend: backend.unwrap_or(Backend::Map), ..request };
                activation::activate_from_outside(py, request)?;
            }
            let flavor = activation::settings_in_force(py)?.map(|it| it.flavor);
            let words = flavor.map(|it| format!("{} {}", it.backend.word(), it.mode.word()));
            // The first release of the command does not ask, and would take them for part of the mode.
            let problems = request.given("REPORT_PROBLEMS").filter(|_| !was_on).map(|_| problems());
            Ok(((!was_on).into(), words.into_iter().chain(problems).collect()))
        }
        _ => {
            Err(Problem::new(Kind::Setting, "it holds another version of perftramp; use that one"))
        }
    }
}

fn activate(request: Request) -> Result<(), Problem> {
    let py = Python::of_this_thread()?;
    activation::move_in(py);
    activation::activate(py, request)
}

/// # Safety
/// `raw` is null or a C string that outlives the result.
unsafe fn text<'a>(raw: *const c_char) -> Option<&'a CStr> {
    // SAFETY: by the caller's promise.
    (!raw.is_null()).then(|| unsafe { CStr::from_ptr(raw) })
}

fn report(result: Result<c_int, Problem>) -> c_int {
    result.map_err(say).unwrap_or(-1)
}

fn say(message: impl Display) {
    let message = CString::new(message.to_string()).unwrap_or_default();
    _ = MESSAGE.try_with(|stored| stored.replace(message));
}
