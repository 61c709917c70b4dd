"""`attach` changes no wait on a socket or a terminal, and says truly what it has done."""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.attach import MAILBOX, named, switch, target, wait_for_sleep
from support.command import perftramp
from support.compiler import compiled
from support.lab import wait_until
from support.machine import PROGRAMS
from support.preload import base_python


def start(lab, program, *arguments, version="3.9"):
    process = lab.start(base_python(version), PROGRAMS / program, *arguments)
    assert process.read_line() == "ready"
    return process


def blocked_in(lab, *arguments):
    process = start(lab, "waiting.py", *arguments)
    wait_for_sleep(process)
    return process


@pytest.mark.parametrize("wait", ["vmin", "rcvlowat"])
@pytest.mark.parametrize("threads", ["alone", "threaded"])
def test_a_read_with_a_minimum_count_is_never_interrupted(lab, wait, threads):
    process = blocked_in(lab, wait, threads)
    limit, expected = (1, "would lose data") if threads == "alone" else (10, "are enabled")
    said = switch(lab, "attach", process, "--timeout", limit, status=None)
    (lab.folder / "go").touch()
    assert process.finish().out == "abcdefghij\n" and expected in said


def test_a_read_with_a_minimum_count_is_completed_if_a_running_thread_enters_it(lab):
    process = start(lab, "waiting.py", "trickle")
    for verb in ["attach", "detach"] * 15:
        switch(lab, verb, process)
    (lab.folder / "go").touch()
    assert process.finish().out == "whole\n"


@pytest.mark.parametrize(
    "wait, error",
    [("rcvtimeo", "EAGAIN"), ("accept", "EAGAIN"), ("vtime", "none"), ("connect", "EINPROGRESS")],
)
def test_a_timeout_of_a_descriptor_does_not_start_again(lab, wait, error):
    process = blocked_in(lab, wait)
    # A timeout that started again would be late by this much.
    time.sleep(0.8)
    switch(lab, "attach", process)
    found, lateness = process.finish().out.split()
    assert found == error and float(lateness) < 0.7


@pytest.mark.parametrize(
    "wait", ["loop_of_timeouts", "plain_socket", "plain_terminal", "master_of_terminal"]
)
def test_other_reads_do_not_prevent_an_attach(lab, wait):
    assert "are enabled" in switch(lab, "attach", blocked_in(lab, wait))


@pytest.mark.parametrize(
    "wait, expected", [("rcvlowat", "lose data"), ("vmin", "lose data"), ("accept", "are enabled")]
)
def test_without_a_copy_of_the_descriptor_only_reads_are_left_alone(lab, wait, expected):
    attach = [perftramp(), "attach", blocked_in(lab, wait).pid, "--timeout", 1]
    done = lab.run(sys.executable, PROGRAMS / "without_pidfd_getfd.py", *attach, status=None)
    assert expected in done.err


@pytest.mark.parametrize(
    "limit, cause",
    [("descriptors", "out of file descriptors"), (300_000, "out of memory"), (0, "out of memory")],
)
def test_a_target_at_one_of_its_limits_is_told_so(lab, limit, cause):
    process = start(lab, "at_limit.py", limit)
    assert cause in switch(lab, "attach", process, "--timeout", 3, status=1)


def test_a_process_whose_only_thread_is_in_a_sub_interpreter_gets_names(lab):
    process = start(lab, "in_sub_interpreter.py", version="3.13")
    assert "are enabled" in switch(lab, "attach", process)
    wait_until(lambda: "step" in named(lab, process), "a name")
    assert "are disabled" in switch(lab, "detach", process)


def test_a_request_that_is_withdrawn_just_after_the_stub_has_read_it_is_not_served(lab):
    """gdb plays the command's part. The pending call is left from an attach that has timed out."""
    (lab.folder / "stop").write_bytes(b"\0")
    loops = compiled(PROGRAMS / "native_loops.c", "3.9")
    parent = target(lab, "3.9", "starting-native-loop", loops)
    parent.write_line()
    worker = SimpleNamespace(pid=int(parent.read_line()))
    lab.pids.add(worker.pid)
    wait_until(lambda: "/stop" in Path(f"/proc/{worker.pid}/maps").read_text(), "the loop")
    assert "is unchanged" in switch(lab, "attach", worker, "--timeout", 1, status=1)
    posted, started = (f"*(long *) {MAILBOX + offset}" for offset in [16, 24])
    end_loop = "shell printf 1 1<>stop"
    steps = [f"set {posted} = 1", f"rwatch {posted}", end_loop, "continue", "delete"]
    steps += [f"set {posted} = 0", "stepi 30", f"print {started}"]
    options = [word for step in steps for word in ["-ex", step]]
    shown = lab.run("gdb", "-batch", "-nx", "-readnever", "-p", worker.pid, *options).out
    assert "Value = 1" in shown and "$1 = 0" in shown
