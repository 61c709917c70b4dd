"""Starts processes for the tests to attach to, and inspects them."""

from pathlib import Path

from .command import perftramp
from .files import names_in_output, qualnames
from .lab import MAP, wait_until
from .machine import PROGRAMS
from .preload import base_python

#: The address of the page through which the command talks to the library in a process.
MAILBOX = 0x6A5C_0E7F_0000
#: The index of the user time among the fields of /proc/PID/stat.
_USER_TIME = 13


def target(lab, version, *arguments):
    process = lab.start(base_python(version), PROGRAMS / "targets.py", *arguments)
    assert process.read_line() == "ready"
    return process


def switch(lab, verb, process, *flags, **options):
    """Run `perftramp attach` or `detach` (the `verb`) on `process`, and return its stderr."""
    return lab.run(perftramp(), verb, process.pid, *flags, **options).err


def attach_under_gdb(lab, process, *steps):
    """Run `perftramp attach` with these gdb commands, and return gdb's output."""
    options = [word for step in ["set breakpoint pending on", *steps] for word in ["-ex", step]]
    gdb = ["gdb", "-batch", "-nx", "-readnever", *options, "--args"]
    return lab.run(*gdb, perftramp(), "attach", process.pid, status=None).out


def named(lab, process):
    """Return the qualified names of the Python functions in the process's perf map."""
    return qualnames(names_in_output(lab, MAP, process.pid))


def status(process, field):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(line.split(maxsplit=1)[1] for line in lines if line.startswith(f"{field}:"))


def wait_for_sleep(process):
    wait_until(lambda: status(process, "State").startswith("S"), "the target to sleep")


def let_it_work(pid, ticks=10):
    """Wait until the process's CPU time has grown that many times. One large step would not do,
    because a pause of a virtual machine counts as CPU time."""

    def used():
        return int(Path(f"/proc/{pid}/stat").read_text().split()[_USER_TIME])

    for _ in range(ticks):
        before = used()
        wait_until(lambda before=before: used() > before, "some samples")


def wait_for_stop(pid):
    def has_stopped():
        states = [path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/status")]
        return all("State:\tT" in state for state in states)

    wait_until(has_stopped, "all threads to stop")


def assert_right_results(process):
    assert status(process, "TracerPid") == "0"
    process.terminate()
    done = process.finish()
    assert done.err == "" and done.result["wrong"] == 0 < done.result["right"]
