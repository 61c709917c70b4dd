//! What the user asked for: arguments of `activate()`, and our own environment variables, which are
//! read anew at each activation. Case and surrounding spaces do not matter, and empty means unset.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use crate::problem::{Kind, Problem};

const DEFAULT_MAX_NAMES: u32 = 100_000;
const DEFAULT_MAX_NODES: u32 = 500_000;
const DEFAULT_FLAT_MB: u32 = 64;
/// Copies must lie within 2 GB of the interpreter.
const MOST_FLAT_MB: u32 = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    Map,
    JitDump,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Mixed,
    Deep,
    Flat,
}

/// Why a mode is in force.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModeReason {
    Argument,
    Variable,
    /// Mixed mode stands in for another one.
    Fallback,
    // The rest are automatic choices.
    NoPerf,
    UnknownOptions,
    NoCallGraph,
    NoFramePointers,
    FramePointers,
    BranchRecords,
    LargeStackCopy,
    SmallStackCopy,
    Lines,
    JitDump,
    JitDumpWithoutCallers,
    NoImage,
}

/// As `status()` words them.
const MODE_REASONS: [(&str, ModeReason); 15] = [
    ("it was given as an argument", ModeReason::Argument),
    ("PERFTRAMP_MODE names it", ModeReason::Variable),
    ("the mode that was chosen first could not be used; see the problems", ModeReason::Fallback),
    ("no perf record was found among the ancestors of this process", ModeReason::NoPerf),
    ("the options of perf record were not understood", ModeReason::UnknownOptions),
    ("perf records no call graph", ModeReason::NoCallGraph),
    (
        "perf records with -g, but the interpreter has no frame pointers",
        ModeReason::NoFramePointers,
    ),
    ("perf records with -g, and the interpreter has frame pointers", ModeReason::FramePointers),
    ("perf takes callers from the processor's branch records", ModeReason::BranchRecords),
    ("perf copies 8 KB or more of the stack", ModeReason::LargeStackCopy),
    ("perf copies less than 8 KB of the stack", ModeReason::SmallStackCopy),
    ("perf copies the stack, and line numbers need deep mode", ModeReason::Lines),
    ("deep mode cannot work with a jitdump", ModeReason::JitDump),
    (
        "perf finds no callers, but flat mode cannot use a jitdump",
        ModeReason::JitDumpWithoutCallers,
    ),
    ("deep mode needs an image, and PERFTRAMP_IMAGE is off", ModeReason::NoImage),
];
const BACKENDS: [(&str, Backend); 2] = [("perf", Backend::Map), ("perf_jit", Backend::JitDump)];
/// `None` leaves the choice to us.
const MODES: [(&str, Option<Mode>); 4] = [
    ("mixed", Some(Mode::Mixed)),
    ("deep", Some(Mode::Deep)),
    ("flat", Some(Mode::Flat)),
    ("auto", None),
];
const SWITCH: [(&str, bool); 8] = [
    ("1", true),
    ("yes", true),
    ("true", true),
    ("on", true),
    ("0", false),
    ("no", false),
    ("false", false),
    ("off", false),
];

fn word_for<T: PartialEq>(value: T, choices: &[(&'static str, T)]) -> &'static str {
    choices.iter().find(|(_, choice)| *choice == value).map_or("", |(word, _)| word)
}

impl Backend {
    /// CPython takes only the exact words, and this is its message.
    pub fn parse(word: &str) -> Result<Self, Problem> {
        let found = BACKENDS.iter().find(|(name, _)| *name == word).map(|&(_, backend)| backend);
        found.ok_or_else(|| Problem::new(Kind::Setting, format_args!("invalid backend: {word}")))
    }

    /// The one that CPython's two variables ask for. Each is on if it is a C int other than zero.
    pub fn asked_for(variable: impl Fn(&str) -> Option<OsString>) -> Option<Self> {
        let number = |name| variable(name)?.to_str()?.trim_ascii_start().parse::<i32>().ok();
        [("PYTHON_PERF_JIT_SUPPORT", Self::JitDump), ("PYTHONPERFSUPPORT", Self::Map)]
            .into_iter()
            .find_map(|(name, backend)| (number(name)? != 0).then_some(backend))
    }

    pub fn word(self) -> &'static str {
        word_for(self, &BACKENDS)
    }
}

impl Mode {
    pub fn word(self) -> &'static str {
        word_for(Some(self), &MODES)
    }
}

impl ModeReason {
    pub fn text(self) -> &'static str {
        word_for(self, &MODE_REASONS)
    }

    pub fn from_text(text: &str) -> Option<Self> {
        MODE_REASONS.iter().find(|(known, _)| *known == text).map(|&(_, reason)| reason)
    }
}

/// The settings that a trampoline is made for. Under others, a function gets another trampoline.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Flavor {
    pub backend: Backend,
    pub mode: Mode,
    pub lines: bool,
    pub image: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub flavor: Flavor,
    pub mode_reason: ModeReason,
    /// Absolute, so that a later `chdir` changes nothing.
    pub directory: PathBuf,
    pub max_names: u32,
    pub max_nodes: u32,
    pub flat_mb: u32,
}

/// The arguments of `activate()`. What they leave open comes from the environment.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub backend: Backend,
    pub mode: Option<&'a str>,
    /// Why `mode` is asked for. The end of a `with` block restores an earlier mode with its reason.
    pub mode_reason: ModeReason,
    pub lines: Option<bool>,
    /// Each is `NAME=VALUE`, and comes before the environment.
    pub variables: &'a [&'a [u8]],
}

impl Request<'_> {
    pub fn of(backend: Backend) -> Self {
        Self { backend, mode: None, mode_reason: ModeReason::Argument, lines: None, variables: &[] }
    }

    pub fn given(&self, name: &str) -> Option<OsString> {
        let mut values = self.variables.iter().filter_map(|it| it.strip_prefix(name.as_bytes()));
        values.find_map(|it| it.strip_prefix(b"=")).map(|it| OsString::from_vec(it.into()))
    }
}

pub fn from_environment(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|_| environment_is_trusted())
}

/// False in a setuid or setgid program, or one with file capabilities: whoever set its environment
/// has fewer rights than it has.
pub fn environment_is_trusted() -> bool {
    // SAFETY: getauxval has no preconditions.
    unsafe { libc::getauxval(libc::AT_SECURE) == 0 }
}

impl Settings {
    /// The same in mixed mode, which has no lines.
    pub fn mixed(&self) -> Self {
        let flavor = Flavor { mode: Mode::Mixed, lines: false, ..self.flavor };
        Self { flavor, mode_reason: ModeReason::Fallback, ..self.clone() }
    }

    /// `choose_mode` is given the other settings if the mode is `auto`, as it is by default.
    pub fn read(
        request: Request,
        choose_mode: impl FnOnce(Flavor) -> (Mode, ModeReason),
    ) -> Result<Self, Problem> {
        let variable = |name: &str| request.given(name).or_else(|| from_environment(name));
        let word = |name: &'static str| {
            let word = variable(name)?.to_string_lossy().trim().to_owned();
            (!word.is_empty()).then_some((name, word))
        };
        let switch = |name| word(name).map(|given| choose(given, &SWITCH)).transpose();

        let mode = request
            .mode
            .map(|mode| ("mode", mode.trim().to_owned()))
            .or_else(|| word("PERFTRAMP_MODE"));
        let mode = mode.map_or(Ok(None), |given| choose(given, &MODES))?;
        let lines = match request.lines {
            Some(lines) => lines,
            None => switch("PERFTRAMP_LINES")?.unwrap_or(false),
        };
        let image = switch("PERFTRAMP_IMAGE")?.unwrap_or(true);
        let limit =
            |name, default, most| word(name).map_or(Ok(default), |given| count(given, most));
        let max_names = limit("PERFTRAMP_MAX_NAMES", DEFAULT_MAX_NAMES, u32::MAX)?;
        let max_nodes = limit("PERFTRAMP_MAX_NODES", DEFAULT_MAX_NODES, u32::MAX)?;
        let flat_mb = limit("PERFTRAMP_FLAT_MB", DEFAULT_FLAT_MB, MOST_FLAT_MB)?;
        let directory =
            variable("PERFTRAMP_DIR").filter(|path| !path.is_empty()).unwrap_or("/tmp".into());
        let directory = std::path::absolute(&directory).unwrap_or(directory.into());
        let flavor = |mode| Flavor { backend: request.backend, mode, lines, image };
        let (mode, mode_reason) = match mode {
            Some(mode) if request.mode.is_some() => (mode, request.mode_reason),
            Some(mode) => (mode, ModeReason::Variable),
            None => choose_mode(flavor(Mode::Mixed)),
        };
        Ok(Self { flavor: flavor(mode), mode_reason, directory, max_names, max_nodes, flat_mb })
    }
}

fn choose<T: Copy>((name, word): (&str, String), choices: &[(&str, T)]) -> Result<T, Problem> {
    let found = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(&word));
    found.map(|&(_, value)| value).ok_or_else(|| {
        let choices = choices.iter().map(|&(choice, _)| choice).collect::<Vec<_>>().join(", ");
        Problem::new(Kind::Setting, format_args!("{name} is {word:?}; use one of: {choices}"))
    })
}

fn count((name, word): (&str, String), most: u32) -> Result<u32, Problem> {
    word.replace('_', "").parse().ok().filter(|count| (1..=most).contains(count)).ok_or_else(|| {
        Problem::new(
            Kind::Setting,
            format_args!("{name} is {word:?}; use a whole number from 1 to {most}"),
        )
    })
}
