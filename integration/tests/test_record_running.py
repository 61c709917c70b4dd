"""`perftramp record -p`: every interpreter in the recorded processes is named, or is warned of."""

import json
import os
import re
import select
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.attach import MAILBOX, let_it_work, switch, target, wait_for_stop
from support.command import (
    ENDED_THREADS,
    THROUGH_PERF,
    WITH_HOOK,
    perftramp,
    restore_default_sigint,
    warnings,
)
from support.compiler import compiled
from support.formats import read_folded, weight_under
from support.lab import wait_until
from support.machine import PROGRAMS

with_and_without_hook = pytest.mark.parametrize("flags", [[], [WITH_HOOK]], ids=str)


def start_recording(lab, process, *flags, name="out.folded"):
    record = [perftramp(), "record", "-p", process.pid, "-o", name, *flags]
    recording = lab.start(*record, preexec_fn=restore_default_sigint)
    assert "recording process" in recording.read_line(recording.stderr)
    return recording


def stop_recording(lab, recording, name="out.folded"):
    recording.send_signal(signal.SIGINT)
    return warnings(recording.finish()), read_folded(lab.folder / name)


def share_under(stacks, *chain):
    return weight_under(stacks, *chain) / sum(stacks.values())


def test_names_stay_on_until_the_last_of_two_recordings_ends(lab):
    process = target(lab, "3.9", "busy")
    first = start_recording(lab, process, WITH_HOOK, name="1.folded")
    second = start_recording(lab, process, THROUGH_PERF, name="2.folded")
    let_it_work(process.pid, 10)
    stop_recording(lab, first, "1.folded")
    let_it_work(process.pid, 30)
    said, stacks = stop_recording(lab, second, "2.folded")
    assert said == "" and share_under(stacks, "step") > 0.9
    assert "already disabled" in switch(lab, "detach", process)


def test_a_recording_that_was_killed_does_not_keep_names_on_after_the_next(lab):
    process = target(lab, "3.9", "busy")
    record = [perftramp(), "record", "-p", process.pid, WITH_HOOK]
    killed = lab.start(*record, env={"TMPDIR": lab.folder})
    killed.read_line(killed.stderr)
    killed.kill()
    killed.wait()
    lab.run(*record, "-d", 0.2)
    assert "already disabled" in switch(lab, "detach", process)


def test_an_attach_during_a_recording_outlasts_it(lab):
    process = target(lab, "3.9", "busy")
    recording = start_recording(lab, process, WITH_HOOK)
    switch(lab, "attach", process)
    let_it_work(process.pid, 5)
    stop_recording(lab, recording)
    assert "already enabled" in switch(lab, "attach", process)


def test_workers_that_start_during_the_recording_are_named_or_listed(lab):
    process = target(lab, "3.9", "starting-workers")
    recording = start_recording(lab, process, THROUGH_PERF)
    process.write_line("import leaf; [leaf.leaf(0.01) for _ in range(150)]")
    lasting = process.read_line()
    brief = set()
    for _ in range(5):
        process.write_line("pass")
        brief.add(process.read_line())
    lab.pids.update(map(int, [lasting, *brief]))
    said, stacks = stop_recording(lab, recording)
    assert share_under(stacks, "<module>", "<listcomp>", "leaf") > 0.7
    named = {name.split("-")[1] for name in os.listdir(lab.files)}
    listed = {pid for pid in [lasting, *brief] if pid in said}
    assert listed == brief - named != set() and "no function names" in said


@with_and_without_hook
def test_a_process_whose_main_thread_has_ended_is_named(lab, flags):
    process = target(lab, "3.9", "without-main-thread")
    state = Path(f"/proc/{process.pid}/stat")
    wait_until(lambda: state.read_text().split()[2] == "Z", "the main thread's end")
    recording = start_recording(lab, process, *flags)
    let_it_work(process.pid, 30)
    said, stacks = stop_recording(lab, recording)
    assert said == "" and share_under(stacks, "without_main_thread.<locals>.work", "step") > 0.9
    assert "already disabled" in switch(lab, "detach", process)


@with_and_without_hook
def test_workers_that_are_forked_while_the_recording_starts_are_named(lab, flags):
    process = target(lab, "3.9", "forking-often")
    recording = start_recording(lab, process, *flags, name="out.speedscope.json")
    process.write_line()
    workers = json.loads(process.read_line())
    lab.pids.update(workers)
    assert workers
    with ThreadPoolExecutor(len(workers)) as pool:
        list(pool.map(lambda pid: let_it_work(pid, 3), workers))
    recording.send_signal(signal.SIGINT)
    said = warnings(recording.finish())
    file = json.loads((lab.folder / "out.speedscope.json").read_text())
    names, named = [frame["name"] for frame in file["shared"]["frames"]], set()
    for profile in file["profiles"]:
        assert profile["name"].startswith(("python", ENDED_THREADS))
        if any(names[frame].startswith("step ") for stack in profile["samples"] for frame in stack):
            named.add(int(re.search(r"process (\d+)", profile["name"])[1]))
    assert set(workers) <= named and said == ""


@with_and_without_hook
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_that_exit_cause_no_false_warning(lab, method, flags):
    process = target(lab, "3.9", "replacing-workers", method)
    process.write_line()
    for _ in range(4):
        recording = start_recording(lab, process, *flags)
        while select.select([process.stdout], [], [], 0)[0]:
            process.read_line()
        # The second batch of workers is forked during the recording.
        assert [process.read_line(), process.read_line()] == ["replaced"] * 2
        recording.send_signal(signal.SIGINT)
        said = recording.finish().err
        assert not re.search("perftramp detach|ptrace|memory|safe point|cannot enable", said)
    os.killpg(process.pid, signal.SIGKILL)
    assert process.finish(status=None).err == ""


@contextmanager
def recording_of_worker_without_safe_point(lab):
    """The recording, the worker, and a function that says whether a request is waiting in it."""
    (lab.folder / "stop").write_bytes(b"\0")
    library = compiled(PROGRAMS / "native_loops.c", "3.9")
    process = target(lab, "3.9", "starting-native-loop", library)
    recording = start_recording(lab, process, WITH_HOOK)
    # Until the worker is in its loop, an attach would succeed.
    recording.send_signal(signal.SIGSTOP)
    wait_for_stop(recording.pid)
    process.write_line()
    worker = SimpleNamespace(pid=int(process.read_line()))
    lab.pids.add(worker.pid)
    maps = Path(f"/proc/{worker.pid}/maps")
    wait_until(lambda: "/stop" in maps.read_text(), "the loop")
    recording.send_signal(signal.SIGCONT)
    wait_until(lambda: f"{MAILBOX:x}-" in maps.read_text(), "the mailbox")
    with open(f"/proc/{worker.pid}/mem", "rb") as memory:

        def has_request():
            return any(os.pread(memory.fileno(), 8, MAILBOX + 16))

        wait_until(has_request, "the request")
        yield recording, worker, has_request


def test_ctrl_c_during_an_attach_to_a_worker_is_explained(lab):
    with recording_of_worker_without_safe_point(lab) as (recording, worker, _):
        said, _ = stop_recording(lab, recording)
    assert f"{worker.pid}: the recording ended before" in said and "interrupted" not in said


def test_a_failed_attach_is_forgotten_once_another_succeeds(lab):
    with recording_of_worker_without_safe_point(lab) as (recording, worker, has_request):
        wait_until(lambda: not has_request(), "the first attempt's end")
    with open(lab.folder / "stop", "r+b") as file:
        file.write(b"\1")
    wait_until(lambda: any(lab.files.glob(f"perftramp-{worker.pid}-*")), "names")
    let_it_work(worker.pid, 30)
    os.kill(worker.pid, signal.SIGSTOP)
    wait_for_stop(worker.pid)
    said, _ = stop_recording(lab, recording)
    assert f"`perftramp detach {worker.pid}`" in said
