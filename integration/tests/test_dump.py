"""`perftramp dump` prints every thread's stack, and only reads the process."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from support.command import ordinary_user, perftramp
from support.dump import PAUSED, state_of, wait_for_threads
from support.machine import PROGRAMS, need
from support.matrix import FREE_THREADED, INTERPRETERS
from support.preload import base_python

WAITERS = PROGRAMS / "waiters.py"


def is_deadlocked(threads):
    innermost = [frame["name"] for it in threads.values() for frame in it["frames"][:1]]
    states = sorted(it["state"] for it in threads.values())
    return innermost.count("take_both") == 2 and states == ["waiting: I/O", *["waiting: lock"] * 2]


@pytest.mark.parametrize("version", INTERPRETERS)
def test_a_deadlock_and_a_thread_that_keeps_the_gil_are_shown(lab, version):
    process = lab.start(base_python(version), WAITERS, "deadlock")
    process.read_line()
    threads = wait_for_threads(lab, process.pid, is_deadlocked)
    mappings = Path(f"/proc/{process.pid}/maps").read_text()
    assert not re.search(r"/_native\b|/perftramp-\d|memfd", mappings)
    line = WAITERS.read_text().splitlines().index("        with second:") + 1
    for name in "forwards", "backwards":
        assert threads[name]["frames"][0] == {
            "name": "take_both",
            "file": str(WAITERS),
            "line": line,
        }
    assert [it["name"] for it in threads["MainThread"]["frames"]] == [
        "Service.hang",
        "deadlock",
        "<module>",
    ]
    assert not any(thread["holds_gil"] for thread in threads.values())

    process.write_line()
    has_gil = version not in FREE_THREADED
    waits = "waiting: GIL" if has_gil else "waiting: sleep"
    threads = wait_for_threads(
        lab,
        process.pid,
        lambda it: state_of(it, "MainThread") == PAUSED and state_of(it, "wanting") == waits,
    )
    assert [name for name, it in threads.items() if it["holds_gil"]] == ["MainThread"] * has_gil
    text = lab.run(perftramp(), "dump", process.pid).out
    assert re.search(rf'"MainThread": {PAUSED}.*\n    hold_gil \({WAITERS}:\d+\)\n', text)


def test_a_stopped_process_stays_stopped(lab):
    process = lab.start(base_python("3.11"), WAITERS, "deadlock")
    process.read_line()
    process.send_signal(signal.SIGSTOP)
    for _ in range(2):
        threads = wait_for_threads(
            lab, process.pid, lambda it: {x["state"] for x in it.values()} == {"stopped"}
        )
        assert threads["MainThread"]["frames"][0]["name"] == "Service.hang"


def test_a_process_in_a_container_is_read(lab):
    need(os.geteuid() == 0, "root")
    namespaces = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    container = lab.start(*namespaces, base_python("3.9"), WAITERS, "deadlock")
    container.read_line()
    pid = int(subprocess.check_output(["pgrep", "-P", str(container.pid)]))
    threads = wait_for_threads(lab, pid, is_deadlocked)
    assert set(threads) == {"MainThread", "forwards", "backwards"}
    assert threads["MainThread"]["tid"] == pid


def test_an_ordinary_user_reads_only_their_own_processes():
    with ordinary_user() as (command, as_user):
        process = command.lab.start(command.python, "programs/waiters.py", "deadlock", **as_user)
        process.read_line()
        scope = Path("/proc/sys/kernel/yama/ptrace_scope")
        if not scope.exists() or scope.read_text() == "0\n":
            assert (
                len(
                    wait_for_threads(
                        command.lab, process.pid, is_deadlocked, command.program, **as_user
                    )
                )
                == 3
            )
        if as_user:
            other = command.lab.start("cat")
            assert "as root" in command.run("dump", other.pid, status=1, **as_user).err


def test_what_is_not_python_is_explained(lab):
    assert "contains no CPython" in lab.run(perftramp(), "dump", lab.start("cat").pid, status=1).err
    assert "there is no process" in lab.run(perftramp(), "dump", 2**22 + 1, status=1).err
