//! Enabling and disabling names, and reporting their state. Every entry point comes through here.

use protocol::settings::Mode;

use crate::automatic;
use crate::cpython::{self, Code, Python};
use crate::intercept::{self, HookProbe};
use crate::problem::{self, Kind, Problem};
use crate::registry::{self, OnFileError, Registry, Summary};
use crate::settings::{Request, Settings};
use crate::sys::{allocator, stderr};

const IN_SUB_INTERPRETER: &str =
    "perftramp names functions only in the main interpreter; activate it there";

pub struct Status {
    /// `None` while calls get names.
    pub reason_for_no_names: Option<String>,
    pub summary: Summary,
    pub problems: Vec<String>,
}

/// An explicit activation. On failure nothing has changed, and nothing is printed.
pub fn activate(py: Python, request: Request) -> Result<(), Problem> {
    let attempt = || enable(py, request, OnFileError::Fail, HookProbe::RunEmptyFrame);
    let result = problem::roll_back_on_error(attempt).inspect(|()| problem::allow_printing(true));
    problem::print_new();
    result.map(|()| advise())
}

/// Activation by `perftramp attach`, at a moment that the program has not chosen. It runs no Python
/// code, and from now on nothing is printed: the command reports problems instead.
pub fn activate_for_attach(py: Python, request: Request) -> Result<(), Problem> {
    problem::roll_back_on_error(|| {
        problem::clear();
        problem::allow_printing(false);
        enable(py, request, OnFileError::Fail, HookProbe::Skip)
    })
}

/// Activation by an environment variable or `-X perf`. A failure is one line on stderr.
pub fn activate_at_start_up(py: Python, request: Request) {
    if py.in_main_interpreter() {
        match enable(py, request, OnFileError::ContinueWithImage, HookProbe::RunEmptyFrame) {
            Err(problem) => intercept::disable_after_failure(py, problem),
            Ok(()) => {
                problem::print_new();
                advise();
            }
        }
    }
}

/// Suggests a better perf command, if the automatic mode loses callers or slows the program.
fn advise() {
    if let Ok(Some(settings)) = registry::lock().as_deref().map(Registry::settings) {
        automatic::advise_at_activation(settings);
    }
}

pub fn require_main_interpreter(py: Python) -> Result<(), Problem> {
    let is_main = py.in_main_interpreter();
    is_main.then_some(()).ok_or_else(|| Problem::new(Kind::Interpreter, IN_SUB_INTERPRETER))
}

fn enable(
    py: Python,
    request: Request,
    on_file_error: OnFileError,
    probe: HookProbe,
) -> Result<(), Problem> {
    require_main_interpreter(py)?;
    py.check_hook_offset()?;
    stderr::remember_identity();
    allocator::reset_ran_out();
    let mut settings = Settings::read(request, |options| automatic::choose_mode(py, options))?;
    // This can run Python code, which must not happen while the mode is changing.
    let was_reachable = intercept::is_reachable(py, probe);
    cpython::request_heap_scan();
    intercept::handle_fork(py);
    if settings.options.lines && settings.options.mode != Mode::Deep {
        let text = "line numbers need deep mode; set PERFTRAMP_MODE=deep, and record with \
                    --call-graph dwarf,2048";
        Problem::new(Kind::Setting, text)
            .with_consequence("Continuing without line numbers.")
            .record();
        settings.options.lines = false;
    }
    registry::lock()?.select(py, settings, on_file_error)?;
    intercept::enable(py, was_reachable)
}

pub fn deactivate(py: Python) {
    if py.in_main_interpreter() {
        intercept::disable(py);
    }
}

pub fn reason_for_no_names(py: Python) -> Option<String> {
    intercept::handle_fork(py);
    match py.in_main_interpreter() {
        true => intercept::reason_for_no_names(py, HookProbe::RunEmptyFrame),
        false => Some(IN_SUB_INTERPRETER.into()),
    }
}

/// The settings in force, if names are enabled. Unlike [`status`], this runs no Python code.
pub fn settings_in_force(py: Python) -> Result<Option<Settings>, Problem> {
    intercept::handle_fork(py);
    let is_enabled = intercept::reason_for_no_names(py, HookProbe::Skip).is_none();
    Ok(registry::lock()?.settings().filter(|_| is_enabled).cloned())
}

pub fn status(py: Python) -> Result<Status, Problem> {
    let reason_for_no_names = reason_for_no_names(py);
    let (summary, mut problems) = (registry::lock()?.summary(), problem::recorded());
    problems.extend(summary.deleted_file.as_ref().map(Problem::to_string));
    Ok(Status { reason_for_no_names, summary, problems })
}

/// Names `code` ahead of its first call, and says whether it has a name now.
pub fn precompile(py: Python, code: Code) -> bool {
    py.in_main_interpreter() && intercept::name_in_advance(py, code)
}
