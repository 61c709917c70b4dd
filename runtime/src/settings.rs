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

const BACKENDS: [(&str, Backend); 2] = [("perf", Backend::Map), ("perf_jit", Backend::JitDump)];
const MODES: [(&str, Mode); 3] =
    [("mixed", Mode::Mixed), ("deep", Mode::Deep), ("flat", Mode::Flat)];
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
        word_for(self, &MODES)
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
    pub lines: Option<bool>,
    /// Each is `NAME=VALUE`, and comes before the environment.
    pub variables: &'a [&'a [u8]],
}

impl Request<'_> {
    pub fn of(backend: Backend) -> Self {
        Self { backend, mode: None, lines: None, variables: &[] }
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
        Self { flavor: Flavor { mode: Mode::Mixed, lines: false, ..self.flavor }, ..self.clone() }
    }

    pub fn read(request: Request) -> Result<Self, Problem> {
        Self::parse(request, |name| request.given(name).or_else(|| from_environment(name)))
    }

    fn parse(
        request: Request,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, Problem> {
        let word = |name: &'static str| {
            let word = variable(name)?.to_string_lossy().trim().to_owned();
            (!word.is_empty()).then_some((name, word))
        };
        let switch = |name| word(name).map(|given| choose(given, &SWITCH)).transpose();

        let mode = request
            .mode
            .map(|mode| ("mode", mode.trim().to_owned()))
            .or_else(|| word("PERFTRAMP_MODE"));
        let mode = mode.map_or(Ok(Mode::Mixed), |given| choose(given, &MODES))?;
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
        Ok(Self {
            flavor: Flavor { backend: request.backend, mode, lines, image },
            directory,
            max_names,
            max_nodes,
            flat_mb,
        })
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
