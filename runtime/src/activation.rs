//! Switching names on and off, and saying how things stand. Every entry point comes through here.

use crate::cpython::{self, Code, Python, RawObject, Value};
use crate::problem::{self, Kind, Problem};
use crate::registry::{self, Insist, Registry, Summary};
use crate::settings::{Mode, Request, Settings};
use crate::{allocator, automatic, hook, stderr};

const IN_SUB_INTERPRETER: &str = "only the main interpreter can be named; activate it there";

pub struct Status {
    /// `None` while calls get names.
    pub why_off: Option<String>,
    pub summary: Summary,
    pub problems: Vec<String>,
}

/// An explicit activation. On failure nothing has changed, and nothing is printed.
pub fn activate(py: Python, request: Request) -> Result<(), Problem> {
    let result = problem::unless_failed(|| switch_on(py, request, Insist::OnEveryFile));
    problem::announce();
    result.map(|()| advise())
}

/// Activation by a switch at start-up. A failure is one line on stderr.
pub fn start(py: Python, request: Request) {
    if py.in_main_interpreter()
        && hook::or_give_up(py, switch_on(py, request, Insist::OnNames)).is_some()
    {
        advise();
    }
}

/// Names a better perf command, if the mode that is now in force is a poor automatic choice.
fn advise() {
    if let Ok(Some(settings)) = registry::lock().as_deref().map(Registry::settings) {
        automatic::advise_at_activation(settings);
    }
}

fn switch_on(py: Python, request: Request, insist: Insist) -> Result<(), Problem> {
    if !py.in_main_interpreter() {
        return Err(Problem::new(Kind::Interpreter, IN_SUB_INTERPRETER));
    }
    py.check_hook_place()?;
    stderr::remember();
    allocator::forget_shortage();
    let mut settings = Settings::read(request, |flavor| automatic::choose_mode(py, flavor))?;
    cpython::expect_unseen_code(py);
    hook::notice_fork(py);
    if settings.flavor.lines && settings.flavor.mode != Mode::Deep {
        let text = "line numbers need deep mode; set PERFTRAMP_MODE=deep, and record with \
                    --call-graph dwarf,2048";
        Problem::new(Kind::Setting, text).so("Going on without them.").note();
        settings.flavor.lines = false;
    }
    let tag = registry::lock()?.select(py, settings, insist)?;
    hook::switch_on(py, tag)
}

pub fn deactivate(py: Python) {
    if py.in_main_interpreter() {
        hook::switch_off(py);
    }
}

pub fn why_off(py: Python) -> Option<String> {
    hook::notice_fork(py);
    if py.in_main_interpreter() { hook::why_off(py) } else { Some(IN_SUB_INTERPRETER.into()) }
}

pub fn status(py: Python) -> Result<Status, Problem> {
    let why_off = why_off(py);
    let (summary, mut problems) = (registry::lock()?.summary(), problem::noted());
    problems.extend(summary.missing.as_ref().map(Problem::to_string));
    Ok(Status { why_off, summary, problems })
}

/// Names `code` ahead of its first call, and says whether it has a name now.
pub fn precompile(py: Python, code: Code) -> bool {
    py.in_main_interpreter() && hook::trampoline_for(py, code).is_some()
}

/// For every entry point that does not come through the package, before it activates.
pub fn move_in(py: Python) {
    /// A child makes its files at its first Python call, but may only go on with inherited frames.
    unsafe extern "C" fn in_child(_: RawObject, _: RawObject) -> RawObject {
        // SAFETY: CPython calls a method with the GIL held.
        unsafe { Python::loaded() }.map_or(std::ptr::null_mut(), |py| {
            hook::notice_fork(py);
            Value::None.into_raw(py)
        })
    }
    if !py.is_moved_in() {
        py.move_in(in_child);
    }
}
