//! Running `probe.py` in the user's interpreter, alone or under perf, and leaving nothing behind.

use std::ffi::OsString;
use std::fs;
use std::path::Path;
use std::process::{Command, Output, Stdio};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use tempfile::TempDir;

use crate::kernel::Access;
use crate::leftovers::FilesOfRun;
use crate::library::{self, JIT_SWITCH, MAP_SWITCH};
use crate::perf::Perf;
use crate::scratch;
use crate::text::{last_words, quoted};

const BUSY_THREAD: &str = "perftramp-trial";
const CHAIN: [&str; 3] = ["leaf", "middle", "outer"];

#[derive(Deserialize)]
pub struct Facts {
    pub implementation: String,
    pub version: [u32; 3],
    /// Whether the switch worked.
    pub active: bool,
    /// `perftramp.status()`, if the package could be imported.
    pub status: Option<Status>,
    /// Why not, unless it is simply absent.
    pub import_error: Option<String>,
}

#[derive(Deserialize)]
pub struct Status {
    pub reason: Option<String>,
    pub mode: Option<String>,
    pub images: Vec<String>,
    pub problems: Vec<String>,
}

impl Facts {
    /// Whether names can come only from `perftramp run`.
    pub fn needs_preload(&self) -> bool {
        let is_ours = ([3, 6, 0]..[3, 12, 0]).contains(&self.version);
        let is_absent = self.status.is_none() && self.import_error.is_none();
        self.implementation == "CPython" && is_ours && is_absent
    }
}

/// One way to record.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    FramePointers,
    Dwarf,
    JitDump,
}

impl Method {
    pub fn switch(self) -> &'static str {
        if self == Self::JitDump { JIT_SWITCH } else { MAP_SWITCH }
    }

    pub fn flags(self, perf: &Perf, access: Access) -> Vec<&'static str> {
        let own: &[_] = match self {
            Self::FramePointers => &["-g"],
            Self::Dwarf => &["--call-graph", "dwarf"],
            Self::JitDump => &["-k", "1", "--call-graph", "dwarf"],
        };
        own.iter().copied().chain(perf.flag_for(access)).collect()
    }
}

/// Counts of the samples in the busy function.
#[derive(Clone, Copy, Default)]
pub struct Trial {
    pub samples: usize,
    /// Those with the function's name.
    pub named: usize,
    /// Those with its callers as well.
    pub whole: usize,
}

impl Trial {
    pub fn gives_stacks(self) -> bool {
        self.whole * 10 >= self.samples * 8
    }

    pub fn gives_names(self) -> bool {
        self.named * 10 >= self.samples * 8
    }
}

pub struct Probe<'a> {
    python: &'a Path,
    folder: TempDir,
    preloading: Vec<(&'static str, OsString)>,
}

/// A run of the probe. Its files go when this does.
struct Run {
    output: Output,
    files: FilesOfRun,
}

impl Run {
    fn new(command: &mut Command) -> std::io::Result<Self> {
        let files = FilesOfRun::new();
        let mut run = Self { output: command.output()?, files };
        let pid = run.line("pid ").and_then(|pid| pid.parse().ok());
        let mapped = run.line("mapped ").unwrap_or_default().to_owned();
        run.files.add_processes(pid);
        run.files.add_mapped_files(mapped.split(' ').map(str::to_owned));
        Ok(run)
    }

    fn line(&self, label: &str) -> Option<&str> {
        let lines = self.output.stdout.split(|&byte| byte == b'\n');
        lines.filter_map(|line| str::from_utf8(line).ok()).find_map(|it| it.strip_prefix(label))
    }
}

impl<'a> Probe<'a> {
    pub fn new(python: &'a Path) -> Result<Self> {
        let folder = scratch::folder("doctor")?;
        fs::write(folder.path().join("probe.py"), include_str!("probe.py"))
            .map_err(scratch::cannot_create)?;
        Ok(Self { python, folder, preloading: Vec::new() })
    }

    /// Loads the library into every later run, as `perftramp run` does. Returns what it complains of.
    pub fn preload(&mut self) -> Result<Vec<String>> {
        self.preloading = library::preloading()?;
        let run = self.run(Command::new(self.python), Method::Dwarf, false)?;
        let said = String::from_utf8_lossy(&run.output.stderr);
        Ok(said.lines().filter_map(|it| it.strip_prefix("perftramp: ")).map(String::from).collect())
    }

    fn run(&self, mut command: Command, method: Method, busy: bool) -> std::io::Result<Run> {
        command
            .arg("-B")
            .arg(self.folder.path().join("probe.py"))
            .args(busy.then_some(BUSY_THREAD));
        command.env_remove(JIT_SWITCH).env(method.switch(), "1");
        // A trial is of what perf's flags give in mixed mode, so the mode must not adapt to them.
        let mode = std::env::var("PERFTRAMP_MODE").unwrap_or_default();
        if ["", "auto"].contains(&&*mode.trim().to_lowercase()) {
            command.env("PERFTRAMP_MODE", "mixed");
        }
        command.envs(self.preloading.iter().cloned());
        Run::new(command.stdin(Stdio::null()))
    }

    pub fn facts(&self) -> Result<Facts> {
        let (python, remedy) = (quoted(self.python), "name an interpreter with --python");
        let run = match self.run(Command::new(self.python), Method::Dwarf, false) {
            Ok(run) => run,
            Err(error) => bail!("cannot run {python}: {error}; {remedy}"),
        };
        run.line("facts ").and_then(|line| serde_json::from_str(line).ok()).with_context(|| {
            let words = last_words(&run.output.stderr);
            format!(
                "{python} does not answer as Python does ({}): {words}; {remedy}",
                run.output.status
            )
        })
    }

    pub fn trial(&self, perf: &Perf, method: Method, flags: &[&str]) -> Result<Trial> {
        let without_wait = perf.if_known("--no-bpf-event");
        let perf = |arguments: &[&str]| {
            let mut command = perf.command();
            command.arg("--buildid-dir").arg(self.folder.path().join("cache")).args(arguments);
            command
        };
        let check = |tool, output: &Output| {
            ensure!(output.status.success(), "perf {tool} failed: {}", last_words(&output.stderr));
            Ok(())
        };
        let mut data = self.folder.path().join("trial.data");
        let mut record = perf(&["record", "-e", "cpu-clock", "-F", "499", "--no-buildid"]);
        record.args(without_wait).args(flags).arg("-o").arg(&data).arg("--").arg(self.python);
        let run = self.run(record, method, true)?;
        check("record", &run.output)?;
        if method == Method::JitDump {
            let injected = data.with_extension("jit");
            let mut inject = perf(&["inject", "--jit", "-i"]);
            check("inject", &inject.arg(&data).arg("-o").arg(&injected).output()?)?;
            data = injected;
        }
        let mut script = perf(&["script", "--no-inline", "-F", "comm,ip,sym", "-i"]);
        let output = script.arg(&data).output()?;
        check("script", &output)?;
        let trial = count(&String::from_utf8_lossy(&output.stdout));
        ensure!(trial.samples > 0, "perf recorded no samples");
        Ok(trial)
    }
}

fn count(script: &str) -> Trial {
    let mut trial = Trial::default();
    for sample in script.split("\n\n").filter(|it| it.trim_start().starts_with(BUSY_THREAD)) {
        let names = sample.lines().filter_map(|line| line.split_once(" py::")?.1.split(':').next());
        let names: Vec<_> = names.collect();
        trial.samples += 1;
        trial.named += usize::from(names.starts_with(&CHAIN[..1]));
        trial.whole += usize::from(names.starts_with(&CHAIN));
    }
    trial
}
