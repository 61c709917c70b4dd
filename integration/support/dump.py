"""Starts programs that hang or crash, and reads the output of `perftramp dump --json`."""

import json
import os

from .command import perftramp
from .lab import wait_until
from .machine import PROGRAMS, run_tool
from .matrix import INTERPRETERS

#: aarch64 has no `pause` system call, so glibc polls no descriptors instead.
PAUSED = "waiting: other" if os.uname().machine == "x86_64" else "waiting: sleep"
VERSIONS_WITH_2_7 = ["2.7", *INTERPRETERS]
HANGS = PROGRAMS / "hangs.py"
#: The Python frames under which hangs.py calls a function of hangs.c.
PYTHON_CALLERS = ["handle", "<lambda>", "native", "<module>"]


def wait_for_threads(lab, pid, is_settled, program=None, flags=(), **options):
    """Return the threads by name, as soon as they satisfy `is_settled`."""

    def read():
        command = [program or perftramp(), "dump", pid, "--json", *flags]
        dump = json.loads(lab.run(*command, **options).out)
        threads = {thread["name"]: thread for thread in dump["threads"]}
        return is_settled(threads) and threads

    return wait_until(read, "the threads to settle")


def state_of(threads, name):
    """Return None for a thread that has not started yet."""
    return threads.get(name, {}).get("state")


def build_hangs(lab, *flags):
    library = lab.folder / "hangs.so"
    options = ["-O2", "-g", "-Wall", "-Werror", "-U_FORTIFY_SOURCE", "-shared", "-fPIC", "-pthread"]
    run_tool(["gcc", *options, *flags, PROGRAMS / "hangs.c", "-o", library])
    return library


def start_hang(lab, python, *arguments, **options):
    process = lab.start(python, HANGS, *arguments, **options)
    assert process.read_line() == "ready"
    return process


def gcore(lab, pid):
    lab.run("gdb", "-batch", "-nx", "-readnever", "-p", pid, "-ex", "gcore core")
    return lab.folder / "core"


def line_of(comment):
    """Return the number of the line of hangs.c that ends in that comment."""
    lines = (PROGRAMS / "hangs.c").read_text().splitlines()
    return 1 + [line.endswith(f"/* {comment} */") for line in lines].index(True)


def names(thread):
    """Return the names of its frames. Older versions lack the scope of a nested function."""
    return [frame["name"].rpartition("<locals>.")[2] for frame in thread["frames"]]


def own_frames(thread):
    """Return the names of the frames of hangs.py and hangs.c, and of any markers."""
    own = ("hangs.py", "hangs.c")
    return [
        name
        for name, frame in zip(names(thread), thread["frames"])
        if "file" not in frame or (frame["file"] or "").endswith(own)
    ]
