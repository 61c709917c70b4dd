"""With only PYTHONPERFSUPPORT set, the mode suits the `perf record` that started the program."""

import os
import re
import shutil
from collections import Counter

import pytest
from support.command import perftramp
from support.install import python_with_wheel
from support.lab import JITDUMP, MAP, Setup
from support.machine import PROGRAMS, need
from support.matrix import BUILTIN_SUPPORT, INTERPRETERS, PERF_BUILDS
from support.perf import CPU_CLOCK, Perf, assert_nearly_all
from support.preload import base_python

PROGRAM = PROGRAMS / "automatic.py"
PYTHON_BUILDS = [*INTERPRETERS, "frame-pointers", "debug"]
HIGH_RATE = ("-e", "cpu-clock", "-F", "9999")
#: The threads of `flat.py ratio`, each named after the function that is running.
WORKERS = {"one", "three", "six"}


def with_flags(flags, backend="perf", **settings):
    return Setup("auto", backend, settings, record=tuple(flags.split()))


def share_with_the_right_name(perf):
    """Return the share of the workers' evaluator samples whose function has the thread's name."""
    text = perf.read("script", "--no-inline", "-F", "comm,ip,sym")
    names = Counter()
    for sample in text.split("\n\n" if "\n\t" in text else "\n"):
        symbols = re.findall(r"\s[0-9a-f]{4,} (\S+)", sample)
        thread = sample.split()[0] if symbols else None
        if thread in WORKERS and symbols[0].startswith(("py::", "_PyEval_EvalFrameDefault")):
            innermost = next((it for it in symbols if it.startswith("py::")), "")
            names[innermost.startswith(f"py::{thread}:")] += 1
    assert names.total() > 500
    return names[True] / names.total()


def builds_and_flags():
    """The default suite runs each interpreter without options, except for those listed here."""
    default_flags = dict.fromkeys(["3.7", "3.9", "3.11", "conda", "debug"], ["-g"])
    default_flags["frame-pointers"] = ["", "-g"]
    for build in PYTHON_BUILDS:
        for flags in ["", "-g"]:
            is_default = flags in default_flags.get(build, [""])
            yield pytest.param(build, flags, marks=[] if is_default else [pytest.mark.long])


@pytest.mark.parametrize("version, flags", list(builds_and_flags()))
def test_the_variable_alone_gives_samples_their_function_names(
    perf, python, version, flags, record_property
):
    done = perf.record(
        with_flags(flags), python, PROGRAMS / "flat.py", "ratio", 0.3, event=HIGH_RATE
    )
    share = share_with_the_right_name(perf)
    record_property("share", share)
    assert share >= 0.9
    has_frame_pointers = version == "frame-pointers" or version.startswith("3.15")
    lacks_callers = flags == "-g" and not has_frame_pointers
    assert ["no frame pointers" in it for it in done.warnings] == [True] * lacks_callers


@pytest.mark.parametrize("between", ["shell", "launcher", "sudo"])
def test_perf_is_found_with_other_programs_in_between(lab, perf, between):
    python = python_with_wheel("3.9")
    launch = "import subprocess, sys; subprocess.check_call(sys.argv[1:])"
    variables = [f"PERFTRAMP_DIR={lab.files}", "PYTHONPERFSUPPORT=1"]
    start = {
        "shell": ["sh", "-c", '"$@"; true', "sh"],
        "launcher": [base_python("3.11"), "-c", launch, "timeout", "100"],
        "sudo": ["sudo", *variables],
    }[between]
    if between == "sudo":
        need(shutil.which("sudo") and os.geteuid() == 0, "root, to record through sudo")
    perf.record(with_flags(""), *start, python, PROGRAMS / "flat.py", "ratio", 0.2, event=HIGH_RATE)
    assert share_with_the_right_name(perf) >= 0.9


@pytest.mark.parametrize(
    "version, setup, mode, reason",
    [
        ("3.6", with_flags(""), "flat", "no call graph"),
        ("3.7", with_flags("-qg"), "flat", "no frame pointers"),
        ("frame-pointers", with_flags("-g"), "mixed", "has frame pointers"),
        ("3.8", with_flags("--call-graph=dwarf"), "deep", "8 KB or more"),
        ("3.9", with_flags("--call dwarf,8184"), "deep", "less than 8 KB"),
        ("3.10", with_flags("-e cpu-clock/call-graph=dwarf/"), "deep", "not understood"),
        ("3.11", with_flags("", PERFTRAMP_MODE=" Auto"), "flat", "no call graph"),
        ("3.9", with_flags("-g", PERFTRAMP_MODE="mixed"), "mixed", "PERFTRAMP_MODE"),
        ("3.9", with_flags("", PERFTRAMP_IMAGE="0"), "flat", "no call graph"),
        ("3.9", with_flags("--call-graph dwarf,512", PERFTRAMP_IMAGE="0"), "mixed", "IMAGE"),
        ("3.9", with_flags("--call-graph dwarf", PERFTRAMP_LINES="1"), "deep", "line numbers"),
        ("3.9", with_flags("-k 1 --call-graph dwarf,512", "perf_jit"), "mixed", "jitdump"),
    ],
)
def test_status_gives_the_mode_and_the_reason(perf, python, setup, mode, reason):
    done = perf.record(setup, python, PROGRAM, "mode")
    assert done.result[0] == mode and reason in done.result[1]
    assert len(done.warnings) == (reason == "no frame pointers")


@pytest.mark.parametrize("build", PERF_BUILDS)
def test_the_commands_own_options_are_not_read(lab, build):
    perf, python = Perf(lab, build), python_with_wheel("3.9")
    record = [perf.program, "--no-pager", "record", "--no-bpf-event", "-No", "-g"]
    done = lab.run(*record, python, PROGRAM, "busy", "--call-graph", "dwarf", env=MAP.env)
    assert done.result[0] == "flat" and done.warnings == []


@pytest.mark.parametrize("loader", [[], ["/lib64/ld-linux-x86-64.so.2", "--inhibit-cache"]])
def test_perf_is_recognised_with_a_version_in_its_name_and_under_the_loader(lab, loader):
    renamed = lab.folder / "perf_5.10"
    renamed.symlink_to(Perf(lab, "conda").program)
    # Under the loader, perf cannot find its libraries if it is started by a link.
    start = [*loader, renamed.resolve()] if loader else [renamed]
    record = [*start, "record", "--no-bpf-event", "-N", "-o", "perf.data"]
    done = lab.run(*record, python_with_wheel("3.9"), PROGRAM, "mode", env=MAP.env)
    assert done.result[0] == "flat"


@pytest.mark.parametrize("flags, mode", [("", "flat"), ("-g", "deep")])
def test_perfs_configuration_decides_what_the_g_option_means(lab, perf, flags, mode):
    (lab.folder / ".perfconfig").write_text("[call-graph]\nrecord-mode = dwarf\ndump-size = 2048\n")
    done = perf.record(with_flags(flags), python_with_wheel("3.9"), PROGRAM, "mode")
    assert done.result[0] == mode
    assert ("sample_stack_user: 2048" in perf.read("evlist", "-v")) == (mode == "deep")


@pytest.mark.parametrize("version", ["3.6", "3.12"])
@pytest.mark.parametrize("builtin", [None, "1"])
def test_without_perf_the_mode_suits_a_later_call_graph(lab, python, version, builtin):
    env = {"PERFTRAMP_MODE": "flat", "PERFTRAMP_BUILTIN": builtin}
    done = lab.run(python, PROGRAM, "with_argument", "auto", env=env)
    is_builtin = builtin and version in BUILTIN_SUPPORT
    mode, reason = ("mixed", "own support") if is_builtin else ("deep", "no perf record")
    assert done.result[0] == mode and reason in done.result[1] and done.err == ""
    assert lab.run(python, PROGRAM, "mode").result == [None, None]


@pytest.mark.parametrize("version", ["3.8"])
def test_a_with_block_restores_the_mode_and_the_reason(perf, python):
    before, inside, after = perf.record(
        with_flags(""), python, PROGRAM, "around_a_block", "deep"
    ).result
    assert (before[0], inside[0], after) == ("flat", "deep", before) and "argument" in inside[1]


@pytest.mark.parametrize("version", ["3.9"])
def test_the_reason_says_when_a_mode_could_not_be_used(perf, python, lab):
    setup = with_flags("--call-graph dwarf,512", PERFTRAMP_DIR=lab.folder / "missing")
    mode, reason = perf.record(setup, python, PROGRAM, "mode").result
    assert mode == "mixed" and "could not be used" in reason


@pytest.mark.parametrize("version", ["3.9"])
def test_without_files_the_default_is_mixed_mode_with_its_own_warning_only(python, lab):
    env = {**MAP.env, "PERFTRAMP_DIR": lab.folder / "missing"}
    done = lab.run(python, PROGRAM, "mode", env=env)
    (warning,) = done.warnings
    assert done.result == ["mixed", "the files of deep mode could not be written"]
    assert "Using only the perf map" in warning


@pytest.mark.parametrize("version", ["3.9"])
def test_a_daemon_keeps_its_mode(perf, python):
    assert perf.record(with_flags(""), python, PROGRAM, "as_daemon").result == ["flat"]


def advised_command(done):
    (advice,) = done.warnings
    return advice.partition(", run: ")[2]


@pytest.mark.parametrize(
    "start, flags, check, cost",
    [
        ("PYTHONPERFSUPPORT=1", "-g", "busy", "no frame pointers"),
        ("PYTHONPERFSUPPORT=1 PERFTRAMP_IMAGE=0", "-g", "busy", "no frame pointers"),
        ("sudo PYTHONPERFSUPPORT=1 HOME=$HOME", "-g", "busy", "no frame pointers"),
        ("$RUN run --", "-g", "busy", "no frame pointers"),
    ],
)
def test_the_advised_command_gives_callers(lab, perf, start, flags, check, cost):
    if "sudo" in start:
        need(shutil.which("sudo") and os.geteuid() == 0, "root, to use sudo")
    perf.data = lab.folder / "it's data"
    record = f"{start} {perf.program} record --no-bpf-event -N {' '.join(CPU_CLOCK)} {flags}"
    # With -E the .pth file ignores the variable, so only the preloaded library can obey it.
    python = [python_with_wheel("3.9"), *(["-E"] if "$RUN" in start else [])]
    command = ["sh", "-c", f'{record} -o "$0" "$@"', perf.data, *python, PROGRAM, check]
    done = lab.run(*command, env={"RUN": perftramp()})
    assert cost in done.warnings[0] and advised_command(done).count("sudo ") == ("sudo" in start)
    again = lab.run("sh", "-c", advised_command(done))
    assert again.result[0] == "deep" and again.warnings == []
    samples = perf.busy_samples()
    lab.pids.update(it.pid for it in samples)
    assert_nearly_all([it.chain[-2:] for it in samples], ["busy", "leaf"])


@pytest.mark.parametrize("version", ["3.9"])
@pytest.mark.parametrize("flags", [[], ["-gk1"]])
def test_a_jitdump_without_callers_gets_advice_that_works(lab, perf, python, flags):
    record = [perf.program, "record", "--no-bpf-event", "-N", *CPU_CLOCK, "-o", "1.data", *flags]
    done = lab.run(*record, python, PROGRAM, "busy", env=JITDUMP.env)
    perf.data = lab.folder / "injected.data"
    assert done.result[0] == "mixed" and "perf inject" in done.warnings[0]
    assert lab.run("sh", "-c", advised_command(done)).warnings == []
    lab.run(perf.program, "inject", "--jit", "-i", "1.data", "-o", perf.data)
    assert_nearly_all([it.chain[-2:] for it in perf.busy_samples()], ["busy", "leaf"])


@pytest.mark.parametrize("version", ["3.9"])
def test_a_command_that_does_not_fit_on_a_line_is_described(perf, python):
    done = perf.record(with_flags("-g"), python, "-c", "one = 1\ntwo = 2")
    (advice,) = done.warnings
    assert re.search("after perf record's options: --call-graph dwarf( |$)", advice)


@pytest.mark.parametrize("version", ["3.9"])
def test_advice_is_printed_once_and_never_into_a_captured_stream(lab, perf, python):
    # -E disables perftramp in the parent, so that it does not give the advice itself.
    for _ in range(2):
        done = perf.record(with_flags("-g"), python, "-E", PROGRAM, "children")
        assert len(done.warnings) == 1
    assert len(list(lab.files.glob("*.advised"))) == 2
    listed = lab.run(perftramp(), "clean", "--dry-run").out
    assert all(str(path) in listed for path in lab.files.glob("*.advised"))


@pytest.mark.parametrize("version", ["3.9"])
def test_a_failure_after_the_advice_is_still_printed(perf, python):
    advice, failure = perf.record(with_flags("-g"), python, PROGRAM, "later_failure").warnings
    assert "no frame pointers" in advice and "it was deleted" in failure


@pytest.mark.parametrize("variable", [None, "auto"])
def test_record_chooses_deep_mode_where_it_needs_the_hook(command, variable):
    program = [command.python, PROGRAM, "busy"]
    done, _ = command.record_and_keep(program, env={"PERFTRAMP_MODE": variable})
    assert done.result[0] == "deep"
