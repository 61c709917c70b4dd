//! Stock perf: finding it, and learning what this build can do.

use std::io;
use std::process::{Command, Stdio};

use anyhow::{Result, bail};

use crate::text::last_words;

const INSTALL: &str = "install linux-perf (Debian), linux-tools-$(uname -r) (Ubuntu) or perf \
                       (Fedora, Arch), and put it on PATH";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unwinder {
    Libunwind,
    Libdw,
}

pub struct Perf {
    pub version: String,
    /// What `--call-graph dwarf` uses. perf prefers libunwind where it has both.
    pub unwinder: Option<Unwinder>,
}

impl Perf {
    pub fn find() -> Result<Self> {
        let mut ask = Command::new("perf");
        let output = match ask.args(["version", "--build-options"]).stdin(Stdio::null()).output() {
            Ok(output) if output.status.success() => output,
            // Debian's and Ubuntu's wrappers fail if the build for the running kernel is missing.
            Ok(output) => bail!("perf does not run: {}; {INSTALL}", last_words(&output.stderr)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                bail!("perf was not found; {INSTALL}")
            }
            Err(error) => bail!("perf does not run: {error}; {INSTALL}"),
        };
        let text = String::from_utf8_lossy(&output.stdout);
        let has = |feature| {
            let mut features = text.lines().filter_map(|line| line.trim().split_once(": "));
            features.any(|(name, state)| name == feature && state.starts_with("[ on"))
        };
        let unwinders =
            [("libunwind", Unwinder::Libunwind), ("libdw-dwarf-unwind", Unwinder::Libdw)];
        Ok(Self {
            version: text.split_whitespace().nth(2).unwrap_or("of unknown version").to_owned(),
            unwinder: unwinders.into_iter().find(|(name, _)| has(*name)).map(|(_, it)| it),
        })
    }

    pub fn command(&self) -> Command {
        Command::new("perf")
    }
}
