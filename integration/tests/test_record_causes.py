"""When the hook gives `record -p` fewer names than the user expects, it gives the true cause."""

import os
import shutil
import signal

import pytest
from support.attach import let_it_work, switch, target
from support.command import THROUGH_PERF, WITH_HOOK, perftramp, warnings
from support.formats import read_folded, weight_under
from support.lab import wait_until
from support.machine import PROGRAMS
from support.preload import base_python


def start_recording(lab, process, *flags):
    recording = lab.start(perftramp(), "record", "-p", process.pid, "-o", "out.folded", *flags)
    assert "recording process" in recording.read_line(recording.stderr)
    return recording


def stop(recording, how=signal.SIGTERM):
    recording.send_signal(how)
    return warnings(recording.finish(timeout=30))


def with_perf_wrapper(lab, subcommand, action):
    """Return an environment in which the shell command `action` runs before that perf command."""
    wrapper = lab.folder / "bin/perf"
    wrapper.parent.mkdir()
    case = f'case " $* " in *" {subcommand} "*) {action};; esac'
    wrapper.write_text(f'#!/bin/sh\n{case}\nexec {shutil.which("perf")} "$@"\n')
    wrapper.chmod(0o755)
    return {"PATH": f"{wrapper.parent}:{os.environ['PATH']}"}


@pytest.mark.parametrize("flags", [[THROUGH_PERF], [WITH_HOOK]], ids=str)
def test_a_process_in_flat_mode_is_said_to_keep_it(lab, flags):
    process = lab.start(base_python("3.9"), "-c", "print(flush=True); input(); sum(range(10**12))")
    process.read_line()
    switch(lab, "attach", process, env={"PERFTRAMP_MODE": "flat"})
    recording = lab.start(perftramp(), "record", "-p", process.pid, *flags)
    assert "keeps the mode" in recording.read_line(recording.stderr)
    assert "recording process" in recording.read_line(recording.stderr)
    process.write_line()
    let_it_work(process.pid)
    assert f"--mode deep (after `perftramp detach {process.pid}`)" in stop(recording)


@pytest.mark.parametrize("has_lines", [0, 1])
def test_lines_that_the_process_does_not_have_are_warned_of(lab, has_lines):
    process = target(lab, "3.9", "busy")
    switch(lab, "attach", process, env={"PERFTRAMP_MODE": "deep", "PERFTRAMP_LINES": has_lines})
    recording = start_recording(lab, process, "--lines", THROUGH_PERF)
    let_it_work(process.pid)
    assert ("no line numbers" in stop(recording)) != has_lines


def test_a_detach_during_the_recording_is_warned_of_once(lab):
    process = target(lab, "3.9", "busy")
    for detaches in [True, False]:
        recording = start_recording(lab, process, WITH_HOOK)
        let_it_work(process.pid)
        if detaches:
            switch(lab, "detach", process)
        assert (f"`perftramp detach {process.pid}` disabled" in stop(recording)) == detaches


@pytest.mark.parametrize("mode", ["deep", "mixed", "flat"])
def test_a_worker_that_outlives_its_parent_is_named(lab, mode):
    process = lab.start(base_python("3.9"), PROGRAMS / "orphaning.py")
    process.read_line()
    recording = start_recording(lab, process, "--mode", mode)
    process.write_line()
    worker = int(process.read_line())
    lab.pids.add(worker)

    def has_names():
        return any(lab.files.glob(f"perftramp-{worker}-*"))

    wait_until(has_names, "names")
    let_it_work(worker)
    assert "no function names" not in stop(recording)
    assert mode == "flat" or weight_under(read_folded(lab.folder / "out.folded"), "in_orphan") > 0
    assert "already disabled" in lab.run(perftramp(), "detach", worker).err


def test_a_target_that_exits_while_perf_starts_is_said_to_have_exited(lab):
    parent = lab.start("sh", "-c", "sleep 100 & echo $!; wait")
    pid = parent.read_line()
    end = f"kill {pid}; while test -e /proc/{pid}; do sleep 0.01; done"
    env = with_perf_wrapper(lab, f"-p {pid}", end)
    said = lab.run(perftramp(), "record", "-p", pid, "-e", "cs", env=env, status=1).err
    assert "exited before the recording started" in said and "--event" not in said


@pytest.mark.parametrize("flags", [[], [WITH_HOOK]], ids=str)
def test_sigpipe_ends_the_recording(lab, flags):
    process = target(lab, "3.9", "busy")
    recording = start_recording(lab, process, *flags)
    let_it_work(process.pid)
    assert stop(recording, signal.SIGPIPE) == "" and read_folded(lab.folder / "out.folded")
