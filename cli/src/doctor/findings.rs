//! The doctor's list of findings, printed as they are made.

use std::fmt::Display;
use std::io::{self, Write};

use crate::text::printable;

#[derive(Default)]
pub struct Findings {
    pub failed: bool,
}

impl Findings {
    pub fn ok(&mut self, topic: &str, text: impl Display) {
        print("ok", topic, text);
    }

    /// Profiling works, with a limit.
    pub fn note(&mut self, topic: &str, text: impl Display) {
        print("note", topic, text);
    }

    /// Profiling cannot work. `text` names the cause and the remedy.
    pub fn fail(&mut self, topic: &str, text: impl Display) {
        self.failed = true;
        print("FAIL", topic, text);
    }

    pub fn require<T>(&mut self, topic: &str, result: anyhow::Result<T>) -> Option<T> {
        result.map_err(|error| self.fail(topic, format_args!("{error:#}"))).ok()
    }
}

fn print(verdict: &str, topic: &str, text: impl Display) {
    _ = writeln!(io::stdout(), "{verdict:<5} {topic:<15} {}", printable(text.to_string()));
}
