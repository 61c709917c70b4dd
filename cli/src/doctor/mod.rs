//! `perftramp doctor`: checks each thing that a profile depends on, then makes short recordings to
//! find the command that works here.

mod findings;
mod interpreter;
mod machine;
mod probe;

use std::io::{self, Write};
use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

use self::findings::Findings;
use self::probe::{Facts, Method, Probe};
use crate::kernel::{self, Access};
use crate::perf::Perf;
use crate::text::quoted;
use crate::{leftovers, signals};

/// Prints the result of each check for the interpreter `python`, and then the commands that work.
pub fn check_all(python: &Path) -> Result<ExitCode> {
    let findings = &mut Findings::default();

    let mut probe = findings.require("files", Probe::new(python));
    let facts = probe.as_ref().and_then(|probe| findings.require("interpreter", probe.facts()));
    if let (Some(probe), Some(facts)) = (&mut probe, &facts) {
        interpreter::check(findings, python, probe, facts);
    }
    let perf = machine::check_perf(findings);
    let access = findings.require("permissions", kernel::access());
    if let Some(access) = access {
        machine::describe_access(findings, access);
    }
    let own_support = facts.as_ref().is_some_and(|facts| facts.version >= [3, 12, 0]);
    let folder = if own_support { leftovers::MAP_FOLDER.into() } else { leftovers::folder() };
    machine::check_folders(findings, &folder);

    let method = match (probe, facts, perf, access) {
        (Some(probe), Some(facts), Some(perf), Some(access)) if !findings.failed => {
            let method = choose(findings, &probe, &facts, &perf, access).unwrap_or_else(|error| {
                findings.fail("stacks", format!("{error}; check that `perf record true` works"));
                None
            });
            method.map(|method| (method, method.flags(&perf, access), facts))
        }
        _ => None,
    };
    signals::check()?;
    let Some((method, flags, facts)) = method else {
        writeln!(io::stdout(), "\nProfiling cannot work until each FAIL is put right.")?;
        return Ok(ExitCode::FAILURE);
    };
    print_commands(python, &facts, method, &flags)?;
    Ok(ExitCode::SUCCESS)
}

/// Tries the ways to record, cheapest first.
fn choose(
    findings: &mut Findings,
    probe: &Probe,
    facts: &Facts,
    perf: &Perf,
    access: Access,
) -> Result<Option<Method>> {
    let mut with_names = None;
    for method in [Method::FramePointers, Method::Dwarf, Method::JitDump] {
        if (method != Method::FramePointers && perf.unwinder.is_none())
            || (method == Method::JitDump && facts.version < [3, 13, 0])
        {
            continue;
        }
        let flags = method.flags(perf, access);
        let trial = probe.trial(perf, method, &flags)?;
        let (flags, whole, samples) = (flags.join(" "), trial.whole, trial.samples);
        let result =
            format!("with {flags}, {whole} of {samples} trial samples had every Python caller");
        if method == Method::FramePointers {
            let verdict = if trial.gives_stacks() { "yes" } else { "no" };
            findings.ok("frame pointers", format!("{verdict}: {result}"));
        } else if trial.gives_stacks() {
            findings.ok("stacks", result);
        }
        if trial.gives_stacks() {
            return Ok(Some(method));
        }
        with_names = with_names.or(trial.gives_names().then_some(method));
    }
    let remedy = if perf.unwinder.is_none() {
        "install a perf built with libunwind or libdw"
    } else if facts.version >= [3, 13, 0] {
        "use perf 6.8 or later, or an interpreter built with -fno-omit-frame-pointer"
    } else if facts.version >= [3, 12, 0] {
        "use 3.13 or later, or an interpreter built with -fno-omit-frame-pointer"
    } else if facts.status.as_ref().is_some_and(|status| status.images.is_empty()) {
        "callers need an image, so unset PERFTRAMP_IMAGE and see to the notes above"
    } else {
        "try another perf, or an interpreter built with -fno-omit-frame-pointer"
    };
    match with_names {
        Some(_) => {
            findings.note("stacks", format!("only the innermost Python function shows; {remedy}"))
        }
        None => findings.fail("stacks", format!("a trial recording had no Python names; {remedy}")),
    }
    Ok(with_names)
}

fn print_commands(python: &Path, facts: &Facts, method: Method, flags: &[&str]) -> io::Result<()> {
    let (flags, python) = (flags.join(" "), quoted(python));
    let switch = match facts.needs_preload() {
        true => "perftramp run --".to_owned(),
        false => format!("{}=1", method.switch()),
    };
    let mut out = io::stdout();
    writeln!(out, "\nFor a flame graph of app.py:\n\n    perftramp record -- {python} app.py")?;
    writeln!(out, "\nWith perf alone:\n")?;
    writeln!(out, "    {switch} perf record {flags} -- {python} app.py")?;
    if method == Method::JitDump {
        writeln!(out, "    perf inject --jit -i perf.data -o perf.jit.data")?;
        writeln!(out, "    perf report -i perf.jit.data")?;
    } else {
        writeln!(out, "    perf report")?;
    }
    if facts.version < [3, 12, 0] {
        writeln!(out, "\nWith PERFTRAMP_MODE=flat, hot functions are named with no call graph.")?;
    }
    Ok(())
}
