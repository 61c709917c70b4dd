"""Reads the output of `perftramp dump --json`."""

import json
import os

from .command import perftramp
from .lab import wait_until

#: aarch64 has no `pause` system call, so glibc polls no descriptors instead.
PAUSED = "waiting: other" if os.uname().machine == "x86_64" else "waiting: sleep"


def wait_for_threads(lab, pid, is_settled, program=None, **options):
    """Return the threads by name, as soon as they satisfy `is_settled`."""

    def read():
        dump = json.loads(lab.run(program or perftramp(), "dump", pid, "--json", **options).out)
        threads = {thread["name"]: thread for thread in dump["threads"]}
        return is_settled(threads) and threads

    return wait_until(read, "the threads to settle")


def state_of(threads, name):
    """Return None for a thread that has not started yet."""
    return threads.get(name, {}).get("state")
