"""Run by `perftramp doctor`, with a switch on, in whatever interpreter it is asked about.

It prints its process id. Then it prints what it knows as JSON or, given an argument, keeps busy
under a known chain of calls. Python 2 must be able to run it, so its types are in comments.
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
if sys.argv[1:]:
    outer()
else:
    sys.stdout.write("facts " + json.dumps(describe()) + "\n")
