//! The checks of the interpreter: what it is, and whether names can be switched on in it.

use std::path::Path;

use super::findings::Findings;
use super::probe::{Facts, Probe};
use crate::text::quoted;

pub fn check(findings: &mut Findings, python: &Path, probe: &mut Probe, facts: &Facts) {
    let (python, [major, minor, micro]) = (quoted(python), facts.version);
    let what = format!("{python} is {} {major}.{minor}.{micro}", facts.implementation);
    if facts.implementation != "CPython" || facts.version < [3, 6, 0] {
        return findings.fail("interpreter", format!("{what}; use CPython 3.6 or later"));
    }
    findings.ok("interpreter", what);
    if facts.version >= [3, 12, 0] {
        return check_own_support(findings, facts);
    }
    if facts.needs_preload() {
        check_preload(findings, &python, probe);
    } else {
        check_package(findings, &python, facts);
    }
    if ([3, 11, 0]..[3, 11, 4]).contains(&facts.version) {
        findings.note(
            "interpreter",
            "3.11.0-3.11.3 can call a __getitem__ unnamed if it was attached to its class after \
             the class body ran, and its time then counts as its caller's; 3.11.4 names them all",
        );
    }
}

fn check_own_support(findings: &mut Findings, facts: &Facts) {
    let offer = if facts.version >= [3, 13, 0] {
        "a perf map for builds with frame pointers, and a jitdump for those without"
    } else {
        "a perf map, which gives whole stacks only with frame pointers"
    };
    if facts.active {
        findings.ok("names", format!("the interpreter's own support is used: {offer}"));
    } else {
        findings.fail(
            "names",
            "3.12 and later use their own support, and this build has none; use a build for which \
             `python -m sysconfig` shows PY_HAVE_PERF_TRAMPOLINE = 1",
        );
    }
}

fn how_to_install(python: &str) -> String {
    format!("run `{python} -m pip install` on perftramp's wheel or source folder")
}

fn check_preload(findings: &mut Findings, python: &str, probe: &mut Probe) {
    let Some(complaints) = findings.require("names", probe.preload()) else { return };
    findings.note(
        "names",
        format!(
            "perftramp is not installed in this interpreter, so names need `perftramp record`, `run` \
             or `attach`; for the switches and the API, {}",
            how_to_install(python)
        ),
    );
    complaints.iter().for_each(|complaint| findings.note("names", complaint));
}

fn check_package(findings: &mut Findings, python: &str, facts: &Facts) {
    let install = how_to_install(python);
    let Some(status) = &facts.status else {
        let error = facts.import_error.as_deref().unwrap_or_default();
        return findings.fail("names", format!("perftramp cannot be imported: {error}; {install}"));
    };
    if !facts.active {
        return match status.reason.as_deref() {
            None | Some("not activated") => findings.fail(
                "names",
                format!(
                    "the switch had no effect, so perftramp.pth did not run at start-up; {install}, \
                     and start Python without -S, -E or -I"
                ),
            ),
            Some(reason) => findings.fail("names", reason),
        };
    }
    let mode = status.mode.as_deref().unwrap_or("mixed");
    let image = if status.images.is_empty() { "without" } else { "with" };
    findings.ok("names", format!("perftramp activates, in {mode} mode, {image} an image"));
    status.problems.iter().for_each(|problem| findings.note("names", problem));
}
