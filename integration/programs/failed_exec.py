"""Before each way of starting a child that cannot exec, calls a function five times."""

import ctypes
import os
import subprocess

MISSING = "/no/such/program"


def counted():
    pass


def with_subprocess():
    """From Python 3.10 this uses vfork."""
    subprocess.run([MISSING])


def with_posix_spawn():
    os.posix_spawn(MISSING, [MISSING], {})


def with_posix_spawnp():
    os.posix_spawnp("no-such-program", [MISSING], {})


def with_fork_through_ctypes():
    """callgrind does not notice the function that libffi calls, only the ones below it."""
    if ctypes.PyDLL(None).fork() == 0:
        os._exit(127)
    os.wait()


for start_child in [with_subprocess, with_posix_spawn, with_posix_spawnp, with_fork_through_ctypes]:
    for _ in range(5):
        counted()
    try:
        start_child()
    except FileNotFoundError:
        pass
# Under valgrind, posix_spawn does not learn of the failure, and leaves the child to us.
try:
    while True:
        os.wait()
except ChildProcessError:
    pass
