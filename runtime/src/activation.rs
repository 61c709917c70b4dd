//! Switching names on and off, and saying how things stand. Every entry point comes through here.

use crate::cpython::{self, Code, Python, RawObject, Value};
use crate::hook::Trial;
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
    let attempt = || switch_on(py, request, Insist::OnEveryFile, Trial::RunEmptyFrame);
    let result = problem::unless_failed(attempt).inspect(|()| problem::set_printing(true));
    problem::announce();
    result.map(|()| advise())
}

/// Activation by `perftramp attach`, at a moment that the program has not chosen. It runs no Python
/// code, and from now on nothing is printed: the command reports problems instead.
pub fn activate_from_outside(py: Python, request: Request) -> Result<(), Problem> {
    problem::unless_failed(|| {
        problem::forget_all();
        problem::set_printing(false);
        switch_on(py, request, Insist::OnEveryFile, Trial::Skip)
    })
}

/// Activation by a switch at start-up. A failure is one line on stderr.
pub fn start(py: Python, request: Request) {
    if py.in_main_interpreter()
        && hook::or_give_up(py, switch_on(py, request, Insist::OnNames, Trial::RunEmptyFrame))
            .is_some()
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

pub fn require_main_interpreter(py: Python) -> Result<(), Problem> {
    let is_main = py.in_main_interpreter();
    is_main.then_some(()).ok_or_else(|| Problem::new(Kind::Interpreter, IN_SUB_INTERPRETER))
}

fn switch_on(py: Python, request: Request, insist: Insist, trial: Trial) -> Result<(), Problem> {
    require_main_interpreter(py)?;
    py.check_hook_place()?;
    stderr::remember();
    allocator::forget_shortage();
    let mut settings = Settings::read(request, |flavor| automatic::choose_mode(py, flavor))?;
    // This can run Python code, which must not happen while the mode is changing.
    let was_reachable = hook::is_reachable(py, trial);
    cpython::expect_unseen_code();
    hook::notice_fork(py);
    if settings.flavor.lines && settings.flavor.mode != Mode::Deep {
        let text = "line numbers need deep mode; set PERFTRAMP_MODE=deep, and record with \
                    --call-graph dwarf,2048";
        Problem::new(Kind::Setting, text).so("Going on without them.").note();
        settings.flavor.lines = false;
    }
    let tag = registry::lock()?.select(py, settings, insist)?;
    hook::switch_on(py, tag, was_reachable)
}

pub fn deactivate(py: Python) {
    if py.in_main_interpreter() {
        hook::switch_off(py);
    }
}

pub fn why_off(py: Python) -> Option<String> {
    hook::notice_fork(py);
    if py.in_main_interpreter() {
        hook::why_off(py, Trial::RunEmptyFrame)
    } else {
        Some(IN_SUB_INTERPRETER.into())
    }
}

/// The settings in force, if names are enabled. Unlike [`status`], this runs no Python code.
pub fn settings_in_force(py: Python) -> Result<Option<Settings>, Problem> {
    hook::notice_fork(py);
    let is_enabled = hook::why_off(py, Trial::Skip).is_none();
    Ok(registry::lock()?.summary().settings.filter(|_| is_enabled))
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
