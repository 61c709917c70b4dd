"""The debug log says what the command has found, and why a stack or a name is missing."""

import re

import pytest
from support.command import THROUGH_PERF
from support.machine import PROGRAMS, run_tool

LINE = re.compile(r"^perftramp: (debug|trace): \d+\.\d{3} \w+: (.*)$", re.M)


def log_of(done, level="debug"):
    return "\n".join(text for found, text in LINE.findall(done.err) if found == level)


def build_library(lab, *flags):
    source, library = PROGRAMS / "native_kinds.c", lab.folder / "planted.so"
    run_tool(["gcc", "-O2", "-shared", "-fPIC", *flags, source, "-o", library])


def record_library(command, *flags):
    program = [command.python, PROGRAMS / "call_native.py", "./planted.so", "hidden"]
    return command.record(program, *flags)[0]


@pytest.mark.parametrize(
    "before, after, variable, is_logged",
    [
        ([], [], "", False),
        ([], [], "off", False),
        ([], [], "debug", True),
        (["-v"], [], "", True),
        ([], ["--verbose"], "off", True),
    ],
)
def test_the_log_is_off_unless_it_is_asked_for(lab, command, before, after, variable, is_logged):
    (lab.folder / "in.folded").write_text("a;b 3\n")
    done = command.run(*before, "report", *after, "in.folded", env={"PERFTRAMP_LOG": variable})
    assert ("in.folded: read 3 samples" in log_of(done)) == is_logged
    assert bool(done.err) == is_logged
    assert done.out == command.run("report", "in.folded").out


def test_an_unknown_level_gets_a_warning(lab, command):
    (lab.folder / "in.folded").write_text("a;b 3\n")
    done = command.run("report", "in.folded", env={"PERFTRAMP_LOG": "loud"})
    assert "warning: PERFTRAMP_LOG=loud is ignored; use debug, trace or off" in done.err


def test_the_option_after_the_program_is_the_programs(command):
    done = command.run("run", command.python, "-c", "import sys; print(sys.argv[1])", "-v")
    assert (done.out, log_of(done)) == ("-v\n", "")


def test_a_recording_logs_its_events_interpreter_and_files_but_no_arguments(command):
    program = [command.python, "-c", "for _ in range(10**7): pass", "--token=hunter2"]
    done, _ = command.record(program, "-vv", "--lines")
    log = log_of(done)
    assert re.search(r"opened \d+ perf events for cpu-clock", log)
    assert "with the layout of Python 3.9" in log
    assert re.search(r"opened /.*/libc[.-]", log)
    assert "hunter2" not in done.err


@pytest.mark.parametrize(
    "flags, outcome",
    [([], "lacks some native callers"), (["--mode=mixed", THROUGH_PERF], "is cut short")],
    ids=["own", "perf"],
)
def test_the_log_says_why_a_stack_is_cut_short(lab, command, flags, outcome):
    build_library(lab, "-fno-asynchronous-unwind-tables", "-fomit-frame-pointer")
    log = log_of(record_library(command, "-v", *flags))
    cuts = re.findall(rf"{outcome} .* at original_work .*/planted\.so\): (.*);", log)
    # Whether there is a frame pointer to try depends on what its register happens to hold.
    assert cuts and all(cause.startswith("it has no unwind rule, and ") for cause in cuts)


def test_the_log_says_why_a_frame_has_no_name(lab, command):
    build_library(lab, "-s")
    done = record_library(command, "-vv")
    log = log_of(done)
    assert "planted.so: names come from its exports only, because it is stripped" in log
    unnamed = r"planted\.so: the code at offset \w+ has no name, because no symbol"
    assert len(re.findall(unnamed, log)) == 1
    assert re.search(unnamed, log_of(done, "trace"))
