"""Run by `perftramp doctor`, with a switch on, in whatever interpreter it is asked about.

It prints its process id. Then it prints what it knows as JSON or, given an argument, keeps busy
under a known chain of calls. Last it names the files that it has mapped, which are then removed.
Python 2 must be able to run it, so its types are in comments.
"""

import json
import os
import platform
import sys


def describe():
    # type: () -> dict
    facts = {
        "implementation": platform.python_implementation(),
        "version": list(sys.version_info[:3]),
        "active": getattr(sys, "is_stack_trampoline_active", bool)(),
    }
    try:
        import perftramp

        facts["status"] = perftramp.status()
    except Exception as error:
        if not (isinstance(error, ImportError) and str(error).rstrip("'").endswith(" 'perftramp")):
            facts["import_error"] = repr(error)
    return facts


def mapped_file_names():
    # type: () -> set
    with open("/proc/self/maps", "rb") as maps:
        return set(line.strip().split(b"/")[-1] for line in maps if b"/" in line)


def outer():
    # type: () -> None
    middle()


def middle():
    # type: () -> None
    leaf()


def leaf():
    # type: () -> None
    """The thread's name marks the samples that must show the chain."""
    name = os.open("/proc/self/comm", os.O_WRONLY)
    os.write(name, sys.argv[1].encode())
    end = sum(os.times()[:2]) + 0.08
    while sum(os.times()[:2]) < end:
        for number in range(20000):
            number += 1
    os.write(name, b"python")


sys.stdout.write("\npid " + str(os.getpid()) + "\n")
sys.stdout.flush()
try:
    if sys.argv[1:]:
        outer()
    else:
        sys.stdout.write("facts " + json.dumps(describe()) + "\n")
finally:
    sys.stdout.write(
        "mapped " + str(b" ".join(mapped_file_names()).decode("ascii", "ignore")) + "\n"
    )
